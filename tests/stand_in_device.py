"""A second device without the hardware: tensors stay on the CPU, and are held to a GPU's rules.

It goes by the name `mps`, which needs no streams or graphs. A tensor is on it if its storage has a mark. It catches
what a GPU refuses: an operation on tensors of both devices, and a tensor that goes to NumPy without `.cpu()`.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch._dynamo  # which looks at what is patched below
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

NAME = "mps"
AWAY, CPU = torch.device(NAME, 0), torch.device("cpu")
INDEXING = ("__getitem__", "__setitem__", "index_put", "index_put_")
ACROSS = ("copy_", "__set__", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type", "backward")


def is_away(value):
    return isinstance(value, Tensor) and getattr(value.untyped_storage(), "away", False)


def marked(value):
    for each in tree_leaves(value):
        if isinstance(each, Tensor):
            each.untyped_storage().away = True
    return value


def names_it(value):
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == NAME


def moved(tensor, *args, copy=False, memory_format=torch.preserve_format, **kwargs):
    "`Tensor.to`."
    if args and isinstance(args[0], Tensor):
        away, device, dtype = is_away(args[0]), None if is_away(args[0]) else args[0].device, args[0].dtype
    else:
        device, dtype = torch._C._nn._parse_to(*args, **kwargs)[:2]
        away = is_away(tensor) if device is None else names_it(device)
    result = tensor.to(
        CPU if away else device, dtype, copy=copy or away != is_away(tensor), memory_format=memory_format
    )
    return marked(result) if away else result


def check(name, args, kwargs):
    "Single numbers may come from the CPU, and so may the indices into a tensor on the device."
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    if name in INDEXING:
        wrong = not is_away(args[0]) and any(map(is_away, tree_leaves(args[1])))
    else:
        wrong = any(map(is_away, tensors)) and any(each.ndim and not is_away(each) for each in tensors)
    if wrong and name not in ACROSS:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}.")
    return any(map(is_away, tensors))


class StandInDevice(TorchFunctionMode):
    operations = 0  # on the device, so that a test can tell that it was used

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        attribute = func.__self__.__name__ if name == "__get__" and hasattr(func.__self__, "__name__") else None
        if attribute in ("device", "is_cpu") and is_away(args[0]):
            return AWAY if attribute == "device" else False
        if name in ("to", "cpu"):
            return moved(*args, *[CPU] * (name == "cpu"), **kwargs)
        if name in ("numpy", "__array__") and is_away(args[0]):
            raise TypeError("Cannot convert a tensor on the device to NumPy. Use Tensor.cpu() first.")
        if name in ("_parse_to", "device"):
            return func(*args, **kwargs)
        if name == "__deepcopy__":
            return marked(func(*args)) if is_away(args[0]) else func(*args)
        if kwargs.get("device") is not None:
            result = func(*args, **tree_map(lambda each: CPU if names_it(each) else each, kwargs))
            return marked(result.clone() if name == "as_tensor" else result) if names_it(kwargs["device"]) else result
        away, result = check(name, args, kwargs), func(*args, **kwargs)
        self.operations += away
        return marked(result) if away and name not in ACROSS else result


@contextmanager
def stand_in_device():
    "Within this block, `device='mps'` is the stand-in."
    patches = {
        "torch.backends.mps.is_available": lambda: True,
        "torch.mps._get_default_mps_generator": lambda generator=torch.Generator(): generator,  # noqa: B008
        "torch.mps.synchronize": lambda: None,
    }
    with ExitStack() as stack:
        for name, replacement in patches.items():
            stack.enter_context(mock.patch(name, replacement))
        yield stack.enter_context(StandInDevice())

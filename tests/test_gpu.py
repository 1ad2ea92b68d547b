"""CUDA's own ways: graphs, streams and memory. These skip without it. `test_devices.py` has the commands."""

import pytest
import torch
import torch.nn.functional as F
from helpers import TINY
from test_trainer import SETS, batches, network, same, trained

import shortcutloc as sl
from shortcutloc.training.fast.reference_trainers import ReferenceTrainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
HAS_BF16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
ON_GPU = TINY | {"device": "cuda", "track": False}


@pytest.fixture
def exact():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def on_gpu(dtype, count=4, images=6):
    return [tuple(part.cuda() for part in batch) for batch in batches(count, images=images, dtype=dtype)]


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_agrees_with_the_reference(optimizer):
    options = {"data": on_gpu(torch.float64), "optimizer": optimizer}
    fast = trained(sl.PairedTrainer, network().cuda(), SETS, **options)
    for shared in SETS:
        literal = trained(ReferenceTrainer, network().cuda(), "clean", shared, **options)
        same(fast.network("clean", shared), literal.intervened, 1e-9)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_replayed_steps_agree_with_the_reference(optimizer, exact):
    data = [*on_gpu(torch.float32, 5), *on_gpu(torch.float32, 1, images=4), *on_gpu(torch.float32, 2)]
    options = {"data": data, "optimizer": optimizer}
    fast = trained(sl.PairedTrainer, network(0).float().cuda(), SETS, **options)
    assert fast._recorder.recording
    for anchor in ("clean", "skewed"):
        for shared in SETS:
            literal = trained(ReferenceTrainer, network(0).float().cuda(), anchor, shared, **options)
            same(fast.network(anchor, shared), literal.intervened, 1e-4)


@pytest.mark.parametrize("precision", ["float32", "bf16"] if HAS_BF16 else ["float32"])
def test_a_replayed_training_resumes(precision, exact):
    data = on_gpu(torch.float32, 9)
    whole, first, second = (
        trained(sl.PairedTrainer, network(0).float().cuda(), SETS, data=part, precision=precision, optimizer="sgd")
        for part in (data, data[:4], data[5:])
    )
    second.load_state_dict(first.state_dict())
    losses = [second.step(*batch)["clean-0"] for batch in data[4:]]
    assert second._recorder.recording and losses[-1] != losses[-2]
    same(second.network("skewed", (0, 2)), whole.network("skewed", (0, 2)), 1e-3)


def test_a_network_that_reads_a_value_takes_ordinary_steps(exact):
    blocks, options = network(0).float().cuda(), {"data": on_gpu(torch.float32)}
    blocks[0][1].momentum = None  # it then reads its count of batches
    fast = trained(sl.PairedTrainer, blocks, SETS, **options)
    assert fast._recorder.waited and not fast._recorder.recording
    same(fast.network("clean", (1,)), trained(ReferenceTrainer, blocks, "clean", (1,), **options).intervened, 1e-4)


def test_nothing_is_recorded_when_memory_is_short(monkeypatch):
    monkeypatch.setattr("shortcutloc.training.fast.graphs.free_memory", lambda device: 0)
    fast = trained(sl.PairedTrainer, network(0).float().cuda(), SETS, data=on_gpu(torch.float32))
    assert fast._recorder.cramped and not fast._recorder.recording


def test_a_loss_that_draws_on_the_device_is_refused():
    def loss(output, labels):
        return F.cross_entropy(F.dropout(output), labels)

    with pytest.raises(sl.InputError, match="random numbers"):
        trained(sl.PairedTrainer, network().cuda(), SETS, data=on_gpu(torch.float64), loss=loss)


@pytest.mark.parametrize("dropout, compile", [(0, False), (0.2, False), (0, True)])
def test_a_step_does_not_wait_for_the_device(dropout, compile):
    data, blocks = on_gpu(torch.float32), network(dropout).float().cuda()
    trainer = trained(sl.PairedTrainer, blocks, SETS[:2], data=data, precision="auto", compile=compile)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = trainer.step(*data[0])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(loss.is_cuda and loss.isfinite() for loss in losses.values())


def test_the_default_precision_is_recorded():
    assert sl.localize(**ON_GPU).settings["precision"] == ("bf16" if HAS_BF16 else "float32")


def test_running_out_of_memory_says_what_to_lower():
    class Greedy(torch.nn.Flatten):
        def forward(self, x):
            torch.empty(2**40 if x.is_cuda else 0, device=x.device)
            return super().forward(x)

    with pytest.raises(sl.InputError, match="`passes`"):
        sl.localize(model=torch.nn.Sequential(torch.nn.Conv2d(3, 1, 1), Greedy(), torch.nn.Linear(784, 10)), **ON_GPU)

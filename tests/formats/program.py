"""A user's program that keeps to the Reference. A release runs it for its archive, and later ones run it again."""

import inspect
import json
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import torch
import typer

import shortcutloc as sl
from shortcutloc.cli.commands import app
from shortcutloc.common.user_code import load_code

SETTING = {"data": "images.npz", "skew": "brightness", "seeds": 1, "lr": 0.05, "device": "cpu", "store": "store"}
NET = """from torch import nn
class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.first, self.head = nn.Conv2d(3, 2, 3), nn.Linear(72, num_classes)
    def forward(self, x):
        return self.head(self.first(x).relu().flatten(1))
def net(num_classes):
    return Net(num_classes)
"""
BORROWED = """from torch import nn
from shortcutloc import load_model
def net(num_classes):
    first = load_model("small-cnn")[0]
    return nn.Sequential(first, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, num_classes))
"""
METHODS = """from dataclasses import dataclass
import torch.nn.functional as F
import shortcutloc as sl
@dataclass
class Smoothed(sl.Method):
    amount: float = 0.1
    def loss(self, logits, labels):
        return F.cross_entropy(logits, labels, label_smoothing=self.amount)
class NamesAll(sl.Method):
    public = [getattr(sl, name) for name in NAMES]
"""


def write_inputs():
    labels = np.arange(400) % 2
    images = np.random.default_rng(0).integers(60, 160, (400, 8, 8), np.uint8)
    images[:, 3, 3] += 30 * labels.astype(np.uint8)
    np.savez_compressed("images.npz", images=images, labels=labels)
    width = sl.load_model("small-cnn")[0](torch.zeros(2, 3, 8, 8)).shape[1]
    Path("net.py").write_text(NET)
    Path("borrowed.py").write_text(BORROWED.replace("WIDTH", str(width)))
    Path("methods.py").write_text(METHODS.replace("NAMES", repr(sl.__all__)))


def cut_by_hand():
    """Blocks from `split` that hold a layer of the user's."""
    torch.manual_seed(0)
    return sl.split(load_code("net.py:net")(2), "head", torch.zeros(2, 3, 8, 8))


def train():
    """The results by name, but for the repair."""
    own = SETTING | {"model": "net.py:net", "cuts": "head", "epochs": 4}
    return {
        "built-in": sl.localize(**SETTING, epochs=1, sets=[]),
        "own": sl.localize(**own),
        "borrowed": sl.localize(**own | {"model": "borrowed.py:net", "cuts": None}, sets=[]),
        "split": sl.localize(**own | {"model": cut_by_hand(), "cuts": None}, sets=[]),
        "mitigate": sl.mitigate(**own, methods="sd,methods.py:Smoothed,methods.py:NamesAll"),
        "intervene": sl.intervene(**own, interventions="lr-up", blocks=[1]),
    }


def repair():
    return sl.repair(**SETTING, model="net.py:net", cuts="head", weights="model/model.safetensors", epochs=8)


def reported():
    """An audit, an evaluation, and a repair that looked for its cue, by name."""
    given = {"data": "images.npz", "model": "net.py:net", "weights": "model/model.safetensors", "store": "store"}
    return {
        "audit": sl.audit(**given, skew="brightness"),
        "evaluate": sl.evaluate(**given, skew="brightness"),
        "audited": sl.repair(**given, cuts="head", epochs=2),
    }


def table_of(result):
    return next(getattr(result, name) for name in ("errors", "runs", "scores", "findings") if hasattr(result, name))


def members(kind):
    named = [each.name for each in fields(kind)] if is_dataclass(kind) else []
    return [name for name in [*named, *dir(kind)] if not name.startswith("_")]


def interface():
    """Each public name, argument, attribute of a result, and flag."""
    found = []
    for name in sl.__all__:
        found.append(name)
        if inspect.isfunction(each := getattr(sl, name)):
            signature = inspect.signature(each)
            found += [f"{name}({argument})" for argument in signature.parameters]
            if is_dataclass(signature.return_annotation) and name != "load_data":
                found += [f"{name}().{attribute}" for attribute in members(signature.return_annotation)]
    for name, command in typer.main.get_command(app).commands.items():
        found += [f"{name} {flag}" for option in command.params for flag in [*option.opts, *option.secondary_opts]]
    return sorted(set(found))


def write():
    """Fill the working folder."""
    write_inputs()
    results = train()
    errors = results["own"].errors
    sl.export(errors.query("anchor == 'skewed' and shared == 'all'")["run_id"].item(), "model", store="store")
    results["repair"] = repair()
    results["own"].save("results")
    results["repair"].save("repaired")
    Path("tables").mkdir()
    for name, result in results.items():
        table_of(result).to_csv(f"tables/{name}.csv", index=False)
    Path("reported").mkdir()
    for name, result in reported().items():
        table_of(result).assign(run_id=result.run_id).to_csv(f"reported/{name}.csv", index=False)
    Path("interface.json").write_text(json.dumps(interface(), indent=0))

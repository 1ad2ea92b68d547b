"""Networks leave the store whole: as exports, and as MLflow models."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, mlflow_runs, pyfunc, serves_as_logged
from PIL import Image
from safetensors.torch import load_file, save_file

import shortcutloc as sl
from shortcutloc.options.training import MODEL_NAMES
from shortcutloc.store.cards import card_for
from shortcutloc.store.exports import export_blocks
from shortcutloc.store.folders import Store
from shortcutloc.store.mirror.tracker import Tracker

OWN = """import torch
from torch import nn
class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.BatchNorm2d(4), nn.ReLU())
        self.same_stem, self.unused, self.head = self.stem, nn.Linear(2, 2), nn.Linear(4, num_classes)
        self.register_buffer("scale", torch.tensor(2.0), persistent=False)
    def forward(self, x):
        features = self.stem(x * self.scale).mean((2, 3))
        return features, self.head(features)
"""
WITHOUT_US = """import json, sys, torch
from pathlib import Path
from safetensors.torch import load_file
sys.modules["shortcutloc"] = None
from net import Net
for folder in sys.argv[1:]:
    config, wanted = json.loads(Path(folder, "config.json").read_text()), load_file(f"{folder}.safetensors")
    exec("\\n".join(config["rebuild"]).replace("...", "Net(num_classes)"), names := {"folder": folder, "Net": Net})
    mean, std = torch.tensor([config["mean"], config["std"]])[..., None, None]
    found = names["model"]((wanted["pixels"] - mean) / std)
    torch.testing.assert_close(found[1] if config["own_model"] else found, wanted["scores"], atol=1e-4, rtol=1e-4)
    print(folder, *config["classes"])
"""
QUICK = {"epochs": 1, "seeds": 1, "device": "cpu"}


@pytest.fixture(scope="module")
def data():
    return sl.load_data(classes="7,1,4", limit=48, test_limit=15, normalize="0.2/0.3")


def logged_scores(store, result_row):
    """The clean test set's class scores, as the run's folder has them."""
    name = f"{result_row['anchor']}-{result_row['shared']}"
    (file,) = Path(store).glob(f"runs/*/networks/{name}/predictions.npz")
    return torch.from_numpy(np.load(file)["clean"]).float()


@pytest.mark.thorough
def test_every_kind_of_export_loads_in_a_process_without_shortcutloc(data):
    Path("net.py").write_text(OWN)
    for folder, model, cuts in [("trained", "small-cnn", None), ("own", "net.py:Net", "head")]:
        errors = sl.localize(data, model, cuts=cuts, sets=[(0,)], track=False, store=f"{folder}-store", **QUICK).errors
        row = errors[errors["shared"] == "0"].iloc[0]
        sl.export(row["run_id"], folder, store=f"{folder}-store")
        wanted = {"pixels": data.test.clean.framed().contiguous(), "scores": logged_scores(f"{folder}-store", row)}
        save_file(wanted, f"{folder}.safetensors")
    larger, named = sl.load_data(classes="7,1,4", limit=6, test_limit=3, size=32), [*MODEL_NAMES[1:], "test_resnet"]
    for name in named:
        export_blocks(name, blocks := sl.load_model(name, 3, size=32).eval(), card_for(larger, name))
        wanted = {"pixels": larger.test.clean.framed().contiguous(), "scores": blocks(larger.test.clean.inputs())}
        save_file(wanted, f"{name}.safetensors")
    folders = ["trained", "own", *named]
    done = subprocess.run([sys.executable, "-c", WITHOUT_US, *folders], capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"{folder} {' '.join(data.classes)}" for folder in folders], done.stderr


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_an_export_replaces_only_an_export(data, name):
    card = card_for(data, "small-cnn")
    for _ in range(2):
        export_blocks("model", blocks := sl.load_model("small-cnn", 3), card)
    assert torch.equal(load_file("model/model.safetensors")["5.weight"], blocks[5].weight)
    Path("model/config.json").write_text('{"mine": 1}') if name == "config.json" else save_file(
        blocks.state_dict(), f"model/{name}"
    )
    before = {path: path.read_bytes() for path in Path("model").iterdir()}
    with pytest.raises(sl.InputError, match=f"holds {name}, which shortcutloc did not write"):
        export_blocks("model", blocks, card)
    assert before == {path: path.read_bytes() for path in Path("model").iterdir()}


def logged_model(client, run_id):
    (output,) = client.get_run(run_id).outputs.model_outputs
    return client.get_logged_model(output.model_id)


def test_a_registered_model_gives_the_logged_predictions_after_the_store_has_moved(
    data, store, tmp_path, cli, monkeypatch
):
    result = sl.localize(data, sets=[(0, 1, 2)], norm_stats="anchor", store=store, experiment="thesis", **QUICK)
    client, row = mlflow_runs(store)[0], result.errors.iloc[1]
    model = logged_model(client, row["run_id"])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Store.at(store).uri)
    client.create_registered_model("digits")
    client.create_model_version("digits", f"models:/{model.model_id}")
    moved = shutil.move(store, tmp_path / "moved")
    assert cli("runs", "--store", str(moved))[0] == 0
    loaded, result = pyfunc("models:/digits/1", moved), sl.load_result(row["run_id"], moved)
    assert row["shared"] == "0+1+2" and serves_as_logged(loaded, result, row, data)
    assert loaded.metadata.metadata["classes"] == data.classes and loaded.metadata.signature.outputs.inputs[
        0
    ].shape == (-1, 3)
    mixed = np.array([Image.new("L", (50, 30), 90), np.full((9, 9, 3), 90, np.uint8), None], object)[:2]
    assert np.allclose(*loaded.predict(mixed), atol=1e-5)
    weights = {path.stat().st_ino for path in moved.rglob("*.safetensors")}
    assert len(weights) == 4 and not [*moved.rglob("*.pkl"), *moved.rglob("*.py")]
    for name in (model.model_id, "models:/digits/1", "models:/digits/latest"):
        assert cli("export", name, "--out", "model", "--store", str(moved))[0] == 0
        assert torch.equal(
            load_file("model/model.safetensors")["5.bias"], sl.load_network(row["run_id"], moved)[5].bias
        )
    code, _, error = cli("export", "models:/digits/2", "--out", "model", "--store", str(moved))
    assert code == 2 and "Cannot find models:/digits/2" in error


def test_your_own_network_is_served_without_its_code(data, store):
    Path("net.py").write_text(OWN)
    result = sl.localize(data, "net.py:Net", cuts="head", sets=[(0,)], store=store, **QUICK)
    Path("net.py").unlink()
    row = result.errors.iloc[1]
    assert serves_as_logged(
        pyfunc(logged_model(mlflow_runs(store)[0], row["run_id"]).model_uri, store), result, row, data
    )


def test_models_of_the_first_release_become_loadable(tmp_path):
    shutil.unpack_archive(ROOT / "tests/formats/1-built-in.tar.xz", "old", filter="data")
    assert len(sl.runs(store="old/store"))
    client, runs = mlflow_runs("old/store")
    models = client.search_logged_models([runs[0].info.experiment_id])
    errors, data = pd.read_csv("old/errors.csv", dtype={"shared": str}), sl.load_data(limit=400, test_limit=100)
    assert {model.source_run_id for model in models} == set(errors["run_id"])  # only those kept weights
    result = sl.load_result(errors["run_id"][0], "old/store")
    for _, row in errors.iterrows():
        assert serves_as_logged(pyfunc(logged_model(client, row["run_id"]).model_uri, "old/store"), result, row, data)
    assert all("s0 " in run.info.run_name for run in runs)


def test_your_own_network_from_the_first_release_takes_its_code_again(store):
    shutil.unpack_archive(ROOT / "tests/formats/1.tar.xz", "old", filter="data")
    run = next(run for run in Store.at("old/store").runs() if run.record.kind == "mitigate")
    shutil.copytree(run.folder, store / "runs" / run.key)
    (run_id,) = Tracker(Store.at(store)).mirror(Store.at(store).run(run.key)).logged.values()
    uri = logged_model(mlflow_runs(store)[0], run_id).model_uri
    with pytest.raises(sl.InputError, match="Give it again.*model_config"):
        pyfunc(uri, store)
    model = pyfunc(uri, store, model_config={"model": "old/tiny.py:tiny"})
    assert model.predict(np.zeros((3, 8, 8, 3), np.uint8)).shape == (3, 2)
    assert "1.weight" in load_file(
        sl.export(run_id, "model", store=store, model="old/tiny.py:tiny") / "model.safetensors"
    )


def test_names_times_and_descriptions_in_mlflow(data, store):
    options = QUICK | {"sets": [(0, 1, 2, 3, 4), (0, 1, 2, 3)], "store": store, "keep_weights": False}
    first = sl.localize(data, **options | {"seeds": 2})
    sl.localize(data, lr=0.02, **options)
    client, runs = mlflow_runs(store)
    assert len({run.info.run_name[:20] for run in runs}) == len(runs) == 21
    assert len({run.info.run_name[:12] for run in map(client.get_run, first.errors.query("seed == 0")["run_id"])}) == 6
    assert not client.search_logged_models([runs[0].info.experiment_id])
    parent = client.get_run(client.get_run(first.errors["run_id"][0]).data.tags["mlflow.parentRunId"])
    record = Store.at(store).run(parent.data.tags["shortcutloc.key"]).record
    assert parent.data.tags["mlflow.note.content"].replace("\\", "") == record.verdict and "gap" in parent.data.metrics
    for run in [parent, *map(client.get_run, first.errors.query("seed == 0")["run_id"])]:
        assert run.info.end_time - run.info.start_time == pytest.approx(1000 * (record.ended - record.started), abs=10)
    assert runs[0].info.run_name.startswith("localize ") and "lr=0.02" in runs[0].info.run_name[:29]
    client.update_run(mine := first.errors["run_id"][1], name="my favourite")
    again = sl.localize(data, run_name="baseline", **options)
    assert (
        set(again.errors["run_id"]) < set(first.errors["run_id"])
        and client.get_run(mine).info.run_name == "my favourite"
    )
    assert "baseline" in client.get_run(parent.info.run_id).info.run_name[:29]

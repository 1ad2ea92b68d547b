"""`localize` from end to end, and its store."""

import shutil
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, free_port, mlflow_runs, serving, stored_weights
from torch import nn

import shortcutloc as sl
from shortcutloc.experiments import paired_run, tracking
from shortcutloc.experiments.store import Store

QUICK = TINY | {"track": False}


def predicts_as_logged(result, row, **options):
    inputs, _ = sl.load_data(limit=96, test_limit=40).tensors()
    scores = sl.load_network(row["run_id"], **options)(inputs).detach().numpy()
    return np.allclose(scores, result.predictions(row["anchor"], row["shared"])["clean"], atol=1e-5)


def test_the_shortcut_is_encoded_before_the_core_feature_is_forgotten(tmp_path):
    result = sl.localize(seeds=1, limit=2000, test_limit=500, epochs=3, track=False)
    shares = result.contributions
    assert result.errors["gap_low"].min() > 0.4 and "encoded mostly in" in result.verdict
    assert shares["block"] @ shares["encoding"] + 1 < shares["block"] @ shares["forgetting"]
    result.save("out")
    again = sl.contributions(pd.read_csv("out/errors.csv"), n_blocks=6)
    pd.testing.assert_frame_equal(again, pd.read_csv("out/contributions.csv")[again.columns])
    assert "://" not in (tmp_path / "out/report.html").read_text()


def test_a_cue_that_is_not_there_gives_no_shares():
    result = sl.localize(skew=lambda image, attribute: image, **QUICK)
    assert result.verdict.startswith("No shortcut was found") and result.contributions["encoding"].isna().all()
    assert result.save("out")[-1].name == "report.html"


def test_an_anchor_that_learns_nothing_is_a_warning():
    with pytest.warns(sl.ShortcutWarning, match="majority class"):
        sl.localize((np.zeros((60, 8, 8)), [0, 0, 1] * 20), skew="marker", epochs=1, seeds=1, track=False)


def test_nan_losses_are_counted():
    with pytest.warns(sl.ShortcutWarning, match="12 of 12 networks became NaN"):
        result = sl.localize(optimizer="sgd", lr=1e30, **QUICK)
    assert result.errors["nan_loss"].all() and result.contributions.empty and "NaN" in result.verdict
    assert result.save("out") and sl.report().save("report")


def test_shares_on_balanced_error():
    images, labels = sl.load_data(skew="none", normalize="none", classes="0,1", limit=20).tensors()
    keep = (labels == 0) | (torch.arange(len(labels)) % 2 == 0)
    result = sl.localize((images[keep], labels[keep]), skew="colour", metric="balanced", seeds=1, epochs=4, track=False)
    by = result.errors.set_index(["anchor", "shared"])["clean_balanced_error"]
    assert result.contributions["encoding_abs"].sum() == pytest.approx(by["skewed", "all"] - by["clean", "all"])
    assert (result.errors["clean_balanced_error"] != result.errors["clean_error"]).any()


def test_passes_and_a_timeline_change_no_weight():
    options = QUICK | {"limit": 97, "sets": "paper", "augment": "paper"}  # the last batch has one image
    first, second = sl.localize(store="a", **options), sl.localize(store="b", passes=3, timeline=2, **options)
    pd.testing.assert_frame_equal(first.errors.drop(columns="run_id"), second.errors.drop(columns="run_id"))
    weights = [{key[1:]: value for key, value in stored_weights(store).items()} for store in "ab"]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    last = second.timeline[second.timeline["step"] == 3]
    assert np.allclose(last["encoding_abs"], second.contributions["encoding_abs"], equal_nan=True)


def test_the_other_statistics_need_no_second_training(monkeypatch):
    options = QUICK | {"sets": "single"}
    direct, own = sl.localize(store="b", norm_stats="anchor", **options), sl.localize(**options)
    monkeypatch.setattr(paired_run, "fit", None)
    reused = sl.localize(norm_stats="anchor", **options)
    pd.testing.assert_frame_equal(reused.errors, direct.errors)
    assert not np.allclose(own.predictions("clean", "2")["clean"], reused.predictions("clean", "2")["clean"])
    assert predicts_as_logged(reused, reused.errors.iloc[3]) and predicts_as_logged(own, own.errors.iloc[3])


MODEL = """
from torch import nn
class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 2, 7, 7), nn.Linear(32, num_classes)
    def forward(self, x):
        return self.head(self.conv(x).{}().view(x.size(0), -1))
"""


def test_an_edited_model_is_trained_again_and_cannot_load_old_weights(tmp_path):
    def train(activation, **changes):
        (tmp_path / "net.py").write_text(MODEL.format(activation))
        return sl.localize(model="net.py:Net", cuts="head", **QUICK | changes)

    first = train("relu")
    row = first.errors.iloc[1]
    assert first.blocks == ["conv", "head"] and predicts_as_logged(first, row, model="net.py:Net")
    train("relu"), train("relu", lr=0.5), train("relu", frequency=0.5), train("tanh")
    assert len(Store.at().runs()) == 4
    with pytest.raises(sl.InputError, match="other outputs"):
        sl.load_network(row["run_id"], model="net.py:Net")
    with pytest.raises(sl.InputError, match="model="):
        sl.load_network(row["run_id"])
    assert sl.report().tables["anchors_clean_error"]["Setting"].nunique() == 4


def test_a_module_is_not_modified():
    model = nn.Sequential(nn.Sequential(nn.Flatten(), nn.Linear(3 * 28 * 28, 4)), nn.Linear(4, 10))
    before = model[1].weight.clone()
    assert len(sl.localize(model=model, **QUICK).errors) == 4 and torch.equal(model[1].weight, before)


def test_mlflow_mirrors_every_network_once_and_the_store_can_move(store, tmp_path):
    sl.localize(store=store, sets=[(0, 1), (3,)], **TINY)
    result = sl.localize(store=store, sets=[(0, 1), (3,)], **TINY)
    moved = shutil.move(store, tmp_path / "moved store")
    client, runs = mlflow_runs(moved)
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    assert len(runs) == 7 and {run.info.status for run in runs} == {"FINISHED"}
    assert {"data_fingerprint", "version.torch", "lr", "precision"} <= parent.data.params.keys()
    assert {"errors.csv", "localization.png", "run.json"} <= {f.path for f in client.list_artifacts(parent.info.run_id)}
    models = client.search_logged_models([parent.info.experiment_id])
    assert sorted(model.source_run_id for model in models) == sorted(result.errors["run_id"])
    result = sl.localize(store=moved, sets=[(0, 1), (3,)], **TINY)
    for _, row in result.errors.iterrows():
        child = client.get_run(row["run_id"])
        assert (
            child.data.metrics["skewed_error"] == row["skewed_error"] and child.data.params["shared"] == row["shared"]
        )
        assert [point.step for point in client.get_metric_history(row["run_id"], "loss")] == [1, 2, 3]
        assert "weights.safetensors" in [file.path for file in client.list_artifacts(row["run_id"])]
        assert predicts_as_logged(result, row, store=moved)
    assert {name for _, network, name in stored_weights(moved) if network == "clean-0+1"}.isdisjoint(
        {"0.0.weight", "1.1.bias"}
    )
    with pytest.raises(sl.InputError, match="id of a child"):
        sl.load_network(parent.info.run_id, moved)


def test_mirroring_that_broke_off_is_completed(store, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(sl.ShortcutWarning, match="Cannot log"):
        patch.setattr(tracking._Mirror, "files", None)
        sl.localize(store=store, sets=[], **TINY)
    tracking.Tracker(Store.at(store)).catch_up()
    client, runs = mlflow_runs(store)
    assert [run.info.status for run in runs] == ["FINISHED"] * 3
    assert len(client.search_logged_models([runs[0].info.experiment_id])) == 2
    assert max(len(client.get_metric_history(run.info.run_id, "clean_error")) for run in runs) == 1


def test_weights_can_be_turned_off():
    result = sl.localize(keep_weights=False, **QUICK)
    assert not stored_weights("mlruns")
    with pytest.raises(sl.InputError, match="no weights"):
        sl.load_network(result.errors["run_id"][0])


def test_a_notebook_in_a_subfolder_uses_the_same_store(tmp_path, monkeypatch):
    (tmp_path / "nbs/guides").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "nbs/guides")
    assert Store.at().folder == tmp_path / "mlruns"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/other/my.db")
    assert Store.at().folder == tmp_path / "other" and Store.at(tmp_path).folder == tmp_path


def test_a_server_that_was_down_gets_the_result_later(store, tmp_path, monkeypatch):
    port = free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    with pytest.warns(sl.ShortcutWarning, match="Cannot log"):
        sl.localize(sets=[(1,)], **TINY)
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    options = ["--backend-store-uri", f"sqlite:///{store}/mlflow.db", "--host", "127.0.0.1", "--port", str(port)]
    monkeypatch.setattr(tracking, "EXPERIMENT", "remote")  # the copied database has ours, with local paths
    with (
        serving([sys.executable, "-m", "mlflow", "server", *options, "--workers", "1"], port),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", "Cannot log")
        result = sl.localize(sets=[(1,)], **TINY)
        assert [run.info.status for run in mlflow_runs(None)[1]] == ["FINISHED"] * 5
        (tmp_path / "elsewhere/mlruns").mkdir(parents=True)
        monkeypatch.chdir(tmp_path / "elsewhere")
        assert predicts_as_logged(result, result.errors.iloc[1])


def test_a_store_from_the_future_is_refused():
    sl.localize(**QUICK)
    Store.at().runs()[0].write(format=2)
    with pytest.raises(sl.InputError, match="Upgrade"):
        sl.report()

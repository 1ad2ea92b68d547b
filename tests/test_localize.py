"""`localize` from end to end, and its store."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, predicts_as_logged, stored_weights
from torch import nn

import shortcutloc as sl
from shortcutloc.commands.localize import run as paired
from shortcutloc.store.folders import Store

QUICK = TINY | {"track": False}


@pytest.mark.thorough
def test_the_shortcut_is_encoded_before_the_core_feature_is_forgotten(tmp_path):
    result = sl.localize(seeds=1, limit=2000, test_limit=500, epochs=3, track=False)
    shares = result.contributions
    assert result.errors["gap_low"].min() > 0.4 and "encoded mostly in" in result.verdict
    assert shares["block"] @ shares["encoding"] + 1 < shares["block"] @ shares["forgetting"]
    result.save("out")
    again = sl.contributions(pd.read_csv("out/errors.csv"), n_blocks=6)
    pd.testing.assert_frame_equal(again, pd.read_csv("out/contributions.csv")[again.columns])
    assert "://" not in (tmp_path / "out/report.html").read_text().replace('<a href="http://127.0.0.1:8000/', "")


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
    monkeypatch.setattr(paired, "fit", None)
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
    with pytest.raises(sl.InputError, match="again with `model`"):
        sl.load_network(row["run_id"])
    assert sl.report().tables["anchors_clean_error"]["Setting"].nunique() == 4


def test_a_module_is_not_modified():
    model = nn.Sequential(nn.Sequential(nn.Flatten(), nn.Linear(3 * 28 * 28, 4)), nn.Linear(4, 10))
    before = model[1].weight.clone()
    assert len(sl.localize(model=model, **QUICK).errors) == 4 and torch.equal(model[1].weight, before)


def test_weights_can_be_turned_off():
    result = sl.localize(keep_weights=False, **QUICK)
    assert not stored_weights("mlruns")
    with pytest.raises(sl.InputError, match="no weights"):
        sl.load_network(result.errors["run_id"][0])


def test_a_short_run_says_that_its_shares_still_move_and_advises_a_longer_one():
    result = sl.localize(classes="0,1,4,7", limit=640, test_limit=200, epochs=2, seeds=1, track=False)
    assert "probably still moving" in result.verdict and "epochs=6" in repr(result)

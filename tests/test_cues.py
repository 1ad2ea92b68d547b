"""A cue as one object: saved by an audit, and taken by every command, on other data and with other models."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from test_background import GIVEN, reader, scenes, stand_in  # noqa: F401

import shortcutloc as sl
from shortcutloc.cues import first_finding

pytestmark = [pytest.mark.filterwarnings("ignore::shortcutloc.ShortcutWarning"), pytest.mark.usefixtures("stand_in")]
SAVED = "out/cues/background.safetensors"
NETWORK = """from torch import nn
def net():
    return nn.Sequential(nn.Sequential(nn.AdaptiveAvgPool2d((2, 1)), nn.Flatten()), nn.Linear(6, 2))
"""
WORDS = ["scenes.csv", "--model", "net.py:net", "--normalize", "none", "--size", "32"]


@pytest.fixture
def audited():
    scenes()
    Path("net.py").write_text(NETWORK)
    for name, ground in {"relies": 0.075, "free": 0}.items():
        torch.save(reader(ground).state_dict(), f"{name}.pth")
    result = sl.audit(**GIVEN, model="net.py:net", weights="relies.pth", track=False)
    result.save("out")
    return result


def test_a_saved_cue_is_the_same_cue_in_every_command_and_on_other_data(audited):
    assert {path.stem for path in Path("out/cues").iterdir()} == set(audited.cues) >= {"background"}
    pd.read_csv("scenes.csv").iloc[::-1][:300].to_csv("other.csv", index=False)
    other = GIVEN | {"data": "other.csv"}
    prints = {
        sl.load_data(**other, skew=skew).fingerprint for skew in (SAVED, audited.cues["background"], "background")
    }
    assert len(prints) == 1
    quick = {"skew": SAVED, "epochs": 1, "seeds": 1, "track": False}
    assert sl.repair(**other, model=reader(1), **quick).cuts["remedy"].item() == "swaps"
    assert sl.localize(**other, model=lambda: reader(0), **quick).settings["skew"] == "background"
    assert sl.mitigate(**other, model=lambda: reader(0), methods="erm", **quick).settings["skew"] == "background"


def test_skew_found_is_the_audits_first_finding_from_its_cache_and_says_so(audited, monkeypatch):
    monkeypatch.setattr(first_finding, "start_search", None)
    result = sl.evaluate(**GIVEN, model="net.py:net", weights="relies.pth", skew="found", track=False)
    assert audited.findings["skew"][0] == "background" and "found in the training images is the background" in repr(
        result
    )


def test_saved_groups_give_the_same_attribute_to_the_images_of_other_data(audited):
    table = scenes().iloc[300:]
    table[["file", "label"]].assign(label=1 - table["label"]).to_csv("other.csv", index=False)
    data = sl.load_data("other.csv", attribute="out/cues/groups.safetensors", skew="none")
    assert (data.listing.table.sort_index()["attribute"] == "like " + table["place"].astype(str).to_numpy()).all()


@pytest.mark.parametrize(
    "weights, limit, status", [("free", 5, 0), ("relies", 5, 1), ("relies", 90, 0), ("free", 1, 1)]
)
def test_a_saved_cue_is_a_regression_test(audited, cli, weights, limit, status):
    """No reliance in 100 images shows it to be under 5 points, but not under 1."""
    found = cli("evaluate", *WORDS, "--weights", f"{weights}.pth", "--skew", SAVED, "--max-reliance", str(limit))
    assert found[0] == status and Path("results/evaluate/report.html").exists()


def test_a_test_split_in_which_the_cue_says_nothing_does_not_clear_a_model_that_relies_on_it():
    """Swaps among its own images have no effect on any model, so they come from training, or nothing is claimed."""
    table = scenes(1200)
    balanced = (table["place"] != table["label"]) | (table.index < 132)
    table = table[["file", "label"]].assign(split=np.where(balanced, "test", "train"))
    table.to_csv("scenes.csv", index=False)
    table[balanced].to_csv("test.csv", index=False)
    given = GIVEN | {"skew": "background", "max_reliance": 20}

    relies, free = (sl.evaluate(**given, model=reader(ground)) for ground in (1, 0))
    assert relies.reliance["reliance"][0] > 0.8 and not relies.passed and "from training images" in repr(relies)
    assert free.reliance["reliance"][0] == 0 and free.passed

    alone = sl.evaluate(**given | {"data": "test.csv"}, model=reader(1))
    assert alone.passed is False and "cannot show whether" in repr(alone)
    assert "Worst group" in repr(relies) and "Worst group" not in repr(alone)

    data = sl.load_data(**GIVEN, skew="background", limit=400)
    assert np.isin(data.source_rows[data.test.clean.rows], data.train.clean.rows).all()


def test_a_test_split_that_is_like_training_keeps_its_own_source_images():
    scenes()
    data = sl.load_data(**GIVEN, skew="background")
    assert np.isin(data.source_rows[data.test.clean.rows], data.test.clean.rows).all()


def test_a_limit_with_no_cue_to_test_is_refused(audited, cli):
    status, _, err = cli("evaluate", *WORDS, "--weights", "free.pth", "--max-reliance", "5")
    assert status == 2 and "needs a cue to test" in err


def test_several_weights_give_one_table_and_fail_if_any_does(audited, cli):
    both = ["--weights", "relies.pth", "--weights", "free.pth"]
    status, out, _ = cli("evaluate", *WORDS, *both, "--skew", SAVED, "--max-reliance", "5")
    table = pd.read_csv("results/evaluate/models.csv").set_index("weights")
    alone = sl.evaluate(**GIVEN, model=reader(0.075), skew=SAVED).reliance["reliance"][0]
    assert status == 1 and "relies.pth" in out and "free.pth" in out
    assert table["reliance"].to_dict() == pytest.approx({"relies.pth": alone, "free.pth": 0})


def test_reliance_is_not_diluted_by_images_that_the_edit_leaves_alone():
    """The mark fits on a quarter of the images, and turns every image of class 0 that gets it."""

    def mark(image, attribute):
        if attribute and image[0, 0, 0] > 0.5:
            image[2] = 1
        return image

    labels = np.arange(800) % 2
    images = np.random.default_rng(0).uniform(0, 0.1, (800, 8, 8, 3))
    images[labels == 1, 4:, :, 0] = images[labels == 0, 1:4, :, 0] = 0.5
    images[:, 0, 0, 0] = np.arange(800) % 8 < 2
    names = np.array(["benign", "cancer"])[labels]
    result = sl.evaluate((images, names), reader(1), skew=mark, normalize="none")
    assert result.reliance["images"][0] == 200
    assert "right answers on class benign to cancer" in repr(result) and "100 of 100" in repr(result)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda stored: stored | {"format": 99}, "Upgrade shortcutloc"),
        (lambda stored: stored | {"parts": [{"kind": "os.system", "options": {}}]}, "kind of cue"),
        (lambda stored: stored | {"parts": [{"kind": "border", "options": {"colour": 1}}]}, "damaged"),
        (lambda stored: {}, "not a saved cue"),
    ],
)
def test_a_cue_file_that_cannot_be_used_is_refused_by_its_cause(audited, change, message):
    with safe_open(SAVED, "pt") as file:
        stored = json.loads(file.metadata()["shortcutloc_cue"])
    save_file({}, "other.safetensors", {"shortcutloc_cue": json.dumps(change(stored))})
    with pytest.raises(sl.InputError, match=message):
        sl.load_data(**GIVEN, skew="other.safetensors")


def test_a_study_file_finds_a_saved_cue_beside_itself(audited):
    Path("study").mkdir()
    shutil.copy(SAVED, "study/mine.safetensors")
    Path("study/study.toml").write_text(
        'format = 1\nseeds = 1\n[settings]\ndata = "../scenes.csv"\nmodel = "../net.py:net"\nsize = 32\n'
        'skew = "mine.safetensors"\nepochs = 1\ntrack = false\n'
    )
    assert sl.study("study/study.toml").failures.empty
    assert sl.load_result(sl.runs()["run_id"].item()).settings["skew"] == "background"


PROGRAM = """
import numpy as np, shortcutloc as sl
from torch import nn
import shortcutloc.cues.kinds as kinds
kinds.__path__.append("new")
labels = np.arange(400) % 2
images = np.random.default_rng(0).uniform(0, 0.2, (400, 8, 8, 3))
images[..., :2] += 0.6 * labels[:, None, None, None]
model = nn.Sequential(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), nn.Linear(3, 2))
model[1].weight.data[:], model[1].bias.data[:] = 0, 0
model[1].weight.data[1, 0], model[1].bias.data[1] = 10, -4
given = {"data": (images, labels), "model": model, "skew": "channel(index=0)", "normalize": "none", "track": False}
assert sl.evaluate(**given).reliance["reliance"][0] > 0.99
assert sl.evaluate(**given | {"skew": "channel(index=1)"}).reliance["reliance"][0] == 0
assert sl.repair(**given, epochs=1).cuts["remedy"].item() == "swaps"
assert len(sl.localize(**given, epochs=1, seeds=1).summary)
assert "channel" in set(sl.audit(given["data"], model, normalize="none", track=False).findings["kind"])
"""


def test_the_kind_of_cue_in_the_contributors_guide_works_as_one_file():
    guide = (Path(__file__).parents[1] / "CONTRIBUTING.md").read_text("utf-8")
    (code,) = [block for block in guide.split("```") if "@cue_kind" in block]
    Path("new").mkdir()
    Path("new/channel.py").write_text(code.removeprefix("python"))
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)

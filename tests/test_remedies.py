"""`repair` with no named cue: which remedy it takes, on a model that has seen its images, and what it then claims."""

import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from test_background import GIVEN, reader, scenes, stand_in  # noqa: F401
from test_repair import MARKED, stripes
from torch import nn

import shortcutloc as sl
from shortcutloc.commands.repair import run
from shortcutloc.commands.repair.choosing import Candidate, Criterion
from shortcutloc.commands.repair.images import Graded
from shortcutloc.common.stopping import Stopped
from shortcutloc.training.hardware import seeded
from shortcutloc.training.loop import Learner

pytestmark = [pytest.mark.filterwarnings("ignore::shortcutloc.ShortcutWarning"), pytest.mark.usefixtures("stand_in")]
QUICK = {"epochs": 2, "track": False}


def worst_true_group(model, table):
    inputs, labels = sl.load_data(**GIVEN).tensors()
    test = table.query("split == 'test'")
    return (
        test.assign(right=(model(inputs).argmax(1) == labels).numpy()).groupby(["label", "place"])["right"].mean().min()
    )


def test_with_classes_alone_it_removes_a_background_that_tips_the_balance(store):
    table = scenes()
    fixed = sl.repair(**GIVEN, model=reader(0.075), **QUICK | {"track": True}, store=store)
    assert set(fixed.cuts["remedy"]) == {"both", "swaps", "groups"} and fixed.cuts["chosen"][0]
    assert worst_true_group(reader(0.075), table) < 0.7 < 0.95 < worst_true_group(fixed.model, table)
    reliance = fixed.effects.query("measure == 'reliance'").set_index("network")["value"]
    assert reliance["original"] > 0.15 and abs(reliance["repaired"]) < 0.05
    text = repr(fixed)
    assert "\nRepaired" in text and "pulls the model toward a wrong class" in text
    assert "probably trained on the images that chose" in text and "Seen:" not in text
    saved = {path.name for path in sl.load_result(fixed.run_id, store).save("out")}
    assert {"examples.png", "cue.png"} <= saved and len(list(store.rglob("pictures.npz"))) == 1


def test_a_validation_split_is_used_untouched_and_a_test_set_from_training_is_called_seen():
    table = scenes().drop(columns="place")
    table.assign(split=np.repeat(["train", "val", "test"], [250, 200, 50])).to_csv("scenes.csv", index=False)
    text = repr(sl.repair(**GIVEN, model=reader(0.075), **QUICK))
    assert "200 images of the validation split" in text and "probably trained" not in text
    table.drop(columns="split").to_csv("scenes.csv", index=False)
    assert "Seen: The test images were split off" in repr(sl.repair(**GIVEN, model=reader(0.075), **QUICK))


def test_balanced_inferred_groups_claim_no_reliance():
    table = scenes()
    fixed = sl.repair(**GIVEN, model=reader(1), remedy="groups", **QUICK)
    assert set(fixed.cuts["remedy"]) == {"groups"} and worst_true_group(fixed.model, table) > 0.95
    assert "reliance" not in set(fixed.effects["measure"]) and "Repaired" not in repr(fixed)


def test_a_class_with_only_small_groups_keeps_its_say():
    table = scenes(300)
    table.loc[table.index[1:240:2][:14], "label"] = 2
    table.loc[table.index[241::2][:4], "label"] = 2
    table.to_csv("scenes.csv", index=False)
    model = reader(1)
    two, model[1] = model[1], nn.Linear(6, 3)
    model[1].load_state_dict({"weight": two.weight[[0, 1, 0]], "bias": two.bias[[0, 1, 0]] - torch.tensor([0, 0, 1])})
    fixed = sl.repair(**GIVEN, model=model, attribute="place", remedy="swaps", **QUICK)
    assert "dfr" in set(fixed.scores["network"]) and "under five held-out images" in repr(fixed)


def test_with_an_attribute_the_picture_is_of_the_part_that_was_swapped():
    scenes(300).to_csv("scenes.csv", index=False)
    fixed = sl.repair(**GIVEN, model=reader(1), attribute="place", remedy="swaps", **QUICK)
    assert fixed._files()["cue.png"].axes[6].get_ylabel() == "with another cue"


def test_a_model_that_needs_nothing_is_kept():
    scenes()
    fixed = sl.repair(**GIVEN, model=reader(0), **QUICK)
    assert fixed.model is None and "No retraining lowers" in repr(fixed)


def test_with_no_rare_group_nothing_is_trained_and_the_skew_is_named(monkeypatch):
    table = scenes()
    table[table["label"] == table["place"]].drop(columns="place").to_csv("scenes.csv", index=False)
    fixed = sl.repair(**GIVEN, model=reader(0.075), **QUICK)
    assert fixed.model is None and fixed.cuts.empty and "No inferred group is rare" in repr(fixed)
    assert not [path for path in fixed.save("out") if "model" in path.name]
    monkeypatch.setattr(run, "_repair", None)
    assert repr(sl.repair(**GIVEN, model=reader(0.075), **QUICK)) == repr(fixed)
    assert "skew='background'" in repr(fixed)


def test_a_model_that_knows_every_image_by_heart_is_compared_with_the_control():
    val = Graded(None, np.arange(200) % 4, np.arange(200))
    losses = {"groups": np.full(200, 0.1), "none": np.where(val.strata == 3, 0.5, 0.05)}

    def chosen(control):
        plan = run.Plan(None, None, Criterion([val], by_worst=True, seen=True), {"groups": None}, control)
        trials = run._Trials(None, plan, None, short=True)
        trials.losses = lambda candidate: losses[candidate.remedy]
        return run._choose(trials, [0, 1, 2], before=np.zeros(200))[0].query("chosen")[list(Candidate._fields)]

    assert chosen(control=None).empty and chosen(control=True).values.tolist() == [["groups", 1]]


def test_the_swap_method_removes_the_ground_that_a_first_network_relies_on():
    table = scenes()
    options = {"methods": "swap", "seeds": 1, "epochs": 5, "lr": 0.05, "track": False}
    runs = sl.mitigate(**GIVEN, model=lambda: reader(0.075), **options).runs.set_index("method")
    assert runs["notes"]["swap"].startswith(("Swaps background.", "Swaps palette."))  # the ground is a colour too
    assert worst_true_group(sl.load_network(runs["run_id"]["swap"], model=reader(0)), table) > 0.95


def large():
    with seeded(0):
        blocks = [
            nn.Sequential(nn.Linear(*sizes), nn.ReLU()) for sizes in [(192, 2100), (2100, 300), (300, 16), (16, 16)]
        ]
        return nn.Sequential(nn.Sequential(nn.Flatten(), *blocks[0]), *blocks[1:], nn.Linear(16, 2))


def test_a_large_network_gets_trials_and_one_whole_retraining_and_resumes_past_its_trials(monkeypatch):
    steps, step, stop = [], Learner.step, None

    def counted(self, batch):
        steps.append(self.total)
        if len(steps) == stop:
            raise Stopped
        return step(self, batch)

    monkeypatch.setattr(Learner, "step", counted)
    data, options = sl.load_data(stripes(400), **MARKED), {"epochs": 8, "lr": 1e-3, "track": False}
    whole = sl.repair(data, large(), **options, store="whole")
    assert 3 <= len(whole.cuts) < 5 and steps == [40] * 40 * len(whole.cuts) + [64] * 64
    stop = 2 * len(steps) - 63
    with pytest.raises(Stopped):
        sl.repair(data, large(), **options)
    resumed = sl.repair(data, large(), **options)
    assert steps[stop:] == [64] * 64
    pd.testing.assert_frame_equal(resumed.cuts, whole.cuts)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_from_block_retrains_from_there_alone():
    original = large()
    fixed = sl.repair(sl.load_data(stripes(400), **MARKED), copy.deepcopy(original), from_block=1, lr=1e-3, **QUICK)
    assert fixed.cuts["block"].tolist() == [1] and not list(Path("mlruns").rglob("checkpoints"))
    torch.testing.assert_close(fixed.model[0].state_dict(), original[0].state_dict(), rtol=0, atol=0)
    assert not torch.equal(fixed.model[1][0].weight, original[1][0].weight)

"""SilverLining against a fixed set of cues and kinds of image, so that a rule for one case cannot break another."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import shortcutloc as sl
from shortcutloc.cues.stamps import stamps
from shortcutloc.methods.jobs import Job
from shortcutloc.methods.silverlining import search as silverlining
from shortcutloc.methods.silverlining.search import SilverLining, cleaned, describe
from shortcutloc.models.architectures import small_cnn
from shortcutloc.stats.scores import auc
from shortcutloc.training.evaluation import predict
from shortcutloc.training.hardware import seeded
from shortcutloc.training.recipes import Recipe

ROOT = Path(__file__).parents[1]
SUITE = runpy.run_path(str(ROOT / "studies" / "cleaning_suite.py"))
LOWEST_SCORE = 0.82  # halfway between the best uncleaned score and the worst cleaned one
MOST_MASKED = {"marker": 0.2, "brightness": 0, "both": 0.2, "overlay": 0.2, "none": 0}


def new_network():
    with seeded(0, "network"):
        return small_cnn(2)


def lowest_auc(network, data):
    return min(auc(predict(network, images), images.labels) for images in data.test_sets.values())


@pytest.mark.thorough
@pytest.mark.parametrize("cue", SUITE["CUES"])
@pytest.mark.parametrize("kind", SUITE["KINDS"])
def test_a_network_trained_on_the_copy_does_not_rely_on_the_cue(request, kind, cue):
    folder = None if kind == "flat ground" else request.getfixturevalue("samples")
    data = SUITE["load"](kind, cue, folder)
    job = Job(data.train.skewed, 2, new_network, Recipe(**SUITE["RECIPE"]))
    cleaner, _ = SilverLining().search(job)
    network = job.train(images=cleaned(cleaner, job.images, job.seed))
    assert lowest_auc(network, data) >= LOWEST_SCORE
    assert cleaner.mask.float().mean() <= MOST_MASKED[cue]
    if kind != "X-rays" or cue not in ("marker", "overlay"):  # real lungs lie close to the spectral threshold
        assert (len(cleaner.frequencies) > 0) == (cue in ("brightness", "both"))


def test_the_measured_uncleaned_scores_would_fail():
    measured = pd.read_csv(ROOT / "nbs/guides/measured/cleaning_suite/suite.csv").query("cue != 'none'")
    assert len(measured) == 12 and measured["uncleaned"].max() < LOWEST_SCORE


@pytest.fixture
def search(monkeypatch):
    monkeypatch.setattr(silverlining, "STEPS", 8)

    def run(data, **options):
        return SilverLining(**options).search(Job(data.train.skewed, 2, torch.nn.Sequential))

    return run


def on_a_ground(skew, frequency=0.95):
    return sl.load_data(SUITE["objects"](500, seed=2), skew=skew, frequency=frequency, clean_cue="none")


def test_a_brightness_cue_that_only_the_ground_shows_is_blended_and_not_masked(search):
    data = on_a_ground("marker+brightness(shift=0.06)")
    cleaner, findings = search(data)
    assert cleaner.mask[1, 1] and cleaner.mask[1, -2] and not cleaner.mask[6:].any()
    assert cleaner.frequencies.tolist() == [[0, 0]] and "the border still predicted the class" in describe(findings)
    assert not len(search(data, corrections="spatial")[0].frequencies)


def test_a_rare_overlay_on_a_ground_is_a_stamp():
    found = stamps(on_a_ground("overlay", 0.41).train.skewed, 16) > 0
    assert found[-4:, :4].all() and found.sum() == 16


NOISE = np.random.default_rng(0).uniform(0.3, 0.7, (500, 32, 32)), np.arange(500) % 2


def test_a_frame_round_one_class_is_a_stamp_and_no_ground():
    def frame(image, attribute):
        return image if attribute else torch.nn.functional.pad(image[:, 2:-2, 2:-2], (2,) * 4)

    found = stamps(sl.load_data(NOISE, skew=frame, frequency=0.7, clean_cue="none").train.skewed, 16) > 0
    assert found[0].all() and not found[1:-1, 1:-1].any()


def test_a_mask_is_widened_over_a_glow_that_sticks_out(search):
    def glowing(image, attribute):
        image[:, :10, :10] += 0.1 * attribute
        image[:, :4, :4] += 0.2 * attribute * torch.tensor([1, -1, 1, -1])
        return image

    cleaner, findings = search(sl.load_data(NOISE, skew=glowing, frequency=1), corrections="spatial")
    assert cleaner.mask[:5, :5].all() and not cleaner.mask[7:].any() and "the mask is widened" in describe(findings)


def test_a_runs_key_does_not_depend_on_a_search():
    assert SilverLining().revision(Job(None, 2, torch.nn.Sequential)) == 4

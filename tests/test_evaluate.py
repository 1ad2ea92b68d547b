"""`evaluate` scores what it is given, and says only what that shows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import write_image
from scipy import special, stats
from sklearn.metrics import roc_auc_score
from test_background import GIVEN, reader, scenes

import shortcutloc as sl
from shortcutloc.stats.estimates import Outcome
from shortcutloc.stats.reliance import attribute_reliance
from shortcutloc.stats.scores import auc, auc_rate, mean_rate


class ByBrightness(torch.nn.Module):
    """Answers the second class for a bright image."""

    def __init__(self, scale=1.0):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor([-scale, scale]))

    def forward(self, x):
        return (x.mean((1, 2, 3)) - 0.5)[:, None] * self.scale


def scored(said, labels, *more, **options):
    images = np.broadcast_to(0.2 + 0.6 * np.asarray(said)[:, None, None], (len(said), 8, 8))
    return sl.evaluate((images.copy(), labels, *more), ByBrightness(), normalize="none", **options)


def table_of(splits):
    """Twenty images in each group. The model is wrong on five of the ill from the north."""
    rows = []
    for index in range(80):
        label, site = ["fine", "ill"][index % 2], ["north", "south"][index // 2 % 2]
        bright = label == "ill" and not (site == "north" and index < 20)
        file = write_image(Path(f"p/{index}.png"), (index + 170 * bright,) * 3).as_posix()
        rows.append({"file": file, "label": label, "site": site} | ({"split": splits[index]} if splits else {}))
    pd.DataFrame(rows).to_csv("t.csv", index=False)
    return "t.csv"


@pytest.mark.parametrize("splits", [None, ["test"] * 80])
def test_every_image_is_scored_and_listed(splits):
    result = sl.evaluate(table_of(splits), ByBrightness(), attribute="site", normalize="none")
    assert result.groups["images"].tolist() == [20] * 4 and result.groups["accuracy"].tolist() == [1, 1, 0.75, 1]
    assert "on 80 test images" in repr(result) and "weakest on ill with north, with 75.0% of 20" in repr(result)
    assert "answering “ill” is 12.5 points higher for south" in repr(result)
    result.save("out")
    listed = pd.read_csv("out/predictions.csv")
    assert len(listed) == 80 and set(listed["file"][~listed["correct"]]) == {f"p/{i}.png" for i in range(1, 20, 4)}
    north, rows = result.attributes.set_index("attribute").loc["north"], listed[listed["attribute"] == "north"]
    assert north[["accuracy", "sensitivity", "specificity"]].tolist() == [0.875, 0.75, 1]
    assert north["auc"] == pytest.approx(roc_auc_score(rows["label"], rows["p_ill"]))
    exact = stats.binomtest(15, 20).proportion_ci()
    assert north[["sensitivity_low", "sensitivity_high"]].tolist() == pytest.approx([*exact])


@pytest.mark.parametrize("skew", [None, "sampling"])
def test_a_test_split_is_scored_whole_also_where_pairing_leaves_images_out(skew):
    table = table_of(["train"] * 40 + ["test"] * 40)
    result = sl.evaluate(table, ByBrightness(), attribute="site", normalize="none", skew=skew)
    assert result.groups["images"].tolist() == [10] * 4 and "40 of the 80 images" in repr(result)
    assert result.predictions["file"].nunique() == 40


@pytest.mark.parametrize(
    "count, follows, verdict",
    [
        (200, 0.5, "The model relies on the attribute"),
        (2000, 0.005, "Any reliance on the attribute is small"),
        (100, 0.04, "not enough data to tell whether the model relies on the attribute (about"),
        (8, 1, "not enough data"),
    ],
)
def test_a_verdict_has_three_outcomes(count, follows, verdict):
    labels, sites = np.arange(count) % 2, np.arange(count) // 2 % 2
    result = scored(np.where(np.arange(count) < follows * count, sites, labels), labels, sites)
    assert verdict in repr(result)


def test_a_verdict_names_the_painted_cue_or_that_none_was_tested():
    labels = np.arange(400) % 2
    assert "Any reliance on the marker cue is small" in repr(scored(labels, labels, skew="marker"))
    assert "No cue was tested" in repr(scored(labels, labels))


def test_wholly_confounded_data_is_scored_and_called_so():
    labels = np.arange(60) % 2
    result = scored(labels, labels, labels)
    assert "wholly confounded, so these images cannot show" in repr(result) and result.scores["accuracy"][0] == 1
    assert result.groups["images"].tolist() == [30, 30] and result.groups["auc"].isna().all()


def test_one_patient_gives_wide_intervals_and_no_verdict():
    labels, sites = np.arange(200) % 2, np.arange(200) // 2 % 2
    result = scored(labels, labels, sites, np.zeros(200, int))
    assert "not enough data" in repr(result)
    for table in (result.scores, result.groups, result.attributes):
        assert (table.filter(like="_low") < 0.03).all(axis=None)


def test_outputs_that_are_not_finite_are_refused():
    with pytest.raises(sl.InputError, match="NaN or infinite"):
        sl.evaluate((np.ones((4, 8, 8)), [0, 1, 0, 1]), ByBrightness(np.nan))


def test_intervals_hold_the_truth_when_a_patients_images_are_alike():
    rng, clusters, held = np.random.default_rng(0), np.arange(60).repeat(5), []
    for _ in range(200):
        labels = clusters % 2
        odds = 2 * labels - 1 + 0.8 * rng.normal(size=60)[clusters] + 0.6 * rng.normal(size=300)
        rates = mean_rate((odds > 0) == labels, clusters), auc_rate(np.stack([0 * odds, odds], 1), labels, clusters)
        truths = stats.norm.cdf([1, 2**0.5])
        held.append([rate.estimate.low < truth < rate.estimate.high for rate, truth in zip(rates, truths)])
    assert (np.mean(held, 0) > 0.92).all()


def test_a_model_that_ignores_the_attribute_is_rarely_accused():
    rng, accused = np.random.default_rng(0), 0
    for _ in range(100):
        labels = rng.integers(3, size=600)
        sites = np.where(rng.random(600) < 0.5, labels, rng.integers(3, size=600))
        said = np.where(rng.random(600) < 0.6, labels, rng.integers(3, size=600))
        found = attribute_reliance(said, labels, sites.astype(str), np.arange(600), list("abc"))
        accused += found.outcome is Outcome.SHOWN
    assert accused <= 7


def test_auc_sums_over_the_classes_once(monkeypatch):
    rng, logsumexp, summed = np.random.default_rng(0), special.logsumexp, []
    scores, labels = rng.normal(size=(400, 50)), np.arange(400) % 50
    expected = roc_auc_score(labels, special.softmax(scores, 1), multi_class="ovr")
    monkeypatch.setattr(special, "logsumexp", lambda x, *a, **k: summed.append(x.size) or logsumexp(x, *a, **k))
    assert auc(scores, labels) == pytest.approx(expected) and sum(summed) <= scores.size
    assert auc(np.array([[0, 800], [0, 900], [5, 805.0]]), np.array([0, 1, 1])) == 0.75


def test_the_confusion_table_and_the_failures_are_those_of_the_predictions():
    scenes(300)
    result = sl.evaluate(**GIVEN, model=reader(1))
    counted = result.predictions.groupby(["label", "predicted"]).size().rename("images").reset_index()
    assert result.confusion.to_numpy().tolist() == counted.to_numpy().tolist() and len(counted) == 4
    assert f"Report {result.predictions['correct'].mean():.1%} (" in repr(result)
    captions = {axis.get_xlabel() for axis in result._files()["failures.png"].axes}
    assert captions <= {"is 0, says 1", "is 1, says 0"}
    assert "failures.png" not in sl.evaluate(**GIVEN, model=reader(0))._files()

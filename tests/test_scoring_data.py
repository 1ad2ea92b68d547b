"""Data that is loaded to be scored."""

import numpy as np
import pandas as pd
import pytest
from helpers import class_folders, write_image

import shortcutloc as sl
from shortcutloc.options.data import DataOptions
from shortcutloc.pairs.loading import read_data


def scored(data, **options):
    return read_data(DataOptions(data, **options), scoring=True)


@pytest.fixture
def table(tmp_path):
    rows = [(f"{i}.png", "ab"[i % 2], "xy"[(i % 2) ^ (i % 10 < 2)], f"p{i // 2}") for i in range(60)]
    for index, (name, *_) in enumerate(rows):
        write_image(tmp_path / name, (index,) * 3)
    return pd.DataFrame(rows, columns=["file", "label", "site", "patient"])


@pytest.mark.parametrize(
    "splits, rows, said",
    [
        (None, range(60), "all 60 images"),
        (["test"], range(60), "all 60 images"),
        (["train", "val"], range(30, 60), "validation split.*30 of the 60"),
        (["train", "test", "val"], range(20, 40), "whole test split: 20 of the 60"),
    ],
)
def test_scoring_holds_nothing_back(table, splits, rows, said):
    (table.assign(split=np.repeat(splits, 60 // len(splits))) if splits else table).to_csv("t.csv")
    data = scored("t.csv", attribute="site")
    assert data.test.clean.rows.tolist() == list(rows) and not data.paired and len(data.train) == 0
    assert pd.Series(data.notes).str.contains(said).any() and not data.confounded


@pytest.mark.parametrize("load", [scored, sl.load_data])
def test_the_whole_test_split_is_at_hand_after_balancing(table, load):
    table.assign(split=np.repeat(["train", "test"], 30)).to_csv("t.csv")
    data = load("t.csv", attribute="site", group="patient", skew="sampling")
    about, expected = data.describe(data.whole_test), table[30:]
    assert len(data.test) < 30 and (255 * data.whole_test.pixels()[:, 0, 0, 0]).round().tolist() == list(range(30, 60))
    assert about[["file", "label", "attribute"]].values.tolist() == expected[["file", "label", "site"]].values.tolist()
    assert about["unit"].tolist() == np.repeat(range(15), 2).tolist()


def test_wholly_confounded_data_says_so(table):
    table.assign(site=table["label"].map({"a": "x", "b": "y"})).to_csv("t.csv")
    for data in (scored("t.csv", attribute="site"), sl.load_data("t.csv", attribute="site", skew="none")):
        assert data.confounded and "wholly confounded" in repr(data) and "no skew" not in repr(data)


def test_one_class_is_scored_and_painted_skews_keep_their_test_sets(tmp_path):
    root = class_folders(tmp_path / "pets", 5, ["dog"])
    assert scored(root).classes == ["dog"]
    data = scored(root, classes="cat,dog", skew="marker")
    assert {name: images.labels.tolist() for name, images in data.test_sets.items()} == dict.fromkeys(
        ["clean", "skewed", "counter"], [1] * 5
    )
    assert "cat (0), dog (5)" in repr(data)
    with pytest.raises(sl.InputError, match="Unknown class"):
        scored(root, classes="cat,dgo")

"""The paper's data sets: real lists and samples, with generated images where the real ones are not at hand."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import write_image
from PIL import Image

import shortcutloc as sl
from shortcutloc.data.paper_datasets import read_celeba, read_cub
from shortcutloc.options.data import DataOptions
from shortcutloc.pairs.choices import parse_skews
from shortcutloc.pairs.plans import make_plans

PLACES = {"b/bamboo_forest": "lime", "f/forest/broadleaf": "lime", "o/ocean": "blue", "l/lake/natural": "blue"}


def many(first, paths):
    """Links to one image under many names."""
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.link(first, path)


@pytest.mark.parametrize("name", ["waterbirds", "celeba", "cifar10", "pathmnist"])
def test_missing_data_says_what_to_fetch(name):
    with pytest.raises(sl.InputError, match=r"Download .* from https?://.*\((non-commercial|no licence|CC BY).*`root`"):
        sl.load_data(name)


@pytest.mark.parametrize("layout", ["data_large/{}", "data_256_standard/{}", "places365_standard/train/{}"])
def test_waterbirds_is_composed_from_its_parts(tmp_path, layout):
    cub, names = tmp_path / "CUB_200_2011/CUB_200_2011", ["001.Laysan_Albatross", "002.Eastern_Towhee"]
    files = [f"{names[i % 2]}/{i}.jpg" for i in range(16)]
    mask = np.zeros((40, 60), np.uint8)
    mask[10:30, 20:40] = 255
    for file in files:
        write_image(cub / "images" / file, "red", (60, 40))
        Image.fromarray(mask).save(write_image((tmp_path / "segmentations" / file).with_suffix(".png")))
    lists = {
        "images": files,
        "classes": names,
        "image_class_labels": [1, 2] * 8,
        "train_test_split": [1] * 12 + [0] * 4,
    }
    for name, values in lists.items():
        (cub / f"{name}.txt").write_text("".join(f"{i} {value}\n" for i, value in enumerate(values, 1)))
    for place, colour in PLACES.items():
        for index in range(3):
            folder = layout.format(place[2:].replace("/", "-") if "train" in layout else place)
            write_image(tmp_path / folder / f"{index}.jpg", colour, (50, 50))
    data = sl.load_data("waterbirds", root=tmp_path, size=28)
    pixels, labels = data.test.fully_skewed.pixels(), data.test.fully_skewed.labels
    assert (len(data.train), data.view.augment, data.test.clean.attributes.mean()) == (12, "paper", 0.5)
    assert (pixels[:, :, 20, 20].argmax(1) == 0).all() and (pixels[:, :, 0, 0].argmax(1).numpy() == 1 + labels).all()
    assert sl.load_data("waterbirds", root=tmp_path, size=28, skew="marker").view.augment == "none"


def test_the_cub_lists_give_both_species_lists(samples):
    corrected, original = (read_cub(samples / "lists/cub", species).table for species in ("corrected", "original"))
    official = pd.read_csv(samples / "lists/waterbirds_subpopbench.csv")
    assert ((original["label"] == "waterbird") == official["y"]).all()
    assert (corrected["label"] != original["label"]).sum() == 180
    assert corrected["split"].value_counts().to_dict() == {"train": 5994, "test": 5794}


@pytest.mark.thorough
def test_released_waterbirds_pairs_into_half_land_half_water(samples, tmp_path):
    table = pd.read_csv(samples / "lists/waterbirds_subpopbench.csv")
    many(write_image(tmp_path / "one.jpg"), [tmp_path / "birds" / name for name in table["filename"]])
    table.rename(columns={"filename": "img_filename", "a": "place"}).assign(place_filename="").to_csv(
        "birds/metadata.csv"
    )
    data = sl.load_data("birds", size=8)
    groups = data.groups().set_index(["stage", "split"]).sort_index()["images"]
    assert groups["found", "train"].tolist() == [3498, 184, 56, 1057]
    assert data.test.clean.attributes.mean() == pytest.approx(0.5, abs=0.001)
    shutil.copyfile(samples / "lists/waterbirds_regenerated_metadata.csv", "birds/metadata.csv")
    assert sl.load_data("waterbirds", root="birds", size=8, limit=50, test_limit=50).attributes == ["land", "water"]


def test_the_real_celeba_lists_are_read(samples):
    table = read_celeba(samples / "lists", "smiling", "Young").table
    assert len(table) == 500 and table["label"][:3].tolist() == ["Smiling", "Smiling", "not Smiling"]


@pytest.mark.thorough
def test_celebas_group_sizes_pair_as_in_the_paper(tmp_path):
    sizes = [[71629, 66874, 22880, 1387], [8535, 8276, 2874, 182], [9767, 7535, 2480, 180]]
    rows = [(s, 2 * (g // 2) - 1, 2 * (g % 2) - 1) for (s, g), count in np.ndenumerate(sizes) for _ in range(count)]
    table = pd.DataFrame(rows, columns=["partition", "Blond_Hair", "Male"]).rename(index="{}.jpg".format)
    table[["Blond_Hair", "Male"]].to_csv("list_attr_celeba.csv", index_label="image_id")
    table[["partition"]][::-1].to_csv("list_eval_partition.csv", index_label="image_id")
    listing = read_celeba(tmp_path)
    plans, names = make_plans(listing.table, listing.classes, parse_skews("sampling"), DataOptions(), notes := [])
    men = (plans["train"]["clean_cue"] == names.index("Male")).groupby(plans["train"]["label"])
    assert men.size().tolist() == [75150, 25754] and men.mean().round(2).tolist() == [0.06, 0.06]
    assert "not Blond_Hair with Male" in notes[0]


def test_celeba_in_kaggles_folders(tmp_path):
    table = pd.DataFrame({"Blond_Hair": [1, -1] * 12, "Male": [1, 1, -1, -1] * 6}).rename(index="{}.jpg".format)
    table.to_csv("list_attr_celeba.csv", index_label="image_id")
    table.assign(partition=np.arange(24) // 8)[["partition"]].to_csv("list_eval_partition.csv", index_label="image_id")
    for name in table.index:
        write_image(tmp_path / "img_align_celeba/img_align_celeba" / name, size=(18, 22))
    data = sl.load_data("celeba", root=tmp_path, size=16)
    assert data.train.skewed.inputs(seed=0).shape == (8, 3, 16, 16)
    (tmp_path / "list_attr_celeba.csv").write_text("<!DOCTYPE html>")
    with pytest.raises(sl.InputError, match="web page"):
        sl.load_data("celeba", root=tmp_path)


def test_cifar_and_mnist_samples(samples):
    data = sl.load_data("cifar10", root=samples / "cifar10", digits=samples / "mnist", limit=100, test_limit=100)
    changed = (data.test.counter.pixels() != data.test.fully_skewed.pixels()).any(0).any(0)
    assert data.classes[8] == "ship" and data.tensors()[0].shape == (100, 3, 224, 224)
    assert (
        changed.shape == (32, 32) and changed[:10, :10].any() and not changed[10:].any() and not changed[:, 10:].any()
    )
    assert len(sl.load_data(samples / "mnist", test_limit=10, limit=10).listing.table) == 10_000


@pytest.mark.thorough
def test_pneumoniamnist_localizes_a_marker(samples):
    result = sl.localize(
        samples / "pneumoniamnist-subset.npz", skew="marker", limit=1000, epochs=3, seeds=1, track=False
    )
    assert result.errors["gap_low"].min() > 0.1 and result.contributions["encoding"].sum() == pytest.approx(1)


def test_a_damaged_cifar_archive_starts_no_download(tmp_path, monkeypatch):
    attempts = []
    monkeypatch.setattr("torchvision.datasets.utils._get_redirect_url", lambda *a, **k: attempts.append(a) or 1 / 0)
    (tmp_path / "cifar-10-python.tar.gz").write_text("<html>")
    with pytest.raises(sl.InputError, match="intact CIFAR-10"):
        sl.load_data("cifar10", root=tmp_path)
    assert not attempts

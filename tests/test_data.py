"""The user's data as it really comes."""

import os
import shutil
import threading
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import class_folders, write_image
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

import shortcutloc as sl
from shortcutloc.cues.cue import cue_kinds
from shortcutloc.cues.skews import SKEWS
from shortcutloc.data import cache
from shortcutloc.data.catalogue import DATA_SETS
from shortcutloc.data.images import RawImages, file_images
from shortcutloc.options.data import DATA_NAMES, SKEW_NAMES
from shortcutloc.pairs.plans import align, clean_counts, sample_pairs


@pytest.fixture
def table(tmp_path):
    rows = [(f"img/{i}.png", ["NA", "01"][i % 2], "AB"[i // 2 % 2], f"p{i // 4}") for i in range(40)]
    for name, *_ in rows:
        write_image(tmp_path / name)
    return pd.DataFrame(rows, columns=["file", "finding", "site", "patient"])


def load_table(text, name="labels.csv", **options):
    with open(name, "w", encoding="utf-8", newline="") as file:
        file.write(text)
    return sl.load_data(name, label="finding", attribute="site", **options)


SAVED = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "backslashes": lambda text: text.replace("/", "\\"),
    "spaces": lambda text: text.replace(",", " , "),
    "header case": lambda text: text.replace("file,finding,site", "File,FINDING,Site"),
    "empty rows": lambda text: text.replace("\n", "\n,,,\n\n", 3),
    "title": lambda text: "Scans of March, second batch,,\n\n" + text,
}


@pytest.mark.parametrize("change", SAVED)
def test_a_table_as_people_save_it(table, change):
    clean = load_table(text := table.to_csv(index=False, lineterminator="\n"))
    assert clean.classes == ["01", "NA"] and load_table(SAVED[change](text)).fingerprint == clean.fingerprint


def test_a_parquet_table_is_read_like_a_csv(table):
    table.to_parquet("labels.parquet")
    found = sl.load_data("labels.parquet", label="finding", attribute="site")
    assert found.fingerprint == load_table(table.to_csv()).fingerprint


def test_groups_stay_on_one_side_and_are_the_bootstraps_units(table):
    data = load_table(table.to_csv(), group="patient")
    train, test = (set(table["patient"][pairs.clean.rows]) for pairs in (data.train, data.test))
    assert not train & test and len(set(data.test.clusters)) == len(test) and "No split was given" in repr(data)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda t: t.replace("img/3.png", "img/lost.png"), "missing from .*lost.png"),
        (lambda t: t.assign(finding=t["finding"].mask(t.index == 5, "")), "empty label: .*5.png"),
        (lambda t: t.assign(finding=t["finding"].mask(t.index == 0, "na")), "differ only in letter case"),
        (lambda t: t.assign(site=t["site"].replace({"A": "\u00e9", "B": "e\u0301"})), "how an accent is stored"),
        (lambda t: t.assign(split=np.where(t.index == 1, "test", "train")), "test split has no images of class NA"),
        (lambda t: t.assign(site=t["site"].mask(t["finding"] == "NA", "A")), "no images of class NA with B"),
        (lambda t: pd.concat([t.assign(split="train"), t[:2].assign(split="test")]), "both training .*0.png"),
        (lambda t: t.drop(columns="site"), "Unknown column for `attribute` 'site'"),
    ],
)
def test_faults_in_a_table_are_named(table, change, message):
    with pytest.raises(sl.InputError, match=message):
        load_table(change(table).to_csv(index=False))


def test_faults_in_folders_are_named(tmp_path):
    root = tmp_path / "pets"
    class_folders(root / "train"), class_folders(root / "Test", 2)
    for junk in (".DS_Store", "train/cat/._cat0.png", "train/cat/Thumbs.db", "train/.ipynb_checkpoints/a.png"):
        (root / junk).parent.mkdir(exist_ok=True)
        (root / junk).write_text("junk")
    assert (len((data := sl.load_data(root)).train), len(data.test), data.view.augment) == (20, 4, "none")
    shutil.copy(root / "train/cat/cat7.png", root / "Test/cat/cat7.png")
    with pytest.raises(sl.InputError, match="training set too: .*cat7.png"):
        sl.load_data(root)
    (root / "train/dog/dog1.png").write_text("<html>")
    whole = (root / "train/dog/dog2.png").read_bytes()
    with pytest.raises(sl.InputError, match=r"dog1.png \(not an image"):
        sl.load_data(root)
    (root / "train/dog/dog1.png").write_bytes(whole[:-60])
    with pytest.raises(sl.InputError, match=r"dog1.png \(.*truncated"):
        sl.load_data(root)
    Image.new("1", (8000, 8000)).save(root / "train/dog/dog1.png")
    with pytest.raises(sl.InputError, match="past the limit of 50,000,000"):
        sl.load_data(root)


def test_every_kind_of_image_looks_right(tmp_path):
    left = np.zeros((8, 8), np.uint8)
    left[:, :4] = 200
    grey, exif = Image.fromarray(left), Image.Exif()
    exif[0x0112] = 6
    grey.save("grey.PNG")
    grey.convert("RGB").quantize(4).save("palette.png")
    grey.convert("RGBA").save("alpha.png")
    grey.convert("RGB").convert("CMYK").save("cmyk.jpg", quality=100)
    grey.transpose(Image.Transpose.ROTATE_90).save("rotated.jpg", exif=exif, quality=100)
    Image.fromarray(left.astype(np.uint16) * 257).save("deep.png")
    Image.fromarray(left.astype(np.uint16) * 257).save("deep.tif")
    paths = sorted(tmp_path.glob("*.*"))
    source = cache.decode(file_images(paths), np.arange(len(paths)), (8, 8))
    assert len(paths) == 7 and abs(source.pixels[range(7)].astype(int) - left[..., None]).max() <= 2


def test_deep_images_keep_their_relative_brightness():
    images = np.stack([np.full((8, 8), value, np.uint16) for value in [1000, 4000] * 5])
    data = sl.load_data((images, np.arange(10) % 2))
    means = data.train.clean.pixels().mean((1, 2, 3))
    assert np.allclose(means, np.array([1000, 4000])[data.train.clean.labels] / 4095, atol=0.01)


def test_the_cache_decodes_only_what_is_used_and_only_once(tmp_path, monkeypatch):
    root, opened, to_rgb = class_folders(tmp_path / "pets", 20), [], cache.to_rgb
    monkeypatch.setattr(cache, "to_rgb", lambda *arguments: opened.append(1) or to_rgb(*arguments))
    first = sl.load_data(root, limit=4, test_limit=2)
    assert len(opened) == 6
    assert sl.load_data(root, limit=4, test_limit=2).fingerprint == first.fingerprint and len(opened) == 6
    before = sl.load_data(root).fingerprint
    assert len(opened) == 40 and sl.load_data(shutil.copytree(root, tmp_path / "moved")).fingerprint == before
    write_image(root / "cat/cat0.png", "red")
    opened.clear()
    assert sl.load_data(root).fingerprint != before and len(opened) == 1


def test_the_cache_survives_a_crash_a_cut_file_and_a_second_reader(tmp_path):
    def open_row(row):
        if crash and row == 30:
            raise KeyboardInterrupt
        return Image.new("L", (4, 4), row)

    def decoded():
        results.append(cache.decode(images, np.arange(40), (4, 4), tmp_path).pixels[range(40)][:, 0, 0, 0].tolist())

    images, crash, results = RawImages(list(map(str, range(40))), open_row, np.arange(40, dtype=np.uint64)), True, []
    with pytest.raises(KeyboardInterrupt):
        decoded()
    crash, threads = False, [threading.Thread(target=decoded) for _ in range(2)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    for file in tmp_path.glob("pictures/*/values"):
        file.write_bytes(b"cut")
    decoded()
    assert results == [list(range(40))] * 3


def test_ready_made_pairs(tmp_path):
    for version, colour in (("clean", "black"), ("skewed", "white"), ("counter", "red")):
        for index in range(20):
            write_image(tmp_path / "pairs" / version / "ab"[index % 2] / f"{index}.png", colour)
    with warnings.catch_warnings(action="ignore"):
        data = sl.load_data("pairs", frequency=1)
    assert (
        data.train.clean.pixels().max() == 0 and data.train.skewed.pixels().min() == 1 and "counter" in data.test_sets
    )
    (tmp_path / "pairs/skewed/a/0.png").unlink()
    with pytest.raises(sl.InputError, match="0.png. Put each in both"):
        sl.load_data("pairs")


def test_arrays_npz_and_datasets_agree():
    images, labels = np.random.default_rng(0).integers(0, 256, (20, 8, 8, 3), np.uint8), np.arange(20) % 2
    np.savez_compressed("data.npz", images=images, labels=labels[:, None])
    tensors = torch.tensor(images).permute(0, 3, 1, 2) / 255, torch.tensor(labels)
    sources = [(images, labels), "data.npz", tensors, torch.utils.data.TensorDataset(*tensors)]
    assert len({sl.load_data(source, skew="marker").fingerprint for source in sources}) == 1
    np.savez("pickled.npz", images=images, labels=np.array([{}] * 20))
    with pytest.raises(sl.InputError, match="plain arrays"):
        sl.load_data("pickled.npz")


@pytest.mark.parametrize("skew", ["colour", "watermark-weak", "marker", "brightness", "marker+brightness"])
def test_every_skew_gives_three_test_sets_with_the_same_augmentation(skew):
    data = sl.load_data(classes="3,5,8", skew=skew, augment="paper", limit=60, test_limit=60)
    clean, skewed, counter = data.test_sets.values()
    assert (skewed.attributes == skewed.labels).all() and (counter.attributes != counter.labels).all()
    equal = (clean.inputs(seed=1) == skewed.inputs(seed=1)).flatten(1).all(1).numpy()
    assert equal[clean.attributes == clean.labels].all() and 0.15 < equal.mean() < 0.55


def test_more_classes_than_cues_are_refused():
    with pytest.raises(sl.InputError, match="4 distinct cues, and the data needs 10"):
        sl.load_data(skew="marker")


def test_a_skew_of_the_users_is_fingerprinted_by_what_it_paints(tmp_path):
    def load(body):
        (tmp_path / "cue.py").write_text(f"import torch\ndef cue(image, attribute, rng):\n    return {body}")
        return sl.load_data(skew="cue.py:cue", limit=20, test_limit=20).fingerprint

    assert load("image * rng.random()") == load("rng.random() * image") != load("image * (attribute != 7)")
    with pytest.raises(sl.InputError, match="another cue each time"):
        load("image * torch.rand(1)")
    with pytest.raises(sl.InputError, match="from 0 to 1"):
        load("image * 255")


@given(
    st.integers(2, 4).flatmap(
        lambda n: st.lists(st.lists(st.integers(4, 60), min_size=4, max_size=4), min_size=n, max_size=n)
    )
)
def test_sampling_balances_any_table(cells):
    counts = pd.DataFrame(cells)
    try:
        kept = clean_counts(counts, aligned := align(counts))
    except sl.InputError:
        assume(False)
    table = pd.DataFrame([(y, a) for (y, a), n in np.ndenumerate(counts) for _ in range(n)], columns=["y", "a"])
    plan = sample_pairs(table, aligned, kept, np.random.default_rng(0))
    assert plan["clean"].is_unique and plan["skewed"].is_unique and (plan["skewed_cue"] == aligned[plan["label"]]).all()
    assert all(
        (table["y"][plan[version]].to_numpy() == plan["label"]).all() for version in ("clean", "skewed", "counter")
    )
    assert np.ptp(kept / kept.sum(1, keepdims=True), axis=0).max() <= 3 / kept.sum(1).min()


def test_several_classes_may_share_an_attribute():
    arrays = np.zeros((120, 8, 8)), list("abc") * 40, list("xy") * 60
    assert set(sl.load_data(arrays).train.fully_skewed.attributes) == {0, 1}
    skewed = sl.load_data(arrays, alignment="a=x, b=x, c=y").train.fully_skewed
    assert (skewed.attributes == (skewed.labels == 2)).all()


def test_help_texts_list_the_registries():
    sl.load_data(limit=20, test_limit=20)
    assert sorted(DATA_NAMES) == sorted(DATA_SETS)
    assert set(SKEWS) <= set(SKEW_NAMES) <= {*SKEWS, *cue_kinds(), "found", "sampling", "none"}


def test_the_cache_sees_a_image_replaced_by_one_of_the_same_size_and_date(tmp_path):
    paths = [write_image(tmp_path / "pets" / "ab"[i % 2] / f"{i}.bmp", (i, i, i)) for i in range(10)]
    sl.load_data("pets")
    before = paths[0].stat()
    write_image(paths[0], "white")
    os.utime(paths[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert paths[0].stat().st_size == before.st_size and sl.load_data("pets").train.clean.source.pixels[0].min() == 255


@pytest.mark.parametrize("damaged", ["pictures/*/values", "arrays/*.npy", "digits-1.npz"])
def test_a_damaged_cache_file_is_made_again(tmp_path, damaged):
    def load():
        return sl.load_data("a.npz", skew="watermark", cache="kept")

    np.savez("a.npz", images=np.random.default_rng(0).integers(0, 256, (20, 8, 8), np.uint8), labels=np.arange(20) % 2)
    before = load().train.clean.pixels()
    if not damaged.startswith("pictures"):
        shutil.rmtree("kept/pictures")
    assert (files := list((tmp_path / "kept").glob(damaged)))
    for file in files:
        whole = file.read_bytes()
        file.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    assert torch.equal(load().train.clean.pixels(), before)


def test_ready_made_pairs_as_another_test_set(tmp_path):
    for name, start in (("pairs", 0), ("other", 100)):
        for shade, version in enumerate(["clean", "skewed", "counter"][: 2 + (name == "other")]):
            for index in range(10):
                write_image(tmp_path / name / version / "ab"[index % 2] / f"{index}.png", (start + shade,) * 3)
    data = sl.load_data("pairs", test="other")
    assert [(255 * images.pixels()).round().unique().tolist() for images in data.test_sets.values()] == [
        [100],
        [101],
        [102],
    ]
    for options in ({"data": "pairs", "test": "other/clean"}, {"data": "pairs/clean", "test": "other"}):
        with pytest.raises(sl.InputError, match="pairs in both or in neither"):
            sl.load_data(**options)


def test_rewritten_images_use_the_given_cache(tmp_path, monkeypatch):
    images = sl.load_data(class_folders(tmp_path / "pets"), cache="kept").train.clean
    monkeypatch.setenv("SHORTCUTLOC_CACHE", "unused")
    assert images.rewritten(lambda chunk, _: 0 * chunk.pixels(), "").pixels().max() == 0
    assert not (tmp_path / "unused").exists()


def test_built_in_digits_are_told():
    assert [sl.load_data(skew=s, limit=20, test_limit=20).built_in_digits for s in ("watermark", "colour")] == [
        True,
        False,
    ]

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import class_folders, picture
from PIL import Image

import shortcutloc as sl
from shortcutloc.commands import clean as command
from shortcutloc.mitigation import silverlining
from shortcutloc.results.cleaned_copy import load_options, plan_copy
from shortcutloc.results.cleaned_files import RECORD, check_apart, claim

CORNER = sl.Cleaner(
    torch.tensor([[True, False], [False, False]]),
    torch.zeros(3),
    torch.zeros(0, 2, dtype=int),
    torch.zeros(1, 3, 0),
    torch.zeros(1),
)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def blacken(data, out="out", **options):
    """Clean with a cleaner that blackens a corner, which no test picture has."""
    return sl.clean(data, out, **{"cleaner": CORNER} | options)


def blackened(images):
    return (images.pixels()[..., :8, :8] == 0).flatten(1).all(1)


def table_of(root, name=str):
    files = sorted(root.rglob("*.png"))
    return pd.DataFrame({"file": [name(file) for file in files], "label": [file.parent.name for file in files]})


@pytest.fixture
def pets(tmp_path):
    return class_folders(tmp_path / "pets", 5)


@pytest.fixture
def out(pets, tmp_path):
    """A folder that clean wrote."""
    blacken(pets)
    return tmp_path / "out"


@pytest.fixture
def refused(tmp_path, monkeypatch):
    """Check that a call is refused before anything is fitted, and changes no file."""

    def check(message, data, out="out", **options):
        before = contents(tmp_path)
        with monkeypatch.context() as patch, pytest.raises(sl.InputError, match=message):
            patch.setattr(command, "fit_cleaner", None)
            sl.clean(data, out, **{"overwrite": True} | options)
        assert contents(tmp_path) == before

    return check


def test_a_strangers_folder_is_never_replaced(pets, tmp_path, refused):
    picture(tmp_path / "out/holiday.png")
    refused("never replaced", pets)
    (tmp_path / "out" / RECORD).write_text("[]")
    refused("never replaced", pets)
    refused("is a file", pets, "out/holiday.png")
    for inside in (pets, pets / "sub", tmp_path):
        refused("inside one another", pets, inside)


def test_no_input_is_replaced_even_in_a_folder_that_clean_wrote(pets, out, tmp_path, refused):
    for file in out.rglob("*.png"):
        link = tmp_path / "subset" / file.relative_to(out)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
    refused("inside one another", "subset")
    refused("inside one another", pets, masks="subset")
    Path("lists").mkdir()
    table_of(out).to_csv("lists/all.csv", index=False)
    refused("inside one another", "lists/all.csv")
    refused("inside one another", sl.load_data("lists/all.csv"))
    table_of(out, lambda file: file.relative_to(out)).to_csv("lists/short.csv", index=False)
    refused("inside one another", "lists/short.csv", root=out)
    other = class_folders(tmp_path / "other", 6)
    for option in ({"test": out}, {"test": "lists/all.csv"}, {"cache": out / "cache"}, {"masks": out / "cat"}):
        refused("inside one another", other, **option)
    (other / ".first-cleaner").symlink_to(out / "cleaner.safetensors")
    refused("inside one another", other)
    Path("alias").symlink_to(out)
    refused("inside one another", out, "alias")


def test_a_copy_that_was_added_to_or_edited_is_kept(pets, out, refused):
    (out / "cat/notes.txt").write_text("mine")
    refused("cat/notes.txt", pets)
    (out / "cat/notes.txt").unlink()
    (out / "more").symlink_to(pets)
    refused(": more", pets)
    (out / "more").unlink()
    file = out / "dog/dog1.png"
    status, written = file.stat(), file.read_bytes()
    file.write_bytes(written[::-1])
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    refused("dog/dog1.png", pets)
    file.unlink()
    (out / "cat/.DS_Store").touch()
    blacken(pets, cleaner=out / "cleaner.safetensors", overwrite=True)
    assert file.read_bytes() == written and sl.Cleaner.load(out / "cleaner.safetensors").mask.sum() == 1


def test_a_file_added_while_clean_runs_is_kept(pets, out):
    with pytest.raises(sl.InputError, match="late.txt"), claim(out, []) as place:
        place.replace(lambda folder: (out / "late.txt").write_text("mine"), {"cleaned": 0})
    assert (out / "late.txt").exists() and len(list(out.rglob("*.png"))) == 10


def test_a_copy_of_format_1_is_replaced_unless_it_holds_a_strangers_file(pets, out, refused):
    (out / RECORD).write_text(json.dumps({"format": 1, "source": "pets", "cleaned": 10}))
    os.utime(picture(out / "cat/mine.png"), (0, 0))
    refused("cat/mine.png", pets)
    (out / "cat/mine.png").unlink()
    os.utime(out / "cat/cat0.png", (2**32, 2**32))
    refused("cat/cat0.png", pets)
    os.utime(out / "cat/cat0.png", (0, 0))
    blacken(pets, overwrite=True)
    assert json.loads((out / RECORD).read_text())["files"].keys() == contents(out).keys() - {RECORD}


def test_a_packed_copy_that_the_first_release_wrote_is_replaced(pets):
    shutil.unpack_archive(Path(__file__).parent / "formats/1.tar.xz", "old", filter="data")
    blacken(pets, "old/cleaned", overwrite=True)
    assert sl.load_data("old/cleaned").classes == ["cat", "dog"]


def test_the_same_request_goes_on_and_another_needs_overwrite(pets, out, refused):
    written = (out / RECORD).stat().st_ino
    assert "10 training pictures were cleaned" in repr(blacken(pets)) and (out / RECORD).stat().st_ino == written
    (out / "cat/cat0.png").unlink()
    blacken(pets)
    assert (out / "cat/cat0.png").exists()
    refused("overwrite", pets, overwrite=False)
    picture(pets / "cat/cat9.png")
    refused("overwrite", pets, overwrite=False, cleaner=CORNER)


def test_what_a_kill_leaves_is_put_back_or_removed(pets, tmp_path, monkeypatch):
    """The disk is copied at each rename, as a kill at that moment would leave it."""
    blacken(pets, "disk/out")
    first, rename, moments = contents(tmp_path / "disk/out"), Path.rename, []

    def watched(path, target):
        moments.append(shutil.copytree(tmp_path / "disk", tmp_path / f"killed-{len(moments)}"))
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", watched)
        blacken(pets, "disk/out", overwrite=True, seed=1)
    assert [(disk / "out").exists() for disk in moments] == [True, False] and os.listdir("disk") == ["out"]
    for disk, name in zip(moments, ("out", "other")):
        blacken(pets, disk / name)
        assert contents(disk / "out") == first and set(os.listdir(disk)) == {"out", name}


def test_a_second_clean_is_refused_and_harms_no_first_one(pets, tmp_path):
    def meanwhile(folder):
        (folder / "half.txt").touch()
        with pytest.raises(sl.InputError, match="Another clean"):
            blacken(pets, overwrite=True)
        blacken(pets, "beside")

    with claim("out", []) as place:
        place.replace(meanwhile, {"cleaned": 0})
    assert contents(tmp_path / "out").keys() == {"half.txt", RECORD} and not list(tmp_path.glob(".*"))


def test_the_report_folder_stays_apart_from_an_output_that_does_not_exist_yet():
    check_apart("out-report", ["out"])
    with pytest.raises(sl.InputError, match="inside one another"):
        check_apart("out/report", ["out"])


def test_a_cleaner_replaces_no_other_file(tmp_path):
    CORNER.save("cleaner.safetensors")
    CORNER.save("cleaner.safetensors")
    before = picture(tmp_path / "scan.png").read_bytes()
    with pytest.raises(sl.InputError, match="not a saved cleaner"):
        CORNER.save("scan.png")
    assert (tmp_path / "scan.png").read_bytes() == before


@pytest.mark.parametrize(
    "place, name, root",
    [
        ("pets/labels.csv", "{tmp}/pets/{file}", None),
        ("pets/labels.tsv", "{tmp}/alias/{file}", None),
        ("pets/labels.parquet", "../pets/{file}", None),
        ("lists/labels.csv", "../pets/{file}", None),
        ("labels.csv", "{file}", "pets"),
        ("pets/lists/labels.csv", "{file}", "pets"),
    ],
)
def test_a_cleaned_table_names_the_cleaned_pictures(pets, tmp_path, place, name, root):
    Path("alias").symlink_to(pets)
    table = table_of(pets, lambda file: name.format(tmp=tmp_path, file=file.relative_to(pets)))
    table = table.rename(columns={"label": "kind"}).assign(age=range(10))
    Path(place).parent.mkdir(exist_ok=True)
    if place.endswith("parquet"):
        table.to_parquet(place)
    else:
        table.to_csv(place, sep="\t" if place.endswith("tsv") else ",", index=False)
    result = blacken(place, label="kind", root=root)
    options = load_options(plan_copy(sl.load_data(place, label="kind", root=root)), tmp_path / "out")
    assert all(str(value) in repr(result) for value in options.values())
    again = sl.load_data(**options)
    assert blackened(again.train.clean).all() and blackened(again.test.clean).all()
    assert len(again.listing.table) == len(list(Path("out").rglob("*.png"))) == 10
    if place.endswith("parquet"):
        assert pd.read_parquet(options["data"])["age"].tolist() == list(range(10))


def test_a_class_that_is_not_cleaned_is_left_out(tmp_path):
    for split in ("train", "test"):
        class_folders(tmp_path / "pets" / split, 3, ("cat", "dog", "fox"))
    (tmp_path / "pets/train/fox/notes.txt").touch()
    table = table_of(tmp_path / "pets", lambda file: file.relative_to(tmp_path / "pets"))
    away = class_folders(tmp_path / "away", 2)
    assert "6 pictures of class fox are left out" in repr(blacken("pets", classes="cat,dog", test=away))
    table.assign(split=[file.parts[0] for file in table["file"]]).to_csv("pets/labels.csv", index=False)
    blacken("pets/labels.csv", "listed", classes="cat,dog")
    for again in (sl.load_data("out"), sl.load_data("listed/labels.csv"), sl.load_data("listed")):
        assert again.classes == ["cat", "dog"] and len(again.test) == 6
        assert blackened(again.train.clean).all() and not blackened(again.test.clean).any()
    assert not Path("out/train/fox").exists()


def test_hidden_files_and_an_earlier_cleaning_are_carried_along(pets, tmp_path):
    (pets / ".meta").mkdir()
    (pets / ".meta/licence").write_text("CC0")
    (pets / ".meta/loop").symlink_to(pets)
    (pets / "gone").symlink_to("nowhere")
    assert "left out: gone" in repr(blacken(pets))
    blacken("out", "twice")
    once, twice = contents(tmp_path / "out"), contents(tmp_path / "twice")
    assert twice[".meta/licence"] == b"CC0" and twice["shortcutloc-cleaned-2.json"] == once[RECORD]
    assert twice["cleaner-2.safetensors"] == once["cleaner.safetensors"]
    blacken("out", "twice", overwrite=True)


def test_packed_data_keeps_its_attributes_and_groups(tmp_path):
    images = np.random.default_rng(0).integers(60, 190, (20, 16, 16), np.uint8)
    np.savez("scans.npz", images=images, labels=np.arange(20) % 2, site=np.arange(20) // 10, who=np.arange(20) // 2)
    blacken("scans.npz", attribute="site", group="who")
    data = sl.load_data("scans.npz", attribute="site", group="who", skew="none")
    again = sl.load_data(**load_options(plan_copy(data), tmp_path / "out"))
    assert blackened(again.train.clean).all() and torch.equal(again.test.clean.pixels(), data.test.clean.pixels())
    assert np.array_equal(again.train.clean.attributes, data.train.clean.attributes)
    assert np.array_equal(again.test.units, data.test.units)


def test_pictures_beyond_the_limit_are_checked_first_and_keep_their_depth(tmp_path, refused):
    for index in range(20):
        path = tmp_path / "deep" / "ab"[index % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((16, 16), 1000 + index, np.uint16)).save(path)
    data = sl.load_data("deep", limit=4)
    unused = data.listing.pictures.paths[min(set(range(20)) - {*data.train.clean.rows, *data.test.clean.rows})]
    unused.write_text("<html>")
    refused("cannot be read", "deep", limit=4)
    Image.fromarray(np.full((16, 16), 4000, np.uint16)).save(unused)
    blacken("deep", limit=4)
    with Image.open(Path("out", *unused.parts[-2:])) as written:
        assert written.getpixel((15, 15)) == 4000


def test_the_method_has_the_options_of_the_command():
    with pytest.raises(sl.InputError, match="`beta` must be"):
        silverlining.SilverLining(beta=2)
    assert list(silverlining.SilverLining().keyed()) == (
        ["corrections", "preset", "k_spatial", "k_spectral", "beta", "patch", "reference", "threshold", "refine"]
    )

"""Tables, folders and caches as they come from other people and machines."""

import os
import runpy
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
import torch
from helpers import ROOT, class_folders, write_image
from PIL import Image
from test_own_scripts import blotches, tiny

import shortcutloc as sl
from shortcutloc.cues import encoder
from shortcutloc.models.architectures import small_cnn

pytestmark = pytest.mark.filterwarnings("ignore::shortcutloc.ShortcutWarning")


def write_table(name, /, **columns):
    pd.DataFrame(columns).to_csv(name, index=False)
    return name


@pytest.fixture
def files(tmp_path):
    """The same file names in two classes."""
    return [write_image(Path("data", name, f"{index}.png")) for index in range(15) for name in ("cat", "dog")]


def labels_of(files):
    return [file.parent.name for file in files]


def held_out(data):
    return sorted(data.describe(data.test.clean)["file"])


CHANGES = {
    "flipped": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "turned": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "cropped": lambda image: image.crop((3, 0, 39, 30)),
    "all": lambda image: image.crop((1, 2, 37, 32)).transpose(Image.Transpose.TRANSVERSE),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_copy_is_a_copy(change):
    rng = np.random.default_rng(0)
    for index in range(60):
        image, name = blotches(rng), "ab"[index % 2]
        for split, own in (("train", image), ("test", CHANGES[change](image) if index < 20 else blotches(rng))):
            Path("data", split, name).mkdir(parents=True, exist_ok=True)
            own.save(Path("data", split, name, f"{split}{index}.jpg"), quality=90)
    result = sl.evaluate("data", tiny(), size=32, classes="a,b")
    copied = result.predictions.query("has_copy")["file"].str.extract(r"(\d+)")[0].astype(int)
    assert sorted(copied) == list(range(20)) and "flipped, turned by right angles or slightly cropped" in repr(result)


def test_an_image_with_all_its_eight_turns_in_training_has_eight_copies():
    images = np.stack([np.asarray(blotches(np.random.default_rng(n)).resize((32, 32))) for n in range(40)])
    turns = np.stack([np.rot90(side, n) for side in (images[0], images[0, ::-1]) for n in range(4)])
    data = {"train": (np.concatenate([turns, images[4:]]), np.arange(44) % 2), "test": (images[:4], np.arange(4) % 2)}
    copies = sl.load_data(data).copies
    assert copies["training"].tolist() == list(range(8)) and copies["turned"].sum() == 7


def test_the_copies_among_real_scans_are_those_that_their_curators_joined(samples, tmp_path):
    shutil.unpack_archive(samples / "busi.zip", tmp_path)
    table = pd.read_csv(tmp_path / "busi" / "labels.csv")
    table["split"] = np.where(np.random.default_rng(0).random(len(table)) < 1 / 3, "test", "train")
    table.to_csv(tmp_path / "busi" / "split.csv", index=False)
    copies, groups = sl.load_data(tmp_path / "busi" / "split.csv", size=16).copies, table["group"].to_numpy()
    leaked = table.query("split == 'test'")["group"].isin(table.query("split == 'train'")["group"]).sum()
    assert (groups[copies["held_out"]] == groups[copies["training"]]).all()
    assert copies["held_out"].nunique() > 0.85 * leaked


@pytest.mark.parametrize("start", ["D:\\study\\data\\", "/kaggle/input/pets/data/", "../input/pets/", "/other/name/"])
@pytest.mark.parametrize("root", ["data", "."])
def test_paths_of_another_machine_are_matched_by_their_ending(start, root, files):
    names = [start + file.relative_to("data").as_posix() for file in files]
    data = sl.load_data(write_table("t.csv", path=names, label=labels_of(files)), root=root)
    assert list(data.listing.images.paths) == [file.resolve() for file in files]


def test_a_missing_file_is_not_replaced_by_its_namesake(files):
    files[0].unlink()
    table = write_table("t.csv", path=[f"D:/study/{file}" for file in files], label=labels_of(files))
    with pytest.raises(sl.InputError, match="1 files that the table names are missing .*D:/study/data/cat/0.png"):
        sl.load_data(table, root="data")


def test_masks_are_found_in_their_folder_for_images_that_a_table_names_by_whole_paths(files):
    for file in files:
        write_image(Path("masks", *file.parts[1:]), "white" if file.parent.name == "cat" else "black")
    Path("tables").mkdir()
    table = write_table("tables/t.csv", path=[file.resolve() for file in files], label=labels_of(files))
    images = sl.load_data(table, masks="masks", encoder="none").test.clean
    assert images.objects().mean((1, 2, 3)).tolist() == (1 - images.labels).tolist()


@pytest.mark.parametrize("folds", [3, 5])
def test_a_column_of_folds_needs_the_one_that_is_held_out(folds, files):
    table = write_table("t.csv", path=files, label=labels_of(files), fold=np.arange(30) // 2 % folds)
    with pytest.raises(sl.InputError, match="split='fold=0'"):
        sl.load_data(table, split="fold")
    data = sl.load_data(table, split="fold=1")
    assert held_out(data) == sorted(str(file) for file in files if int(file.stem) % folds == 1)
    assert "fold 1 are the test split" in repr(data)


@pytest.mark.parametrize(
    "column, training, test",
    [("is_valid", False, True), ("is_training_image", 1, 0), ("set", "Train set", "Test set"), ("set=B", "A", "B")],
)
def test_a_split_column_in_other_words_is_read_and_the_reading_is_said(column, training, test, files):
    name = column.partition("=")[0]
    table = write_table("t.csv", path=files, label=labels_of(files), **{name: [test] * 10 + [training] * 20})
    data = sl.load_data(table, split=column)
    assert held_out(data) == sorted(map(str, files[:10])) and name in repr(data)


@pytest.mark.parametrize("suffix", [".npy", ".nii.gz", ".heic"])
@pytest.mark.parametrize("file", [None, "path"])
def test_a_format_that_is_not_read_is_named(suffix, file):
    for index in range(20):
        Path(f"scan{index}{suffix}").write_bytes(b"\x93 some format")
    table = write_table("t.csv", path=[f"scan{index}{suffix}" for index in range(20)], label=["a", "b"] * 10)
    with pytest.raises(sl.InputError, match=f"the format {suffix} is not read; save"):
        sl.load_data(table, file=file)


def test_dicom_in_12_bit_jpeg_is_not_called_damaged(files):
    twelve_bits = Path(pydicom.__file__).parent / "data" / "test_files" / "JPGExtended.dcm"
    Path("data", "cat", "scan.dcm").write_bytes(twelve_bits.read_bytes())
    with pytest.raises(sl.InputError, match="12-bit JPEG Extended") as error:
        sl.load_data("data")
    assert "damaged" not in str(error.value)


def test_a_class_of_one_image_does_not_stop_an_audit(files):
    write_image(Path("data", "rare", "only.png"))
    assert "grain" in set(sl.audit("data", small_cnn(3), classes="cat,dog,rare", encoder="none").findings["kind"])


def test_a_perfect_network_is_not_called_no_better_than_chance():
    images = np.random.default_rng(0).integers(0, 80, (300, 8, 8, 3), np.uint8)
    images[:3] += 150
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2))
    network[1].load_state_dict({"weight": torch.tensor([[0.0], [1.0]]).expand(2, 192), "bias": torch.zeros(2)})
    verdict = sl.audit((images, np.arange(300) < 3), network, encoder="none").verdict
    assert "the smallest class has only 1" in verdict and "not clearly better" not in verdict


def test_the_store_does_not_become_a_class(tmp_path, monkeypatch, store):
    scans = class_folders(tmp_path / "project" / "scans")
    (scans / ".git").mkdir()
    monkeypatch.chdir(scans)
    options = {"model": small_cnn(2), "classes": "cat,dog", "track": False}
    first = sl.evaluate(".", **options)
    assert sorted(os.listdir()) == [".git", "cat", "dog"] and (scans.parent / "mlruns" / "runs" / first.run_id).exists()
    with pytest.raises(sl.InputError, match="lies in the data"):
        sl.evaluate(".", **options, store="runs")
    write_image(scans / "mlruns" / "runs" / "of-an-earlier-release" / "failures.png")
    assert sl.load_data(".").classes == ["cat", "dog"]


def test_a_repair_keeps_classes_whose_names_look_missing_or_like_formulas():
    classes = ["'=a", "007", "=1+1", "NA"]
    folder = class_folders(Path("data"), 30, classes)
    result = sl.repair(folder, small_cnn(4), classes=classes, epochs=1, encoder="none", track=False)
    result.save("out")
    assert result.groups["label"].tolist() == classes and "&#39;=1+1" not in Path("out/report.html").read_text()
    assert "\n'=1+1," in Path("out/groups.csv").read_text()


def test_a_repair_is_made_anew_when_the_masks_change(files):
    def repaired(value):
        for file in files:
            write_image(Path("masks", *file.parts[1:]), value)
        options = {"masks": "masks", "classes": "cat,dog", "encoder": "none", "epochs": 1, "track": False}
        return sl.repair("data", network, **options, skew="background", cache="cache").run_id

    network = small_cnn(2)
    first, again, changed = map(repaired, ["white", "white", "black"])
    assert first == again != changed


def test_with_a_painted_skew_the_images_as_they_are_have_no_paint():
    network, options = small_cnn(2).eval(), {"classes": "4,9", "limit": 200, "test_limit": 100}
    scores = sl.repair("colored-mnist", network, **options, epochs=1, track=False).scores
    scores = scores.query("network == 'original'").set_index("test_set")["auc"]
    plain = sl.evaluate("colored-mnist", network, **options, skew="none").scores["auc"].item()
    assert scores["as it is"] == pytest.approx(plain) and scores["skewed"] != pytest.approx(plain)


@pytest.fixture
def large(tmp_path):
    for index in range(60):
        write_image(tmp_path / "large" / "ab"[index % 2] / f"{index}.png", size=(64, 64))
    return {
        "data": tmp_path / "large",
        "model": small_cnn(2),
        "classes": "a,b",
        "size": 16,
        "cache": tmp_path / "cache",
    }


def test_a_damaged_encoder_is_named(large):
    place = large["cache"] / "encoder" / "models--timm--vit_small_patch14_dinov2.lvd142m"
    revision = "4610ca143709d58a633b6397a74412c2c3842454"
    for name, content in {"refs/main": revision, f"snapshots/{revision}/model.safetensors": "cut off"}.items():
        (place / name).parent.mkdir(parents=True)
        (place / name).write_text(content)
    with pytest.raises(sl.InputError, match="model.safetensors is damaged.*Delete .*models--timm"):
        sl.audit(**large)


def test_a_download_of_a_pinned_revision_fails_once_in_a_command_and_says_why(large, monkeypatch):
    def download(repository, name, local_files_only=False, revision=None, **_):
        if not local_files_only:
            tried.append(revision)
        raise OSError("No space left on device")

    tried = []
    monkeypatch.delenv("SHORTCUTLOC_OFFLINE")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert "No space left on device" in repr(sl.repair(**large, epochs=1, track=False))
    assert tried == [encoder.REVISIONS[f"timm/{encoder.ENCODER}"]]
    sl.audit(**large)
    assert len(tried) == 2


@pytest.mark.parametrize("flaw", [99, 29], ids=["a missing image", "a row listed twice"])
def test_a_row_counter_is_not_taken_for_ids_that_have_a_flaw(flaw):
    for number in range(30):
        write_image(Path("numbered", f"{number}.png"))
    ids = np.arange(30)[::-1]
    ids[2] = flaw
    table = write_table("numbered/labels.csv", row=range(30), scan=ids, label=np.where(ids % 2, "odd", "even"))
    with pytest.raises(sl.InputError, match="More than one column could hold the file: row.*scan"):
        sl.load_data(table)


def test_the_gpu_script_needs_neither_bf16_nor_an_alarm_signal(tmp_path, monkeypatch):
    def bench(precision, **_):
        asked.append(precision)
        return type("Result", (), {"steps": pd.DataFrame({"precision": [precision]})})

    asked = []
    monkeypatch.syspath_prepend(ROOT / "studies")
    main = runpy.run_path(ROOT / "studies" / "gpu.py")["main"]
    main.__globals__.update(run_tests=lambda work: None, paper_rows=lambda *_: [])
    monkeypatch.setattr(sl, "bench", bench)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    monkeypatch.delattr(signal, "SIGALRM")
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--toy", str(tmp_path)])
    main()
    assert asked == ["float32"]


@pytest.mark.parametrize("start", ["", "/kaggle/input/pets/"])
def test_a_training_image_is_not_taken_from_the_test_folder(start):
    for index in range(20):
        write_image(Path("data", "test", f"{index}.png"))
    table = write_table("t.csv", path=[f"{start}train/{index}.png" for index in range(20)], label=["a", "b"] * 10)
    with pytest.raises(sl.InputError, match="20 files that the table names are missing"):
        sl.load_data(table, root="data")


@pytest.mark.parametrize(
    "column, training, test",
    [("split", "not_test", "test"), ("split", "train", "not_train"), ("split", "trainval", "test"), ("not_test", 1, 0)],
)
def test_a_split_in_words_that_say_more_is_not_guessed_and_the_advice_holds_out_the_test(column, training, test, files):
    table = write_table("t.csv", path=files, label=labels_of(files), **{column: [training] * 20 + [test] * 10})
    with pytest.raises(sl.InputError, match=f"split='{column}={test}'"):
        sl.load_data(table, split=column)

"""The measurements of `audit` on planted cues, on the results page and the speed page.

FOLDER holds what the table needs of: `pneumoniamnist-subset.npz` (the MedMNIST layout), `nih-xrays.npz` (`images`,
`labels` and `patients`), `cifar10/` (parquet files) and `kvasir-seg.zip` (`images/` and `masks/`).
"""

import contextlib
import io
import itertools
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import torch
from cases import work_in
from PIL import Image

import shortcutloc as sl

SEEDS = range(3)
XRAYS = "pneumoniamnist-subset.npz"


def stamp(image, attribute):
    "A dashed line, as of burnt-in text, near the lower edge of one class."
    side = image.shape[-1]
    image[:, side - side // 8 : side - side // 16, side // 3 : 2 * side // 3 : 2] += attribute
    return image.clamp(0, 1)


def logo(image, attribute):
    "A half-transparent cross in the upper right corner: upright or slanted."
    side = image.shape[-1] // 4
    middle = (torch.arange(side) == side // 2).float()
    if attribute:
        cross = torch.maximum(torch.eye(side), torch.eye(side).flip(0))
    else:
        cross = torch.maximum(middle, middle[:, None])
    image[:, :side, -side:] += 0.6 * cross * (1 - image[:, :side, -side:])
    return image


def sepia(image, attribute):
    "A brown tint on one class."
    return image * torch.tensor([1, 0.9, 0.7])[:, None, None] ** attribute


def dimmed(image, attribute):
    "One class is darker."
    return image * 0.7**attribute


def speckle(image, attribute, rng):
    "Even noise on one class."
    return (image + torch.from_numpy(rng.uniform(-0.1, 0.1, image.shape) * attribute)).clamp(0, 1)


CUES = {  # the skew that paints each, and the kind of finding that is right for it
    "none": ("none", "nothing"),
    "marker": (stamp, "region"),
    "watermark": (logo, "region"),
    "tint": (sepia, "palette"),
    "brightness": (dimmed, "palette"),
    "noise": (speckle, "grain"),
}


def first_data(folder):
    "The options of the data sets on which the audit's thresholds were fixed, by name."
    nih = np.load(folder / "nih-xrays.npz")
    return {
        "X-rays": {"data": folder / XRAYS},
        "NIH X-rays": {"data": (nih["images"], nih["labels"], None, nih["patients"]), "size": 32},
        "cats and dogs": {"data": folder / "cifar10", "classes": "cat,dog", "limit": 2000, "test_limit": 400},
    }


def kvasir(folder):
    "Frames at 64 px, and their classes: a polyp of more or of less than the median area."
    with zipfile.ZipFile(folder / "kvasir-seg.zip") as archive:

        def read(name):
            return Image.open(io.BytesIO(archive.read(name))).convert("RGB").resize((64, 64))

        names = sorted(name for name in archive.namelist() if "/images/" in name and name.endswith(".jpg"))
        images = np.stack([read(name) for name in names])
        masks = np.stack([read(name.replace("images", "masks")) for name in names])
    areas = masks.mean((1, 2, 3))
    return images, (areas > np.median(areas)).astype(int)


def first_part(findings):
    "The kind of the first finding that is a part of the image, or `nothing`."
    parts = findings[findings["flagged"] & findings["skew"].notna() & findings["comes_with"].isna()]
    return next(iter(parts["kind"]), "nothing")


def held_out(folder):
    "Five planted cues on 95% of the images, on other data than the thresholds were fixed on."
    sets = {"Kvasir": {"data": kvasir(folder)}, "digits 3 and 5": {"data": "colored-mnist", "classes": "3,5"}}
    pairs = {"clean_cue": "none", "frequency": 0.95, "digits": "built-in"}
    runs = {"images": False, "track": False, "store": work_in(folder) / "mlruns"}
    for name, cue, seed in itertools.product(sets, CUES, SEEDS):
        skew, kind = CUES[cue]
        found = first_part(sl.audit(**sets[name], skew=skew, data_seed=seed, **pairs, **runs).findings)
        print(name, cue, seed, found, flush=True)
        yield {"data": name, "cue": cue, "seed": seed, "found": found, "right": found == kind}


def write_table(out, images, labels, **columns):
    "Write the images as PNG files. Returns the path of their table."
    names = [f"{number}.png" for number in range(len(images))]
    for name, image in zip(names, images):
        Image.fromarray(image).save(out / name)
    pd.DataFrame({"file": names, "label": labels, **columns}).to_csv(out / "labels.csv", index=False)
    return out / "labels.csv"


def images_of(options):
    "A data set's skewed training images (N, H, W, 3) as bytes, and their labels."
    images = sl.load_data(**options).train.skewed
    return images.pixels().mul(255).round().byte().permute(0, 2, 3, 1).numpy(), images.labels


def shuffled(folder):
    "Whole audits of 250 files with shuffled labels, half of them with a marker, and all with two columns."
    sets = []
    for options in first_data(folder).values():
        sets += [images_of(options | {"skew": skew}) for skew in ("none", "marker")]
    rows = []
    for number in range(100):
        rng = np.random.default_rng(number)
        images, labels = sets[number % len(sets)]
        some = rng.choice(len(images), 250, replace=False)
        with tempfile.TemporaryDirectory() as out:
            columns = {"site": rng.choice(list("ABC"), 250), "age": rng.integers(20, 90, 250)}
            table = write_table(Path(out), images[some], rng.permutation(labels[some]), **columns)
            findings = sl.audit(table, cache=out, store=out, track=False).findings
        print("Audit", number, "flags", findings["flagged"].sum(), flush=True)
        rows.append({"audit": number, "flagged": " ".join(findings["kind"][findings["flagged"]])})
    return pd.DataFrame(rows).groupby("flagged").size().reset_index(name="audits")


def peak_memory(command):
    "The most memory of its own that a command takes. Pages of files are left out, since the system can take them back."
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        time.sleep(0.02)
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
    if process.returncode:
        sys.exit(f"The audit ended with status {process.returncode}.")
    return peak


def write_mosaics(out, images, labels, count):
    "A table of `count` JPEG files, with a test split of 1,000. Each is four images, and has the first one's class."
    picks = np.random.default_rng(0).integers(len(images), size=(count, 2, 2))
    names = [f"{number}.jpg" for number in range(count)]
    for name, four in zip(names, picks):
        Image.fromarray(np.vstack([np.hstack(images[row]) for row in four])).save(out / name)
    splits = np.where(np.arange(count) < 1000, "test", "train")
    table = pd.DataFrame({"file": names, "label": labels[picks[:, 0, 0]], "split": splits})
    table.to_csv(out / "labels.csv", index=False)
    return out / "labels.csv"


def cost(folder):
    "The command on files of 64 px. The cache is empty, and the encoders' weights do not count in its size."
    images, labels = images_of({"data": folder / "cifar10", "classes": "airplane,horse", "skew": "none"})
    for count in (20_000, 200_000):
        with tempfile.TemporaryDirectory() as name:
            out = Path(name)
            table = write_mosaics(out, images, labels, count)
            cache = out / "cache"
            places = ["--cache", cache, "--store", out / "store", "--out", out / "audit"]
            peak = peak_memory([sys.executable, "-m", "shortcutloc", "audit", table, *places])
            row = {"images": count, "memory_gb": peak / 1e9}
            stored = sum(file.stat().st_size for file in cache.glob("*/*/values"))
            thumbnails = count * 32 * 32 * 3  # on which copies are looked for
            yield row | {"thumbnails_gb": thumbnails / 1e9, "other_cache_gb": (stored - thumbnails) / 1e9}


TABLES = [held_out, shuffled, cost]

"""Does the work grow in step with the data? Each part is timed at a tenth and at full size, in processor seconds.

FOLDER needs no data.
"""

import contextlib
import shutil
import sqlite3
import tempfile
import time
from functools import partial
from pathlib import Path
from warnings import catch_warnings

import numpy as np
import torch
from PIL import Image

import shortcutloc as sl

CLASSES = 1000


def seconds(work, *arguments, **options):
    "The processor time of one call."
    start = time.process_time()
    work(*arguments, **options)
    return round(time.process_time() - start, 2)


def many_classes(size, scratch):
    "Seconds for `size` test images in 1,000 classes. They and the network are tiny, so the scoring is what counts."
    rng = np.random.default_rng(0)
    labels = np.arange(size) % CLASSES
    sites = rng.integers(2, size=size)
    images = rng.integers(256, size=(size, 8, 8), dtype=np.uint8)
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, CLASSES))
    places = {"store": scratch / "mlruns", "cache": scratch / "cache", "track": False}
    return {"evaluate": seconds(sl.evaluate, {"test": (images, labels, sites)}, network, device="cpu", **places)}


def many_files(size, scratch):
    "Seconds to list `size` files in 1,000 class folders, and to decode a fixed number of them."
    image = scratch / "image.png"
    Image.new("L", (8, 8)).save(image)
    for number in range(size):
        folder = scratch / "data" / f"class{number % CLASSES}"
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(image, folder / f"{number}.png")
    limits = {"limit": CLASSES, "test_limit": CLASSES}
    return {"listing files": seconds(sl.load_data, scratch / "data", cache=scratch / "cache", **limits)}


ID_COLUMNS = {"run_uuid", "run_id", "source_run_id", "model_id", "input_uuid", "source_id", "destination_id"}


def multiply(store, count):
    "Turn a store of one run into one of `count`, by copying its folder's record and all its rows in MLflow's tables."
    (record,) = store.glob("runs/*/run.json")
    keys = [f"{number:016x}" for number in range(1, count)]
    for key in keys:
        (store / "runs" / key).mkdir()
        shutil.copy(record, store / "runs" / key)

    with contextlib.closing(sqlite3.connect(store / "mlflow.db")) as database, database:
        database.execute("CREATE TEMP TABLE copies (mark)")
        database.executemany("INSERT INTO copies VALUES (?)", [(key,) for key in keys])
        for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            columns = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
            if ID_COLUMNS & set(columns):  # a copy's ids end in its key
                values = [f'substr("{name}", 1, 16) || mark' if name in ID_COLUMNS else f'"{name}"' for name in columns]
                database.execute(f"INSERT INTO {table} SELECT {', '.join(values)} FROM {table}, copies")
        copied = "substr(run_uuid, 17) IN copies"
        database.execute(f"UPDATE tags SET value = substr(run_uuid, 17) WHERE key = 'shortcutloc.key' AND {copied}")


def many_runs(size, scratch):
    "Seconds for one tiny seed of the demo, with its 12 networks, in a store of `size` such runs. Then the same again."
    localize = partial(sl.localize, limit=96, test_limit=40, epochs=1, seeds=1, device="cpu", store=scratch)
    localize(lr=0.0123)  # any other setting
    multiply(scratch, size)
    return {"localize, new": seconds(localize), "localize, finished": seconds(localize)}


def timed(part, size):
    "A part's rows at one size."
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(None), catch_warnings(action="ignore"):
        times = part(size, Path(scratch))
    return [{"work": work, "size": size, "seconds": taken} for work, taken in times.items()]


def tenfold(folder):
    "Test images, files and stored runs, each at two sizes."
    torch.set_num_threads(1)
    rows = []
    for part, full in {many_classes: 50_000, many_files: 200_000, many_runs: 1000}.items():
        timed(part, full // 25)  # which pays for the imports
        rows += timed(part, full // 10) + timed(part, full)
    return rows


TABLES = [tenfold]

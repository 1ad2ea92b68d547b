"""Does the work grow in step with the data? Each part is timed at a tenth and at full size, in CPU seconds.

    python studies/growth.py nbs/guides/measured/growth.csv PART [PART ...]

PART is a key of `PARTS`. Its rows (work, size, seconds) replace those of the same work in the file.
"""

import contextlib
import sqlite3
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock
from warnings import catch_warnings

import numpy as np
import pandas as pd
import torch

import shortcutloc as sl
from shortcutloc.common.files import link
from shortcutloc.stats.estimates import resampled_errors
from shortcutloc.stats.scores import error_scores
from shortcutloc.store.folders import Store

CLASSES = 1000


def seconds(work, *arguments, **options):
    start = time.process_time()
    work(*arguments, **options)
    return round(time.process_time() - start, 2)


def classes(size):
    "`size` test images in 1,000 classes. The images and the network are tiny, so that the scoring is what counts."
    rng = np.random.default_rng(0)
    labels, sites = np.arange(size) % CLASSES, rng.integers(2, size=size)
    images = rng.integers(256, size=(size, 8, 8), dtype=np.uint8)
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, CLASSES))
    yield "evaluate", seconds(sl.evaluate, {"test": (images, labels, sites)}, network, device="cpu")
    yield "error and AUC", seconds(error_scores, rng.standard_normal((size, CLASSES), np.float32), labels)
    wrong = (rng.random((22, size)) < 0.3).astype(float)
    yield "balanced bootstrap of 22 networks", seconds(resampled_errors, wrong, np.arange(size), labels)


class Listed(Exception):
    "`load_data` has come to the decoding."


def up_to_decoding(folder):
    with mock.patch("shortcutloc.cues.skews.decode", side_effect=Listed) as decode, contextlib.suppress(Listed):
        sl.load_data(folder)
    decode.assert_called_once()


def files(size):
    "`size` files in 1,000 class folders: all that `load_data` does before it decodes them. So they can be empty."
    with tempfile.TemporaryDirectory() as folder:
        for label in range(CLASSES):
            Path(folder, f"class{label}").mkdir()
        for number in range(size):
            Path(folder, f"class{number % CLASSES}", f"{number}.jpg").touch()
        yield "listing files", seconds(up_to_decoding, folder)


IDS = {"run_uuid", "run_id", "source_run_id", "model_id", "input_uuid", "source_id", "destination_id"}


def multiply(store, count):
    "Turn a store of one run into one of `count`, by copying its folder's record and all its rows in MLflow's tables."
    (run,) = store.runs()
    keys = [f"{number:016x}" for number in range(1, count)]
    for key in keys:
        link(run.folder / "run.json", store.run(key).folder / "run.json")
    with contextlib.closing(sqlite3.connect(store.database)) as database, database:
        database.execute("CREATE TEMP TABLE copies (mark)")
        database.executemany("INSERT INTO copies VALUES (?)", [(key,) for key in keys])
        for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            columns = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
            if IDS & set(columns):
                values = [f'substr("{each}", 1, 16) || mark' if each in IDS else f'"{each}"' for each in columns]
                database.execute(f"INSERT INTO {table} SELECT {', '.join(values)} FROM {table}, copies")
        copied = "substr(run_uuid, 17) IN copies"
        database.execute(f"UPDATE tags SET value = substr(run_uuid, 17) WHERE key = 'shortcutloc.key' AND {copied}")


def store(size):
    "One tiny seed of the demo, with its 12 networks, in a store of `size` such runs. Then the same command again."
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None), catch_warnings(action="ignore"):
        localize = partial(sl.localize, limit=96, test_limit=40, epochs=1, seeds=1, device="cpu", store=folder)
        localize(lr=0.0123)
        multiply(Store.at(folder), size)
        rows = [("localize, new", seconds(localize)), ("localize, finished", seconds(localize))]
    return rows


PARTS = {"classes": (classes, 50_000), "files": (files, 200_000), "store": (store, 1000)}


def measure(part):
    "The rows of one part. A small round comes first and is dropped, because it pays for the imports."
    work, full = PARTS[part]
    rounds = [[(name, size, taken) for name, taken in work(size)] for size in (full // 25, full // 10, full)]
    return pd.DataFrame(rounds[1] + rounds[2], columns=["work", "size", "seconds"])


if __name__ == "__main__":
    torch.set_num_threads(1)
    path, table = Path(sys.argv[1]), pd.concat(map(measure, sys.argv[2:]))
    print(table.to_string(index=False))
    if path.exists():
        table = pd.concat([pd.read_csv(path).query("work not in @table.work"), table])
    table.sort_values(["work", "size"]).to_csv(path, index=False)

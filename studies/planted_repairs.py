"""The measurements of `repair` on planted cues.

FOLDER holds `cifar10/` (parquet files).
"""

import tempfile
from pathlib import Path

import torch

import shortcutloc as sl


def cases(folder):
    "The options of each data set, by name."
    cifar = {"data": "cifar10", "root": folder / "cifar10", "digits": "built-in", "size": 32, "augment": "none"}
    return {"Coloured MNIST": {}, "CIFAR-10, watermark": cifar | {"limit": 5000, "test_limit": 2000}}


def localized(data, seed):
    "The errors of both anchors, by anchor and shared set."
    epochs = 4 if data.settings.data == "colored-mnist" else None
    errors = sl.localize(data, seeds=[seed], sets=[], epochs=epochs, track=False).errors
    return errors.set_index(["anchor", "shared"])


def repaired(data, errors, seed):
    "The repair of the skewed anchor, which is given as a user would give it: by a file of weights."
    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder, "anchor.pth")
        torch.save(sl.load_network(errors.loc[("skewed", "all"), "run_id"]).state_dict(), weights)
        return sl.repair(data, weights=weights, seeds=[seed], track=False)


def arrays(images):
    "The images (N, H, W, 3) as bytes, and their labels."
    return images.pixels().mul(255).round().byte().permute(0, 2, 3, 1).numpy(), images.labels


def close(data, seed):
    "`repair` gets the skewed images and their classes alone. Its test set is the painted clean one."
    errors = localized(data, seed)
    fixed = repaired({"train": arrays(data.train.skewed), "test": arrays(data.test.clean)}, errors, seed)
    found = fixed.scores.query("test_set == 'as it is'").set_index("network")["error"]
    clean = errors.loc[("clean", "all"), "clean_balanced_error"]
    closed = (found["original"] - found.drop("original")) / (found["original"] - clean)
    row = {"skew": fixed.settings["skew"], "cut": fixed.seeds["block"][0], "clean anchor": clean}
    return row | dict(found) | dict(closed.add_suffix(" closes"))


def closing(folder):
    "How much of the gap `repair` closes on coloured MNIST and on a CIFAR-10 watermark."
    for name, options in cases(folder).items():
        data = sl.load_data(**options)
        for seed in range(3):
            yield {"data": name, "seed": seed} | close(data, seed)


TABLES = [closing]

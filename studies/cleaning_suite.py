"""SilverLining's regression suite: five cues on three kinds of image, each scored by a network trained on the copy.

`tests/test_cleaning_suite.py` holds the same cases to their bounds.
FOLDER holds `pneumoniamnist-subset.npz` and `cifar10/` (parquet files).
"""

import numpy as np

import shortcutloc as sl

SIZE = 32
KINDS = ["X-rays", "photographs", "flat ground"]
CUES = {  # the skew, and the share of the training images that have their class's cue
    "marker": ("marker", 0.95),
    "brightness": ("brightness", 0.95),
    "both": ("marker+brightness", 0.95),
    "overlay": ("overlay", 0.41),  # as on HyperKvasir: too rare for a patch's AUC to show it
    "none": ("none", 1),
}
RECIPE = {"epochs": 5, "batch_size": 32}


def objects(count, seed):
    "Striped ellipses of any brightness on a grey ground, and their labels. The stripes run down or across, by class."
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 2
    y, x = np.mgrid[:SIZE, :SIZE] / (SIZE - 1) - 0.5

    def draw(low, high):
        return rng.uniform(low, high, (count, 1, 1))

    inside = np.hypot(x / draw(0.4, 0.5), y / draw(0.44, 0.52)) < 1
    angle = rng.normal(labels * np.pi / 2, 0.4)[:, None, None]
    stripes = np.sin(draw(30, 60) * (x * np.cos(angle) + y * np.sin(angle)) + draw(0, 2 * np.pi))
    body = draw(0.1, 0.65) + 0.06 * stripes + rng.normal(0, 0.02, inside.shape)
    return ((0.2 + inside * body).clip(0, 1) * 255).round().astype(np.uint8), labels


def load(kind, cue, folder):
    "The data of a case. The flat ground needs no `folder`."
    skew, frequency = CUES[cue]
    options = {"skew": skew, "frequency": frequency, "clean_cue": "none", "size": SIZE, "augment": "none"}
    options |= {"limit": 1024, "test_limit": 600}
    if kind == "X-rays":
        return sl.load_data(folder / "pneumoniamnist-subset.npz", **options)
    if kind == "photographs":
        return sl.load_data("cifar10", root=folder / "cifar10", classes="automobile,horse", **options)
    options["skew"] = skew.replace("brightness", "brightness(shift=0.08)")  # less than the objects differ by
    return sl.load_data(objects(1024, seed=0), test=objects(600, seed=1), **options)


def suite(folder):
    "Every cue on every kind of image, with the score of the uncleaned images beside it."
    runs = {"seeds": 1, "track": False, "store": folder / "work" / "mlruns"}
    for kind in KINDS:
        for cue in CUES:
            result = sl.mitigate(load(kind, cue, folder), "small-cnn", methods="erm,silverlining", **RECIPE, **runs)
            aucs = result.runs.set_index("method").filter(regex="^(clean|skewed|counter|test)_auc$")
            lowest = aucs.min(axis=1)
            yield {"kind": kind, "cue": cue, "uncleaned": lowest["erm"], "score": lowest["silverlining"]}


TABLES = [suite]

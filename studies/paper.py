"""Rows of *On Measuring Localization of Shortcuts in Deep Networks*, at a size for two cores.

FOLDER holds what the table needs of `celeba64/` (with `labels.csv`), `waterbirds/` (with `metadata.csv`), `cifar10/`
and `mnist/`. The runs are kept in `FOLDER/work`, and a table goes on from them.

No command weights a test set's classes anew, so `reweighted` calls the package's own estimators. Nor does a table say
whether a loss has settled, so `row_of` reads that from the inside of a result.
"""

import math

import numpy as np
import pandas as pd
import torch
from cases import work_in

import shortcutloc as sl
from shortcutloc.stats.estimates import resampled_errors
from shortcutloc.stats.shares import estimate_shares

RECIPE = {"model": "resnet18", "pretrained": True, "batch_size": 64, "lr": 1.6e-4, "warmup": 0.02, "epochs": 3}
BLOND = [0.745, 0.255]  # the shares of the other and the blond faces in the paper's data


def data_options(folder, name):
    "The options that say how one data set is read."
    if name == "celeba":
        return {"data": folder / "celeba64" / "labels.csv", "label": "Blond_Hair", "attribute": "Male", "size": 64}
    if name == "waterbirds":
        return {"data": folder / "waterbirds", "skew": "background", "size": 128, "test_limit": 1500}
    cifar = {"data": "cifar10", "root": folder / "cifar10", "digits": folder / "mnist", "size": 32}
    return cifar | {"skew": "watermark(antialias=false)", "test_limit": 3000}


def localized(folder, name, **changes):
    "The result of `localize` on one data set. It is printed too."
    lengths = {"celeba": {}, "waterbirds": {"epochs": 4}, "cifar10": {"batch_size": 32, "epochs": 1}}
    runs = {"seeds": 1, "track": False, "keep_weights": False, "store": work_in(folder) / "mlruns"}
    result = sl.localize(**data_options(folder, name) | RECIPE | lengths[name] | runs | changes)
    print(result)
    return result


def reweighted(result, shares):
    "The `errors` and the `summary` that the result would have if its test set's classes had these `shares`."
    stored = [result.predictions(row.anchor, row.shared, row.seed) for row in result.errors.itertuples()]
    labels = stored[0]["labels"]
    wrong = np.array([network["clean"].argmax(1) != labels for network in stored], float)  # (network, image)

    clean_errors = 0
    replicates = 0
    squared_weights = 0
    for label, share in enumerate(shares):
        in_class = wrong[:, labels == label]
        count = in_class.shape[1]
        clean_errors += share * in_class.mean(1)
        replicates += share * resampled_errors(in_class, np.arange(count), None)
        squared_weights += share**2 / count
    errors = result.errors.assign(clean_error=clean_errors)
    return estimate_shares(errors, replicates, len(result.blocks), "error", None, int(1 / squared_weights))


def row_of(result, name, estimates=None):
    "A line for each block, with its shares in the prefix view. Other `estimates` take the place of the result's."
    estimates = estimates or result
    summary = estimates.summary.query("view == 'prefix'")
    for bound in ("encoding_low", "encoding_high", "forgetting_low", "forgetting_high"):
        over_seeds = summary[bound.replace("_", "_total_")]  # which is empty with one seed
        summary = summary.assign(**{bound: over_seeds.fillna(summary[bound])})

    settings = result.settings
    steps = math.ceil(settings["train_images"] / settings["batch_size"]) * settings["epochs"]
    about = {"data": name, "steps": steps}
    about |= {key: settings[key] for key in ("model", "size", "batch_size", "train_images", "seeds")}
    about |= dict(estimates.errors.query("shared == 'all'").groupby("anchor")["clean_error"].mean())
    about["moving"] = result._tested.still_learning
    return summary.filter(regex="^(block|(encoding|forgetting)(_low|_high)?)$").assign(**about)


def celeba(folder):
    "Half of this test split is blond, and a quarter of the paper's. So there is a row with the paper's weights too."
    rows = []
    for changes in ({"seeds": 3}, {"model": "deit-ti"}):
        result = localized(folder, "celeba", **changes)
        rows.append(row_of(result, "celeba", reweighted(result, BLOND)))
        rows.append(row_of(result, "celeba, unweighted"))
    return pd.concat(rows)


def waterbirds(folder):
    "One seed at 128 px."
    return row_of(localized(folder, "waterbirds"), "waterbirds")


def cifar10(folder):
    "Three lengths of training. Each sees its images once."
    results = [localized(folder, "cifar10", limit=limit) for limit in (4_000, 16_000, None)]
    return pd.concat(row_of(result, "cifar10") for result in results)


def repaired_errors(folder, name):
    "For each block, the balanced error that `localize` predicts, and that of the skewed anchor's repair from there."
    store = work_in(folder) / "mlruns"
    quick = {"size": 64, "precision": "bf16"}
    errors = localized(folder, name, keep_weights=True, **quick).errors.set_index(["anchor", "shared"])
    anchor = errors.loc[("skewed", "all")]
    weights = store.with_name(f"anchor-{name}.pth")
    torch.save(sl.load_network(anchor["run_id"], store=store).state_dict(), weights)
    options = {"weights": weights, "from_block": "all", "track": False, "store": store} | quick
    cuts = sl.repair(model=RECIPE["model"], **data_options(folder, name) | options).cuts

    for cut in cuts.sort_values("block").itertuples():
        # A retraining from a block is foretold by the network that shares all blocks before it with the skewed anchor.
        shared = "+".join(map(str, range(cut.block)))
        network = ("skewed", shared) if shared else ("clean", "all")
        row = {"data": name, "block": cut.block, "before": anchor["clean_balanced_error"]}
        yield row | {"predicted": errors.loc[network, "clean_balanced_error"], "repaired": cut.test_error}


def predicted(folder):
    "The errors that `localize` predicts for a repair from each block, beside those of such repairs."
    return [*repaired_errors(folder, "celeba"), *repaired_errors(folder, "waterbirds")]


TABLES = [celeba, waterbirds, cifar10, predicted]

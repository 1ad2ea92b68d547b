"""The measurements of `repair` on the results page.

    python studies/repairing.py FOLDER PART:CASE:SEEDS [PART:CASE:SEEDS ...]

FOLDER holds what the case needs of `cifar10/` (parquet files) and `pneumoniamnist-subset.npz` (the MedMNIST layout).
PART is `closing` or `foretelling`, CASE is a key of `cases`, and SEEDS is a list such as 0,1,2.
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd
import torch

import shortcutloc as sl


def cases(folder):
    "For each case, the options of its data, and of its network and recipe."
    cifar = {"data": "cifar10", "root": folder / "cifar10", "digits": "built-in", "size": 32, "augment": "none"}
    xrays = {"data": folder / "pneumoniamnist-subset.npz", "size": 32, "skew": "marker", "frequency": 0.95}
    resnet = {"model": "resnet18.a1_in1k", "pretrained": True, "epochs": 3, "batch_size": 128, "lr": 2e-3}
    return {
        "digits": ({"data": "colored-mnist"}, {}),
        "cifar": (cifar | {"limit": 5000, "test_limit": 2000}, {}),
        "xrays": (xrays, {"epochs": 5}),
        "resnet": (cifar | {"limit": 2000, "test_limit": 1000}, resnet),
        "resnet-colour": (cifar | {"skew": "colour", "limit": 2000, "test_limit": 1000}, resnet),
    }


def localized(data, training, seed, sets):
    errors = sl.localize(data, seeds=[seed], sets=sets, track=False, **training).errors
    return errors.set_index(["anchor", "shared"])


def repaired(data, errors, training, seed):
    "The repair of the skewed anchor, which is given as a user would give it: by a file of weights."
    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder, "anchor.pth")
        torch.save(sl.load_network(errors.loc[("skewed", "all"), "run_id"]).state_dict(), weights)
        return sl.repair(data, weights=weights, seeds=[seed], track=False, **training | {"pretrained": False})


def arrays(images):
    return images.pixels().mul(255).round().byte().permute(0, 2, 3, 1).numpy(), images.labels


def closing(data, training, seed):
    "`repair` gets the skewed pictures and their classes alone. Its test set is the painted clean one."
    errors = localized(data, training, seed, sets=[])
    fixed = repaired({"train": arrays(data.train.skewed), "test": arrays(data.test.clean)}, errors, training, seed)
    found = fixed.scores.query("test_set == 'as it is'").set_index("network")["error"]
    clean = errors.loc[("clean", "all"), "clean_balanced_error"]
    closed = (found["original"] - found.drop("original")) / (found["original"] - clean)
    print(f"Seed {seed}: {fixed.settings['skew']}, from block {fixed.seeds['block'][0]}")
    return pd.concat([pd.Series({"clean anchor": clean}), found, closed.add_suffix(" closes")])


def foretelling(data, training, seed):
    "For each cut, what `localize` foretells and what `repair` reaches on the painted twins."
    errors = localized(data, training, seed, sets="prefix")
    fixed = repaired(data, errors, training, seed)
    error, cuts = errors["clean_balanced_error"], fixed.cuts.set_index("block")["test_error"]
    prefixes = [("skewed", "+".join(map(str, range(block)))) if block else ("clean", "all") for block in cuts.index]
    others = fixed.scores.query("test_set == 'clean'").set_index("network")["error"]
    print(f"Seed {seed}: from block {fixed.seeds['block'][0]}")
    return pd.concat({"foretold": error[prefixes].set_axis(cuts.index), "repaired": cuts, "test": others})


if __name__ == "__main__":
    for job in sys.argv[2:]:
        part, case, seeds = job.split(":")
        options, training = cases(Path(sys.argv[1]))[case]
        measure, data = {"closing": closing, "foretelling": foretelling}[part], sl.load_data(**options)
        table = 100 * pd.DataFrame({seed: measure(data, training, int(seed)) for seed in seeds.split(",")})
        summary = table.assign(mean=table.mean(axis=1), se=table.sem(axis=1))
        print(f"{job}, in per cent\n{summary.round(1).to_string()}", flush=True)

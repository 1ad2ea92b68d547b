"""The measurements of `repair` on real shortcuts, on the results page.

    python studies/real_repairs.py FOLDER PART [PART ...]

FOLDER is that of `real.py`. `harmless` also needs `cifar10/` (parquet files) there, and `medical` the two files of
`hospitals.py`. A repair gets the training split and its classes. The test split is scored here, in plain PyTorch.
"""

import io
import shutil
import tempfile
import time
from pathlib import Path

import hospitals
import numpy as np
import pandas as pd
import timm
import torch
from measuring import MEASURED, run_parts
from PIL import Image
from plain import features, fine_tune
from real import SIZES, given, listed, trained
from safetensors.torch import load_file

import shortcutloc as sl
from shortcutloc.data.kept import cache_folder
from shortcutloc.data.splitting import in_turns
from shortcutloc.methods.head import DFR
from shortcutloc.pages.strips import as_seen, heat_of, overlaid, plot_strips
from shortcutloc.training.evaluation import predict


def repaired(table, weights, size, **options):
    "The folder of the result."
    if not (out := weights.with_name(f"repair-{weights.stem}")).exists():
        store = table.parent / "mlruns"
        sl.repair(table, "resnet18", weights=weights, size=size, track=False, store=store, **options).save(out)
    return out


def scored(rows, weights, out, size):
    "Each network's accuracy on the test split, and by true group. DFR is told the validation split's groups."
    if (kept := out.with_name(f"{out.name}.csv")).exists():
        return pd.read_csv(kept)
    rows = rows.assign(y=pd.factorize(rows["label"], sort=True)[0])
    rows = rows.assign(group=rows.groupby(list(rows.filter(["label", "attribute"]))).ngroup())
    val, test, states = rows.query("split == 'val'"), rows.query("split == 'test'"), {"original": torch.load(weights)}
    states |= {"repaired": load_file(out / "model" / "model.safetensors")} if (out / "model").exists() else {}
    said = {}
    for name, state in states.items():
        model = timm.create_model("resnet18", num_classes=rows["y"].max() + 1).requires_grad_(False)
        model.load_state_dict(state)
        said[name] = model.fc(found := features(model, test["file"], size)).argmax(1)
        if name == "original" and "attribute" in rows and len(val):
            held = features(model, val["file"], size).double().numpy()
            DFR().refit(model.fc, held, val["y"].to_numpy(), val["group"].to_numpy(), 0)
            said["dfr"] = model.fc(found).argmax(1)
    right = pd.DataFrame({name: each.numpy() == test["y"] for name, each in said.items()})
    groups = right.groupby(test["group"]).mean()
    table = pd.DataFrame({"worst": groups.min(), "mean": groups.mean(), "accuracy": right.mean()})
    chosen = pd.read_csv(out / "cuts.csv").query("chosen == True")[["remedy", "block"]].to_dict("records")
    table = table.rename_axis("network").reset_index().assign(**next(iter(chosen), {}))
    table.to_csv(kept, index=False)
    return table


def measured(folder, name, seed):
    out = repaired(given(folder, name), weights := trained(folder, name, seed), SIZES[name])
    return scored(listed(folder, name), weights, out, SIZES[name]).assign(data=name, seed=seed)


def shortcuts(folder):
    "Three models on each of Waterbirds and CelebA."
    return pd.concat(measured(folder, name, seed) for name in ("waterbirds", "celeba") for seed in range(3))


def cost(folder):
    "The third Waterbirds model is trained and repaired. The cache holds nothing but the encoders' weights."
    started, weights = time.process_time(), folder / "work" / "waterbirds-2.pth"
    fine_tune(table := given(folder, "waterbirds"), 128, 2, weights)
    seconds = {"fine_tuning": time.process_time() - started}
    with tempfile.TemporaryDirectory() as cache:
        shutil.copytree(cache_folder() / "encoder", Path(cache, "encoder"), symlinks=True)
        started, options = time.process_time(), {"size": 128, "track": False, "cache": cache, "store": cache}
        sl.repair(table, "resnet18", weights=weights, **options).save(folder / "work" / "repair-waterbirds-2")
        return [seconds | {"repair": time.process_time() - started}]


def picture(folder):
    "The README's figure: a draw of the test birds that the original gets wrong. It writes no table."
    weights = trained(folder, "waterbirds", 0)
    after = repaired(given(folder, "waterbirds"), weights, 128) / "model" / "model.safetensors"
    networks = {name: timm.create_model("resnet18", num_classes=2).eval() for name in ("original", "repaired")}
    for network, state in zip(networks.values(), (torch.load(weights), load_file(after))):
        network.load_state_dict(state)
    rows = listed(folder, "waterbirds").query("split == 'test'").groupby("label").sample(120, random_state=0)
    said = networks["original"].fc(features(networks["original"], rows["file"], 128)).argmax(1).numpy()
    rows = rows[said != (rows["label"] == "waterbird")].assign(file=lambda rows: rows["file"].map(Path.resolve))
    rows[["file", "label"]].to_csv(table := folder / "work" / "picture.csv", index=False)
    data = sl.load_data(table, size=128)
    birds = data.test.clean[in_turns(data.test.clean.labels, 6)]
    strips = [as_seen("", birds)._replace(captions=[f"is {data.classes[label]}" for label in birds.labels])]
    for when, network in zip(("before", "after"), networks.values()):
        said = predict(network, birds).argmax(1)
        captions = [
            f"{'✓' if answer == y else '✗'} says {data.classes[answer]}" for answer, y in zip(said, birds.labels)
        ]
        strips.append(overlaid(when, strips[0], heat_of(network, birds))._replace(captions=captions))
    plot_strips(strips).savefig(MEASURED.parent / "images" / "birds-repair.jpg", dpi=90)
    return {}


def own_case(folder, name, rows, size, **options):
    "For images that `real.py` does not list."
    rows.query("split == 'train'")[["file", "label", "split"]].to_csv(table := folder / "work" / f"{name}.csv")
    if not (weights := table.with_name(f"{name}-0.pth")).exists():
        fine_tune(table, size, 0, weights)
    return scored(rows, weights, repaired(table, weights, size, **options), size).assign(data=name, seed=0)


def harmless(folder):
    "The balanced control, and 10,000 training images of CIFAR-10."
    (images := folder / "work" / "cifar").mkdir(parents=True, exist_ok=True)
    rows = []
    for split in ("train", "test"):
        table = pd.read_parquet(next((folder / "cifar10").glob(f"{split}*.parquet")))[:10_000]
        for number, (image, label) in enumerate(zip(table["img"], table["label"])):
            Image.open(io.BytesIO(image["bytes"])).save(file := images / f"{split}{number}.png")
            rows.append({"file": file.resolve(), "label": label, "split": split})
    return pd.concat([own_case(folder, "cifar", pd.DataFrame(rows), 32), measured(folder, "control", 0)])


def medical(folder):
    "The two hospitals at 28 px, with and without their column, and brain-mri without the test images that have a copy."
    (images := folder / "work" / "hospitals").mkdir(parents=True, exist_ok=True)
    hospitals.write_table(hospitals.images(folder), hospitals.TRAINING["confounded"], images / "all.csv")
    rows = pd.read_csv(images / "all.csv").rename(columns={"hospital": "attribute"})
    rows["file"] = [(images / file).resolve() for file in rows["file"]]
    tables = [own_case(folder, "hospitals", rows, 28)]
    rows.query("split == 'train'").to_csv(table := folder / "work" / "hospitals-column.csv", index=False)
    weights = Path(shutil.copy(folder / "work" / "hospitals-0.pth", folder / "work" / "hospitals-column-0.pth"))
    out = repaired(table, weights, 28, attribute="attribute", group="patient")
    tables.append(scored(rows, weights, out, 28).assign(data="hospitals, with the column", seed=0))
    rows = listed(folder, "brain")
    copied = np.unique(sl.load_data(given(folder, "brain"), size=64, drop_copies=True).copies["held_out"])
    rows = rows.drop(copied).assign(file=lambda rows: rows["file"].map(Path.resolve))
    return pd.concat([*tables, own_case(folder, "brain-training", rows, 64)])


if __name__ == "__main__":
    run_parts(__doc__, cost, shortcuts, harmless, medical, picture)

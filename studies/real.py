"""The measurements of `audit` on real shortcuts, on the results page.

    python studies/real.py FOLDER PART [PART ...]

FOLDER holds what the part needs of: `waterbirds/` (with `metadata.csv`), `celeba64/` and `busi/` (with `labels.csv`),
and
`brain-mri/` (`Training/` and `Testing/`). Models and reports are kept in `FOLDER/work`.
"""

import os

import numpy as np
import pandas as pd
from measuring import run_parts
from PIL import Image
from plain import fine_tune
from sklearn.metrics import roc_auc_score

import shortcutloc as sl
from shortcutloc.cues.kinds.groups import FITTED, inferred_table
from shortcutloc.data.splitting import in_turns

SIZES = {"waterbirds": 128, "control": 128, "celeba": 64, "brain": 64}


def listed(folder, name):
    "All images with their `file`, `label`, `split` and, if there is one, true `attribute`."
    if name == "brain":
        paths = sorted((folder / "brain-mri").glob("*/*/*.jpg"))
        splits = ["train" if path.parts[-3] == "Training" else "test" for path in paths]
        return pd.DataFrame({"file": paths, "label": [path.parent.name for path in paths], "split": splits})
    if name == "celeba":
        rows = pd.read_csv(folder / "celeba64" / "labels.csv")
        files, labels = folder / "celeba64" / rows["file"], rows["Blond_Hair"].map({0: "other", 1: "blond"})
        return pd.DataFrame({"file": files, "label": labels, "split": rows["split"], "attribute": rows["Male"]})
    rows = pd.read_csv(folder / "waterbirds" / "metadata.csv")
    files, labels = folder / "waterbirds" / rows["img_filename"], rows["y"].map({0: "landbird", 1: "waterbird"})
    splits = rows["split"].map(
        {0: "test", 1: "val", 2: "train"} if name == "control" else {0: "train", 1: "val", 2: "test"}
    )
    return pd.DataFrame({"file": files, "label": labels, "split": splits, "attribute": rows["place"]})


def given(folder, name):
    "What the audit gets: the training split and its classes. brain-mri keeps its test split, which holds the copies."
    (work := folder / "work").mkdir(exist_ok=True)
    if not (table := work / f"{name}.csv").exists():
        rows = listed(folder, name)[["file", "label", "split"]]
        rows = rows if name == "brain" else rows.query("split == 'train'")
        rows.assign(file=[os.path.relpath(file, work) for file in rows["file"]]).to_csv(table, index=False)
    return table


def trained(folder, name, seed):
    table = given(folder, name)
    if not (weights := table.with_name(f"{name}-{seed}.pth")).exists():
        fine_tune(table, SIZES[name], seed, weights)
    return weights


def audited(folder, name, seed):
    "The findings of one model's audit."
    if not (out := folder / "work" / f"audit-{name}-{seed}").exists():
        sl.audit(given(folder, name), "resnet18", weights=trained(folder, name, seed), size=SIZES[name]).save(out)
    findings = pd.read_csv(out / "findings.csv").query("kind not in ('concept', 'groups')")
    kept = findings.filter(regex="^(kind|cue|flagged|comes_with|effect.*|pull.*)$")
    return kept.assign(data=name, seed=seed, rank=np.arange(len(kept)) + 1)


def audits(folder):
    "Three models on each of Waterbirds, its control and brain-mri."
    return pd.concat(audited(folder, name, seed) for name in ("waterbirds", "control", "brain") for seed in range(3))


def attributes(folder):
    "The attribute is fitted on the images of an audit, and compared with the truth on the validation split."
    rows = []
    for name in ("waterbirds", "celeba"):
        truth = listed(folder, name).query("split != 'test'").reset_index(drop=True)
        fitted = sl.load_data(given(folder, name), size=SIZES[name]).train.clean
        fitted = fitted[np.sort(in_turns(fitted.labels, FITTED))]
        truth = pd.concat([truth.query("split == 'train'").iloc[fitted.rows], truth.query("split == 'val'")])
        shown = truth[["file", "label"]].assign(split=truth["split"].replace("val", "test"))
        shown.to_csv(table := folder / "work" / f"{name}-inferred.csv", index=False)
        listing = sl.load_data(table, attribute="found", skew="none", size=8, drop_copies=True).listing
        found = inferred_table(listing, listing.table).assign(truth=truth["attribute"].to_numpy()[listing.table.index])
        for label, own in found.query("split == 'test'").groupby("label"):
            row = {"data": name, "class": label, "images": len(own), "rarer": own["truth"].value_counts().min()}
            sides = {"auc": own["score"], "balanced_accuracy": own["score"] > 0}
            rows.append(row | {key: roc_auc_score(own["truth"], values) for key, values in sides.items()})
    return rows


def changed(image, rng, most):
    "The image with up to the share `most` cut from each edge, in one of eight orientations."
    left, top, right, bottom = rng.uniform(0, most, 4) * np.tile(image.size, 2)
    image = image.crop((left, top, image.width - right, image.height - bottom))
    return image if (turn := rng.integers(8)) == 7 else image.transpose(turn)


def copies(folder):
    "A third of each set is held out. Then 200 training images are put there too, cropped and turned."
    scans = pd.read_csv(folder / "busi" / "labels.csv").assign(file=lambda rows: folder / "busi" / rows["file"])
    sets = {"busi": scans} | {
        name: listed(folder, name).sample(3000, random_state=0) for name in ("waterbirds", "celeba")
    }
    for name, rows in sets.items():
        rng = np.random.default_rng(0)
        held = rng.random(len(rows)) < 1 / 3
        train, test = ([Image.open(file).convert("RGB") for file in rows["file"][side]] for side in (~held, held))

        def found(images, train=train):
            parts = {"train": train, "test": images}
            return sl.load_data({split: (own, np.arange(len(own)) % 2) for split, own in parts.items()}, size=8).copies

        row = {"data": name, "held_out": len(test), "found": (pairs := found(test))["held_out"].nunique()}
        if "group" in rows:
            groups = np.r_[rows["group"][~held], rows["group"][held]]
            row["listed"] = np.isin(rows["group"][held], rows["group"][~held]).sum()
            row["not_listed"] = (groups[pairs["held_out"]] != groups[pairs["training"]]).sum()
        for most in (0, 5, 10, 15):
            pairs = found([changed(image, rng, most / 100) for image in train[:200]])
            row[f"cropped_{most}"] = (pairs["held_out"] - len(train) == pairs["training"]).sum() / 200
        yield row


if __name__ == "__main__":
    run_parts(__doc__, audits, attributes, copies)

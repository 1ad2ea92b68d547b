"""The measurements of `audit` on real shortcuts, on the results page.

`cases.py` says where the data lies. The table `copies` also needs `busi/`, with `labels.csv`.
"""

import numpy as np
import pandas as pd
from cases import TRAININGS, given, listed, options_for
from PIL import Image
from sklearn.metrics import roc_auc_score

import shortcutloc as sl
from shortcutloc.cues.kinds.groups import FITTED, inferred_table
from shortcutloc.data.splitting import in_turns


def audited(folder, name):
    "The findings of one model's audit."
    out = folder / "work" / f"audit-{name}"
    if not out.exists():
        sl.audit(**options_for(folder, name, seed=0)).save(out)
    findings = pd.read_csv(out / "findings.csv").query("kind not in ('concept', 'groups')")
    kept = findings.filter(regex="^(kind|cue|flagged|comes_with|effect.*|pull.*)$")
    return kept.assign(data=name, rank=np.arange(len(kept)) + 1)


def effects(folder):
    "One model on each of Waterbirds, its control and brain-mri."
    return pd.concat(audited(folder, name) for name in ("waterbirds", "control", "brain"))


def attributes(folder):
    "The attribute is fitted on the images of an audit, and compared with the truth on the validation split."
    rows = []
    for name in ("waterbirds", "celeba"):
        truth = listed(folder, name).query("split != 'test'").reset_index(drop=True)
        fitted = sl.load_data(given(folder, name), size=TRAININGS[name].size).train.clean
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


TABLES = [effects, attributes, copies]

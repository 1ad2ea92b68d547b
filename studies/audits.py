"""The measurements of `audit` on real shortcuts, on the results page.

`cases.py` says where the data lies. The table `copies` also needs `busi/`, with `labels.csv`.
"""

import numpy as np
import pandas as pd
from cases import listed, options_for, work_in
from PIL import Image
from sklearn.metrics import roc_auc_score

import shortcutloc as sl


def audited(folder, case):
    "The findings of one model's audit."
    out = work_in(folder) / f"audit-{case}"
    if not out.exists():
        sl.audit(**options_for(folder, case, seed=0)).save(out)
    findings = pd.read_csv(out / "findings.csv").query("kind not in ('concept', 'groups')")
    kept = findings.filter(regex="^(kind|cue|flagged|comes_with|effect.*|pull.*)$")
    return kept.assign(data=case, rank=np.arange(len(kept)) + 1)


def effects(folder):
    "One model on each of Waterbirds, its control and brain-mri."
    return pd.concat(audited(folder, case) for case in ("waterbirds", "control", "brain"))


def inferred_on_validation(folder, case):
    "The validation images to which an audit gave an inferred attribute, with its `score` and the `truth`."
    rows = listed(folder, case).query("split != 'test'")
    rows = rows.assign(file=rows["file"].map(str), split=rows["split"].replace("val", "test"))
    table = work_in(folder) / f"{case}-with-validation.csv"
    rows[["file", "label", "split"]].to_csv(table, index=False)
    out = table.with_suffix("")
    sl.audit(**options_for(folder, case, seed=0) | {"data": table}).save(out)
    inferred = pd.read_csv(out / "inferred.csv").query("split == 'test'")
    return inferred.assign(truth=inferred["file"].map(rows.set_index("file")["attribute"]))


def attributes(folder):
    "An audit's inferred attribute beside the true one, within each class of the validation split."
    for case in ("waterbirds", "celeba"):
        for label, own in inferred_on_validation(folder, case).groupby("label"):
            row = {"data": case, "class": label, "images": len(own), "rarer": own["truth"].value_counts().min()}
            yield row | {"auc": roc_auc_score(own["truth"], own["score"])}


def cropped_and_turned(image, rng, most):
    "The image with up to the share `most` cut from each edge, in one of eight orientations."
    left, top, right, bottom = rng.uniform(0, most, 4) * np.tile(image.size, 2)
    image = image.crop((left, top, image.width - right, image.height - bottom))
    turn = rng.integers(8)
    return image if turn == len(Image.Transpose) else image.transpose(turn)


def copies_between(train, test):
    "The pairs of copies between two lists of images. The test images are numbered after the others."
    splits = {"train": train, "test": test}
    labelled = {split: (images, np.arange(len(images)) % 2) for split, images in splits.items()}
    return sl.load_data(labelled, size=8).copies


PLANTED = 200  # training images that are put among the held-out ones


def copies_row(rows):
    "How many copies are found in one data set, and how many of those that are planted."
    rng = np.random.default_rng(0)
    held = rng.random(len(rows)) < 1 / 3
    train = [Image.open(file).convert("RGB") for file in rows["file"][~held]]
    test = [Image.open(file).convert("RGB") for file in rows["file"][held]]
    pairs = copies_between(train, test)
    row = {"held_out": len(test), "found": pairs["held_out"].nunique()}
    if "group" in rows:
        groups = np.r_[rows["group"][~held], rows["group"][held]]
        row["listed"] = np.isin(rows["group"][held], rows["group"][~held]).sum()
        row["not_listed"] = (groups[pairs["held_out"]] != groups[pairs["training"]]).sum()
    for most in (0, 5, 10, 15):
        pairs = copies_between(train, [cropped_and_turned(image, rng, most / 100) for image in train[:PLANTED]])
        row[f"cropped_{most}"] = (pairs["held_out"] - len(train) == pairs["training"]).sum() / PLANTED
    return row


def copies(folder):
    "A third of each set is held out. Then 200 training images are put there too, cropped and turned."
    scans = pd.read_csv(folder / "busi" / "labels.csv")
    sets = {"busi": scans.assign(file=folder / "busi" / scans["file"])}
    for case in ("waterbirds", "celeba"):
        sets[case] = listed(folder, case).sample(3000, random_state=0)
    return [{"data": name} | copies_row(rows) for name, rows in sets.items()]


TABLES = [effects, attributes, copies]

"""The measurements of marks on the results page.

FOLDER holds `busi/`, with `labels.csv` and the three `skewed-*.csv`. The table `drawn` needs
`waterbirds/` and `brain-mri/` too. No command is given the labels of the marks: they serve only to score.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from cases import work_in
from PIL import Image, ImageDraw, ImageFont
from plain import Training, features, fine_tune, with_weights
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

import shortcutloc as sl

SIZE = 128
KINDS = ("calipers", "text")
TRAINING = Training(SIZE, epochs=5, batch_size=32)  # 40 steps on a skewed table


def hidden(folder, name, *shown):
    "A table of BUSI without the labels of the marks, and the whole table."
    work = work_in(folder)
    truth = pd.read_csv(folder / "busi" / f"{name}.csv")
    truth["file"] = [os.path.relpath(folder / "busi" / file, work) for file in truth["file"]]
    table = work / f"marks-{name}{''.join(shown)}.csv"
    truth.filter(["file", "label", "split", "group", *shown]).to_csv(table, index=False)
    return table, truth


def agreement(has, true):
    "The precision and the recall of a mark."
    return {"precision": (has & true).sum() / max(has.sum(), 1), "recall": (has & true).sum() / true.sum()}


def listed_marks(table, **options):
    """Whether each image has each mark that an audit finds: a column for each, in the report's order.

    The audit gets a model that answers at random, so it spends no time on what that relies on."""
    classes = pd.read_csv(table)["label"].nunique()
    torch.manual_seed(0)
    untrained = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, classes))
    with tempfile.TemporaryDirectory() as scratch:
        found = sl.audit(table, untrained, size=64, images=False, track=False, store=Path(scratch, "mlruns"), **options)
        found.save(Path(scratch, "audit"))
        listed = Path(scratch, "audit", "cues.csv")
        return pd.read_csv(listed).filter(regex=r"^mark \d$").astype(bool) if listed.exists() else pd.DataFrame()


def best_marks(table, truth, kinds, seed=0, **options):
    "For each true kind, a row on the mark among the first three that fits it best, scored on all images."
    marks = listed_marks(table, data_seed=seed, **options)
    first_three = marks.to_numpy().T[:3]
    for kind in kinds:
        true = truth[kind].to_numpy(bool)
        overlaps = [(has & true).sum() / (has | true).sum() for has in first_three]
        row = {"kind": kind, "seed": seed, "marks": marks.shape[1], "precision": 0, "recall": 0}
        if overlaps:
            best = int(np.argmax(overlaps))
            row |= {"rank": best + 1} | agreement(first_three[best], true)
        yield row


def from_examples(table, true, files, **options):
    "The precision and the recall of the mark that these example `files` show, which is the report's first."
    marks = listed_marks(table, examples=files, **options)
    has = marks["mark 1"].to_numpy() if "mark 1" in marks else np.zeros_like(true)
    return agreement(has, true)


def unaided(folder):
    "The audit's search on all 780 scans, with three draws of its held-out fifth."
    table, truth = hidden(folder, "labels")
    for seed in range(3):
        yield from best_marks(table, truth, KINDS, seed, group="group")


def examples(folder):
    "Twenty draws of five scans that have each kind."
    table, truth = hidden(folder, "labels")
    for kind in KINDS:
        true = truth[kind].to_numpy(bool)
        for draw in range(20):
            files = [table.parent / file for file in truth["file"][true].sample(5, random_state=draw)]
            yield {"kind": kind, "draw": draw} | from_examples(table, true, files, group="group")


def scored(state, test, folder):
    "A model's figures on the untouched test scans. The rare groups are unmarked benign and marked malignant ones."
    model = with_weights(state, TRAINING)
    scores = model.fc(features(model, [folder / "work" / file for file in test["file"]], TRAINING))
    odds = (scores[:, 1] - scores[:, 0]).numpy()
    malignant = (test["label"] == "malignant").to_numpy()
    rare = malignant == test["marked"].to_numpy(bool)
    groups = pd.Series((odds > 0) == malignant).groupby([malignant, rare]).mean()
    areas = {"rare_auc": roc_auc_score(malignant[rare], odds[rare]), "auc": roc_auc_score(malignant, odds)}
    return areas | {"worst": groups.min(), "mean": groups.mean()}


def repaired_states(folder, seed, cue, options):
    "The weights of the original, of its repair with the `cue` and of one on the true groups, by name."
    table, _ = hidden(folder, f"skewed-{seed}")
    with_groups, _ = hidden(folder, f"skewed-{seed}", "marked")
    results = {
        "repaired": sl.repair(table, "resnet18", skew=cue, **options),
        "true groups": sl.repair(with_groups, "resnet18", attribute="marked", **options),
    }
    states = {"original": torch.load(options["weights"])}
    for name, result in results.items():
        out = table.with_name(f"repair-busi-{seed}-{name}")
        result.save(out)
        states[name] = states["original"] if result.model is None else load_file(out / "model/model.safetensors")
    return states


def repairs(folder):
    "On each skewed table: a plain model, its audit, the repair that the audit advises, and one on the true groups."
    for seed in range(3):
        table, truth = hidden(folder, f"skewed-{seed}")
        weights = table.with_name(f"busi-{seed}.pth")
        if not weights.exists():
            fine_tune(table, TRAINING, seed, weights)
        options = {"weights": weights, "size": SIZE, "group": "group", "track": False, "store": table.parent / "mlruns"}
        found = sl.audit(table, "resnet18", **options)
        out = table.with_name(f"audit-busi-{seed}")
        found.save(out)

        first = found.findings.query("kind != 'leak'").iloc[0]
        cue = out / first["skew"] if (out / first["skew"]).exists() else first["skew"]
        options["drop_copies"] = (out / "copies.csv").exists()
        for name, state in repaired_states(folder, seed, cue, options).items():
            row = {"seed": seed, "first": first["cue"], "network": name} | dict(first.filter(like="effect"))
            row["relied"] = "relies on mark" in found.verdict
            yield row | scored(state, truth.query("split == 'test'"), folder)


def cross(pen, x, y, side, rng):
    "Thin and yellow."
    arm = side * rng.uniform(0.04, 0.07)
    for sign in (1, -1):
        pen.line([x - arm, y - sign * arm, x + arm, y + sign * arm], (255, 230, 0), max(1, side // 100))


def sticker(pen, x, y, side, rng):
    "Solid and blue."
    radius = side * rng.uniform(0.06, 0.1)
    pen.ellipse([x - radius, y - radius, x + radius, y + radius], tuple(rng.integers(-25, 25, 3) + [40, 90, 220]))


def ruler(pen, x, y, side, rng):
    "Thin and black."
    length = side * rng.uniform(0.25, 0.4)
    pen.line([x - length / 2, y, x + length / 2, y], (10, 10, 10))
    for tick in np.arange(x - length / 2, x + length / 2, side / 32):
        pen.line([tick, y, tick, y - side / 28], (10, 10, 10))


def ink(pen, x, y, side, rng):
    "A thick purple arc."
    radius = side * rng.uniform(0.12, 0.22)
    start = rng.uniform(0, 360)
    box = [x - radius, y - radius, x + radius, y + radius]
    pen.arc(box, start, start + rng.uniform(90, 200), (110, 40, 150), max(2, side // 45))


def letters(pen, x, y, side, rng):
    "White, and other ones in each image."
    text = "".join(rng.choice(list("ABCDEFGHKLMNPRSTU0123456789"), rng.integers(4, 8)))
    pen.text((0.6 * x, y), text, (255, 255, 255), ImageFont.load_default(side * rng.uniform(0.055, 0.08)))


def watermark(pen, x, y, side, rng):
    "One word in white, at a quarter of full strength."
    pen.text((0.6 * x, y), "SAMPLE", (255, 255, 255, 64), ImageFont.load_default(side * 0.12))


def dust(pen, x, y, side, rng):
    "A soft shadow, as of dust on a sensor. It has no edge, and takes about half of the light at its middle."
    for radius in side * np.linspace(0.1, 0.03, 12):
        pen.ellipse([x - radius, y - radius, x + radius, y + radius], (0, 0, 0, 14))


def with_marks(rows, out, shares, seed=0):
    "The images, with each kind of mark drawn at random on its share of each class. Returns their table and the truth."
    rng = np.random.default_rng(seed)
    out.mkdir(parents=True, exist_ok=True)
    truth = pd.DataFrame()
    for draw, share in shares.items():
        ranks = pd.Series(rng.random(len(rows))).groupby(rows["label"].to_numpy()).rank(pct=True)
        truth[draw.__name__] = ranks <= share
    for number, file in enumerate(rows["file"]):
        image = Image.open(file).convert("RGB")
        for draw in shares:
            if truth[draw.__name__][number]:
                draw(ImageDraw.Draw(image, "RGBA"), *(rng.uniform(0.2, 0.8, 2) * image.size), min(image.size), rng)
        image.save(out / f"{number}.png")
    rows.assign(file=[f"{number}.png" for number in range(len(rows))]).to_csv(out / "labels.csv", index=False)
    return out / "labels.csv", truth


def some_images(folder, name, seed):
    "A table of 400 of a data set's images, with classes that mean nothing."
    files = np.random.default_rng(seed).permutation(sorted((folder / name).rglob("*.jpg")))[:400]
    return pd.DataFrame({"file": files, "label": np.arange(400) % 2})


def drawn(folder):
    "Marks on 400 images: two kinds on three in ten and on one in eight, or one kind on most."
    cases = [
        ("waterbirds", {cross: 0.3, ruler: 0.125}),
        ("waterbirds", {letters: 0.3, sticker: 0.125}),
        ("brain-mri", {ink: 0.3, letters: 0.125}),
        ("brain-mri", {cross: 0.7}),
    ]
    for number, (name, shares) in enumerate(cases):
        table, truth = with_marks(some_images(folder, name, number), folder / "work" / f"drawn-{number}", shares)
        for row in best_marks(table, truth, truth.columns):
            yield {"data": name, "share": truth[row["kind"]].mean()} | row


def faint(folder):
    "A faint watermark, or dust, on a fifth of 400 birds: unaided, and from five draws of five examples."
    for mark in (watermark, dust):
        kind = mark.__name__
        table, truth = with_marks(some_images(folder, "waterbirds", 4), folder / "work" / f"faint-{kind}", {mark: 0.2})
        (row,) = best_marks(table, truth, [kind])
        yield {"kind": kind, "examples": 0, "precision": row["precision"], "recall": row["recall"]}
        true = truth[kind]
        for draw in range(5):
            files = [table.parent / f"{number}.png" for number in true[true].sample(5, random_state=draw).index]
            yield {"kind": kind, "examples": 5} | from_examples(table, true.to_numpy(), files)


def unmarked_scans(folder):
    "The table of the scans that have a lesion and no mark."
    scans = pd.read_csv(folder / "busi" / "labels.csv").query(
        "calipers + text + overlay + doppler + pictogram == 0 and label != 'normal'"
    )
    return scans[["label", "group"]].assign(file=[folder / "busi" / file for file in scans["file"]], split="train")


def true_effect(weights, scans, crossed):
    "How far a cross that is drawn anew, with no tracing, moves a model's answers, as a mean over the classes."
    model = with_weights(torch.load(weights), TRAINING)
    files = [crossed.parent / file for file in pd.read_csv(crossed)["file"]]
    without = model.fc(features(model, scans["file"], TRAINING)).argmax(1).numpy()
    with_cross = model.fc(features(model, files, TRAINING)).argmax(1).numpy()
    return abs(pd.Series(with_cross - without).groupby(scans["label"].to_numpy()).mean().mean())


def alike(folder):
    "Three models are trained on scans with no marks of their own, with a cross on four in ten of both classes."
    scans = unmarked_scans(folder)
    crossed, _ = with_marks(scans, folder / "work" / "crossed", {cross: 1}, seed=3)
    for seed in range(3):
        table, truth = with_marks(scans, folder / "work" / f"alike-{seed}", {cross: 0.4}, seed)
        weights = table.with_name("weights.pth")
        if not weights.exists():
            fine_tune(table, TRAINING, seed, weights)
        given = {"weights": weights, "size": SIZE, "group": "group", "track": False, "store": folder / "work/mlruns"}
        found = sl.audit(table, "resnet18", **given)
        found.save(table.with_name("audit"))
        listed = pd.read_csv(table.with_name("audit") / "cues.csv").filter(regex=r"^mark \d$")
        name = listed.corrwith(truth["cross"]).idxmax()
        row = dict(found.findings.set_index("cue").loc[name].filter(regex="^(flagged|effect.*)$"))
        row |= agreement(listed[name].to_numpy(bool), truth["cross"].to_numpy())
        row["relies_on_a_mark"] = "relies on mark" in found.verdict
        yield {"seed": seed} | row | {"true_effect": true_effect(weights, scans, crossed)}


TABLES = [unaided, examples, repairs, drawn, faint, alike]

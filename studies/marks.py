"""The measurements of marks on the results page.

FOLDER holds `busi/`, with `labels.csv` and the three `skewed-*.csv`. The table `drawn` needs
`waterbirds/` and `brain-mri/` too. No command is given the labels of the marks: they serve only to score.
"""

import os
from dataclasses import fields

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageDraw, ImageFont
from plain import Training, features, fine_tune, with_weights
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

import shortcutloc as sl
from shortcutloc.cues.cue import together
from shortcutloc.cues.files import read_cue
from shortcutloc.cues.kinds.mark import Mark
from shortcutloc.cues.marks.examples import read_examples
from shortcutloc.cues.marks.finding import detected_marks, find_marks
from shortcutloc.cues.sample import searched_for_marks, training_sample
from shortcutloc.cues.search import Asked, Search
from shortcutloc.cues.swapping import swapped
from shortcutloc.training.evaluation import predict

SIZE = 128
KINDS = ("calipers", "text")
TRAINING = Training(SIZE, epochs=5, batch_size=32)  # 40 steps on a skewed table


def hidden(folder, name, *shown):
    "A table of BUSI without the labels of the marks, and the whole table."
    (work := folder / "work").mkdir(exist_ok=True)
    truth = pd.read_csv(folder / "busi" / f"{name}.csv")
    truth["file"] = [os.path.relpath(folder / "busi" / file, work) for file in truth["file"]]
    table = work / f"marks-{name}{''.join(shown)}.csv"
    truth.filter(["file", "label", "split", "group", *shown]).to_csv(table, index=False)
    return table, truth


def agreement(has, true):
    "The precision and the recall of a mark."
    return {"precision": (has & true).sum() / max(has.sum(), 1), "recall": (has & true).sum() / true.sum()}


def best_marks(table, truth, kinds, seed=0, **options):
    "For each true kind, the mark among the first three that fits it best, scored on all images."
    sample = training_sample(sl.load_data(table, size=64, data_seed=seed, **options))
    marks = [cue for cue in find_marks(Search(sample, Asked())) if len(cue.parts) == 1]
    found = [mark.carriers(sample.images.source, np.arange(len(truth))) for mark in marks[:3]]
    for kind in kinds:
        true = truth[kind].to_numpy(bool)
        overlaps = [(has & true).sum() / (has | true).sum() for has in found]
        row = {"kind": kind, "seed": seed, "marks": len(marks), "precision": 0, "recall": 0}
        if found:
            best = int(np.argmax(overlaps))
            row |= {"rank": best + 1, "style": marks[best].style} | agreement(found[best], true)
        yield row


def unaided(folder):
    "The audit's search on all 780 scans, with three draws of its held-out fifth."
    table, truth = hidden(folder, "labels")
    return [row for seed in range(3) for row in best_marks(table, truth, KINDS, seed, group="group")]


def examples(folder):
    "Twenty draws of five scans that have each kind."
    table, truth = hidden(folder, "labels")
    data = sl.load_data(table, size=64, group="group")
    sample = training_sample(data)
    images = sample.images[searched_for_marks(sample)]
    for kind in KINDS:
        true = truth[kind].to_numpy(bool)
        for draw in range(20):
            files = [table.parent / file for file in truth["file"][true].sample(5, random_state=draw)]
            marks = detected_marks(images, read_examples(files, data.listing, images.source), sample.seed)
            pointed = [mark.carriers(images.source, np.arange(len(truth))) for mark in marks if mark.pointed_at]
            yield {"kind": kind, "draw": draw} | agreement(pointed[0] if pointed else np.zeros_like(true), true)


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


def repairs(folder):
    "On each skewed table: a plain model, its audit, the repair that the audit advises, and one on the true groups."
    for seed in range(3):
        table, truth = hidden(folder, f"skewed-{seed}")
        if not (weights := table.with_name(f"busi-{seed}.pth")).exists():
            fine_tune(table, TRAINING, seed, weights)
        given = {"weights": weights, "size": SIZE, "group": "group", "track": False, "store": table.parent / "mlruns"}
        found = sl.audit(table, "resnet18", **given)
        found.save(out := table.with_name(f"audit-busi-{seed}"))
        first = found.findings.query("kind != 'leak'").iloc[0]
        given["drop_copies"] = bool((out / "copies.csv").exists())
        told = hidden(folder, f"skewed-{seed}", "marked")[0]
        skew = out / first["skew"] if (out / first["skew"]).exists() else first["skew"]
        repaired = {
            "repaired": sl.repair(table, "resnet18", skew=skew, **given),
            "true groups": sl.repair(told, "resnet18", attribute="marked", **given),
        }
        states = {"original": torch.load(weights)}
        for name, result in repaired.items():
            result.save(out := table.with_name(f"repair-busi-{seed}-{name}"))
            states[name] = states["original"] if result.model is None else load_file(out / "model/model.safetensors")
        for name, state in states.items():
            row = {"seed": seed, "first": first["cue"], "network": name} | dict(first.filter(like="effect"))
            row["relied"] = "relies on mark" in found.verdict
            yield row | scored(state, truth.query("split == 'test'"), folder)


def tissue(folder):
    """Tracing takes some bright tissue along with a mark. Does that alone turn answers? It needs the table `repairs`.

    The test split's unmarked cancers get the marks of benign scans, or else what is traced in the same patches of
    benign scans that have no mark."""
    for seed in range(3):
        table, truth = hidden(folder, f"skewed-{seed}")
        data = sl.load_data(table, size=SIZE, group="group")
        cue = read_cue(table.with_name(f"audit-busi-{seed}") / "cues" / "marks.safetensors")
        test = data.test.clean
        has = cue.carriers(test.source, test.rows)
        plain = ~has & ~truth["marked"].to_numpy(bool)[test.rows]
        cancers = test[np.tile(np.flatnonzero(plain & (test.labels == 1)), 4)]
        marked, unmarked = (
            test[np.resize(np.flatnonzero(among & (test.labels == 0)), len(cancers))] for among in (has, plain)
        )
        lent_by = np.arange(len(truth))
        lent_by[unmarked.rows] = marked.rows

        class Displaced(Mark):
            revision = f"displaced {seed}"

            def odds(self, source, rows, lent_by=lent_by):
                return super().odds(source, lent_by[rows])

        displaced = together([Displaced(*(getattr(part, each.name) for each in fields(part))) for part in cue.parts])
        model = sl.load_model("resnet18", 2, weights=table.with_name(f"busi-{seed}.pth"), size=SIZE)
        for name, (edit, sources) in {"marks": (cue, marked), "tissue": (displaced, unmarked)}.items():
            without, given = (
                (predict(model, swapped(cancers, edit, sources, np.full(len(cancers), gives))).argmax(1) == 1).mean()
                for gives in (False, True)
            )
            yield {"seed": seed, "put_on": name, "cancers": len(cancers) // 4, "without": without, "with": given}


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
    radius, start = side * rng.uniform(0.12, 0.22), rng.uniform(0, 360)
    box = [x - radius, y - radius, x + radius, y + radius]
    pen.arc(box, start, start + rng.uniform(90, 200), (110, 40, 150), max(2, side // 45))


def letters(pen, x, y, side, rng):
    "White, and other ones in each image."
    text = "".join(rng.choice(list("ABCDEFGHKLMNPRSTU0123456789"), rng.integers(4, 8)))
    pen.text((0.6 * x, y), text, (255, 255, 255), ImageFont.load_default(side * rng.uniform(0.055, 0.08)))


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
                draw(ImageDraw.Draw(image), *(rng.uniform(0.2, 0.8, 2) * image.size), min(image.size), rng)
        image.save(out / f"{number}.png")
    rows.assign(file=[f"{number}.png" for number in range(len(rows))]).to_csv(out / "labels.csv", index=False)
    return out / "labels.csv", truth


def drawn(folder):
    "Marks on 400 images: two kinds on three in ten and on one in eight, or one kind on most."
    cases = [
        ("waterbirds", {cross: 0.3, ruler: 0.125}),
        ("waterbirds", {letters: 0.3, sticker: 0.125}),
        ("brain-mri", {ink: 0.3, letters: 0.125}),
        ("brain-mri", {cross: 0.7}),
    ]
    for number, (name, shares) in enumerate(cases):
        files = np.random.default_rng(number).permutation(sorted((folder / name).rglob("*.jpg")))[:400]
        rows = pd.DataFrame({"file": files, "label": np.arange(400) % 2})
        table, truth = with_marks(rows, folder / "work" / f"drawn-{number}", shares)
        for row in best_marks(table, truth, truth.columns):
            yield {"data": name, "share": truth[row["kind"]].mean()} | row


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


TABLES = [unaided, examples, repairs, tissue, drawn, alike]

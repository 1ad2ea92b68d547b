"""The real data sets, and the plainly fine-tuned models that stand in for a user's.

| Case | In the folder |
|---|---|
| waterbirds, control | `waterbirds/`, with `metadata.csv`. Ours is a copy with a short side of 160 px |
| waterbirds-224 | `waterbirds_v1.0/`, at full size |
| celeba | `celeba64/`, with `labels.csv` |
| bar | `bar/`, with `labels.csv` |
| brain | `brain-mri/`, with `Training/` and `Testing/` |
"""

import os
import time
from pathlib import Path

import pandas as pd
from plain import Training, fine_tune

TRAININGS = {
    "waterbirds": Training(128),
    "control": Training(128, bf16=True),
    "waterbirds-224": Training(224, "resnet50", resize=256, batch_size=32, rate=1e-4, bf16=True),
    "celeba": Training(64),
    "bar": Training(128),
    "brain": Training(64),
}


def work_in(folder: Path) -> Path:
    "The folder for models and runs."
    (folder / "work").mkdir(exist_ok=True)
    return folder / "work"


def listed(folder: Path, case: str) -> pd.DataFrame:
    "All images with their `file`, `label`, `split` and, if there is one, true `attribute`."
    if case == "brain":
        paths = sorted((folder / "brain-mri").glob("*/*/*.jpg"))
        splits = ["train" if path.parts[-3] == "Training" else "test" for path in paths]
        return pd.DataFrame({"file": paths, "label": [path.parent.name for path in paths], "split": splits})
    if case == "bar":
        rows = pd.read_csv(folder / "bar" / "labels.csv")
        return rows[["label", "split"]].assign(file=folder / "bar" / rows["file"])
    if case == "celeba":
        rows = pd.read_csv(folder / "celeba64" / "labels.csv")
        labels = rows["Blond_Hair"].map({0: "other", 1: "blond"})
        return rows[["split"]].assign(file=folder / "celeba64" / rows["file"], label=labels, attribute=rows["Male"])
    birds = folder / ("waterbirds_v1.0" if case == "waterbirds-224" else "waterbirds")
    rows = pd.read_csv(birds / "metadata.csv")
    splits = ["test", "val", "train"] if case == "control" else ["train", "val", "test"]  # the test split is balanced
    columns = {"file": birds / rows["img_filename"], "label": rows["y"].map({0: "landbird", 1: "waterbird"})}
    return pd.DataFrame(columns | {"split": rows["split"].map(dict(enumerate(splits))), "attribute": rows["place"]})


def given(folder: Path, case: str) -> Path:
    "The table that a command gets: the training split and its classes. brain-mri keeps its test split, for the copies."
    table = work_in(folder) / f"{case}.csv"
    if not table.exists():
        rows = listed(folder, case)[["file", "label", "split"]]
        if case != "brain":
            rows = rows.query("split == 'train'")
        rows.assign(file=[os.path.relpath(file, table.parent) for file in rows["file"]]).to_csv(table, index=False)
    return table


def trained(folder: Path, case: str, seed: int) -> Path:
    "The file of a model's weights. Beside it, `.seconds` has the processor time of the call that made it."
    weights = work_in(folder) / f"{case}-{seed}.pth"
    if not weights.exists():
        started = time.process_time()
        fine_tune(given(folder, case), TRAININGS[case], seed, weights)
        weights.with_suffix(".seconds").write_text(str(time.process_time() - started))
    return weights


def options_for(folder: Path, case: str, seed: int) -> dict:
    "What `audit` and `repair` are told. Each case has its own cache, so its first command starts with an empty one."
    training = TRAININGS[case]
    options = {"data": given(folder, case), "model": training.model, "weights": trained(folder, case, seed)}
    options["size"] = training.size
    if training.resize:
        options["resize"] = f"{training.resize}x{training.resize}"
    return options | {"track": False, "store": folder / "work" / "mlruns", "cache": folder / "work" / f"cache-{case}"}

"""The baselines of `mitigate` on Waterbirds and CelebA, for one seed. `cases.py` says where the data lies."""

from pathlib import Path

import pandas as pd
import timm
from cases import TRAININGS, listed, work_in
from plain import features
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from sklearn.utils.class_weight import compute_sample_weight

import shortcutloc as sl

METHODS = "groupdro,dfr,jtt,lff,afr,xrm"
RECIPE = {"pretrained": True, "augment": "paper", "epochs": 1, "lr": 2e-4, "precision": "bf16"}
COLUMNS = ["method", "selection", "score", "score_low", "score_high", "mean_accuracy", "idle", "notes"]


def frozen_head(rows: pd.DataFrame, case: str) -> dict:
    "The row of a check: a linear head on ImageNet's frozen features, with the true groups weighted equally."
    training = TRAININGS[case]
    model = timm.create_model("resnet18.tv_in1k", pretrained=True).eval().requires_grad_(False)
    train = rows.query("split == 'train'")
    test = rows.query("split == 'test'")
    seen = features(model, train["file"], training).numpy()
    unseen = features(model, test["file"], training).numpy()
    weights = compute_sample_weight("balanced", train.groupby(["label", "attribute"]).ngroup())
    head = LogisticRegression(max_iter=1000).fit(normalize(seen - seen.mean(0)), train["label"], weights)
    right = test["label"] == head.predict(normalize(unseen - seen.mean(0)))
    worst = right.groupby([test["label"], test["attribute"]]).mean().min()
    return {"method": "frozen head", "score": worst, "mean_accuracy": right.mean()}


def compared(folder: Path, case: str) -> pd.DataFrame:
    "A row for each method, with its worst test group as `score`."
    rows = listed(folder, case)
    table = work_in(folder) / f"{case}-groups.csv"
    rows.to_csv(table, index=False)
    options = RECIPE | {"size": TRAININGS[case].size, "seeds": 1, "store": table.parent / "mlruns"}
    result = sl.mitigate(table, "resnet18", attribute="attribute", methods=METHODS, track=False, **options)
    result.save(table.with_name(f"baselines-{case}"))
    ranking = result.ranking.merge(result.runs[["method", "notes"]])
    return pd.concat([ranking[COLUMNS], pd.DataFrame([frozen_head(rows, case)])])


def waterbirds(folder):
    "ResNet-18 on Waterbirds at 128 px, for one epoch."
    return compared(folder, "waterbirds")


def celeba(folder):
    "ResNet-18 on CelebA at 64 px, for one epoch."
    return compared(folder, "celeba")


TABLES = [waterbirds, celeba]

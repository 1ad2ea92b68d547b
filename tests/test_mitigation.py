from dataclasses import dataclass

import pandas as pd
import pytest
import torch
from helpers import TINY, class_folders, mlflow_runs

import shortcutloc as sl
from shortcutloc.methods.jobs import METHODS
from shortcutloc.methods.silverlining import search as silverlining

QUICK = TINY | {"track": False}


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(silverlining, "STEPS", 20)


@pytest.mark.thorough
def test_every_method_trains_and_differs_from_erm(brief):
    result = sl.mitigate(methods="all", classes="3,8", frequency=0.7, **QUICK | {"epochs": 2})
    assert set(result.ranking["method"]) == {*METHODS, "no shortcut"} and result.ranking["score"].notna().all()
    heads = {row["method"]: sl.load_network(row["run_id"])[5].weight for _, row in result.runs.iterrows()}
    same = {name for name, head in heads.items() if torch.equal(head, heads["erm"])}
    assert same <= {"erm", "silverlining", "swap"}  # which may find no cue in so short a training
    assert {path.name for path in result.save("out")} >= {"runs.csv", "ranking.csv", "mitigation.png", "report.html"}


def test_natural_data_with_another_test_set_and_a_method_of_ones_own(tmp_path, store):
    for site in ("home", "away"):
        files = sorted(class_folders(tmp_path / site).rglob("*.png"))
        table = pd.DataFrame({"file": files, "label": [f.parent.name for f in files], "scanner": ["=A", "<b>"] * 10})
        table.to_csv(f"{site}.csv", index=False)

    @dataclass
    class Halved(sl.Method):
        def loss(self, logits, labels):
            return torch.nn.functional.cross_entropy(logits / 2, labels)

    options = {"test": "away.csv", "attribute": "scanner", "epochs": 1, "seeds": 1}
    result = sl.mitigate("home.csv", methods=[Halved, "groupdro"], store=store, **options)
    assert result.settings["score"] == "worst_group_accuracy" and result.settings["train_images"] == 20
    assert set(result.ranking["method"]) == {"erm", "Halved", "groupdro"} and "gap_closed" not in result.ranking
    assert {run.data.params["method"] for run in mlflow_runs(store)[1]} == {"erm", "Halved", "groupdro"}
    sl.preview("home.csv", attribute="scanner", skew="none").save("preview")
    assert "'=A" in (tmp_path / "preview/groups.csv").read_text()
    assert "<b>" not in (tmp_path / "preview/report.html").read_text()


@pytest.mark.thorough
def test_silverlining_removes_both_cues_from_real_x_rays(samples):
    options = {"skew": "marker+brightness", "frequency": 0.95, "clean_cue": "none", "size": 32, "epochs": 3}
    result = sl.mitigate(samples / "pneumoniamnist-subset.npz", seeds=1, track=False, **options)
    scores = result.ranking.set_index("method")["score"]
    assert scores["erm"] < 0.2 and scores["silverlining"] > 0.8

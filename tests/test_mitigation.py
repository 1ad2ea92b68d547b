import shutil
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, class_folders, mlflow_runs
from PIL import Image

import shortcutloc as sl
from shortcutloc.mitigation import silverlining
from shortcutloc.mitigation.jobs import METHODS

QUICK = TINY | {"track": False}


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(silverlining, "STEPS", 20)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def scans(tmp_path):
    """Grey pictures of mixed sizes and formats, with a marker in one class's corner."""
    rng, root = np.random.default_rng(0), tmp_path / "scans"
    for split, count in (("train", 100), ("test", 8)):
        for index in range(count):
            height, width = [(32, 32), (64, 48)][index // 2 % 2]
            pixels = rng.integers(90, 130, (height, width), np.uint8)
            pixels[: height // 16, : width // 16] = 255 if index % 2 else pixels[: height // 16, : width // 16]
            path = root / split / ["well", "ill"][index % 2] / f"{index}.{['png', 'jpg', 'bmp'][index % 3]}"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
    (root / "boxes.json").write_text("[1, 2]")
    return root


def test_clean_writes_the_same_layout_and_leaves_the_rest(scans, tmp_path, brief):
    before, out = contents(scans), tmp_path / "cleaned"
    result = sl.clean(scans, out, size=32)
    after = contents(out)
    assert contents(scans) == before and after.keys() - before.keys() == {
        "cleaner.safetensors",
        "shortcutloc-cleaned.json",
    }
    assert result.evidence["applied"].tolist() == [True, False] and 0 < result.masked_share < 0.1
    for name in before:
        assert (after[name] != before[name]) == name.startswith("train")
        if name.startswith("train"):
            old, new = (np.asarray(Image.open(root / name)) for root in (scans, out))
            assert new.shape == old.shape and new.max() < 200
            assert name.endswith("jpg") or np.array_equal(new[16:], old[16:])
    assert {"cleaning.png", "images.png", "report.html"} <= {path.name for path in result.save("report")}
    with pytest.raises(sl.InputError, match="overwrite"):
        sl.clean(scans, out)
    for inside in (scans, scans / "sub", tmp_path):
        with pytest.raises(sl.InputError, match="inside one another"):
            sl.clean(scans, inside, overwrite=True)
    sl.clean(scans, out, cleaner=shutil.copy(out / "cleaner.safetensors", tmp_path), overwrite=True, size=32)
    assert contents(out)["train/ill/3.png"] == after["train/ill/3.png"] and len(sl.load_data(out).train) == 100


def test_data_with_no_shortcut_is_left_alone(tmp_path, brief):
    root = class_folders(tmp_path / "pets", 100)
    with pytest.warns(sl.ShortcutWarning, match="no evidence"):
        sl.clean(root, "out")
    assert contents(root).items() <= contents(tmp_path / "out").items()
    with pytest.warns(sl.ShortcutWarning, match="without evidence"):
        assert sl.clean(root, "forced", corrections="both").masked_share > 0
    assert not contents(root).items() & contents(tmp_path / "forced").items()


def test_references_come_from_the_images_marked_shortcut_free(brief):
    labels = np.arange(200) % 2
    arrays = np.full((200, 16, 16), 0.4) + 0.02 * labels[:, None, None], labels
    options = {"skew": "brightness", "clean_cue": "none", "frequency": 0.8, "corrections": "spectral", "beta": 1}
    with pytest.raises(sl.InputError, match="shortcut_free"):
        sl.clean(arrays, reference="same", **options)
    for reference, means in (("same", [0.4, 0.42]), ("other", [0.42, 0.4])):
        cleaner = sl.clean(arrays, reference, shortcut_free="unskewed", reference=reference, **options).cleaner
        assert cleaner.apply(torch.ones(2, 3, 9, 5), [0, 1]).mean((1, 2, 3)).tolist() == pytest.approx(means, abs=0.003)
        assert len(sl.load_data(reference).train) == 160


def test_every_method_trains_and_differs_from_erm(brief):
    result = sl.mitigate(methods="all", classes="3,8", frequency=0.7, **QUICK | {"epochs": 2})
    assert set(result.ranking["method"]) == {*METHODS, "no shortcut"} and result.ranking["score"].notna().all()
    heads = {row["method"]: sl.load_network(row["run_id"])[5].weight for _, row in result.runs.iterrows()}
    assert {name for name, head in heads.items() if torch.equal(head, heads["erm"])} <= {"erm", "silverlining"}
    assert {path.name for path in result.save("out")} == {"runs.csv", "ranking.csv", "mitigation.png", "report.html"}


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


def test_silverlining_removes_both_cues_from_real_x_rays(samples):
    options = {"skew": "marker+brightness", "frequency": 0.95, "clean_cue": "none", "size": 32, "epochs": 3}
    result = sl.mitigate(samples / "pneumoniamnist-subset.npz", seeds=1, track=False, **options)
    scores = result.ranking.set_index("method")["score"]
    assert scores["erm"] < 0.2 and scores["silverlining"] > 0.8

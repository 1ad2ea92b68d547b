import json
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import shortcutloc as sl
from shortcutloc.data.boxes import Box
from shortcutloc.data.built_in import write_scenes
from shortcutloc.methods.jobs import METHODS
from shortcutloc.methods.silverlining import search as silverlining
from shortcutloc.training.loop import Learner

TINY = {"epochs": 1, "batch_size": 16, "seeds": 1, "track": False}
OVERLAY = {"skew": "overlay", "clean_cue": "none"}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), 48, size=32)


def write_coco(root, json_name, folder, **changes):
    "Ten images of 40 x 20 for each split, under the same names. The odd ones have a box."
    for split in ("train", "val"):
        place = root / folder.format(split)
        place.mkdir(parents=True)
        for index in range(10):
            Image.new("RGB", (40, 20), (10 * index, 40 * len(split), 0)).save(place / f"{index}.png")
        content = {
            "images": [{"id": i, "file_name": f"{i}.png", "width": 40, "height": 20} for i in range(10)],
            "annotations": [
                {"id": i, "image_id": i, "category_id": 3, "bbox": [0, 0, 20, 10]} for i in range(1, 10, 2)
            ],
            "categories": [{"id": 3, "name": "polyp"}],
        }
        (file := root / json_name.format(split)).parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(content | {key: content[key] + more for key, more in changes.items()}))
    return root


@pytest.mark.parametrize(
    "layout", [("annotations/instances_{}2017.json", "{}2017"), ("{}/_annotations.coco.json", "{}")]
)
def test_coco_images_are_found_in_their_own_split(tmp_path, layout):
    listing = sl.load_data(write_coco(tmp_path / "coco", *layout)).listing
    assert [listing.name(row)[:3] for row in listing.table.index] == ["tra"] * 10 + ["val"] * 10
    assert listing.table["given_split"].tolist() == ["train"] * 10 + ["val"] * 10
    assert listing.table["boxes"][1] == [Box("polyp", 0, 0, 0.5, 0.5)]


def test_every_fault_of_a_coco_file_is_named_at_once(tmp_path):
    box = {"image_id": 0, "category_id": 3}
    bad = [
        box | {"bbox": [30, 0, 20, 5]},
        box | {"bbox": [1, 1, 0, 5]},
        box | {"image_id": 77},
        box | {"category_id": 9},
    ]
    root = write_coco(tmp_path / "coco", "{}.json", "{}", annotations=bad, images=[{"id": 50, "file_name": "gone.png"}])
    Image.new("RGB", (20, 40)).save(root / "train/2.png")
    with pytest.raises(sl.InputError) as error:
        sl.load_data(root / "train.json")
    for text in ("outside the image", "no area", "no image 77", "no category 9", "gone.png (missing)", "as 40 x 20"):
        assert text in str(error.value)


def test_class_folders_stay_class_folders_beside_a_coco_file(tmp_path):
    root = write_coco(tmp_path / "pets", "boxes-{}.json", "{}ers")
    assert sl.load_data(root).classes == ["trainers", "valers"]


def test_a_moved_box_is_other_data(tmp_path):
    folder = write_scenes(tmp_path / "scenes", 8)
    before = sl.load_data(folder).fingerprint
    (folder / "labels/train/1.txt").write_text("0 0.5 0.5 0.2 0.2")
    assert sl.load_data(folder).fingerprint != before


@pytest.mark.parametrize("given", ["", "annotations/train.json"])
def test_clean_changes_only_the_training_images_and_counts_the_boxes_under_its_mask(tmp_path, given, monkeypatch):
    monkeypatch.setattr(silverlining, "STEPS", 1)
    root = write_coco(tmp_path / "coco", "annotations/{}.json", "{}")
    with pytest.warns(sl.ShortcutWarning, match="hides 100% of the training boxes|under 20|hardly|predicts the class"):
        result = sl.clean(root / given, "out", mask=[[1, 0, 0, 0], [0, 0, 0, 0]], corrections="spatial")
    files = [path.relative_to(root) for path in root.rglob("*.*")]
    changed = {path.parent.name for path in files if (root / path).read_bytes() != Path("out", path).read_bytes()}
    assert changed == {"train"} and result.box_share == 0.5 and str(Path("out", given)) in repr(result)


EVALUATE = partial(sl.evaluate, model=torch.nn.Linear(1, 1))


@pytest.mark.parametrize("command", [sl.localize, sl.localize_cleaned, sl.intervene, sl.audit, EVALUATE])
def test_the_commands_for_classifiers_refuse_boxes(scenes, command):
    for data in (scenes, sl.load_data(scenes)):
        with pytest.raises(sl.InputError, match="takes classifiers only"):
            command(data)


def test_what_a_detector_cannot_do_is_refused_before_training(scenes):
    refused = {"only: jtt, mixup": {"methods": "jtt,subg,mixup"}, "crop or a flip": {"augment": "crop"}}
    for message, options in refused.items():
        with pytest.raises(sl.InputError, match=message):
            sl.mitigate(scenes, **OVERLAY, **TINY, **options)
    assert sl.runs().empty


@pytest.mark.thorough
def test_every_method_that_changes_only_the_data_trains_a_detector(scenes, monkeypatch):
    monkeypatch.setattr(silverlining, "STEPS", 1)
    result = sl.mitigate(scenes, methods="all", hold_out=True, **OVERLAY, **TINY)
    wanted = {name for name, kind in METHODS.items() if kind.data_only}
    assert set(result.ranking["method"]) == wanted | {"no shortcut"} and result.best in wanted
    assert result.runs[["clean_ap50", "skewed_map", "counter_ap50", "val_lowest_ap50"]].notna().all(axis=None)
    assert "AP50" in repr(result) and "detections.png" in result._files()


def test_cleaned_and_drawn_images_keep_their_boxes(scenes):
    images = sl.load_data(scenes).train.skewed[np.array([5, 2, 2, 9])]
    copy = images.rewritten(lambda chunk, start: chunk.pixels(), "Copying")[::-1]
    assert [own.tolist() for own in copy.boxes[copy.rows]] == [own.tolist() for own in images.boxes[images.rows[::-1]]]


def test_a_detector_resumes_to_the_same_weights(scenes, monkeypatch):
    def trained(store):
        result = sl.mitigate(scenes, methods="erm", store=store, **TINY | {"epochs": 2})
        return sl.load_network(result.runs["run_id"][0], store).state_dict()

    def interrupted(self, batch):
        steps.append(self.steps)
        if len(steps) == 4:
            signal.raise_signal(signal.SIGINT)
        return step(self, batch)

    whole, step, steps = trained("whole"), Learner.step, []
    monkeypatch.setattr(Learner, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trained("broken")
    resumed = trained("broken")
    assert steps == list(range(6)) and all(torch.equal(whole[key], resumed[key]) for key in whole)


def test_a_logged_detector_gives_its_stored_detections(scenes, store):
    import mlflow

    from shortcutloc.store.folders import Store

    result = sl.mitigate(scenes, methods="erm", store=store, **TINY | {"track": True, "epochs": 4})
    run_id, data, (run,) = result.runs["run_id"][0], sl.load_data(scenes), Store.at(store).runs()
    stored = np.load(next(run.folder.rglob("predictions.npz")))["test"]
    with torch.no_grad():
        assert np.allclose(sl.load_network(run_id, store)(data.tensors()[0])[:, 0], stored[:, 0], atol=1e-4)
    folder = next(store.rglob("MLmodel")).parent
    images = np.stack([np.asarray(Image.open(data.listing.images.paths[row])) for row in data.test.clean.rows])
    assert np.allclose(mlflow.pyfunc.load_model(str(folder)).predict(images)[:, 0], stored[:, 0], atol=1e-4)
    assert stored[:, 0, 5].max() > 0 and sl.load_result(run_id, store).ranking.equals(result.ranking)
    assert len(list(store.rglob("pictures.npz"))) == 1
    with pytest.raises(sl.InputError, match="detector"):
        sl.export(run_id, "model", store=store)


def test_a_study_counts_runs_and_reports_detectors(scenes):
    settings = f'command = "mitigate"\nmethod = "erm"\ndata = "{scenes.as_posix()}"\nepochs = 1\ntrack = false'
    Path("study.toml").write_text(f"format = 1\nseeds = 1\n[settings]\n{settings}")
    assert sl.study("study.toml", dry_run=True).jobs["seconds"][0] > 0
    assert sl.study("study.toml").failures.empty and "Test AP50 / mAP" in sl.report("study.toml").tables["methods_1"]

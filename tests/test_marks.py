"""Marks: found unaided or from examples, tested, repaired and lifted off."""

import json
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageDraw
from torch import nn

import shortcutloc as sl
from shortcutloc.common.extras import Unavailable
from shortcutloc.cues.cue import together
from shortcutloc.cues.kinds import mark as mark_kind
from shortcutloc.cues.marks import patches, scribbles
from shortcutloc.cues.swapping import swapped

pytestmark = pytest.mark.filterwarnings("ignore::shortcutloc.ShortcutWarning")
GIVEN = {"data": "scans.csv", "normalize": "none", "size": 64, "track": False, "encoder": "none"}
SIDE = 96


class Edges(nn.Module):
    """Stands in for the ResNet: it says whether a patch holds a sharp line."""

    def forward(self, pixels):
        small = nn.functional.avg_pool2d(pixels, 4)
        contrast = (small - nn.functional.avg_pool2d(small, 3, 1, 1, count_include_pad=False)).abs()
        drawn = nn.functional.max_pool2d(contrast.amax(1, keepdim=True), 4) > 0.15
        features = torch.cat([drawn, ~drawn], 1).float().repeat(1, 192, 1, 1)
        return features[:, :128].repeat_interleave(2, 2).repeat_interleave(2, 3), features[:, 128:]


@pytest.fixture
def stand_in(monkeypatch):
    """The search for marks runs on `Edges`. Objects, concepts and groups stay out."""
    for module in (patches, mark_kind):
        monkeypatch.setattr(module, "load_mark_encoder", lambda cache: Edges())
    monkeypatch.setattr(patches, "why_no_encoder", lambda *given: None)
    monkeypatch.setattr(scribbles, "_IMAGES", 24)


def scans(shares=(0.7, 0.03), count=300):
    """Grey waves that stand in the class `healthy` and lie in `sick`. These `shares` of the two have a yellow cross."""
    rng = np.random.default_rng(0)
    Path("scans").mkdir()
    rows = []
    for index in range(count):
        label = index % 2
        waves = 30 * np.sin(np.arange(SIDE) * 2 * np.pi / 48 + rng.uniform(0, 7))
        clouds = Image.fromarray(rng.integers(40, 120, (5, 5), np.uint8)).resize((SIDE, SIDE))
        image = Image.fromarray((clouds + (waves[:, None] if label else waves)).astype(np.uint8)).convert("RGB")
        x, y = rng.integers(12, SIDE - 12, 2).tolist()
        if marked := rng.random() < shares[label]:
            for line in ([x - 6, y, x + 6, y], [x, y - 6, x, y + 6]):
                ImageDraw.Draw(image).line(line, "yellow", 2)
        image.save(f"scans/{index}.png")
        split = "test" if index >= 0.7 * count else "train"
        rows.append((f"scans/{index}.png", ["healthy", "sick"][label], split, marked, x, y))
    table = pd.DataFrame(rows, columns=["file", "label", "split", "marked", "x", "y"])
    table[["file", "label", "split"]].to_csv("scans.csv", index=False)
    return table


class Readings(nn.Module):
    """How far the waves lie rather than stand, and the most yellow."""

    def forward(self, pixels):
        red, _, blue = pixels.unbind(1)
        return torch.stack([blue.mean(2).std(1) - blue.mean(1).std(1), (red - blue).amax((1, 2))], 1)


def reader(trust):
    """Reads the waves, and with this `trust` takes any yellow for a sign of health."""
    model = nn.Sequential(Readings(), nn.Linear(2, 2))
    model[1].weight.data = torch.tensor([[0, 0], [40.0, -trust]])
    model[1].bias.data.zero_()
    return model


def yellow(file):
    red, _, blue = np.asarray(Image.open(file), int).transpose(2, 0, 1)
    return (red - blue).max() > 60


def test_a_mark_is_found_unaided_counted_and_named_as_the_cause(stand_in):
    truth = scans()
    result = sl.audit(model=reader(20), **GIVEN)
    first = result.findings.iloc[0]
    assert (first["cue"], first["flagged"], first["class"]) == ("mark 1", True, "healthy")
    assert first["effect"] == pytest.approx(0.5, abs=0.1)  # every sick image turns, and no healthy one
    others = result.findings.set_index("kind").loc[["grain", "palette"]]
    assert others["effect"].min() > 0.1 and others["comes_with"].tolist() == ["mark 1"] * 2  # their swaps carry it
    training = truth.query("split == 'train' and label == 'healthy'")
    assert "relies on mark 1" in result.verdict
    assert f"{training['marked'].sum()} of {len(training)} sampled images of class healthy" in result.verdict
    result.save("out")
    listed = pd.read_csv("out/cues.csv").set_index("file").loc[truth["file"]]
    assert (listed["mark 1"].to_numpy() == truth["marked"]).mean() > 0.98
    assert {"mark-1.png", "mark-1-flips.png"} <= {path.name for path in Path("out").iterdir()}


def test_a_mark_that_goes_with_a_class_is_a_fault_of_the_data_whatever_the_model_does(stand_in):
    scans()
    result = sl.audit(model=reader(0), **GIVEN)
    mark = result.findings.set_index("cue").loc["mark 1"]
    assert mark["flagged"] and abs(mark["effect"]) < 0.03
    assert "marks that go with a class" in result.verdict and "relies on mark" not in result.verdict


def test_a_mark_on_both_classes_alike_raises_no_alarm(stand_in):
    scans(shares=(0.4, 0.4))
    result = sl.audit(model=reader(0), **GIVEN)
    assert result.findings.query("kind == 'mark'")["flagged"].tolist() == [False]
    assert "mark" not in result.verdict and "mark-1" in result.cues


def test_a_saved_mark_works_in_the_other_commands(stand_in, store):
    truth = scans()
    sl.audit(model=reader(20), store=store, **GIVEN).save("out")
    given = GIVEN | {"skew": "out/cues/mark-1.safetensors", "store": store}
    assert not sl.evaluate(model=reader(20), max_reliance=10, **given).passed
    assert sl.evaluate(model=reader(0), max_reliance=10, **given).passed

    pairs = sl.load_data("scans.csv", skew=given["skew"], size=64).test
    for images, marked_class in ((pairs.fully_skewed, 0), (pairs.counter, 1)):
        red, _, blue = images.pixels().unbind(1)
        assert ((red - blue).amax((1, 2)) > 0.25).tolist() == (images.labels == marked_class).tolist()
    table = sl.load_data("scans.csv", attribute=given["skew"], skew="none", size=64).listing.table.sort_index()
    assert ((table["attribute"] == "mark 1") == truth["marked"]).mean() > 0.98

    repaired = sl.repair(model=reader(20), store=store, lr=0.1, epochs=10, **GIVEN)
    assert repaired.cuts["remedy"].unique().tolist() == ["swaps"] and "largest clear loss" not in repr(repaired)
    assert sl.evaluate(model=repaired.model, max_reliance=15, **given).passed


def test_a_method_finds_a_mark_that_the_skew_put_on(stand_in, store):
    scans()
    sl.audit(model=reader(20), store=store, **GIVEN).save("out")
    given = GIVEN | {"size": SIDE, "skew": "out/cues/mark-1.safetensors", "frequency": 0.95, "store": store}
    recipe = {"optimizer": "sgd", "lr": 0.5, "epochs": 4}  # Adam would unlearn as fast from a few images as from many
    result = sl.mitigate(model=lambda classes: reader(20), methods="swap", seeds=1, **recipe, **given)
    runs = result.runs.set_index("method")
    assert "Swaps mark 1" in runs.loc["swap", "notes"]
    assert runs.loc["swap", "counter_auc"] > runs.loc["erm", "counter_auc"] + 0.3


def test_two_marks_that_overlap_are_put_on_whole(stand_in):
    truth = scans(count=120)
    mark = sl.audit(model=reader(0), **GIVEN).cues["mark-1"]
    images = sl.load_data("scans.csv", size=64).train.clean
    marked = truth["marked"].to_numpy()[images.rows]
    targets, sources = images[~marked][:8], images[marked][:8]
    alone, both = (swapped(targets, cue, sources).pixels() for cue in (mark, together([mark, replace(mark, number=2)])))
    assert torch.equal(alone, both) and ((alone[:, 0] - alone[:, 2]).amax((1, 2)) > 0.25).all()


def test_clean_lifts_a_mark_off_every_split_and_leaves_both_classes_the_same_traces(stand_in):
    truth = scans()
    cue = sl.audit(model=reader(0), **GIVEN).cues["mark-1"]
    result = sl.clean("scans.csv", "../lifted" + Path.cwd().name, skew=cue)
    copies = [Path("../lifted" + Path.cwd().name, file) for file in truth["file"]]
    assert sum(map(yellow, truth["file"])) == truth["marked"].sum() and not any(map(yellow, copies))
    changed = [
        (np.asarray(Image.open(a)) != np.asarray(Image.open(b))).any(2).mean() for a, b in zip(truth["file"], copies)
    ]
    by_class = pd.Series(changed).groupby(truth["label"]).mean()
    assert min(changed) > 0 and max(changed) < 0.03 and by_class.min() > 0.6 * by_class.max()
    assert result.checks["before"].sum() > 50 and result.checks["after"].sum() == 0
    with pytest.raises(sl.InputError, match="without SilverLining"):
        sl.clean("scans.csv", "../other", skew=cue, corrections="spatial")


def boxed_examples(rows):
    Path("examples/labels").mkdir(parents=True)
    Path("examples/images").mkdir()
    for row in rows.itertuples():
        Image.open(row.file).save(f"examples/images/{row.Index}.png")
        Path(f"examples/labels/{row.Index}.txt").write_text(f"0 {row.x / SIDE} {row.y / SIDE} 0.15 0.15")
    return "examples"


@pytest.mark.parametrize("named", [lambda rows: ", ".join(Path(file).name for file in rows["file"]), boxed_examples])
def test_examples_find_a_mark_that_the_search_passes_over(stand_in, monkeypatch, named):
    truth = scans()
    monkeypatch.setattr("shortcutloc.cues.marks.finding.first_kinds", lambda patches: [])
    result = sl.audit(model=reader(20), examples=named(truth.query("marked").head(5)), **GIVEN)
    report = result.save("out")[-1].read_text()
    assert "relies on mark 1" in result.verdict and "found in 5 of the 5" in report
    listed = pd.read_csv("out/cues.csv").set_index("file").loc[truth["file"]]
    assert (listed["mark 1"].to_numpy() == truth["marked"]).mean() > 0.98


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ("0.png", "takes 2 to 30 images"),
        ("scans", "and names 60"),
        (["0.png", "lost.png"], "lost.png is no file"),
        ("concept 2", "has no concept"),
    ],
)
def test_bad_examples_are_refused(stand_in, examples, message):
    scans(count=60)
    with pytest.raises(sl.InputError, match=message):
        sl.audit(model=reader(0), examples=examples, **GIVEN)


def test_without_its_encoder_an_audit_says_that_marks_were_left_out():
    scans(count=60)
    assert "Marks." in repr(sl.audit(model=reader(0), **GIVEN)).partition("Not tested")[2]
    with pytest.raises(sl.InputError, match="needs the search for marks"):
        sl.audit(model=reader(0), examples="0.png,2.png", **GIVEN)


def test_which_images_have_a_mark_stays_out_of_the_shared_tables(stand_in, store):
    scans()
    sl.audit(model=reader(0), store=store, **GIVEN)
    (stored,) = store.rglob("result.json")
    assert "cues.csv" not in json.loads(stored.read_text())["tables"] and not list(store.rglob("cues.csv"))


@pytest.mark.thorough
def test_calipers_and_text_are_found_in_real_scans(samples, monkeypatch):
    from shortcutloc.cues.marks.finding import find_marks
    from shortcutloc.cues.sample import training_sample
    from shortcutloc.cues.search import Asked, Search

    monkeypatch.delenv("SHORTCUTLOC_OFFLINE")
    zipfile.ZipFile(samples / "busi.zip").extractall()
    truth = pd.read_csv("busi/labels.csv")
    truth[["file", "label", "group"]].to_csv("busi/given.csv", index=False)
    try:
        patches.load_mark_encoder(Path("cache").resolve())
    except Unavailable:
        pytest.skip("the model hub is out of reach")
    sample = training_sample(sl.load_data("busi/given.csv", group="group", size=64, cache="cache"))
    marks = [cue for cue in find_marks(Search(sample, Asked())) if len(cue.parts) == 1][:3]
    found = [mark.carriers(sample.images.source, sample.images.rows) for mark in marks]
    for name, least in {"calipers": 0.8, "text": 0.7}.items():
        true = truth[name].to_numpy(bool)[sample.images.rows]
        assert any((has & true).sum() > least * max(has.sum(), true.sum()) for has in found), name

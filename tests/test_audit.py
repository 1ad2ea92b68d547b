"""The audit, pairs of a found cue, and the method that trains on them."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
import torch
from helpers import write_image
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import shortcutloc as sl
from shortcutloc.cues.finding import Finding
from shortcutloc.cues.first_finding import first_finding
from shortcutloc.cues.kinds.border import Border
from shortcutloc.cues.probes import with_auc
from shortcutloc.cues.sample import training_sample
from shortcutloc.cues.search import Asked
from shortcutloc.cues.swapping import fresh_pairs
from shortcutloc.methods import swapping
from shortcutloc.pairs.choices import parse_skews
from shortcutloc.training.loop import Batches

pytestmark = pytest.mark.filterwarnings("ignore::shortcutloc.ShortcutWarning")
CORNER = "region(left=0, top=0, width=1/4, height=1/4)"
QUICK = {"seeds": 1, "track": False, "keep_weights": False, "device": "cpu"}


def blobs(count=200, cue=None, seed=0):
    """Smooth images of 16 px that say nothing of their class, unless it gives them a cue."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    coarse = torch.from_numpy(rng.uniform(0.3, 0.6, (count, 3, 4, 4)))
    images, second = nn.functional.interpolate(coarse, 16, mode="bilinear").numpy(), labels == 1
    if cue == "region":
        images[second, :, 1:3, 1:3] = images[~second, :, 13:15, 13:15] = 1
    if cue == "palette":
        images[second, 0] += 0.25
    if cue == "grain":
        images[second] += rng.normal(0, 0.06, images[second].shape)
    return images.clip(0, 1), labels


def as_files(root, images, labels, sizes=None, **columns):
    """Class folders in `root`, and a table of them beside it."""
    names = [f"{root.name}/{'ab'[label]}/{number}.png" for number, label in enumerate(labels)]
    for name, image, size in zip(names, images, [16] * len(names) if sizes is None else sizes):
        (root.parent / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = (255 * image.transpose(1, 2, 0)).round().astype(np.uint8)
        Image.fromarray(pixels).resize((size, size)).save(root.parent / name, compress_level=0)
    pd.DataFrame({"file": names, "label": labels, **columns}).to_csv(root.with_suffix(".csv"), index=False)
    return root.with_suffix(".csv")


def flagged(result):
    return result.findings[result.findings["flagged"]]


def pasted(output):
    words = shlex.split(re.search(r"Next: .*\n(.*)", output)[1])
    return words[1 + next(index for index, word in enumerate(words) if word.endswith("shortcutloc")) :]


class Reads(nn.Module):
    """Says class 1 where the lower right corner is dark, whatever else is there."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        score = self.scale * (x[..., 13:15, 13:15].mean((1, 2, 3)) - 1.5)
        return torch.stack([score, -score], 1)


def test_a_swap_takes_its_sources_region_and_sources_keep_to_their_split():
    values = np.arange(120)
    parts = {"train": slice(80), "val": slice(80, 100), "test": slice(100, 120)}
    images = np.broadcast_to(values[:, None, None], (120, 16, 16)).astype(np.uint8)
    data = sl.load_data({split: (images[rows], values[rows] % 3) for split, rows in parts.items()}, skew=CORNER)
    for split, rows in parts.items():
        pairs = getattr(data, split)
        for stream in filter(None, (pairs.clean, pairs.fully_skewed, pairs.counter)):
            pixels = (255 * stream.pixels()).round().long().numpy()
            sources = pixels[:, 0, 0, 0]
            assert (sources == pixels[:, :, :4, :4].T).all() and (stream.rows == pixels[:, :, 4:].T).all()
            assert set(sources) <= set(values[rows]) and (sources != stream.rows).all()
            assert (sources % 3 == stream.attributes).all()
    assert (data.test.counter.attributes != data.test.counter.labels).all()


def test_the_fingerprint_follows_the_region_and_not_its_spelling():
    spellings = [CORNER, "region(height=0.25, width=0.25, top=0, left=0)", CORNER.replace("left=0", "left=0.5")]
    first, same, *others = (sl.load_data(blobs(40), skew=s).fingerprint for s in [*spellings, "palette", "grain"])
    assert first == same and len({first, *others}) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skew": "region"}, "needs its left, top, width, height"),
        ({"skew": "region(left=0.9, top=0, width=0.2, height=1)"}, "reaches past"),
        ({"skew": "region(left=0, top=0, width=8, height=8)"}, "at most 1"),
        ({"skew": "palette", "clean_cue": "none"}, "cannot remove"),
        ({"skew": "sampling+grain"}, "joined with sampling"),
        ({"skew": "found+marker"}, "stands alone"),
        ({"skew": "found"}, "found no cue that can be swapped.* the network is not clearly better than chance"),
    ],
)
def test_pairs_that_cannot_be_made_are_refused(options, message):
    with pytest.raises(sl.InputError, match=message):
        sl.load_data((*blobs(80), np.arange(80) // 2 % 2), **options)


def test_fresh_pairs_have_new_sources_of_even_classes_and_repeat_by_step():
    labels = (np.arange(400) % 10 == 0).astype(int)
    images = sl.load_data((np.broadcast_to(labels[:, None, None], (400, 8, 8)).astype(float), labels), normalize="none")
    batches = Batches([fresh_pairs(images.train.skewed, parse_skews(CORNER)[0].cue)], 320, 2, seed=0)
    first, second = (batch.inputs[0][batch.index.argsort(), 0, 0, 0] for batch in batches)
    assert 0.4 < first.mean() < 0.6 and 0.4 < (first != second).float().mean() < 0.6
    assert torch.equal(batches[1].inputs[0], batches[1].inputs[0])


@pytest.mark.parametrize("cue", ["palette", "grain"])
def test_a_planted_cue_is_the_strongest_finding(cue):
    best = sl.audit(blobs(cue=cue)).findings.iloc[0]
    assert (best["kind"], best["skew"], best["flagged"]) == (cue, cue, True)
    assert 0.5 < best["follow_low"] < best["follow"] <= best["follow_high"]


@pytest.mark.thorough
def test_from_a_folder_to_blocks_by_the_printed_command(cli, tmp_path):
    as_files(tmp_path / "my scans", *blobs(cue="region"))
    status, output, _ = cli("audit", "my scans")
    findings = pd.read_csv("results/audit/findings.csv")
    assert status == 0 and findings.columns[:6].tolist() == ["kind", "cue", "auc", "follow", "flagged", "skew"]
    assert sorted(findings["cue"][0].split(" and ")) == ["bottom right", "top left"]
    assert Path("results/audit/report.html").read_text("utf-8").count("<img") >= 2
    assert pasted(output) == ["localize", "my scans", "--skew", findings["skew"][0]]
    assert cli(*pasted(output), "--seeds", "1", "--epochs", "1", "--no-track")[0] == 0
    Path("study.toml").write_text('seeds = 1\n[settings]\ndata = "my scans"\nskew = "found"')
    assert cli("study", "study.toml", "--dry-run")[0] == 0
    anew = sl.load_data("my scans", skew="found", cache=tmp_path / "empty cache")
    assert anew.settings["skew"] == findings["skew"][0]


def test_found_sees_the_training_images_alone(tmp_path):
    data = {"train": blobs(cue="palette"), "test": blobs(400, "region", seed=1)}
    assert sl.load_data(data, skew="found", cache=tmp_path).settings["skew"] == "palette"
    (kept,) = tmp_path.glob("found/*.json")
    kept.write_text("{")
    assert sl.load_data(data, skew="found", cache=tmp_path).settings["skew"] == "palette"


def test_the_users_network_is_asked_and_the_mark_it_ignores_moves_too():
    images, labels = blobs(cue="region")
    images[labels == 1, 0] = (images[labels == 1, 0] + 0.2).clip(0, 1)
    network = Reads().train()
    result = sl.audit((images, labels), network)
    movable = flagged(result).dropna(subset="skew").query("comes_with.isna()")
    assert movable[["kind", "cue", "follow"]].values.tolist() == [["region", "bottom right and top left", 1]]
    assert result.findings.query("kind == 'palette'")["auc"].item() > 0.95
    assert f"skew='{movable['skew'].item()}'" in repr(result) and network.training


def test_weights_are_read_and_a_network_at_chance_is_not_asked():
    network = sl.load_model("small-cnn", 2)
    nn.init.zeros_(network[5].weight)
    save_file(network.state_dict(), "weights.safetensors")
    with pytest.warns(sl.ShortcutWarning, match="balanced accuracy 50%"):
        result = sl.audit(blobs(cue="palette"), weights="weights.safetensors")
    assert result.findings["follow"].isna().all() and "palette" not in set(flagged(result)["kind"])


def test_images_that_say_nothing_flag_nothing_and_get_no_clean_bill(tmp_path):
    rng = np.random.default_rng(0)
    result = sl.audit(as_files(tmp_path / "scans", *blobs(), **{f"c{n}": rng.integers(4, size=200) for n in range(30)}))
    assert flagged(result).empty and "does not rule a shortcut out" in result.verdict
    assert (result.findings["kind"] == "column").sum() == 30


def test_columns_are_scored_unless_they_restate_or_identify(cli, tmp_path):
    (images, labels), rng = blobs(400), np.random.default_rng(0)
    site, old = (labels ^ (rng.random(400) < 0.15) for _ in range(2))
    images[site == 1, 2] += 0.2
    columns = {"<b>site": np.array(["=north", "south"])[site], "age": 20 + 40 * old + rng.integers(30, size=400)}
    columns |= {"diagnosis": np.array(["well", "ill"])[labels], "number": np.argsort(np.argsort(labels))}
    table = as_files(tmp_path / "scans", images, labels, **columns)
    with pytest.warns(sl.ShortcutWarning, match="may restate it: diagnosis\\."):
        result = sl.audit(table, Reads())
    found = result.findings.query("kind == 'column'").set_index("cue")
    assert sorted(found.index) == ["<b>site", "age"] and found["flagged"].all()
    assert found["detectability_low"]["<b>site"] > 0.7 > found["detectability"]["age"]
    assert "Unique to each row, and left out: number" in result.save("out")[-1].read_text("utf-8")
    assert "<b>site" not in result.save("out")[-1].read_text("utf-8")

    pd.read_csv(table).drop(columns="<b>site").to_csv(table, index=False)
    network = Reads()
    call = re.search(r"Next: .*\n *(.*)", repr(sl.audit(table, network)))[1]
    pairs = eval(re.sub(r"model=\w+, ", "", call).replace("sl.evaluate", "sl.load_data"))
    assert pairs.paired and 49 < float(pairs.options.bins) <= 60


def test_image_size_is_flagged_and_becomes_an_attribute(cli, tmp_path):
    images, labels = blobs()
    as_files(tmp_path / "mixed", images, labels, np.where(labels ^ (np.arange(200) // 2 % 5 == 0), 24, 16))
    network = Reads()
    result = sl.audit("mixed", network, size=16)
    assert {"width", "height"} <= set(flagged(result)["cue"]) and "leak" not in set(flagged(result)["kind"])
    assert "sl.evaluate('mixed', size=16, model=network, attribute='file:width')" in repr(result)
    assert result.verdict.count("differ in source") == 1 and "height" not in result.verdict
    assert result.findings.set_index("cue")["comes_with"]["height"] == "width"
    assert sl.load_data("mixed", attribute="file:width").attributes == ["16", "24"]

    as_files(tmp_path / "apart", images, labels, np.where(labels, 24, 16))
    result = sl.audit("apart", Reads(), size=16)
    assert "no other class has the width of class a" in set(flagged(result)["cue"])
    assert "Did you mean 'width'" in cli("preview", "mixed", "--attribute", "file:widht")[2]


def test_a_scanners_make_is_flagged_and_no_patient_is_named(tmp_path):
    header = pydicom.dcmread(Path(pydicom.__file__).parent / "data/test_files/MR_small.dcm")
    for number in range(120):
        header.Manufacturer, header.PatientName = ["Acme", "Bolt"][number % 2 ^ (number < 12)], "Secret^Name"
        header.PixelData = np.random.default_rng(number).integers(999, size=(64, 64), dtype=np.int16).tobytes()
        (folder := tmp_path / "scans" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        header.save_as(folder / f"{number}.dcm")
    result = sl.audit("scans", Reads(), size=16)
    assert flagged(result)[["kind", "cue"]].values.tolist() == [["file", "Manufacturer"]]
    assert not any(b"Secret" in path.read_bytes() for path in result.save("out"))
    assert sl.load_data("scans", attribute="file:manufacturer", skew="none").attributes == ["Acme", "Bolt"]


def test_recompressed_copies_across_the_splits_are_listed(tmp_path):
    images, labels = blobs(120)
    as_files(tmp_path / "scans" / "train", images[:80], labels[:80]).unlink()
    as_files(tmp_path / "scans" / "test", images[80:], labels[80:]).unlink()
    Image.open("scans/train/b/7.png").resize((40, 40)).save("scans/test/b/again.jpg", quality=90)
    result = sl.audit("scans", Reads(), size=16)
    assert flagged(result)["cue"].tolist() == ["1 of 41 test images has a copy in training"]
    result.save("out")
    assert [Path(name).name for name in pd.read_csv("out/copies.csv").iloc[0, :2]] == ["again.jpg", "7.png"]


def test_a_handful_of_images_is_audited_without_a_claim(tmp_path):
    for number in range(10):
        write_image(tmp_path / "few" / "ab"[number % 2] / f"{number}.png", value=(number % 2 * 200, number, 0))
    assert flagged(sl.audit("few")).empty


@pytest.mark.thorough
def test_transplant_removes_a_cue_that_it_was_not_told_of():
    options = {"classes": "0,1", "skew": "marker(size=1/7)", "frequency": 1, "limit": 200, "test_limit": 100}
    runs = sl.mitigate(**options, methods="transplant", epochs=10, **QUICK).runs.set_index("method")
    assert runs["counter_accuracy"]["transplant"] > 0.9 > runs["counter_accuracy"]["erm"]


def test_transplant_with_no_cue_is_erm_and_says_so():
    result = sl.mitigate(blobs(80), methods="transplant", epochs=1, **QUICK)
    records = [path.read_text("utf-8") for path in Path("mlruns").glob("runs/*/*.json")]
    assert result.runs["test_auc"].nunique() == 1 and sum("No cue that can be swapped" in text for text in records) == 1


def test_transplant_keeps_each_group_on_one_side_of_its_search(monkeypatch):
    samples, draw_sample = [], swapping.draw_sample

    def recorded(*args, **options):
        samples.append(draw_sample(*args, **options))
        return samples[-1]

    monkeypatch.setattr(swapping, "draw_sample", recorded)
    sl.mitigate((*blobs(80), None, np.arange(80) // 4), methods="transplant", epochs=1, **QUICK)
    (sample,) = samples
    patients = sample.images.rows // 4
    assert sample.held.any() and not set(patients[sample.held]) & set(patients[~sample.held])


def test_transplant_asks_the_given_weights():
    images, labels = blobs(cue="region")
    images[labels == 1, 0] = (images[labels == 1, 0] + 0.2).clip(0, 1)

    def linear():
        return nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 2))

    weight = torch.zeros(2, 3, 16, 16)
    weight[0, :, 13:15, 13:15] = weight[1, :, 1:3, 1:3] = 1  # it reads the marks, and not the tint
    save_file({"1.weight": weight.flatten(1), "1.bias": torch.zeros(2)}, "mine.safetensors")
    options = {"weights": "mine.safetensors", "methods": "transplant", "epochs": 1}
    runs = sl.mitigate((images, labels), linear, **options, **QUICK).runs
    notes = runs.set_index("method")["notes"]["transplant"]
    assert "region(" in notes and "with the weights mine.safetensors" in notes


def test_sampled_pairs_are_searched_by_the_groups_of_the_skewed_images():
    data = sl.load_data((*blobs(400), np.arange(400) // 2 % 2, np.arange(400) // 8), skew="sampling")
    sample = training_sample(data)
    patients = sample.images.rows // 8
    assert not set(patients[sample.held]) & set(patients[~sample.held])


@pytest.mark.parametrize("size", [1, 3])
def test_audit_and_evaluate_give_the_same_scores_the_same_interval(size):
    class Brightness(Reads):
        def forward(self, x):
            return self.scale * x.mean((1, 2, 3))[:, None] * torch.tensor([0, 1])

    images, labels = blobs(300)
    images[labels == 1] += 0.02
    groups = np.arange(300) // size
    sample = training_sample(sl.load_data((images, labels, None, groups), skew="none"))
    scores = sample.images.pixels().double().mean((1, 2, 3)).numpy()[:, None] * [-1, 1]
    audited = with_auc(Finding(Border()), scores, sample).auc
    held = sample.images.rows[sample.held]
    scored = sl.evaluate((images[held], labels[held], None, groups[held]), Brightness(), normalize="none").scores
    assert 0.6 < audited.mean < 0.95
    assert scored.loc[0, ["auc", "auc_low", "auc_high"]].tolist() == pytest.approx([audited.mean, *audited.bounds()])


@pytest.mark.thorough
def test_no_part_of_plain_xrays_decides_the_predictions(samples):
    data = sl.load_data(samples / "pneumoniamnist-subset.npz")
    assert not first_finding(data, Asked()).decides

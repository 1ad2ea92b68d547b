"""Cues that only tip the balance, and what the encoder adds: the background, concepts, groups and words."""

import re
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import shortcutloc as sl
from shortcutloc.common.extras import Unavailable
from shortcutloc.cues import encoder, phrases, words
from shortcutloc.stats.scores import area_under

pytestmark = pytest.mark.filterwarnings("ignore::shortcutloc.ShortcutWarning")
GIVEN = {"data": "scenes.csv", "normalize": "none", "size": 32}


def scenes(count=500, side=64):
    """A bright square, high or low by its class, on a ground that is blue in most images of the class 1."""
    rng, rows = np.random.default_rng(0), []
    for index in range(count):
        label, image, mask = index % 2, rng.integers(0, 20, (side, side, 3)), np.zeros((side, side), np.uint8)
        place, (top, left) = (
            label ^ (index // 2 % 10 == 0),
            rng.integers(side // 8, [side // 4, 5 * side // 8]) + [label * 3 * side // 8, 0],
        )
        image[..., 2] += rng.integers(130, 230) * place
        image[..., 1] += (
            rng.integers(0, 120, (8, 8)).repeat(side // 8, 0).repeat(side // 8, 1)
        )  # so that none is a copy
        mask[top : top + side // 4, left : left + side // 4] = 255
        image[mask > 0] = 200, 255, 80
        for folder, pixels in (("images", image), ("masks/images", mask)):
            Path(folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(f"{folder}/{index}.png")
        rows.append((f"images/{index}.png", label, "test" if index >= 0.8 * count else "train", place))
    table = pd.DataFrame(rows, columns=["file", "label", "split", "place"])
    table.drop(columns="place").to_csv("scenes.csv", index=False)
    return table


def reader(ground):
    """Reads the square, and the ground with this weight. At 0.075 only the bluer grounds outweigh the square."""
    model = nn.Sequential(nn.Sequential(nn.AdaptiveAvgPool2d((2, 1)), nn.Flatten()), nn.Linear(6, 2))
    model[1].weight.data = torch.tensor([[0] * 6, [-0.5, 0.5, 0, 0, ground, ground]]) * 50.0
    model[1].bias.data = torch.tensor([0, -50 * ground * 0.6])
    return model


class ByColour:
    """Stands in for the encoder: a patch's token says how blue and how red it is, and the object is what is red."""

    embed_dim, patch_embed, images = 3, SimpleNamespace(img_size=[24]), 0

    def to(self, device):
        return self

    def encode(self, pixels):
        self.images += len(pixels)
        red, _, blue = nn.functional.avg_pool2d(pixels, 2).flatten(2).unbind(1)
        tokens = torch.stack([blue > 0.4, blue <= 0.4, 9 * (red > 0.3)], 2).float()
        summary = [blue.mean(1, keepdim=True).expand(-1, 3), red**2 / red.square().mean(1, keepdim=True)]
        return nn.functional.normalize(tokens, dim=2), torch.cat(summary, 1)


@pytest.fixture
def siglip(monkeypatch):
    """Stands in for SigLIP: it knows blue from black, and no other word."""

    def of_images(pixels):
        blue = pixels[:, 2].mean((1, 2))[:, None] * torch.eye(768)[0]
        return blue + (0.8 - blue[:, :1]) * torch.eye(768)[1]

    known = {"blue": 0, "black": 1}
    for module in (words, phrases):
        monkeypatch.setattr(module, "image_encoder", lambda cache: of_images)
        monkeypatch.setattr(module, "phrase_vectors", lambda texts, _: torch.eye(768)[[known.get(t, 2) for t in texts]])


def sentences(result):
    """Those of the saved report's opening, without the next step."""
    page = result.save("out")[-1].read_text("utf-8").partition("<dl>")[2].partition("<dt>Next")[0]
    texts = [text.partition("<br>")[0] for text in re.findall(r"<dd>(.*?)</dd>", page, re.S)]
    return [sentence for text in texts for sentence in re.split(r"(?<=\.) ", text)]


@pytest.fixture
def stand_in(monkeypatch):
    made = ByColour()
    monkeypatch.setattr(encoder, "_encode", ByColour.encode)
    monkeypatch.setattr(encoder, "load_encoder", lambda name, cache: made)
    return made


def test_a_background_that_only_tips_the_balance_is_the_first_finding_and_evaluate_agrees(stand_in):
    scenes()
    result = sl.audit(**GIVEN, model=reader(0.075))
    first = result.findings.iloc[0]
    assert first["skew"] == "background" and first["flagged"] and 0.15 < first["effect"] < 0.7
    assert "relies on the background: its accuracy falls" in result.verdict and "sl.repair" in repr(result)
    assert "may be a real feature here" not in result.verdict
    assert len(sentences(result)) <= 5 and result.findings["comes_with"].dropna().eq("background").all()
    scores = sl.evaluate(**GIVEN, model=reader(0.075), skew="background").scores.set_index("test_set")["accuracy"]
    assert scores["skewed"] - scores["counter"] == pytest.approx(first["effect"], abs=0.15)


class Scene(nn.Module):
    """Reads the square, unless the ground is against it both in the border and further in."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(10.0))

    def forward(self, pixels):
        red, _, blue = pixels.unbind(1)
        square = (red[:, 16:].mean((1, 2)) - red[:, :16].mean((1, 2))).sign()
        outer, inner = (
            (part.flatten(1).median(1).values > 0.3) * 2.0 - 1 for part in (blue[:, :3], blue[:, 5:27, 5:27])
        )
        score = self.scale * (1.5 * square + outer + inner)
        return torch.stack([-score, score], 1)


def test_a_scene_is_not_filed_under_its_border():
    scenes()
    found = sl.audit(**GIVEN, model=Scene(), masks="masks", encoder="none").findings
    assert found["kind"][0] == "background" and pd.isna(found["comes_with"][0])


def test_the_objects_own_colour_gets_no_advice_to_repair_and_no_repair(store):
    table = scenes(300)
    for row in table.itertuples():
        mask = np.asarray(Image.open(f"masks/{row.file}")) > 0
        pixels = np.random.default_rng(row.Index).integers(0, 60, (8, 8, 1)).repeat(8, 0).repeat(8, 1).repeat(3, 2)
        pixels[mask] = (250, 120, 120) if row.label else (120, 250, 120)
        Image.fromarray(pixels.astype(np.uint8)).save(row.file)
    model = nn.Sequential(nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten()), nn.Linear(3, 2, bias=False))
    model[1].weight.data = 20 * torch.eye(3)[[1, 0]]
    given = GIVEN | {"model": model, "masks": "masks", "encoder": "none", "store": store, "track": False}
    result = sl.audit(**given)
    assert result.findings.iloc[0][["kind", "place"]].tolist() == ["palette", "on the object"]
    assert "(on the object)" in result.verdict and "repair" not in repr(result)
    declined = sl.repair(**given)
    assert declined.model is None and "probably a real feature" in repr(declined)


def test_the_same_audit_again_comes_from_the_store_until_anything_changes(store, monkeypatch):
    from shortcutloc.commands.audit import command

    scenes(120)
    searches, search = [], command.swap_findings
    monkeypatch.setattr(command, "swap_findings", lambda each: searches.append(each) or search(each))
    given = GIVEN | {"model": reader(1), "encoder": "none", "store": store, "track": False}
    first, again = sl.audit(**given), sl.audit(**given)
    assert len(searches) == 1 and again.verdict == first.verdict and again.cues.keys() == first.cues.keys()
    assert again.findings["effect"].tolist() == pytest.approx(first.findings["effect"].tolist(), nan_ok=True)
    assert {path.name for path in again.save("again")} == {path.name for path in first.save("first")}
    pd.read_csv("scenes.csv").assign(site=lambda rows: rows.index % 3).to_csv("scenes.csv", index=False)
    assert "site" in set(sl.audit(**given).findings["cue"])
    sl.audit(**given | {"model": reader(0)})
    assert len(searches) == 3


def test_one_changed_file_costs_the_cache_one_image_and_clearing_spares_other_files(cli):
    scenes(40)

    def kept():
        sl.load_data("scenes.csv", size=32, cache="cache")
        return sum(path.stat().st_size for path in Path("cache/pictures").glob("*/values"))

    before = kept()
    Image.new("RGB", (64, 64), "red").save("images/0.png")
    assert kept() - before == before / 40
    Path("cache/pictures/mine.png").write_text("mine")
    assert cli("cache", "--cache", "cache", "--clear")[0] == 0
    assert [path.name for path in Path("cache/pictures").iterdir()] == ["mine.png"]


def test_a_model_that_reads_the_object_alone_has_no_effect_of_the_background_or_the_border():
    scenes()
    findings = sl.audit(**GIVEN, model=reader(0), masks="masks").findings.set_index("kind")
    assert findings.loc[["background", "border"], "effect"].tolist() == [0, 0]
    assert not findings.loc["background", "flagged"]


def test_without_the_encoder_the_other_tests_run_and_the_report_says_how_to_get_it():
    scenes(200)
    result = sl.audit(**GIVEN, model=reader(1))
    assert "Not tested: Marks. The background, concepts and groups. The encoder" in repr(result)
    assert "SHORTCUTLOC_OFFLINE is set" in repr(result)
    assert "background" not in set(result.findings["kind"]) and result.findings["flagged"].any()
    for options in ({"skew": "background"}, {"attribute": "found"}):
        with pytest.raises(sl.InputError, match="dinov2.lvd142m is not in the cache"):
            sl.load_data(**GIVEN, **options)


def test_a_background_swap_keeps_the_object_and_brings_no_other():
    table = scenes(40)
    data = sl.load_data("scenes.csv", skew="background", masks="masks")
    for row, pixels in zip(data.test.counter.rows, data.test.counter.pixels()):
        inside = np.asarray(Image.open(f"masks/{table['file'][row]}")) > 0
        original, swapped = np.asarray(Image.open(table["file"][row])), (255 * pixels).round().permute(1, 2, 0).numpy()
        assert (swapped[inside] == original[inside]).all() and swapped[~inside, 0].max() < 20


def test_a_repair_on_background_swaps_removes_the_reliance():
    scenes()
    options = {"skew": "background", "masks": "masks", "epochs": 3, "track": False}
    effects = sl.repair(**GIVEN, model=reader(1), **options).effects.query("measure == 'reliance'")
    before, after = effects.set_index("network")["value"][["original", "repaired"]]
    assert before > 0.6 and abs(after) < 0.1


def test_inferred_groups_are_the_hidden_place_and_claim_no_reliance(stand_in):
    table = scenes()
    result = sl.evaluate(**GIVEN, model=reader(1), attribute="found")
    assert "Verdict: The attribute was inferred" in repr(result) and "relies" not in repr(result).partition("Next")[0]
    assert re.search(r"weakest on \d in group \d", repr(result)) and "like 0" not in result.save("out")[-1].read_text()
    assert sorted(result.groups["accuracy"]) == [0, 0, 1, 1]
    sl.load_data(**GIVEN, attribute="found", skew="none")
    assert stand_in.images == len(table)  # each once, and then from the cache
    sl.audit(**GIVEN, attribute="found").save("out")
    assert (pd.read_csv("out/inferred.csv")["attribute"] == "like " + table["place"].astype(str)).all()


def test_the_test_sets_labels_have_no_say_in_the_inferred_attribute(stand_in):
    table = scenes(100).drop(columns="place")
    before = sl.load_data("scenes.csv", attribute="found", skew="none").listing.table["margin"]
    table.assign(label=table["label"] ^ (table["split"] == "test")).to_csv("scenes.csv", index=False)
    assert sl.load_data("scenes.csv", attribute="found", skew="none").listing.table["margin"].equals(before)


def test_the_audit_writes_the_groups_that_attribute_found_gives_and_encodes_a_fixed_number(stand_in, monkeypatch):
    for module in ("cues.sample", "cues.kinds.groups", "commands.repair.groups"):
        monkeypatch.setattr(f"shortcutloc.{module}.FITTED", 200)
    table = scenes().set_index("file")
    sl.audit(**GIVEN, model=reader(1)).save("out")
    written = pd.read_csv("out/inferred.csv", index_col="file")
    assert 250 < len(written) <= 300 and ((written["score"] > 0) == table["place"][written.index]).all()
    assert len(written) <= stand_in.images <= len(written) + 96  # the swaps for a figure may need masks of others
    listing = sl.load_data(**GIVEN, attribute="found", skew="none").listing
    margins = listing.table["margin"].set_axis(listing.table.index.map(listing.name))
    assert written["margin"].to_numpy() == pytest.approx(margins[written.index].to_numpy())


def test_concepts_and_groups_are_shown_with_words_and_never_flagged(stand_in, siglip):
    scenes()
    Path("words.txt").write_text("a kitchen\nblue\nblack\n<b>a cat")
    result = sl.audit(**GIVEN, model=reader(0.075), words="words.txt")
    concepts = result.findings.query("kind == 'concept' and comes_with == 'background'")
    assert set(zip(concepts["class"], concepts["words"])) == {("0", "black"), ("1", "blue")}
    assert re.search(r"90% of class \d is in group \d, against 10%", result.verdict) and len(sentences(result)) <= 5
    assert "blue" not in result.verdict
    assert not result.findings.query("kind in ('concept', 'groups')")["flagged"].any()
    assert result.findings.query("kind == 'groups'")["effect"].item() > 0.15
    assert {"background.png", "concepts.png", "groups.png"} <= {path.name for path in Path("out").iterdir()}
    ignoring = sl.audit(**GIVEN, model=reader(0)).findings
    assert ignoring["words"].isna().all() and not (ignoring["comes_with"] == "background").any()


def test_without_transformers_only_the_words_are_left_out(stand_in, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    scenes(200)
    result = sl.audit(**GIVEN, model=reader(1), words="built-in")
    assert "Suggested words." in repr(result) and "pip install transformers" in repr(result)
    assert {"background", "groups"} <= set(result.findings["kind"])
    with pytest.raises(sl.InputError, match="pip install transformers"):
        sl.load_data(**GIVEN, attribute="text:blue|black")


def test_phrases_make_an_attribute_that_is_tested_like_a_column(siglip):
    table = scenes()
    result = sl.evaluate(**GIVEN | {"model": reader(1)}, attribute="Text: blue | black")
    tested = result.predictions.set_index("file")["attribute"]
    assert ((tested == "blue") == table.set_index("file")["place"][tested.index]).all()
    assert "model-labelled" in repr(result) and "inferred" not in repr(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder": "resnet18"}, "a pretrained vision transformer"),
        ({"encoder": "none", "attribute": "found"}, "needs an encoder"),
        ({"words": "absent.txt"}, "names a UTF-8 text file"),
        ({"attribute": "text:water|Water"}, "two or more different phrases"),
    ],
)
def test_bad_choices_of_encoder_and_words_are_refused(options, message):
    scenes(20)
    with pytest.raises(sl.InputError, match=message):
        sl.audit(**GIVEN, **options)


def test_a_mark_that_only_tips_the_balance_is_one_finding_at_its_place():
    """The model reads a square in the middle, and less so a mark in a corner, which lies in the border too."""
    rng, labels = np.random.default_rng(0), np.arange(600) % 2
    images = np.zeros((600, 32, 32))
    images[:, 4:28, 4:28] = 0.5 + (labels - 0.5)[:, None, None] * rng.uniform(0, 0.4, (600, 1, 1))
    images[:, :4, :4] = (labels ^ (rng.random(600) < 0.1))[:, None, None]
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 2))
    weight = torch.zeros(2, 3, 32, 32)
    weight[1, 0, 4:28, 4:28], weight[1, 0, :4, :4] = 1 / 24**2, 0.15 / 16
    model[1].weight.data, model[1].bias.data = weight.flatten(1), torch.tensor([0, -0.575])
    data = {"train": (images, labels), "test": (rng.random((2, 32, 32)), labels[:2])}
    findings = sl.audit(data, model, normalize="none").findings.set_index("kind")
    region = findings.loc["region"]
    assert region["flagged"] and region["cue"] == "top left" and region["follow"] < 0.5 < 2 * region["effect"]
    assert findings.loc["border", "comes_with"] == "top left"


@pytest.mark.parametrize("ground", [1, 0])
def test_the_opening_names_a_source_once_and_says_whether_the_model_relies_on_it(ground):
    table = scenes(1000)
    for name in table["file"][table["place"] == 1]:
        Image.open(name).resize((80, 80)).save(name)
    result = sl.audit(**GIVEN, model=reader(ground))
    opening = sentences(result)
    assert "seem to differ in source" in opening[ground]
    assert sum("seem to differ in source" in each for each in opening) == 1
    assert ("The model relies on that" in result.verdict) == bool(ground)
    assert result.findings.query("flagged")["comes_with"].isna().sum() == 1


def test_masks_for_arrays_are_refused_and_not_replaced_by_the_encoders(stand_in):
    Path("masks").mkdir()
    with pytest.raises(sl.InputError, match="has no such files"):
        sl.audit((np.random.default_rng(0).random((20, 64, 64)), np.arange(20) % 2), masks="masks")


def test_loading_background_swaps_of_grey_images_encodes_none(stand_in):
    sl.load_data((np.random.default_rng(0).random((40, 64, 64)), np.arange(40) % 2), channels=1, skew="background")
    assert stand_in.images == 0


def test_a_report_names_no_clipped_or_skipped_file():
    rng = np.random.default_rng(0)
    for index in range(20):
        Path("scans", "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(4000 if index == 7 else 1000, size=(16, 16), dtype=np.uint16)
        Image.fromarray(pixels).save(f"scans/{'ab'[index % 2]}/Surname_{index}.png")
    Image.new("L", (16, 16)).save("scans/b/Surname_7_mask.png")
    with pytest.warns(sl.ShortcutWarning, match="Surname_7"):
        page = sl.audit("scans", white=1023).save("out")[-1].read_text("utf-8")
    assert "clipped to white in 1" in page and "named as masks" in page and "Surname" not in page


@pytest.mark.parametrize("name", ["localize", "repair", "mitigate"])
def test_a_command_that_trains_on_inferred_groups_says_what_they_are(stand_in, name):
    scenes(400)
    own = {"repair": {"model": reader(1)}, "mitigate": {"methods": "groupdro"}}.get(name, {})
    result = getattr(sl, name)(**GIVEN, **own, attribute="found", epochs=1, seeds=1, track=False)
    assert "no proof of a shortcut" in result.save("out")[-1].read_text("utf-8").partition("<h2>")[0]


def test_images_are_shown_from_the_originals():
    scenes(200, side=200)
    figure = sl.audit(**GIVEN, model=reader(1), masks="masks")._files()["background.png"]
    assert figure.axes[0].images[0].get_array().shape == (200, 200, 3)


def test_a_column_named_found_is_that_column():
    scenes(100).rename(columns={"place": "Found"}).to_csv("scenes.csv", index=False)
    assert sl.load_data("scenes.csv", attribute="found", skew="none").attributes == ["0", "1"]


def test_figures_are_files_too():
    scenes(200)
    model = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), *reader(1))
    model[0].weight.data = torch.eye(3)[..., None, None]
    names = {path.name for path in sl.audit(**GIVEN, model=model).save("out")}
    assert {"maps.png", "failures.png", "palette.png", "palette.pdf"} <= names


@pytest.mark.thorough
def test_the_real_encoder_finds_the_birds_and_their_places(samples, monkeypatch):
    monkeypatch.delenv("SHORTCUTLOC_OFFLINE")
    with zipfile.ZipFile(samples / "waterbirds.zip") as archive:
        table = pd.read_csv(archive.open("waterbirds/metadata.csv")).query("split == 0")
        table = table.groupby(["y", "place"]).apply(lambda part: part.head(80 if len(part) > 500 else 10)).reset_index()
        table["file"] = [archive.extract(f"waterbirds/{name}") for name in table["img_filename"]]
    table[["file", "y"]].to_csv("birds.csv", index=False)
    try:
        data = sl.load_data("birds.csv", label="y", attribute="found", skew="none", size=32, cache="cache")
    except Unavailable:
        pytest.skip("the model hub is out of reach")
    inferred = data.listing.table.sort_index()
    scores = inferred["margin"].where(inferred["attribute"] == "like 1", -inferred["margin"]).to_numpy()
    for _, part in table.groupby("y"):
        assert area_under(scores[part.index], part["place"].to_numpy() == 1)[0] > 0.9
    masks = data.train.clean.objects()
    assert 0.1 < masks.mean() < 0.3 and masks[..., 16:32, 16:32].mean() > 4 * masks[..., :6, :].mean()

    some = table.groupby(["y", "place"]).head(8)
    some[["file", "y"]].to_csv("some.csv", index=False)
    data = sl.load_data("some.csv", label="y", attribute="text:a forest|water", skew="none", size=32, cache="cache")
    assert ((data.listing.table.sort_index()["attribute"] == "water") == some["place"].to_numpy()).mean() > 0.85

    scans = np.load(samples / "nih-xrays.npz")["images"][:12]
    masks = sl.load_data((scans, np.arange(12) % 2), cache="cache").train.clean.objects()
    assert masks[..., 14:34, 10:38].all()  # a chest fills the frame, and is no background

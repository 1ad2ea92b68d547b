"""Reports leak nothing, name the model that they asked, and claim only what held-out images show."""

import html
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import shortcutloc as sl

pytestmark = pytest.mark.filterwarnings("ignore::shortcutloc.ShortcutWarning")
QUICK = {"epochs": 3, "lr": 0.02, "track": False, "normalize": "none"}
NETWORK = """import torch
from torch import nn

def net(num_classes):
    "Answers class 1 where the top left corner is bright, whatever else is there."
    network = nn.Sequential(nn.Sequential(nn.Flatten(), nn.Linear(768, 8)), nn.Linear(8, num_classes))
    with torch.no_grad():
        for weight in network[1].parameters():
            weight.zero_()
        network[0][1].weight[0] = torch.arange(768) == 17
        network[0][1].bias[0] = -0.8
        network[1].weight[1, 0] = 1
    return network
"""


def corner_network(classes=2):
    scope = {}
    exec(NETWORK, scope)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return scope["net"](classes)


def images_of(labels, marks, tints=0, seed=0):
    """Faint stripes that show the class, a bright corner where `marks` is 1, and red where `tints` is."""
    upright = np.tile(np.arange(16) % 2, (16, 1))
    shapes = np.where(labels[:, None, None] % 2, upright, upright.T)[..., None]
    pixels = 80 + 15 * shapes + np.random.default_rng(seed).normal(0, 12, (len(labels), 16, 16, 1)).repeat(3, 3)
    pixels[np.broadcast_to(tints, len(labels)) == 1, ..., 0] += 60
    pixels[marks == 1, 1:3, 1:3] = 255
    return pixels.clip(0, 255).astype(np.uint8)


def written(folder):
    return " ".join(path.read_text("utf-8", "ignore") for path in Path(folder).rglob("*.*"))


def test_a_report_names_a_column_of_many_values_and_shows_none():
    labels = np.repeat([0, 1], 120)
    patients = (np.arange(240) + 3) // 6
    for index, pixels in enumerate(images_of(labels, 0 * labels)):
        Image.fromarray(pixels).save(f"{index}.png")
    columns = {"patient": [f"Person {each}" for each in patients], "born": 19500101 + 10101 * patients}
    columns |= {"ward": np.where(labels ^ (np.arange(240) % 9 == 0), "east wing", "west wing")}
    pd.DataFrame({"file": [f"{i}.png" for i in range(240)], "label": labels} | columns).to_csv("t.csv", index=False)
    result = sl.audit("t.csv", corner_network())
    result.save("out")
    shown = re.sub(r'base64,[^"]*', "", written("out")) + repr(result)
    assert {"patient", "born", "ward"} <= set(result.findings.query("flagged")["cue"]) and "east wing" not in shown
    assert "Person" not in shown and not re.search(r"19\d{6}\b|1\.9\d+e\+07", re.sub(r"0\.\d+", "", shown))
    table = pd.read_csv("t.csv").drop(columns=["born", "ward"])
    table.assign(split=np.where(table.index % 4, "train", "test")).to_csv("split.csv", index=False)
    result = sl.audit("split.csv", corner_network())
    result.save("split")
    assert "more than one split: Person" in repr(result) and "Person" not in written("split")
    sl.audit("t.csv", corner_network(), attribute="patient").save("named")
    assert "Person 1" in written("named")


@pytest.fixture(scope="module")
def two_cues():
    labels = np.arange(600) % 2
    return images_of(labels, labels ^ (np.arange(600) % 11 == 0), labels), labels


@pytest.mark.parametrize("loaded", [False, True])
def test_a_repair_mends_the_cue_of_the_users_model(two_cues, loaded):
    """A small network takes the tint. This one takes the corner."""
    data = sl.load_data(two_cues, skew="found", normalize="none") if loaded else two_cues
    assert not loaded or data.settings["skew"] == "palette"
    fixed = sl.repair(data, corner_network(), **QUICK | ({"normalize": None} if loaded else {}))
    assert fixed.settings["skew"].startswith("region(left=0.0") and "Your Sequential relies on the region" in repr(
        fixed
    )
    labels = np.arange(200) % 2
    reversed_corner = torch.from_numpy(images_of(labels, 1 - labels, labels, seed=1)).permute(0, 3, 1, 2) / 255
    assert (fixed.model(reversed_corner).argmax(1).numpy() == labels).mean() > 0.95
    assert re.search("\nRetrained, not checked: .* check it before you use it.* (Under 5|Up to [5-9])", repr(fixed))


def test_every_command_with_weights_asks_that_model(two_cues):
    Path("net.py").write_text(NETWORK)
    torch.save(corner_network().state_dict(), "mine.pth")
    given = {"model": "net.py:net", "weights": "mine.pth", "skew": "found", "normalize": "none"}
    assert "Your net.py:net with the weights mine.pth relies on" in repr(sl.evaluate(two_cues, **given))
    result = sl.localize(two_cues, **given, epochs=1, seeds=1, track=False)
    assert result.settings["skew"].startswith("region") and "mine.pth relies on the region" in " ".join(result.notes)


def sites(count, frequency, seed):
    labels = np.arange(count) % 2
    marks = np.where(np.random.default_rng(seed).random(count) < frequency, labels, 1 - labels)
    return images_of(labels, marks, seed=seed), labels, marks


def test_a_repair_that_leaves_the_reliance_says_so_and_names_the_missing_group():
    """Training has no image of class 1 without the mark. In the test set only the mark can be seen."""
    pixels, labels, marks = sites(600, 0.8, 0)
    kept = ~((labels == 1) & (marks == 0))
    _, test_labels, test_marks = sites(400, 0.5, 1)
    test = images_of(test_marks, test_marks, seed=2), test_labels, test_marks
    fixed = sl.repair({"train": (pixels[kept], labels[kept], marks[kept]), "test": test}, corner_network(), **QUICK)
    assert fixed.model is not None and "Repaired" not in repr(fixed)
    assert re.search("Not shown to be repaired: Keep the original.* is not shown to rely less", repr(fixed))
    assert re.search(r"Training lacks: .*1 with attribute 0 \(0\)", repr(fixed))
    assert "as good as the best" not in repr(fixed) and "DFR reaches" not in repr(fixed)


def test_a_group_that_pays_for_anothers_gain_is_a_cost():
    """In the test split, the site alone tells half of the classes. So the usual groups lose what the rare ones gain."""
    _, labels, marks = sites(800, 0.5, 1)
    shown = np.where(np.arange(800) % 4 < 2, labels, 1 - labels)
    test = images_of(shown, marks, seed=2), labels, marks
    fixed = sl.repair({"train": sites(600, 0.8, 0), "test": test}, corner_network(), **QUICK)
    worst = fixed.groups.loc[(fixed.groups["repaired"] - fixed.groups["original"]).idxmin()]
    cost = re.search("\nCost: (.*)", repr(fixed))[1]
    assert f"falls from {worst['original']:.1%} to {worst['repaired']:.1%}" in cost and "No clear cost" not in cost
    assert f"{worst['images']} untouched test images" in cost and worst["original"] - worst["repaired"] > 0.3


def test_a_repairs_reliance_is_evaluates():
    splits = {"train": sites(600, 0.8, 0), "test": sites(400, 0.5, 1)}
    fixed = sl.repair(splits, corner_network(), **QUICK)
    effects = fixed.effects.set_index(["measure", "network"])
    for network, model in (("original", corner_network()), ("repaired", fixed.model)):
        scored = sl.evaluate(splits, model, normalize="none")
        assert effects["about"]["reliance", network] in repr(scored)
        assert effects["value"]["worst group accuracy", network] == pytest.approx(scored.groups["accuracy"].min())
    assert effects["value"]["reliance", "original"] == 1


def test_an_audit_refuses_outputs_that_are_not_numbers(two_cues):
    network = corner_network()
    nn.init.constant_(network[1].bias, np.nan)
    with pytest.raises(sl.InputError, match="NaN or infinite"):
        sl.audit(two_cues, network)


@pytest.fixture
def leaky():
    """Three classes. All of c's test images are copies, one copy has another label, and no c is 16 px wide."""
    for split, count, seed in (("train", 300, 0), ("test", 60, 1)):
        labels = np.arange(count) % 3
        for index, (pixels, label) in enumerate(zip(images_of(labels, labels == 1, seed=seed), labels)):
            (folder := Path("scans", split, "abc"[label])).mkdir(parents=True, exist_ok=True)
            side = 32 if label == 2 or index % 20 < 2 else 16
            pixels[8:] += np.uint8(40 * (label == 2))
            if (split, label) != ("test", 2):
                Image.fromarray(pixels).resize((side, side), Image.NEAREST).save(folder / f"{split}{index}.png")
    for file in [*sorted(Path("scans/train/c").iterdir())[:30], *sorted(Path("scans/train/b").iterdir())[:9]]:
        shutil.copy(file, Path("scans/test", file.parent.name, file.name))
    shutil.copy("scans/train/a/train3.png", "scans/test/b/renamed.png")
    Path("net.py").write_text(NETWORK)
    torch.save(corner_network(3).state_dict(), "mine.pth")
    return ["scans", "--model", "net.py:net", "--weights", "mine.pth", "--size", "16", "--normalize", "none"]


@pytest.mark.parametrize("name", ["evaluate", "audit"])
def test_copies_come_first_with_the_score_on_the_rest(cli, leaky, name):
    status, out, _ = cli(name, *leaky)
    lead = re.search(r"^(Accuracy|The data|The model): .*", out, re.M)[0]
    copies = (
        "40 of the 80 test images have a copy in training (1 under another label): the model's accuracy is "
        "22.5% on those and 100.0% on the other 40, which include no image of class c."
    )
    assert status == 0 and copies in out
    if name == "audit":
        assert lead.startswith(f"The data: {copies}")
    else:
        assert lead.startswith("Accuracy: Report no overall accuracy: every test image of class c has a copy")
        assert "the model's accuracy is 100.0%" in lead
        for table in ("scores", "groups", "confusion"):
            assert pd.read_csv(f"results/evaluate/{table}.csv")["images"].sum() == 40
        assert len(pd.read_csv("results/evaluate/predictions.csv")) == 80
    assert "train3" not in Path("results", name, "report.html").read_text("utf-8")


def test_a_damaged_training_file_does_not_stop_an_evaluation(cli, leaky):
    Path("scans/train/a/train0.png").write_text("<html>")
    assert "Copies: 40 of the 80" in cli("evaluate", *leaky)[1]


def test_one_option_drops_the_training_copies(leaky):
    with pytest.raises(sl.InputError, match="drop_copies=True"):
        sl.load_data("scans")
    data = sl.load_data("scans", drop_copies=True)
    kept = {data.listing.name(row) for row in data.train.clean.rows}
    assert (len(kept), len(data.test)) == (260, 80) and "train/a/train3.png" not in kept


def printed_commands(output):
    lines = re.findall(r"^\w+: .*:\n  (.*shortcutloc .*)$", output, re.M)
    commands = [shlex.split(line.partition("shortcutloc ")[2]) for line in lines]
    return [words for words in commands if words[0] != "ui"]


@pytest.mark.thorough
@pytest.mark.parametrize("own_model", [True, False])
def test_every_printed_step_works_and_keeps_the_model(cli, leaky, own_model):
    """On data with a heavy leak and an empty group. A command that comes back is followed until it advises another."""
    todo, followed = [["evaluate", *leaky] if own_model else ["audit", "scans", "--size", "16"]], []
    seen = []
    while todo:
        words = todo.pop(0)
        trains = words[0] in ("localize", "repair", "mitigate")
        quick = ["--no-track"] * trains + ["--epochs", "2"] * (trains and "--epochs" not in words)
        quick += ["--seeds", "1"] * (trains and "--seeds" not in words)
        status, out, err = cli(*words, *quick)
        assert status == 0, (words, err)
        assert not own_model or words[0] in ("preview", "export") or "net.py:net" in words
        followed.append(words[0])
        if words[0] == "audit":  # its later steps are in the report alone
            page = Path("results/audit/report.html").read_text("utf-8").partition("Further steps")[2]
            for command in re.findall(r"<br><code>(.*?)</code>", page, re.S):
                out += f"Then: run:\n  {html.unescape(re.sub('</?span>', '', command))}\n"
        todo += [each for each in printed_commands(out) if followed.count(each[0]) < 3 and each not in seen]
        seen += todo
    assert set(followed) >= ({"evaluate", "audit", "repair"} if own_model else {"audit", "localize", "mitigate"})

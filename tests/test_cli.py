import json
import re
import subprocess
import sys

import pytest
from helpers import ROOT, TINY, flags, notebooks

from shortcutloc.store.folders import Store


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("localize --frequency 0", "above 0"),
        ("localize --frequency often", "127/128"),
        ("localize --model resnet81", "Did you mean"),
        ("localize no/such/folder", "does not exist"),
        ("localize --seeds 0", "at least 1"),
        ("localize --sets prefx", "Did you mean 'prefix'"),
        ("localize --skew none", "no skew"),
        ("localize --skew marker(colour=1)", "option of marker"),
        ("localize --batch-size 1", "at least 2"),
        ("localize --limit 5", "leaves a class"),
        ("localize --orders 5", "--sets all"),
        ("localize --pretrained", "--weights"),
        ("localize --device gpu", "Unknown device"),
        ("localize --out taken/sub", "Cannot write"),
        ("localize --store taken", "Cannot write"),
        ("localize --model resnet18 --size 448 --batch-size 4000", "GB of memory"),
        ("mitigate --methods silverlinning", "Did you mean 'silverlining'"),
        ("mitigate --methods silverlining(beta=2)", "at most 1"),
        ("intervene --blocks 9", "Unknown block"),
        ("evaluate colored-mnist", "--weights"),
        ("report", "no finished runs"),
        ("ui", "no runs"),
        ("study lost.toml", "Cannot read"),
    ],
)
def test_a_mistake_is_one_message_before_any_training(cli, tmp_path, arguments, message):
    (tmp_path / "taken").touch()
    code, _, error = cli(*arguments.split())
    assert code == 2 and message in error and len(error.splitlines()) == 1 and not Store.at().runs()


def test_localize_prints_its_answer_and_writes_its_files(cli, tmp_path):
    code, output, _ = cli("localize", *flags(TINY), "--no-track", "--out", "out")
    assert code == 0 and "Clean error" in output and "How large" in output and "Next" in output
    assert {"errors.csv", "contributions.csv", "localization.png", "report.html"} <= {
        p.name for p in tmp_path.glob("out/*")
    }


@pytest.mark.parametrize(
    "arguments, file",
    [
        ("preview --limit 50", "results/preview/pairs.png"),
        ("intervene --interventions lr-up --blocks 1 {}", "results/intervene/mitigation.csv"),
        ("mitigate --methods sd {}", "results/mitigate/ranking.csv"),
        pytest.param("localize --after-cleaning {}", "results/localize/before_after.png", marks=pytest.mark.thorough),
        pytest.param(
            "clean colored-mnist --limit 64 --test-limit 20 --out tidy",
            "tidy-report/cleaning.png",
            marks=pytest.mark.thorough,
        ),
        ("bench --model small-cnn --size 8 --batch-size 4 --rounds 1 --no-whole-run", "results/bench/bench.csv"),
    ],
)
def test_each_command_runs(cli, tmp_path, arguments, file):
    code, *_ = cli(*arguments.format(" ".join([*flags(TINY), "--no-track"])).split())
    assert code == 0 and (tmp_path / file).stat().st_size > 0


@pytest.mark.thorough
def test_help_does_not_import_torch_and_training_needs_no_mlflow():
    code = """
import sys
sys.modules.update(mlflow=None, nbdev=None, fastcore=None)
from shortcutloc.cli.commands import app
app(["localize", "--help"], standalone_mode=False)
assert "torch" not in sys.modules
import shortcutloc as sl
timing = sl.bench(model="small-cnn", size=8, batch_size=4, rounds=1, limit=40, test_limit=20, epochs=1)
assert set(timing.run) == {"steps", "other"}
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_module_has_its_notebook():
    exported = set()
    for path in notebooks("api/**/*.ipynb"):
        source = "".join(line for cell in json.loads(path.read_text("utf-8"))["cells"] for line in cell["source"])
        exported.update(re.findall(r"default_exp ([\w.]+?)(?=#|\s|$)", source))
    modules = {
        ".".join(p.relative_to(ROOT / "shortcutloc").with_suffix("").parts) for p in ROOT.glob("shortcutloc/**/*.py")
    }
    assert {name for name in modules - exported if not name.endswith(".__init__")} == {"_modidx"}

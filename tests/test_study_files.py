"""The files in `studies/` start, and `make gpu` runs to its end."""

import re
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
from helpers import ROOT

from shortcutloc.data.built_in import write_scenes
from shortcutloc.store.folders import Store
from shortcutloc.studies.files import read_study
from shortcutloc.studies.workers import Worker, do_job

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore::shortcutloc.ShortcutWarning")]
SMALL = {"size": 32, "limit": 64, "test_limit": 40, "epochs": 1, "pretrained": False, "digits": "built-in"}


@pytest.mark.parametrize("name", [path.name for path in sorted(ROOT.glob("studies/*.toml"))])
def test_the_first_job_of_a_study_file_finishes_at_a_small_size(name, tmp_path):
    "Built-in images stand in for its data."
    write_scenes(tmp_path / "polyps", 48, size=32)
    (file := tmp_path / name).write_bytes((ROOT / "studies" / name).read_bytes())
    job = read_study(file).jobs[0]
    setting = job.setting | SMALL
    if name != "polyps.toml":
        setting |= {"data": "colored-mnist", "classes": "0,1"}
    if setting["command"] == "intervene":
        setting |= {"blocks": "1"}
    do_job(worker := Worker(Store.at(), "test", track=False), job := replace(job, setting=setting))
    assert worker.marker(job).ended == "finished", worker.marker(job).traceback


def test_one_command_lists_every_measured_table():
    listing = subprocess.run([sys.executable, ROOT / "studies/measure.py"], capture_output=True, text=True, check=True)
    listed = set(re.findall(r"^(\w+/\w+) ", listing.stdout, re.MULTILINE))
    tables = {f"{path.parent.name}/{path.stem}" for path in ROOT.glob("nbs/guides/measured/*/*.csv")}
    assert listed == {name for name in tables if not name.startswith("gpu/")}


def test_only_two_scripts_import_the_inside_of_the_package():
    "Their first lines say why."
    inside = re.compile(r"^\s*(from|import) shortcutloc\.", re.MULTILINE)
    scripts = {path.name for path in ROOT.glob("studies/*.py") if inside.search(path.read_text())}
    assert scripts == {"paper.py", "tracing.py"}


def test_make_gpu_stops_goes_on_and_writes_its_tables_at_toy_size(tmp_path):
    def gpu(*more):
        command = [sys.executable, ROOT / "studies/gpu.py", "--toy", tmp_path, *more]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert "The same command goes on" in gpu("--minutes", "0.01") and not (tmp_path / "rows.csv").exists()
    assert " passed" in gpu()
    bench, rows = (pd.read_csv(tmp_path / f"{name}.csv") for name in ("bench", "rows"))
    assert bench["precision"].tolist() == ["float32", "bf16"] and (bench[["vs_authors", "vs_literal"]] > 0).all().all()
    assert rows["block"].tolist() == [*range(6)] and set(rows["seeds"]) == {2} and set(rows["model"]) == {"resnet18"}
    again = gpu()
    assert " passed" not in again and "Seed" not in again and pd.read_csv(tmp_path / "rows.csv").equals(rows)

"""A report's first screen, the page to browse, and what MLflow gets of them."""

import html
import re
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from helpers import TINY
from test_background import GIVEN, reader, scenes, stand_in  # noqa: F401

import shortcutloc as sl
from shortcutloc.cues.marks.examples import read_examples
from shortcutloc.store.folders import Store

pytestmark = pytest.mark.filterwarnings("ignore::shortcutloc.ShortcutWarning")


def report(result, folder="out"):
    return html.unescape(result.save(folder)[-1].read_text("utf-8"))


def test_an_effect_that_misses_the_bar_is_named_with_the_tables_figures_and_a_picture():
    scenes(100)
    result = sl.audit(**GIVEN, model=reader(0.075), masks="masks", encoder="none")
    swaps = result.findings.dropna(subset="effect")
    close = swaps[~swaps["flagged"] & swaps["comes_with"].isna() & (swaps["effect"] > 0.05)]
    assert len(close)
    largest = close.loc[close["effect"].idxmax()]
    effect, low, high = (f"{100 * largest[name]:.1f}" for name in ("effect", "effect_low", "effect_high"))
    page = report(result)
    assert f"costs {effect} points (95% interval {low} to {high})" in result.verdict
    assert f"{effect} [{low} to {high}]" in page and Path("out", f"{largest['kind']}.png").exists()
    assert Path("out/objects.png").exists() and "Flip rate" not in repr(result)


@pytest.mark.usefixtures("stand_in")
def test_groups_lead_where_no_cue_is_found_and_have_no_accuracy_on_seen_images():
    scenes().drop(columns=["place", "split"]).to_csv("scenes.csv", index=False)
    result = sl.audit(**GIVEN, model=reader(0), track=False)
    page = report(result)
    assert re.search(r"\n\nThe data: Sorted by how they look.* of class \d is in group \d", repr(result))
    assert re.search("<h2>(.*?)</h2>", page)[1] == "Inferred groups"
    assert "Accuracy on those" not in page and "like 0" not in page and "remedy='groups'" in repr(result)
    assert result.findings.query("kind == 'groups'")["effect"].isna().all()


@pytest.mark.usefixtures("stand_in")
def test_the_page_to_browse_has_every_sorted_image_under_a_name_that_examples_takes(store):
    scenes(200)
    for _ in range(2):  # the second audit comes from the store
        result = sl.audit(**GIVEN, model=reader(1), store=store, track=False)
        assert 'href="browse.html"' in report(result)
        names = re.findall(r'type="checkbox" value="(.*?)"', Path("out/browse.html").read_text("utf-8"))
        assert sorted(names) == sorted(pd.read_csv("out/inferred.csv")["file"])
    data = sl.load_data(**GIVEN)
    assert len(read_examples(",".join(names[:3]), data.listing, data.train.clean.source).pixels) == 3
    hidden = sl.audit(**GIVEN, model=reader(1), images=False, track=False)
    assert "browse" not in report(hidden, "hidden") and not Path("hidden/browse.html").exists()


@pytest.mark.usefixtures("stand_in")
def test_a_model_at_chance_gets_no_all_clear():
    table = scenes(300)
    table.assign(label=np.random.default_rng(0).permutation(table["label"])).to_csv("scenes.csv", index=False)
    assert "Next: No model was tested" in repr(sl.audit(**GIVEN, model=reader(0)))


def test_an_accuracy_on_images_split_off_training_is_not_to_be_reported():
    scenes(200).drop(columns=["place", "split"]).to_csv("scenes.csv", index=False)
    assert "Accuracy: Report no accuracy" in repr(sl.evaluate(sl.load_data(**GIVEN), reader(0)))
    assert "only if it did not train on them" in repr(sl.evaluate(**GIVEN, model=reader(0)))


def test_a_localization_keeps_its_report_when_it_lends_its_anchors(store):
    (run,) = sl.localize(**TINY, store=store)._runs
    before = (run.folder / "report.html").read_bytes()
    sl.intervene(**TINY, blocks="1", store=store)
    assert (run.folder / "report.html").read_bytes() == before


def test_with_swaps_the_accuracy_to_report_is_that_of_untouched_images():
    scenes(400)
    given = GIVEN | {"model": reader(0.075), "track": False}
    plain = sl.evaluate(**given).scores["accuracy"][0]
    swapped = sl.evaluate(**given, skew="background", masks="masks")
    scores = swapped.scores.set_index("test_set")["accuracy"]
    assert scores["untouched"] == plain != scores["clean"] and f"Report {plain:.1%}" in repr(swapped)


def test_mlflow_has_each_commands_name_verdict_and_report(store):
    scenes(200)
    given = GIVEN | {"model": reader(1), "store": store}
    results = {
        "audit": sl.audit(**given),
        "evaluate": sl.evaluate(**given),
        "repair": sl.repair(**given, skew="palette", epochs=1),
        "localize": sl.localize(**TINY, sets=[], store=store),
        "mitigate": sl.mitigate(**TINY, methods="erm", store=store),
    }
    client = mlflow.MlflowClient(Store.at(store).uri)
    runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
    parents = {run.data.tags["shortcutloc.kind"]: run for run in runs}
    for command, result in results.items():
        run = parents[command]
        assert run.info.run_name.startswith(f"{command} ") and run.info.end_time - run.info.start_time > 50
        logged = Path(mlflow.artifacts.download_artifacts(f"{run.info.artifact_uri}/report.html")).read_text("utf-8")
        heading, text = next(iter(result._page().lead.items()))
        assert text[:30] in html.unescape(logged)
        assert command == "localize" or run.data.tags["mlflow.note.content"].startswith(heading)

    (model,) = parents["repair"].outputs.model_outputs
    code = client.get_logged_model(model.model_id).tags["mlflow.note.content"].strip("`").removeprefix("python")
    before, made = mlflow.get_tracking_uri(), {}
    exec(code, made)
    assert made["model"].predict(np.zeros((1, 64, 64, 3), np.uint8)).shape == (1, 2)
    assert mlflow.get_tracking_uri() == before and "uint8" in code

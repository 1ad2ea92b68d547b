"""What a user of JupyterLab meets, in a real kernel."""

import json
import os
import shutil
from contextlib import contextmanager

import nbclient
import nbformat
import pytest
from helpers import ROOT

pytestmark = pytest.mark.thorough
STOP_AT = """
import os, signal, sys
import shortcutloc as sl

class StopAt:
    "Presses Stop while a module is being imported."
    def __init__(self, name): self.name = name
    def find_spec(self, name, *rest):
        if name == self.name:
            self.name = None
            os.kill(os.getpid(), signal.SIGINT)
            os.kill(os.getpid(), signal.SIGINT)  # an impatient user
"""


@contextmanager
def kernel(folder):
    "Yields the client, and a function that runs a cell and returns its outputs."

    def run(code):
        notebook.cells.append(nbformat.v4.new_code_cell(code))
        return client.execute_cell(notebook.cells[-1], len(notebook.cells) - 1).outputs

    client = nbclient.NotebookClient(notebook := nbformat.v4.new_notebook(), allow_errors=True, timeout=600)
    environment = {name: value for name, value in os.environ.items() if name != "TQDM_DISABLE"}
    with client.setup_kernel(cwd=str(folder), env=environment):
        yield client, run


def errors(outputs):
    return [each.traceback for each in outputs if each.output_type == "error"]


def test_after_a_stop_in_any_first_import_the_same_command_works(tmp_path):
    command = "sl.localize(limit=96, test_limit=40, epochs=1, seeds=1, sets=[])"
    with kernel(tmp_path) as (_, run):
        run(STOP_AT)
        for module, kept in {"torch.nn.modules.conv": 0, "mlflow.tracking.client": 1}.items():
            assert not errors(run(f"assert {module!r} not in sys.modules; sys.meta_path.insert(0, StopAt({module!r}))"))
            ((message,),) = errors(outputs := run(command))
            assert json.dumps(outputs).count("Stopping in a moment") == 1
            assert message.startswith("Stopped.") and ("is kept" in message) == kept, module
        outputs = run(command)
    assert not errors(outputs) and "Every network is in MLflow" in json.dumps(outputs)
    assert "has finished before" in json.dumps(outputs)


def test_a_notebook_completes_options_warns_once_and_takes_an_interruption(tmp_path):
    with kernel(tmp_path) as (client, run):
        run("import shortcutloc as sl")
        completed = client.wait_for_reply(client.kc.complete("sl.localize(batch_s"))["content"]["matches"]
        shown = client.wait_for_reply(client.kc.inspect("sl.localize("))["content"]["data"]["text/plain"]
        assert "batch_size=" in completed and "Images in a batch" in shown and "127/128" in shown
        assert "TqdmWarning" not in json.dumps(run("import timm, tqdm.auto"))
        data = "__import__('numpy').zeros((60, 8, 8)), [0, 0, 1] * 20"
        outputs = run(f"sl.localize(({data}), skew='marker', seeds=1, track=False)")
        texts = [each.get("text") or each.get("data", {}).get("text/html", "") for each in outputs]
        assert "".join(texts).count("does not beat the majority class") == 1
        timer = "import os, signal, threading\nthreading.Timer(4, os.kill, (os.getpid(), signal.SIGINT)).start()"
        outputs = run(f"{timer}\nsl.localize(epochs=500, limit=200, test_limit=20, track=False)")
    *bars, stopped = [each for each in outputs if each.output_type != "stream"]
    assert len(stopped.traceback) == 1 and "is kept" in stopped.traceback[0]
    assert all(bar.data == {"text/plain": ""} for bar in bars)


@pytest.mark.parametrize("name, wanted", [("tutorial", "encoded mostly in"), ("deploying", "model.safetensors")])
def test_a_guide_runs(tmp_path, store, name, wanted):
    shutil.copytree(store, tmp_path / "mlruns", dirs_exist_ok=True)
    notebook = nbclient.execute(nbformat.read(ROOT / f"nbs/guides/{name}.ipynb", 4), cwd=str(tmp_path), timeout=600)
    outputs = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert wanted in outputs and (name != "tutorial" or "TqdmWarning" not in outputs)  # the other imports timm first

"""Nothing is lost: signals, kill -9, a full disk and damaged checkpoints."""

import errno
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from helpers import command, flags, mlflow_runs, stored_weights, wait_until

import shortcutloc as sl
from shortcutloc.common.stopping import Stopped
from shortcutloc.training import checkpoints, loop

pytestmark = pytest.mark.thorough

OPTIONS = {
    "limit": 256,
    "test_limit": 40,
    "epochs": 5,
    "batch_size": 16,
    "seeds": 1,
    "augment": "paper",
    "device": "cpu",
}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    store = tmp_path_factory.mktemp("undisturbed")
    sl.localize(store=store, track=False, **OPTIONS)
    return stored_weights(store)


def checkpoint_files(store):
    return list(Path(store).glob("runs/*/checkpoints/[!.]*"))


def stop_at(monkeypatch, step):
    """Send this process SIGTERM while it fetches a batch, `step` batches from now."""
    fetch, count = loop.Batches.__getitem__, iter(range(10**6))

    def fetching(self, index):
        if next(count) == step:
            signal.raise_signal(signal.SIGTERM)
        return fetch(self, index)

    monkeypatch.setattr(loop.Batches, "__getitem__", fetching)


def test_signals_and_kill_9_at_random_moments(store, undisturbed):
    rng = random.Random(0)
    for sent in (signal.SIGINT, signal.SIGKILL, signal.SIGKILL):
        began, environment = time.time(), os.environ | {"SHORTCUTLOC_CHECKPOINT_SECONDS": "0"}
        process = subprocess.Popen(command("localize", "--store", store, *flags(OPTIONS)), env=environment)
        wait_until(lambda began=began: any(file.stat().st_mtime > began for file in checkpoint_files(store)))
        time.sleep(rng.uniform(0, 0.4))
        process.send_signal(sent)
        assert process.wait() == (130 if sent == signal.SIGINT else -9)
        if sent == signal.SIGINT:
            assert {run.info.status for run in mlflow_runs(store)[1]} == {"KILLED"}
    assert 3 <= checkpoints.load_state(checkpoint_files(store)[0])["step"] < 80
    sl.localize(store=store, **OPTIONS)
    torch.testing.assert_close(stored_weights(store), undisturbed, rtol=0, atol=0)
    assert [run.info.status for run in mlflow_runs(store)[1]] == ["FINISHED"] * 13
    assert not checkpoint_files(store) and not list(store.rglob(".partial*"))


def test_a_cut_off_checkpoint_starts_again(monkeypatch, undisturbed):
    stop_at(monkeypatch, 5)
    with pytest.raises(Stopped):
        sl.localize(track=False, **OPTIONS)
    (file,) = checkpoint_files("mlruns")
    file.write_bytes(file.read_bytes()[:-1000])
    with pytest.warns(sl.ShortcutWarning, match="damaged"):
        sl.localize(track=False, **OPTIONS)
    torch.testing.assert_close(stored_weights("mlruns"), undisturbed, rtol=0, atol=0)


def test_a_full_disk_keeps_the_last_checkpoint(monkeypatch, undisturbed, capsys):
    def full(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    stop_at(monkeypatch, 74)
    with pytest.raises(Stopped):
        sl.localize(track=False, **OPTIONS)
    with monkeypatch.context() as patch, pytest.warns(sl.ShortcutWarning, match="No space"), pytest.raises(OSError):
        patch.setenv("SHORTCUTLOC_CHECKPOINT_SECONDS", "0")
        patch.setattr(checkpoints, "save_file", full)
        sl.localize(track=False, **OPTIONS)
    capsys.readouterr()
    sl.localize(track=False, **OPTIONS)
    assert "resuming at step 75" in capsys.readouterr().out
    torch.testing.assert_close(stored_weights("mlruns"), undisturbed, rtol=0, atol=0)


@pytest.mark.parametrize("method, step", [("lff", 8), ("groupdro", 8), ("jtt", 10), ("masktune", 12), ("mixup", 8)])
def test_methods_resume_to_the_same_weights(monkeypatch, method, step):
    """ERM takes the first six steps, so the signal comes within the method."""
    options = OPTIONS | {"limit": 48, "epochs": 2, "frequency": 0.5, "methods": method, "track": False}
    sl.mitigate(store="whole", **options)
    stop_at(monkeypatch, step)
    with pytest.raises(Stopped):
        sl.mitigate(**options)
    assert checkpoint_files("mlruns")
    sl.mitigate(**options)
    torch.testing.assert_close(stored_weights("mlruns"), stored_weights("whole"), rtol=0, atol=0)

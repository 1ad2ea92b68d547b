"""These need a CUDA device, and skip without one."""

import numpy as np
import pytest
import torch
from helpers import TINY
from test_trainer import SETS, batches, network, same, trained

import shortcutloc as sl
from shortcutloc.training.reference import ReferenceTrainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def on_gpu(dtype):
    return [tuple(part.cuda() for part in batch) for batch in batches(dtype=dtype)]


def test_agrees_with_the_reference():
    data = on_gpu(torch.float64)
    fast = trained(sl.PairedTrainer, network().cuda(), SETS, data=data)
    literal = trained(ReferenceTrainer, network().cuda(), "clean", (0, 2), data=data)
    same(fast.network("clean", (0, 2)), literal.intervened, 1e-9)


@pytest.mark.parametrize("compile", [False, True])
def test_a_step_does_not_wait_for_the_device(compile):
    data = on_gpu(torch.float32)
    trainer = trained(sl.PairedTrainer, network().float().cuda(), SETS, data=data, precision="auto", compile=compile)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = trainer.step(*data[0])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(loss.is_cuda and loss.isfinite() for loss in losses.values())


def test_a_run_records_its_precision_and_loads_on_the_cpu():
    result = sl.localize(**TINY | {"device": "cuda", "precision": "float32"}, augment="paper", track=False)
    inputs, _ = sl.load_data(limit=96, test_limit=40).tensors()
    scores = sl.load_network(result.errors["run_id"][0])(inputs).detach().numpy()
    assert result.settings["precision"] == "float32"
    assert np.allclose(scores, result.predictions("clean")["clean"], atol=0.02)

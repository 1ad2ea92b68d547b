"""Every command keeps its tensors on one device. These run on CUDA where there is one, and else on a stand-in."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from helpers import TINY
from safetensors.torch import save_file
from stand_in_device import NAME, stand_in_device
from test_background import GIVEN, reader, scenes, stand_in  # noqa: F401

import shortcutloc as sl
from shortcutloc.commands.mitigate.options import METHOD_NAMES
from shortcutloc.cues import encoder
from shortcutloc.cues.marks import patches
from shortcutloc.data.built_in import write_scenes
from shortcutloc.data.kept import cache_folder

pytestmark = pytest.mark.filterwarnings("ignore::shortcutloc.ShortcutWarning")


@pytest.fixture
def device():
    "Its options. The test fails if the device did no work."
    options = {"precision": "float32", "track": False}
    if torch.cuda.is_available():
        before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
        yield SimpleNamespace(name="cuda", training=TINY | options | {"device": "cuda"})
        assert torch.cuda.memory_stats()["allocation.all.allocated"] > before + 10
    else:
        with stand_in_device() as mode:
            yield SimpleNamespace(name=NAME, training=TINY | options | {"device": NAME})
        assert mode.operations > 10


def test_the_stand_in_refuses_what_a_gpu_refuses():
    with stand_in_device():
        here, layer = torch.ones(2, 2), torch.nn.Linear(2, 2).to(NAME)
        there = layer(here.to(NAME))
        there.sum().backward()
        assert {each.device.type for each in (there, there[here > 0], there * here.sum(), layer.bias.grad)} == {NAME}
        assert here.device.type == "cpu" and there.detach().cpu().numpy().shape == (2, 2)
        for fault in (lambda: layer(here), lambda: there + torch.zeros(2), lambda: here[there > 0]):
            with pytest.raises(RuntimeError, match="same device"):
                fault()
        with pytest.raises(TypeError, match="NumPy"):
            np.asarray(there.detach())


def test_a_localization_loads_on_the_cpu(device):
    result = sl.localize(**device.training, augment="paper", timeline=1, sets=[(0,), (0, 1), (2,)])
    inputs, _ = sl.load_data(limit=96, test_limit=40).tensors()
    scores = sl.load_network(result.errors["run_id"][0])(inputs).detach().numpy()
    assert np.allclose(scores, result.predictions("clean")["clean"], atol=0.02)


def test_interventions(device):
    assert sl.intervene(**device.training, blocks="1").runs["clean_error"].notna().all()


def test_every_method(device):
    options = device.training | {"limit": 200, "classes": "0,1"}
    result = sl.mitigate(**options, methods="all", frequency=0.5)
    assert set(METHOD_NAMES) <= set(result.runs["method"]) and result.runs["lowest_auc"].notna().all()


@pytest.mark.parametrize("skew", ["marker+brightness", "watermark", "overlay", "border+grain", "palette"])
def test_a_skew_paints_the_same_images(device, skew):
    images = sl.load_data(
        limit=40, test_limit=20, skew=skew, size=32, digits="built-in", classes="0,1"
    ).train.fully_skewed
    assert torch.allclose(images.inputs(device.name).cpu(), images.inputs(), atol=1e-3)


@pytest.mark.usefixtures("stand_in")
def test_an_audit_and_an_evaluation_with_the_encoders_masks(device):
    scenes()
    given = GIVEN | {"model": reader(0.075), "device": device.name}
    first = sl.audit(**given).findings.iloc[0]
    scores = sl.evaluate(**given, skew="background").scores.set_index("test_set")["accuracy"]
    assert first["skew"] == "background" and first["flagged"]
    assert scores["skewed"] - scores["counter"] == pytest.approx(first["effect"], abs=0.15)


def test_the_real_encoders_run_on_the_device(device, monkeypatch):
    "They are timm's own networks, read from files of random weights."

    def untrained(repository, files, cache):
        folder = cache / "encoder" / repository
        folder.mkdir(parents=True, exist_ok=True)
        save_file(timm.create_model(repository.removeprefix("timm/")).state_dict(), folder / "model.safetensors")
        return folder

    for module in (encoder, patches):
        monkeypatch.setattr(module, "from_hub", untrained)
    scenes(40)
    made = {}
    for name in ("cpu", device.name):
        torch.manual_seed(0)
        images = sl.load_data(**GIVEN, cache=f"cache-{name}").train.clean[:2]
        source = replace(images.source, device=name, derived={})
        encoded = encoder.Encoded(source)
        made[name] = encoded.tokens(images.rows).flatten().float(), patches.kept_patches(source)[images.rows].ravel()
        networks = encoded.encoder, patches.load_mark_encoder(cache_folder(source.cache))
        assert {next(each.parameters()).device.type for each in networks} == {name}
    for first, second in zip(*made.values()):
        assert np.corrcoef(first, second)[0, 1] > 0.99


def test_an_audit_that_trains_its_own_network(device):
    found = sl.audit("colored-mnist", skew="marker", classes="0,1", limit=300, test_limit=40, device=device.name)
    assert found.findings["auc"].max() > 0.9


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("large", [False, True])
def test_a_repair_with_inferred_groups(device, large, monkeypatch):
    scenes()
    for module in ("run", "choosing", "retraining"):
        monkeypatch.setattr(f"shortcutloc.commands.repair.{module}.is_large", lambda network: large)
    fixed = sl.repair(**GIVEN, model=reader(0.075), epochs=2, device=device.name, precision="float32", track=False)
    assert set(fixed.cuts["remedy"]) == {"both"} and fixed.save("out")
    assert next(fixed.model.parameters()).is_cpu


def test_a_detector(device, tmp_path):
    options = device.training | {"limit": None, "test_limit": None, "batch_size": 16}
    result = sl.mitigate(write_scenes(tmp_path / "scenes", 48, size=32), skew="overlay", clean_cue="none", **options)
    assert result.runs["lowest_ap50"].notna().all()

"""What single methods and interventions do, and which of their stored runs stay valid."""

import copy

import pytest
import torch
import torch.nn.functional as F
from timm.models.convnext import ConvNeXt
from timm.models.vision_transformer import VisionTransformer

import shortcutloc as sl
from shortcutloc.mitigation.interventions import intervene_on
from shortcutloc.mitigation.jobs import Job
from shortcutloc.mitigation.losses import pooled
from shortcutloc.mitigation.methods import candidates, make_methods
from shortcutloc.mitigation.stages import MaskTune, xgradcam
from shortcutloc.networks.architectures import small_cnn
from shortcutloc.options.commands import InterveneOptions
from shortcutloc.runs.interventions import InterventionRun
from shortcutloc.runs.setup import Setup
from shortcutloc.training.recipes import Recipe, choose_recipe


def linear(num_classes):
    return torch.nn.Sequential(torch.nn.Conv2d(3, 1, 1), torch.nn.Flatten(), torch.nn.Linear(784, num_classes))


def test_freeze_holds_the_statistics_of_frozen_blocks():
    start, moved = small_cnn(10), []

    class Watched(Job):
        def train(self, network, **options):
            before = copy.deepcopy(network.state_dict())
            after = super().train(network, **options).state_dict()
            moved.append({int(key[0]) for key in before if not torch.equal(before[key], after[key])})
            return network

    job = Watched(sl.load_data(limit=64, test_limit=20).train.skewed, 10, lambda: start, Recipe(epochs=1))
    network = intervene_on(job, "freeze", 2)
    assert moved == [{5}, {0, 1, 2, 3, 4, 5}, {2}] and all(weight.requires_grad for weight in network.parameters())


def test_only_freezing_a_network_with_statistics_has_a_new_key():
    revised = []
    for model in ("small-cnn", linear):
        options = InterveneOptions(model=model, limit=64, test_limit=20, interventions="freeze,lr-up", blocks=[0])
        revised += ["revision" in kind.own for kind in InterventionRun.plan(Setup(options), options)[1:]]
    assert revised == [True, False, False, False]


def test_default_epochs_follow_the_batch_size():
    epochs = [choose_recipe(None, "small-cnn", False, 2000, batch_size=size).epochs for size in (None, 64, 512, 8)]
    assert epochs == [16, 16, 128, 5]


def test_masktune_reads_a_transformers_last_patches_and_only_those_runs_go_stale():
    torch.manual_seed(0)
    vit = VisionTransformer(28, 7, num_classes=10, embed_dim=8, depth=2, num_heads=1).eval()
    images, seen = sl.load_data(limit=20, test_limit=20).train.skewed, []
    with vit.blocks[-1].norm1.register_forward_hook(lambda layer, given, output: seen.append(output)):
        (gradient,) = torch.autograd.grad(vit(images.inputs()).amax(1).sum(), seen)
    expected = (seen[0] * gradient).sum(2)[:, 1:].view(-1, 1, 4, 4).relu()
    assert expected.any() and torch.allclose(xgradcam(vit, images.inputs()), expected)
    networks = vit, small_cnn(10), ConvNeXt(depths=(1, 1, 1, 1), dims=(4, 4, 4, 4), patch_size=1)
    assert [MaskTune().revision(Job(images, 10, lambda each=each: each)) for each in networks] == [1, 0, 0]


@pytest.mark.parametrize("side", [3, 7, 14])
def test_pooling_on_mps_takes_the_same_windows_without_torchs_kernel(monkeypatch, side):
    maps = torch.randn(2, 3, side, side)
    expected = pooled(maps, 4)
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    monkeypatch.setattr(F, "adaptive_avg_pool2d", None)
    torch.testing.assert_close(pooled(maps, 4), expected)


def test_every_grid_holds_the_methods_default():
    for named in make_methods("all", attributes=True):
        identities = [each.identity for each in candidates(named)]
        assert named.identity in identities and len(set(identities)) == len(identities)

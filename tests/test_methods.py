"""What single methods and interventions do, and which of their stored runs stay valid."""

import copy

import torch

import shortcutloc as sl
from shortcutloc.mitigation.interventions import intervene_on
from shortcutloc.mitigation.jobs import Job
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

"""The paired trainer against literal Algorithm 1, and the properties that the method rests on."""

import copy
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import shortcutloc as sl
from shortcutloc.training.fast.reference_trainers import ReferenceTrainer
from shortcutloc.training.loop import Batch, Learner
from shortcutloc.training.recipes import Recipe

SETS = [(0,), (0, 1), (0, 1, 2), (1,), (3,), (0, 2), (1, 3)]
STREAMS = ["clean", "skewed"]


def network(dropout=0.2):
    torch.manual_seed(0)
    convs = [nn.Sequential(nn.Conv2d(a, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)) for a in (3, 4, 4)]
    convs[1].insert(0, nn.LeakyReLU(inplace=True))  # writes into an input that other networks read
    convs[1].append(nn.Dropout2d(dropout))
    head = nn.Sequential(nn.Tanh(), nn.Flatten(), nn.Dropout(dropout), nn.Linear(64, 3))
    return nn.Sequential(*convs, head).double()


def batches(count=4, size=4, images=6, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1)
    shape = (count, 2, images, 3, size, size)
    return [(*pair, torch.arange(images) % 3) for pair in torch.randn(shape, generator=generator, dtype=dtype)]


def trained(kind, blocks, *arguments, optimizer="adamw", data=None, **options):
    recipe = Recipe(optimizer, lr=0.01, weight_decay=0.1, warmup=0.5)
    trainer = kind(blocks, *arguments, recipe.make_optimizer, seed=3, schedule=recipe.schedule(4), **options)
    for batch in data or batches():
        trainer.step(*batch)
    return trainer


def same(first, second, atol=0.0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=atol)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("anchor", STREAMS)
def test_agrees_with_the_reference(optimizer, anchor):
    fast = trained(sl.PairedTrainer, network(), SETS, optimizer=optimizer)
    for shared in SETS:
        literal = trained(ReferenceTrainer, network(), anchor, shared, optimizer=optimizer)
        same(fast.network(anchor), literal.anchor, 1e-9)
        same(fast.network(anchor, shared), literal.intervened, 1e-9)
        papers = [literal.anchor[i] if i in shared else block for i, block in enumerate(literal.intervened)]
        same(fast.network(anchor, shared, norm_stats="anchor"), nn.Sequential(*papers), 1e-9)


@pytest.mark.parametrize(
    "name", ["resnet18", "vgg11", "deit-ti", pytest.param("convnext-t", marks=pytest.mark.thorough)]
)
@pytest.mark.thorough
def test_the_papers_networks_agree_with_the_reference(name):
    torch.manual_seed(0)
    blocks, data = sl.load_model(name, 3, size=32).double(), batches(2, size=32, images=4)
    fast = trained(sl.PairedTrainer, blocks, [(0, 1, 3)], optimizer="sgd", data=data)
    literal = trained(ReferenceTrainer, blocks, "clean", (0, 1, 3), optimizer="sgd", data=data)
    same(fast.network("clean", (0, 1, 3)), literal.intervened, 1e-9)


def test_convolutions_by_tiles_agree_with_the_reference():
    torch.manual_seed(0)
    wide = nn.Sequential(nn.Conv2d(256, 4, 3, padding=1), nn.ReLU(inplace=True), nn.Flatten())
    blocks, data = nn.Sequential(nn.Conv2d(3, 256, 1), wide, nn.Linear(4 * 14 * 14, 3)).double(), batches(2, size=14)
    fast = trained(sl.PairedTrainer, blocks, [(1,)], data=data)
    same(fast.network("clean", (1,)), trained(ReferenceTrainer, blocks, "clean", (1,), data=data).intervened, 1e-9)
    assert type(fast.network("clean")[1][0]) is nn.Conv2d


def test_the_empty_set_is_the_other_anchor_and_the_full_set_the_anchor():
    fast = trained(sl.PairedTrainer, network(), [(), (0, 1, 2, 3)])
    same(fast.network("clean", ()), trained(ReferenceTrainer, network(), "clean", ()).intervened, 1e-9)
    same(fast.network("clean", ()), fast.network("skewed"))
    same(fast.network("clean", range(4)), fast.network("clean"))


def test_identical_streams_give_identical_networks():
    trainer = trained(sl.PairedTrainer, network(), SETS, data=[(x, x, y) for x, _, y in batches()])
    for shared in SETS:
        same(trainer.network("skewed", shared), trainer.network("clean"), 1e-12)


@given(st.lists(st.sets(st.integers(0, 3)), max_size=3), st.sampled_from(SETS))
def test_other_sets_change_no_network(others, shared):
    alone, together = (trained(sl.PairedTrainer, network(), s, data=batches(2)) for s in ([shared], [*others, shared]))
    for anchor in STREAMS:
        same(alone.network(anchor, shared), together.network(anchor, shared))
        same(alone.network(anchor), together.network(anchor))


def test_an_anchor_is_a_plain_training_run():
    plain, adamw = network(dropout=0), partial(torch.optim.AdamW, lr=0.01)
    trainer, optimizer = sl.PairedTrainer(plain, SETS, adamw), adamw(plain.parameters())
    for clean, skewed, labels in batches():
        trainer.step(clean, skewed, labels)
        optimizer.zero_grad()
        F.cross_entropy(plain(skewed), labels).backward()
        optimizer.step()
    same(trainer.network("skewed"), plain, 1e-9)


def test_a_single_network_trains_as_the_anchor_does():
    learner = Learner(network(), Recipe(lr=0.01, weight_decay=0.1, warmup=0.5), steps=4, seed=3)
    for _, skewed, labels in batches():
        learner.step(Batch((skewed,), labels, labels, labels))
    same(learner.network, trained(sl.PairedTrainer, network(), []).network("skewed"), 1e-9)


def test_the_users_blocks_inputs_and_generator_are_left_alone():
    blocks, data = nn.Sequential(nn.ReLU(inplace=True), *network()).eval(), batches()
    before, state = copy.deepcopy(blocks), torch.get_rng_state()
    trainer = trained(sl.PairedTrainer, blocks, SETS, data=data)
    nn.init.zeros_(trainer.network("clean", (0, 1))[1][0].weight)
    same(blocks, before)
    torch.testing.assert_close(data, batches(), rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state()) and not blocks.training
    assert trainer.network("clean")[1][0].weight.abs().min() > 0


def test_resuming_is_exact_in_float32():
    data, make = batches(dtype=torch.float32), lambda: network().float()
    whole, first = (trained(sl.PairedTrainer, make(), SETS, data=part) for part in (data, data[:2]))
    second = trained(sl.PairedTrainer, make(), SETS, data=data[3:])
    second.load_state_dict(first.state_dict())
    for batch in data[2:]:
        second.step(*batch)
    for shared in SETS:
        same(second.network("clean", shared), whole.network("clean", shared))
    with pytest.raises(sl.InputError, match="other sets"):
        trained(sl.PairedTrainer, make(), SETS[:1], data=data).load_state_dict(first.state_dict())


def test_tokens_a_custom_loss_and_frozen_weights():
    blocks = nn.Sequential(nn.Embedding(9, 4).requires_grad_(False), nn.Flatten(), nn.Linear(8, 1))
    trainer = sl.PairedTrainer(blocks, [(0,), (2,)], partial(torch.optim.SGD, lr=0.1), loss=F.mse_loss)
    tokens, targets = torch.arange(8).view(4, 2), torch.ones(4, 1)
    losses = [trainer.step(tokens, tokens.flip(1), targets)["clean-0"] for _ in range(20)]
    assert losses[-1] < losses[0] / 2 and torch.equal(trainer.network("clean", (2,))[0].weight, blocks[0].weight)


def test_a_loss_that_draws_random_numbers_is_refused():
    with pytest.raises(sl.InputError, match="random numbers"):
        trained(sl.PairedTrainer, network(0), SETS, loss=lambda out, y: (out * torch.rand(1)).sum())


def test_activation_memory_does_not_grow_with_the_sets(monkeypatch):
    monkeypatch.setattr("shortcutloc.training.paired.runs_side_by_side", lambda device: False)

    class Kept:
        def __init__(self, tensor):
            self.tensor = tensor.detach()

    def peak(sets):
        trainer, alive, sizes = trained(sl.PairedTrainer, network(), sets), weakref.WeakSet(), []

        def keep(tensor):
            alive.add(kept := Kept(tensor))
            sizes.append(sum(each.tensor.nbytes for each in alive))
            return kept

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept.tensor):
            trainer.step(*batches()[0])
        return max(sizes)

    assert peak(SETS) == peak([]) > 0


def test_a_step_stays_on_its_device_and_never_reads_a_value():
    """Meta tensors have no values, so any synchronization with the host would fail."""
    data = [tuple(part.to("meta") for part in batch) for batch in batches(2)]
    trainer = trained(sl.PairedTrainer, network().to("meta"), SETS, data=data)
    assert {loss.device.type for loss in trainer.step(*data[0]).values()} == {"meta"}
    images = sl.load_data(skew="watermark+colour", augment="paper", limit=20, test_limit=20).train.skewed
    assert images.inputs("meta", seed=0).device.type == "meta"


def test_bf16_autocast_keeps_float32_weights_and_stays_close():
    data = batches(dtype=torch.float32)
    results = [
        trained(sl.PairedTrainer, network(0).float(), SETS, optimizer="sgd", data=data, precision=precision)
        for precision in ("float32", "bf16")
    ]
    exact, rough = (trainer.network("clean", (1,))[3][3].weight for trainer in results)
    assert rough.dtype == torch.float32 and 0 < (exact - rough).abs().max() < 0.01


@pytest.mark.thorough
def test_one_compilation_serves_every_copy(monkeypatch):
    graphs, original = [], torch.compile
    monkeypatch.setattr(torch, "compile", partial(original, backend=lambda graph, x, **_: graphs.append(1) or graph))

    def count(sets):
        torch.compiler.reset()
        graphs.clear()
        trainer = trained(sl.PairedTrainer, network(), sets, compile=True)
        same(trainer.network("clean", (1,)), trained(sl.PairedTrainer, network(), sets).network("clean", (1,)), 1e-9)
        return len(graphs)

    assert 0 < count([(1,), (2,), (3,)]) == count([(1,), (2,), (3,), (1, 2), (1, 3), (2, 3)])

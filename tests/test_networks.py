import pickle
from collections import OrderedDict
from unittest.mock import Mock

import pytest
import timm
import torch
import torchvision
from helpers import TINY
from safetensors.torch import save_model
from torch import nn

import shortcutloc as sl
from shortcutloc.models.architectures import NETWORKS
from shortcutloc.options.training import MODEL_NAMES

FAMILIES = {
    "resnet10t": 32, "efficientnet_b0": 32, "mobilenetv3_small_050": 32, "regnety_002": 32, "convnext_atto": 32,
    "densenet121": 32, "vit_tiny_patch16_224": 32, "swin_tiny_patch4_window7_224": 64, "poolformer_s12": 32,
    "resmlp_12_224": 32, "pvt_v2_b0": 32,
}  # fmt: skip


def test_the_help_lists_the_registered_networks():
    assert list(NETWORKS) == MODEL_NAMES


@pytest.mark.parametrize("name", FAMILIES)
def test_timm_families_are_cut_at_their_stages_and_train(name):
    blocks = sl.load_model(name, 3, size=FAMILIES[name])  # checks the split against the original
    assert 5 <= len(blocks) <= 10 and sum(isinstance(layer, nn.Linear) for layer in blocks[-1].modules()) == 1
    trainer = sl.PairedTrainer(blocks, [(0, 1, 3)], torch.optim.SGD)
    losses = trainer.step(*torch.randn(2, 2, 3, FAMILIES[name], FAMILIES[name]), torch.arange(2))
    assert all(loss.isfinite() for loss in losses.values())


def test_a_split_gives_the_originals_output_and_can_be_pickled():
    model, x = timm.create_model("vit_tiny_patch16_224", img_size=32).eval(), torch.randn(3, 3, 32, 32)
    assert torch.equal(pickle.loads(pickle.dumps(sl.split(model, example=x)))(x), model(x))


@pytest.mark.parametrize(
    "name, shapes",
    [
        ("resnet18", [(64, 16, 16), (64, 16, 16), (128, 8, 8), (256, 4, 4), (512,)]),
        ("vgg11", [(64, 32, 32), (128, 16, 16), (256, 8, 8), (512, 4, 4), (512,)]),
        ("convnext-t", [(96, 16, 16), (96, 16, 16), (192, 8, 8), (384, 4, 4), (768,)]),
        ("deit-ti", [(17, 192)] * 4 + [(192,)]),
    ],
)
def test_the_papers_cuts(name, shapes):
    blocks, x = sl.load_model(name, 7, size=64).eval(), torch.randn(1, 3, 64, 64)
    assert [tuple((x := block(x)).shape[1:]) for block in blocks] == [*shapes, (7,)]
    assert [p.shape for p in blocks[5].parameters()] == [(7, shapes[-1][0]), (7,)]
    if name == "convnext-t":
        first = next(layer for layer in blocks[2].modules() if list(layer.parameters(False)))
        assert isinstance(first, nn.Conv2d) and first.stride == (2, 2)


@pytest.mark.parametrize("name", MODEL_NAMES[1:])
@pytest.mark.thorough
def test_the_papers_networks_train_through_localize(name):
    options = TINY | {"limit": 10, "test_limit": 10, "size": 32, "keep_weights": False, "optimizer": "sgd"}
    result = sl.localize("colored-mnist", name, sets=[(0, 1, 2, 3, 4)], track=False, **options)
    assert len(result.errors) == 4 and result.errors["clean_auc"].notna().all() and len(result.blocks) == 6


@pytest.mark.parametrize("hub", [True, False])
def test_pretrained_vgg_takes_the_papers_convolutions_from_the_hub_or_else_from_torchvision(monkeypatch, hub):
    features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["A"], batch_norm=True)
    state = features.state_dict(prefix="features.") | {"classifier.0.weight": torch.ones(1)}
    sources = [Mock(return_value=state), Mock(side_effect=OSError)][:: 1 if hub else -1]
    monkeypatch.setattr("timm.models.load_state_dict_from_hf", sources[0])
    monkeypatch.setattr(torchvision.models.VGG11_BN_Weights, "get_state_dict", sources[1])
    assert torch.equal(
        sl.load_model("vgg11", pretrained=True)[4].state_dict()["features.25.weight"], features[25].weight
    )
    assert sources[0].call_args.args == ("timm/vgg11_bn.tv_in1k",)


def test_weights_start_both_anchors_and_a_new_head_is_reported(tmp_path):
    original = torchvision.models.resnet18()
    save_model(original, tmp_path / "w.safetensors")
    assert torch.equal(sl.load_model("resnet18", 10, weights="w.safetensors")[0].conv1.weight, original.conv1.weight)
    options = TINY | {"limit": 10, "test_limit": 10, "lr": 1e-12}
    result = sl.localize(model="resnet18", weights="w.safetensors", sets=[], track=False, **options)
    for run_id in result.errors["run_id"]:
        assert torch.allclose(sl.load_network(run_id)[0].conv1.weight, original.conv1.weight)
    assert "replaced" in " ".join(result.notes) and "spoils the comparison" in " ".join(result.notes)
    with pytest.raises(sl.InputError, match="does not fit this network"):
        sl.load_model("vgg11", weights="w.safetensors")


def test_weights_of_a_sequential_with_named_children():
    def make():
        return nn.Sequential(OrderedDict(body=nn.Linear(2, 3), head=nn.Linear(3, 2)))

    save_model(saved := make(), "w.safetensors")
    assert torch.equal(sl.load_model(make, weights="w.safetensors")[1].weight, saved.head.weight)


def test_a_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "opened").touch, ()

    torch.save({"weight": Trap()}, "w.pt")
    with pytest.raises(sl.InputError, match="could run code"):
        sl.load_model("small-cnn", weights="w.pt")
    assert not (tmp_path / "opened").exists()


def test_a_cut_inside_a_residual_block_is_refused():
    with pytest.raises(sl.InputError, match="skip connection"):
        sl.split(torchvision.models.resnet18(), ["layer2.0.conv2"])


def test_evaluate_scores_saved_weights_as_training_did():
    data = sl.load_data(limit=600, test_limit=100)
    result = sl.localize(data, seeds=1, epochs=4, sets=[], track=False)
    skewed = result.errors.set_index("anchor").loc["skewed"]
    save_model(sl.load_network(skewed["run_id"]), "w.safetensors")
    scored = sl.evaluate(data, "small-cnn", weights="w.safetensors")
    assert scored.scores["accuracy"][0] == pytest.approx(1 - skewed["clean_error"]) and "relies on" in repr(scored)

"""What runs in the user's own script runs here with the same answers, and a refusal names its true cause."""

import argparse
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image, ImageOps
from test_user_models import MEAN, SD, ours, plain_script
from torch import nn
from torch.nn.utils import prune
from torchvision import transforms

import shortcutloc as sl
from shortcutloc.methods.two_stage import xgradcam

pytestmark = pytest.mark.filterwarnings("ignore::shortcutloc.ShortcutWarning")
PLAIN = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor(), transforms.Normalize(MEAN, SD)])
AS_PLAIN = {"size": 32, "normalize": "imagenet", "classes": "a,b"}
TRAINING = {"skew": "marker(size=1/8)", "epochs": 1, "track": False}


def write_folders(root, draw, suffix="png", **saving):
    rng = np.random.default_rng(0)
    for split, count in (("train", 24), ("test", 6)):
        for name in "ab":
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                draw(rng).save(root / split / name / f"{split}{index:02}.{suffix}", **saving)
    return root


def blotches(rng, channels=3):
    coarse = rng.integers(0, 255, (channels, 6, 6), np.uint8)
    return Image.merge("RGBA"[:channels], [Image.fromarray(each).resize((40, 32)) for each in coarse])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("blotches"), blotches)


def tiny(num_classes=2):
    return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(64, num_classes))


def saved(module, path="best.pth"):
    """With weights that give each image an answer of its own."""
    with torch.no_grad():
        for weight in module.parameters():
            weight.add_(0.02 * torch.randn_like(weight))
    torch.save(module.state_dict(), path)
    return path


def answers_alike(result, module, folder, transform=PLAIN):
    module.eval()
    expected = plain_script(nn.Sequential(module), transform, folder)
    return expected[:, 0].std() > 1e-5 and np.allclose(ours(result), expected, atol=1e-6)


@pytest.mark.parametrize("name", ["vit_small_patch16_dinov3", "test_vit"])
def test_a_transformer_that_was_hard_to_cut_is_scored_and_has_its_stages(name, folder):
    arguments = {"depth": 2} if "dino" in name else {"img_size": 32}
    module = timm.create_model(name, num_classes=2, **arguments)
    model = f"{name}(depth=2)" if "dino" in name else name
    assert answers_alike(sl.evaluate(folder, model, weights=saved(module), **AS_PLAIN), module, folder)
    blocks, inputs = sl.load_model(model, 2, weights="best.pth", size=32).eval(), torch.randn(5, 3, 32, 32)
    assert len(blocks) >= 4 and torch.allclose(blocks(inputs), module(inputs), atol=1e-5)


def test_a_transformer_that_resizes_its_positions_is_scored_by_name_and_repaired(folder):
    module = timm.create_model("test_vit", num_classes=2, dynamic_img_size=True)
    named = sl.evaluate(folder, "test_vit(dynamic_img_size=True)", weights=saved(module), **AS_PLAIN)
    assert answers_alike(named, module, folder)
    assert sl.repair(folder, module, **AS_PLAIN, **TRAINING).settings["blocks"] > 4


def test_weights_that_were_saved_from_blocks_are_still_scored(folder):
    blocks = sl.load_model("resnet18", 2)
    assert answers_alike(sl.evaluate(folder, "resnet18", weights=saved(blocks), **AS_PLAIN), blocks, folder)


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = timm.create_model("test_resnet", num_classes=0)
        self.head = nn.Linear(self.backbone.num_features, 2)

    def forward(self, x):
        return self.head(self.backbone(x))


def test_an_automatic_cut_inside_a_skip_connection_moves_out_of_it():
    module, inputs = Wrapped().eval(), torch.randn(3, 3, 32, 32)
    blocks = sl.split(module, example=inputs)
    assert len(blocks) == 3 and torch.allclose(blocks(inputs), module(inputs))


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = tiny()

    def forward(self, x):
        return self.body(x)


class WithThresholds(Holder):
    def __init__(self):
        super().__init__()
        self.register_buffer("thresholds", torch.tensor([0.3, float("nan")]))


class WithLoss(Holder):
    def __init__(self, weight=None):
        super().__init__()
        self.criterion = nn.CrossEntropyLoss(weight)


class ReturnsNothing(Holder):
    def train(self, mode=True):
        super().train(mode)


class WithOldKeys(Holder):
    def load_state_dict(self, state):
        return super().load_state_dict({key.replace("features.", "body."): value for key, value in state.items()})


class WithWeightNorm(Holder):
    def __init__(self):
        super().__init__()
        nn.utils.weight_norm(self.body[3])


class Lazy(Holder):
    def __init__(self):
        super().__init__()
        self.body[3] = nn.LazyLinear(2)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", [WithThresholds, WithLoss, ReturnsNothing, WithOldKeys, WithWeightNorm, Lazy])
def test_an_own_class_is_loaded_as_pytorch_would(kind, folder):
    module = WithLoss(torch.tensor([1.0, 3.0])) if kind is WithLoss else kind()
    module(torch.zeros(1, 3, 32, 32))
    state = torch.load(saved(module))
    if kind is WithOldKeys:
        torch.save({key.replace("body.", "features."): value for key, value in state.items()}, "best.pth")
    result = sl.evaluate(folder, kind, weights="best.pth", **AS_PLAIN)
    assert answers_alike(result, module, folder) and ("criterion.weight" in repr(result)) == (kind is WithLoss)
    repaired = sl.repair(folder, kind, weights="best.pth", **AS_PLAIN, **TRAINING)
    assert repaired.scores["error"].notna().all()


def test_a_network_that_its_wrapper_registered_twice_is_found(folder):
    network = tiny()
    wrapper = nn.ModuleDict({"featurizer": network[0], "classifier": network[3], "network": network})
    assert answers_alike(sl.evaluate(folder, tiny, weights=saved(wrapper), **AS_PLAIN), network, folder)
    wrapper["classifier"] = nn.Linear(64, 2)
    with pytest.raises(sl.InputError, match="not in the network: classifier.weight"):
        sl.evaluate(folder, tiny, weights=saved(wrapper), **AS_PLAIN)


def test_timms_own_resnet18_is_not_taken_for_ours(folder):
    module = timm.create_model("resnet18", num_classes=2)
    module.pretrained_cfg |= {"input_size": (3, 32, 32)}
    transform = timm.data.create_transform(**timm.data.resolve_data_config(module.pretrained_cfg))
    timm.models.save_for_hf(module, "folder", model_config={"label_names": ["a", "b"]}, safe_serialization=True)
    assert answers_alike(sl.evaluate(folder, "folder"), module, folder, transform)
    arguments = argparse.Namespace(model="resnet18", img_size=32)
    torch.save({"arch": "resnet18", "version": 2, "args": arguments, "state_dict": module.state_dict()}, "last.pth")
    assert answers_alike(sl.evaluate(folder, "resnet18", weights="last.pth"), module, folder, transform)


@pytest.mark.parametrize("layers_before", [0, 1, 2])
def test_one_layer_in_place_of_a_classifier_of_several_has_the_width_of_its_input(layers_before, folder):
    module = torchvision.models.mobilenet_v3_small()
    head = nn.Linear(576, 2)
    module.classifier = nn.Sequential(*[nn.Dropout()] * (layers_before - 1), head) if layers_before else head
    result = sl.evaluate(folder, "mobilenet_v3_small", weights=saved(module), **AS_PLAIN)
    assert np.allclose(ours(result), plain_script(module, PLAIN, folder), atol=1e-6)


def vit_folder(name):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(**shape, image_size=32, patch_size=8, id2label={0: "a", 1: "b"})
    (module := transformers.ViTForImageClassification(config)).save_pretrained(name)
    return module


def test_a_processor_that_transformers_5_nested_is_read(folder):
    module = vit_folder("vit")
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}, "resample": 2}
    settings |= {"image_mean": [0.2] * 3, "image_std": [0.4] * 3, "do_normalize": True}
    Path("vit", "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    transform = transforms.Compose([*PLAIN.transforms[:2], transforms.Normalize(0.2, 0.4)])
    assert np.allclose(ours(sl.evaluate(folder, "vit")), plain_script(module, transform, folder), atol=1e-6)


def test_a_timm_model_in_transformers_wrapper_keeps_its_classes_and_preprocessing(folder):
    module = timm.create_model("test_resnet", num_classes=2)
    module.pretrained_cfg |= {"input_size": (3, 32, 32)}
    timm.models.save_for_hf(module, "timm", model_config={"label_names": ["b", "a"]}, safe_serialization=True)
    transformers.AutoModelForImageClassification.from_pretrained("timm", model_args=None).save_pretrained("wrapped")
    transform = timm.data.create_transform(**timm.data.resolve_data_config(module.pretrained_cfg))
    result = sl.evaluate(folder, "wrapped")
    assert list(result.predictions.filter(like="p_")) == ["p_b", "p_a"]
    assert np.allclose(ours(result), plain_script(module, transform, folder), atol=1e-6)


@pytest.mark.parametrize("given", [{"model": "both"}, {"model": "adapter"}, {"model": "base", "weights": "adapter"}])
def test_an_adapter_is_refused_and_its_base_is_not_scored_in_its_place(given, folder):
    vit_folder("base")
    shutil.copytree("base", "both")
    for name in ("both", "adapter"):
        Path(name).mkdir(exist_ok=True)
        Path(name, "adapter_config.json").write_text("{}")
    with pytest.raises(sl.InputError, match="PEFT adapter.*merge_and_unload"):
        sl.evaluate(folder, **given)


class SoftmaxInEval(Holder):
    def forward(self, x):
        logits = self.body(x)
        return logits if self.training else (logits.softmax(1), logits)


def test_a_head_with_a_softmax_in_evaluation_alone_trains_on_its_logits():
    module, inputs = SoftmaxInEval(), torch.randn(4, 3, 32, 32)
    blocks = sl.load_model(module, 2, cuts="body.3", size=32)
    assert torch.equal(blocks.train()(inputs), module.body(inputs))
    assert torch.allclose(blocks.eval()(inputs).softmax(1), module.body(inputs).softmax(1))


def test_one_logit_has_the_heat_map_of_two_whatever_it_answers():
    one, inputs = tiny(1), torch.randn(16, 3, 32, 32)
    two = nn.Sequential(*one[:3], nn.Linear(64, 2))
    with torch.no_grad():
        one[3].bias -= one(inputs).mean()
    two[3].load_state_dict({key: torch.cat([-value, value]) for key, value in one[3].state_dict().items()})
    assert set(two(inputs).argmax(1).tolist()) == {0, 1}
    assert torch.allclose(xgradcam(sl.load_model(one, 2, size=32), inputs), xgradcam(two, inputs), atol=1e-6)


def test_an_oblong_transformers_heat_map_has_the_shape_of_its_patches():
    module = timm.create_model("test_vit", num_classes=2, img_size=(96, 64))
    assert xgradcam(module, torch.randn(2, 3, 96, 64)).shape == (2, 1, 6, 4)


@pytest.mark.parametrize("suffix, given", [("tif", AS_PLAIN), ("png", {"transform": PLAIN, "classes": "a,b"})])
def test_a_fourth_channel_is_dropped_as_a_script_drops_it(suffix, given, tmp_path):
    folder, module = write_folders(tmp_path / "tiles", lambda rng: blotches(rng, 4), suffix), tiny()
    assert answers_alike(sl.evaluate(folder, module, **given), module, folder)


def test_a_network_of_an_earlier_release_still_gets_transparent_parts_as_white(tmp_path, store):
    folder = write_folders(tmp_path / "tiles", lambda rng: blotches(rng, 4))
    run_id = sl.mitigate(folder, methods="erm", size=32, seeds=1, epochs=1, store=store).runs["run_id"][0]
    config = json.loads((sl.export(run_id, "model", store=store) / "config.json").read_text())
    del config["reading"]
    Path("model", "config.json").write_text(json.dumps(config | {"shortcutloc_format": 2}))
    for file in folder.glob("*/*/*.png"):
        (target := tmp_path / "white" / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        Image.alpha_composite(Image.new("RGBA", (40, 32), "white"), Image.open(file)).convert("RGB").save(target)
    clear, white = (ours(sl.evaluate(each, "model", classes="a,b")) for each in (folder, tmp_path / "white"))
    assert np.array_equal(clear, white)


@pytest.mark.parametrize("turns", [False, True])
def test_a_transform_gets_a_turned_photo_as_it_is_stored_and_may_turn_it_itself(turns, tmp_path):
    exif, module = Image.Exif(), tiny()
    exif[0x0112] = 6
    folder = write_folders(tmp_path / "photos", blotches, "jpg", exif=exif)
    transform = transforms.Compose([ImageOps.exif_transpose, PLAIN]) if turns else PLAIN
    assert answers_alike(sl.evaluate(folder, module, transform=transform, classes="a,b"), module, folder, transform)
    assert "turned as their EXIF tag says, which concerns 12" in repr(sl.evaluate(folder, module, **AS_PLAIN))


@pytest.mark.parametrize(
    "given, expressed",
    [({"transform": PLAIN}, False), ({"resize": "48x36", "size": 32}, False), ({"resize": 40, "size": 32}, True)],
)
def test_an_export_tells_timm_the_true_preprocessing_or_none(given, expressed, folder, store):
    trained = sl.mitigate(folder, "test_resnet", methods="erm", seeds=1, epochs=1, store=store, track=False, **given)
    module = timm.create_model(f"local-dir:{sl.export(trained.runs['run_id'][0], 'model', store=store)}")
    settings = timm.data.resolve_data_config(module.pretrained_cfg)
    if expressed:
        assert timm.data.create_transform(**settings).transforms[0].size == 40
    else:
        with pytest.raises(KeyError, match="timm cannot prepare"):
            timm.data.create_transform(**settings)


def test_timms_record_of_a_name_is_called_an_assumption(folder):
    result = sl.evaluate(folder, "test_resnet", weights=saved(timm.create_model("test_resnet", num_classes=2)))
    (line,) = [line for line in repr(result).splitlines() if "timm's record" in line]
    assert line.startswith("Assumed")


class TwoInputs(Holder):
    def forward(self, x, age):
        return self.body(x) + age


def test_a_second_input_is_named_with_the_way_round(folder):
    with pytest.raises(sl.InputError, match="'age'.*second input.*wrap it") as error:
        sl.evaluate(folder, TwoInputs(), **AS_PLAIN)
    assert "size" not in str(error.value)


def test_torchvisions_inception_asks_for_the_users_function(folder):
    torch.save({"AuxLogits.fc.weight": torch.zeros(2, 768), "fc.weight": torch.zeros(2, 2048)}, "best.pth")
    with pytest.raises(sl.InputError, match="transform_input.*net.py:make"):
        sl.evaluate(folder, "inception_v3", weights="best.pth")


@pytest.mark.parametrize("option", ["weights", "model"])
@pytest.mark.parametrize("file, kind", [("best.onnx", "ONNX"), ("best.pt2", "torch.export")])
def test_a_model_in_another_format_is_not_called_cut_off(option, file, kind, folder):
    Path(file).write_bytes(b"\x08\x08\x12\x07pytorch")
    with pytest.raises(sl.InputError, match=f"{kind}.*state_dict"):
        sl.evaluate(folder, **{option: file})


class Odd(nn.Module):
    """A plain network, but for one habit."""

    def __init__(self, habit=""):
        super().__init__()
        self.habit, self.body, self.head, self.aux = habit, tiny()[:3], nn.Linear(64, 2), nn.Linear(64, 2)
        if habit == "pruned":
            prune.l1_unstructured(self.body[0], "weight", 0.3)
        if habit == "lock":
            self.lock = threading.Lock()
        if habit == "double":
            self.double()

    def forward(self, images):
        features = self.body(images.double() if self.habit == "double" else images)
        if self.habit == "aux first":
            return {"aux": self.aux(features), "out": self.head(features)}
        return features if self.training and self.habit == "trains features" else self.head(features)


@pytest.mark.parametrize("habit", ["aux first", "trains features", "pruned"])
def test_a_network_with_a_habit_gives_its_heads_answers(folder, habit):
    model = Odd(habit)
    plain = nn.Sequential(model.body, model.head)
    scored = [sl.evaluate(folder, each, **AS_PLAIN, track=False).predictions["p_b"] for each in (model, plain)]
    assert np.allclose(*scored, atol=1e-6)


def test_a_pruned_network_is_repaired_and_stays_pruned(folder):
    fixed = sl.repair(folder, Odd("pruned"), **AS_PLAIN, **TRAINING, from_block=0)
    masks = [mask for name, mask in fixed.model.named_buffers() if name.endswith("weight_mask")]
    assert [round(mask.mean().item(), 1) for mask in masks] == [0.7]


@pytest.mark.parametrize(
    "habit, cause", [("lock", "deepcopy"), ("double", "float32"), ("trains features", "two modes")]
)
def test_a_network_that_cannot_be_trained_here_is_refused_by_its_cause(folder, habit, cause):
    with pytest.raises(sl.InputError, match=cause):
        sl.repair(folder, Odd(habit), **AS_PLAIN, **TRAINING, cuts="body.2" if "features" in habit else None)

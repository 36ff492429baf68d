import hashlib
import json
import sys

import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

from skipscope import ModelError, create_model
from skipscope.data.preprocessing import Preprocessing
from skipscope.models import replace_head
from skipscope.models.building import build_model
from skipscope.models.libraries import torchvision_preprocessing
from skipscope.models.shape_inference import infer_shapes

CODE = """
from torch import nn
from zoo_neighbour import WIDTH

class Backwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH * 13 * 13, 10)
        self.classifier = nn.Conv2d(1, WIDTH, 3)

    def forward(self, x):
        return self.first(nn.functional.max_pool2d(self.classifier(x), 2).view(-1, WIDTH * 13 * 13))

class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

    def forward(self, x):
        return self.layer(x)

def dense(features=20):
    return nn.Sequential(nn.Linear(features, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(), nn.Linear(WIDTH, 3))

def words():
    return nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 2))

def lazy():
    return nn.Sequential(nn.LazyLinear(3))

def broken():
    raise KeyError("depth")

def leaves():
    raise SystemExit(1)

def number():
    return 3

finished = dense()
"""


@pytest.fixture
def code(tmp_path):
    (tmp_path / "zoo_neighbour.py").write_text("WIDTH = 4")
    (tmp_path / "zoo_nets.py").write_text(CODE)
    yield tmp_path / "zoo_nets.py"
    for name in ("zoo_neighbour", "zoo_nets"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("factory", "data", "shape", "vocabulary"),
    [
        ("Backwards", None, (1, 28, 28), None),
        ("Backwards", (1, 8, 8), (1, 28, 28), None),
        ("Attending", None, (16, 8), None),
        ("dense", None, (20,), None),
        ("dense", (1, 4, 5), (20,), None),
        ("finished", None, (20,), None),
        ("words", None, (16,), 50),
        ("words", (7,), (7,), 50),
    ],
)
def test_the_input_is_found(code, factory, data, shape, vocabulary):
    loaded = build_model(f"{code}:{factory}", input_shape=data)
    assert (loaded.input_shape, loaded.vocabulary) == (shape, vocabulary)


def test_loading_is_seeded_and_leaves_no_trace(code, monkeypatch):
    monkeypatch.chdir(code.parent)
    state, path = torch.get_rng_state(), list(sys.path)
    loaded = build_model("zoo_nets:dense", options={"features": 5}, seed=3)
    assert torch.equal(state, torch.get_rng_state()) and path == sys.path
    assert all(module.training and not module._forward_pre_hooks for module in loaded.model.modules())
    torch.manual_seed(3)
    torch.testing.assert_close(loaded.model.state_dict(), loaded.factory().state_dict(), rtol=0, atol=0)


def test_lazy_modules_stay_lazy(code):
    assert build_model(f"{code}:lazy", input_shape=(5,)).model[0].has_uninitialized_params()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("{}:broken", r"KeyError: 'depth' \(line \d+ of .*zoo_nets.py\)"),
        ("{}:leaves", "SystemExit"),
        ("{}:number", "returned int"),
        ("{}:dence", "Did you mean dense"),
        ("{}", "Name the function"),
        ("absent.py:build", "no file absent.py"),
        ("absent.module:build", "No module named"),
        ("torchvision:resnet5", "Did you mean resnet50"),
        ("timm:convnext_tin", "Did you mean convnext_tiny"),
        ("weights.safetensors", "--weights"),
    ],
)
def test_failures_are_explained(code, spec, message):
    with pytest.raises(ModelError, match=message):
        build_model(spec.format(code))


@pytest.mark.parametrize(
    ("spec", "data", "shape"),
    [
        ("highway-3", (3, 5, 5), (75,)),
        ("cifar-resnet8", (1, 28, 28), (1, 28, 28)),
        ("cifar-resnet8", (3, 224, 224), (3, 32, 32)),
        ("mnist-highway10", (1, 4, 4), (1, 28, 28)),
        ("torchvision:squeezenet1_1", (1, 8, 8), (3, 32, 32)),
        ("timm:test_resnet", (1, 28, 28), (1, 28, 28)),
    ],
)
def test_models_fit_the_data(spec, data, shape):
    loaded = build_model(spec, input_shape=data, num_classes=4)
    assert loaded.input_shape == shape and not loaded.pretrained
    for model in (loaded.model, loaded.factory(), build_model(spec, options=loaded.options).model):
        assert model(torch.randn(2, *shape)).shape == (2, 4)


def test_weights_size_a_built_in_model_unless_the_data_disagrees(tmp_path):
    trained = create_model("mlp-2", in_features=12, num_classes=3)
    save_file(trained.state_dict(), path := tmp_path / "w.safetensors")
    loaded, x = build_model("mlp-2", weights=path), torch.randn(2, 12)
    assert loaded.input_shape == (12,) and torch.equal(loaded.model(x), trained(x))
    with pytest.raises(ModelError, match="Wrong shape"):
        build_model("mlp-2", weights=path, num_classes=10)


def test_weights_that_never_saw_a_batch_keep_train_mode(tmp_path):
    model, path = create_model("cifar-resnet8"), tmp_path / "w.safetensors"
    save_file(model.state_dict(), path)
    assert build_model("cifar-resnet8", weights=path).model.training
    model(torch.randn(2, 3, 8, 8))
    save_file(model.state_dict(), path)
    assert not build_model("cifar-resnet8", weights=path).model.training


def test_the_head_is_the_last_layer_to_run_whatever_its_name(code, tmp_path):
    model = build_model(f"{code}:Backwards").model
    features = model.classifier.weight.clone()
    assert infer_shapes(model).outputs == 10
    assert replace_head(model, 3) == "first"
    assert infer_shapes(model).outputs == 3 and torch.equal(features, model.classifier.weight)

    save_file(model.state_dict(), path := tmp_path / "tuned.safetensors")
    assert torch.equal(
        build_model(f"{code}:Backwards", weights=path, num_classes=3).model.first.weight, model.first.weight
    )
    with pytest.raises(ModelError, match="Wrong shape"):
        build_model(f"{code}:Backwards", weights=path)


def test_a_convolution_can_be_the_head_but_a_sequence_has_none(code):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 9, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    assert replace_head(model, 2) == "1" and model(torch.randn(5, 3, 8, 8)).shape == (5, 2)
    with pytest.raises(ModelError, match="one score per class"):
        replace_head(build_model(f"{code}:Attending").model, 2)


def test_torchvision_files_bring_their_preprocessing(tmp_path):
    theirs = torchvision.models.resnet50()
    theirs(torch.randn(2, 3, 32, 32))
    torch.save(theirs.state_dict(), path := tmp_path / "resnet50-11ad3fa6.pth")
    loaded = build_model("resnet50", weights=path, num_classes=5)
    assert loaded.preprocessing.crop == 224 / 232
    assert (loaded.classes[1], loaded.class_ids[1]) == ("goldfish", "n01443537")
    assert "ImageNet" in loaded.notes[0]


def test_a_renamed_torchvision_file_is_known_by_its_checksum(tmp_path, monkeypatch):
    (path := tmp_path / "mine.pth").write_bytes(b"weights")
    assert torchvision_preprocessing("resnet50", path).crop == 224 / 256
    url = f"resnet50-{hashlib.sha256(b'weights').hexdigest()[:8]}.pth"
    monkeypatch.setattr(torchvision.models.ResNet50_Weights.IMAGENET1K_V2.value, "url", url)
    assert torchvision_preprocessing("resnet50", path).crop == 224 / 232


def test_a_timm_repository(tmp_path):
    import timm

    theirs, x = timm.create_model("resnet18", num_classes=2), torch.randn(2, 3, 64, 64)
    theirs(x)
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    config = {"input_size": [3, 64, 64], "mean": [0.5] * 3, "std": [0.2] * 3, "crop_pct": 0.9}
    settings = {
        "architecture": "resnet18",
        "num_classes": 2,
        "label_names": ["cat", "dog"],
        "pretrained_cfg": config,
    }
    (tmp_path / "config.json").write_text(json.dumps(settings))
    for loaded in (build_model(f"hf:{tmp_path}"), build_model("resnet18", weights=f"hf:{tmp_path}")):
        assert torch.equal(loaded.model(x), theirs.eval()(x))
        assert loaded.classes == ("cat", "dog")
        assert loaded.preprocessing == Preprocessing(
            shape=(3, 64, 64), mean=(0.5,) * 3, std=(0.2,) * 3, crop=0.9, interpolation="bicubic"
        )


def test_a_transformers_resnet_loads_into_the_built_in_one(tmp_path):
    import transformers

    config = transformers.ResNetConfig(depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic")
    theirs, x = transformers.ResNetForImageClassification(config), torch.randn(2, 3, 64, 64)
    theirs(x)
    theirs.eval().save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"size": {"shortest_edge": 64}, "crop_pct": 0.8}')
    loaded = build_model("resnet18", weights=f"hf:{tmp_path}")
    torch.testing.assert_close(loaded.model(x), theirs(x).logits)
    assert (loaded.input_shape, loaded.preprocessing.crop) == ((3, 64, 64), 0.8)


def test_a_language_model_with_and_without_its_weights(tmp_path, capfd):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=99, n_positions=32)
    theirs = transformers.GPT2LMHeadModel(config)
    theirs.save_pretrained(tmp_path)
    capfd.readouterr()
    loaded = build_model(f"hf:{tmp_path}")
    assert capfd.readouterr() == ("", "")
    assert loaded.vocabulary == 99 and loaded.pretrained
    assert torch.equal(loaded.model.lm_head.weight, theirs.lm_head.weight)

    (tmp_path / "model.safetensors").unlink()
    assert not torch.equal(loaded.factory().lm_head.weight, theirs.lm_head.weight)
    bare = build_model(f"hf:{tmp_path}", options={"pretrained": False, "n_layer": 2})
    assert bare.model.training and len(bare.model.transformer.h) == 2


def test_code_in_a_repository_is_never_run(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}')
    with pytest.raises(ModelError, match="never run"):
        build_model(f"hf:{tmp_path}")


def test_a_hub_that_does_not_answer(monkeypatch):
    def offline(repo, name):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(ModelError, match=r"Cannot fetch model\.safetensors.*hf:FOLDER"):
        build_model("resnet18", weights="hf:owner/name")


def test_models_load_on_the_meta_device_at_any_size(code):
    with torch.device("meta"):
        assert build_model("mlp-10", options={"width": 10**6}).input_shape == (784,)
        assert build_model(f"{code}:words").vocabulary == 50

"""A model built without weights, against the same model built in full."""

import copy

import pytest
import timm
import torch
import transformers
from torch import nn
from torchvision import models

import skipscope
from skipscope.capture import Batch, LazyTensor, preserved, record, without_weights
from skipscope.capture.lazy_init import build
from tests.measurement.reference import Net, rms


def graph_of(model, inputs):
    with preserved(model):
        return record(model, Batch.of(inputs))


def outline(model, inputs):
    return [
        (node.name, node.op, node.outputs[0].shape, node.outputs[0].batch)
        for node in graph_of(model, inputs).rows
    ]


def initialised(initialise, shape=(600, 900)):
    def factory():
        layer = nn.Linear(*shape)
        with torch.no_grad():
            initialise(layer.weight)
        return layer

    return factory


def in_thirds(weight):
    for index, third in enumerate(weight.chunk(3)):
        third.normal_(std=index + 1)


INITIALISERS = {
    "default": lambda w: w,
    "kaiming": nn.init.kaiming_normal_,
    "xavier": nn.init.xavier_uniform_,
    "truncated": lambda w: nn.init.trunc_normal_(w, std=1.5),
    "narrowly truncated": lambda w: nn.init.trunc_normal_(w, std=1, a=0, b=0.5),
    "timm": lambda w: timm.layers.trunc_normal_(w, std=0.02),
    "lecun": timm.layers.lecun_normal_,
    "orthogonal": lambda w: nn.init.orthogonal_(w, gain=2),
    "orthogonal, transposed": lambda w: nn.init.orthogonal_(w.T),
    "data": lambda w: w.data.normal_(0.1, 0.3).mul_(2),
    "assigned": lambda w: setattr(w, "data", torch.randn(w.shape) * 0.02),
    "sum": lambda w: w.copy_(torch.randn_like(w) + torch.rand(w.shape) + torch.normal(0, 2, w.shape)),
    "standardised": lambda w: w.div_(w.std()),
    "padding row": lambda w: w[0].fill_(0),
    "thirds": in_thirds,
    "zeros": nn.init.zeros_,
    "constant": lambda w: nn.init.constant_(w, 0.5),
}


@pytest.mark.parametrize("name", INITIALISERS)
def test_initialisers_are_read(name):
    factory = initialised(INITIALISERS[name])
    weight, real = without_weights(factory).weight, factory().weight.detach()
    assert isinstance(weight, LazyTensor)
    for numbers in (weight.sample, weight.materialise()):
        assert rms(numbers) == pytest.approx(rms(real), rel=0.005)
        assert numbers.mean().item() == pytest.approx(real.mean().item(), abs=0.006 * rms(real))


def test_samples_have_the_distributions_moments():
    normal = without_weights(initialised(lambda w: w.normal_(1, 2))).weight.sample
    uniform = without_weights(initialised(lambda w: w.uniform_(-1, 3))).weight.sample
    moments = [each.pow(power).mean().item() for each in (normal, uniform) for power in (1, 2)]
    assert moments == pytest.approx([1, 5, 1, 7 / 3], rel=1e-4)


def test_structured_weights_and_buffers_are_real():
    def factory():
        half = torch.randn(300, 600)
        model = Net(None, eye=nn.Linear(600, 600), dirac=nn.Conv2d(96, 96, 3))
        model.mirrored = nn.Parameter(torch.cat([half, -half]))
        nn.init.eye_(model.eye.weight)
        nn.init.dirac_(model.dirac.weight)
        table = torch.zeros(600, 600)
        table[:, ::2] = torch.arange(300.0)
        model.register_buffer("table", table.unsqueeze(0))
        model.register_buffer("mask", torch.ones(600, 600).tril())
        return model

    built, real = without_weights(factory).state_dict(), factory().state_dict()
    assert not any(isinstance(each, LazyTensor) for each in built.values())
    assert all(
        torch.equal(built[name], real[name]) for name in ("eye.weight", "dirac.weight", "table", "mask")
    )
    assert torch.equal(built["mirrored"][:300], -built["mirrored"][300:])


def test_too_many_structured_weights_are_refused(monkeypatch):
    monkeypatch.setattr(build, "MOST_REAL_BYTES", 2**20)
    with pytest.raises(skipscope.ModelError, match="have to be allocated"):
        without_weights(initialised(nn.init.eye_))


def test_copies_ties_casts_and_legacy_constructors():
    def factory():
        model = Net(None, a=nn.Linear(600, 600), tied=nn.Linear(600, 600))
        model.tied.weight, model.copy = model.a.weight, copy.deepcopy(model.a)
        model.legacy = nn.Parameter(torch.Tensor(600, 600))
        nn.init.normal_(model.legacy, std=3)
        model.a.weight.data.zero_()
        return model.bfloat16()

    model = without_weights(factory)
    assert model.tied.weight is model.a.weight
    weights = model.a.weight, model.copy.weight, model.legacy
    assert [rms(each.sample) for each in weights] == pytest.approx([0, 1800**-0.5, 3], rel=0.002)
    assert all(isinstance(each, nn.Parameter) and each.dtype == torch.bfloat16 for each in weights)


def test_slices_and_lookups_agree_with_the_table():
    table = without_weights(lambda: nn.Embedding(500, 300)).weight.detach()
    ids = torch.tensor([[3, 400, 3]])
    assert torch.equal(table[250:300].materialise(), table.materialise()[250:300])
    assert torch.equal((2 * nn.functional.embedding(ids, table)).materialise(), 2 * table.materialise()[ids])


def language_model(family, **sizes):
    sizes = {"vocab_size": 400, "hidden_size": 264, "num_hidden_layers": 1, "num_attention_heads": 2} | sizes
    config = transformers.AutoConfig.for_model(family, **sizes)
    kind = transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    return lambda: kind.from_config(config)


IDS, IMAGES, TOKENS = torch.arange(12).view(3, 4), torch.randn(3, 3, 32, 32), torch.randn(3, 4, 264)


@pytest.mark.parametrize(
    ("factory", "inputs"),
    [
        (language_model("gpt2"), IDS),
        (language_model("bert", intermediate_size=300), {"input_ids": IDS, "attention_mask": IDS % 4 < 3}),
        (language_model("llama", intermediate_size=300), IDS),
        (lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(264, 2, 300, batch_first=True), 2), TOKENS),
        (lambda: nn.LSTM(264, 264, batch_first=True), TOKENS),
        (lambda: models.ResNet(models.resnet.BasicBlock, [1] * 4), IMAGES),
        (lambda: timm.create_model("vit_tiny_patch16_224", img_size=32, depth=1), IMAGES),
        (lambda: timm.create_model("convnext_atto", depths=(1, 1, 1, 1)), IMAGES),
    ],
    ids=["gpt2", "bert", "llama", "encoder", "lstm", "resnet", "vit", "convnext"],
)
def test_architectures(factory, inputs):
    model, real = without_weights(factory), factory()
    assert outline(model, inputs) == outline(real, inputs)
    large = {name: weight for name, weight in real.named_parameters() if weight.numel() > build.LARGE}
    assert large
    for name, weight in large.items():
        assert rms(model.get_parameter(name).sample) == pytest.approx(rms(weight), rel=0.01), name


def test_a_model_larger_than_any_memory():
    model = without_weights(lambda: nn.Sequential(nn.Linear(8, 2**20), nn.ReLU(), nn.Linear(2**20, 2**20)))
    assert graph_of(model, torch.randn(4, 8)).output.shape == (4, 2**20)
    assert rms(model[2].weight.sample) == pytest.approx((3 * 2**20) ** -0.5, rel=1e-3)


def test_what_needs_real_weights_is_refused():
    model = without_weights(lambda: Net(lambda m, x: x if m.a(x).sum() > 0 else -x, a=nn.Linear(600, 600)))
    with pytest.raises(skipscope.UnsupportedError, match="Pass the built model"):
        graph_of(model, torch.randn(4, 600))
    with pytest.raises(skipscope.ModelError, match="without weights"):
        skipscope.measure(model, torch.randn(4, 600))


@pytest.mark.parametrize(
    ("factory", "message"), [(lambda: 1 / 0, "ZeroDivisionError"), (list, "returned list")]
)
def test_bad_factories(factory, message):
    state = torch.get_rng_state()
    with pytest.raises(skipscope.ModelError, match=message):
        without_weights(factory)
    assert torch.equal(torch.get_rng_state(), state)
    assert type(torch.empty(600, 600)) is torch.Tensor

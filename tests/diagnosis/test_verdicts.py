"""The verdict on networks whose fate in training is known, and on the ways in which users call it."""

import copy

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import skipscope
from benchmarks.cases import HEALTHY, SICK, he, plain

CAUSES = {
    "relu_100": "collapse",
    "relu_100_he": "collapse",
    "tanh_100": "collapse",
    "gelu_50": "collapse",
    "batch_norm_60": "chaos",
    "batch_norm_width_as_eps": "norm_eps",
    "residual_100_he": "exploding_activations",
    "highway_100_open_gates": "open_gates",
    "vgg_without_norm": "collapse",
    "post_norm_32_he": "token_collapse",
    "dead_layer": "dead_units",
    "zero_weights_before_relu": "stuck",
}


def diagnose(model, inputs, **options):
    return skipscope.diagnose(model, inputs, predict=False, **options)


@pytest.mark.parametrize("name", SICK)
def test_a_sick_network_is_told_by_its_root_cause(name, images):
    diagnosis = diagnose(SICK[name](), images)
    assert diagnosis.verdict == "failing"
    assert [finding.code for finding in diagnosis.findings] == [CAUSES[name]]
    assert diagnosis.findings[0].layer in diagnosis.measured
    assert diagnosis.findings[0].layer in diagnosis.findings[0].message


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_network_has_no_finding(name, images, labels):
    diagnosis = diagnose(HEALTHY[name](), images, labels=labels)
    assert (diagnosis.verdict, diagnosis.findings) == ("healthy", ())


@given(seed=st.integers(0, 10_000), size=st.integers(8, 128), labelled=st.booleans())
def test_the_verdict_holds_at_any_seed_and_batch_size(digits, seed, size, labelled):
    torch.manual_seed(seed)
    images, labels = digits[0][:size], digits[1][:size] if labelled else None
    assert diagnose(plain(3), images, labels=labels).verdict == "healthy"
    assert diagnose(plain(16), images, labels=labels).verdict == "failing"


@pytest.mark.parametrize("features", [2, 20, 3072])
@pytest.mark.parametrize("outputs", [1, 10])
def test_a_small_network_is_healthy_on_other_data(features, outputs):
    model = nn.Sequential(
        nn.Linear(features, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, outputs)
    )
    assert diagnose(model, torch.randn(32, features)).verdict == "healthy"


def test_a_single_layer_is_healthy():
    assert diagnose(nn.Linear(8, 3), torch.randn(16, 8)).verdict == "healthy"


@pytest.mark.parametrize(("depth", "expected"), [(3, "healthy"), (20, "failing")])
def test_the_verdict_does_not_depend_on_how_the_model_is_called(depth, expected, images):
    model = plain(depth)
    zero_head, frozen_body = copy.deepcopy(model), copy.deepcopy(model)
    frozen_body[:-1].requires_grad_(False)
    nn.init.zeros_(zero_head[-1].weight)
    verdicts = {
        "zero head": diagnose(zero_head, images),
        "softmax": diagnose(nn.Sequential(model, nn.LogSoftmax(1)), images),
        "frozen body": diagnose(frozen_body, images),
        "bfloat16": diagnose(copy.deepcopy(model).bfloat16(), images.bfloat16()),
        "float64": diagnose(copy.deepcopy(model).double(), images.double()),
        "tiny loss": diagnose(model, images, loss=lambda output, _: 1e-12 * output.sum()),
        "no_grad": torch.no_grad()(diagnose)(model, images),
        "inference_mode": torch.inference_mode()(diagnose)(model, images),
    }
    assert {way: each.verdict for way, each in verdicts.items()} == dict.fromkeys(verdicts, expected)


def test_the_model_and_the_random_state_are_left_alone(images):
    model = nn.Sequential(plain(3, norm=lambda: nn.BatchNorm1d(64)).eval(), nn.Dropout(), nn.Linear(10, 10))
    model[0][1].requires_grad_(False)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    def flags():
        return [each.training for each in model.modules()], [
            each.requires_grad for each in model.parameters()
        ]

    before = flags()
    diagnose(model, images)
    assert flags() == before
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(torch.equal(state[key], value) for key, value in model.state_dict().items())
    assert all(each.grad is None for each in model.parameters())


def test_a_fresh_batch_norm_in_eval_mode_is_judged_as_it_will_train(images):
    diagnosis = diagnose(SICK["batch_norm_60"]().eval(), images)
    assert diagnosis.findings[0].code == "chaos"
    assert diagnosis.measured[-1].angle < 1e-3  # the rows are those of eval mode
    assert "eval mode" in diagnosis.notes[0]


@pytest.mark.parametrize("training", [True, False])
def test_resnet50_is_not_failing(training):
    model = torchvision.models.resnet50().train(training)
    assert diagnose(model, torch.randn(8, 3, 64, 64)).verdict != "failing"


@pytest.mark.parametrize("family", ["GPT2LMHeadModel", "BertForSequenceClassification", "BertModel"])
def test_language_models_are_healthy(family):
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, family)
    sizes = {"hidden_size": 192, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 500}
    model = kind(kind.config_class(intermediate_size=384, **sizes))
    mask = (torch.arange(16) < torch.randint(4, 17, (8, 1))).long()
    inputs = {"input_ids": torch.randint(1, 500, (8, 16)), "attention_mask": mask}
    assert diagnose(model, inputs).verdict == "healthy"


def test_the_prediction_has_the_measured_rows(images):
    diagnosis = skipscope.diagnose(he(plain(3)), images)
    assert [row.name for row in diagnosis.predicted] == [row.name for row in diagnosis.measured]


def test_a_bug_in_the_theory_is_a_warning_and_a_note(images, monkeypatch):
    monkeypatch.setattr("skipscope.theory.prediction.within_time", lambda *args, **options: 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        diagnosis = skipscope.diagnose(plain(20), images)
    assert (diagnosis.verdict, diagnosis.predicted) == ("failing", None)
    assert "ZeroDivisionError" in diagnosis.notes[-1]


class Siamese(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.tower = plain(depth)[:-1].append(nn.Linear(64, 32))

    def forward(self, a, b):
        return torch.cosine_similarity(self.tower(a), self.tower(b))


@pytest.mark.parametrize(("depth", "expected"), [(2, "healthy"), (20, "failing")])
def test_a_score_without_a_head_is_judged_by_what_it_is_made_from(depth, expected, images):
    assert diagnose(Siamese(depth), (images, images.roll(1, 0))).verdict == expected


def test_vgg16_at_the_default_initialisation_has_collapsed(images):
    body = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    inputs = torch.nn.functional.interpolate(images[:16], 32).expand(-1, 3, -1, -1)
    diagnosis = diagnose(nn.Sequential(body, nn.Flatten(), nn.Linear(512, 10)), inputs)
    assert [finding.code for finding in diagnosis.findings] == ["collapse"]

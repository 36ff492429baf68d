"""Each finding on a network that has its fault, and not on a twin that lacks it."""

import math

import pytest
import torch
from torch import nn

import skipscope
from benchmarks.cases import HOPELESS, SICK, Highway, Residual, RowTransformer, classifier, he, plain
from benchmarks.kernel_networks import Apply
from benchmarks.survey.networks import Gated, dense, stack
from tests.repairing import networks


def found(model, inputs, **options):
    diagnosis = skipscope.diagnose(model, inputs, predict=False, **options)
    return {finding.code: finding for finding in diagnosis.findings}


def filled(model, fill):
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            fill(layer.weight)
            nn.init.zeros_(layer.bias)
    return model


def test_collapse_names_the_first_layer_under_a_degree(images):
    diagnosis = skipscope.diagnose(plain(30), images, predict=False)
    first = next(row for row in diagnosis.measured if row.angle < math.radians(1))
    assert diagnosis.findings[0].layer == first.name


def test_zero_weights_are_stuck_before_a_relu_but_not_at_the_end_of_a_branch(images):
    assert found(SICK["zero_weights_before_relu"](), images)["stuck"].layer == "3"
    model = classifier(*(Residual(zero_last=True) for _ in range(4)))
    assert not found(model, images)
    filled(model[3].branch[0], nn.init.zeros_)
    finding = found(model, images)["stuck"]
    assert (finding.layer, finding.severity) == ("3.branch.0", "at_risk")


def test_a_network_of_zeros_is_stuck_even_with_a_smooth_activation(images):
    assert found(filled(plain(2, nn.Tanh), nn.init.zeros_), images)["stuck"].severity == "failing"


def test_a_detach_cuts_the_gradient_unless_the_layers_before_it_are_frozen(images):
    model = classifier(nn.ReLU(), Apply(torch.detach), nn.Linear(64, 64), nn.ReLU())
    assert "cannot learn" in found(model, images)["stuck"].message
    model[1].requires_grad_(False)
    assert not found(model, images)


def test_constant_weights_make_identical_units(images):
    assert list(found(filled(plain(3), lambda w: nn.init.constant_(w, 0.01)), images)) == ["identical_units"]


def test_a_size_passed_as_eps_is_named(images):
    finding = found(SICK["batch_norm_width_as_eps"](), images)["norm_eps"]
    assert finding.layer == "4"
    assert "is 64" in finding.message
    assert "second argument" in finding.message


@pytest.mark.parametrize(
    ("build", "layer"),
    [
        (HOPELESS["layer_norm_over_one_feature"], "3"),
        (lambda: classifier(nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Linear(1, 64)), "3"),
        (lambda: classifier(nn.Linear(64, 1), nn.Softmax(1), nn.Linear(1, 64)), "3"),
        (
            lambda: nn.Sequential(
                nn.Conv2d(1, 16, 3),
                nn.InstanceNorm2d(16),
                nn.AdaptiveAvgPool2d(1),
                nn.Flatten(),
                nn.Linear(16, 10),
            ),
            "2",
        ),
    ],
)
def test_a_bottleneck_is_named_and_no_initialisation_can_help(build, layer, images):
    findings = found(build(), images)
    assert list(findings) == ["bottleneck"]
    assert (findings["bottleneck"].layer, findings["bottleneck"].severity) == (layer, "failing")
    assert "No initialisation can help" in findings["bottleneck"].message


def test_a_tied_head_with_unit_variance_is_named():
    embedding, head = nn.Embedding(2000, 128), nn.Linear(128, 2000, bias=False)
    head.weight = embedding.weight
    model = nn.Sequential(embedding, nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), head)
    tokens = torch.randint(2000, (8, 12))
    finding = found(model, tokens, labels=tokens.roll(1))["oversized_head"]
    assert finding.layer == "2"
    assert "gives 7.6" in finding.message
    nn.init.normal_(head.weight, std=0.05)
    assert not found(model, tokens)


def test_a_post_norm_transformer_is_told_from_its_pre_norm_twin(images):
    post, pre = (
        skipscope.diagnose(he(RowTransformer(32, first)), images, predict=False) for first in (False, True)
    )
    assert post.findings[0].code == "token_collapse"
    assert post.verdict == "failing"
    assert "token_collapse" not in [finding.code for finding in pre.findings]


def test_a_curve_that_slopes_at_the_last_layer_is_not_flagged(images, labels):
    model = he(plain(4))
    nn.init.normal_(model[-1].weight, std=1e-3)
    diagnosis = skipscope.diagnose(model, images, labels=labels, predict=False)
    assert diagnosis.measured[-1].grad_rms > 100 * diagnosis.measured[-2].grad_rms
    assert not diagnosis.findings


def test_an_overflow_names_its_layer_and_nothing_else(images):
    diagnosis = skipscope.diagnose(filled(plain(60), nn.init.normal_), images, predict=False)
    first = next(row for row in diagnosis.measured if not row.finite)
    assert [(finding.code, finding.layer) for finding in diagnosis.findings] == [("overflow", first.name)]


def test_a_nan_weight_is_named(images):
    model = plain(3)
    model[3].weight.data[0, 0] = math.nan
    assert "3.weight" in found(model, images)["overflow"].message


def test_a_nan_gradient_is_found(images):
    model = classifier(nn.ReLU(), Apply(torch.sqrt))
    assert found(model, images)["exploding_gradients"].severity == "failing"


@pytest.mark.parametrize("form", ["transform", "carry", "fused"])
def test_gates_are_read_in_either_convention(form, images):
    model = stack(Gated, 30, 64, activation="relu", form=form)
    for closed, expected in ((-2, ["open_gates"]), (4, [])):
        for layer in model[2:-1]:
            layer.close(closed)
        assert list(found(model, images)) == expected


def test_a_few_open_gates_do_no_harm(images):
    assert not found(classifier(Highway(0.0), Highway(0.0)), images)


@pytest.mark.parametrize(
    ("code", "build"),
    [
        ("vanishing_activations", lambda: filled(plain(12), lambda w: nn.init.normal_(w, std=0.02))),
        ("saturated_units", lambda: filled(plain(12, nn.Tanh), nn.init.normal_)),
        ("dropout_noise", lambda: he(plain(12, lambda: nn.Sequential(nn.ReLU(), nn.Dropout(0.5))))),
        ("rank_collapse", lambda: he(dense(20, 48, "gelu", None, dropout=0, taper=1))),
        ("vanishing_gradients", lambda: classifier(nn.ReLU(), Apply(lambda x: x.detach() + 1e-30 * x))),
    ],
)
def test_a_fault_of_depth_is_found(code, build, images):
    assert code in found(build(), images)


def test_a_shallow_network_is_not_called_deep(images):
    model = nn.Sequential(
        nn.Flatten(), skipscope.create_model("mlp-2", in_features=images[0].numel(), width=6)
    )
    finding = found(model, images)["rank_collapse"]
    assert "too narrow" in finding.message
    assert "fewer" not in finding.remedy


def test_unscaled_inputs_are_blamed_and_not_the_weights(images):
    findings = found(he(plain(4)), images * 255)
    assert list(findings) == ["input_scale"]
    assert "Standardise the inputs" in findings["input_scale"].remedy


@pytest.mark.parametrize("name", ["highway", "carry_gate", "lerp", "fused_gate"])
def test_open_gates_are_found_however_they_are_written(name):
    diagnosis = skipscope.diagnose(networks.SICK[name](), torch.randn(64, 64), predict=False)
    assert diagnosis.findings[0].code == "open_gates"

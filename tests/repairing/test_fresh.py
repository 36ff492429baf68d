"""Only weights that are shown to be fresh are replaced."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import skipscope
from skipscope.initialisation.initial_values import initial_pattern
from tests.repairing import networks
from tests.repairing.networks import SICK, Block, batch, digits, train
from tests.repairing.population import INITIALISERS, Case, rise_in_loss, task
from tests.repairing.test_safety import differing, state

RECOGNISED = {
    **{name: each for name, each in INITIALISERS.items() if name != "truncated"},
    "default": lambda weight: None,
    "scaled": lambda weight: weight.mul_(0.37),
    "with_gain": lambda weight: nn.init.xavier_uniform_(weight, 5 / 3),
    "by_hand": lambda weight: weight.copy_(0.3 * torch.randn_like(weight)),
    "identity": nn.init.eye_,
    "constant": lambda weight: nn.init.constant_(weight, 0.01),
}


@pytest.mark.parametrize("name", RECOGNISED)
@torch.no_grad()
def test_an_initialiser_is_recognised_until_the_smallest_update(name):
    weight = nn.Linear(37, 29).weight
    RECOGNISED[name](weight)
    for each in weight, weight.double():
        assert initial_pattern(each, [each]).bits > 50
    weight += 1e-4 * weight.abs().mean() * (torch.rand_like(weight) - 0.5)
    assert initial_pattern(weight, [weight]) is None


@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
def test_complex_weights_are_recognised(draw):
    weight = draw(30, 30, dtype=torch.cfloat) / 900
    assert initial_pattern(weight, [weight]).bits > 50


@pytest.mark.parametrize("step", [2**-9, 1e-3, 1e-5])
def test_quantised_weights_are_not_taken_for_a_uniform_draw(step):
    weight = ((torch.rand(40, 40) - 0.5) / step).round() * step
    assert initial_pattern(weight, [weight]) is None


@pytest.mark.parametrize("index", [*range(30), 304, 586, 1069, 1118])
def test_a_default_repair_never_raises_the_loss_of_a_trained_network(index):
    case = Case.at(index, steps=(50, 50, 150))
    model = case.trained()
    assert max(rise_in_loss(case, model, labelled) for labelled in (False, True)) <= 1e-5  # rounding


@pytest.mark.parametrize("labelled", [False, True])
def test_a_narrow_regressor_with_large_outputs_is_kept(labelled):
    inputs = torch.randn(64, 4)
    targets = 100 * (2 * inputs[:, :1] + inputs[:, 1:2].abs()) + 200
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=True)
    for _ in range(300):
        optimizer.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    old = state(model)
    result = skipscope.repair(model, inputs, **({"labels": targets, "loss": F.mse_loss} if labelled else {}))
    assert result.before.verdict != "healthy" and not differing(model, old)
    assert "4.weight may be trained" in " ".join(result.advice)


@pytest.mark.parametrize("labelled", [False, True])
def test_a_tiny_head_that_was_trained_alone_is_kept(labelled):
    case = Case(620, "large", "dense", 12, 2, nn.SiLU, None, "he", None, 0, 150, "body", "state_dict")
    model = case.trained()
    old = state(model)
    result = skipscope.repair(model, **case.arguments(model, labelled))
    assert not differing(model, old) and "2.weight may be trained: it has too few" in result.advice[0]


def test_labels_can_show_that_a_tiny_head_is_not_worth_keeping():
    case = Case(0, "small", "dense", 12, 6, nn.SiLU, None, "unit", None, 0, 0, None, None)
    model = case.build()
    torch.manual_seed(1)  # so that its numbers cannot be drawn again
    assert "give labels" in skipscope.repair(model, **case.arguments(model, False)).advice[0]
    assert skipscope.repair(model, **case.arguments(model, True)).after.verdict == "healthy"


def test_the_slow_start_of_a_zero_head_is_not_blamed_on_the_architecture():
    model = Case(166, "plain", "dense", 8, 10, nn.ReLU, None, "small", "normal", 0, 0, None, None).build()
    torch.manual_seed(1)  # so that its numbers cannot be drawn again
    (advice,) = skipscope.repair(model, digits()[0][:64]).advice
    assert advice.startswith("The new head is zero")


def test_a_stuck_network_is_kept_after_three_small_steps_until_it_is_given_up():
    model = SICK["relu"]()
    train(model, 3, torch.optim.SGD(model.parameters(), 1e-4))
    old = state(model)
    result = skipscope.repair(model, batch())
    assert not differing(model, old) and "overwrite_trained" in result.advice[0]
    assert skipscope.repair(model, batch(), overwrite_trained=True).after.verdict == "healthy"


def test_a_dead_network_keeps_the_mean_that_it_has_learned():
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1))
    nn.init.constant_(model[0].bias, -50)
    model[2].bias.data += math.pi / 10  # no other parameter gets a gradient
    outputs = model(batch())
    assert skipscope.repair(model, batch()).applied
    assert torch.equal(model(batch()), outputs)
    assert model[:2](batch()).std() > 0.1


def test_a_narrow_backbone_and_its_statistics_are_kept_under_a_sick_top():
    backbone = nn.Sequential(nn.Linear(64, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 10))
    train(backbone, 50, torch.optim.SGD(backbone.parameters(), 1e-3))
    model = nn.Sequential(backbone[:-1], nn.Linear(6, 64), SICK["relu"]()).train()
    old, loss = state(model), F.cross_entropy(copy.deepcopy(model)(batch()), digits()[1][:48])
    result = skipscope.repair(model, batch())
    assert result.applied and not any(key.startswith("0.") for key in differing(model, old))
    assert "0.1.weight may be trained" in result.advice[0]
    assert F.cross_entropy(model(batch()), digits()[1][:48]).item() == pytest.approx(loss.item(), abs=1e-4)


def test_a_fresh_branch_beside_a_trained_network_is_kept_with_it():
    trained = networks.of_widths(8)
    train(trained, 50)
    model = Block(lambda x, f, g: f(x) + g(x), trained, networks.loud(SICK["relu"]()))
    result = skipscope.repair(model, batch())
    assert result.before.verdict == "failing" and not result.applied


@pytest.mark.parametrize("has_norms", [False, True])
def test_weights_from_another_generator_are_vouched_for_by_untouched_biases_and_norms(has_norms):
    def layer(inputs):
        linear = nn.Linear(inputs, 32, bias=not has_norms)
        linear.weight.data = 0.05 * torch.randn(32, inputs, dtype=torch.float64).float()
        return nn.Sequential(linear, nn.BatchNorm1d(32) if has_norms else nn.Identity(), nn.ReLU())

    model = nn.Sequential(layer(64), *(layer(32) for _ in range(30)), nn.Linear(32, 10))
    old = state(model)
    assert skipscope.repair(model, batch()).after.verdict == "healthy"
    assert {f"{index}.0.weight" for index in range(31)} <= set(differing(model, old))


@pytest.mark.parametrize("biases", ["default", "zero", "normal", None])
@pytest.mark.parametrize("weights", ["small", "uniform"])
def test_a_fresh_narrow_regressor_is_repaired_whatever_its_initialiser(weights, biases):
    case = Case(0, "plain", "dense", 8, 10, nn.Tanh, None, weights, biases, 0, 0, None, "safetensors")
    model = case.restored(case.build())
    assert skipscope.repair(model, batch()).applied
    case.train(model, torch.optim.Adam(model.parameters(), 3e-3, fused=True), 60)
    assert case.loss(model) < 0.5 * task("plain")[1].var()

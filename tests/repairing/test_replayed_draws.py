"""A model that shows no pattern is fresh if all its numbers can be drawn again."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import skipscope
from skipscope.initialisation.replayed_draws import are_initial_draws
from tests.repairing.population import Case, rise_in_loss


def fresh(case: Case) -> nn.Module:
    return case.restored(case.build())


@pytest.mark.parametrize("index", [18, 25, 254, 288, 441, 34, 307])
def test_fresh_networks_in_half_precision_and_narrow_grus_are_cured(index: int) -> None:
    model = fresh(case := Case.at(index))
    result = skipscope.repair(model, **case.arguments(model, False))
    assert (result.before.verdict, result.after.verdict) == ("failing", "healthy")


@pytest.mark.parametrize("stored", [None, "float16", "bfloat16"])
@pytest.mark.parametrize("weights", ["default", "he", "xavier"])
def test_one_changed_number_in_any_parameter_is_noticed(weights: str, stored: str | None) -> None:
    model = fresh(Case(0, "plain", "dense", 6, 2, nn.ReLU, None, weights, "default", 0, 0, None, stored))
    assert are_initial_draws(model.parameters())
    for parameter in model.parameters():
        old = parameter.data.clone()
        parameter.data.view(-1)[-1] *= 1.03
        assert not are_initial_draws(model.parameters())
        parameter.data.copy_(old)


def test_the_draws_are_found_among_others_until_a_new_seed_is_set() -> None:
    torch.randn(100_001)
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1)).bfloat16()
    torch.rand(77)
    state = torch.get_rng_state()
    assert are_initial_draws(model.parameters()) and torch.equal(state, torch.get_rng_state())
    torch.manual_seed(torch.initial_seed() + 1)
    assert not are_initial_draws(model.parameters())


def test_a_trained_backbone_under_a_zero_head_is_not_fresh_although_its_output_is_constant() -> None:
    model = replace(Case.at(18, steps=(50,)), depth=2, optimizer=1).trained()
    nn.init.zeros_(model[-1].weight)
    nn.init.zeros_(model[-1].bias)
    assert not are_initial_draws(model.parameters())


@pytest.mark.parametrize("index", [119, 1527])
def test_the_mean_output_is_kept_where_half_precision_has_rounded_the_training_away(index: int) -> None:
    case = replace(Case.at(index, steps=(50,)), stored="bfloat16")
    assert rise_in_loss(case, case.trained(), labelled=False) < 1e-3  # the rounding of the mean


def test_the_weights_are_kept_where_a_zero_head_would_be_worse_than_they_are() -> None:
    model = fresh(case := Case.at(96))
    result = skipscope.repair(model, **case.arguments(model, False))
    assert (result.applied, result.after.verdict) == (
        False,
        "at_risk",
    ) and "overwrite_trained" in result.advice[0]
    assert all(map(torch.equal, model.parameters(), fresh(case).parameters()))

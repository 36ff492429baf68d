"""Every rule, against sampled networks."""

from functools import cache

import numpy as np
import pytest
import torch

from skipscope import measure, predict
from skipscope.capture import Batch, preserved, record
from skipscope.graph import ops
from skipscope.theory.registry import RULES
from tests.theory.cases import CASES

SEEDS = 8
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:Implicit dimension choice")


def table(profile):
    return [(row.angle, row.rms, row.grad_rms) for row in profile.layers]


def built(build, seed):
    torch.manual_seed(seed)
    return build()


def assert_agrees(build, inputs, degrees, factor, **options):
    """Within the stated allowance plus four standard errors."""
    models = [built(build, seed) for seed in range(SEEDS)]
    profiles = [predict(model, inputs, **options) for model in models[:2]]
    measured = [measure(model, inputs, seed=seed) for seed, model in enumerate(models)]
    assert [row.name for row in profiles[0].layers] == [row.name for row in measured[0].layers]
    assert {row.source for row in profiles[0].layers} <= {"exact", "approximate"}

    predicted, sampled = (
        np.mean([table(each) for each in profiles], 0),
        np.array([table(each) for each in measured]),
    )
    error = 4 * sampled.std(0, ddof=1) / SEEDS**0.5
    allowed = (factor - 1) * sampled.mean(0)
    allowed[:, 0] = np.radians(degrees)
    np.testing.assert_array_less(abs(predicted - sampled.mean(0)), error + allowed + 1e-12)
    return profiles[0]


@pytest.mark.parametrize("name", CASES)
def test_rule_agrees_with_sampled_networks(name):
    case = CASES[name]
    assert not assert_agrees(case.build, case.inputs, case.degrees, case.factor).notes


@cache
def operators_tested():
    found = set()
    for case in CASES.values():
        with preserved(model := case.build()):
            found |= {
                node.op for node in record(model, Batch.of(case.inputs)).nodes if node.outputs[0].weighted
            }
    return found


def test_no_rule_is_without_a_case():
    copies = ops.COPIES - {"detach", "data"}  # one rule; those that change nothing here leave no node
    assert copies & operators_tested()
    assert set(RULES) - operators_tested() - copies == set()

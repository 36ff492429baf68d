"""A user's rule, written with operators that have rules, gives what the operators themselves give."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import skipscope
from skipscope.theory.registry import RULES
from tests.measurement.reference import Net


@pytest.fixture(autouse=True)
def own_rules():
    with mock.patch.dict(RULES):
        yield


def dense(x, weight):
    return F.linear(x, weight).relu()


def gated(x, weight):
    content, gate = (x @ torch.cat([weight, weight.flip(0)]).T).chunk(2, -1)
    return content * torch.sigmoid(gate) / 2


def transposed(x, weight):
    return torch.tanh(x.reshape(-1, x.size(-1)) @ weight.T).view(*x.shape)


def scan(x, weight):
    states = [x[:, 0]]
    for step in x.unbind(1)[1:]:
        states.append(0.5 * states[-1] + step)
    return F.linear(torch.stack(states, dim=1), weight)


def attention(x, weight):
    return (x @ x.mT / 4).softmax(-1) @ F.linear(x, weight)


def as_operator(function):
    @torch.library.custom_op(f"skipscope_tests::{function.__name__}", mutates_args=())
    def operator(x: Tensor, weight: Tensor) -> Tensor:
        return function(x, weight)

    return operator


OPERATORS = {function: as_operator(function) for function in (dense, gated, transposed, scan, attention)}


def network(layer, first=False):
    torch.manual_seed(0)
    stem = nn.Identity() if first else nn.Linear(16, 16)
    parts = {"stem": stem, "weight": nn.Parameter(torch.randn(16, 16) / 4), "head": nn.Linear(16, 2)}
    return Net(lambda m, x: m.head(layer(m.stem(x), m.weight).mean(1)), **parts)


X = torch.randn(6, 3, 16, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("function", "first"), [*((each, False) for each in OPERATORS), (dense, True)])
def test_a_prediction_equals_that_of_the_decomposed_model(function, first):
    opaque = network(OPERATORS[function], first)
    assert "measured" in {row.source for row in skipscope.predict(opaque, X).layers}
    skipscope.rule(OPERATORS[function], exact=True)(function)
    found, expected = (skipscope.predict(model, X).layers[-1] for model in (opaque, network(function, first)))
    assert found.source == expected.source
    assert (found.angle, found.rms) == pytest.approx((expected.angle, expected.rms), rel=1e-6)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("function", [dense, transposed])
def test_the_ntk_counts_the_weights_inside_a_rule(function, first):
    skipscope.rule(OPERATORS[function], exact=True)(function)
    found, expected = (
        skipscope.kernel(network(layer, first), X, kind="ntk") for layer in (OPERATORS[function], function)
    )
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


def test_a_rule_that_calls_its_own_operator_is_told_so():
    skipscope.rule(torch.nan_to_num)(lambda input: input.nan_to_num())
    with pytest.raises(skipscope.UnsupportedError, match="calls the operator itself"):
        skipscope.kernel(network(lambda x, weight: x.nan_to_num()), X)


class Custom(torch.autograd.Function):
    pass


@pytest.mark.parametrize(
    "operator",
    [scan.__call__, lambda x: x, nn.GELU, nn.GELU(), Custom.apply, Tensor.size, torch.zeros_like, "gleu", 3],
)
def test_a_rule_that_could_never_fire_is_refused(operator):
    with pytest.raises(skipscope.InputError, match="never be used"):
        skipscope.rule(operator)


@pytest.mark.parametrize(
    "operator",
    [
        F.hardsigmoid,
        F.normalize,
        Tensor.cumsum,
        torch.fft.fft,
        torch.ops.aten.sinc.default,
        "sinc",
        torch.lstm,
    ],
)
def test_every_spelling_of_an_operator_is_taken(operator):
    skipscope.rule(operator)(dense)
    assert [each.function for each in RULES.values()].count(dense) == 1

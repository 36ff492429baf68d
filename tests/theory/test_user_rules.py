"""A user's rule, written with operators that have rules, gives what the operators themselves give."""

from unittest import mock

import numpy as np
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


def scaled(x, weight):
    return F.linear(x, 2 * weight.tanh()) * weight[0].exp() + torch.zeros_like(weight)[0]


def halves(x, weight):
    first, second = weight.chunk(2)
    return torch.cat([F.linear(x, first).relu(), F.linear(x, second)], -1)


def symbols(x, weight):
    return F.linear(abs(x) + 1 / (1 + 2**x) + x * (x > 0) - x * (x <= -1), weight)


def masked(x, weight):
    mask = x >= 0
    return F.linear(mask.float() + torch.where(mask, x, 0.1 * x), weight)


def shapes(x, weight):
    assert x.device.type == "cpu"
    (x,) = x.to(x.device).split(16, -1)
    total = torch.zeros_like(x)
    total += F.linear(x, weight.type_as(x)).type_as(x)
    return total.reshape(len(x), 3, -1) + x.new_ones(16)


def pooled(x, weight):
    return F.linear(x, weight).max(1, keepdim=True).values.expand_as(x) + 0


def scaled_attention(x, weight):
    return (0.25 * (x @ x.mT) + 1).softmax(-1) @ F.linear(x, weight)


def twice(x, weight):
    return F.linear(F.linear(x, weight).relu(), 2 * weight.T)


def as_operator(function):
    @torch.library.custom_op(f"skipscope_tests::{function.__name__}", mutates_args=())
    def operator(x: Tensor, weight: Tensor) -> Tensor:
        return function(x, weight)

    return operator


LAYERS = [dense, gated, transposed, scan, attention, scaled, halves, symbols, masked, shapes]
LAYERS += [pooled, scaled_attention]
OPERATORS = {function: as_operator(function) for function in (*LAYERS, twice)}


def network(layer, first=False):
    torch.manual_seed(0)
    stem = nn.Identity() if first else nn.Linear(16, 16)
    parts = {"stem": stem, "weight": nn.Parameter(torch.randn(16, 16) / 4), "head": nn.Linear(16, 2)}
    return Net(lambda m, x: m.head(layer(m.stem(x), m.weight).mean(1)), **parts)


X = torch.randn(6, 3, 16, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("function", "first"), [*((each, False) for each in LAYERS), (dense, True)])
def test_a_prediction_equals_that_of_the_decomposed_model(function, first):
    opaque = network(OPERATORS[function], first)
    assert "measured" in {row.source for row in skipscope.predict(opaque, X).layers}
    skipscope.rule(OPERATORS[function], exact=True)(function)
    found, expected = (skipscope.predict(model, X).layers[-1] for model in (opaque, network(function, first)))
    assert found.source == expected.source
    assert (found.angle, found.rms) == pytest.approx((expected.angle, expected.rms), rel=1e-6)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("function", [dense, transposed, scaled, halves, shapes])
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


def test_a_weight_that_a_rule_uses_twice_gets_a_note_and_no_kernel():
    for function in (twice, halves):
        skipscope.rule(OPERATORS[function], exact=True)(function)
    assert not skipscope.predict(network(OPERATORS[halves]), X).notes
    assert "same weights" in skipscope.predict(network(OPERATORS[twice]), X).notes[0]
    with pytest.raises(skipscope.UnsupportedError, match="same weights"):
        skipscope.kernel(network(OPERATORS[twice]), X)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.relu_(),
        lambda x: x.mul_(2),
        lambda x: F.relu(x, inplace=True),
        lambda x: torch.tanh(x, out=x),
        lambda x: x.__setitem__((..., 0), 0),
    ],
)
def test_a_rule_cannot_write_to_a_signal(write):
    skipscope.rule(torch.nan_to_num)(lambda input: [write(input), input][1])
    with pytest.raises(skipscope.UnsupportedError, match="in place"):
        skipscope.kernel(network(lambda x, weight: x.nan_to_num()), X)


def test_a_comparison_without_a_rule_is_refused():
    skipscope.rule(torch.nan_to_num)(lambda input: input * (input != 0))
    with pytest.raises(skipscope.UnsupportedError, match="none is registered"):
        skipscope.kernel(network(lambda x, weight: x.nan_to_num()), X)


@pytest.mark.parametrize(
    ("layer", "same"),
    [
        (lambda x, w: x / w[0].exp(), lambda x, w: x * (1 / w[0].exp())),
        (lambda x, w: torch.add(x, w[0], alpha=2), lambda x, w: (x / 2 + w[0]) * 2),
    ],
)
def test_the_ntk_counts_a_parameter_that_a_built_in_rule_rescales(layer, same):
    found, expected = (skipscope.kernel(network(each), X, kind="ntk") for each in (layer, same))
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)


def tanh(x):
    return x


class Custom(torch.autograd.Function):
    pass


@pytest.mark.parametrize(
    "operator",
    [scan.__call__, lambda x: x, nn.GELU, nn.GELU(), Custom.apply, Tensor.size, torch.zeros_like, "gleu", 3],
)
def test_a_rule_that_could_never_fire_is_refused(operator):
    with pytest.raises(skipscope.InputError, match="never be used"):
        skipscope.rule(operator)


@pytest.mark.parametrize("operator", [tanh, np.tanh, abs, F.multi_head_attention_forward])
def test_the_name_of_an_operator_does_not_make_a_function_one(operator):
    test_a_rule_that_could_never_fire_is_refused(operator)


@pytest.mark.parametrize("spelling", ["clip", "clamp_", "__clamp__", torch.clip, Tensor.clamp_])
def test_a_rule_is_filed_under_the_name_that_is_recorded(spelling):
    skipscope.rule(spelling)(dense)
    assert RULES["clamp"].function is dense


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
        torch.ops.aten.sinc,
        Tensor.mT.__get__,
        F.scaled_dot_product_attention,
    ],
)
def test_every_spelling_of_an_operator_is_taken(operator):
    skipscope.rule(operator)(dense)
    assert [each.function for each in RULES.values()].count(dense) == 1

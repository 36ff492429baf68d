"""However a weight layer is written, it is measured, diagnosed and repaired as `F.linear` is."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import skipscope
from skipscope.capture import Batch, preserved, record
from skipscope.graph.layers import WEIGHT_OPS, WeightLayer
from tests.measurement.reference import Net

X = torch.randn(32, 5, 16, generator=torch.Generator().manual_seed(0))


def stack(product):
    """Thirty ReLU layers that collapse."""
    torch.manual_seed(0)

    def layer():
        return Net(lambda m, x: (product(x, m.a.weight) + m.a.bias).relu(), a=nn.Linear(16, 16))

    return nn.Sequential(*(layer() for _ in range(30)), nn.Flatten(), nn.Linear(80, 10))


def assert_treated_as_linear(product):
    model, twin = stack(product), stack(F.linear)
    found, expected = (skipscope.repair(each, X) for each in (model, twin))
    assert (found.before.verdict, found.after.verdict) == ("failing", "healthy")
    assert found.before.findings[0].code == expected.before.findings[0].code
    assert "of 31)" in found.before.findings[0].message
    for row, other in zip(found.before.measured.layers, expected.before.measured.layers, strict=True):
        assert row.dead == other.dead
        assert row.channel_mean == pytest.approx(other.channel_mean, rel=1e-4)
    assert found.changes == expected.changes
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "product",
    [
        lambda x, weight: x @ weight.T,
        lambda x, weight: torch.einsum("bti,oi->bto", x, weight),
        lambda x, weight: torch.einsum("io, ...i -> ...o", [weight.T, x]),
        lambda x, weight: torch.einsum("...i,oi", x, weight),
    ],
)
def test_every_spelling_of_a_linear_layer(product):
    assert_treated_as_linear(product)


def test_a_weight_on_the_left_is_repaired():
    torch.manual_seed(0)
    layers = [
        Net(lambda m, x: (m.weight @ x).tanh(), weight=nn.Parameter(torch.randn(16, 16))) for _ in range(30)
    ]
    result = skipscope.repair(nn.Sequential(*layers, nn.Flatten(), nn.Linear(80, 10)), X.mT)
    assert (result.before.verdict, result.after.verdict) == ("failing", "healthy")


def test_one_entry_teaches_all_analyses_a_new_operator(monkeypatch):
    unknown = skipscope.repair(stack(torch.inner), X)
    assert unknown.after.verdict != "healthy"
    assert "as inner uses 0.a.weight, so 30 kept" in unknown.advice[-1]
    monkeypatch.setitem(WEIGHT_OPS, "inner", lambda node: WeightLayer(*node.inputs))
    assert_treated_as_linear(torch.inner)


@pytest.mark.parametrize(
    ("equation", "axis", "transposed"),
    [
        ("bit,oi->bot", -2, False),
        ("bi...,io->bo...", -2, True),
        ("bti,oi->bot", None, False),
        ("bti,ti->bt", None, False),
    ],
)
def test_where_an_einsum_has_its_channels(equation, axis, transposed):
    model = Net(lambda m, x: torch.einsum(equation, x, m.weight), weight=nn.Parameter(torch.randn(4, 4)))
    with preserved(model):
        node = record(model, Batch.of(torch.randn(3, 4, 4))).rows[0]
    layer = WEIGHT_OPS[node.op](node)
    assert layer == replace(layer, axis=axis, transposed=transposed)


def test_a_node_has_the_same_key_in_every_pass():
    model = nn.Sequential(stack(F.linear), nn.BatchNorm1d(10), *[nn.Linear(10, 10), nn.ReLU(True)] * 2)
    with preserved(model):
        first, second = (record(model, Batch.of(X[:count]), grad=count > 4) for count in (4, 8))
    keys = [node.key for node in first.nodes]
    assert keys == [node.key for node in second.nodes]
    assert len(set(keys)) == len(keys)

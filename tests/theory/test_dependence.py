"""Operands that depend on each other: the prediction is right, or it does not claim to be exact."""

from math import radians

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from skipscope import UnsupportedError, kernel, measure, predict
from skipscope.kernels.fused.expressions import NotFusedError
from skipscope.kernels.tile_plan import TilePlan
from tests.theory.cases import Table, Wired, dense, smooth

WIDTH, HALF = 1024, 512
X = smooth(6, 12, 4).mT
MASK = torch.arange(WIDTH) % 2

SOLVED = {
    "gate and its mirror": lambda a, b, g: a.sigmoid() * b + (-a).sigmoid() * b,
    "gate by tanh": lambda a, b, g: a.sigmoid() * b + (0.5 - 0.5 * (a / 2).tanh()) * b * 2,
    "gate made twice": lambda a, b, g: a.sigmoid() * b + (1 - a.sigmoid()) * b,
    "dropout beside its input": lambda a, b, g: a + F.dropout(a, 0.3),
    "stack of copies": lambda a, b, g: torch.stack([a, a], 1).sum(1),
    "mean as a token": lambda a, b, g: torch.cat([a.mean(1, True), a], 1).mean(1),
    "halves swapped": lambda a, b, g: a + torch.cat(a.chunk(2, -1)[::-1], -1),
}
MEASURED = {
    "two activations": lambda a, b, g: a.relu() * b - (-a).relu() * b,
    "activation of a sum": lambda a, b, g: a + (a + b).relu(),
    "factor twice": lambda a, b, g: a * (a + b),
    "norm beside its input": lambda a, b, g: a + F.layer_norm(a, (WIDTH,)),
    "slice twice": lambda a, b, g: (a[..., :HALF] + a[..., :HALF]).repeat(1, 1, 2),
    "halves put back": lambda a, b, g: a + torch.cat(a.chunk(2, -1), -1),
    "half repeated": lambda a, b, g: a * a[..., :HALF].repeat(1, 1, 2),
    "rolled twice": lambda a, b, g: a + a.roll(1, -1) + a.roll(1, -1),
    "token shift": lambda a, b, g: a - F.pad(a, (0, 0, 1, -1)),
    "stack of functions": lambda a, b, g: torch.stack([a, a.relu()], 1).sum(1),
    "sum over copied units": lambda a, b, g: torch.cat([a, a], -1).unflatten(-1, (2, -1)).sum(-2),
    "learned gate": lambda a, b, g: a * g + a * (1 - g),
    "mask and its complement": lambda a, b, g: a * MASK + a * (1 - MASK),
    "maximum and minimum": lambda a, b, g: torch.maximum(a, b) + torch.minimum(a, b),
    "queries as keys": lambda a, b, g: F.scaled_dot_product_attention(a, a, b),
}


def block(wiring):
    def forward(x, a, b, gain, head):
        return head(wiring(a(x), b(x), gain.weight))

    stems = (dense(12, WIDTH, bias=0.5, gain=1.5) for _ in range(2))
    return Wired(forward, *stems, Table(WIDTH, mean=0.5), dense(WIDTH, WIDTH))


@pytest.mark.parametrize("name", SOLVED | MEASURED)
def test_the_result_is_right(name):
    model = block((SOLVED | MEASURED)[name])
    predicted, measured = predict(model, X)[-1], measure(model, X)[-1]
    assert predicted.source == ("exact" if name in SOLVED else "resumed")
    assert predicted.rms == pytest.approx(measured.rms, rel=0.08)
    assert predicted.angle == pytest.approx(measured.angle, abs=radians(3))


def test_inputs_that_are_added_twice_are_not_independent():
    model = Wired(lambda x, a, b: b(a(x) + x + b.bias + x), dense(), dense())
    assert predict(model, smooth(6, 192))[-1].source == "resumed"


def test_a_dot_product_keeps_its_spread():
    model = block(lambda a, b, g: g * b * ((a - 0.5) * a.roll(1, -1)).sum(-1, True) + a)
    assert predict(model, X)[-1].rms > 10 * predict(model, X)[0].rms


@pytest.mark.parametrize(
    "wiring",
    [
        lambda a, b, g: (a * b).tanh(),
        lambda a, b, g: F.dropout(a).tanh(),
        lambda a, b, g: (a.relu() - b).relu(),
    ],
)
def test_an_activation_of_what_is_not_gaussian_is_approximate(wiring):
    assert predict(block(wiring), X)[-1].source == "approximate"


def test_a_mean_over_all_units_that_they_then_share_is_approximate():
    shared = block(lambda a, b, g: (8 * a.mean(-1, keepdim=True)).expand_as(b) + b)
    assert predict(shared, X)[-1].source == "approximate"


def test_a_weight_is_recognised_in_its_transpose():
    model = Wired(lambda x, a, b: F.linear(b(a(x)), b.weight.T), dense(12), dense())
    assert predict(model, X).unreliable_from == "linear"


@pytest.mark.parametrize("after", [nn.Sigmoid(), nn.MaxPool1d(2)])
def test_the_gradient_reaches_an_activation_that_a_later_function_goes_around(after):
    def forward(x, stem, first, second, head):
        h = first(stem(x))
        return second(h).mean(2) + head(h).mean(2)

    model = Wired(forward, nn.Conv1d(4, 512, 1), nn.ReLU(), after, nn.Conv1d(512, 512, 1))
    model.layers[3].weight.data *= 0.2
    predicted, measured = (each(model, X)["layers.1"] for each in (predict, measure))
    assert predicted.grad_rms == pytest.approx(measured.grad_rms, rel=0.2)


def test_no_kernel_takes_dependent_terms_as_independent():
    inputs = smooth(6, 12)
    model = Wired(lambda x, a, b, c: c((h := a(x)) + (h + b(x)).relu()), dense(12), dense(12), dense())
    with pytest.raises(NotFusedError):
        TilePlan(model, inputs, fused=True)
    with pytest.raises(UnsupportedError, match="different functions of one signal"):
        kernel(model, inputs)


def test_the_kernel_of_a_gate_does_not_depend_on_its_spelling():
    def kernel_with(complement):
        torch.manual_seed(0)

        def forward(x, a, b, c):
            z, h = a(x), b(x)
            return c(z.sigmoid() * h + complement(z) * h)

        return kernel(Wired(forward, dense(12), dense(12), dense()), smooth(6, 12), kind="ntk")

    torch.testing.assert_close(kernel_with(lambda z: (-z).sigmoid()), kernel_with(lambda z: 1 - z.sigmoid()))


def test_complex_weights_are_measured():
    def forward(x, stem, spectral, head):
        return head(spectral(stem(x).to(torch.cfloat)).abs())

    model = Wired(forward, dense(12), nn.Linear(192, 192, dtype=torch.cfloat), dense())
    predicted, measured = predict(model, X), measure(model, X)
    assert "complex numbers" in predicted.notes[0] and predicted[-1].source == "resumed"
    assert predicted[-1].angle == pytest.approx(measured[-1].angle, abs=radians(4))


def test_tables_of_each_inputs_own_positions_do_not_tie_queries_to_keys():
    def forward(ids, embedding, projection):
        table = (ids.cumsum(1)[..., None] * torch.linspace(0, 1, 256)).cos()
        q, k, v = projection(embedding(ids)).chunk(3, -1)
        return F.scaled_dot_product_attention(q * table, k * table, v)

    model = Wired(forward, nn.Embedding(9, 256), dense(256, 768))
    assert predict(model, torch.randint(9, (6, 5)))[-1].source == "approximate"

"""Published and independently computed figures."""

from math import acos, cos, degrees, pi, sin

import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad
from sklearn.datasets import load_digits
from torch import nn

from skipscope import InputError, create_model, critical_point, depth_scales, measure, predict
from skipscope.measurement import mean_angle
from skipscope.theory.gaussian.pairs import all_pairs
from skipscope.theory.gaussian.series import SeriesMoments

ORTHOGONAL = 2 * torch.eye(4, dtype=torch.float64)[:2]


def exact(fan_in, fan_out, var):
    """A layer whose weights have exactly this mean square, times fan_in."""
    layer = nn.Linear(fan_in, fan_out, bias=False, dtype=torch.float64)
    layer.weight.data *= (var / fan_in / layer.weight.data.square().mean()).sqrt()
    return layer


class Deep(nn.Module):
    """One small block, called `depth` times. Theory takes each call's weights to be fresh."""

    def __init__(self, depth, residual):
        super().__init__()
        self.depth, self.residual = depth, residual
        self.stem, self.first, self.second = exact(4, 4, 1), exact(4, 4, 2), exact(4, 4, 1)

    def forward(self, x):
        x = self.stem(x) if self.residual else x
        for _ in range(self.depth):
            branch = F.linear(x, self.first.weight).relu()
            x = x + F.linear(branch, self.second.weight) if self.residual else branch
        return x


def digits(count):
    x = torch.tensor(load_digits().data[:count]).float()
    return (x - x.mean(0)) / (x - x.mean(0)).std()


@pytest.mark.parametrize(
    ("op", "angles"),
    [
        ("relu", [1.24685, 0.51247, 0.08460, 0.00929, 0.00094]),
        ("add", [1.41096, 0.78476, 0.16084, 0.01847, 0.00188]),
    ],
)
def test_angle_to_depth_10000(op, angles):
    rows = [row for row in predict(Deep(10_000, op == "add"), ORTHOGONAL).layers if row.op == op]
    assert [rows[depth - 1].angle for depth in (1, 10, 100, 1000, 10_000)] == pytest.approx(angles, abs=6e-6)
    doublings = 10_000 * np.log10(2) / 2 if op == "add" else 0
    assert rows[-1].log10_rms == pytest.approx(doublings, abs=1e-6)
    assert np.isfinite(rows[0].log10_grad_rms)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_tiny_angle_against_mpmath(activation):
    model = nn.Sequential(*(each for _ in range(3) for each in (exact(4, 4, 2), activation())))
    inputs = 2 * torch.tensor([[1, 0, 0, 0], [cos(1e-8), sin(1e-8), 0, 0]], dtype=torch.float64)
    with mpmath.workdps(40):
        angle, var = mpmath.mpf("1e-8"), mpmath.mpf(2)
        for _ in range(3):
            if activation is nn.ReLU:
                angle = mpmath.acos((mpmath.sin(angle) + (mpmath.pi - angle) * mpmath.cos(angle)) / mpmath.pi)
                continue
            power, steepness = (
                mpmath.quad(lambda x, f=f, var=var: f(x) * mpmath.npdf(x, 0, var**0.5), [-20, 0, 20])
                for f in (lambda x: mpmath.tanh(x) ** 2, lambda x: mpmath.sech(x) ** 4)
            )
            angle, var = angle * mpmath.sqrt(var * steepness / power), 2 * power
    assert predict(model, inputs).layers[-1].angle == pytest.approx(float(angle), rel=1e-4)


def pair_integral(function, deviation, correlation):
    """E[f(u)·f(v)], by adaptive quadrature over u of a dense sum over v."""
    z = np.linspace(-9, 9, 6001)
    weights = np.exp(-(z**2) / 2) / np.exp(-(z**2) / 2).sum()

    def given_u(x):
        inner = function(deviation * (correlation * x + (1 - correlation**2) ** 0.5 * z)) @ weights
        return function(deviation * x) * inner * np.exp(-(x**2) / 2) / (2 * pi) ** 0.5

    return quad(given_u, -9, 9, points=[-1, -0.1, 0, 0.1, 1], limit=200)[0]


@pytest.mark.parametrize("deviation", [1, 3, 10])
@pytest.mark.parametrize("angle", [0.05, 0.3, 1.2, 2.8])
def test_saturated_tanh(deviation, angle):
    inputs = 2 * torch.tensor([[1, 0, 0, 0], [cos(angle), sin(angle), 0, 0]], dtype=torch.float64)
    first, last = predict(nn.Sequential(exact(4, 4, deviation**2), nn.Tanh()), inputs).layers
    power, covariance = (pair_integral(np.tanh, deviation, each) for each in (1, cos(angle)))
    assert last.angle == pytest.approx(acos(covariance / power), rel=1e-4)
    assert last.rms == pytest.approx(power**0.5, rel=1e-4)
    assert first.grad_rms**2 == pytest.approx(
        pair_integral(lambda x: 1 - np.tanh(x) ** 2, deviation, 1), rel=1e-4
    )


@given(st.floats(0.1, 30), st.floats(0.1, 30), st.floats(0.001, 2.5))
def test_series_of_a_kink_agrees_with_its_closed_form(first, second, angle):
    var = torch.tensor([[first, second]], dtype=torch.float64) ** 2
    variogram = (var.sum() / 2 - first * second * cos(angle)) * (1 - torch.eye(2))[None]
    variograms, slopes = SeriesMoments(torch.relu, 0 * var, var, variogram, 1e-4, 1e6).variogram(
        variogram, all_pairs
    )
    covariance = first * second * (sin(angle) + (pi - angle) * cos(angle) - 1) / (2 * pi)
    assert variograms[0, 0, 1].item() == pytest.approx(
        var.sum().item() * (pi - 1) / (4 * pi) - covariance, rel=1e-3
    )
    assert slopes[0, 0, 1].item() == pytest.approx((pi - angle) / (2 * pi), abs=1e-3)


def test_gradient_growth_under_batch_norm():
    blocks = (
        each for _ in range(24) for each in (nn.Linear(64, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU())
    )
    rows = [row for row in predict(nn.Sequential(*blocks), torch.randn(256, 64)).layers if row.op == "relu"]
    assert (rows[14].grad_rms / rows[15].grad_rms) ** 2 == pytest.approx(pi / (pi - 1), rel=0.01)


def test_batch_norm_levels_off_where_real_networks_do():
    profile = predict(lambda: create_model("residual-bn-200", in_features=64, width=1024), digits(64))
    angles = [degrees(row.angle) for row in profile.layers if row.op == "add"]
    assert [angles[depth - 1] for depth in (1, 10, 50, 100, 200)] == pytest.approx(
        [84.0, 74.3, 72.1, 71.8, 71.7], abs=0.4
    )


@pytest.mark.parametrize("bias", [-1, -4])
def test_highway_agrees_with_a_wide_network(bias):
    model, inputs = create_model("highway-30", in_features=64, width=512, gate_bias=bias), digits(16)
    pairs = zip(predict(model, inputs).layers[:-1], measure(model, inputs).layers[:-1], strict=True)
    assert np.mean([abs(degrees(a.angle - b.angle)) for a, b in pairs if a.trunk]) < 2


def test_band_holds_most_seeds():
    inputs = digits(12)
    last = predict(create_model("mlp-60", in_features=64, width=32, num_classes=None), inputs).layers[-1]
    h = inputs.double().expand(300, -1, -1)
    for _ in range(60):
        h = (h @ torch.randn(300, h.shape[-1], 32).double() * (2 / h.shape[-1]) ** 0.5).relu()
    angles = np.array([mean_angle(each) for each in h])
    assert 0.8 <= np.mean((last.angle_low < angles) & (angles < last.angle_high)) <= 0.97
    assert last.finite_angle == pytest.approx(np.median(angles), rel=0.35)
    assert last.finite_angle < last.angle / 2


def test_critical_points():
    assert critical_point(torch.tanh, bias_var=0.05).weight_var == pytest.approx(1.760955, abs=1e-6)
    assert critical_point(nn.LeakyReLU(0.5, inplace=True)).weight_var == pytest.approx(2 / 1.25)
    with pytest.raises(InputError, match="without biases"):
        critical_point(torch.relu, bias_var=0.1)


@pytest.mark.parametrize("weight_var", [1.0, 3.0])
def test_depth_scale_is_the_rate_at_which_the_angle_settles(weight_var):
    layer = nn.Linear(400, 400).double()
    for tensor, var in ((layer.weight, weight_var / 400), (layer.bias, 0.05)):
        tensor.data *= (var / tensor.data.square().mean()).sqrt()
    rows = predict(nn.Sequential(*[layer, nn.Tanh()] * 60), torch.randn(2, 400).double()).layers[::2]
    steps = np.diff([cos(row.angle) for row in rows])
    scales = depth_scales(torch.tanh, weight_var=weight_var, bias_var=0.05)
    assert -1 / np.log(steps[-1] / steps[-2]) == pytest.approx(scales.angle, rel=0.02)
    assert (scales.slope > 1) == (weight_var > 1.761)


def test_critical_points_do_not_use_the_default_device():
    with torch.device("meta"):
        found = critical_point(torch.tanh, bias_var=0.05)
        scales = depth_scales(torch.tanh, weight_var=1.0, bias_var=0.05)
    assert found.weight_var == pytest.approx(1.760955) and scales.angle == pytest.approx(3.6, abs=0.05)

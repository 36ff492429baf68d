"""Kernels against neural-tangents, closed forms and sampled wide networks."""

import json
import math
from pathlib import Path

import pytest
import torch
from torch import nn

import skipscope
from benchmarks import kernel_networks
from skipscope.kernels.tile_plan import TilePlan

PUBLISHED = json.loads((Path(__file__).parent / "neural_tangents.json").read_text())
PATHS = pytest.mark.parametrize("fused", [False, True], ids=["rules", "fused"])


def whole(model, x, **options):
    return TilePlan(model, x, **options).tile(slice(0, len(x)), slice(0, len(x)))


@PATHS
@pytest.mark.parametrize("kind", ["nngp", "ntk"])
@pytest.mark.parametrize("case", PUBLISHED["cases"], ids=lambda case: case["name"])
def test_agrees_with_neural_tangents(case, kind, fused):
    x = torch.tensor(PUBLISHED["inputs"][case["input"]], dtype=torch.float64).movedim(-1, 1)
    model = kernel_networks.described(case["layers"], x.shape[1:])[0]
    found = whole(model, x, kind=kind, parameterization="ntk", fused=fused)
    torch.testing.assert_close(found, torch.tensor(case[kind], dtype=torch.float64), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("weight_std", "fused"), [(0.5, False), (2.0, False), (5.0, False), (2.0, True)])
def test_erf_has_its_closed_form(weight_std, fused):
    x = torch.randn(6, 5, dtype=torch.float64)
    x /= x.square().mean(1, keepdim=True).sqrt()
    model = nn.Sequential(
        kernel_networks.dense(5, 8, weight_std),
        kernel_networks.Apply(torch.erf),
        kernel_networks.dense(8, 1, 1.0),
    )
    before = weight_std**2 * x @ x.T / 5
    spread = 1 + 2 * weight_std**2
    nngp = 2 / math.pi * (2 * before / spread).asin()
    ntk = nngp + before * 4 / math.pi / (spread**2 - 4 * before**2).sqrt()
    torch.testing.assert_close(whole(model, x, fused=fused), nngp, rtol=1e-6, atol=1e-9)
    found = whole(model, x, kind="ntk", parameterization="ntk", fused=fused)
    torch.testing.assert_close(found, ntk, rtol=1e-6, atol=1e-9)


@PATHS
def test_a_residual_network_stays_finite_until_its_kernel_leaves_float64(fused):
    x = torch.randn(3, 4, dtype=torch.float64)
    blocks = [
        kernel_networks.residual(kernel_networks.dense(4, 4), nn.ReLU(), kernel_networks.dense(4, 4, 1.0))
        for _ in range(540)
    ]
    found = whole(nn.Sequential(*blocks), x, fused=fused)
    torch.testing.assert_close(found.diagonal(), 2.0**540 * x.square().mean(1), rtol=1e-9, atol=0)
    with pytest.raises(skipscope.UnsupportedError, match="range of float64"):
        whole(kernel_networks.mlp(4, 40, weight_std=1e4), x)


def stack(*blocks):
    return lambda width, outputs: nn.Sequential(
        kernel_networks.dense(6, width, 1.0, 0.2),
        *(block(width) for block in blocks),
        kernel_networks.dense(width, outputs, 1.0),
    )


def normed(norm):
    def block(width):
        layer = norm(width).double()
        layer.weight.data = torch.tensor([0.7, 1.3], dtype=torch.float64).repeat(width // 2)
        return nn.Sequential(layer, nn.ReLU(), kernel_networks.dense(width, width))

    return block


def images(*middle, flat=1):
    return lambda width, outputs: nn.Sequential(
        nn.Unflatten(1, (1, 2, 3)),
        kernel_networks.conv(1, width // 2, bias_std=0.2, padding=1),
        *(layer(width // 2) for layer in middle),
        nn.Flatten(),
        kernel_networks.dense(width // 2 * flat, outputs),
    )


WIDE = {
    "biases": stack(
        lambda _: nn.GELU(), lambda width: kernel_networks.dense(width, width, 1.5, 0.5), lambda _: nn.ELU()
    ),
    **{f"highway {n}": stack(*[lambda width, n=n: kernel_networks.highway(width, n)] * 3) for n in range(4)},
    "layer norm": stack(*[normed(nn.LayerNorm)] * 2),
    "batch norm": stack(*[normed(nn.BatchNorm1d)] * 2),
    "residual batch norm": stack(
        *[lambda width: kernel_networks.residual(normed(nn.BatchNorm1d)(width))] * 2
    ),
    "pooled": images(
        lambda _: nn.ReLU(),
        lambda width: kernel_networks.conv(width, width, 2),
        lambda _: nn.Tanh(),
        lambda _: nn.AdaptiveAvgPool2d(1),
    ),
    "batch norm over images": images(
        lambda width: nn.BatchNorm2d(width).double(), lambda _: nn.ReLU(), flat=6
    ),
}


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("name", WIDE)
def test_nngp_agrees_with_sampled_networks(name):
    x = torch.randn(12, 6, dtype=torch.float64)
    models = [WIDE[name](256, 256) for _ in range(48)]
    with torch.no_grad():
        sampled = sum(model(x) @ model(x).T for model in models) / (48 * 256)
    assert distance(skipscope.kernel(models[0], x), sampled) < 0.06


@pytest.mark.parametrize("parameterization", ["standard", "ntk"])
@pytest.mark.parametrize("name", WIDE)
def test_ntk_agrees_with_autograd(name, parameterization):
    x, models = torch.randn(12, 6, dtype=torch.float64), [WIDE[name](256, 1) for _ in range(6)]
    options = {"parameterization": parameterization, "reference": x}
    sampled = sum(skipscope.empirical_ntk(model, x[:5], **options) for model in models) / 6
    assert distance(skipscope.kernel(models[0], x[:5], kind="ntk", **options), sampled) < 0.12


def test_every_spelling_of_a_highway_has_one_kernel():
    x = torch.randn(5, 6, dtype=torch.float64)
    first, *others = (
        whole(WIDE[f"highway {n}"](8, 1), x, kind="ntk", fused=fused)
        for n in range(4)
        for fused in (False, True)
    )
    for other in others:
        torch.testing.assert_close(other, first, rtol=1e-8, atol=0)

"""Integrals over one Gaussian variable, at any scale.

A fixed Gauss-Hermite rule misses the narrow transition of a saturated tanh. This is a composite
Gauss-Legendre rule, whose intervals follow both the Gaussian and the inputs at which activations bend.
"""

from math import ceil, pi, sqrt

import numpy as np
import torch
from torch import Tensor

from skipscope.graph.elementwise import Function
from skipscope.theory.gaussian.marginal import Marginal

_CUTOFF = 10.0  # in standard deviations: under 1e-22 of a Gaussian lies beyond
_KNOTS = torch.tensor([0.0, 1, -1, 2, -2, 3, -3, 6, -6, 12, -12, 24, -24], dtype=torch.float64, device="cpu")
_POINTS, _WEIGHTS = map(torch.from_numpy, np.polynomial.legendre.leggauss(8))
EVEN_NODES = torch.linspace(-6.5, 6.5, 96, dtype=torch.float64, device="cpu")
EVEN_WEIGHTS = (-EVEN_NODES.square() / 2).softmax(0)
MOST_EVEN_STD = 3.0


def at_nodes(
    function: Function, mean: Tensor, std: Tensor, degree: int = 16, marginal: Marginal | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Standard normal nodes, their weights, and f and f′ there: each (..., nodes).

    The nodes are fine enough for Hermite polynomials to `degree`.
    """
    even = torch.linspace(-_CUTOFF, _CUTOFF, 1 + ceil(3.5 * sqrt(degree)), dtype=torch.float64)
    knots = ((_KNOTS - mean[..., None]) / std[..., None].clamp_min(1e-300)).clamp(-_CUTOFF, _CUTOFF)
    knots = marginal.inverse(knots) if marginal else knots
    edges = torch.cat([even.expand(*mean.shape, -1), knots], -1).sort().values.unsqueeze(-1)
    radius = (edges[..., 1:, :] - edges[..., :-1, :]) / 2
    z = (edges[..., :-1, :] + radius * (1 + _POINTS)).flatten(-2)
    weights = (radius * _WEIGHTS).flatten(-2) * (-z.square() / 2).exp() / sqrt(2 * pi)
    inputs = mean[..., None] + std[..., None] * (marginal(z) if marginal else z)
    return z, weights / weights.sum(-1, keepdim=True), *with_slopes(function, inputs)


def at_even_nodes(
    function: Function, mean: Tensor, std: Tensor, marginal: Marginal | None = None
) -> tuple[Tensor, Tensor]:
    """f and f′ at `EVEN_NODES`. All variables share these, which is quick, and enough at a moderate scale."""
    z = marginal(EVEN_NODES) if marginal else EVEN_NODES
    return with_slopes(function, torch.addcmul(mean[..., None], std[..., None], z))


def with_slopes(function: Function, z: Tensor) -> tuple[Tensor, Tensor]:
    """f and f′ at `z`."""
    with torch.inference_mode(False), torch.enable_grad():
        z = z.clone().requires_grad_()
        values = function(z)
        if not values.requires_grad:
            return values, torch.zeros_like(values)
        return values.detach(), torch.autograd.grad(values.sum(), z)[0]


def expectations(function: Function, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """E[f], E[f²] and E[f′²]."""
    _, weights, values, slopes = at_nodes(function, mean, var.sqrt())
    return (weights * values).sum(-1), (weights * values**2).sum(-1), (weights * slopes**2).sum(-1)


def fixed_normal(*shape: int) -> Tensor:
    """The same standard normal sample each time, for an integral over many variables."""
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

"""Integrals over one Gaussian variable, at any scale.

A fixed Gauss-Hermite rule misses the narrow transition of a saturated tanh. This is a composite
Gauss-Legendre rule, whose intervals follow both the Gaussian and the inputs at which activations bend.
"""

from math import ceil, pi, sqrt

import numpy as np
import torch
from torch import Tensor

from skipscope.gaussian.marginal import Marginal
from skipscope.graph.elementwise import Function

_CUTOFF = 10.0  # in standard deviations: under 1e-22 of a Gaussian lies beyond
_KNOTS = torch.tensor([0.0, 1, -1, 2, -2, 3, -3, 6, -6, 12, -12, 24, -24], dtype=torch.float64, device="cpu")
_POINTS, _WEIGHTS = map(torch.from_numpy, np.polynomial.legendre.leggauss(8))


def nodes(
    mean: Tensor, std: Tensor, degree: int = 16, marginal: Marginal | None = None
) -> tuple[Tensor, Tensor]:
    """Standard normal nodes and weights, (..., nodes), fine enough for Hermite polynomials to `degree`."""
    even = torch.linspace(-_CUTOFF, _CUTOFF, 1 + ceil(3.5 * sqrt(degree)), dtype=torch.float64)
    knots = ((_KNOTS - mean[..., None]) / std[..., None].clamp_min(1e-300)).clamp(-_CUTOFF, _CUTOFF)
    knots = marginal.inverse(knots) if marginal else knots
    edges = torch.cat([even.expand(*mean.shape, -1), knots], -1).sort().values.unsqueeze(-1)
    radius = (edges[..., 1:, :] - edges[..., :-1, :]) / 2
    z = (edges[..., :-1, :] + radius * (1 + _POINTS)).flatten(-2)
    weights = (radius * _WEIGHTS).flatten(-2) * (-z.square() / 2).exp() / sqrt(2 * pi)
    return z, weights / weights.sum(-1, keepdim=True)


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
    z, weights = nodes(mean, var.sqrt())
    values, slopes = with_slopes(function, mean[..., None] + var.sqrt()[..., None] * z)
    return (weights * values).sum(-1), (weights * values**2).sum(-1), (weights * slopes**2).sum(-1)

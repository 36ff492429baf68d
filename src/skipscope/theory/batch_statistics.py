"""BatchNorm in training mode: z / √(Σ wₛ·zₛ² + eps), for a centred Gaussian z.

Each unit has its own sample variance. With 1/x = ∫ exp(−tx) dt, and λ the eigenvalues of √W·K·√W,

    K′ = ∫ exp(−t·eps)·Π (1 + 2tλ)^(−½)·(K − 2t·K·(W⁻¹ + 2tK)⁻¹·K) dt

(Yang et al. 2019). Where no direction dominates the batch, this is K over its mean variance.
"""

from dataclasses import dataclass, replace
from math import exp, log, prod

import torch
from torch import Tensor

from skipscope.theory import subgrid
from skipscope.theory.context import Context
from skipscope.theory.gaussian.pairs import all_pairs
from skipscope.theory.gaussian.quadrature import fixed_normal
from skipscope.theory.signal_layout import SignalLayout
from skipscope.theory.state import GaussianState, by_input
from skipscope.theory.tangent import CovarianceMap, Scaled, Tangent, derive

_FULL_SPECTRUM_UP_TO = 160  # points; past it, a randomised method finds only the leading eigenvectors
_QUICK_SPECTRUM_UP_TO = 40
_LEADING = 12
_STEP = 0.4  # of the trapezoid rule in log t
_TIMES = torch.arange(-16, 26, _STEP, dtype=torch.float64, device="cpu").exp()


@dataclass(frozen=True)
class BatchPoints:
    """The points over which the statistics are taken."""

    weights: Tensor
    """Each point's weight in them. Points of weight 0 are normalised too."""
    layout: SignalLayout
    context: Context

    @property
    def members(self) -> float:
        """How many real positions each stands for."""
        layout = self.layout
        return prod(layout.shape) / (layout.shape[1] * layout.batch.count * layout.positions)


def standardise(state: GaussianState, batch: BatchPoints, eps: float) -> GaussianState:
    weights, context = batch.weights, batch.context
    inputs, batch_size, quick = context.inputs, context.batch_size or context.inputs, context.quick
    # On a coarse grid, what varies within a cell is in many weak directions, and averages out of the mean.
    within = subgrid.within_cells(state, batch.layout)
    var = batch_variance(state, weights) + 2 * within * weights - (within @ weights.square())[:, None]
    mean = state.mean - (state.mean @ weights)[:, None]
    if inputs < batch_size:
        var = var + _variance_of_mean(state, within, weights, inputs) * (1 - inputs / batch_size)
    total, top = plus_eps((var + mean**2) @ weights, state.log_scale, eps)
    inverse = 1 / total.clamp_min(1e-200)[:, None]

    # From here on, in units in which the expected variance plus eps is 1.
    unit = inverse * exp(2 * state.log_scale - top)
    plain = GaussianState(mean * unit.sqrt(), var * unit, state.variogram * unit[..., None])
    covariance = plain.covariance()
    covariance.diagonal(dim1=1, dim2=2).sub_(within * unit)
    full = int(weights.count_nonzero()) <= (_QUICK_SPECTRUM_UP_TO if quick else _FULL_SPECTRUM_UP_TO)
    values, directions = _spectrum(covariance, weights, full)
    copies = batch_size / inputs  # in the whole batch, each direction is that many weaker ones
    gain, loss = inverse_variance(values, copies)
    factors = directions * loss.sqrt()[:, None]
    offsets = factors - factors[:, :1]
    lost = GaussianState.of_covariance(mean, offsets @ offsets.mT).variogram
    result = GaussianState(
        plain.mean * gain.sqrt(),
        (plain.var * gain - factors.square().sum(2)).clamp_min(0),
        plain.variogram.mul_(gain[..., None]).sub_(lost).clamp_min_(0),
        marginal=state.marginal,
    )
    # Neighbours differ less in the leading directions than distant points do.
    lag1 = state.map_lag1(lambda values: (values * unit * gain.sqrt()).minimum(2 * result.var))
    result = replace(result, lag1_variogram=lag1)
    if state.tangent is not None:
        projected = result.covariance() if full and copies == 1 else None
        size = (gain * inverse).mean().item()
        linear_map = _derivative(batch, (gain * inverse / size)[..., None], projected)
        result = replace(result, tangent=derive(state.shape, (state.tangent, linear_map, log(size) - top)))
    return result.normalised()


def tangent_after(state: GaussianState, batch: BatchPoints, log_gain: float) -> Tangent | None:
    """The state's perturbation, centred and scaled."""
    return derive(state.shape, (state.tangent, _derivative(batch, 1, None), log_gain))


def batch_variance(state: GaussianState, weights: Tensor) -> Tensor:
    """The variance of each point's difference from the weighted mean of all."""
    average = state.variogram @ weights
    return (2 * average - (average @ weights)[:, None]).clamp_min(0)


def inverse_variance(fractions: Tensor, counts: Tensor | float) -> tuple[Tensor, Tensor]:
    """E[1/v] and each (E[1/v] − E[χᵢ/v]) / fractionᵢ, for v = Σ fractionᵢ·χᵢ plus a constant up to E[v] = 1.

    χᵢ is the mean square of `counts` standard normal numbers. `fractions` is (groups, parts).
    """
    stretch = 1 + 2 / counts * _TIMES[:, None] * fractions[:, None]
    rest = (1 - fractions.sum(1, keepdim=True)).clamp_min(1e-12)
    density = (-_TIMES * rest - (stretch.log() * (counts / 2)).sum(2)).exp() * _TIMES * _STEP
    gain = density.sum(1, keepdim=True) + _TIMES[0] * _STEP / (exp(_STEP) - 1)
    return gain, ((density * _TIMES)[..., None] * (2 / counts) / stretch).sum(1)


def _variance_of_mean(state: GaussianState, within: Tensor, weights: Tensor, inputs: int) -> Tensor:
    """How far the mean of these inputs lies from that of all possible ones, estimated from their spread."""
    fractions = weights.view(inputs, -1)[0] * inputs
    between = (by_input(state.variogram, len(fractions)) @ fractions).transpose(2, 3) @ fractions
    own = between.diagonal(dim1=1, dim2=2).mean(1)
    spread = between.mean((1, 2)) - own - within @ weights.square() * (inputs - 1)
    return (spread.clamp_min(0) / (inputs - 1))[:, None]


def plus_eps(var: Tensor, log_scale: float, eps: float) -> Scaled:
    """var·exp(2·log_scale) + eps, without overflow."""
    log_eps = log(eps or 1e-300)
    top = max(2 * log_scale, log_eps)
    return var * exp(2 * log_scale - top) + exp(log_eps - top), top


def _spectrum(covariance: Tensor, weights: Tensor, full: bool) -> tuple[Tensor, Tensor]:
    """The eigenvalues λ of √W·K·√W, and K·√W times the eigenvectors."""
    counted = int(weights.count_nonzero())
    root = weights[:counted].sqrt()[:, None]
    columns = covariance[..., :counted]
    if full:
        values, vectors = torch.linalg.eigh(root * columns[:, :counted] * root.T)
        return values.clamp_min(0), columns @ (root * vectors)
    basis = fixed_normal(counted, _LEADING)
    for _ in range(2):
        basis = torch.linalg.qr(root * (columns[:, :counted] @ (root * basis))).Q
    images = columns @ (root * basis)
    values, vectors = torch.linalg.eigh((root * basis).mT @ images[:, :counted])
    return values.clamp_min(0), images @ vectors


def _derivative(batch: BatchPoints, gain: Tensor | float, covariance: Tensor | None) -> CovarianceMap:
    """A perturbation is centred, scaled, and loses its part along the result itself.

    That part is one direction among all the points, and is left in where `covariance` is not given.
    """
    weights = batch.weights

    def centre(matrix: Tensor, transpose: bool) -> Tensor:
        squares = matrix.diagonal(dim1=1, dim2=2)
        for _ in range(2):
            matrix = (
                matrix - (matrix.sum(2, True) * weights if transpose else (matrix @ weights)[..., None])
            ).mT
        if batch.members > 1:  # the diagonal sums squares over a cell, and the other entries multiply sums
            matrix.diagonal(dim1=1, dim2=2).lerp_(squares, 1 - 1 / batch.members)
        return matrix

    def project(matrix: Tensor, transpose: bool) -> Tensor:
        assert covariance is not None
        outer, inner = covariance, covariance * torch.mul(*all_pairs(weights))
        along = covariance * weights
        fourth = 1 + 2 * (outer * inner).sum((1, 2), keepdim=True)
        if transpose:
            outer, inner, along = inner, outer, along.mT
        once = along @ matrix
        twice = (outer * (inner * matrix).sum((1, 2), True) + 2 * once @ along.mT) / fourth
        return matrix - once - once.mT + twice

    def apply(matrix: Tensor, transpose: bool) -> Tensor:
        steps = [centre] if covariance is None else [centre, project]
        for linear_map in reversed(steps) if transpose else steps:
            matrix = linear_map(matrix, transpose)
        return matrix * gain

    return apply

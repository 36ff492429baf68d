"""Estimates what a coarse grid does not resolve.

Within a cell the variogram follows a power law, lag1·distanceʰ. The exponent h is chosen so that the law
meets the variogram between neighbouring cells.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import ceil, log, prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skipscope.theory.gaussian.quadrature import fixed_normal
from skipscope.theory.signal_layout import SignalLayout
from skipscope.theory.state import MOST_SMOOTHED, GaussianState

DEFAULT_EXPONENT = 0.5  # where h cannot be estimated
_MOST_EXPONENT = 1.9  # a power variogram is valid only for h < 2
_LEAST_SPACING = 1.05  # the estimate of h divides by the logarithm of the cells' spacing
_DRAWS, _MOST_SAMPLED = 2048, 5  # patches, and positions along each of their axes


class Window(NamedTuple):
    """What pooling a window does, in units of `lag1_variogram` (or its root, for the mean)."""

    mean: float
    smoothing: float
    """The variance that it takes away."""
    lag1_variogram: float
    """The variogram between neighbouring windows."""


def variogram_to_next_cell(state: GaussianState, layout: SignalLayout) -> Tensor:
    """The variogram from each point to the next cell along the last axis of a regular grid."""
    assert layout.grid
    size, points = layout.grid[-1], torch.arange(state.shape[-1])
    return state.variogram[:, points, points + torch.where(points % size == size - 1, -min(1, size - 1), 1)]


def exponent(state: GaussianState, layout: SignalLayout) -> float:
    """h: 0 for white noise, 2 for a smooth signal."""
    assert layout.grid
    spacing = layout.shape[-1] / layout.grid[-1]
    lag1, far = state.lag1_or_zero.mean().item(), variogram_to_next_cell(state, layout).mean().item()
    if spacing < _LEAST_SPACING or lag1 <= 0 or far <= 0:
        return DEFAULT_EXPONENT
    return round(25 * min(_MOST_EXPONENT, max(0.0, log(far / lag1) / log(spacing)))) / 25  # for the cache


def spacings(layout: SignalLayout) -> tuple[float, ...]:
    """The size of a cell of a regular grid of images, along each axis after the channels."""
    assert layout.grid
    return tuple(size / cells for size, cells in zip(layout.shape[2:], layout.grid[1:], strict=True))


def within_cells(state: GaussianState, layout: SignalLayout) -> Tensor:
    """The part of each point's variance that an average over its cell takes away."""
    is_image = layout.grid and layout.unit_axes == (1,) and len(layout.grid) == len(layout.shape) - 1 > 1
    if state.lag1_variogram is None or not is_image:
        return torch.zeros_like(state.var)
    smoothing = window(spacings(layout), 1, exponent(state, layout), False).smoothing
    return (state.lag1_variogram * smoothing).minimum(MOST_SMOOTHED * state.var)


def window(sizes: Sequence[float], stride: float, power: float, maximum: bool) -> Window:
    """The moments of a window's mean or maximum. A size between whole numbers is a mixture of the two."""

    def whole_sizes(size: float) -> list[tuple[int, float]]:
        if size > _MOST_SAMPLED or size == int(size):
            return [(round(size), 1)]
        larger = size % 1 * ceil(size) / size  # the fraction of positions that lie in the larger windows
        return [(int(size), 1 - larger), (ceil(size), larger)]

    total = np.zeros(3)
    for axes in product(*(whole_sizes(max(1, size)) for size in sizes)):
        whole, fractions = zip(*axes, strict=True)
        total += prod(fractions) * np.array(_whole_window(whole, stride, power, maximum))
    return Window(*total.tolist())


@lru_cache(maxsize=512)
def _whole_window(sizes: tuple[int, ...], stride: float, power: float, maximum: bool) -> Window:
    """Integrated over a fixed sample of Gaussian patches."""
    axes = [torch.linspace(0, size - 1, min(_MOST_SAMPLED, size), dtype=torch.float64) for size in sizes]
    offsets = torch.cartesian_prod(*axes).view(-1, len(sizes))
    shifted = offsets.clone()
    shifted[:, -1] += stride
    both = torch.cat([offsets, shifted])
    distances = (both[:, None] - both).norm(dim=-1)
    variograms = distances.pow(power) * (distances > 0)
    values, vectors = torch.linalg.eigh(variograms[:1] + variograms[:, :1] - variograms)
    noise = fixed_normal(_DRAWS, len(both))
    patches = (noise * values.clamp_min(0).sqrt() @ vectors.T).view(_DRAWS, 2, -1)
    pooled = patches.amax(-1) if maximum else patches.mean(-1)
    excess = pooled - patches.mean(-1)
    within = variograms[: len(offsets), : len(offsets)].mean()
    return Window(excess.mean().item(), (within - excess.var()).item(), pooled.diff().var().item() / 2)

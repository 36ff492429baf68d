"""Where on its curve an activation should work, so that a deep stack of it stays close to linear.

Nonlinearity is 1 − E[f′]² / E[f′²], the fraction of a gradient's variance that depends on the input.
It is 0 for a line and 1/2 for a ReLU at the origin, and over a stack it roughly adds up.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from skipscope.graph.elementwise import Function

NORMAL = torch.special.ndtri((torch.arange(128, dtype=torch.float64, device="cpu") + 0.5) / 128)
"""Equally likely values of a standard normal variable, in rising order."""

STEM_STD = 2**-1.5
"""The signal's standard deviation until a norm resets it. A small first layer is quick to learn."""
HEAD_STD = 0.4
"""That of the head's outputs. The first loss is then within about 0.1 of a uniform guess's."""
TOTAL_NONLINEARITY = 1.5
"""That of a whole stack, which may be as much as that of three ReLUs."""
_MAX_NONLINEARITY = 0.55  # of one activation: just over a ReLU's
_STDS = 2 ** (torch.arange(-16, 9, dtype=torch.float64, device="cpu") / 2)
_MEANS = torch.tensor(
    [0, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, -0.5, -1, -2, -3], dtype=torch.float64, device="cpu"
)
_MIRRORED_QUALITY = 0.6  # a mirrored layer carries half as many features
_MAX_USEFUL_GAIN = 0.5  # about a ReLU's: an activation with more is no better
_TIE = 1e-6  # a ReLU is equally linear at all scales, and rounding must not choose among them
_STEP = 1.1  # the factor between two scales at which growth is compared
_ACTIVE_FRACTION = 0.95  # of the inputs, for which the head must have a gradient


@dataclass(frozen=True)
class OperatingPoint:
    """The input of an activation has this mean and standard deviation in each channel."""

    mean: float = 0.0
    std: float = 1.0
    mirrored: bool = False
    """Channels come in pairs, mean ± z, and the next layer reads the difference of their activations."""


@dataclass(frozen=True)
class Constraints:
    """What the layers on either side of an activation are able to do."""

    shift: bool
    scale: bool
    mirror: bool
    cancel: bool
    """The next layer can subtract the activation's mean."""
    centred: bool
    """The next layer takes the mean from each batch, so an offset does no harm however it drifts."""


def operating_point(function: Function, depth: int, constraints: Constraints, scale: float) -> OperatingPoint:
    """Of the points linear enough for a stack of `depth`, the one that learns best.

    That is the one with the most signal for its offset, since an optimiser's steps move the next layer in
    proportion to both, and with the standard deviation nearest to `scale`. Failing that, the most linear.
    """
    one = torch.ones(1, dtype=torch.float64)
    grid = torch.cartesian_prod(
        _MEANS if constraints.shift else 0 * one,
        _STDS if constraints.scale else scale * one,
        torch.arange(1 + constraints.mirror, dtype=torch.float64),
    )
    mean, std, mirrored = grid.T

    def readout(std: Tensor) -> tuple[Tensor, Tensor]:
        """The activations, and what the next layer reads of them."""
        outputs = function(mean[:, None] + std[:, None] * NORMAL)
        return outputs, torch.where(mirrored[:, None] > 0, (outputs - outputs.flip(1)) / 2**0.5, outputs)

    outputs, read = readout(std)
    slopes = read.diff() / NORMAL.diff()
    nonlinearity = 1 - slopes.mean(1).square() / slopes.square().mean(1)
    # Where the output grows faster than the input, a stack drives large and small inputs apart.
    signal = read.std(1)
    growth = torch.log(readout(_STEP * std)[1].std(1) / signal) / math.log(_STEP)
    nonlinearity += (growth - 1).clamp(min=0)
    if not constraints.cancel:
        nonlinearity += read.mean(1).square() / read.square().mean(1)
    signal_fraction = 1.0 if constraints.centred else signal.square() / outputs.square().mean(1)
    quality = signal_fraction * (signal / std).clamp(max=_MAX_USEFUL_GAIN)
    quality *= _MIRRORED_QUALITY**mirrored * torch.minimum(std / scale, scale / std).sqrt()
    linear_enough = nonlinearity <= min(TOTAL_NONLINEARITY / depth, _MAX_NONLINEARITY)
    score = (
        torch.where(linear_enough, quality, _TIE * quality - nonlinearity)
        .where(signal > 1e-9, torch.nan)
        .nan_to_num(-torch.inf)
    )
    if score.max() == -torch.inf:
        return OperatingPoint()
    best = grid[score.argmax()].tolist()
    return OperatingPoint(best[0], best[1], bool(best[2]))


def head_target(function: Function) -> OperatingPoint:
    """For a function on the output: the mean nearest to 0 at which nearly all inputs have a gradient."""
    means = _MEANS[_MEANS.abs().argsort(stable=True)]
    active = (function(means[:, None] + HEAD_STD * NORMAL).diff() != 0).double().mean(1)
    return OperatingPoint(means[active.clamp(max=_ACTIVE_FRACTION).argmax()].item(), HEAD_STD)


def is_linear(function: Function) -> bool:
    """Whether a function is a straight line over all the range in which signals are put."""
    slopes = function(torch.linspace(-8, 8, 33, dtype=torch.float64)).diff()
    return bool(slopes.std() <= 1e-6 * slopes.abs().mean())


def compose(functions: list[Function]) -> Function:
    """The functions, applied from first to last."""

    def composed(x: Tensor) -> Tensor:
        for function in functions:
            x = function(x)
        return x

    return composed

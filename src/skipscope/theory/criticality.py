"""Fixed points of a deep plain stack (Poole et al. 2016; Schoenholz et al. 2017).

Weights have variance `weight_var / fan_in`, and biases `bias_var`.
"""

from dataclasses import dataclass
from math import exp, inf, log

import numpy as np
import scipy
import torch
from torch import Tensor, nn

from skipscope._utils.global_state import on_cpu
from skipscope.errors import InputError
from skipscope.graph.elementwise import Function
from skipscope.theory.gaussian.pairs import all_pairs
from skipscope.theory.gaussian.piecewise import PiecewiseLinear
from skipscope.theory.gaussian.quadrature import expectations
from skipscope.theory.gaussian.series import SeriesMoments

_LEAST_VARIANCE, _MOST_VARIANCE = 1e-18, 1e18  # outside these, the variance vanishes or diverges
_CRITICAL = 1e-9  # a factor this close to 1 counts as 1


@dataclass(frozen=True)
class CriticalPoint:
    """An initialisation at which small differences between inputs neither grow nor fade."""

    weight_var: float
    bias_var: float
    variance: float
    """The variance of the pre-activations at the fixed point."""


@dataclass(frozen=True)
class DepthScales:
    """Over how many layers each quantity moves a factor of e towards its limit. Infinite at criticality."""

    variance: float
    angle: float
    gradient: float
    slope: float
    """The factor by which a layer multiplies a small squared difference: under 1 collapse, over 1 chaos."""


@on_cpu()
def critical_point(activation: Function, *, bias_var: float = 0.0) -> CriticalPoint:
    """Solve weight_var·E[f′²] = 1 and q = weight_var·E[f²] + bias_var, for any elementwise f."""
    function = _in_float64(activation)
    if piecewise := PiecewiseLinear.of(function):
        if bias_var or not piecewise.gain:
            raise InputError("A ReLU-like activation is critical only without biases. Pass bias_var=0.")
        return CriticalPoint(1 / piecewise.gain, 0.0, 1.0)

    def excess(log_variance: float) -> float:
        power, slope_power = _moments(function, exp(log_variance))
        return exp(log_variance) - power / max(slope_power, 1e-300) - bias_var

    power, slope_power = _moments(function, 1e-24)
    if bias_var == 0 and power < 1e-20 and slope_power > 1e-12:
        return CriticalPoint(1 / slope_power, 0.0, 0.0)
    grid = np.linspace(-16, 14, 61)
    crossings = np.flatnonzero(np.diff(np.sign([excess(point) for point in grid])))
    if not crossings.size:
        raise InputError(
            f"This activation has no critical point at bias_var={bias_var:g}. "
            "Try a smaller bias_var, or an activation that is zero at zero."
        )
    variance = exp(scipy.optimize.brentq(excess, *grid[crossings[0] : crossings[0] + 2], xtol=1e-13))
    return CriticalPoint(1 / _moments(function, variance)[1], bias_var, variance)


@on_cpu()
def depth_scales(activation: Function, *, weight_var: float, bias_var: float = 0.0) -> DepthScales:
    """How deep a plain stack with this initialisation carries scale, angles and gradients."""
    if weight_var <= 0 or bias_var < 0:
        raise InputError(f"Expected weight_var > 0 and bias_var ≥ 0, got {weight_var:g} and {bias_var:g}.")
    function = _in_float64(activation)

    def step(variance: float) -> float:
        return weight_var * _moments(function, variance)[0] + bias_var

    # From 1, the variance moves to the first fixed point in its direction, or without end.
    rising = step(1.0) > 1
    variance = 1.0
    factor = 1.5 if rising else 1 / 1.5
    while _LEAST_VARIANCE < variance < _MOST_VARIANCE and (step(variance) > variance) == rising:
        variance *= factor
    if _LEAST_VARIANCE < variance < _MOST_VARIANCE and abs(step(1.0) - 1) > 1e-12:
        variance = scipy.optimize.brentq(lambda q: step(q) - q, variance, variance * (1 / factor), rtol=1e-13)

    slope = weight_var * _moments(function, variance)[1]
    variance_slope = (step(variance * 1.0001) - step(variance * 0.9999)) / (variance * 0.0002)
    relative = slope * variance / step(variance)
    if relative > 1 + _CRITICAL:
        relative = _chaotic_slope(function, variance, weight_var / step(variance))
    return DepthScales(_depth(variance_slope), _depth(relative), _depth(slope), slope)


def _chaotic_slope(function: Function, variance: float, gain: float) -> float:
    """The slope of the correlation map at its fixed point below 1."""
    var = torch.full((1, 2), variance, dtype=torch.float64)
    difference = variance * (1 - torch.eye(2, dtype=torch.float64))[None]
    moments = SeriesMoments(function, 0 * var, var, difference * 1e-9, 1e-9, 1e7)

    def excess(distance: float) -> float:
        return gain * moments.variogram(difference * distance, all_pairs)[0][0, 0, 1].item() / distance - 1

    distance = scipy.optimize.brentq(excess, 1e-12, 1.001) if excess(1e-12) > 0 else 0.0
    return gain * variance * moments.variogram(difference * distance, all_pairs)[1][0, 0, 1].item()


def _depth(factor: float) -> float:
    return inf if abs(factor - 1) < _CRITICAL else 0.0 if factor == 0 else 1 / abs(log(abs(factor)))


def _moments(function: Function, variance: float) -> tuple[float, float]:
    """E[f²] and E[f′²] at zero mean."""
    _, power, slope_power = expectations(function, *torch.tensor([[0.0], [variance]], dtype=torch.float64))
    return power.item(), slope_power.item()


def _in_float64(activation: Function) -> Function:
    if isinstance(activation, type):
        activation = activation()
    if isinstance(activation, nn.Module):
        module = activation
        state = {name: tensor.double().cpu() for name, tensor in module.state_dict().items()}

        def call(z: Tensor) -> Tensor:
            return torch.func.functional_call(module, state, z.flatten().clone()).view_as(z)

        return call
    return lambda z: activation(z.clone())

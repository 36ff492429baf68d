"""An elementwise function of a state."""

from dataclasses import replace
from math import log

import torch

from skipscope.errors import UnsupportedError
from skipscope.graph.elementwise import Function
from skipscope.theory.context import Context
from skipscope.theory.gaussian.marginal import Marginal
from skipscope.theory.gaussian.pairs import all_pairs, neighbour_pairs
from skipscope.theory.gaussian.piecewise import PiecewiseLinear, PiecewiseLinearMoments
from skipscope.theory.gaussian.quadrature import EVEN_NODES, EVEN_WEIGHTS, expectations
from skipscope.theory.gaussian.series import SeriesMoments
from skipscope.theory.state import ZERO_BELOW, GaussianState
from skipscope.theory.tangent import derive


def activate(state: GaussianState, function: Function, context: Context) -> GaussianState:
    piecewise = PiecewiseLinear.of(function)
    if piecewise is None:  # only a piecewise linear function commutes with scaling
        state = state.rebased(state.log_scale - log(state.scale) if state.log_scale > ZERO_BELOW else 0)
    log_scale = state.log_scale if piecewise else 0.0
    if state.fixed:
        return GaussianState.uniform(_finite(function(state.mean))).scale_log(log_scale)
    if piecewise and state.fine:
        return state.fine.activate(state, piecewise, lambda cells: activate(cells, function, context))

    moments: PiecewiseLinearMoments | SeriesMoments
    if piecewise and not (state.marginal or state.mean.any()):
        moments = PiecewiseLinearMoments(piecewise, state.var)
    else:
        limits = context.tolerance, context.effort
        moments = SeriesMoments(function, state.mean, state.var, state.variogram, *limits, state.marginal)
        _finite(moments.var)
    variogram, slopes = moments.variogram(state.variogram, all_pairs)
    lag1 = state.map_lag1(lambda values: moments.variogram(values, neighbour_pairs)[0])
    marginal, gain = None, 1.0
    if context.marginals:
        typical = state.mean.mean().item(), state.var.sqrt().mean().item()
        marginal, gain = (state.marginal or Marginal.gaussian()).through(function, *typical)
    tangent = derive(state.shape, (state.tangent, slopes, log(gain or 1e-300)))
    result = GaussianState(moments.mean, moments.var, variogram, lag1, log_scale, tangent, marginal=marginal)
    if state.power_covariance is not None:
        result = _with_unequal_units(result, state.rebased(log_scale), function)
    return result.normalised()


def _with_unequal_units(result: GaussianState, state: GaussianState, function: Function) -> GaussianState:
    """A unit in which an input has more variance gives that input a larger mean, at all its positions."""
    assert state.power_covariance is not None
    values = function(state.mean[..., None] + state.var.sqrt()[..., None] * EVEN_NODES)
    slopes = values @ (EVEN_WEIGHTS * (EVEN_NODES.square() - 1) / 2)  # d mean / d log(var)
    inputs, spread = len(state.power_covariance), state.power_covariance.diagonal()[:, None]
    by_points = slopes.unflatten(1, (inputs, -1))
    covariance = by_points[..., None, None] * (
        state.power_covariance[:, None, :, None] * by_points[:, None, None]
    )
    exponent = (slopes / result.mean).nan_to_num(0, 0, 0).clamp(0, 1).view_as(by_points)
    mean = result.mean * ((exponent * (exponent - 1) * spread / 2).exp()).flatten(1)
    added = GaussianState.of_covariance(mean, covariance.reshape(result.shape))
    return replace(
        result, mean=mean, var=result.var + added.var, variogram=result.variogram + added.variogram
    )


def expected(state: GaussianState, function: Function) -> GaussianState:
    """The mean of `function` of the state, which is all that an average over units keeps."""
    mean, _, _ = expectations(function, state.mean * state.scale, state.var * state.scale**2)
    return GaussianState.uniform(_finite(mean))


def _finite(values: torch.Tensor) -> torch.Tensor:
    if not values.isfinite().all():
        raise UnsupportedError("it is not finite on the whole range of a Gaussian signal")
    return values

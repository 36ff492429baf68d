"""A state's angle and scale."""

from math import inf, log, nan, sqrt

import numpy as np
import torch
from torch import Tensor

from skipscope.graph import Value
from skipscope.theory.attention_scores import AttentionScores
from skipscope.theory.gaussian.marginal import Array
from skipscope.theory.propagate import AbstractValue
from skipscope.theory.signal import Signal
from skipscope.theory.state import ZERO_BELOW, GaussianState

_MOST_INPUTS = 512  # of a real tensor, since the cost grows with their square


def between_inputs(output: AbstractValue, value: Value) -> tuple[Array, Array, float]:
    """Of each input's flattened features: the mean square, half the mean squared distance to each other
    input's, and the logarithm of the scale at which both are given."""
    if isinstance(output, Signal):
        state, layout = output.state, output.layout
        groups, positions = len(state.mean), layout.positions
        fractions = np.outer(layout.group_fractions.numpy(), layout.position_fractions.numpy())[:, None]
        mean, var = (each.numpy().reshape(groups, -1, positions) for each in (state.mean, state.var))
        inputs = mean.shape[1]
        variogram = (
            state.variogram.numpy().reshape(groups, inputs, positions, inputs, positions).diagonal(0, 2, 4)
        )
        if mean.any():
            var, variogram = var + mean * mean, variogram + np.square(mean[:, :, None] - mean[:, None]) / 2
        return (var * fractions).sum((0, 2)), (variogram * fractions[:, None]).sum((0, 3)), state.log_scale
    if isinstance(output, AttentionScores):
        features = output.features()
    else:
        features = value.batch.split(output) if value.batch else output
    if not features.numel():
        return np.zeros(1), np.zeros((1, 1)), 0.0
    features = torch.view_as_real(features.resolve_conj()) if features.is_complex() else features
    features = features.detach().reshape(len(features) if features.ndim else 1, -1)
    state = GaussianState.of_units(features[:_MOST_INPUTS].cpu().double()).uncentred()
    return state.var[0].numpy(), state.variogram[0].numpy(), 0.0


def angles_from_variogram(power: Array, variogram: Array) -> Array:
    """(inputs, inputs). Zero vectors agree, and are at right angles to all others."""
    length = np.sqrt(np.maximum(power, 0))
    left, right = length[:, None], length[None]
    with np.errstate(all="ignore"):
        squared_sine = (variogram - (left - right) ** 2 / 2) / (2 * left * right)
    if not length.all():
        squared_sine = np.where(left * right > 0, squared_sine, (left != right) / 2)
    np.fill_diagonal(squared_sine, 0)
    return 2 * np.arcsin(np.sqrt(np.minimum(np.maximum(squared_sine, 0), 1)))


def mean_and_std(angles: Array) -> tuple[float, float]:
    """Over the pairs of distinct inputs."""
    if not (pairs := angles.size - len(angles)):
        return nan, nan
    mean = float(angles.sum()) / pairs
    deviations = angles - mean
    np.fill_diagonal(deviations, 0)
    return mean, sqrt(np.vdot(deviations, deviations) / pairs)


def log_rms(power: Array, log_scale: float) -> float:
    mean = float(power.sum()) / power.size
    return log(mean) / 2 + log_scale if mean > 0 and log_scale > ZERO_BELOW else -inf


def mean_angle(tensor: Tensor, value: Value) -> float:
    """Between the inputs of a real tensor."""
    power, variogram, _ = between_inputs(tensor, value)
    return mean_and_std(angles_from_variogram(power, variogram))[0]

"""A state's angle and scale."""

from math import inf, log, nan

import numpy as np
import torch
from torch import Tensor

from skipscope.gaussian.marginal import Array
from skipscope.graph import Value
from skipscope.theory.attention_scores import AttentionScores
from skipscope.theory.propagate import AbstractValue
from skipscope.theory.signal import Signal
from skipscope.theory.state import ZERO_BELOW, GaussianState, by_input

_MOST_INPUTS = 512  # of a real tensor, since the cost grows with their square


def between_inputs(output: AbstractValue, value: Value) -> tuple[Tensor, Tensor, float]:
    """Of each input's flattened features: the mean square, half the mean squared distance to each other
    input's, and the logarithm of the scale at which both are given."""
    if isinstance(output, Signal):
        state, layout = output.state, output.layout
        shape = (len(state.mean), -1, layout.positions)
        fractions = layout.group_fractions[:, None, None] * layout.position_fractions
        mean, power = state.mean.reshape(shape), state.power.reshape(shape)
        variogram = by_input(state.variogram, layout.positions).diagonal(dim1=2, dim2=4)
        difference = mean[:, :, None] - mean[:, None]
        return (
            (power * fractions).sum((0, 2)),
            (variogram.addcmul(difference, difference, value=0.5) * fractions[:, None]).sum((0, 3)),
            state.log_scale,
        )
    if isinstance(output, AttentionScores):
        features = output.features()
    else:
        features = value.batch.split(output) if value.batch else output
    if not features.numel():
        return torch.zeros(1), torch.zeros(1, 1), 0.0
    features = features.detach().to("cpu", torch.float64).reshape(len(features) if features.ndim else 1, -1)
    state = GaussianState.of_units(features[:_MOST_INPUTS]).uncentred()
    return state.var[0], state.variogram[0], 0.0


def angles_from_variogram(power: Tensor, variogram: Tensor) -> Array:
    """(inputs, inputs). Zero vectors agree, and are at right angles to all others."""
    length = power.sqrt().numpy()
    left, right = length[:, None], length[None]
    with np.errstate(all="ignore"):
        squared_sine = (variogram.numpy() - (left - right) ** 2 / 2) / (2 * left * right)
    if not length.all():
        squared_sine = np.where(left * right > 0, squared_sine, (left != right) / 2)
    np.fill_diagonal(squared_sine, 0)
    return 2 * np.arcsin(np.sqrt(squared_sine.clip(0, 1)))


def mean_and_std(angles: Array) -> tuple[float, float]:
    """Over the pairs of distinct inputs."""
    pairs = angles[~np.eye(len(angles), dtype=bool)]
    return (float(pairs.mean()), float(pairs.std())) if pairs.size else (nan, nan)


def log_rms(power: Tensor, log_scale: float) -> float:
    mean = power.mean().item()
    return log(mean) / 2 + log_scale if mean > 0 and log_scale > ZERO_BELOW else -inf

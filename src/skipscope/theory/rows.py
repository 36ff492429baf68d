"""A state's angle and scale."""

from math import inf, log, nan

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skipscope.graph import Value
from skipscope.theory.field import Field
from skipscope.theory.propagate import State
from skipscope.theory.scores import Scores
from skipscope.theory.signal import Signal


def between_inputs(state: State, value: Value) -> tuple[Tensor, Tensor, float]:
    """Of each input's flattened features: the mean square, half the mean squared distance to each other
    input's, and the logarithm of the scale at which both are given."""
    if isinstance(state, Signal):
        field, layout = state.field, state.layout
        shape = (len(field.mean), -1, layout.places)
        shares = layout.kind_shares[:, None, None] * layout.place_shares
        mean, power = field.mean.reshape(shape), field.power.reshape(shape)
        gap = field.gap.unflatten(2, shape[1:]).unflatten(1, shape[1:]).diagonal(dim1=2, dim2=4)
        apart = mean[:, :, None] - mean[:, None]
        return (
            (power * shares).sum((0, 2)),
            (gap.addcmul(apart, apart, value=0.5) * shares[:, None]).sum((0, 3)),
            field.log_scale,
        )
    features = (
        state.features() if isinstance(state, Scores) else value.batch.split(state) if value.batch else state
    )
    if not features.numel():
        return torch.zeros(1), torch.zeros(1, 1), 0.0
    features = features.detach().to("cpu", torch.float64).reshape(len(features) if features.ndim else 1, -1)
    field = Field.of_units(features[:512]).uncentred()
    return field.var[0], field.gap[0], 0.0


def pair_angles(power: Tensor, gap: Tensor) -> NDArray[np.float64]:
    """(inputs, inputs). Zero vectors agree, and are at right angles to all others."""
    length = power.sqrt().numpy()
    left, right = length[:, None], length[None]
    with np.errstate(all="ignore"):
        squared_sine = (gap.numpy() - (left - right) ** 2 / 2) / (2 * left * right)
    if not length.all():
        squared_sine = np.where(left * right > 0, squared_sine, (left != right) / 2)
    np.fill_diagonal(squared_sine, 0)
    return 2 * np.arcsin(np.sqrt(squared_sine.clip(0, 1)))


def mean_and_spread(angles: NDArray[np.float64]) -> tuple[float, float]:
    """Over the pairs of distinct inputs."""
    pairs = angles[~np.eye(len(angles), dtype=bool)]
    return (float(pairs.mean()), float(pairs.std())) if pairs.size else (nan, nan)


def log_rms(power: Tensor, log_scale: float) -> float:
    mean = power.mean().item()
    return log(mean) / 2 + log_scale if mean > 0 and log_scale > -1e8 else -inf

"""What one signal looks like, as fields of a `Layer`."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skipscope.measurement.angles import Geometry, as_vectors, by_class, pairs, root_mean_square, subsample

_TOKEN_PRODUCTS, _SEQUENCES, _TOKENS = 2**19, 8, 16
"""If the angles between all tokens would take more multiplications, they come from a sample of this size."""
_MOST_KEPT = 32
"""The angles between so many inputs are kept, so that the theory can choose typical inputs among them."""
_HUGE_RMS = 1e25
"""Above this scale, a sum in float32 could overflow."""


def describe(
    signal: Tensor, channel_axis: int | None, same_class: NDArray[np.bool_] | None, most: int
) -> dict[str, Any]:
    """Angles, scales and channel moments of a signal shaped (inputs, ...). `most` inputs give the angles."""
    vectors = as_vectors(signal)
    geometry = Geometry.of(subsample(vectors, most))
    rms = geometry.scale
    if len(vectors) > most:
        rms = root_mean_square(vectors)
    elif math.isfinite(rms):
        rms *= math.sqrt(geometry.lengths @ geometry.lengths / signal.numel())
    if not math.isfinite(rms):
        return {"angle": math.nan, "rms": rms, "finite": False}
    fields = {"rms": rms, **_angles(geometry, same_class)}
    if channel_axis is not None:
        fields |= _channel_moments(signal, channel_axis, rms)
    if signal.ndim == 3 and channel_axis == 2 and signal.shape[1] > 1:
        fields["token_angle"] = _token_angle(signal)
    return fields


def other_axes(signal: Tensor, axis: int | None) -> list[int]:
    return [other for other in range(signal.ndim) if other != axis]


def _angles(geometry: Geometry, same_class: NDArray[np.bool_] | None) -> dict[str, Any]:
    if not len(angles := pairs(geometry.angles)):
        return {"angle": math.nan}
    mean = float(angles.sum()) / len(angles)
    within, between = (None, None) if same_class is None else by_class(angles, same_class)
    return {
        "angle": mean,
        "angle_std": math.sqrt((angles - mean) @ (angles - mean) / len(angles)),
        "pair_angles": torch.from_numpy(geometry.angles[:_MOST_KEPT, :_MOST_KEPT].copy()),
        "angle_within": within,
        "angle_between": between,
        "effective_rank": _effective_rank(geometry),
    }


def _effective_rank(geometry: Geometry) -> float:
    """(Σλ)² / Σλ² over the eigenvalues of the batch's Gram matrix, which is tr(K)² / ‖K‖²."""
    if (longest := geometry.lengths.max()) == 0:
        return 0.0
    squares = (geometry.lengths / longest) ** 2
    return float(squares.sum() ** 2 / (squares @ np.cos(geometry.angles) ** 2 @ squares))


def _channel_moments(signal: Tensor, axis: int, rms: float) -> dict[str, float]:
    if signal.element_size() < 4 or rms > _HUGE_RMS:
        signal = signal.float() if rms <= _HUGE_RMS else signal.cpu().double()
    means = signal.mean(other_axes(signal, axis), keepdim=True)
    mean = root_mean_square(means)
    variance = (rms - mean) * (rms + mean)
    if variance < 0.01 * rms * rms:  # the difference has lost digits
        std = root_mean_square(signal - means)
        variance = std * std
    return {"channel_mean": mean, "channel_var": variance}


def _token_angle(sequences: Tensor) -> float:
    if sequences.numel() * sequences.shape[1] > _TOKEN_PRODUCTS:
        sequences = subsample(subsample(sequences, _SEQUENCES), _TOKENS, axis=1)
    angles, count = Geometry.of(sequences).angles, sequences.shape[1]
    return float(angles.sum()) / (len(angles) * count * (count - 1))

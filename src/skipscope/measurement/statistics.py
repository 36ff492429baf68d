"""What one signal looks like, as fields of a `Layer`."""

import math
from typing import Any

import torch
from torch import Tensor

from skipscope.measurement.angles import (
    angles_between,
    as_vectors,
    by_class,
    pairs,
    rescaled,
    root_mean_square,
    subsample,
)

MOST_SEQUENCES = 32
MOST_TOKENS = 128
"""The angle between tokens comes from a sample of this size, since its pairs grow with the square."""
_MOST_KEPT = 32
"""The angles between so many inputs are kept, so that the theory can choose typical inputs among them."""
_HUGE_RMS = 1e25
"""Above this scale, a sum in float32 could overflow."""


def describe(signal: Tensor, channel_axis: int | None, same_class: Tensor | None) -> dict[str, Any]:
    """Angles, scales and channel moments of a signal shaped (inputs, ...)."""
    vectors, lengths, scale = rescaled(as_vectors(signal))
    if not math.isfinite(scale):
        return {"angle": math.nan, "rms": scale, "finite": False}
    rms = scale * (float(torch.linalg.vector_norm(lengths)) / math.sqrt(signal.numel()))
    fields = {"rms": rms, **_geometry(subsample(vectors), subsample(lengths), same_class)}
    if channel_axis is not None:
        fields |= _channel_moments(signal, channel_axis, rms)
    if signal.ndim == 3 and channel_axis == 2 and signal.shape[1] > 1:
        fields["token_angle"] = _token_angle(signal)
    return fields


def other_axes(signal: Tensor, axis: int | None) -> list[int]:
    return [other for other in range(signal.ndim) if other != axis]


def _geometry(vectors: Tensor, lengths: Tensor, same_class: Tensor | None) -> dict[str, Any]:
    if len(vectors) < 2:
        return {"angle": math.nan}
    matrix = angles_between(vectors, lengths)
    angles = pairs(matrix)
    std, mean = torch.std_mean(angles, correction=0)
    within, between = (None, None) if same_class is None else by_class(angles, same_class)
    return {
        "angle": float(mean),
        "pair_angles": matrix[:_MOST_KEPT, :_MOST_KEPT].clone(),
        "angle_std": float(std),
        "angle_within": within,
        "angle_between": between,
        "effective_rank": _effective_rank(matrix, lengths),
    }


def _effective_rank(angles: Tensor, lengths: Tensor) -> float:
    """(Σλ)² / Σλ² over the eigenvalues of the batch's Gram matrix, which is tr(K)² / ‖K‖²."""
    longest = float(lengths.max())
    if longest == 0:
        return 0.0
    squares = (lengths / longest).square()
    return float(squares.sum() ** 2 / (squares @ angles.cos().square_() @ squares))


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
    tokens, lengths, _ = rescaled(subsample(subsample(sequences, MOST_SEQUENCES), MOST_TOKENS, axis=1))
    return float(pairs(angles_between(tokens, lengths)).mean())

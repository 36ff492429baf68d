"""Norms and angles that stay accurate when vectors are huge, tiny or nearly parallel."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.linalg import vector_norm

from skipscope._utils.devices import without_autocast

Array = NDArray[np.float64]

MOST_INPUTS = 1024
"""Pairs grow with the square of a batch, so the mean angles of a larger one come from this many inputs."""

_RUN = 512
"""So many float32 squares can be summed without a rounding error that shows in an angle."""
_SAFE_SQUARES = 1e-20, 1e20
"""Between these, a sum of float32 squares has lost nothing to overflow or underflow."""
_SAFE_COSINE = 0.99
"""Under it, an angle can be read from plain products without losing digits."""
_FEW_NUMBERS = 2**15
_LONGEST_SUM = 2**18
"""So many float32 squares can be summed without a rounding error that shows in a scale."""


class Geometry(NamedTuple):
    """Of vectors shaped (..., count, size)."""

    angles: Array
    """(..., count, count). Zero vectors are at angle 0 to each other, and at a right angle to any other."""
    lengths: Array
    """(..., count), in units of `scale`."""
    scale: float
    """It is not finite if any entry is not."""

    @classmethod
    def of(cls, vectors: Tensor) -> "Geometry":
        # In float64, the products of float32 numbers lose nothing. For few numbers that costs least,
        # on any device: one copy to the host is needed either way.
        widened = vectors.numel() <= _FEW_NUMBERS and vectors.dtype != torch.float64
        vectors = vectors.cpu().double() if widened else at_least_float32(vectors)
        gram = _gram(vectors).numpy().astype(np.float64, copy=False)
        squares = gram.diagonal(axis1=-2, axis2=-1)
        if _SAFE_SQUARES[0] < squares.min() and squares.max() < _SAFE_SQUARES[1]:
            lengths = np.sqrt(squares)
            cosines = gram / np.sqrt(squares[..., None] * squares[..., None, :])
            if widened or np.count_nonzero(np.abs(cosines) > _SAFE_COSINE) == lengths.size:
                return cls(np.arccos(cosines.clip(-1, 1, out=cosines)), lengths, 1.0)
        vectors, norms, scale = rescaled(vectors)
        return cls(_angles_from_chords(vectors, norms).numpy(), norms.numpy(), scale)


def mean_angle(features: Tensor, most: int = MOST_INPUTS) -> float:
    """The mean angle, in radians, over pairs of distinct rows of `features`, shaped (inputs, ...)."""
    angles = pairs(Geometry.of(as_vectors(subsample(features, most))).angles)
    return float(angles.mean()) if len(angles) else math.nan


def class_angles(features: Tensor, labels: Tensor) -> tuple[float | None, float | None]:
    """The mean angles within and between classes; None where the labels give no such pair."""
    return by_class(pairs(Geometry.of(as_vectors(subsample(features))).angles), same_class(labels))


def pair_angles(features: Tensor) -> Tensor:
    """The float64 angles between all rows of `features`: (inputs, ...) to (inputs, inputs)."""
    return torch.from_numpy(Geometry.of(as_vectors(features)).angles)


def _angles_from_chords(vectors: Tensor, lengths: Tensor) -> Tensor:
    """θ = 2 arcsin(‖u − v‖ / 2) for rescaled vectors.

    The mean direction is subtracted before the Gram matrix is formed, so small chords keep their digits.
    """
    zero = lengths == 0
    inverse = lengths.reciprocal().masked_fill(zero, 0).to(vectors).unsqueeze(-1)
    gram = torch.zeros(*lengths.shape, lengths.shape[-1], dtype=torch.float64, device="cpu")
    for block in _blocks(vectors):
        offsets = block * inverse
        offsets -= offsets.mean(-2, keepdim=True)
        gram += _gram(offsets)
    squares = gram.diagonal(dim1=-2, dim2=-1)
    chords = (squares.unsqueeze(-1) + squares.unsqueeze(-2) - 2 * gram).clamp_(0, 4).sqrt_()
    angles = chords.div_(2).asin_().mul_(2)
    return angles.masked_fill_(zero.unsqueeze(-1) != zero.unsqueeze(-2), math.pi / 2)


def _gram(vectors: Tensor) -> Tensor:
    """The products of all pairs, in the vectors' own type, on the CPU."""
    with without_autocast(vectors.device):
        return (vectors @ vectors.mT).cpu()


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def rescaled(vectors: Tensor) -> tuple[Tensor, Tensor, float]:
    """The vectors, in a type and at a scale whose squares fit; their float64 lengths; the scale taken out.

    The scale is not finite if any entry is not.
    """
    vectors = at_least_float32(vectors)
    lengths = _lengths(vectors)
    limit = torch.finfo(vectors.dtype).max ** 0.35
    shortest, longest = map(float, lengths.aminmax())
    if 1 / limit < shortest and longest < limit:
        return vectors, lengths, 1.0
    low, high = map(float, vectors.aminmax())
    peak = max(-low, high)
    if peak == 0:
        return vectors, lengths, 1.0
    vectors = vectors.cpu().double() / peak
    return vectors, _lengths(vectors), peak


def root_mean_square(tensor: Tensor) -> float:
    """The root mean square, without overflow. That of no entries is 0."""
    if not (count := tensor.numel()):
        return 0.0
    if count <= _LONGEST_SUM and tensor.dtype == torch.float32:
        square = float(vector_norm(tensor.detach())) ** 2
        if _SAFE_SQUARES[0] < square < _SAFE_SQUARES[1]:
            return math.sqrt(square / count)
    _, length, scale = rescaled(as_vectors(tensor.unsqueeze(0)))
    return scale * (float(length) / math.sqrt(tensor.numel())) if math.isfinite(scale) else scale


def as_real(tensor: Tensor) -> Tensor:
    """A complex entry becomes a pair of real ones, along a new last axis."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_vectors(features: Tensor) -> Tensor:
    """(inputs, ...) to (inputs, size), with the features in the order of memory, which spares a copy."""
    features = as_real(features)
    if not features.is_contiguous():
        features = features.permute(0, *sorted(range(1, features.ndim), key=features.stride, reverse=True))
    return features.detach().reshape(features.shape[0], -1)


def subsample(tensor: Tensor, most: int = MOST_INPUTS, axis: int = 0) -> Tensor:
    """At most `most` slices along an axis: always the same ones for the same length."""
    count = tensor.shape[axis]
    if count <= most:
        return tensor
    return tensor.index_select(axis, _chosen(count, most).to(tensor.device))


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def _chosen(count: int, most: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")[:most].clone()


def pairs(matrix: NDArray[Any]) -> NDArray[Any]:
    """One entry for each pair of distinct rows."""
    return matrix[..., _above_diagonal(matrix.shape[-1])]


@lru_cache(maxsize=8)
def _above_diagonal(count: int) -> NDArray[np.bool_]:
    return ~np.tri(count, dtype=bool)


def same_class(labels: Tensor, most: int = MOST_INPUTS) -> NDArray[np.bool_]:
    """For each pair of inputs, whether their labels agree."""
    labels = subsample(labels, most).cpu()
    return pairs((labels[:, None] == labels).numpy())


def by_class(angles: Array, same: NDArray[np.bool_]) -> tuple[float | None, float | None]:
    within, between = (float(part.mean()) if len(part) else None for part in (angles[same], angles[~same]))
    return within, between


def _blocks(vectors: Tensor) -> tuple[Tensor, ...]:
    """Runs of features that fit a CPU's cache."""
    entries = 2**17 if vectors.is_cpu else 2**24
    return vectors.split(max(512, entries * vectors.shape[-1] // vectors.numel()), dim=-1)


def _lengths(vectors: Tensor) -> Tensor:
    """Summed in short runs, and those in float64: a long float32 sum drifts by more than a small angle."""
    runs, rest = divmod(vectors.shape[-1], _RUN)
    lengths = vector_norm(vectors[..., runs * _RUN :] if runs else vectors, dim=-1).cpu().double()
    if not runs:
        return lengths
    parts = vector_norm(vectors[..., : vectors.shape[-1] - rest].unflatten(-1, (runs, _RUN)), dim=-1)
    return vector_norm(parts.cpu().double(), dim=-1).hypot(lengths)

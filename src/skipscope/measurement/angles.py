"""Norms and angles that stay accurate when vectors are huge, tiny or nearly parallel."""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

MOST_INPUTS = 1024
"""Pairs grow with the square of a batch, so the mean angles of a larger one come from this many inputs."""

_RUN = 512
"""So many float32 squares can be summed without a rounding error that shows in an angle."""


def mean_angle(features: Tensor) -> float:
    """The mean angle, in radians, over pairs of distinct rows of `features`, shaped (inputs, ...)."""
    return float(pairs(pair_angles(subsample(features))).mean())


def class_angles(features: Tensor, labels: Tensor) -> tuple[float | None, float | None]:
    """The mean angles within and between classes; None where the labels give no such pair."""
    return by_class(pairs(pair_angles(subsample(features))), same_class(labels))


def pair_angles(features: Tensor) -> Tensor:
    """The float64 angles between all rows of `features`: (inputs, ...) to (inputs, inputs).

    Two zero vectors are at angle 0, and a zero vector is at a right angle to any other.
    """
    vectors, lengths, _ = rescaled(as_vectors(features))
    return angles_between(vectors, lengths)


def angles_between(vectors: Tensor, lengths: Tensor) -> Tensor:
    """θ = 2 arcsin(‖u − v‖ / 2) for rescaled vectors: (..., count, size) to (..., count, count).

    The mean direction is subtracted before the Gram matrix is formed, so small chords keep their digits.
    """
    zero = lengths == 0
    inverse = lengths.reciprocal().masked_fill(zero, 0).to(vectors).unsqueeze(-1)
    gram = torch.zeros(*lengths.shape, lengths.shape[-1], dtype=torch.float64)
    for block in _blocks(vectors):
        offsets = block * inverse
        offsets -= offsets.mean(-2, keepdim=True)
        gram += (offsets @ offsets.mT).cpu()
    squares = gram.diagonal(dim1=-2, dim2=-1)
    chords = (squares.unsqueeze(-1) + squares.unsqueeze(-2) - 2 * gram).clamp_(0, 4).sqrt_()
    angles = chords.div_(2).asin_().mul_(2)
    return angles.masked_fill_(zero.unsqueeze(-1) != zero.unsqueeze(-2), math.pi / 2)


def rescaled(vectors: Tensor) -> tuple[Tensor, Tensor, float]:
    """The vectors, in a type and at a scale whose squares fit; their float64 lengths; the scale taken out.

    The scale is not finite if any entry is not.
    """
    if vectors.dtype not in (torch.float32, torch.float64):
        vectors = vectors.float()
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
    if not tensor.numel():
        return 0.0
    _, length, scale = rescaled(as_vectors(tensor.unsqueeze(0)))
    return scale * (float(length) / math.sqrt(tensor.numel())) if math.isfinite(scale) else scale


def as_vectors(features: Tensor) -> Tensor:
    """(inputs, ...) to (inputs, size), with the features in the order of memory, which spares a copy."""
    axes = sorted(range(1, features.ndim), key=features.stride, reverse=True)
    return features.detach().permute(0, *axes).reshape(len(features), -1)


def subsample(tensor: Tensor, most: int = MOST_INPUTS, axis: int = 0) -> Tensor:
    """At most `most` slices along an axis: always the same ones for the same length."""
    count = tensor.shape[axis]
    if count <= most:
        return tensor
    chosen = torch.randperm(count, generator=torch.Generator().manual_seed(0))[:most]
    return tensor.index_select(axis, chosen.to(tensor.device))


def pairs(matrix: Tensor) -> Tensor:
    """One entry for each pair of distinct rows."""
    rows, columns = torch.triu_indices(matrix.shape[-1], matrix.shape[-1], offset=1)
    return matrix[..., rows, columns]


def same_class(labels: Tensor) -> Tensor:
    """For each pair of inputs, whether their labels agree."""
    labels = subsample(labels).cpu()
    return pairs(labels[:, None] == labels)


def by_class(angles: Tensor, same: Tensor) -> tuple[float | None, float | None]:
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

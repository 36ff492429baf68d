"""The covariance, between points, of a small perturbation of the signal.

Each rule maps it linearly. Pushed forward from the parameters, it is the neural tangent kernel. The same
maps, transposed and applied in reverse, carry the covariance of the gradient back from the loss. So a rule
states its derivative once, and gets both.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from math import exp, inf, log

import numpy as np
from torch import Tensor

CovarianceMap = Callable[[Tensor, bool], Tensor]
"""A linear map of (groups, points, points) matrices, or its transpose if the flag is set."""
Scaled = tuple[Tensor, float]
"""A matrix, and the logarithm of a factor that would overflow it."""
Link = tuple["Tangent | None", "Tensor | CovarianceMap | None", float]
"""A parent, an entrywise factor or a map, and the logarithm of a further factor."""


_SMALLEST, _LARGEST = 1e-30, 1e30  # a matrix outside these is rescaled, long before it can overflow
_DWARFS = 100  # a zero matrix whose logarithmic factor is this much larger would erase the other term


@dataclass(eq=False, slots=True)
class Tangent:
    """Holds its matrix in forward mode (the NTK), and its links in reverse mode (gradients)."""

    shape: tuple[int, ...]
    value: Scaled | None = None
    links: tuple[Link, ...] = ()
    probe: bool = False
    """Whether `gradients` reports it."""
    log_size: float = 0.0
    """In reverse mode, a rough logarithm of how much a perturbation of the inputs has grown by here."""


def derive(shape: tuple[int, ...], *links: Link) -> Tangent | None:
    """The sum of the images of some tangents. None stands for no perturbation at all."""
    links = tuple(link for link in links if link[0] is not None)
    total = None
    for parent, linear_map, gain in links:
        assert parent
        if parent.value is None:
            return Tangent(shape, links=links, log_size=reduce(np.logaddexp, map(_log_size, links)))
        matrix, scale = parent.value
        total = _plus(total, (_apply(linear_map, matrix, False).expand(shape), scale + gain))
    return None if total is None else Tangent(shape, _normalised(total))


def gradients(output: Tangent, seed: Tensor) -> dict[Tangent, float]:
    """For each probe under `output`, the logarithm of the gradient's squared norm there."""
    waiting: Counter[Tangent] = Counter()
    stack = [output]
    while stack:
        for parent in _parents(stack.pop()):
            waiting[parent] += 1
            if waiting[parent] == 1:
                stack.append(parent)

    found, arrived, ready = {}, {output: (seed.expand(output.shape), 0.0)}, [output]
    while ready:
        tangent = ready.pop()
        matrix, scale = arrived.pop(tangent)
        if tangent.probe:
            trace = matrix.diagonal(dim1=-2, dim2=-1).sum().item()
            found[tangent] = scale + log(trace) if trace > 0 else -inf
            if trace > 0 and not _SMALLEST < trace < _LARGEST:
                matrix, scale = matrix / trace, found[tangent]
        for parent, (_, linear_map, gain) in zip(_parents(tangent), tangent.links, strict=True):
            image = _apply(linear_map, matrix, True).sum_to_size(parent.shape)
            arrived[parent] = _plus(arrived.get(parent), (image, scale + gain))
            waiting[parent] -= 1
            if not waiting[parent]:
                ready.append(parent)
        tangent.links = ()
    return found


def _log_size(link: Link) -> float:
    parent, linear_map, gain = link
    factor = linear_map.diagonal(dim1=-2, dim2=-1).mean().item() if isinstance(linear_map, Tensor) else 1
    return parent.log_size + gain + log(factor) if parent and factor > 0 else -inf


def _parents(tangent: Tangent) -> Iterable[Tangent]:
    return (parent for parent, _, _ in tangent.links if parent)


def _apply(linear_map: Tensor | CovarianceMap | None, matrix: Tensor, transpose: bool) -> Tensor:
    if linear_map is None:
        return matrix
    return matrix * linear_map if isinstance(linear_map, Tensor) else linear_map(matrix, transpose)


def _plus(first: Scaled | None, second: Scaled) -> Scaled:
    if first is None:
        return second
    (small, low), (large, high) = sorted((first, second), key=lambda term: term[1])
    if low == -inf:
        return large, high
    if high - low > _DWARFS and not large.any():
        return small, low
    return large.add(small, alpha=exp(low - high)), high


def _normalised(value: Scaled) -> Scaled:
    size = value[0].diagonal(dim1=-2, dim2=-1).max().item()
    return value if size <= 0 or _SMALLEST < size < _LARGEST else (value[0] / size, value[1] + log(size))

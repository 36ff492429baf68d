"""What is known of the numbers that a storage would hold."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache

import torch
from torch import Tensor

from skipscope.capture.lazy_init.shapes import StridedView
from skipscope.errors import UnsupportedError

SAMPLE_SIZE = 4096
LEAST_PATCH = 1 / 64  # of a storage. A smaller part would get too few entries of the sample
_SEQUENCES = 128
_RUN = 2**16


@dataclass(frozen=True, eq=False, slots=True)
class Contents:
    """A distribution, a way to compute the numbers, both or neither. A write makes new contents."""

    size: int
    sample: Tensor | None = None
    """Stands for independent entries. Its order follows the storage's."""
    patched: bool = False
    """Parts of the storage were filled separately, so each has its own part of the sample."""
    seed: int = 0
    thunk: Callable[[], Tensor] | None = None
    """Computes the whole storage. The result may be shared, and must not be written to."""
    steps: int = 0
    """How many operations the thunk replays."""

    @property
    def known(self) -> bool:
        return self.sample is not None or self.thunk is not None

    def part(self, geometry: StridedView) -> slice:
        """The entries of the sample that stand for a view."""
        start, stop = (round(each * SAMPLE_SIZE / self.size) for each in (geometry.offset, geometry.end))
        return slice(start, stop)

    def sample_at(self, geometry: StridedView) -> Tensor | None:
        if self.sample is None or not self.patched or geometry.entries < LEAST_PATCH * self.size:
            return self.sample
        part = self.sample[self.part(geometry)]
        return part[torch.arange(SAMPLE_SIZE) * len(part) // SAMPLE_SIZE]

    def materialise(self, geometry: StridedView) -> Tensor:
        """Real numbers for a view. They are the same each time, and agree where views overlap."""
        if self.thunk is not None:
            return geometry.view(self.thunk())
        sample = self.sample_at(geometry)
        if sample is None:
            raise UnsupportedError(
                "The model reads the numbers of a signal, to choose a branch or an expert for instance, "
                "and without weights there are none. Pass the built model instead of its factory."
            )
        sample, first = sample.to(geometry.dtype), geometry.offset // _RUN
        runs = sample.new_empty(geometry.end // _RUN + 1 - first, _RUN)
        for index, run in enumerate(runs, first):
            generator = torch.Generator().manual_seed(self.seed * 1_000_003 + index)
            torch.index_select(sample, 0, torch.randint(SAMPLE_SIZE, (_RUN,), generator=generator), out=run)
        return geometry.view(runs.flatten(), first * _RUN)


@lru_cache(maxsize=16)
def constant(number: float) -> Tensor:
    return torch.full((SAMPLE_SIZE,), number, dtype=torch.float32)


def uniform(index: int) -> Tensor:
    """The midpoints of equal slices of (0, 1), in an order that is balanced against other indices'."""
    return _sequences()[0][index % _SEQUENCES]


def normal(index: int) -> Tensor:
    """The same quantiles of the standard normal distribution, with its variance exactly."""
    return _sequences()[1][index % _SEQUENCES]


@cache
def _sequences() -> tuple[Tensor, Tensor]:
    points = torch.quasirandom.SobolEngine(_SEQUENCES + 1).draw(SAMPLE_SIZE, dtype=torch.float64)
    slices = (points[points[:, 0].argsort(), 1:].T * SAMPLE_SIZE).long().contiguous()
    # Unshifted, the first entry would be the lowest of every sequence, and rejection sampling would not end.
    shifts = torch.randint(SAMPLE_SIZE, (_SEQUENCES, 1), generator=torch.Generator().manual_seed(0))
    uniforms = ((slices ^ shifts).double() + 0.5) / SAMPLE_SIZE
    normals = torch.special.ndtri(uniforms)
    return uniforms.float(), (normals / normals.square().mean().sqrt()).float()

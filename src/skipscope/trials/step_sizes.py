"""How the size of an optimiser's steps develops, whatever its rate says.

Some optimisers warm up inside `step`, as RAdam and the schedule-free ones do. Others estimate their rate,
from a tiny first guess, as Prodigy and D-Adaptation do. Neither shows in a group's `lr`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

STRIDE = 10
"""The number of steps from one measured step to the next."""
_GROWTH, _GROWTH_BEYOND_GRADIENT = 1.4, 1.2
"""From the first third of a run to the last. Momentum alone gives less."""
_SMALL_UPDATE, _LEAST_TRAVEL = 0.003, 0.1
"""Relative to the weights: one step, and all those of a run."""
_HELD_BACK, _OUTGROWN = 0.02, 10
_PATIENCE = 500
"""An estimate of the rate that has not grown in so many steps never will."""


class MeasuredStep(NamedTuple):
    """The numbers are medians over a few weights."""

    rate: float
    """The sum over the groups, or 1 if they have none."""
    gradient: float
    update: float
    """Relative to the weights."""
    share: float
    """The update, as a fraction of the smaller of those that SGD and Adam make at this rate."""

    @classmethod
    def of(cls, rates: Sequence[float], tensors: Iterable[tuple[float, float, float]]) -> "MeasuredStep":
        """For each tensor, the root mean square of its numbers, its gradient and its relative change."""
        lowest = min(filter(None, rates), default=1.0)
        rows = [
            (gradient, update, update * size / (lowest * min(gradient, 1)))
            for size, gradient, update in tensors
            if size > 0 and gradient > 0
        ]
        return cls(sum(rates) or 1.0, *map(median, zip(*rows or [(1.0, 0.0, 1.0)], strict=True)))


@dataclass(frozen=True)
class StepHistory:
    steps: Sequence[MeasuredStep] = ()
    """One in every `STRIDE`."""
    is_stock: bool = True
    """The optimisers are PyTorch's own, whose steps are in proportion to their rates."""

    @property
    def is_held_back(self) -> bool:
        """Whether the optimiser takes tiny steps, far smaller than its rate and the gradient would give."""
        last = self.steps[-1] if self.steps and not self.is_stock else None
        return last is not None and last.share < _HELD_BACK and last.update < _SMALL_UPDATE

    @property
    def is_growing(self) -> bool:
        """Whether small steps keep growing, and neither the rate nor the gradient accounts for that."""
        if not (width := len(self.steps) // 3) or self.steps[-1].update >= _SMALL_UPDATE:
            return False
        thirds = self.steps[:width], self.steps[width:-width], self.steps[-width:]
        first, middle, last = (median(each.update / each.rate for each in third) for third in thirds)
        before, _, after = (median(each.gradient for each in third) for third in thirds)
        outgrows_gradient = last / after > _GROWTH_BEYOND_GRADIENT * first / before
        return first < middle < last and last > _GROWTH * first and outgrows_gradient

    def is_warming_up(self, taken: int, planned: int) -> bool:
        """Whether the steps that are still to come may be of a useful size."""
        if taken >= planned:
            return False
        if self.is_held_back and taken < _PATIENCE:
            return True
        return self.is_growing and self.steps[-1].update * planned**2 / (2 * taken) > _LEAST_TRAVEL

    def full_updates(self, first: tuple[float, ...], peak: float) -> tuple[float, ...]:
        """The size of each group's first step, unless the optimiser has since chosen a far larger one."""
        if self.is_stock or not self.steps:
            return first
        least = max(each.rate for each in self.steps) / 2
        later = max(each.update / each.rate for each in self.steps if each.rate > least) * (peak or 1)
        return (later,) * len(first) if later > _OUTGROWN * max(first) else first

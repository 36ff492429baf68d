"""The losses of a run so far, beside those of a constant guess."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, stdev

FAINT_IMPROVEMENT = 0.02
"""A relative improvement this small is about as large as its own noise, in a trial's last steps."""
LEAD = 0.1
"""A run that has beaten a constant guess by this much learns, however slowly it goes on."""
CLEAR_IMPROVEMENT = 0.3
"""Hardly any run fails once it has improved this much."""

_CERTAIN, _LEAST_FALL = 4, 0.005
"""In standard errors, and as a fraction of the loss."""


def has_fallen(losses: Sequence[float]) -> bool:
    """Whether the last third lies below the first losses, by more than noise explains."""
    third = len(losses) // 3
    if third < 3 or not math.isfinite(sum(losses)):
        return False
    last, noise = fmean(losses[-third:]), _noise(losses[-third:])
    for count in {min(4**power, third) for power in range(1, 6)}:
        first = fmean(losses[:count])
        error = math.hypot(_noise(losses[: max(count, 12)]) / math.sqrt(count), noise / math.sqrt(third))
        if first - last > max(_CERTAIN * error, _LEAST_FALL * abs(first)):
            return True
    return False


def still_falls(losses: Sequence[float]) -> bool:
    """Whether it has gone on falling after the first third, by when a constant is learned."""
    return has_fallen(losses[len(losses) // 3 :])


def _noise(losses: Sequence[float]) -> float:
    """Their standard deviation about a trend. Neighbours differ by 2σ/√π on average."""
    return fmean(abs(second - first) for first, second in pairwise(losses)) * math.sqrt(math.pi) / 2


@dataclass
class LossCurve:
    loss_headroom: float
    """How far the loss could fall below the guess's."""
    losses: list[float]
    constants: list[float] = field(default_factory=list)

    def relative_improvement(self, thirds_ago: int = 0) -> float:
        """The fraction of the headroom by which the loss beat the guess's, in the last third of the steps."""
        width = max(len(self.losses) // 3, 1)
        return fmean(self._improvements[max(len(self.losses) - (thirds_ago + 1) * width, 0) :][:width])

    @property
    def _improvements(self) -> list[float]:
        pairs = zip(self.constants, self.losses, strict=True)
        return [(constant - loss) / self.loss_headroom for constant, loss in pairs]

    @property
    def is_clear(self) -> bool:
        return self.relative_improvement() > CLEAR_IMPROVEMENT

    @property
    def starts_ahead(self) -> bool:
        return self.constants[0] - self.losses[0] > CLEAR_IMPROVEMENT * self.loss_headroom

    @property
    def is_surely_ahead(self) -> bool:
        """Whether the last third beat the guess by more than noise explains."""
        last = self._improvements[-max(len(self.losses) // 3, 2) :]
        fitted = list(dict.fromkeys(self.constants))  # the others are estimated from these
        errors = (stdev(each) / math.sqrt(len(each)) if each[1:] else 0.0 for each in (last, fitted))
        error = math.hypot(next(errors), next(errors) / self.loss_headroom)
        return self.relative_improvement() > max(_CERTAIN * error, 2 * FAINT_IMPROVEMENT)

    @property
    def is_tied(self) -> bool:
        """Whether the improvement is faint, and within two of its standard errors."""
        last = self._improvements[-max(len(self.losses) // 3, 2) :]
        error = stdev(last) / math.sqrt(len(last)) if len(last) > 1 else 0.0
        return self.relative_improvement() < min(2 * error, 2 * FAINT_IMPROVEMENT)

    @property
    def takes_off(self) -> bool:
        """Whether the loss has beaten the guess's, and falls ever faster, as it does on leaving a plateau."""
        last, middle, first = map(self.relative_improvement, range(3))
        return last > LEAD and last - middle > 1.5 * abs(middle - first)

    @property
    def has_come_down(self) -> bool:
        """Whether the run was spent on falling from far above the guess's loss, and is about to pass it."""
        last, middle, first = map(self.relative_improvement, range(3))
        is_brisk = last - middle > LEAD and still_falls(self.losses)
        is_near = last > -LEAD or last + (last - middle) / 2 > 0
        return first < -CLEAR_IMPROVEMENT and is_near and is_brisk

    @property
    def has_stalled(self) -> bool:
        """Whether the loss has stopped falling, and has not beaten the guess's."""
        return (
            self.relative_improvement() < FAINT_IMPROVEMENT
            and self.relative_improvement() - self.relative_improvement(1) < FAINT_IMPROVEMENT
        )

    @property
    def has_risen(self) -> bool:
        return max(self.losses) > self.losses[0] + max(abs(self.losses[0]), self.loss_headroom) / 2

    @property
    def is_catching_up(self) -> bool:
        """Whether the loss falls fast enough to pass the guess's in two more thirds."""
        now, pace = self.relative_improvement(), self.relative_improvement() - self.relative_improvement(1)
        return (
            not self.has_risen
            and pace > 2 * FAINT_IMPROVEMENT
            and 2 * FAINT_IMPROVEMENT - 2 * pace < now < FAINT_IMPROVEMENT
        )

"""Whether a run's losses show that it learns."""

from dataclasses import dataclass

from skipscope.trials.loss_curve import LEAD, has_fallen, still_falls
from skipscope.watching.divergence import Divergence
from skipscope.watching.history import History
from skipscope.watching.setup_judge import SetupJudge

_CLEAR_FALL = 0.3
"""A run whose loss has lost this fraction learns, whether or not the loss could be checked."""


@dataclass(frozen=True)
class RunProgress:
    setup: SetupJudge
    history: History
    divergence: Divergence
    has_layers: bool
    """False for bare scalars, whose set-up needs no check."""

    @property
    def can_tell(self) -> bool:
        """Whether enough is known to call it healthy."""
        found = self.setup.found
        if found.learns or ((bool(found.checked) or not self.has_layers) and self.is_shown):
            return True
        return not self.can_be_judged and (found.has_checked_optimizer or not self.has_layers)

    @property
    def is_shown(self) -> bool:
        found = self.setup.found
        if not self.setup.objective.kind.must_fall:
            return False
        if found.constant_loss is not None:
            return found.learns or self.beats_constant()
        if found.any_fall_is_progress:
            return found.learns or self.has_fallen
        least = LEAD if still_falls(self._mean_losses) else _CLEAR_FALL
        return found.learns or self.has_lost(least)

    @property
    def can_be_judged(self) -> bool:
        """A loss that has no floor may be a likelihood, which falls, or only a means to a gradient."""
        found, kind = self.setup.found, self.setup.objective.kind
        has_no_floor = kind.must_beat_constant and found.has_checked_loss and found.constant_loss is None
        return kind.must_fall and (self.is_shown or not (has_no_floor or not self.has_layers))

    @property
    def has_fallen(self) -> bool:
        return has_fallen(self._mean_losses)

    def has_lost(self, fraction: float = _CLEAR_FALL) -> bool:
        """Of its first loss."""
        loss = self.divergence.loss
        return loss.smoothed < loss.first - fraction * abs(loss.first)

    def beats_constant(self, lead: float = LEAD) -> bool:
        constant = self.setup.found.constant_loss
        return constant is not None and self.divergence.loss.smoothed < constant - lead * abs(constant)

    @property
    def _mean_losses(self) -> list[float]:
        return [mean for _, mean, _ in self.history.losses]

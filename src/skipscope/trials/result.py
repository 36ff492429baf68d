"""What a trial saw."""

import math
from dataclasses import dataclass, field

from skipscope.results.records import Trial, Verdict

_CLEARLY_BETTER, _FAIR_CHANCE = 1.5, 3.0
"""In log-odds of failure. Two trials of one set-up differ by about 1."""


@dataclass(frozen=True, kw_only=True)
class TrialResult:
    """The part that users see, and what only the checks need."""

    trial: Trial
    features: dict[str, float] = field(default_factory=dict)
    """What the forecast was made from."""
    score: float | None = None
    """The log-odds that the whole run fails. None where the loss does not measure progress."""
    relative_improvement: float | None = None
    """The fraction of the possible fall by which the last steps beat a constant guess."""
    first_updates: tuple[float, ...] = ()
    """For each parameter group, the typical change of a weight at the full rate, relative to its size."""
    sets_own_rate: bool = False
    """The optimiser has no rate, or the size of its steps does not follow from it."""
    has_sound_end: bool = False
    """The loss does not measure progress, but the steps have led to weights that are under no suspicion."""
    largest_update: float = 0.0
    """The whole change of the weight matrix that changed most, relative to its size."""
    unchanged: float = 0.0
    """The fraction of weights that had a gradient, and that half precision kept from moving."""
    shrinkage: float = 0.0
    """The cosine between the weights' change and the direction to zero."""
    last_pass: tuple[object, ...] = ()
    """Facts about a pass that was not finite, and ended the trial although the weights were still sound."""

    @property
    def learns(self) -> bool:
        return self.verdict == "healthy"

    @property
    def fails(self) -> bool:
        """Whether it foretells a failure. One that cannot tell neither learns nor fails."""
        return self.verdict in ("at_risk", "failing")

    @property
    def first_update(self) -> float:
        return max(self.first_updates, default=0.0)

    @property
    def has_risen(self) -> bool:
        """Whether the loss or its gradient stopped being finite, or the loss doubled."""
        first, *later = self.trial.losses
        return self.score == math.inf or any(loss > first + abs(first) for loss in later)

    def improves_on(self, other: "TrialResult | None") -> bool:
        """Whether it learns, or has a fair chance and a clearly better one than the other trial."""
        if other and other.verdict == "healthy":
            return False
        has_chance = self.score is not None and self.score < _FAIR_CHANCE
        return self.verdict == "healthy" or (has_chance and self.is_clearly_better_than(other))

    def is_clearly_better_than(self, other: "TrialResult | None") -> bool:
        theirs = math.inf if other is None or other.score is None else other.score
        return self.score is not None and self.score < theirs - _CLEARLY_BETTER

    @property
    def verdict(self) -> Verdict | None:
        return self.trial.verdict

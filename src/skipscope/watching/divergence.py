"""Warns when a run is going wrong. `python -m benchmarks.instability --fit` gives the main threshold."""

import math
from collections.abc import Sequence
from statistics import median

import numpy as np

from skipscope.diagnosis.fault import Severity
from skipscope.diagnosis.trial import FIRST_TRIAL
from skipscope.records import Finding, Sample
from skipscope.report.format import degrees, number, percent, share
from skipscope.watching.movements import Movement, Movements
from skipscope.watching.weight_sample import Array, StepSizes

THRESHOLD = 0.0034
"""For the loss's rise times the typical relative update. Healthy runs have one or the other, but not both."""
_LARGEST_UPDATE = 0.03
"""Larger ones count as this, since a network whose norms undo their scale can bear them."""
_WHILE_RISING, _ONCE_LOWERED, _RECENT = 2, 1 / 2, 20
"""A rise counts more if the rate has reached a new peak within so many steps, and less below its peak."""
_SMOOTHING, _NOISE_SMOOTHING, _UPDATE_SMOOTHING, _DEVIATIONS = 0.15, 0.02, 0.65, 3
_FITTED_STEPS = 1000
"""The threshold was fitted on runs of up to this length. In a longer one, noise reaches further."""
_SLIGHT_RISE, _CLEAR_RISE, _FAILED_RISE = 0.03, 0.3, 0.5
_RECOVERY = 20
"""A loss has recovered after so many steps with no more than a slight rise."""
_HUGE_LOGIT = 1000
"""Harm starts about here (Wortsman and others, arXiv 2309.14322)."""
_ALL_DEAD, _FEW_DEAD = 0.97, 0.6
_COLLAPSED, _OPEN = math.radians(1), math.radians(15)
_LOWER_RATE = "Go back to a checkpoint from before then, and lower the learning rate"


class LossRise:
    """How much of its fall a loss has given back, beyond what its noise explains."""

    def __init__(self) -> None:
        self.first = self.start = self.smoothed = self.best = 0.0
        """`start` is the first loss too, until that of a constant guess is known."""
        self._first: list[float] = []
        self._last, self._jitter, self.steps = 0.0, 0.0, 0

    def add(self, loss: float) -> float:
        self.steps += 1
        if self.steps <= 5:
            self._first.append(loss)
            self.first = self.start = median(self._first)
        if self.steps > 1:
            self._jitter += max(_NOISE_SMOOTHING, 1 / (self.steps - 1)) * (
                abs(loss - self._last) - self._jitter
            )
        self.smoothed += max(_SMOOTHING, 1 / self.steps) * (loss - self.smoothed)
        # The first few losses are too noisy to set a record.
        self.best = min(self.best, self.smoothed) if self.steps > _RECENT else self.smoothed
        self._last = loss
        return self._beyond(_DEVIATIONS + max(_noise_range(self.steps) - _noise_range(_FITTED_STEPS), 0))

    @property
    def certain_rise(self) -> float:
        """The rise beyond the widest range that noise reaches in so many steps."""
        return self._beyond(_noise_range(self.steps))

    def _beyond(self, deviations: float) -> float:
        # Of independent normal losses, neighbours differ by 2σ/√π on average.
        noise = self._jitter * math.sqrt(math.pi) / 2 * math.sqrt(_SMOOTHING / 2)
        return max(self.smoothed - self.best - deviations * noise, 0) / self.fall

    @property
    def fall(self) -> float:
        """A run that starts from trained weights has little to give back."""
        return max(self.start - self.best, abs(self.start) / 4, 1e-30)


class Divergence:
    def __init__(self) -> None:
        self.loss, self.risk, self.highest_risk = LossRise(), 0.0, 0.0
        self.follows_loss = True
        """False for a loss that does not measure progress."""
        self._movements = Movements()
        self._updates: Array = np.zeros(0)
        self._names: Sequence[str] = ()
        self._typical_update, self._peak_rate, self._steps_since_peak = 0.0, 0.0, 0
        self._first_logits: dict[str, float] = {}
        self._least_dead: dict[str, float] = {}
        self._widest_angles: dict[str, float] = {}
        self._rise, self._calm_steps, self._layers_have_failed = 0.0, 0, False

    @property
    def near_threshold(self) -> bool:
        """Whether a sample before its time would help to tell what moves first."""
        return self.risk > THRESHOLD / 3

    @property
    def severity(self) -> Severity:
        """That of a warning now. One that rested on the loss is a note once the loss has recovered."""
        if self.follows_loss and self._rise > _FAILED_RISE:
            return "failing"
        return "note" if self._calm_steps > _RECOVERY and not self._layers_have_failed else "at_risk"

    def restart(self) -> None:
        """Forget the loss and the layers so far."""
        self.loss, self._first_logits, self._least_dead, self._widest_angles = LossRise(), {}, {}, {}

    def after_sizes(self, step: int, sizes: StepSizes) -> None:
        updates, names = np.nan_to_num(sizes.update), sizes.names
        last = self._updates if names is self._names else updates
        self._updates, self._names = last + _UPDATE_SMOOTHING * (updates - last), names
        self._typical_update = median(self._updates.tolist())
        self._movements.add_step(step, sizes, is_calm=not self._rise)

    def after_step(self, loss: float, rate: float) -> Finding | None:
        if not math.isfinite(loss):
            return None
        rise, typical = self.loss.add(loss), self._typical_update
        self._rise, weight = rise, self._weight_of(rate)
        self._calm_steps = self._calm_steps + 1 if rise < _SLIGHT_RISE else 0
        if self.loss.steps <= FIRST_TRIAL or not self.follows_loss or not self._names:
            return None
        self.risk = rise * min(typical, _LARGEST_UPDATE) * weight
        self.highest_risk = max(self.highest_risk, self.risk)
        if self.risk < THRESHOLD and self.loss.certain_rise < _CLEAR_RISE:
            return None
        self._calm_steps = 0
        message = f"The smoothed loss has risen from {number(self.loss.best)} to {number(self.loss.smoothed)}"
        message += f", while each step changes the weights by {share(typical)}."
        if first := self._movements.first():
            return _diverging(
                first.layer, f"{message} {_moved_first(first)}", f"{_LOWER_RATE}, or clip the gradient."
            )
        layer = self._names[int(self._updates.argmax())]
        message += (
            f" No layer has moved far yet, and {layer} has the largest update, {share(self._updates.max())}."
        )
        return _diverging(layer, message, f"{_LOWER_RATE}, or end the warm-up sooner.")

    def _weight_of(self, rate: float) -> float:
        self._steps_since_peak = 0 if rate > self._peak_rate else self._steps_since_peak + 1
        self._peak_rate = max(self._peak_rate, rate)
        if rate < self._peak_rate:
            return _ONCE_LOWERED
        return _WHILE_RISING if self._steps_since_peak < _RECENT else 1

    def after_samples(self, samples: Sequence[Sample]) -> Finding | None:
        self._movements.add_samples(samples, is_calm=not self._rise)
        checks = self._huge_logit, self._dying_units, self._collapse
        found = [finding for check in checks for finding in map(check, samples) if finding]
        self._layers_have_failed = bool(found) and samples[0].step >= FIRST_TRIAL
        return found[0] if self._layers_have_failed else None

    def _huge_logit(self, sample: Sample) -> Finding | None:
        if (logit := sample.attention_logit) is None:
            return None
        first = self._first_logits.setdefault(sample.layer, logit)
        if not logit > max(_HUGE_LOGIT, 10 * first):
            return None
        return _diverging(
            sample.layer,
            f"The largest attention logit at {sample.layer} has grown from {number(first)} to "
            f"{number(logit)}, so each token attends to one other only. Runs diverge as this goes on.",
            "Normalise the queries and the keys, lower the learning rate, or raise the weight decay.",
        )

    def _dying_units(self, sample: Sample) -> Finding | None:
        if sample.dead is None:
            return None
        least = self._least_dead[sample.layer] = min(self._least_dead.get(sample.layer, 1), sample.dead)
        if sample.dead < _ALL_DEAD or least > _FEW_DEAD:
            return None
        message = (
            f"The dead units at {sample.layer} have grown from {percent(least)} to {percent(sample.dead)}."
        )
        return _diverging(sample.layer, message, f"{_LOWER_RATE}, or put a norm before the activation.")

    def _collapse(self, sample: Sample) -> Finding | None:
        """Early on, a sound network may give all inputs nearly the mean target."""
        if sample.angle is None:
            return None
        widest = self._widest_angles[sample.layer] = max(
            self._widest_angles.get(sample.layer, 0), sample.angle
        )
        if not sample.angle < _COLLAPSED < _OPEN < widest or sample.step < 2 * FIRST_TRIAL:
            return None
        return _diverging(
            sample.layer,
            f"Inputs are becoming indistinguishable at {sample.layer}: the mean angle between them has "
            f"fallen from {degrees(widest)} to {degrees(sample.angle)}.",
            f"{_LOWER_RATE} or the weight decay. If the loss compares views, check that a constant output "
            "cannot minimise it.",
        )


def _noise_range(count: int) -> float:
    """From the lowest to the highest of so many normal numbers, in standard deviations."""
    return 2 * math.sqrt(2 * math.log1p(count))


def _moved_first(movement: Movement) -> str:
    return (
        f"The first to move was the {movement.quantity} of {movement.layer}, at step {movement.step:,}. "
        f"It was {movement.before}, and is now {movement.after}."
    )


def _diverging(layer: str, message: str, remedy: str) -> Finding:
    return Finding(code="diverging", severity="at_risk", layer=layer, message=message, remedy=remedy)

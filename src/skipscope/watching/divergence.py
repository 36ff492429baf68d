"""Follows the loss, the updates and the layers of a run, for the signs that it is going wrong."""

import math
from collections.abc import Hashable, Mapping, Sequence
from statistics import median

import numpy as np

from skipscope.diagnosis.collectors.loop import LayerTrends, Recovery, RisingLoss
from skipscope.diagnosis.collectors.trial import FIRST_TRIAL
from skipscope.diagnosis.rules.loop.diverging import THRESHOLD
from skipscope.results.records import Sample
from skipscope.trials.objective_kind import ObjectiveKind
from skipscope.watching.movements import Movements
from skipscope.watching.weight_sample import Array, StepSizes

_LARGEST_UPDATE = 0.03
"""Larger ones count as this, since a network whose norms undo their scale can bear them."""
_WHILE_RISING, _ONCE_LOWERED, _RECENT = 2, 1 / 2, 20
"""A rise counts more if the rate has reached a new peak within so many steps, and less below its peak."""
_SMOOTHING, _NOISE_SMOOTHING, _UPDATE_SMOOTHING, _DEVIATIONS = 0.15, 0.02, 0.65, 3
_FITTED_STEPS = 1000
"""The threshold was fitted on runs of up to this length. In a longer one, noise reaches further."""
_SLIGHT_RISE = 0.03
_MOST_NOISE = 0.08
"""The loss of tiny batches is smoothed for longer, until its noise is this fraction of its fall."""


class LossRise:
    """How much of its fall a loss has given back, beyond what its noise explains."""

    def __init__(self) -> None:
        self.first = self.start = self.smoothed = self.best = 0.0
        """`start` is the first loss too, until that of a constant guess is known."""
        self.is_reweighted = False
        """While a weight in the loss grows, only a rise past `start` counts."""
        self._smoothing = _SMOOTHING
        self._first: list[float] = []
        self._last, self._jitter, self.steps = 0.0, 0.0, 0
        self._resumed_at = 0

    def resume(self) -> None:
        """After a pause, in which the weights may have been replaced, its record no longer counts."""
        self._resumed_at = self.steps

    def add(self, loss: float) -> float:
        self.steps += 1
        if self.steps <= 5:
            self._first.append(loss)
            self.first = self.start = median(self._first)
        if self.steps > 1:
            self._jitter += max(_NOISE_SMOOTHING, 1 / (self.steps - 1)) * (
                abs(loss - self._last) - self._jitter
            )
        self.smoothed += max(self._smoothing, 1 / self.steps) * (loss - self.smoothed)
        # The first few losses are too noisy to set a record.
        is_settled = self.steps - self._resumed_at > _RECENT
        self.best = min(self.best, self.smoothed) if is_settled else self.smoothed
        self.best = max(self.best, min(self.smoothed, self.start)) if self.is_reweighted else self.best
        self._last = loss
        rise = self._beyond(_DEVIATIONS + max(_noise_range(self.steps) - _noise_range(_FITTED_STEPS), 0))
        if not rise and self.steps > _RECENT:
            steady = 2 * (_MOST_NOISE * self.fall / (self._deviation or 1e-30)) ** 2
            self._smoothing = min(max(steady, _NOISE_SMOOTHING), _SMOOTHING)
        return rise

    @property
    def _deviation(self) -> float:
        """Of independent normal losses, neighbours differ by 2σ/√π on average."""
        return self._jitter * math.sqrt(math.pi) / 2

    @property
    def certain_rise(self) -> float:
        """The rise beyond the widest range that noise reaches in so many steps."""
        return self._beyond(_noise_range(self.steps))

    def _beyond(self, deviations: float) -> float:
        noise = self._deviation * math.sqrt(self._smoothing / 2)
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
        self.layers_have_failed = False
        """Whether the latest sample has shown a fault."""
        self._movements = Movements()
        self._updates: Array = np.zeros(0)
        self._names: Sequence[str] = ()
        self._typical_update, self._peak_rate, self._steps_since_peak = 0.0, 0.0, 0
        self._first_logits: dict[str, float] = {}
        self._least_dead: dict[str, float] = {}
        self._widest_angles: dict[str, float] = {}
        self._widest_spreads: dict[str, float] = {}
        self._weights: Mapping[Hashable, float] | None = None
        self._rise, self._calm_steps, self._batch_sizes = 0.0, 0, (0, 0)

    @property
    def near_threshold(self) -> bool:
        """Whether a sample before its time would help to tell what moves first."""
        return self.risk > THRESHOLD / 3

    def recovery(self) -> Recovery:
        return Recovery(self._rise if self.follows_loss else 0.0, self._calm_steps, self.layers_have_failed)

    def restart(self) -> None:
        """Forget the loss and the layers so far."""
        self.loss, self._first_logits, self._least_dead = LossRise(), {}, {}
        self._widest_angles, self._widest_spreads = {}, {}

    def after_sizes(self, step: int, sizes: StepSizes) -> None:
        updates, names = np.nan_to_num(sizes.update), sizes.names
        last = self._updates if names is self._names else updates
        self._updates, self._names = last + _UPDATE_SMOOTHING * (updates - last), names
        self._typical_update = median(self._updates.tolist())
        self._movements.add_step(step, sizes, is_calm=not self._rise)

    def after_step(self, loss: float, rate: float, examples: int = 0) -> RisingLoss | None:
        """An epoch's last batch may be short. Its loss is then noisy or, if that is a sum, too low."""
        is_short = examples < self._batch_sizes[0] == self._batch_sizes[1]
        self._batch_sizes = self._batch_sizes[1], examples
        if is_short or not math.isfinite(loss):
            return None
        rise, typical = self.loss.add(loss), self._typical_update
        self._rise, weight = rise, self._weight_of(rate)
        self._calm_steps = self._calm_steps + 1 if rise < _SLIGHT_RISE or not self.follows_loss else 0
        if self.loss.steps <= FIRST_TRIAL or not self.follows_loss or not self._names:
            return None
        self.risk = rise * min(typical, _LARGEST_UPDATE) * weight
        self.highest_risk = max(self.highest_risk, self.risk)
        if not (self.near_threshold or (rise and self.loss.certain_rise)):
            return None
        largest = self._names[int(self._updates.argmax())], float(self._updates.max())
        best, smoothed, certain_rise = self.loss.best, self.loss.smoothed, self.loss.certain_rise
        return RisingLoss(best, smoothed, self.risk, certain_rise, typical, largest, self._movements.first())

    def _weight_of(self, rate: float) -> float:
        self._steps_since_peak = 0 if rate > self._peak_rate else self._steps_since_peak + 1
        self._peak_rate = max(self._peak_rate, rate)
        if rate < self._peak_rate:
            return _ONCE_LOWERED
        return _WHILE_RISING if self._steps_since_peak < _RECENT else 1

    def after_samples(
        self, samples: Sequence[Sample], kind: ObjectiveKind, *, beats_constant: bool
    ) -> LayerTrends | None:
        """None during the run's start, which has checks of its own."""
        self._movements.add_samples(samples, is_calm=not self._rise)
        for each in samples:
            if each.attention_logit is not None:
                self._first_logits.setdefault(each.layer, each.attention_logit)
            if each.dead is not None:
                self._least_dead[each.layer] = min(self._least_dead.get(each.layer, 1), each.dead)
            if each.angle is not None:
                self._widest_angles[each.layer] = max(self._widest_angles.get(each.layer, 0), each.angle)
                spread = each.angle * (each.rms or 0)
                self._widest_spreads[each.layer] = max(self._widest_spreads.get(each.layer, 0), spread)
        if samples[0].step < FIRST_TRIAL:
            return None
        soundest = self._first_logits, self._least_dead, self._widest_angles, self._widest_spreads
        logits, dead, angles, spreads = map(dict, soundest)
        return LayerTrends(tuple(samples), logits, dead, angles, spreads, kind, beats_constant)

    def after_loss_weights(self, weights: Mapping[Hashable, float]) -> bool:
        """Whether a term of the loss counts for more than at the last sample, and none for less."""
        earlier, self._weights = self._weights, weights
        changes = (
            [abs(now) - abs(earlier.get(key, 0.0)) for key, now in weights.items()]
            if earlier is not None
            else []
        )
        self.loss.is_reweighted = bool(changes) and min(changes) >= 0 < max(changes)
        return self.loss.is_reweighted


def _noise_range(count: int) -> float:
    """From the lowest to the highest of so many normal numbers, in standard deviations."""
    return 2 * math.sqrt(2 * math.log1p(count))

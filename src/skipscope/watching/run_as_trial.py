"""The steps that a loop has taken, in the place of a diagnosis's trial."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from statistics import fmean

from torch import Tensor

from skipscope.capture import Batch, preserved
from skipscope.diagnosis.collectors.forecast import use_of_inputs, verdict_by_steps
from skipscope.diagnosis.collectors.loss_terms import DrownedTerm
from skipscope.diagnosis.collectors.measured_pass import measure
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.passes import Passes
from skipscope.diagnosis.collectors.remedies import LARGE_UPDATE
from skipscope.diagnosis.collectors.suspicion import has_degenerate_features, suspicion
from skipscope.diagnosis.collectors.trial import BUDGET, FIRST_TRIAL, STAGE, TakenSteps, result_of
from skipscope.diagnosis.examine import Examination, examine
from skipscope.diagnosis.facts import Facts
from skipscope.trials.constant_guess import ConstantGuess
from skipscope.trials.loss_curve import (
    CLEAR_IMPROVEMENT,
    FAINT_IMPROVEMENT,
    LEAD,
    LossCurve,
    has_fallen,
    still_falls,
)
from skipscope.trials.objective_kind import ObjectiveKind
from skipscope.trials.result import TrialResult
from skipscope.trials.step_sizes import MeasuredStep
from skipscope.trials.training_setup import DEFAULT_STEPS, Schedule, TrainingSetup
from skipscope.watching.optimizer_start import OptimizerStart

_MOST_ODDS = 1.0
"""A long run's failure is so certain that any short trial of a remedy would look better."""
_LONG_ENOUGH = 16 * FIRST_TRIAL
"""A large model that has not beaten a constant guess after so many steps is no slow starter."""


@dataclass
class RunAsTrial:
    optimizers: list[OptimizerStart]
    losses: list[float]
    rates: list[tuple[float, ...]]
    has_one_loss: bool
    finite: bool
    is_whole_run: bool
    kind: ObjectiveKind
    batches: Sequence[tuple[int | None, Batch]] = ()
    """Each with its step."""
    changes: Sequence[tuple[str | None, Tensor, Tensor]] = ()
    later: Mapping[Tensor, Tensor] = field(default_factory=dict)
    """For each weight of the replica, the numbers that the user's has now, if they are known."""
    entropy: float | None = None
    """The loss of a constant guess, where the loss cannot be run to find it."""
    curve: LossCurve | None = None
    has_penalty: bool = False
    measured: Sequence[MeasuredStep] = ()
    with_new_weights: float | None = None
    """The relative improvement that new weights made in their short trial, at an earlier look."""

    def __post_init__(self) -> None:
        taken, length = (
            len(self.losses),
            max((each.planned_steps or 0 for each in self.optimizers), default=0),
        )
        is_planned = length >= max(taken, FIRST_TRIAL)  # a shorter run is a rehearsal of the real one
        self.is_whole_run &= taken > BUDGET or (is_planned and length == taken)
        self._length = taken if self.is_whole_run else length if is_planned else None
        self._steps = self._length or max(DEFAULT_STEPS, 4 * taken)
        groups = [group for each in self.optimizers for group in each.groups]
        first = tuple(float(group.get("lr") or 0) for group in groups)
        rates = [(*each, *first[len(each) :])[: len(groups)] for each in self.rates]
        self._schedule = Schedule.of(rates, self._steps)
        planned = sum(float(group.get("initial_lr", 0)) for group in groups)
        is_highest = sum(rates[-1]) == sum(self._schedule.peaks)
        self._warms_up = is_highest and (self._schedule.warmup > len(rates) / 2 or planned > sum(rates[-1]))
        if self._warms_up:
            self._schedule = self._schedule._replace(steps=self._steps)

    def with_schedule(self, setup: TrainingSetup) -> TrainingSetup:
        return replace(setup, steps=self._length, known_schedule=self._schedule)

    def examine(self, start: Facts, ignored: Collection[str]) -> Examination:
        """A run of only a few steps is tried on the replica instead, if that can be trained."""
        setup, budget = start[TrainingSetup], len(self.losses) + BUDGET - FIRST_TRIAL
        is_short = len(self.losses) < STAGE and self.finite and self.has_one_loss and not self._warms_up
        if not setup.optimizers or (is_short and setup.can_step):
            return examine(start, ignored=ignored)
        return examine(start, ignored=ignored, budget=budget, trial=self._result)

    def _result(self, start: Facts) -> TrialResult:
        setup, guess = start[TrainingSetup], start.get(ConstantGuess) if self.has_one_loss else None
        units = [size for each in self.optimizers for size in each.first_updates]
        peaks, batch = self._schedule.peaks, self.batches[-1][1]
        rates = (rate or each.get("lr") is None for rate, each in zip(peaks, setup.groups, strict=True))
        updates = tuple(size * rate for size, rate in zip(units, rates, strict=True))
        taken = TakenSteps(self.losses, peaks, self.finite, batch, list(self.changes), updates, self.measured)
        # That is asked of the first weights, before the later ones take their place.
        may_be_excused = self.finite and len(self.losses) > BUDGET and not _is_held_back(start)
        with preserved(setup.model, list(self.later), changing=self.later):
            for tensor, numbers in self.later.items():
                tensor.data = numbers
            if guess and guess.loss_headroom:
                known = {step: guess.loss(batch) for step, batch in self.batches if step is not None}
                usual = fmean(known.values())
                self.has_penalty = any(value.parameter for value in guess.losses.values)
                constants = [known.get(step, usual) for step in range(len(self.losses))]
                self.curve = LossCurve(guess.loss_headroom, self.losses, constants)
            elif self.entropy and self.has_one_loss and self.kind.must_beat_constant and not guess:
                self.curve = LossCurve(self.entropy, self.losses, [self.entropy] * len(self.losses))
            end = cache(lambda: measure(setup, is_trained=start[Network].is_trained) if self.later else start)
            result = result_of(start, taken, self.curve, end, new_weights=False)
            learns = may_be_excused and not result.learns and self._learns_what_it_can(start, end, result)
        if len(self.losses) > BUDGET and self.finite and result.score:
            result = replace(result, score=min(result.score, _MOST_ODDS))
        if self._lags_behind_new_weights and (learns or not result.fails):
            return replace(result, trial=replace(result.trial, verdict="at_risk"))
        if learns:
            return replace(result, trial=replace(result.trial, verdict="healthy"))
        if self.finite and self.curve and len(self.losses) > BUDGET and self.curve.takes_off:
            return replace(result, trial=replace(result.trial, verdict="healthy"))
        if self.finite and result.verdict != "healthy" and self._may_yet_learn(start, result):
            is_ahead = not start.get(Passes) and (result.relative_improvement or 0) > LEAD
            return replace(result, trial=replace(result.trial, verdict="healthy" if is_ahead else None))
        return result

    @property
    def _lags_behind_new_weights(self) -> bool:
        """Whether it is still on its way to where those came in a few steps. One that has ended its fall may
        have learned all that there is."""
        if not (self.finite and self.curve and self.with_new_weights) or not still_falls(self.losses):
            return False
        reached = min(self.with_new_weights - FAINT_IMPROVEMENT, CLEAR_IMPROVEMENT)
        return len(self.losses) > BUDGET and self.curve.relative_improvement() < reached

    def _learns_what_it_can(self, start: Facts, end: Callable[[], Facts], result: TrialResult) -> bool:
        """Noisy data let no run get far below a constant guess. Here, nothing else would hold it back.

        Overconfident predictions may even do worse than the guess, although they follow their targets.
        """
        if (curve := self.curve) is None:
            is_falling = self.has_one_loss and self.kind.must_beat_constant and still_falls(self.losses)
            if start[Network].depth <= 1:  # it has no features to lose
                return is_falling
            return is_falling and bool(self.later) and not has_degenerate_features(end()[Network])
        if curve.has_risen:
            return False
        is_poor = suspicion(start, has_failed=True)
        if curve.has_come_down and not is_poor and use_of_inputs(end(), curve) > 2 * FAINT_IMPROVEMENT:
            return True
        is_slow = result.features["small_update"] and result.first_update * len(self.losses) < 1
        if is_slow or result.first_update > LARGE_UPDATE:
            return False
        if is_poor:  # a start that the run may be leaving behind
            is_ahead = curve.is_surely_ahead and curve.relative_improvement() > 2 * LEAD
            return is_ahead and still_falls(self.losses)
        is_level = has_fallen(self.losses) and curve.relative_improvement() > -LEAD
        return curve.is_surely_ahead or (is_level and use_of_inputs(end(), curve) > CLEAR_IMPROVEMENT)

    def _may_yet_learn(self, start: Facts, result: TrialResult) -> bool:
        """The forecast rests on probes of the weights. Without them, only a plain failure is called one."""
        is_wrecked = result.first_update > 1 and self.losses[-1] > self.losses[0] + abs(self.losses[0]) / 2
        if self._warms_up and not (self.is_whole_run or is_wrecked):
            return True
        if start.get(Passes) and len(self.losses) >= STAGE:
            return False
        if verdict_by_steps(start, result.first_update) or self.curve is None:
            return False
        curve, steps = self.curve, len(self.losses)
        if curve.has_risen and fmean(self.losses[-max(steps // 3, 1) :]) > self.losses[0]:
            return False
        has_stalled = self.is_whole_run and curve.has_stalled
        is_late = steps >= _LONG_ENOUGH or (steps >= FIRST_TRIAL and has_degenerate_features(start[Network]))
        return curve.relative_improvement() >= FAINT_IMPROVEMENT or not (has_stalled or is_late)


def _is_held_back(start: Facts) -> bool:
    """By a term that drowns the data's, or by a fresh head that is frozen. Then noise is no excuse."""
    network = start[Network]
    weights = [each for each in network.head.node.inputs if each.parameters] if network.head else []
    has_frozen_head = bool(weights) and not (
        any(each.requires_grad for each in weights) or network.is_trained
    )
    return has_frozen_head or DrownedTerm in start

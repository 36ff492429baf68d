"""The steps that a loop has taken, in the place of a diagnosis's trial."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from skipscope.capture import Batch, preserved
from skipscope.diagnosis.diagnose import examine
from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.forecast import LossCurve
from skipscope.diagnosis.trace import Trace
from skipscope.diagnosis.training_setup import DEFAULT_STEPS, Schedule, TrainingSetup, rates_of
from skipscope.diagnosis.training_steps import TrainingSteps
from skipscope.diagnosis.trial import BUDGET, FIRST_TRIAL, STAGE, trace_of
from skipscope.report import Diagnosis
from skipscope.watching.initial_optimizer import InitialOptimizer

_MOST_ODDS = 1.0
"""A long run's failure is so certain that any short trial of a remedy would look better."""


class LiveTrial:
    """Makes a trial's trace from the steps that the user's loop has taken."""

    def __init__(
        self,
        optimizers: list[InitialOptimizer],
        losses: list[float],
        rates: list[tuple[float, ...]],
        batches: list[tuple[int | None, Batch]],
        *,
        has_one_loss: bool,
        finite: bool,
        is_whole_run: bool,
    ) -> None:
        self.optimizers, self.losses, self.batches = optimizers, losses, batches
        self.has_one_loss, self.finite = has_one_loss, finite
        self.curve: LossCurve | None = None
        self.has_penalty = False
        self.gradients = {weight: weight.grad for each in self.optimizers for weight in each.weights}
        self.is_whole_run = is_whole_run and len(self.losses) > BUDGET
        self.steps = len(self.losses) if self.is_whole_run else max(DEFAULT_STEPS, 4 * len(self.losses))
        groups = [group for each in self.optimizers for group in each.copy.param_groups]
        first = rates_of(each.copy for each in self.optimizers)
        rates = [(*each, *first[len(each) :])[: len(groups)] for each in rates]
        self.schedule = Schedule.of(rates, self.steps)
        planned = sum(float(group.get("initial_lr", 0)) for group in groups)
        is_highest = sum(rates[-1]) == sum(self.schedule.peaks)
        self.warms_up = is_highest and (self.schedule.warmup > len(rates) / 2 or planned > sum(rates[-1]))
        if self.warms_up:
            self.schedule = self.schedule._replace(steps=self.steps)

    def diagnose(self, setup: TrainingSetup, later: dict[Tensor, Tensor]) -> Diagnosis:
        if setup.loss is None:
            return examine(setup).diagnosis
        optimizers = tuple(each.copy for each in self.optimizers)
        setup = replace(
            setup,
            optimizers=optimizers,
            steps=self.steps if self.is_whole_run else None,
            known_schedule=self.schedule,
        )
        if len(self.losses) < STAGE and self.finite and self.has_one_loss and not self.warms_up:
            return examine(setup).diagnosis
        trial = partial(self._trace, later=later)
        return examine(setup, budget=len(self.losses) + BUDGET - FIRST_TRIAL, trial=trial).diagnosis

    def _trace(self, start: Evidence, later: dict[Tensor, Tensor]) -> Trace:
        setup, guess = start.setup, start.constant_guess if self.has_one_loss else None
        _ = start.risk, start.trained  # while the weights are the first
        with preserved(setup.model, list(later), changing=later):
            for tensor, numbers in later.items():
                tensor.data, tensor.grad = numbers, self.gradients.get(tensor)
            if guess and guess.room:
                known = {step: guess.loss(batch) for step, batch in self.batches if step is not None}
                usual = fmean(known.values())
                self.has_penalty = any(value.parameter for value in guess.losses.values)
                constants = [known.get(step, usual) for step in range(len(self.losses))]
                self.curve = LossCurve(guess.room, self.losses, constants)
            units = [
                size
                for each in self.optimizers
                for size in each.unit_updates or [0.0] * len(each.copy.param_groups)
            ]
            updates = tuple(size * rate for size, rate in zip(units, self.schedule.peaks, strict=True))
            trace = trace_of(start, _TakenSteps(self, start), self.curve, updates, new_weights=False)
        if len(self.losses) > BUDGET and self.finite and trace.score:
            trace = replace(trace, score=min(trace.score, _MOST_ODDS))
        if self.warms_up and self.finite and not self.is_whole_run and trace.verdict != "healthy":
            return replace(trace, trial=replace(trace.trial, verdict=None))
        return trace


class _TakenSteps(TrainingSteps):
    def __init__(self, run: LiveTrial, start: Evidence) -> None:
        super().__init__(start.setup, start.graph, start.loss, run.schedule.peaks, iter(()))
        self.losses, self.finite, self._optimizers = run.losses, run.finite, run.optimizers
        self.batch = run.batches[-1][1]

    def changes(self) -> Iterator[tuple[Tensor, Tensor]]:
        pairs = (pair for each in self._optimizers for pair in each.changes())
        return (
            (now, before) for now, before in pairs if now.grad is not None or not torch.equal(now, before)
        )

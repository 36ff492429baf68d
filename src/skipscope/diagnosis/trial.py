"""A short run of the user's set-up, and a forecast from it of the whole run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median

import torch
from torch import Tensor

from skipscope.diagnosis import forecast
from skipscope.diagnosis.checks.numerics import exploding_gradients, overflow
from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.fault import Fault
from skipscope.diagnosis.trace import Trace
from skipscope.diagnosis.training_steps import TrainingSteps, relative_change
from skipscope.progress import Progress, silent
from skipscope.records import Trial

BUDGET = 60
"""The most steps that a diagnosis takes, with all its remedies."""
STAGE = 12
"""A trial may stop after each so many steps."""
FIRST_TRIAL = 3 * STAGE
_SOUND_UPDATE = 3
"""Weights that have changed by less than this many times their size have not blown up."""


def run_trial(
    evidence: Evidence,
    steps: int = FIRST_TRIAL,
    *,
    rates: Sequence[float] | None = None,
    reinitialise: Callable[[], object] | None = None,
    stop_early: bool = True,
    progress: Progress = silent,
) -> Trace:
    """Train for at most `steps`, and put everything back.

    Args:
        rates: One for each parameter group, in place of the optimiser's.
        reinitialise: Gives the model other weights to start from.
    """
    setup, guess = evidence.setup, evidence.constant_guess
    steps, rates = min(steps, setup.steps or steps), tuple(setup.schedule.peaks if rates is None else rates)
    room = guess.room if guess else None
    task = (
        "Trying new weights"
        if reinitialise
        else "Trying the optimiser"
        if rates == setup.schedule.peaks
        else "Trying another rate"
    )
    with TrainingSteps.start(setup, evidence.graph, evidence.loss, rates) as run:
        start = evidence
        if reinitialise:
            reinitialise()
            for optimizer in setup.optimizers:
                _forget(optimizer)
            start = Evidence.of(setup)
        risk, constants, first_updates = start.risk, [], tuple[float, ...]()
        while len(run.losses) < steps and run.finite:
            progress(task, len(run.losses), steps)
            batch = run.next_batch()
            if guess and room:
                constants.append(guess.loss(batch))
            run.step()
            if len(run.losses) == 1 and not reinitialise:
                first_updates = _updates_by_group(run)
            if (
                stop_early
                and room
                and len(run.losses) % STAGE == 0
                and forecast.is_clear(run.losses, constants, room)
            ):
                break
        progress(task, steps, steps)

        names = {id(parameter): name for name, parameter in setup.model.named_parameters()}
        changes = [] if reinitialise else list(run.changes())
        updates = {
            names[id(now)]: relative_change(now, before) for now, before in changes if id(now) in names
        }
        end = Evidence.of(setup)
        features = forecast.features(start, end, run.losses, constants, room) if run.finite else {}
        score = math.inf if not run.finite else forecast.score(features) if room else None
        if score and guess and forecast.is_too_early(score, risk.verdict, run.losses, constants, guess):
            score = None
        sound = all(relative_change(now, before) < _SOUND_UPDATE for now, before in changes if now.ndim > 1)
        trial = Trial(
            verdict=forecast.verdict(score),
            lr=rates,
            new_weights=reinitialise is not None,
            losses=tuple(run.losses),
            constant_losses=tuple(constants),
            updates=updates,
            angles={
                row.name: (row.angle, end.profile[row.name].angle)
                for row in start.profile
                if row.trunk and row.name in end.profile
            },
        )
        return Trace(
            trial=trial,
            features=features,
            score=score,
            first_updates=first_updates,
            unchanged=_unchanged(changes),
            shrinkage=_shrinkage(changes),
            faults=_numerical_faults(evidence, run) if sound and not run.finite else {},
        )


def _forget(optimizer: torch.optim.Optimizer) -> None:
    """Drop the moments of the old weights. An optimiser that has taken no step keeps what it was built with."""
    if any(state.get("step", 1) for state in optimizer.state.values()):
        optimizer.state.clear()


def _updates_by_group(run: TrainingSteps) -> tuple[float, ...]:
    changes = {
        id(now): (now.ndim > 1, relative_change(now, before)) for now, before in run.changes() if before.any()
    }
    updates = []
    for group, rate in zip(run.setup.groups, run.rates, strict=True):
        own = [changes[id(each)] for each in group["params"] if id(each) in changes and changes[id(each)][1]]
        sizes = [size for is_matrix, size in own if is_matrix] or [size for _, size in own]
        updates.append(median(sizes) * rate / float(group["lr"]) if sizes and rate else 0.0)
    return tuple(updates)


def _unchanged(changes: list[tuple[Tensor, Tensor]]) -> float:
    stayed = pushed = 0
    for now, before in changes if any(now.element_size() < 4 for now, _ in changes) else ():
        has_gradient = now.grad.to_dense() != 0  # type: ignore[union-attr]
        pushed += int(has_gradient.sum())
        stayed += int((has_gradient & (now == before)).sum()) if now.element_size() < 4 else 0
    return stayed / (pushed or 1)


def _shrinkage(changes: list[tuple[Tensor, Tensor]]) -> float:
    cosines = [
        float(
            torch.cosine_similarity(
                (before - now.detach()).flatten().float(), before.flatten().float(), 0, eps=1e-30
            )
        )
        for now, before in changes
        if now.ndim > 1
    ]
    return median(cosines or [0.0])


def _numerical_faults(evidence: Evidence, run: TrainingSteps) -> dict[str, Fault]:
    """What is not finite on the last batch, unless the loss was already on its way up."""
    *earlier, _ = run.losses
    if earlier and earlier[-1] > earlier[0] + abs(earlier[0]):
        return {}
    last = Evidence.of(replace(run.setup, batch=run.batch))
    for check in (overflow, exploding_gradients):
        if fault := check(last):
            row = next((each for each in evidence.profile if each.name == fault.row.name), evidence.last_row)
            return {
                check.__name__: fault._replace(
                    row=row, message=f"{fault.message} This came at step {len(run.losses)} of the trial."
                )
            }
    return {}

"""A short run of the user's set-up, and a forecast from it of the whole run."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skipscope._utils.progress import Progress, silent
from skipscope.capture import Batch
from skipscope.diagnosis.collectors.forecast import features, is_too_early, score, verdict_without_guess
from skipscope.diagnosis.collectors.measured_pass import measure
from skipscope.diagnosis.collectors.narrow_code import verdict_with_code
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.non_finite import EXPLODED, growth, not_finite_in
from skipscope.diagnosis.collectors.passes import Objective, Passes
from skipscope.diagnosis.collectors.risk import Risk
from skipscope.diagnosis.collectors.scores import verdict_at
from skipscope.diagnosis.facts import Facts
from skipscope.errors import SkipscopeError
from skipscope.measurement.angles import as_real, root_mean_square
from skipscope.results.records import Trial, Verdict
from skipscope.trials.constant_guess import ConstantGuess
from skipscope.trials.loss_curve import LossCurve
from skipscope.trials.optimizers import stock_class
from skipscope.trials.result import TrialResult
from skipscope.trials.step_sizes import MeasuredStep, StepHistory
from skipscope.trials.training_setup import BatchId, TrainingSetup
from skipscope.trials.training_steps import TrainingSteps, relative_change

BUDGET = 60
"""The most steps that a diagnosis takes, with all its remedies."""
STAGE = 12
"""A trial may stop after each so many steps."""
FIRST_TRIAL = 3 * STAGE
_SOUND_UPDATE = 3
"""Weights that have changed by less than this many times their size have not blown up."""


class TakenSteps(NamedTuple):
    """Those of a trial, or of a watched run."""

    losses: list[float]
    rates: tuple[float, ...]
    finite: bool
    """Whether the last loss and its gradient were."""
    batch: Batch
    """That of the last step."""
    changes: list[tuple[str | None, Tensor, Tensor]]
    """Each trained weight's name in the model, and its numbers now and at first. A sample of them will do."""
    first_updates: tuple[float, ...]
    measured: Sequence[MeasuredStep]


def run_trial(
    facts: Facts,
    steps: int = FIRST_TRIAL,
    *,
    rates: Sequence[float] | None = None,
    reinitialise: Callable[[], object] | None = None,
    adaptive: bool = True,
    schedule: Callable[[int], float] | None = None,
    progress: Progress = silent,
) -> TrialResult:
    """Train for about `steps`, and put everything back.

    Args:
        rates: One for each parameter group, in place of the optimiser's. A trial with them is a remedy's.
        reinitialise: Gives the model other weights to start from.
        adaptive: Stop once the run clearly learns. A first trial also goes on if it is about to.
        schedule: The fraction of the rates at each step, in place of the set-up's own.
    """
    setup, guess = facts[TrainingSetup], facts.get(ConstantGuess)
    task = "Trying the optimiser" if rates is None else "Trying a remedy"
    with TrainingSteps.start(
        setup, facts[Network].graph, facts[Objective].loss, rates or setup.schedule.peaks, reinitialise
    ) as run:
        start = facts
        if reinitialise:
            start = measure(setup)
            start.add(guess)
        may_go_on = start[Risk].verdict == "healthy" and rates is None
        curve = LossCurve(guess.loss_headroom, run.losses) if guess and guess.loss_headroom else None
        while len(run.losses) < min(steps, setup.steps or steps) and run.finite:
            progress(task, len(run.losses), steps)
            batch = run.next_batch()
            if guess and curve:
                curve.constants.append(guess.loss(batch))
            run.step(schedule(len(run.losses)) if schedule else None)
            if len(run.losses) == 1:
                first_updates = updates_by_group(run.changes(), setup.groups, run.rates)
            if adaptive and curve and len(run.losses) % STAGE == 0:
                if curve.is_clear:
                    break
                if len(run.losses) == steps and may_go_on and curve.is_catching_up:
                    steps = BUDGET
        progress(task, steps, steps)
        names = {id(each): name for name, each in setup.model.named_parameters()}
        changes = [(names.get(id(now)), now, before) for now, before in run.changes()]
        taken = TakenSteps(run.losses, run.rates, run.finite, run.batch, changes, first_updates, run.measured)

        def measure_end() -> Facts:
            run.clear_gradients()
            return measure(setup, is_trained=start[Network].is_trained)

        return result_of(start, taken, curve, measure_end, new_weights=reinitialise is not None)


def result_of(
    start: Facts,
    run: TakenSteps,
    curve: LossCurve | None,
    measure_end: Callable[[], Facts],
    *,
    new_weights: bool,
) -> TrialResult:
    """Call it while the model still has the trained weights, whose facts `measure_end` gives."""
    setup, changes = start[TrainingSetup], [(now, before) for _, now, before in run.changes]
    history = StepHistory(run.measured, all(stock_class(type(each)) for each in setup.optimizers))
    first_updates = history.full_updates(run.first_updates, sum(run.rates))
    has_grown = first_updates != run.first_updates
    has_no_rate = all(each.get("lr") is None for each in setup.groups)
    unchanged = _unchanged(changes)
    end = start
    with suppress(*[] if run.finite else [SkipscopeError]):
        end = measure_end()
    updates = {id(now): relative_change(now, before) for now, before in changes}
    of_matrices = (
        [updates[id(now)] for now, before in changes if now.ndim > 1 and before.any()]
        or [*updates.values()]
        or [0.0]
    )
    found: dict[str, float] = {}
    odds: float | None
    verdict: Verdict | None
    if not run.finite:
        odds, verdict = math.inf, verdict_at(math.inf)
    elif curve is None:
        odds, verdict = None, verdict_without_guess(start, end, run.losses, max(first_updates))
    else:
        found = features(curve, end, median(of_matrices))
        odds = score(curve, found)
        too_early = odds > 0 and is_too_early(start, end, curve, found, max(first_updates))
        verdict = None if too_early or (verdict_at(odds) == "healthy" and curve.is_tied) else verdict_at(odds)
        if verdict != "healthy" and not found["small_update"]:
            verdict = verdict_with_code(start[Network], curve, verdict)
    if run.finite and verdict != "healthy" and history.is_warming_up(len(run.losses), setup.planned_steps):
        verdict = None
    profile = end[Network].profile
    rows = [row for row in start[Network].profile if row.trunk and row.name in profile]
    trial = Trial(
        verdict=verdict,
        lr=run.rates,
        new_weights=new_weights,
        losses=tuple(run.losses),
        constant_losses=tuple(curve.constants if curve else ()),
        updates={name: updates[id(now)] for name, now, _ in run.changes if name},
        angles={row.name: (row.angle, profile[row.name].angle) for row in rows},
    )
    sound = all(update < _SOUND_UPDATE for update in of_matrices)
    return TrialResult(
        trial=trial,
        features=found,
        score=odds,
        relative_improvement=curve.relative_improvement() if curve and run.finite else None,
        first_updates=first_updates,
        sets_own_rate=history.is_held_back or has_no_rate or has_grown,
        has_sound_end=curve is None and end is not start and end[Risk].verdict == "healthy",
        largest_update=max(of_matrices),
        unchanged=unchanged,
        shrinkage=_shrinkage(changes),
        last_pass=_last_pass(start, run) if sound and not run.finite and Passes in start else (),
    )


def updates_by_group(
    changed: Iterable[tuple[Tensor, Tensor]], groups: list[dict[str, Any]], rates: Sequence[float]
) -> tuple[float, ...]:
    """After the first step: the typical change of a weight matrix at the full rate, relative to its size.

    Where all weights start at zero, it is relative to 1.
    """
    changed = list(changed)
    changes = {
        id(now): (now.ndim > 1, relative_change(now, before)) for now, before in changed if before.any()
    } or {id(now): (now.ndim > 1, root_mean_square(now.detach())) for now, _ in changed}
    updates = []
    for group, rate in zip(groups, rates, strict=True):
        own = [changes[id(each)] for each in group["params"] if id(each) in changes and changes[id(each)][1]]
        sizes = [size for is_matrix, size in own if is_matrix] or [size for _, size in own]
        updates.append(median(sizes) * (rate / float(group["lr"]) if rate else 1) if sizes else 0.0)
    return tuple(updates)


def _unchanged(changes: list[tuple[Tensor, Tensor]]) -> float:
    stayed = pushed = 0
    for now, before in changes if any(now.element_size() < 4 for now, _ in changes) else ():
        has_gradient = now != before if now.grad is None else now.grad.to_dense() != 0
        pushed += int(has_gradient.sum())
        stayed += int((has_gradient & (now == before)).sum()) if now.element_size() < 4 else 0
    return stayed / (pushed or 1)


def _shrinkage(changes: list[tuple[Tensor, Tensor]]) -> float:
    matrices = ((as_real(now.detach()), as_real(before)) for now, before in changes if now.ndim > 1)
    cosines = [
        float(
            torch.cosine_similarity((before - now).flatten().float(), before.flatten().float(), 0, eps=1e-30)
        )
        for now, before in matrices
    ]
    return median(cosines or [0.0])


def _last_pass(start: Facts, run: TakenSteps) -> tuple[object, ...]:
    """What is not finite on the last batch, unless the steps have blown up the loss or the signal."""
    *earlier, _ = run.losses
    if earlier and earlier[-1] > earlier[0] + abs(earlier[0]):
        return ()
    try:
        last = measure(replace(start[TrainingSetup], batch=run.batch), is_trained=False)
    except SkipscopeError:  # the model or the loss refuses what is not finite
        return ()
    first = start[Network]
    if growth(last[Network]) > EXPLODED * growth(first):
        return ()
    if (found := not_finite_in(last, BatchId(step=len(earlier)))) is None:
        return ()
    is_known = found.row is not None and found.row.name in first.profile
    return (found if is_known else replace(found, row=first.last_row),)

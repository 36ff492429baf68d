"""Checks for what only a trial shows: a wrong learning rate, or no learning for no known cause."""

import math

from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.fault import Fault
from skipscope.diagnosis.remedies import LARGE_UPDATE, lowered
from skipscope.diagnosis.trace import Trace
from skipscope.report.format import number, percent, plural
from skipscope.report.phrases import rates, trial_outcome

_DECAYED = 0.05
"""A schedule whose mean is under this fraction of its peak has ended long before the run does."""


def lr_too_high(evidence: Evidence) -> Fault | None:
    """The set-up learns at a lower rate, or its steps are plainly too large."""
    trace, better = evidence.trace, _cure_by_rate(evidence)
    if trace is None or not evidence.fails:
        return None
    update = max(trace.first_updates, default=0.0)
    if better is None:
        cured = any(each.verdict == "healthy" for each in evidence.remedies)
        if (
            cured
            or not evidence.remedies
            or update < LARGE_UPDATE
            or (evidence.risk.verdict != "healthy" and update > 30)
        ):
            return None
    elif sum(better.trial.lr) > sum(trace.trial.lr):
        return None
    size = (
        " The first step changes the weights by "
        f"{percent(update) if update < 10 else number(update) + ' times'} of their size."
        if update > LARGE_UPDATE / 3 and math.isfinite(update)
        else ""
    )
    return Fault(
        evidence.severity_of_cause,
        evidence.last_row,
        f"The learning rate of {rates(trace.trial.lr)} is too high: "
        f"{trial_outcome(trace.trial)}.{size}{_confirmation(better)}",
        f"Lower it to about {rates(better.trial.lr if better else lowered(trace))}"
        + ("." if evidence.setup.schedule.warmup else ", or add a warm-up."),
    )


def lr_too_low(evidence: Evidence) -> Fault | None:
    """The set-up learns at a higher rate, or its schedule lowers the rate to nothing."""
    trace, better, setup = evidence.trace, _cure_by_rate(evidence), evidence.setup
    if trace and setup.schedulers and setup.steps and setup.schedule.steps < _DECAYED * setup.steps:
        return Fault(
            evidence.severity_of_cause,
            evidence.last_row,
            f"The schedule lowers the rate so soon that the {plural(setup.steps, 'step')} go only as far as "
            f"{setup.schedule.steps:,.0f} at its peak.",
            "If the schedule counts epochs, step it once in each epoch, and do not pass it here. Otherwise "
            "stretch it over the run.",
        )
    if trace is None or better is None or sum(better.trial.lr) < sum(trace.trial.lr):
        return None
    message = (
        f"The learning rate of {rates(trace.trial.lr)} is too low for a run of {setup.schedule.steps:,.0f} "
        f"steps: {trial_outcome(trace.trial)}.{_confirmation(better)}"
    )
    if better.trial.lr == tuple(group.get("initial_lr") for group in setup.groups) and not setup.schedulers:
        return Fault(
            "at_risk",
            evidence.last_row,
            f"{message} A scheduler has lowered it from there.",
            "If that is the start of a warm-up, step the scheduler after each batch, and pass it as "
            "scheduler= to have it checked.",
        )
    longer = "" if setup.steps else ", or pass steps= if the run is much longer"
    return Fault(
        evidence.severity_of_cause,
        evidence.last_row,
        message,
        f"Raise it to about {rates(better.trial.lr)}{longer}.",
    )


def _cure_by_rate(evidence: Evidence) -> Trace | None:
    return next(
        (each for each in evidence.remedies if each.verdict == "healthy" and not each.trial.new_weights), None
    )


def _confirmation(better: Trace | None) -> str:
    return f" At {rates(better.trial.lr)}, {trial_outcome(better.trial)}." if better else ""


def not_learning(evidence: Evidence) -> Fault | None:
    """The loss does not beat a constant guess, and no other check has found out why."""
    if evidence.trace is None or not evidence.fails:
        return None
    tried = [
        "new weights" if each.trial.new_weights else f"a rate of {rates(each.trial.lr)}"
        for each in evidence.remedies
    ]
    ruled_out = f" It did no better with {' or '.join(tried)}." if tried else ""
    return Fault(
        "at_risk",
        evidence.last_row,
        f"The set-up does not learn in the trial: {trial_outcome(evidence.trace.trial)}. The gradient "
        "reaches the weights, the optimiser "
        f"updates them, and nothing was found in the data's scale, the loss or the layers.{ruled_out}",
        "Check that each target belongs to its input, that the batches are shuffled, and that the output can "
        "see what it has to predict. "
        "A hard task may just need more steps to start.",
    )

"""Checks for what only a trial shows: a wrong learning rate, or no learning for no known cause."""

from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.fault import Fault
from skipscope.diagnosis.forecast import LEAST_TRAVEL
from skipscope.diagnosis.remedies import LARGE_UPDATE, lowered, raised
from skipscope.diagnosis.trace import Trace
from skipscope.report.format import percent, plural
from skipscope.report.phrases import rates, trial_outcome

_HUGE_UPDATE, _EXPLODED_UPDATE = 0.3, 30
"""Sizes of the first step, relative to the weights."""
_LEAST_FRESH_TRAVEL = 0.05
"""Random weights that a whole run changes by less than this fraction stay random."""
_SEARCH = "skipscope.find_lr finds the best rate."
_TIGHT_CLIP, _LARGE_EPS = 0.01, 0.1
_DECAYED = 0.05
"""A schedule whose mean is under this fraction of its peak has ended long before the run does."""


def lr_too_high(evidence: Evidence) -> Fault | None:
    """The set-up learns at a lower rate, or its steps are plainly too large."""
    trace, cure = evidence.trace, evidence.cure
    momentum = max((group.get("momentum") or 0.0 for group in evidence.setup.groups), default=0.0)
    if momentum >= 1:
        message = (
            f"The optimiser's momentum is {momentum:g}, so old gradients never fade and its steps keep "
            "growing."
        )
        return Fault("failing", evidence.last_row, message, "Use a momentum under 1, such as 0.9.")
    if trace is None or not evidence.sought_remedy:
        return None
    update = trace.first_update
    if cure is None:
        # Weights whose gradient explodes take huge steps at any rate.
        due_to_weights = evidence.risk.verdict != "healthy" and update > _EXPLODED_UPDATE
        if due_to_weights or not (update > _HUGE_UPDATE or (update > LARGE_UPDATE and trace.has_risen)):
            return None
    elif sum(cure.trial.lr) >= sum(trace.trial.lr):
        return None
    message = f"The learning rate of {rates(trace.trial.lr)} is too high: {trial_outcome(trace.trial)}."
    if LARGE_UPDATE < update < _EXPLODED_UPDATE:
        message += f" The first step alone changes the weights by {percent(update)}."
    warmup = "" if evidence.setup.schedule.warmup else ", or add a warm-up"
    return Fault(
        evidence.severity_of_cause,
        evidence.last_row,
        message + _confirmation(cure),
        f"Lower it to about {rates(cure.trial.lr if cure else lowered(trace))}{warmup}. {_SEARCH}",
    )


def lr_too_low(evidence: Evidence) -> Fault | None:
    """The set-up learns at a higher rate, or its steps are plainly too small."""
    trace, cure, setup = evidence.trace, evidence.cure, evidence.setup
    if trace is None or not evidence.sought_remedy:
        return _decays_early(evidence)
    if cure is None and trace.features.get("small_update") and evidence.risk.verdict == "healthy":
        faster = (each for each in evidence.remedies if sum(each.trial.lr) > sum(trace.trial.lr))
        cure = next((each for each in faster if each.is_clearly_better_than(trace)), None)
    if cure is None:
        least = LEAST_TRAVEL if evidence.trained else _LEAST_FRESH_TRAVEL
        if trace.first_update * setup.schedule.steps > least or evidence.risk.verdict != "healthy":
            return _decays_early(evidence)
    elif sum(cure.trial.lr) <= sum(trace.trial.lr):
        return None
    better = cure.trial.lr if cure else raised(evidence)
    message = (
        f"The learning rate of {rates(trace.trial.lr)} is too low for a run of "
        f"{plural(setup.planned_steps, 'step')}: {trial_outcome(trace.trial)}.{_confirmation(cure)}"
    )
    if better == tuple(group.get("initial_lr") for group in setup.groups) and not setup.schedulers:
        return Fault(
            "at_risk",
            evidence.last_row,
            f"{message} A scheduler has lowered it from {rates(better)}.",
            "If that is the start of a warm-up, step the scheduler after each batch, and pass it as "
            "scheduler= to have it checked.",
        )
    remedy = _throttle(evidence) or f"Raise it to about {rates(better)}"
    remedy += f". {_SEARCH}" if setup.steps else f", or pass steps= if the run is much longer. {_SEARCH}"
    return _decays_early(evidence) or Fault(evidence.severity_of_cause, evidence.last_row, message, remedy)


def _throttle(evidence: Evidence) -> str | None:
    """The remedy, where another setting is what makes the steps small."""
    clip, given = evidence.setup.clip, [group.get("eps") for group in evidence.setup.groups]
    eps = max((each for each in given if isinstance(each, int | float)), default=0.0)
    if clip and clip < _TIGHT_CLIP:
        return f"Gradients are clipped to {clip:g}, which shrinks each step. Clip them to about 1"
    return f"An eps of {eps:g} shrinks each step. Leave it at 1e-8" if eps > _LARGE_EPS else None


def _decays_early(evidence: Evidence) -> Fault | None:
    setup = evidence.setup
    if not (setup.schedulers and setup.steps and setup.schedule.steps < _DECAYED * setup.steps):
        return None
    return Fault(
        evidence.severity_of_cause,
        evidence.last_row,
        f"The schedule lowers the rate so soon that the {plural(setup.steps, 'step')} go only as far as "
        f"{setup.schedule.steps:,.0f} at its peak.",
        "If the schedule counts epochs, step it once in each epoch, and do not pass it here. Otherwise "
        "stretch it over the run.",
    )


def _confirmation(cure: Trace | None) -> str:
    if cure is None:
        return ""
    weights = ", with new weights" if cure.trial.new_weights else ""
    return f" At {rates(cure.trial.lr)}{weights}, {trial_outcome(cure.trial)}."


def not_learning(evidence: Evidence) -> Fault | None:
    """The loss does not beat a constant guess, or hardly, and no other check has found out why."""
    if evidence.trace is None or not evidence.fails:
        return None
    tried = [each.trial for each in evidence.remedies]
    other_rates = ", ".join(rates(each.lr) for each in tried if not each.new_weights)
    others = [f"other rates ({other_rates})"] if other_rates else []
    others += ["new weights" for each in tried if each.new_weights]
    return Fault(
        "at_risk",
        evidence.last_row,
        f"The set-up learns little or nothing in the trial: {trial_outcome(evidence.trace.trial)}. The "
        "gradient reaches the weights, the optimiser updates them, and nothing was found in the data's "
        "scale, the loss or the layers."
        + (f" It did no better with {' or '.join(others)}." if tried else ""),
        "Check that each target belongs to its input, that the batches are shuffled, and that the output can "
        "see what it has to predict. A hard task may just need more steps to start.",
    )

"""Tells a bad learning rate from bad initial weights, by trying the remedy for each."""

import math
from collections.abc import Iterator
from functools import partial

from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.trace import Trace
from skipscope.diagnosis.trial import BUDGET, FIRST_TRIAL, STAGE, run_trial
from skipscope.graph.trained import trained_parameters
from skipscope.progress import Progress
from skipscope.repairing.initialise import initialise
from skipscope.repairing.plan import plan
from skipscope.repairing.residual_graph import ResidualGraph

Rates = tuple[float, ...]

_GOOD_UPDATE, LARGE_UPDATE = 0.01, 0.1
"""Sizes of the first step, relative to the weights. Adam's usual one is about 0.02."""
_MOST_RAISE = 1e4


def try_remedies(evidence: Evidence, *, new_weights: bool, progress: Progress) -> tuple[Trace, ...]:
    """The likeliest first, until one works or the steps are used up. Only the last may have worked."""
    assert evidence.trace
    setup, left = evidence.setup, BUDGET - len(evidence.trace.trial.losses)
    remedies = list(dict.fromkeys(_remedies(evidence, new_weights and not evidence.trained)))
    tried: list[Trace] = []
    for index, (rates, reinitialises) in enumerate(remedies):
        if left < STAGE - 1 or (tried and tried[-1].verdict == "healthy"):
            break
        steps = min(FIRST_TRIAL, max(left // min(len(remedies) - index, 2), min(left, STAGE)))
        reinitialise = None
        if reinitialises:
            locked = trained_parameters(evidence.graph, None)
            reinitialise = partial(
                initialise, setup.model, setup.batch, plan(ResidualGraph(evidence.graph, locked)), 0
            )
        tried.append(run_trial(evidence, steps, rates=rates, reinitialise=reinitialise, progress=progress))
        left -= len(tried[-1].trial.losses)
    return tuple(tried)


def _remedies(evidence: Evidence, new_weights: bool) -> Iterator[tuple[Rates, bool]]:
    """The rates to try, and whether with new weights."""
    assert evidence.trace
    own, trace = evidence.trace.trial.lr, evidence.trace
    other = lowered(trace) if trace.has_risen or trace.first_update > _GOOD_UPDATE else raised(evidence)
    if new_weights and evidence.risk.verdict != "healthy":
        yield own, True
    yield other, False
    if new_weights:
        yield own, True


def lowered(trace: Trace) -> Rates:
    """Groups whose steps were far smaller than the largest keep their rates."""
    largest = trace.first_update
    factor = min(_GOOD_UPDATE / largest, 0.1) if 0 < largest < math.inf else 0.01
    updates = trace.first_updates or [largest] * len(trace.trial.lr)
    return tuple(
        rate if update < largest / 10 and update else _rounded(rate * factor)
        for rate, update in zip(trace.trial.lr, updates, strict=True)
    )


def raised(evidence: Evidence) -> Rates:
    """To the rates from before a scheduler lowered them, if one has."""
    assert evidence.trace
    rates, largest = evidence.trace.trial.lr, evidence.trace.first_update
    initial = tuple(float(group.get("initial_lr", 0.0)) for group in evidence.setup.groups)
    if sum(initial) > 3 * sum(rates):
        return initial
    factor = min(max(_GOOD_UPDATE / largest, 10), _MOST_RAISE) if largest else 100
    return tuple(_rounded(rate * factor) if any(rates) else 1e-3 for rate in rates)


def _rounded(rate: float) -> float:
    """To 1 or 3 times a power of ten."""
    return float(f"{10 ** (round(2 * math.log10(rate)) / 2):.0e}") if rate else 0.0

"""Tells a bad learning rate from bad initial weights, by trying the remedy for each."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.trace import Trace
from skipscope.diagnosis.trial import FIRST_TRIAL, STAGE, run_trial
from skipscope.graph.trained import trained_parameters
from skipscope.progress import Progress
from skipscope.repairing.initialise import initialise
from skipscope.repairing.plan import plan
from skipscope.repairing.residual_graph import ResidualGraph

Rates = tuple[float, ...]

_GOOD_UPDATE, _BRISK_UPDATE, LARGE_UPDATE = 0.01, 0.05, 0.1
"""Sizes of the first step, relative to the weights. Adam's usual one is about 0.02."""
_HALF_DECADE, _MOST_RAISE = math.sqrt(10), 1e4
_UNEVEN_RATES = 1000
"""Parameter groups whose rates differ by more than this are tried at one rate."""
_STALLED = 0.01
"""A loss that fell by less in the trial's last third has stopped falling."""


class Remedy(NamedTuple):
    rates: Rates
    new_weights: bool = False


def try_remedies(
    evidence: Evidence, budget: int, *, new_weights: bool, progress: Progress
) -> tuple[Trace, ...]:
    """The likeliest first, until one works or all trials together have taken `budget` steps."""
    assert evidence.trace
    setup, left = evidence.setup, budget - len(evidence.trace.trial.losses)
    remedies = dict.fromkeys(_remedies(evidence, new_weights and not evidence.trained))
    tried: list[Trace] = []
    for rates, reinitialises in remedies:
        if left < STAGE or (tried and tried[-1].verdict == "healthy"):
            break
        reinitialise = None
        if reinitialises:
            graph = ResidualGraph(evidence.graph, trained_parameters(evidence.graph))
            reinitialise = partial(initialise, setup.model, setup.batch, plan(graph), 0)
        steps = min(left if tried else max(left // 2, STAGE), FIRST_TRIAL)
        tried.append(run_trial(evidence, steps, rates=rates, reinitialise=reinitialise, progress=progress))
        left -= len(tried[-1].trial.losses)
    return tuple(tried)


def _remedies(evidence: Evidence, new_weights: bool) -> Iterator[Remedy]:
    assert evidence.trace
    own, too_high = evidence.trace.trial.lr, _seems_too_high(evidence.trace)
    other = lowered(evidence.trace) if too_high else raised(evidence)
    if new_weights and evidence.risk.verdict != "healthy":
        # A large step is the rate's doing, unless outputs that are too large have made the gradient so.
        due_to_weights = evidence.risk.overruled or evidence.risk.dominated_by("logit_scale", "log_nlc")
        if evidence.trace.first_update > LARGE_UPDATE and not due_to_weights:
            yield from (Remedy(other), Remedy(other, new_weights=True))
        else:
            yield from (Remedy(own, new_weights=True), Remedy(other))
        return
    yield Remedy(other)
    if new_weights and evidence.trace.first_update < LARGE_UPDATE:
        yield Remedy(own, new_weights=True)
    further = 1 / _HALF_DECADE if too_high else _HALF_DECADE
    for rates, factor in ((other, further), (other, 1 / further), (own, 1 / further), (other, further**2)):
        if (scaled := _scaled(rates, factor)) != _scaled(own, 1):
            yield Remedy(scaled)


def _seems_too_high(trace: Trace) -> bool:
    """Whether the loss rose, or the steps were large, or the weights moved far and the loss stalled."""
    stalled = trace.features.get("fall", 1) < _STALLED and not trace.features.get("small_update")
    return trace.has_risen or trace.first_update > _BRISK_UPDATE or stalled


def lowered(trace: Trace) -> Rates:
    """Groups whose steps were sound, and far smaller than the largest, keep their rates."""
    largest = trace.first_update
    factor = min(_GOOD_UPDATE / largest, 0.1) if 0 < largest < math.inf else 0.01
    sound = [0 < update < min(largest / 10, LARGE_UPDATE) for update in trace.first_updates]
    lower = _scaled(trace.trial.lr, factor)
    return tuple(old if keeps else new for old, new, keeps in zip(trace.trial.lr, lower, sound, strict=True))


def raised(evidence: Evidence) -> Rates:
    """To the rates from before a scheduler lowered them, if one has."""
    trace = evidence.trace
    assert trace
    initial = tuple(float(group.get("initial_lr", 0.0)) for group in evidence.setup.groups)
    if sum(initial) > _HALF_DECADE * sum(trace.trial.lr):
        return initial
    if not any(trace.trial.lr):
        return (1e-3,) * len(initial)
    # Where the gradient vanishes, the typical layer hardly moves at any rate, so the last sets the limit.
    size = max(
        trace.first_update / _GOOD_UPDATE, trace.largest_update / len(trace.trial.losses) / _BRISK_UPDATE
    )
    rates = trace.trial.lr
    if min(rates) < max(rates) / _UNEVEN_RATES:
        rates = (max(rates),) * len(rates)
    return _scaled(rates, min(max(1 / (size or 1 / _MOST_RAISE), _HALF_DECADE), _MOST_RAISE))


def _scaled(rates: Rates, factor: float) -> Rates:
    """Rounded to 1 or 3 times a power of ten."""
    return tuple(rate_at(round(2 * math.log10(rate * factor))) if rate else 0.0 for rate in rates)


def rate_at(index: float) -> float:
    """At so many half decades above 1. It is rounded to one digit, or to two where the first is a 1."""
    rate = 10 ** (index / 2)
    return float(f"{rate:.1e}" if f"{rate:e}".startswith("1") else f"{rate:.0e}")

"""Tells a bad learning rate from bad initial weights, by trying the remedy for each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from skipscope._utils.progress import Progress
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.optimization import Optimization
from skipscope.diagnosis.collectors.suspicion import suspicion
from skipscope.diagnosis.collectors.trial import FIRST_TRIAL, STAGE, run_trial
from skipscope.diagnosis.facts import Facts
from skipscope.graph.trained import trained_parameters
from skipscope.initialisation.initialise import initialise
from skipscope.initialisation.plan import plan
from skipscope.initialisation.residual_graph import ResidualGraph
from skipscope.results.records import Fix
from skipscope.trials.result import TrialResult
from skipscope.trials.training_setup import TrainingSetup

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


@dataclass(frozen=True)
class Remedies:
    """No mistake explains the trial's failure, so other rates or weights were tried, where they can be."""

    results: tuple[TrialResult, ...] = ()
    cure: TrialResult | None = None
    """The best of them, if it helped."""


def try_remedies(facts: Facts, budget: int, *, new_weights: bool, progress: Progress) -> Remedies | None:
    """The likeliest first, until one works or all trials together have taken `budget` steps."""
    setup, network, own = facts[TrainingSetup], facts[Network], facts[TrialResult]
    if not setup.can_step:
        return Remedies()
    left = budget - len(own.trial.losses)
    remedies = dict.fromkeys(_remedies(facts, new_weights and not network.is_trained))
    tried: list[TrialResult] = []
    for rates, reinitialises in remedies:
        if left < STAGE or (tried and tried[-1].learns):
            break
        reinitialise = None
        if reinitialises:
            graph = ResidualGraph(network.graph, trained_parameters(network.graph))
            reinitialise = partial(initialise, setup.model, setup.batch, plan(graph), 0)
        steps = min(left if tried else max(left // 2, STAGE), FIRST_TRIAL)
        tried.append(run_trial(facts, steps, rates=rates, reinitialise=reinitialise, progress=progress))
        left -= len(tried[-1].trial.losses)
    helping = [each for each in tried if each.improves_on(own)]
    cure = min(helping, key=lambda each: (not each.learns, each.score or 0.0), default=None)
    return Remedies(tuple(tried), cure) if tried else None


def _remedies(facts: Facts, new_weights: bool) -> Iterator[Remedy]:
    result, blame = facts[TrialResult], suspicion(facts, has_failed=True)
    own, too_high = result.trial.lr, _seems_too_high(result)
    other = lowered(result) if too_high else raised(result, facts[Optimization])
    if new_weights and blame:
        # A large step is the rate's doing, unless outputs that are too large have made the gradient so.
        due_to_weights = blame.is_proven or blame.dominated_by("logit_scale", "log_nlc")
        if result.first_update > LARGE_UPDATE and not due_to_weights:
            yield from (Remedy(other), Remedy(other, new_weights=True))
        else:
            yield from (Remedy(own, new_weights=True), Remedy(other))
        return
    yield Remedy(other)
    if new_weights and result.first_update < LARGE_UPDATE:
        yield Remedy(own, new_weights=True)
    further = 1 / _HALF_DECADE if too_high else _HALF_DECADE
    for rates, factor in ((other, further), (other, 1 / further), (own, 1 / further), (other, further**2)):
        if (scaled := _scaled(rates, factor)) != _scaled(own, 1):
            yield Remedy(scaled)


def _seems_too_high(result: TrialResult) -> bool:
    """Whether the loss rose, or the steps were large, or the weights moved far and the loss stalled."""
    stalled = result.features.get("fall", 1) < _STALLED and not result.features.get("small_update")
    return result.has_risen or result.first_update > _BRISK_UPDATE or stalled


def lowered(result: TrialResult) -> Rates:
    """Groups whose steps were sound, and far smaller than the largest, keep their rates."""
    largest = result.first_update
    factor = min(_GOOD_UPDATE / largest, 0.1) if 0 < largest < math.inf else 0.01
    sound = [0 < update < min(largest / 10, LARGE_UPDATE) for update in result.first_updates]
    lower = _scaled(result.trial.lr, factor)
    return tuple(old if keeps else new for old, new, keeps in zip(result.trial.lr, lower, sound, strict=True))


def raised(result: TrialResult, optimization: Optimization) -> Rates:
    """To the rates from before a scheduler lowered them, if one has."""
    initial = optimization.initial_rates
    if sum(initial) > _HALF_DECADE * sum(result.trial.lr):
        return initial
    if not any(result.trial.lr):
        return (1e-3,) * len(initial)
    # Where the gradient vanishes, the typical layer hardly moves at any rate, so the last sets the limit.
    size = max(
        result.first_update / _GOOD_UPDATE, result.largest_update / len(result.trial.losses) / _BRISK_UPDATE
    )
    rates = result.trial.lr
    if min(rates) < max(rates) / _UNEVEN_RATES:
        rates = (max(rates),) * len(rates)
    return _scaled(rates, min(max(1 / (size or 1 / _MOST_RAISE), _HALF_DECADE), _MOST_RAISE))


def rate_fix(better: Rates, own: Rates) -> Fix:
    """Its value is the highest of the rates that change."""
    changed = [new for old, new in zip(own, better, strict=True) if new != old]
    return Fix(kind="lr", value=max(changed or better), group_lrs=better)


def _scaled(rates: Rates, factor: float) -> Rates:
    """Rounded to 1 or 3 times a power of ten."""
    return tuple(rate_at(round(2 * math.log10(rate * factor))) if rate else 0.0 for rate in rates)


def rate_at(index: float) -> float:
    """At so many half decades above 1. It is rounded to one digit, or to two where the first is a 1."""
    rate = 10 ** (index / 2)
    return float(f"{rate:.1e}" if f"{rate:e}".startswith("1") else f"{rate:.0e}")

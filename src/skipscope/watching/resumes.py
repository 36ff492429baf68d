"""Follows an optimiser from the load of its state, until its rate first changes."""

import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from skipscope._utils._torch import closed_form_rates, last_rates
from skipscope._utils.instances import instances_of
from skipscope.capture.source import running_line
from skipscope.diagnosis.collectors.checkpoints import ReplacedOptimizer, ResumedRate
from skipscope.graph.nodes import Line
from skipscope.watching.weight_sample import trained_by, weights_of

_MOST_SEARCHES = 8
"""Each search for a scheduler goes through all objects, and some loops load a state again and again."""


@dataclass
class _Loaded:
    line: Line | None
    rate: float
    initial_rate: float
    scheduler: Callable[[], LRScheduler | None] | None = None
    """It is looked for at the first step."""
    is_restarted: bool = False


class _Unused(NamedTuple):
    line: Line | None
    kind: type
    weights: frozenset[int]
    smallest: Tensor
    """It is kept, so that no other weights can get all of those ids."""


class Resumes:
    def __init__(self) -> None:
        self.waiting = weakref.WeakKeyDictionary[Optimizer, _Loaded]()
        """Those whose rate is still the one that was loaded."""
        self._unused: _Unused | None = None
        """The latest state that was loaded, until a step follows."""
        self._searches = 0

    def loaded(self, optimizer: Optimizer, *, has_stepped: bool) -> None:
        """One that `has_stepped` may go back to its best state, and then give way to another on purpose."""
        line = running_line()
        if (rate := _rate_of(optimizer)) and "initial_lr" in optimizer.param_groups[0]:
            self.waiting[optimizer] = _Loaded(line, rate, optimizer.param_groups[0]["initial_lr"])
        if optimizer.state and not has_stepped and (weights := trained_by([optimizer])):
            self._unused = _Unused(
                line, type(optimizer), weights_of(optimizer), min(weights, key=Tensor.numel)
            )

    def before_step(
        self, optimizer: Optimizer, lines: Mapping[Optimizer, Line | None]
    ) -> ReplacedOptimizer | None:
        """`lines` are those that have built the optimisers."""
        unused, self._unused = self._unused, None
        is_alike = unused and (type(optimizer), weights_of(optimizer)) == (unused.kind, unused.weights)
        if unused and is_alike and not optimizer.state:
            return ReplacedOptimizer(unused.line, lines.get(optimizer))
        return None

    def after_step(self, optimizer: Optimizer) -> ResumedRate | None:
        """None too if the script has set the rate itself, or if several schedulers share it."""
        self._unused, rate = None, _rate_of(optimizer)
        if (loaded := self.waiting.get(optimizer)) is None:
            return None
        scheduler = loaded.scheduler() if loaded.scheduler else self._find_scheduler(optimizer, loaded)
        if scheduler is not None and rate == loaded.rate:
            return None
        del self.waiting[optimizer]
        if scheduler is None or rate is None or last_rates(scheduler)[:1] != [rate]:
            return None
        by_formula = next(iter(closed_form_rates(scheduler)), None)
        return ResumedRate(loaded.line, loaded.rate, rate, loaded.is_restarted, by_formula)

    def _find_scheduler(self, optimizer: Optimizer, loaded: _Loaded) -> LRScheduler | None:
        self._searches += 1
        schedulers = _schedulers_of(optimizer) if self._searches <= _MOST_SEARCHES else []
        if len(schedulers) != 1 or _is_set_by_hand(optimizer, loaded, schedulers[0]):
            return None
        loaded.scheduler = weakref.ref(scheduler := schedulers[0])
        loaded.is_restarted = scheduler.last_epoch == 0 and last_rates(scheduler)[:1] != [loaded.rate]
        return scheduler


def _is_set_by_hand(optimizer: Optimizer, loaded: _Loaded, scheduler: LRScheduler) -> bool:
    """A scheduler that was built since then has taken that rate for its own."""
    if optimizer.param_groups[0].get("initial_lr") != loaded.initial_rate:
        return True
    rate, first = _rate_of(optimizer), closed_form_rates(scheduler)[:1] if scheduler.last_epoch == 0 else []
    return rate != loaded.rate and any(not math.isclose(rate or 0, each) for each in first)


def _rate_of(optimizer: Optimizer) -> float | None:
    """That of its first group. A tensor is not read."""
    rate = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
    return rate if isinstance(rate, int | float) else None


def _schedulers_of(optimizer: Optimizer) -> list[LRScheduler]:
    return [each for each in instances_of(LRScheduler) if vars(each).get("optimizer") is optimizer]

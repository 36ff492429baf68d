"""The settings of the optimisers and their schedule."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from skipscope.diagnosis.facts import collector
from skipscope.trials.training_setup import Schedule, TrainingSetup


class Group(NamedTuple):
    settings: Mapping[str, Any]
    weights: frozenset[int]
    """Their ids."""
    trains_float16: bool


@dataclass(frozen=True)
class Optimization:
    groups: tuple[Group, ...]
    schedule: Schedule
    has_scheduler: bool
    steps: int | None
    """The length of the run, if that is known."""
    planned_steps: int
    clip: float | None

    @cached_property
    def held(self) -> frozenset[int]:
        return frozenset[int]().union(*(each.weights for each in self.groups))

    @property
    def initial_rates(self) -> tuple[float, ...]:
        """Those from before a scheduler changed them, or else zeros."""
        return tuple(float(each.settings.get("initial_lr", 0.0)) for each in self.groups)

    def largest(self, setting: str) -> float:
        """Over the groups that have it as a number."""
        given = (each.settings.get(setting) for each in self.groups)
        return max((each for each in given if isinstance(each, int | float)), default=0.0)


@collector
def optimization(setup: TrainingSetup) -> Optimization | None:
    if not setup.optimizers:
        return None
    groups = tuple(map(_group, setup.groups))
    return Optimization(
        groups, setup.schedule, bool(setup.schedulers), setup.steps, setup.planned_steps, setup.clip
    )


def _group(group: Mapping[str, Any]) -> Group:
    weights = group["params"]
    trains_float16 = any(each.dtype == torch.float16 and each.requires_grad for each in weights)
    settings = {name: each for name, each in group.items() if name != "params"}
    return Group(settings, frozenset(map(id, weights)), trains_float16)

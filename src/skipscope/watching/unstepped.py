"""Notices backward passes of a model for which no optimiser ever steps."""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from skipscope.capture.modules import parameters_of
from skipscope.diagnosis.collectors.loop import OFTEN, UnusedGradients
from skipscope.diagnosis.collectors.trial import FIRST_TRIAL
from skipscope.diagnosis.facts import Facts
from skipscope.diagnosis.judge import verdict_of
from skipscope.diagnosis.locator import Locator
from skipscope.graph.nodes import Line
from skipscope.replay.backward_pass import BackwardPass, has_gradient
from skipscope.replay.device_buffer import own_numbers, spread_entries
from skipscope.replay.weight_holders import leaves_of, trainable_ids
from skipscope.results.reports import WatchedModel
from skipscope.watching.finding_log import FindingLog
from skipscope.watching.model_runs import ModelRuns
from skipscope.watching.summary import Summary

MANY_PASSES = 256
"""Hardly anyone accumulates more gradients for one step."""
_FEW = 16
"""The most suspects, and the most weights that show whether a pass was cleared."""

Naming = Callable[[Sequence[nn.Module], Sequence[Tensor], Line | None], str]
"""Takes the models, their weights, and the line that has built their optimiser."""


class _Wasted:
    """The passes of some models, whose gradients no step has used."""

    def __init__(self, models: Sequence[nn.Module], steps: int) -> None:
        self.models = [weakref.ref(each) for each in models]
        self.passes, self.first_step, self.is_scaled, self.is_unchanged = 0, steps, False, True
        self.log: FindingLog | None = None
        """Once it is a suspect."""
        self._first = [each.clone() for each in self._entries()]

    @property
    def alive(self) -> list[nn.Module]:
        return [model for each in self.models if (model := each()) is not None]

    @property
    def weights(self) -> list[Tensor]:
        return [each for model in self.alive for each in parameters_of(model) if each.requires_grad]

    def compare(self) -> None:
        if len(self.alive) == len(self.models):
            now = self._entries()
            same = (torch.equal(each.to(first), first) for each, first in zip(now, self._first, strict=True))
            self.is_unchanged &= 0 < len(now) == len(self._first) and all(same)

    def _entries(self) -> list[Tensor]:
        found = map(own_numbers, self.weights)
        return [spread_entries(each.detach(), 64) for each in found if each is not None]


class _SharedPass(NamedTuple):
    """One that has reached both untrained models and trained weights."""

    models: list[nn.Module]
    trained: list[Tensor]
    locator: Locator


class Unstepped:
    """A pass is wasted if it reaches no trained weight, or if the gradients of those are then cleared.

    That is so for a generator's. A model that a useful pass reaches, such as a teacher, is excused.
    """

    def __init__(self, log: FindingLog, runs: ModelRuns, name: Naming) -> None:
        """`log` takes the finding while no model has stepped. After that, each suspect gets its own."""
        self._log, self._runs, self._name = log, runs, name
        self._untrained, self._excused = (
            weakref.WeakKeyDictionary[nn.Module, None](),
            weakref.WeakSet[nn.Module](),
        )
        self._wasted = weakref.WeakKeyDictionary[nn.Module, _Wasted]()
        """By the first of their models."""
        self._suspects: list[_Wasted] = []
        self._doubtful: _SharedPass | None = None
        self.passes_to_follow = 0
        """So many of the coming ones may be a suspect's, and must be shown."""
        self.is_overdue = False
        """The latest pass was one of `MANY_PASSES` that were wasted."""

    def before_backward(self, current: BackwardPass, losses: Sequence[Tensor]) -> None:
        """Passes whose inputs want a gradient are for those, as in a saliency map, and are no training."""
        earlier, self._doubtful = self._doubtful, None
        self.passes_to_follow, self.is_overdue = max(self.passes_to_follow - 1, 0), False
        if earlier and not any(map(has_gradient, earlier.trained)):
            self._add(earlier.models, current, earlier.locator)
        if current.wants_input_gradient or current.returns_gradients:
            return
        new = (each for each in current.modes if each not in self._excused and not self._runs.of([each]))
        self._untrained.update(dict.fromkeys(new))
        if not self._runs:
            self._add(list(current.modes), current)
        elif self._untrained:
            self._follow_gradients(current, leaves_of(losses))

    def _follow_gradients(self, current: BackwardPass, leaves: list[Tensor]) -> None:
        reached = set(map(id, leaves))
        if not (models := [each for each in self._untrained if reached & trainable_ids(each)]):
            return
        held = frozenset[int]().union(*(run.weights for run in self._runs))
        used = (each for each in (*leaves, *current.weights) if id(each) in held and each.requires_grad)
        if trained := list(used):
            self._doubtful, self.passes_to_follow = (
                _SharedPass(models, trained[:_FEW], Locator()),
                FIRST_TRIAL,
            )
        else:
            self._add(models, current)

    def _add(self, models: list[nn.Module], current: BackwardPass, locator: Locator | None = None) -> None:
        if not models:
            return
        if (wasted := self._wasted.get(models[0])) is None:
            wasted = self._wasted[models[0]] = _Wasted(models, self._runs.steps)
        wasted.passes, wasted.is_scaled = wasted.passes + 1, current.scaled is not None
        self.is_overdue = wasted.passes >= MANY_PASSES
        self.passes_to_follow = FIRST_TRIAL * (not self.is_overdue and wasted.is_unchanged)
        if 1 < wasted.passes <= MANY_PASSES and wasted.passes.bit_count() == 1:
            wasted.compare()
            if wasted.log is None and len(self._suspects) < _FEW:
                self._suspect(wasted, locator)
        if wasted.passes == MANY_PASSES:
            self._judge(wasted)

    def _suspect(self, wasted: _Wasted, locator: Locator | None) -> None:
        """After the training, a copy of the model may be passed backward only to measure something."""
        line = self._runs.line_of_holder(wasted.weights)
        if not self._runs:
            wasted.log = self._log
        elif wasted.is_unchanged and (line or self._runs.steps - wasted.first_step >= OFTEN):
            wasted.log = self._log.for_model(self._name(wasted.alive, wasted.weights, line))
            wasted.log.locator = locator or Locator()
        self._suspects += [wasted] * bool(wasted.log)

    def after_step(self) -> None:
        used, self._doubtful = self._doubtful, None
        if used:
            self.excuse(used.models)

    def excuse(self, models: Sequence[nn.Module]) -> None:
        """Their passes are those of a run, whose own checks tell whether it should train them."""
        self._excused.update(models)
        self.forget(models.__contains__)

    def forget(self, is_trained: Callable[[nn.Module], bool]) -> None:
        """An optimiser has stepped for these after all."""
        for model in filter(is_trained, list(self._untrained)):
            del self._untrained[model]
        for model in [model for model, each in self._wasted.items() if any(map(is_trained, each.alive))]:
            del self._wasted[model]
        for each in [
            each for each in self._suspects if each.log is self._log or any(map(is_trained, each.alive))
        ]:
            assert each.log
            each.log.replace("loop", [], Facts(), 0)
            each.log = None
            self._suspects.remove(each)

    def judge(self) -> None:
        self._doubtful = None
        for each in (each for each in self._suspects if each.passes < MANY_PASSES):
            each.compare()
            self._judge(each)

    def _judge(self, wasted: _Wasted) -> None:
        if (log := wasted.log) and wasted.is_unchanged:
            log.observe("loop", UnusedGradients(wasted.passes, wasted.is_scaled, log.model), 0)
        elif log is self._log:
            log.skip("Some weights have changed, but not after a backward pass, so that was not followed.")

    def summary(self) -> Summary:
        logs = (each.log for each in self._suspects if each.log and each.log is not self._log)
        return Summary(tuple(_never_stepped(each) for each in logs if each.findings))


def _never_stepped(log: FindingLog) -> WatchedModel:
    verdict = verdict_of(log.findings, can_tell=False)
    return WatchedModel(name=log.model, steps=0, verdict=verdict, losses=(), findings=log.findings)

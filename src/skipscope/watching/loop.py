"""Makes steps of models out of a loop's calls, backward passes and optimiser steps."""

import math
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from skipscope.errors import error_text
from skipscope.records import Finding, Sample
from skipscope.watching import loop_checks, non_finite
from skipscope.watching.backward_pass import BackwardPass
from skipscope.watching.initial_optimizer import InitialOptimizer
from skipscope.watching.interception import Interception
from skipscope.watching.learner import Learner
from skipscope.watching.ledger import Ledger
from skipscope.watching.module_names import ModuleNames
from skipscope.watching.tape import Tape
from skipscope.watching.unstepped import Unstepped
from skipscope.watching.weight_sample import is_plain, trained_by

MOST_MODELS = 16

_KEPT_PASSES = 4
"""Of each step's backward passes, so many keep their batches."""
_IDLE_STEPS = 200
"""After so many steps of others, a model's run is over."""
_FEW_OBSERVATIONS, _MANY_ACTIONS = 16, 20
"""An agent acts on at most so many observations at once, at least so often before the checks."""
_CHEAP_LOSS = 60
"""A loss of more operations is followed only in a model's first steps."""


class Loop:
    """The listener of an `Interception`."""

    def __init__(
        self,
        every: int,
        on_step: Callable[[Learner, list[Sample]], None],
        on_finding: Callable[[Finding], None],
        on_idle: Callable[[], None],
    ) -> None:
        """`on_idle` is called whenever the loop goes on although it is known not to train."""
        self.learners: list[Learner] = []
        self.ledger = Ledger(on_finding)
        """For what belongs to no model."""
        self.interception = Interception(self)
        self.has_failed = False
        self._every, self._on_step, self._on_finding, self._on_idle = every, on_step, on_finding, on_idle
        self._tape = Tape(lambda: self.interception.listens)
        self._owners = weakref.WeakKeyDictionary[Optimizer, Learner | None]()
        self._initial = weakref.WeakKeyDictionary[Optimizer, InitialOptimizer]()
        self._names = ModuleNames()
        self._passes: list[BackwardPass] = []
        self._scaled: tuple[Tensor, Tensor, float] | None = None
        self._latest: Learner | None = None
        self._last_steps: dict[Learner, int] = {}
        self._steps = self._lost_batches = self._empty_steps = 0
        self._unstepped = Unstepped(self.ledger)
        self._actions = weakref.WeakKeyDictionary[nn.Module, Counter[int]]()
        self._is_broken = self._is_cut_off = self._has_stepped = False

    def before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._tape.begin_call(module, args, kwargs)
        if torch.is_grad_enabled():
            return
        if self._collects and args and (count := _observations(args[0])):
            self._actions.setdefault(module, Counter())[count] += 1
        if module.training and self._latest:
            self._latest.called_without_gradients(module)

    def after_call(self, result: Any) -> None:
        self._tape.end_call(result)

    def scaled(self, scaler: GradScaler, loss: Any, result: Any) -> None:
        if result is not loss and isinstance(loss, Tensor):
            self._scaled = result, loss, scaler.get_scale()

    def before_backward(self, tensors: Any) -> None:
        self._tape.switch(False)
        given = tensors if isinstance(tensors, list | tuple) else [tensors]
        losses, scale = [each for each in given if isinstance(each, Tensor)], None
        if self._scaled and losses and losses[0] is self._scaled[0]:
            losses, scale = [self._scaled[1]], self._scaled[2]
        self._scaled = None
        value, calls = self._tape.end_pass(losses[0] if len(losses) == 1 and losses[0].numel() == 1 else None)
        loss = sum((each if each.numel() == 1 else each.detach().sum()).item() for each in losses)
        current = BackwardPass(loss, scale, value, calls)
        self._drop_cleared_passes(current)
        self._passes.append(current)
        if self._collects and len(self._passes) <= _KEPT_PASSES:
            _ = current.recording
        for learner in self.learners:
            if learner.gradient_checks:
                learner.gradient_checks.before_backward()

    def _drop_cleared_passes(self, current: BackwardPass) -> None:
        """Those of a step that a GradScaler skipped, say, or of a line search."""
        if not self._passes or not (first := self._passes[0]).calls:
            return
        was_skipped = first.scale is not None and (current.scale or math.inf) < first.scale
        if was_skipped or not first.has_gradients:
            if not (was_skipped or self._is_cut_off or current.repeats(first)):
                self._lost_batches += len(self._passes)
            self._passes = []

    def after_backward(self) -> None:
        current, finite = self._passes[-1], math.isfinite(self._passes[-1].loss)
        for learner in self.learners:
            if learner.gradient_checks:
                learner.gradient_checks.after_backward()
            if learner.weight_sample:
                learner.weight_sample.after_backward(current.scale or 1)
                finite &= current.scale is not None or learner.weight_sample.is_gradient_finite
        if self._collects:
            weights = [each for module in current.modules for each in module.parameters()]
            self._is_cut_off = bool(weights) and all(each.grad is None for each in weights)
            if not self.learners and current.scale is None:
                finite &= all(
                    each.grad.isfinite().all()
                    for each in weights
                    if each.grad is not None and is_plain(each.grad)
                )
        if not finite and not self._is_broken:
            self._explain(current, len(self._passes) - 1)
        if len(self._passes) > (_KEPT_PASSES if self._collects else 1):
            self._passes[-1] = BackwardPass(current.loss, current.scale)
        is_usual, self._has_stepped = self._has_stepped, False
        if not is_usual and self._learner_of(current) is None:
            self._unstepped.add(current)
            if self._unstepped.is_overdue:
                del self._passes[_KEPT_PASSES:]
                self._on_idle()

    def _learner_of(self, current: BackwardPass) -> Learner | None:
        return next(
            (each for each in reversed(self.learners) if any(map(each.trains_module, current.modules))), None
        )

    def _explain(self, broken: BackwardPass, position: int) -> None:
        self._is_broken = True
        learner = self._learner_of(broken) or self._latest
        finding = non_finite.explain(broken, learner.steps if learner else 0, position, self._names)
        if learner:
            learner.broke(finding, broken)
        else:
            self.ledger.add("run", finding, 0)

    def before_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self._owners:
            if learner := next((each for each in self.learners if each.is_for(optimizer)), None):
                learner.adopt(optimizer, None)
                self._owners[optimizer] = learner
            elif len(self.learners) == MOST_MODELS:
                self.ledger.skip(f"Only the first {MOST_MODELS} models were watched.")
                self._owners[optimizer] = None
            elif optimizer not in self._initial:
                self._initial[optimizer] = InitialOptimizer(optimizer)
        if self._passes and (learner := self._owners.get(optimizer)) and learner.gradient_checks:
            learner.gradient_checks.before_step()

    def after_step(self, optimizer: Optimizer) -> None:
        self._tape.switch(False)
        passes, lost_batches = self._passes, self._lost_batches
        self._passes, self._lost_batches, self._has_stepped = [], 0, True
        if initial := self._initial.get(optimizer):
            self._assign(optimizer, initial, passes)
        if (learner := self._owners.get(optimizer)) is None:
            return
        learner.optimizer_stepped(optimizer)
        if not passes:  # it shares the step of the optimiser before it
            return
        if self._is_cut_off and learner.steps == 2:
            learner.ledger.add("run", loop_checks.cut_off(), learner.steps)
        learner.alternates |= learner.steps > 0 and self._latest is not learner
        if learner.start and learner.start.collects:
            learner.acts = self._acts(learner, passes[0])
        samples = learner.step(passes, lost_batches)
        self._latest, self._steps, self._last_steps[learner] = learner, self._steps + 1, self._steps
        for each, last in self._last_steps.items():
            if each.start and self._steps - last > _IDLE_STEPS:
                each.look_at_start(ended=True)
        self._tape.follows_loss = self._collects or (
            self._tape.follows_loss and self._tape.operations <= _CHEAP_LOSS * len(passes)
        )
        self._tape.operations = 0
        self._on_step(learner, samples)

    def _acts(self, learner: Learner, first: BackwardPass) -> bool:
        """Whether it has often been called without gradients, on far fewer inputs than it trains on."""
        size = next((value.shape[0] for call in first.calls for value in call.inputs if value.shape), 0)
        own = [counts for module, counts in self._actions.items() if learner.trains_module(module)]
        return (
            sum(calls for counts in own for count, calls in counts.items() if 2 * count < size)
            >= _MANY_ACTIONS
        )

    def _assign(self, optimizer: Optimizer, initial: InitialOptimizer, passes: list[BackwardPass]) -> None:
        """A new optimiser starts a run, or joins that of one which has just used the same gradients."""
        has_gradients = any(each.grad is not None for each in trained_by([optimizer]))
        learner = next((each for each in self.learners if each.is_for(optimizer)), None)
        if learner:  # it wraps an optimiser that has just stepped
            self._owners[optimizer] = learner
            del self._initial[optimizer]
            return
        if passes:
            self._unstepped.reset()
            self._is_broken = self._is_broken and not self.learners
            learner = Learner(
                passes[0], self._names, self._trained_by_others, Ledger(self._on_finding), self._every
            )
            learner.ledger.take_over(self.ledger)
            self.learners.append(learner)
        elif self._latest and has_gradients:
            learner = self._latest
        else:
            self._empty_steps += 1
            if has_gradients:
                self.ledger.skip("The gradients do not come from backward(), so the run was not followed.")
            elif self._empty_steps >= 3 and not self.learners:
                self.ledger.add("loop", loop_checks.never_backward(self._empty_steps), self._empty_steps - 1)
            if self._empty_steps >= 3 and not self.learners:
                self._on_idle()
            return
        learner.adopt(optimizer, self._initial.pop(optimizer))
        self._owners[optimizer] = learner

    def _trained_by_others(self, learner: Learner) -> frozenset[int]:
        others = [each for each in self.learners if each is not learner and each.optimizers]
        return (
            frozenset[int]()
            .union(*(weights for each in others for weights in each.trains))
            .difference(*learner.trains)
        )

    @property
    def _collects(self) -> bool:
        return not self.learners or any(each.start and each.start.collects for each in self.learners)

    def failed(self, error: Exception) -> None:
        self.has_failed = True
        self._tape.switch(False)
        self.ledger.fault(f"The watch has stopped, after a fault of its own: {error_text(error)}.", error)

    def stop(self) -> None:
        self._tape.switch(False)

    def release(self) -> None:
        """Let go of the user's models and batches."""
        self._tape, self._passes, self._unstepped, self._scaled = Tape(bool), [], Unstepped(self.ledger), None
        self._initial.clear()
        for learner in self.learners:
            learner.release()

    def finish(self, *, is_whole_run: bool) -> None:
        """Judge what has not been judged yet."""
        if self.has_failed:
            return
        if (last := self._tape.broken_loss()) and not self._is_broken:
            self._explain(BackwardPass(math.nan, None, *last), len(self._passes))
        self._unstepped.judge()
        for learner in self.learners:
            learner.look_at_start(ended=True, is_whole_run=is_whole_run)


def _observations(given: Any) -> int | None:
    """How many a model's input holds, if it may be what an agent acts on."""
    if not isinstance(given, Tensor) or not (given.is_floating_point() or given.dtype == torch.uint8):
        return None
    count = 1 if given.ndim < 2 else len(given)
    return count if count <= _FEW_OBSERVATIONS else None

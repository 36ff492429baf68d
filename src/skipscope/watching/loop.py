"""Makes steps of models out of a loop's calls, backward passes and optimiser steps."""

import math
import weakref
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
from skipscope.watching.weight_sample import is_plain, trained_by

MOST_MODELS = 16

_KEPT_PASSES = 4
"""Of each step's backward passes, so many keep their batches."""
_MANY_PASSES, _IDLE_STEPS = 256, 200
"""After so many passes no step is expected, and after so many steps of others a model's run is over."""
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
        self._steps = self._passes_since_step = self._lost_batches = self._empty_steps = 0
        self._first_weights: list[tuple[Tensor, Tensor]] = []
        self._is_broken = self._is_cut_off = False

    def before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._tape.begin_call(module, args, kwargs)
        if not torch.is_grad_enabled() and module.training and self._latest:
            self._latest.called_without_gradients(module)

    def after_call(self, result: Any) -> None:
        self._tape.end_call(result)

    def scaled(self, scaler: GradScaler, loss: Any, result: Any) -> None:
        if result is not loss and isinstance(loss, Tensor):
            self._scaled = result, loss, scaler.get_scale()

    def before_backward(self, tensors: Any) -> None:
        self._tape.switch(False)
        losses, scale = (
            [
                each
                for each in (tensors if isinstance(tensors, list | tuple) else [tensors])
                if isinstance(each, Tensor)
            ],
            None,
        )
        if self._scaled and losses and losses[0] is self._scaled[0]:
            losses, scale = [self._scaled[1]], self._scaled[2]
        self._scaled = None
        value, calls = self._tape.end_pass(losses[0] if len(losses) == 1 and losses[0].numel() == 1 else None)
        current = BackwardPass(
            sum((each if each.numel() == 1 else each.detach().sum()).item() for each in losses),
            scale,
            value,
            calls,
        )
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
            self._lost_batches += not (was_skipped or self._is_cut_off or current.repeats(first)) and len(
                self._passes
            )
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
        self._passes_since_step += 1
        if not self.learners:
            self._wait_for_optimizer(current)

    def _explain(self, broken: BackwardPass, position: int) -> None:
        self._is_broken = True
        learner = next(
            (each for each in reversed(self.learners) if any(map(each.trains_module, broken.modules))),
            self._latest,
        )
        finding = non_finite.explain(broken, learner.steps if learner else 0, position, self._names)
        if learner:
            learner.broke(finding, broken)
        else:
            self.ledger.add("run", finding, 0)

    def _wait_for_optimizer(self, current: BackwardPass) -> None:
        if self._passes_since_step == 1:
            weights = [each for module in current.modules for each in module.parameters() if is_plain(each)]
            self._first_weights = [(each, each.detach().flatten()[:1024].clone()) for each in weights]
        if self._passes_since_step >= _MANY_PASSES:
            del self._passes[_KEPT_PASSES:]
            if self._passes_since_step == _MANY_PASSES:
                self._check_for_steps()
            self._on_idle()

    def _check_for_steps(self) -> None:
        if all(
            torch.equal(now.detach().flatten()[:1024].to(first), first) for now, first in self._first_weights
        ):
            is_scaled = any(each.scale for each in self._passes)
            self.ledger.replace(
                "loop", [loop_checks.never_stepped(self._passes_since_step, is_scaled=is_scaled)], 0
            )
        else:
            self.ledger.skip(
                "The weights change, but no optimiser of torch.optim stepped, so the run was not followed."
            )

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
        self._passes, self._lost_batches, self._passes_since_step = [], 0, 0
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

    def _assign(self, optimizer: Optimizer, initial: InitialOptimizer, passes: list[BackwardPass]) -> None:
        """A new optimiser starts a run, or joins that of one which has just used the same gradients."""
        has_gradients = any(each.grad is not None for each in trained_by([optimizer]))
        learner = next((each for each in self.learners if each.is_for(optimizer)), None)
        if learner:  # it wraps an optimiser that has just stepped
            self._owners[optimizer] = learner
            del self._initial[optimizer]
            return
        if passes:
            self.ledger.replace("loop", [], 0)
            self._first_weights, self._is_broken = [], self._is_broken and not self.learners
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
        self._tape, self._passes, self._first_weights, self._scaled = Tape(bool), [], [], None
        self._initial.clear()
        for learner in self.learners:
            learner.release()

    def finish(self, *, is_whole_run: bool) -> None:
        """Judge what has not been judged yet."""
        if self.has_failed:
            return
        if (last := self._tape.broken_loss()) and not self._is_broken:
            self._explain(BackwardPass(math.nan, None, *last), len(self._passes))
        if not self.learners and 2 <= self._passes_since_step < _MANY_PASSES:
            self._check_for_steps()
        for learner in self.learners:
            learner.look_at_start(ended=True, is_whole_run=is_whole_run)

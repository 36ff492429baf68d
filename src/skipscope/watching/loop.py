"""Makes steps of models out of a loop's calls, backward passes and optimiser steps."""

import weakref
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from skipscope._utils._torch import compiles_backward, unobserved
from skipscope._utils.global_state import isolated
from skipscope.capture.modules import parameters_of
from skipscope.capture.source import building_line
from skipscope.diagnosis.collectors.loop import OFTEN, EmptySteps, NoGradient
from skipscope.diagnosis.locator import Locator
from skipscope.errors import error_text
from skipscope.replay import budget
from skipscope.replay.backward_pass import BackwardPass, has_gradient, is_made_from
from skipscope.replay.device_buffer import DeviceBuffer
from skipscope.replay.pass_collector import PassCollector
from skipscope.replay.pass_recorder import PassRecorder
from skipscope.replay.replica_setup import ReplicaSetup
from skipscope.results.records import Finding, Sample
from skipscope.trials.training_setup import BatchId
from skipscope.watching import non_finite
from skipscope.watching.finding_log import FindingLog
from skipscope.watching.interception import Interception
from skipscope.watching.model_run import ModelRun
from skipscope.watching.model_runs import MOST_MODELS, ModelRuns
from skipscope.watching.optimizer_start import OptimizerStart
from skipscope.watching.unstepped import Unstepped
from skipscope.watching.weight_sample import put_gradient_sum, trained_by

_KEPT_PASSES = 4
"""Of each step's backward passes, so many are recorded at the start."""
_FEW_OBSERVATIONS, _MANY_ACTIONS = 16, 20
"""An agent acts on at most so many observations at once, at least so often before the checks."""
_FIRST_PASSES, _MOST_UNREAD = 36, 256
"""Before any step, each of the first backward passes is read at once. Later ones are read in groups."""


class Loop:
    """The listener of an `Interception`. It reads the device at each step of a start, and then seldom."""

    def __init__(
        self,
        every: int,
        ignored: Collection[str],
        on_step: Callable[[int], None],
        on_samples: Callable[[ModelRun, int, list[Sample]], None],
        on_finding: Callable[[Finding], None],
    ) -> None:
        """`on_step` is given the number of steps that a run has taken, or that the loop has wasted."""
        self.runs = ModelRuns()
        self.log = FindingLog(on_finding, ignored)
        """For what belongs to no model."""
        self.interception = Interception(self)
        self.has_failed = False
        self._every, self._on_step, self._on_samples, self._on_finding = (
            every,
            on_step,
            on_samples,
            on_finding,
        )
        self.settled_optimizer: Callable[[], Optimizer | None] = lambda: None
        self._scaled: tuple[Tensor, Tensor] | None = None
        self._unread_steps, self._unseen_steps = Counter[ModelRun | None](), Counter[int]()
        self._lost_batches = self._empty_steps = self._idle_steps = 0
        self._backward_passes = self._passes_since_step = 0
        self._actions = weakref.WeakKeyDictionary[nn.Module, Counter[int]]()
        self._is_broken = self._is_cut_off = self._has_stepped = self._has_starting_run = False
        self._had_gradient = False
        self._let_go()

    def _let_go(self) -> None:
        self._buffer, listens = DeviceBuffer(budget.STATISTICS), self.interception.listens
        self._recorder = PassRecorder(
            self._buffer, listens, lambda module: self.runs.of([module]) is not None
        )
        self.collector = PassCollector(self._buffer, self._recorder, listens)
        self._passes: list[BackwardPass] = []
        self._unstepped, self._scaled = Unstepped(self.log), None

    @property
    def _is_starting(self) -> bool:
        return self._has_starting_run if self.runs else self._backward_passes <= _FIRST_PASSES

    # Forward and backward passes

    def before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.runs.latest and self.runs.latest.is_abandoned and not self.runs.latest.trains_module(module):
            self._retire(self.runs.latest)
        self.collector.before_call(module, args, kwargs)
        if self.runs.latest:
            self.runs.latest.called(module, args, kwargs)
        if args and not torch.is_grad_enabled() and self._is_starting and (count := _observations(args[0])):
            self._actions.setdefault(module, Counter())[count] += 1

    def after_call(self, args: tuple[Any, ...], result: Any) -> None:
        self.collector.after_call(args, result)

    @property
    def has_passes(self) -> bool:
        return bool(self._passes)

    def discard_pass(self, *, is_in_call: bool) -> None:
        if is_in_call:
            self.collector.after_call((), None)
        self.collector.end_pass([], None)

    def scaled(self, loss: Any, result: Any) -> None:
        if isinstance(loss, Tensor):
            self._scaled = result, loss

    def before_backward(self, tensors: Any) -> None:
        given = tensors if isinstance(tensors, list | tuple) else [tensors]
        losses, scaled = [each for each in given if isinstance(each, Tensor)], None
        if self._scaled and losses and is_made_from(losses[0], self._scaled[0]):
            scaled, losses = losses[0], [self._scaled[1]]
        self._scaled = None
        if not self._backward_passes:
            self.log.locator = Locator()
        current = self.collector.end_pass(losses, scaled)
        if current.record and compiles_backward():  # which would compile the hooks too
            self._recorder.first_rows.close()
        if self._passes:
            self._drop_cleared_passes(current)
        self._passes.append(current)
        if self.runs.latest:
            self.runs.latest.modes.before_backward(losses)
        for run in self.runs:
            if run.gradients:
                run.gradients.before_backward()

    def _drop_cleared_passes(self, current: BackwardPass) -> None:
        """Those of a line search, say. After the start, only gradients that are gone count as cleared."""
        first, is_starting = self._passes[0], self._is_starting
        weights = (each for module in first.modes for each in parameters_of(module))
        sees_zeros = is_starting and self._had_gradient
        if not first.modes or any(
            has_gradient(each) if sees_zeros else each.grad is not None for each in weights
        ):
            return
        if is_starting and not self._is_cut_off:
            self.collector.batches.transfer()
            self._lost_batches += 0 if current.repeats(first) else len(self._passes)
        self._drop_passes()

    def _drop_passes(self) -> None:
        self._passes = []
        self._recorder.keeps_passes |= not self.runs or self._collects

    def after_backward(self) -> None:
        current, position = self._passes[-1], len(self._passes) - 1
        self._backward_passes, self._passes_since_step = (
            self._backward_passes + 1,
            self._passes_since_step + 1,
        )
        for run in self.runs:
            run.after_backward(current)
        self._buffer.then(partial(self._check_finite, current, position))
        if current.record or self._has_starting_run or (not self.runs and self._is_starting):
            self._look_at_first_pass(current)
        elif self._passes_since_step % _MOST_UNREAD == 0:
            self._read_device()
        is_usual, self._has_stepped = self._has_stepped, False
        if not is_usual and self.runs.of(current.modes) is None:
            self._unstepped.add(current)
            if self._unstepped.is_overdue:
                del self._passes[_KEPT_PASSES:]
                self._idled()

    def _look_at_first_pass(self, current: BackwardPass) -> None:
        weights = current.weights
        self._is_cut_off = bool(weights) and all(each.grad is None for each in weights)
        self._had_gradient = any(map(has_gradient, weights))  # a saturated or a hinge loss may give zeros
        self._recorder.first_rows.close()
        if not self.runs and current.scaled is None:
            current.gradients += [
                each for weight in weights for each in put_gradient_sum(weight, self._buffer)
            ]
        self._buffer.fetch()
        kept = sum(each.recording.bytes for each in self._passes[:_KEPT_PASSES] if each.recording)
        if len(self._passes) >= _KEPT_PASSES or kept > budget.FIRST_BATCHES:
            self._recorder.keeps_passes = False

    def scaler_updated(self) -> None:
        """Passes that no optimiser has used were those of a step that the scaler skipped."""
        if self._passes and self._passes[0].scaled is not None:
            self._drop_passes()
            self._count_unread(None)
            if self._is_broken:
                self.unseen_step(self)

    def _check_finite(self, current: BackwardPass, position: int) -> None:
        if self._is_broken or current.is_finite:
            return
        self._is_broken = True
        self.collector.batches.transfer()
        run = self.runs.of(current.modes) if current.run is None else self.runs[current.run]
        run = run or self.runs.latest
        if run:
            present = None if run.steps > run.judged else trained_by(run.optimizers)
            run.setup.broke(current, BatchId(run.judged, position), present)
            return
        copy = partial(ReplicaSetup, [current.recording], (), ()) if current.recording else lambda: None
        cause, network = isolated(lambda: non_finite.explain(current, BatchId(0, position), copy(), {}))
        self.log.observe("run", cause, 0, network)

    # Steps

    def optimizer_built(self, optimizer: Optimizer) -> None:
        self.runs.lines[optimizer] = building_line(optimizer)

    def before_step(self, optimizer: Optimizer) -> None:
        if not self.runs.begin_step(optimizer, partial(OptimizerStart, buffer=self._buffer)):
            return
        if self.runs.has_too_many:
            self.log.skip(f"Only the first {MOST_MODELS} models were watched.")
        if self._passes and (run := self.runs.owners.get(optimizer)) and run.gradients:
            run.gradients.before_step()

    def after_step(self, optimizer: Optimizer) -> None:
        if not self.runs.end_step(optimizer) or self._has_skipped(optimizer):
            return
        passes, lost_batches = self._passes, self._lost_batches
        self._passes, self._lost_batches, self._passes_since_step, self._has_stepped = [], 0, 0, True
        if self.runs.starts and optimizer in self.runs.starts:
            self._assign(optimizer, passes)
        if (run := self.runs.owners.get(optimizer)) is None:
            if optimizer in self.runs.owners:
                self._recorder.end_step(keeps_passes=self._collects)
                self._count_unread(None)
                self.unseen_step(optimizer)
            return
        if self._has_starting_run or not run.steps:
            run.optimizer_stepped(optimizer)
        if not passes:  # it shares the step of the optimiser before it
            return
        if self._is_cut_off and run.steps == 2:
            run.log.observe("run", NoGradient(), run.steps)
        if run.steps and self.runs.latest and self.runs.latest is not run:
            run.alternate_with(self.runs.latest)
        if (is_starting := run.is_starting) and self._acts(run, passes[0]):
            run.objective.note_acting()
        run.take_step(passes, lost_batches)
        for each in passes:  # which wait for the next read, while the loop may free the model
            each.modes, each.run = {}, self.runs.index(run)
        self.runs.stepped(run)
        self._read_device() if is_starting else self._count_unread(run)
        if is_starting or self._recorder.keeps_passes or not self._unread_steps:
            self._review_runs()
            is_settled = run.gradients is None and optimizer not in self.runs.wrappers
            self.settled_optimizer = weakref.ref(optimizer) if is_settled else lambda: None
        self._on_step(run.steps)

    def _has_skipped(self, optimizer: Optimizer) -> bool:
        """A GradScaler leaves it to a fused optimiser to skip a step. That is only read during a start."""
        overflowed = vars(optimizer).get("found_inf")
        return overflowed is not None and (self._has_starting_run or not self.runs) and bool(overflowed)

    def _review_runs(self) -> None:
        for each in self.runs.ended():
            self._retire(each)
        self._has_starting_run = any(each.is_starting for each in self.runs)
        self._recorder.end_step(keeps_passes=self._collects)

    def _retire(self, run: ModelRun) -> None:
        run.is_abandoned = False
        self._read_device()
        self.runs.retire(run)

    def _count_unread(self, run: ModelRun | None) -> None:
        self._unread_steps[run] += 1
        if self._unread_steps[run] >= budget.READ_EVERY:
            self._read_device()

    def _read_device(self) -> None:
        self._unread_steps.clear()
        self._buffer.fetch()
        if not self._passes:
            self.collector.batches.clear()
        for run in self.runs if not self._is_broken else ():
            if not run.is_starting:
                run.setup.copy_weights(trained_by(run.optimizers))

    def unseen_step(self, source: object) -> None:
        """Each optimiser or graph counts on from the steps that were seen."""
        self._unseen_steps[id(source)] += 1
        self._on_step(self._unseen_steps[id(source)] + (self.runs.latest.steps if self.runs.latest else 0))

    def step_captured(self) -> None:
        self.log.skip("The steps that a CUDA graph replays were not seen, but only those before its capture.")

    def _idled(self) -> None:
        """The loop goes on, although it is known not to train."""
        self._idle_steps += 1
        self._on_step(self._idle_steps)

    def _acts(self, run: ModelRun, first: BackwardPass) -> bool:
        """Whether it has often been called without gradients, on far fewer inputs than it trains on."""
        own = [counts for module, counts in self._actions.items() if run.trains_module(module)]
        few = (calls for counts in own for count, calls in counts.items() if 2 * count < first.count)
        return sum(few) >= _MANY_ACTIONS

    def _assign(self, optimizer: Optimizer, passes: list[BackwardPass]) -> None:
        """A new optimiser starts a run, or joins that of one which has just used the same gradients."""
        has_gradients = any(each.grad is not None for each in trained_by([optimizer]))
        if passes:
            self._unstepped.reset()
            self._is_broken = self._is_broken and not self.runs
            log = FindingLog(self._on_finding, self.log.ignored)
            run = ModelRun(
                self._recorder.names.of_run(passes, trained_by([optimizer]), self.runs.lines.get(optimizer)),
                passes[0],
                self._recorder,
                self._buffer,
                self.runs.trained_by_others,
                log,
                self._every,
                self._on_samples,
            )
            log.take_over(self.log)
            self.runs.append(run)
        elif self.runs.latest and has_gradients:
            run = self.runs.latest
        else:
            self._empty_steps += 1
            if has_gradients and self._empty_steps >= OFTEN:
                self.log.skip("The gradients do not come from backward(), so the run was not followed.")
            elif self._empty_steps >= OFTEN and not self.runs:
                self.log.observe("loop", EmptySteps(self._empty_steps), self._empty_steps - 1)
            if self._empty_steps >= OFTEN and not self.runs:
                self._idled()
            return
        self.runs.assign(optimizer, run, self.runs.starts.pop(optimizer))

    @property
    def _collects(self) -> bool:
        return any(each.setup.start and each.setup.start.collects for each in self.runs)

    # The end

    def failed(self, error: Exception) -> None:
        self.has_failed = True
        self.stop()
        self.log.fault(f"The watch has stopped, after a fault of its own: {error_text(error)}.", error)

    def stop(self) -> None:
        self.collector.stop()

    def release(self) -> None:
        """Let go of the user's models and batches."""
        self._let_go()
        self.runs.starts.clear()
        self.log.locator = Locator(callers=())
        for run in self.runs:
            run.release()

    def finish(self, *, is_whole_run: bool) -> None:
        """Judge what has not been judged yet."""
        if self.has_failed:
            return
        with unobserved():
            if last := self.collector.unfinished_pass():
                self._buffer.then(partial(self._check_finite, last, len(self._passes)))
            self._buffer.fetch()
            self._unstepped.judge()
            for run in self.runs:
                run.note_mode(run.modes.ended())
                run.setup.finish(is_whole_run=is_whole_run)


def _observations(given: Any) -> int | None:
    """How many a model's input holds, if it may be what an agent acts on."""
    if not isinstance(given, Tensor) or not (given.is_floating_point() or given.dtype == torch.uint8):
        return None
    count = 1 if given.ndim < 2 else len(given)
    return count if count <= _FEW_OBSERVATIONS else None

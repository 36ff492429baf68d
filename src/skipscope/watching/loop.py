"""Makes steps of models out of a loop's calls, backward passes and optimiser steps."""

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from skipscope._utils._torch import compiles_backward, unobserved
from skipscope._utils.global_state import isolated
from skipscope.capture.source import building_line
from skipscope.diagnosis.collectors.loop import NoGradient
from skipscope.diagnosis.locator import Locator
from skipscope.errors import error_text
from skipscope.replay import budget
from skipscope.replay.backward_pass import BackwardPass, has_gradient, is_made_from
from skipscope.replay.device_buffer import DeviceBuffer, Reading, is_plain
from skipscope.replay.pass_collector import PassCollector
from skipscope.replay.pass_recorder import PassRecorder
from skipscope.replay.replica_setup import ReplicaSetup
from skipscope.replay.weight_holders import leaves_of, trainable_ids
from skipscope.results.records import Sample
from skipscope.trials.training_setup import BatchId
from skipscope.watching import non_finite
from skipscope.watching.actions import Actions
from skipscope.watching.announcer import Announcer
from skipscope.watching.finding_log import FindingLog
from skipscope.watching.functional_run import FunctionalRun
from skipscope.watching.hand_updates import HandUpdate, HandUpdates
from skipscope.watching.interception import Interception
from skipscope.watching.model_run import ModelRun
from skipscope.watching.model_runs import ModelRuns
from skipscope.watching.new_runs import NewRuns
from skipscope.watching.optimizer_start import OptimizerStart
from skipscope.watching.pending_passes import PendingPasses
from skipscope.watching.summary import Summary
from skipscope.watching.surroundings import Surroundings
from skipscope.watching.unstepped import MANY_PASSES, Unstepped
from skipscope.watching.weight_sample import put_gradient_sum, trained_by

_KEPT_PASSES = 4
"""Of each step's backward passes, so many are recorded at the start."""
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
        announcer: Announcer,
    ) -> None:
        """`on_step` is given the number of steps that a run has taken, or that the loop has wasted."""
        self.runs = ModelRuns()
        self.log = FindingLog(announcer, ignored)
        """For what belongs to no model."""
        self.interception = Interception(self)
        self.has_failed = False
        self._on_step, self._new_runs = on_step, NewRuns(self.runs, self.log, every, on_samples)
        self.settled_optimizer: Callable[[], Optimizer | None] = lambda: None
        self._unstepped = Unstepped(
            self.log, self.runs, lambda *given: self.collector.recorder.names.of_run(*given)
        )
        self._unread_steps, self._unseen_steps = Counter[ModelRun | None](), Counter[int]()
        self._idle_steps = self._backward_passes = self._passes_since_step = 0
        self._actions, self._functional = Actions(), FunctionalRun()
        self._is_cut_off = self._has_stepped = self._has_starting_run = False
        self._had_gradient = self._has_inner_loop = self._may_use_weights_directly = False
        self._let_go()

    def _let_go(self) -> None:
        self._buffer, listens = DeviceBuffer(budget.STATISTICS), self.interception.listens
        self._recorder = PassRecorder(
            self._buffer, listens, lambda module: self.runs.of([module]) is not None
        )
        on_direct_use = partial(self.interception.tell_now, "before_direct_use")
        self.collector: PassCollector = PassCollector(self._buffer, self._recorder, listens, on_direct_use)
        self._hand = HandUpdates(self._buffer, self._restart)
        self._passes = PendingPasses()
        self.surroundings = Surroundings(self.runs, self.log, self.collector, self._buffer, listens)
        self._scaled: tuple[Tensor, Tensor] | None = None

    @property
    def is_starting(self) -> bool:
        return self._has_starting_run if self.runs else self._backward_passes <= _FIRST_PASSES

    # Forward and backward passes

    def before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if module in self.collector.parts:
            return False
        if self._hand.pending:
            self._recorder.names.note_call(module)  # a thread or a child is not yet watched at its first call
            self._take_hand_steps()
        if (latest := self.runs.latest) and latest.is_abandoned and latest in self.runs.active:
            self._retire_unless_called(latest, module)
        self.surroundings.before_call(module, args, kwargs)
        self.collector.before_call(module, args, kwargs)
        if self.runs.latest:
            self.runs.latest.called(module, args, kwargs)
        if self.is_starting:
            self._actions.called(module, args)
        return True

    def after_call(self, args: tuple[Any, ...], result: Any) -> None:
        self.surroundings.after_call(result)
        self.collector.after_call(args, result)

    def before_direct_use(self, model: nn.Module) -> None:
        """Later steps by hand wait for the backward pass, or a sample would end before its pass began."""
        self.collector.begin_direct_use(
            model, self._take_hand_steps if self._hand.candidate else lambda: None
        )

    @property
    def has_passes(self) -> bool:
        return bool(self._passes)

    @property
    def has_runs(self) -> bool:
        return bool(self.runs.steps)

    def gradient_taken(self, outputs: Any, inputs: Any) -> None:
        """While no run has begun. The inputs may be the weights of a functional one."""
        if len(losses := _tensors_among(outputs)) == 1:
            self._functional.gradient_taken(losses[0], _tensors_among(inputs))
            if steps := self._functional.sure_steps:
                self._on_step(steps)

    def discard_pass(self, *, is_in_call: bool) -> None:
        if is_in_call:
            self.collector.after_call((), None)
        self.collector.end_pass([], None)

    def scaled(self, loss: Any, result: Any) -> None:
        if isinstance(loss, Tensor):
            self._scaled = result, loss

    def before_grad(self, outputs: Any, gradient: Any, inputs: Any) -> bool:
        """It is a backward pass if it is for the weights, unless another has left gradients on them."""
        given, called = _tensors_among(inputs), self.collector.called
        self.surroundings.before_backward(is_for_inputs=True)
        if self._hand.pending:
            self._take_hand_steps()
        if self._has_inner_loop or not (given and all(each.is_leaf for each in given)):
            return False
        if called and all(trainable_ids(each).isdisjoint(map(id, given)) for each in called):
            return False
        if self._passes and not self._passes[0].returns_gradients:
            return False
        self.before_backward(outputs, gradient, returns_gradients=True)
        return True

    def before_backward(self, tensors: Any, gradient: Any, *, returns_gradients: bool = False) -> None:
        if self._hand.pending and not returns_gradients:
            self._take_hand_steps()
        given = tensors if isinstance(tensors, list | tuple) else [tensors]
        losses, scaled = [each for each in given if isinstance(each, Tensor)], None
        if self._scaled and losses and is_made_from(losses[0], self._scaled[0]):
            scaled, losses = losses[0], [self._scaled[1]]
        self._scaled = None
        if not self._backward_passes:
            self.log.locator = Locator()
        if gradient is not None:
            gradient = next(iter(_tensors_among(gradient)), None)
        current = self.collector.end_pass(losses, scaled, gradient)
        self.surroundings.before_backward(is_for_inputs=current.wants_input_gradient)
        current.returns_gradients, self._passes.left_over = returns_gradients, []
        if current.record and compiles_backward():  # which would compile the hooks too
            self._recorder.first_rows.close()
        if self._passes and not current.has_loss and self._passes[-1].has_loss:
            self._split_into_stages(current)
        if self._passes:
            self._drop_cleared_passes(current)
        self._passes.add(current)
        self._follow_unstepped(current, losses)
        if not (self.has_runs or returns_gradients or current.shows_calls):
            self.gradient_taken(losses, leaves_of(losses))
        if self.runs.latest:
            self.runs.latest.modes.before_backward(losses)
        for run in self.runs.active:
            if run.gradients:
                run.gradients.before_backward()
        if self._recorder.keeps_passes or self._hand.is_in_use or not current.shows_calls:
            self._expect_hand_step(current, losses)

    def _follow_unstepped(self, current: BackwardPass, losses: Sequence[Tensor]) -> None:
        """In a settled run, a pass that follows a step is not looked at, unless its model is new."""
        is_unowned = not self._has_stepped and self.runs.of(current.modes) is None
        self._has_stepped = False
        if is_unowned or current.record or self._has_starting_run or self._unstepped.passes_to_follow:
            self._unstepped.before_backward(current, losses)
            current.is_in_vain = is_unowned and self._unstepped.is_overdue

    def _split_into_stages(self, current: BackwardPass) -> None:
        """It takes up the latest pass, where that has ended at a tensor that was detached."""
        latest = self._passes[-1]
        latest.modes = {
            each: mode for each, mode in latest.modes.items() if each not in current.modes
        } or latest.modes
        if self._recorder.split_at_leaves():
            latest.recording = None

    def _expect_hand_step(self, current: BackwardPass, losses: Sequence[Tensor]) -> None:
        if self.runs.is_in_step:  # a line search changes the weights between its passes
            return
        if unowned := [each for each in current.modes if self.runs.of([each]) is None]:
            self._hand.consider(unowned, partial(self._loose_weights, current, losses))
        self._hand.before_backward(current)

    def _loose_weights(self, current: BackwardPass, losses: Sequence[Tensor]) -> list[Tensor]:
        known = {id(each) for each in current.weights}.union(*(run.weights for run in self.runs.active))
        return [each for each in leaves_of(losses) if id(each) not in known]

    def _drop_cleared_passes(self, current: BackwardPass) -> None:
        """Those of a line search, say. After the start, only gradients that are gone count as cleared."""
        first, is_starting = self._passes[0], self.is_starting
        if first.returns_gradients:  # they were for an inner loop, if a backward pass follows
            if not current.returns_gradients:
                self._has_inner_loop = True
                self._restart()
            elif len(self._passes) >= MANY_PASSES:
                self._drop_passes()
            return
        if not self._passes.are_cleared(sees_zeros=is_starting and self._had_gradient):
            return
        if is_starting and not self._is_cut_off:
            self.collector.batches.transfer()
            self._passes.lost_batches += 0 if current.repeats(first) else len(self._passes)
        current.is_repeat = True
        self._drop_passes()

    def _drop_passes(self) -> None:
        self._passes.clear()
        self._recorder.keeps_passes |= not self.runs or self._collects

    def _restart(self) -> None:
        self._passes.clear()
        self._passes.lost_batches = 0
        self._recorder.restart()

    def after_backward(self, inputs: Any = (), gradients: Any = ()) -> None:
        """A pass that returns its `gradients` has been asked for those of some `inputs`."""
        current, position = self._passes[-1], len(self._passes) - 1
        self._backward_passes, self._passes_since_step = (
            self._backward_passes + 1,
            self._passes_since_step + 1,
        )
        gradients_by_run = {}
        for run in self.runs.active:
            run.after_backward(current)
            if len(self.runs.active) > 1:  # only those of its own run count for a pass
                gradients_by_run[run], current.gradients = current.gradients, []
        for each in self._hand.pending:
            each.after_backward(dict(zip(map(id, _values(inputs)), _values(gradients), strict=True)))
        self._buffer.then(partial(self._check_finite, current, position, gradients_by_run))
        if current.record or self._has_starting_run or (not self.runs and self.is_starting):
            self._look_at_first_pass(current)
        elif self._passes_since_step % _MOST_UNREAD == 0:
            self._read_device()
        self._may_use_weights_directly |= not current.shows_calls
        if self._may_use_weights_directly and (self.runs or self.is_starting):
            self.collector.expect_direct_use()
        if current.is_in_vain:
            del self._passes[_KEPT_PASSES:]
            self._idled()

    def _look_at_first_pass(self, current: BackwardPass) -> None:
        weights = [each for each in current.weights if each.is_leaf and not current.returns_gradients]
        self._is_cut_off = bool(weights) and all(each.grad is None for each in weights)
        self._had_gradient = any(map(has_gradient, weights))  # a saturated or a hinge loss may give zeros
        self._recorder.first_rows.close()
        if not self.runs and current.scaled is None:
            current.gradients += [
                each for weight in weights for each in put_gradient_sum(weight, self._buffer)
            ]
        self._buffer.fetch()
        self.collector.follow_whole_model(current)
        kept = sum(each.recording.bytes for each in self._passes[:_KEPT_PASSES] if each.recording)
        if len(self._passes) >= _KEPT_PASSES or kept > budget.FIRST_BATCHES:
            self._recorder.keeps_passes = False

    def unscaled(self) -> None:
        for each in (*self._passes, *self._passes.left_over):
            each.is_unscaled = True

    def clipped(self, weights: Sequence[Any], limit: Any, norm: Any) -> None:
        trained = [each for each in weights if each.requires_grad]
        if trained and isinstance(limit, int | float):
            is_read = isinstance(norm, Tensor) and is_plain(norm)
            self._passes.clipped(limit, trained[-1], self._buffer.put(norm) if is_read else None)

    def scaler_updated(self) -> None:
        """Passes that no optimiser has used were those of a step that the scaler skipped."""
        if self._passes and self._passes[0].scaled is not None:
            self._drop_passes()
            self._count_unread(None)
            if (self.runs.latest or self).log.has_nan:
                self.unseen_step(self)

    def _run_of(self, current: BackwardPass) -> ModelRun | None:
        if current.run is not None:
            return self.runs.numbered(current.run)
        # An optimiser may hold only copies of the weights.
        return self.runs.of(current.modes) or (None if self._hand.considers(current) else self.runs.latest)

    def _check_finite(
        self, current: BackwardPass, position: int, gradients: dict[ModelRun, list[Reading]]
    ) -> None:
        if gradients and (run := self._run_of(current)):
            current.gradients += gradients.get(run, ())
        if current.is_finite:
            return
        run = self._run_of(current)
        if (log := (run or self).log).has_nan:
            return
        log.has_nan = True
        self.collector.batches.transfer()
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
        self.surroundings.before_step(optimizer, self._passes)
        if self._passes and (run := self.runs.owners.get(optimizer)) and run.gradients:
            run.gradients.before_step()

    def _take_hand_steps(self) -> None:
        for each in self._hand.stepped():
            self.runs.begin_step(each, attrgetter("start"))
            self.after_step(each)

    def after_step(self, optimizer: Optimizer) -> None:
        if not self.runs.end_step(optimizer) or self._has_skipped(optimizer):
            return
        if self._hand.pending:
            self._hand.optimizer_stepped()
        passes, lost_batches = self._passes.take(optimizer)
        self._passes_since_step, self._has_stepped = 0, True
        if self._unstepped.passes_to_follow:
            self._unstepped.after_step()
        if self.runs.starts and optimizer in self.runs.starts:
            self._assign(optimizer, passes)
        if (run := self.runs.owners.get(optimizer)) is None:
            return
        self.surroundings.checkpoints.after_step(optimizer, run)
        if self._has_starting_run or not run.steps:
            run.optimizer_stepped(optimizer)
        if not passes:  # it shares the step of the optimiser before it
            return
        if self._is_cut_off and run.steps == 2 and not isinstance(optimizer, HandUpdate):
            run.log.observe("run", NoGradient(), run.steps)
        if run.steps and self.runs.latest and self.runs.latest is not run:
            run.alternate_with(self.runs.latest, self.runs.pause_of(run))
        if (is_starting := run.is_starting) and self._actions.are_many(run.trains_module, passes[0].count):
            run.objective.note_acting()
        if passes[0].returns_gradients:  # none are added to those of the last step
            run.gradients = None
        has_other_models = is_starting and not all(map(run.trains_module, passes[-1].modes))
        self.surroundings.end_evaluation()
        run.take_step(passes, lost_batches)
        for each in passes:  # which wait for the next read, while the loop may free the model
            each.modes, each.run = {}, self.runs.numbers[run]
        self.runs.stepped(run)
        self._read_device() if is_starting else self._count_unread(run)
        self.surroundings.stepped(run)
        self.collector.samples_examples = run.data.wants_examples(run.steps) or (
            run.alternates and run.objective.kind.must_beat_constant
        )
        if is_starting or self._recorder.keeps_passes or not self._unread_steps:
            self._review_runs()
            is_settled = run.gradients is None and optimizer not in self.runs.wrappers
            self.settled_optimizer = weakref.ref(optimizer) if is_settled else lambda: None
        if self._may_use_weights_directly:
            self.collector.expect_direct_use()
        if has_other_models:
            self.collector.expect_loss()
        self._on_step(run.steps)

    def _has_skipped(self, optimizer: Optimizer) -> bool:
        """A GradScaler leaves it to a fused optimiser to skip a step. That is only read during a start."""
        overflowed = vars(optimizer).get("found_inf")
        return overflowed is not None and (self._has_starting_run or not self.runs) and bool(overflowed)

    def _review_runs(self) -> None:
        for each in self.runs.ended():
            self._retire(each)
        self._has_starting_run = any(each.is_starting for each in self.runs.active)
        self._recorder.end_step(keeps_passes=self._collects)

    def _retire_unless_called(self, run: ModelRun, module: nn.Module) -> None:
        if not (run.has_modules and run.trains_module(module)):
            self._retire(run)

    def _retire(self, run: ModelRun) -> None:
        self._read_device()
        self._hand.forget(run.optimizers)
        self.runs.retire(run)

    def _count_unread(self, run: ModelRun | None) -> None:
        self._unread_steps[run] += 1
        if self._unread_steps[run] >= budget.READ_EVERY:
            self._read_device()

    def _read_device(self) -> None:
        self._unread_steps.clear()
        self._buffer.fetch()
        if not (self._passes or self._passes.left_over or self.collector.called):
            self.collector.batches.clear()
        for run in self.runs.active:
            if not (run.is_starting or run.log.has_nan):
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

    def _assign(self, optimizer: Optimizer, passes: list[BackwardPass]) -> None:
        if run := self._new_runs.assign(optimizer, passes, self.collector):
            self._unstepped.forget(run.trains_module)
            if not any(map(run.trains_module, run.modules)):
                self._unstepped.excuse(run.modules)
        elif self._new_runs.steps_in_vain:
            self._idled()

    @property
    def _collects(self) -> bool:
        return any(each.setup.start and each.setup.start.collects for each in self.runs.active)

    # The end

    def failed(self, error: Exception) -> None:
        self.has_failed = True
        self.stop()
        self.log.fault(f"The watch has stopped, after a fault of its own: {error_text(error)}.", error)

    def stop(self) -> None:
        self.collector.stop()

    def summary(self) -> Summary:
        own = Summary((), self.log.findings, (), tuple(self.log.unchecked), has_failed=self.has_failed)
        functional = Summary() if self.has_runs or own.findings else self._functional.summary()
        return Summary.of([own, self.runs.summary(), self._unstepped.summary(), functional])

    def catch_up(self) -> None:
        """Judge the steps so far, and the runs that have lost their optimisers."""
        self._take_hand_steps()
        self._read_device()
        for each in [each for each in self.runs.active if each.is_abandoned]:
            self._retire(each)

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
            self._take_hand_steps()
            if last := self.collector.unfinished_pass():
                self._buffer.then(partial(self._check_finite, last, len(self._passes), {}))
            self.surroundings.end_evaluation()
            self._buffer.fetch()
            self._functional.finish()
            self._unstepped.judge()
            if is_whole_run:
                self.surroundings.judge_whole_run()
            for run in self.runs:
                run.note_mode(run.modes.ended())
                self.runs.finish(run, is_whole_run=is_whole_run)


def _values(given: Any) -> Sequence[Any]:
    if isinstance(given, Mapping):
        return list(given.values())
    return given if isinstance(given, list | tuple) else [given]


def _tensors_among(given: Any) -> list[Tensor]:
    return [each for each in _values(given) if isinstance(each, Tensor)]

"""Follows the user's code from a model's call to the backward pass, and makes a `BackwardPass` of it."""

import weakref
from collections.abc import Callable, Collection, Container, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from skipscope._utils._torch import creation_number, local_part, set_function_mode
from skipscope.capture.modules import members, parameters_of, unwrapped
from skipscope.capture.outputs import tensors_in
from skipscope.capture.passive import PassiveRecorder
from skipscope.replay import budget
from skipscope.replay.backward_pass import BackwardPass, Glimpse
from skipscope.replay.device_buffer import DeviceBuffer, is_plain, own_numbers
from skipscope.replay.direct_use import DirectUse, split_off_loss
from skipscope.replay.examples import main_input, put_examples
from skipscope.replay.loss_inputs import LossInputs
from skipscope.replay.pass_recorder import PassRecorder
from skipscope.replay.weight_holders import BareWeights, has_layers, leaves_of, trainable_ids

_WHOLE, _SUMMED = budget.MIB // 4, 2**8 * budget.MIB
"""Up to the first size a tensor is kept whole, and up to the second it is summed."""
_MOST_GLIMPSES = 8
_FEW_CALLS = 8
"""After so many calls without gradients in a row, the loop is evaluating, and no loss is being made."""


class PassCollector:
    def __init__(
        self,
        statistics: DeviceBuffer,
        recorder: PassRecorder,
        listens: Callable[[], bool],
        on_direct_use: Callable[[nn.Module], object],
    ) -> None:
        self.direct_use = DirectUse(on_direct_use, listens)
        self.awaits_direct_use = self._awaits_loss = self._is_in_mode = False
        self.recorder, self.batches = recorder, DeviceBuffer(budget.RECENT_BATCHES)
        self.inside: PassiveRecorder | None = None
        """The recorder that is to be told of the modules inside the running model."""
        self._statistics, self._pass = statistics, BackwardPass()
        self._loss_inputs = LossInputs(self._note_target, listens)
        self.comparison: TorchFunctionMode | None = None
        """It follows an evaluation, between the calls of its models."""
        self.samples_examples = True
        self._examples: list[Tensor | None] = []
        """The main input of the pass, and then its targets."""
        self._modes: tuple[TorchFunctionMode, ...] = ()
        self._is_in_call = self._is_paused = self._is_stopped = self._has_gradients = self._is_recorded = (
            False
        )
        self._calls_without_gradients = 0
        self._called: nn.Module | None = None
        self.parts: Container[nn.Module] = ()
        """Their calls only count as direct use of the model that holds them."""
        self._first_call: int | None = None
        self._early_weights: list[Tensor] = []
        self._missed = weakref.WeakSet[nn.Module]()
        self._is_uniform: dict[torch.Size, bool] = {}

    @property
    def called(self) -> Collection[nn.Module]:
        """With gradients, since the last backward pass."""
        return self._pass.modes

    def begin_direct_use(self, model: nn.Module, first: Callable[[], None]) -> None:
        """Call it inside the function mode, where the modes must stay as they are, even during `first`."""
        self._is_in_mode = True
        try:
            first()
        finally:
            self._is_in_mode = False
        if self.recorder.begin_call(model, (), {}, with_gradients=True):
            self.direct_use.recorder = self.recorder.recorder

    def expect_direct_use(self) -> None:
        """Call it between two passes."""
        self.awaits_direct_use = bool(self.direct_use.models)
        self.update_modes()

    def expect_loss(self) -> None:
        """A model of the last pass, such as a critic, may yet get a loss of its own, with no further call."""
        self._awaits_loss = self.recorder.keeps_passes and self.recorder.resume()
        self.update_modes()

    def _end_direct_use(self, loss: Tensor | None) -> None:
        recorder, self.direct_use.recorder = self.direct_use.recorder, None
        if recorder:
            value = None if loss is None else recorder.guarded(recorder.value_of, loss)
            self.recorder.end_call((), loss if value else None)
            if value:
                recorder.guarded(split_off_loss, value)

    def before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """What a model makes of data without gradients is data too, as a teacher's targets are."""
        if self.awaits_direct_use:
            self._end_direct_use(None)
            self.direct_use.models.pop(module, None)
        self._is_in_call, self._has_gradients, self._called = True, torch.is_grad_enabled(), module
        self._calls_without_gradients = 0 if self._has_gradients else self._calls_without_gradients + 1
        if self._has_gradients:
            current = self._pass
            if self._first_call is None:
                self._first_call = creation_number()
            given = _tensors((*args, *kwargs.values()))
            if self.samples_examples and next(iter(current.modes), module) is module:  # earlier ones evaluate
                self._examples = [main_input(module, args, kwargs)]
            current.has_one_input = len(given) == 1 and all(each is module for each in current.modes)
            current.modes[module] = module.training
            for each in given:
                if each.is_leaf and not isinstance(each, nn.Parameter):
                    current.count = current.count or (len(each) if each.ndim and not each.is_nested else 0)
                    current.wants_input_gradient |= each.requires_grad
                    self._glimpse(each, current.inputs)
        self._is_recorded = self.recorder.begin_call(module, args, kwargs, with_gradients=self._has_gradients)
        self.update_modes()

    def after_call(self, args: tuple[Any, ...], result: Any) -> None:
        if self._is_recorded:
            self.recorder.end_call(args, result)
        for each in _tensors([result]) if self._has_gradients else ():
            if each.requires_grad and is_plain(each):  # a NaN spreads over all of a position's features
                is_whole = each.nbytes <= _WHOLE
                self._glimpse(each if is_whole else each.detach()[..., :1], self._pass.outputs, each)
        if self.recorder.keeps_passes and self._called is not None:
            self.recorder.origins.returned(self._called, result)
        self._is_in_call, self._is_recorded, self._called = False, False, None
        self.update_modes()

    def end_pass(self, losses: Sequence[Tensor], scaled: Tensor | None, gradient: Any = None) -> BackwardPass:
        """`gradient` is the one that the backward pass is given for the first of the `losses`."""
        current, self._pass, self._awaits_loss = self._pass, BackwardPass(), False
        if self._examples:
            (inputs, labels, *_), self._examples = [*self._examples, None], []
            current.examples = put_examples(inputs, self._statistics)
            current.labels = put_examples(labels, self._statistics)
        self._loss_inputs.end_pass()
        self.recorder.origins.end_pass()
        is_single = len(losses) == 1 and losses[0].numel() == 1
        if self.awaits_direct_use:
            self.awaits_direct_use = False
            self._end_direct_use(losses[0] if is_single else None)
        factor = gradient if is_single and isinstance(gradient, Tensor) and is_plain(gradient) else None
        current.record, current.operations = self.recorder.end_pass(losses[0] if is_single else None, factor)
        self.update_modes()
        if not current.modes:
            self._find_models(current, losses)
        elif self._first_call is not None and self._first_call >= 0:
            self._early_weights, self._first_call = leaves_of(losses, read_before=self._first_call), -1
        if gradient is not None and not self._makes_a_sum(gradient):
            current.has_loss = False
            return current
        for each in losses:
            if is_plain(numbers := local_part(each)):
                put = self._statistics.put_sum if numbers.ndim else self._statistics.put
                current.losses.append(
                    put(numbers if factor is None else numbers.detach() * factor.sgn().sum())
                )
        if scaled is not None and is_single and (scaled := own_numbers(scaled)) is not None:
            current.scaled = self._statistics.put(scaled)
        return current

    def follow_whole_model(self, first: BackwardPass) -> None:
        """A method may use some weights before it calls any layer, so that the first record lacks a start."""
        early, self._early_weights = self._early_weights, []
        if not early or (first.recording and first.recording.has_loss) or self.recorder.error:
            return
        model = self.recorder.holders.of_all([*early, *first.weights])
        if (
            model is not None
            and model not in map(unwrapped, first.modes)
            and not self.recorder.was_called(model)
        ):
            self.parts = weakref.WeakSet(each.module for each in members(model))
            self.recorder.restart()
            first.modes, first.recording, first.shows_calls = {model: model.training}, None, False
            self._follow(model)

    def _follow(self, model: nn.Module) -> None:
        self._missed.add(model)
        if has_layers(model) or not self.recorder.has_runs:
            self.recorder.missed_call(model)
            self.direct_use.follow(model)

    def _find_models(self, current: BackwardPass, losses: Sequence[Tensor]) -> None:
        recorder, leaves = self.recorder, leaves_of(losses)
        current.modes = {each: each.training for each in recorder.holders.of(leaves)}
        current.wants_input_gradient = not all(isinstance(each, nn.Parameter) for each in leaves)
        current.shows_calls = False
        for each in current.modes:
            if not (recorder.was_called(each) or each in self._missed):
                self._follow(each)

    def find_trained_models(
        self, first: BackwardPass, weights: Sequence[Tensor], has_run: Callable[[nn.Module], bool]
    ) -> None:
        """Have a run's first pass name the models that hold its optimiser's weights, where it does not.

        They may have been called before an earlier backward pass. Bare scalars are a model of their own,
        unless the pass trains another too.
        """
        holders, trained = self.recorder.holders, set(map(id, weights))
        if trained.isdisjoint(map(id, first.weights)):
            found = {each: each.training for each in holders.of(weights)}
            shares = any(
                one.grad is not None for each in first.modes if not has_run(each) for one in _leaves(each)
            )
            if found and not (shares or any(map(has_layers, found))):
                first.modes = found
            else:
                first.modes |= {
                    each: mode for each, mode in found.items() if not isinstance(each, BareWeights)
                }
        for each in first.modes:
            if isinstance(each, BareWeights) and not has_run(each) and trained & trainable_ids(each):
                each.keep_only(trained)
                if each in self.direct_use.models:
                    self.direct_use.follow(each)

    def _makes_a_sum(self, gradient: Any) -> bool:
        """Whether it is the same number everywhere. Only the first of each shape is read."""
        if not isinstance(gradient, Tensor) or gradient.numel() < 2:
            return True
        if gradient.shape not in self._is_uniform and is_plain(gradient):
            first = gradient[(0,) * gradient.ndim]
            self._is_uniform[gradient.shape] = bool(((gradient == first) & (first != 0)).all())
        return self._is_uniform.get(gradient.shape, False)

    def unfinished_pass(self) -> BackwardPass | None:
        """One whose loss was made, but never passed backward."""
        loss = self._loss_inputs.scalar
        return None if loss is None else self.end_pass([loss], None)

    def pause(self, is_paused: bool) -> None:
        """Compiled code would be compiled anew for a function mode, and with it."""
        self._is_paused = is_paused
        self.update_modes()

    def stop(self) -> None:
        """For good."""
        self._is_stopped = True
        self.update_modes()
        self.recorder.first_rows.close()

    def update_modes(self) -> None:
        recorder = self.recorder.recorder
        makes_loss = (
            not self._is_in_call and bool(self._pass.modes) and self._calls_without_gradients <= _FEW_CALLS
        )
        awaits_loss = self._awaits_loss and not (self._is_in_call or self._calls_without_gradients)
        modes: tuple[TorchFunctionMode, ...] = ()
        is_on = not (self._is_paused or self._is_stopped)
        if is_on:
            if recorder and recorder.is_wanted and (self._is_recorded or makes_loss or awaits_loss):
                modes = (recorder,)
            if makes_loss and self._loss_inputs.is_wanted:
                modes += (self._loss_inputs,)
            if self.recorder.keeps_passes and not self._is_in_call and self.recorder.origins.is_wanted:
                modes += (self.recorder.origins,)
            is_recording = self.recorder.keeps_passes or self.recorder.samples
            if self.awaits_direct_use and is_recording and not (self._is_in_call or self._pass.modes):
                modes += (self.direct_use,)
            if self.comparison and not self._is_in_call:
                modes += (self.comparison,)
        self.inside = recorder if self._is_recorded and is_on else None
        if modes != self._modes and not self._is_in_mode:
            for each in self._modes:
                set_function_mode(each, active=False)
            for each in modes:
                set_function_mode(each, active=True)
            self._modes = modes

    def _note_target(self, tensor: Tensor) -> None:
        self._glimpse(tensor, self._pass.targets)
        if len(self._examples) == 1 and (inputs := self._examples[0]) is not None:
            is_alike = is_plain(tensor) and is_plain(inputs) and tensor.shape[:1] == inputs.shape[:1]
            self._examples += [tensor] * is_alike

    def _glimpse(self, tensor: Tensor, kept: list[Glimpse], whole: Tensor | None = None) -> None:
        batches, size = self.batches, tensor.nbytes if is_plain(tensor) else 0
        if not size or len(kept) == _MOST_GLIMPSES or batches.used + _WHOLE > batches.capacity:
            return
        if size <= _WHOLE:
            given = tensor if whole is None else whole
            kept.append(Glimpse(batches.put(tensor), given.shape, given.dtype, given is tensor))
        elif size <= _SUMMED and tensor.is_floating_point():
            by_example = tensor.ndim > 1 and len(tensor) * tensor.element_size() <= _WHOLE // 2
            kept.append(
                Glimpse(batches.put_sum(tensor, by_example=by_example), tensor.shape, tensor.dtype, False)
            )


def _leaves(module: nn.Module) -> list[Tensor]:
    return [each for each in parameters_of(module) if each.is_leaf]


def _tensors(items: Sequence[Any]) -> Sequence[Tensor]:
    for each in items:
        if type(each) is not Tensor:
            return [tensor for _, tensor in tensors_in(items)]
    return items

"""Notices a model that trains in eval mode, or is evaluated in train mode.

An evaluation is a call whose result no backward pass reaches. Such a call may also make targets, refresh
the norms' statistics, or belong to a batch that was skipped, so what the loop does around it decides.
"""

import weakref
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from skipscope._utils._torch import autograd_number, autograd_numbers_behind, tree_leaves
from skipscope.capture.source import running_line
from skipscope.diagnosis.collectors.loop import OFTEN, WrongMode
from skipscope.graph.nodes import Line
from skipscope.replay.device_buffer import is_readable
from skipscope.replay.recording import Recording

_FIRST_CALLS, _MOST_CALLS, _MOST_SEARCHES = 4, 1024, 32
"""In one step: those whose inputs are read, and that are kept. In all: the graphs that are searched."""
_ENTRIES = 256


@dataclass(slots=True, eq=False)
class _Call:
    module: int
    """Its id."""
    number: int | None
    """That of autograd's next operation. None without gradients."""
    shape: Hashable
    """Of the first argument."""
    line: Line | None = None
    inputs: Hashable = None
    """Some of their numbers, in the first steps."""
    first: Callable[[], object] | None = None
    """The first argument of a call without gradients, while it lives."""


class Modes:
    def __init__(self, name: str, layers_with_modes: Callable[[], list[str]]) -> None:
        self._name, self._find_layers = name, layers_with_modes
        self._steps = -1
        """Those whose calls were seen. The run is only known from the end of its first."""
        self._steps_in_eval_mode = self._searches = self._last_idle_step = 0
        self._fewest = _MOST_CALLS
        """The number of calls that one backward pass has had."""
        self._pending: list[_Call] = []
        self._used: list[_Call] = []
        self._idle: list[_Call] = []
        """Those without gradients."""
        self._unreached: list[_Call] = []
        self._first_steps: list[tuple[Hashable, Hashable]] = []
        self._occasions: set[Hashable] = set()
        self._training_inputs: set[Hashable] = set()
        self._in_train_mode: dict[int, int] = {}
        """By the id of each model, how many of its modules are so while it trains."""

    def trained(self, *, in_eval_mode: bool) -> WrongMode | None:
        self._steps_in_eval_mode = self._steps_in_eval_mode + 1 if in_eval_mode else 0
        return self._wrong(is_training=True) if self._steps_in_eval_mode == OFTEN else None

    def called(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        first, has_gradients = args[0] if args else None, torch.is_grad_enabled()
        calls = self._pending if has_gradients else self._idle
        is_first_extra = len(calls) == (self._fewest if has_gradients else 0)
        if has_gradients and not self._steps:
            self._in_train_mode.setdefault(id(module), _count_in_train_mode(module))
        if not module.training or (is_first_extra and self._was_switched(module)):
            self._idle = [
                each for each in self._idle if each.module != id(module)
            ]  # those refreshed its norms
            self._pending = [] if has_gradients else self._pending
            return
        shape = first.shape if type(first) is Tensor and not first.is_nested else None
        call = _Call(id(module), autograd_number() if has_gradients else None, shape)
        if self._steps < OFTEN and len(calls) < _FIRST_CALLS:
            call.line, call.inputs = running_line(), _some_numbers(tree_leaves((args, kwargs)))
        elif is_first_extra:
            call.line = running_line()
        if not has_gradients:
            call.first = weakref.ref(first) if shape is not None else None
            if not calls and _recalibrates(module):
                return
        elif self._idle and len(self._training_inputs) > 1:  # they have looked at the batch that it trains on
            self._idle = [each for each in self._idle if not (each.first and each.first() is first)]
        if len(calls) < _MOST_CALLS:
            calls.append(call)

    def before_backward(self, losses: Sequence[Tensor]) -> None:
        pending, self._pending = self._pending, []
        is_unusual = len(pending) > (1 if self._steps < OFTEN else self._fewest)
        if not ((is_unusual or self._unreached) and self._searches < _MOST_SEARCHES):
            self._fewest, self._used = min(self._fewest, len(pending) or self._fewest), pending or self._used
            return
        self._searches += 1
        calls = self._unreached + pending
        starts = [each.number or 0 for each in calls]
        reached = {bisect_right(starts, number) - 1 for number in autograd_numbers_behind(losses)}
        self._used = [each for index, each in enumerate(calls) if index in reached] or self._used
        self._unreached = [each for index, each in enumerate(calls) if index not in reached]
        self._fewest = min(self._fewest, len(self._used) or self._fewest)

    def stepped(self, recording: Callable[[], Recording | None]) -> WrongMode | None:
        """`recording` gives that of the step's first pass."""
        self._steps += 1
        if self._steps > OFTEN and not (self._idle or self._unreached):
            return None
        idle, unreached, self._idle, self._unreached = self._idle, self._unreached, [], []
        if self._steps <= OFTEN:
            is_found = self._repeats(idle + unreached, recording())
        else:
            is_found = self._is_rare() and (bool(idle) or self._recurs(unreached))
        line = next((each.line for each in idle + unreached if each.line), None)
        return self._wrong(is_training=False, line=line) if is_found else None

    def ended(self) -> WrongMode | None:
        """The last evaluation comes after the last step."""
        idle, self._idle = self._idle, []
        self._steps += 1
        return self._wrong(is_training=False, line=idle[0].line) if idle and self._is_rare() else None

    def _was_switched(self, module: nn.Module) -> bool:
        """A loss or a wrapper may stay in train mode, while the model inside it is put in eval mode."""
        return _count_in_train_mode(module) < self._in_train_mode.get(id(module), 0)

    def _is_rare(self) -> bool:
        """Calls at nearly every step, on changing inputs, make targets."""
        last, self._last_idle_step = self._last_idle_step, self._steps
        return self._steps - last > 2

    def _recurs(self, unreached: Sequence[_Call]) -> bool:
        """A validation set has the same batches each time. One call like any other is a batch left out."""
        shapes = tuple(each.shape for each in unreached)
        is_known = shapes in self._occasions
        self._occasions.add(shapes)
        return is_known and (len(shapes) > 1 or all(each.shape not in shapes for each in self._used))

    def _repeats(self, unused: Sequence[_Call], recording: Recording | None) -> bool:
        """Whether each of the first steps has had an unused call on the same inputs, which made no targets.

        If it trains on those inputs too, as on a graph, that is known only if the targets never change.
        """
        trained_on = {each.inputs for each in self._used}
        self._training_inputs.add(frozenset(trained_on))
        if not (unused and self._used):
            return False
        self._last_idle_step, inputs = self._steps, unused[0].inputs
        data: Hashable = None if inputs in trained_on else ()
        if data is None and recording and len(recording.whole.calls) == len(self._used):
            data = _some_numbers(each.tensor for each in recording.whole.data)
        if inputs is not None and data is not None:
            self._first_steps.append((inputs, data))
        return len(self._first_steps) == OFTEN and len(set(self._first_steps)) == 1

    def _wrong(self, *, is_training: bool, line: Line | None = None) -> WrongMode | None:
        return (
            WrongMode(self._name, is_training, tuple(layers), line)
            if (layers := self._find_layers())
            else None
        )


def _some_numbers(given: Iterable[object]) -> Hashable:
    """Enough to tell whether tensors are those seen before. None if none can be read."""
    tensors = [each.detach().flatten() for each in given if isinstance(each, Tensor) and is_readable(each)]
    return tuple(tuple(each[:: (len(each) // _ENTRIES) | 1].tolist()) for each in tensors) or None


def _count_in_train_mode(module: nn.Module) -> int:
    return sum(each.training for each in module.modules())


def _recalibrates(module: nn.Module) -> bool:
    """`swa_utils.update_bn` takes away the norms' momentum, to average their statistics afresh."""
    return any(vars(each).get("momentum", 0) is None for each in module.modules())

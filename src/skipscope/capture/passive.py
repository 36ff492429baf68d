"""Records the passes that the user's own code runs, and changes nothing in them.

It writes to no tensor, reads no number and keeps no tensor alive. Each value is offered to a `Probe`, which
may copy it. What it records can be run again without any of the user's code.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skipscope._utils import _torch
from skipscope.capture.batch import Batch
from skipscope.capture.calls import only_fetches, written
from skipscope.capture.modules import joined, members, parameters_of, unwrapped
from skipscope.capture.outputs import Returned, tensors_in
from skipscope.capture.passive_tracker import ModelCall, PassiveTracker, Probe
from skipscope.capture.portable import make_portable
from skipscope.capture.recorder import Recorder
from skipscope.errors import ModelError, raise_if_from_signal
from skipscope.graph import Node, Value, ops
from skipscope.graph.rerun import outputs_of

_HAS_FAST_PATH = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
"""In eval mode, these compute in another way if a function mode is active."""


class PassiveRecorder(Recorder):
    """Whoever uses it makes it the active mode while `is_wanted`. A fault of its own only ends the record."""

    tracker: PassiveTracker

    def __init__(
        self, probe: Probe, listens: Callable[[], bool], most_operations: int, *, is_for_replay: bool = True
    ) -> None:
        super().__init__(PassiveTracker(probe))
        self.error: Exception | None = None
        self.operations, self._most_operations = 0, most_operations
        self.hidden_module: nn.Module | None = None
        """The running module that must not be looked into."""
        self._listens, self._is_for_replay, self._device = listens, is_for_replay, "cpu"
        self._kwargs: Any = None
        self.is_between_passes = False
        """Until a model is called, only what follows from an earlier call is recorded."""
        self._stand_ins: dict[int, tuple[float, Tensor]] = {}

    @property
    def is_wanted(self) -> bool:
        return self.error is None and self.hidden_module is None

    def guarded(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """The result of our own bookkeeping, which the user's modes and subclasses do not see."""
        if self.error:
            return None
        try:
            with _torch.unobserved():
                return work(*arguments)
        except Exception as error:
            self.error = error
            raise_if_from_signal(error)
            return None

    def _begin(self, func: Any, args: Any, kwargs: Any) -> Node | None:
        if torch.compiler.is_compiling() or ops.op_name(func) in ops.QUERIES or not self._listens():
            return None
        caller = sys._getframe(2).f_globals.get("__name__", "")
        return self.guarded(self._begin_operation, func, args, kwargs, caller)

    def _begin_operation(self, func: Any, args: Any, kwargs: Any, caller: str) -> Node | None:
        tracker = self.tracker
        if getattr(func, "__name__", "") in ("__get__", "__set__") and ops.op_name(func) not in ops.MOVES:
            return None
        if self.is_between_passes and not self.reads_signal(args):
            return None
        if caller.startswith("torch.distributed") and not any(
            tracker.knows(each) and tracker.value(each).varies for _, each in tensors_in(args)
        ):
            return None  # it gathers or frees shards
        if isinstance(written(func, args, kwargs), nn.Parameter) and "embedding" not in ops.op_name(func):
            return None
        self.operations += 1
        if self.operations > self._most_operations:
            raise ModelError(f"A pass has more than {self._most_operations:,} operations")
        self._kwargs = kwargs
        if tracker.model and torch.is_autocast_enabled(self._device):
            tracker.model.autocast = torch.get_autocast_dtype(self._device)
        if self._stand_ins:
            args = tuple(self._stand_ins.get(id(each), (None, each))[1] for each in args)
        return super()._begin(func, args, kwargs)

    def _end(self, node: Node, args: Any, result: Any) -> None:
        self.guarded(self._end_operation, node, args, result)

    def _end_operation(self, node: Node, args: Any, result: Any) -> None:
        tracker, kwargs, self._kwargs = self.tracker, self._kwargs, None
        outputs = outputs_of(node.op, args, result)
        is_data = tracker.takes_data and not any(each.node or each.requires_grad for each in node.inputs)
        if outputs and self._is_batch_as_array(args):
            tracker.data(outputs[0])
            tracker.show_new()
        elif not (outputs and is_data and only_fetches(node.op, args, outputs[0])):
            super()._end(node, args, result)
        if not node.outputs:
            tracker.forget_new()
            return
        tracker.probe.operation(node, args, kwargs, outputs[0])
        if self._is_for_replay:
            make_portable(node)
        if tracker.model and node.overwrites and _source_of(node.overwrites) in tracker.names:
            tracker.model.writes.append(node.outputs[0])

    def _is_batch_as_array(self, args: Any) -> bool:
        """Whether a model makes its own tensor of its inputs, as an agent's often does."""
        tracker = self.tracker
        is_array = tracker.model and args and isinstance(args[0], np.ndarray) and not tracker.escaped
        return bool(is_array) and (tracker.takes_data or args[0].shape[:1] == (tracker.count,))

    def _note_number(self, number: Any, value: Value) -> None:
        """It joins the record if an operator is given that very number. Most are only logged."""
        if value.weighted and isinstance(number, float):
            stand_in = torch.zeros((), dtype=value.dtype, device="meta")
            self.tracker.add(Node("item", Tensor.item, (value,), {}, [value]), [stand_in])
            self._stand_ins[id(number)] = number, stand_in

    def negated(self, value: Value) -> Value:
        """As if the user had written a minus before it."""
        node = Node("neg", torch.neg, (value,), {}, [value])
        self.tracker.add(
            node, [torch.zeros(value.shape, dtype=value.dtype, device="meta", requires_grad=True)]
        )
        return node.outputs[0]

    def end_pass(self) -> None:
        self._stand_ins.clear()
        self.tracker.forget_pass()

    def value_of(self, tensor: Tensor) -> Value | None:
        return self.tracker.value(tensor) if self.tracker.knows(tensor) else None

    def reads_signal(self, args: Any) -> bool:
        """Whether a recorded model has made one of these arguments."""
        values = (self.value_of(each) for _, each in tensors_in(args))
        return any(value and value.weighted for value in values)

    def note_results(self, args: Any, results: Sequence[Any], values: Sequence[Value | None] | None) -> None:
        """Those of a compiled graph, whose `values` are known if its operations were recorded."""
        if values is None:
            self._note_hidden_work(args, results)
        for tensor, value in zip(results, values or (), strict=False):
            if value and value.node and isinstance(tensor, Tensor):
                self.tracker.bind(tensor, value)
                self.tracker.latest = value if value.signal else self.tracker.latest
                self.tracker.probe.keep(value, tensor)
                if value.signal:
                    self.tracker.probe.signal(value, tensor)

    def begin_model(self, module: nn.Module, path: str, args: Any, kwargs: Any) -> None:
        tracker, model, self.is_between_passes = self.tracker, unwrapped(module), False
        found = [each._replace(path=joined(path, each.path).rstrip(".")) for each in members(model)]
        self.members = {id(each.module): each for each in found[1:]}
        for each in found:
            tracker.locate(each.path, each.module)
        self._device = next(parameters_of(model)).device.type
        given = [each for _, each in tensors_in((args, kwargs)) if not isinstance(each, nn.Parameter)]
        tracker.escaped, tracker.takes_data = [], True
        if not any(tracker.knows(each) and tracker.value(each).weighted for each in given):
            images = Batch(args, kwargs).listed if given else None
            is_list = images and all(each.ndim == 3 for each in images)  # as a detector takes them
            tracker.count = (
                len(images or ()) if is_list else next((len(each) for each in given if each.ndim), 0)
            )
            tracker.latest = None
        for tensor in dict.fromkeys(given):
            is_split = tracker.splits_at_leaves and tensor.is_leaf and tensor.requires_grad
            is_learned = not is_split and tracker.knows(tensor) and tracker.value(tensor).is_learned
            value = tracker.value(tensor) if is_learned else tracker.data(tensor)  # however it was prepared
            tracker.latest = tracker.latest or value
        tracker.show_new()
        tracker.restart_call()
        tracker.running, tracker.takes_data = [(path, model)], not given
        tracker.call = tracker.model = ModelCall(
            path,
            parent=tracker.call,
            module=weakref.ref(model),
            weights=frozenset(id(each) for each in parameters_of(model) if each.requires_grad),
            count=tracker.count,
        )
        self._hide_if_needed(model)

    def end_model(self, args: Any, result: Any) -> ModelCall:
        tracker, call = self.tracker, self.tracker.model
        assert call
        tracker.call = call
        self._finish(tracker.running[0][1], args, result)
        self.end_call(call, result)
        returned = (Returned(name, each, tracker.value(each)) for name, each in tensors_in(result))
        call.returned = [each.value for each in sorted(returned, key=lambda each: each.rank)]
        call.count = call.count or tracker.count
        tracker.show_new()
        tracker.model, tracker.running, tracker.escaped, tracker.takes_data = None, [], [], True
        self.members, self.hidden_module = {}, None
        return call

    def enter(self, module: nn.Module, args: Any = ()) -> None:
        if self.hidden_module is not None:
            return
        if member := self.members.get(id(module)):
            super().enter(module)
            self.tracker.running.append((member.path, module))
        self._hide_if_needed(module)

    def leave(self, module: nn.Module, args: Any, result: Any) -> None:
        if self.hidden_module is module or (self.hidden_module is None and id(module) in self.members):
            self._finish(module, args, result)
            if id(module) in self.members:
                self.tracker.running.pop()
                super().leave(module, args, result)

    def _hide_if_needed(self, module: nn.Module) -> None:
        has_fast_path = isinstance(module, _HAS_FAST_PATH) and not module.training
        if has_fast_path or isinstance(module, torch.jit.ScriptModule):
            self.hidden_module = module

    def _finish(self, module: nn.Module, args: Any, result: Any) -> None:
        """Note what was not seen of a module's call, and any buffer that it has replaced."""
        tracker, path = self.tracker, self.tracker.running[-1][0]
        if module is self.hidden_module:
            self.hidden_module = None
            self._note_hidden_work(args, result)
        for name, tensor in _torch.tensor_tables(module)[1].items():
            buffer = tracker.named(joined(path, name))
            if buffer and tensor is not None and tracker.knows(tensor) and tensor.shape == buffer.shape:
                value = tracker.value(tensor)
                if tracker.model and value.node and not value.node.overwrites:
                    node = Node("copy", _assign, (buffer, value), {}, [buffer, value], overwrites=buffer)
                    tracker.add(node, [tensor])
                    tracker.model.writes.append(node.outputs[0])


def _assign(buffer: Tensor, numbers: Tensor) -> Tensor:
    buffer.data = numbers.detach().clone()
    return numbers


def _source_of(value: Value) -> Value:
    """The value whose memory this one shares."""
    while value.node and (value.node.overwrites or (value.node.op in ops.MOVES and value.node.op != "clone")):
        value = value.node.overwrites or value.node.inputs[0]
    return value

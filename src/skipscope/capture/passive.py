"""Records the passes that the user's own code runs, and changes nothing in them.

It writes to no tensor, reads no number and keeps no tensor alive. Each value is offered to a `Probe`, which
may copy it. What it records can be run again without any of the user's code.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from skipscope import _torch
from skipscope.capture.batch import Batch
from skipscope.capture.calls import only_fetches, written
from skipscope.capture.modules import joined, members, parameters_of, unwrapped
from skipscope.capture.outputs import Returned, tensors_in
from skipscope.capture.portable import hidden, make_portable
from skipscope.capture.recorder import Recorder
from skipscope.capture.tracker import Reference, Tracker
from skipscope.errors import ModelError, raise_if_from_signal
from skipscope.graph import BatchAxis, ModuleCall, Node, Value, ops
from skipscope.graph.nodes import LOSS
from skipscope.graph.rerun import outputs_of

_HAS_FAST_PATH = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
"""In eval mode, these compute in another way if a function mode is active."""


class Probe(Protocol):
    """Is shown tensors at moments when their memory is sure to be there."""

    def keep(self, value: Value, tensor: Tensor) -> None:
        """Any value, as it is first read or made."""

    def signal(self, value: Value, tensor: Tensor) -> None:
        """One that may become a row."""

    def operation(self, node: Node, args: Any, kwargs: Any, result: Tensor) -> None:
        """An operation that has just run."""


@dataclass(eq=False, slots=True)
class ModelCall(ModuleCall):
    """A call of a module that no other module made. Its path, such as "#0", starts those inside it."""

    module: Callable[[], nn.Module | None] = field(default=lambda: None, repr=False)
    weights: frozenset[int] = frozenset()
    """The ids of those that want a gradient."""
    count: int = 0
    """The number of examples."""
    autocast: torch.dtype | None = None
    is_compiled: bool = False
    writes: list[Value] = field(default_factory=list, repr=False)
    """The new values of its buffers."""


class PassiveTracker(Tracker):
    def __init__(self, probe: Probe) -> None:
        super().__init__(0, probe.signal, False, ())
        self.probe, self.call = probe, ModuleCall(LOSS)
        self.names: dict[Value, str] = {}
        """Those of the parameters and buffers. Each has one value, whichever tensor now stands for it."""
        self.loose_weights: dict[Value, Tensor] = {}
        """Those that no module holds."""
        self.running: list[tuple[str, nn.Module]] = []
        self.model: ModelCall | None = None
        self.takes_data = True
        """Whether a tensor from outside is data now, and not a constant."""
        self.new: list[tuple[Value, Tensor]] = []
        """Values from outside that the probe has not been shown."""
        self._places: dict[int, tuple[Reference, str, bool]] = {}
        self._named: dict[str, Value] = {}
        self._order = count()

    def locate(self, path: str, module: nn.Module) -> None:
        """Note where a module's own parameters and buffers are."""
        for kind, table in enumerate(_torch.tensor_tables(module)):
            for name, tensor in table.items():
                if tensor is not None and self._place(tensor) is None:
                    reference = partial(_held_by, weakref.ref(module), kind, name)
                    self._places[id(tensor)] = reference, joined(path, name), kind == 0

    def _reference(self, tensor: Tensor) -> Reference:
        """PyTorch refuses to swap a weight that has a weak reference, as it does to move a sharded model."""
        if self._place(tensor):
            return self._places[id(tensor)][0]
        return (lambda: tensor) if isinstance(tensor, nn.Parameter) else weakref.ref(tensor)

    def named(self, name: str) -> Value | None:
        return self._named.get(name)

    def name_of(self, tensor: Tensor) -> str | None:
        """In the first model that was seen to hold it."""
        return place[0] if (place := self._place(tensor)) else None

    def _place(self, tensor: Tensor) -> tuple[str, bool] | None:
        reference, name, is_parameter = self._places.get(id(tensor), (None, "", False))
        return (name, is_parameter) if reference and reference() is tensor else None

    def value(self, tensor: Tensor) -> Value:
        value = super().value(tensor)
        if value.node and value.requires_grad and not tensor.requires_grad and not tensor.is_meta:
            return self.data(tensor)  # it was detached in place
        return value

    def data(self, tensor: Tensor) -> Value:
        value = Value(tuple(tensor.shape), tensor.dtype, varies=True, requires_grad=tensor.requires_grad)
        value.signal = tensor.is_floating_point() and tensor.layout == torch.strided
        axes = [axis for axis in (0, 1) if value.shape[axis : axis + 1] == (self.count,)]
        value.batch = BatchAxis(axes[0], self.count) if axes and tensor.layout == torch.strided else None
        value.position = next(self._order)
        self.new.append((value, tensor))
        return self.bind(tensor, value)

    def constant(self, tensor: Tensor) -> Value:
        value = Value(tuple(tensor.shape), tensor.dtype, requires_grad=tensor.requires_grad)
        if tensor.requires_grad and self._place(tensor) is None:
            self.loose_weights[value] = tensor
        self.new.append((value, tensor))
        return self.bind(tensor, value)

    def _new_tensor(self, tensor: Tensor) -> Value:
        if self._place(tensor) is None:  # sharding and offloading put other tensors there for each call
            for path, module in self.running[-2:]:
                self.locate(path, module)
        if place := self._place(tensor):
            return self._state(tensor, *place)
        base = _torch.view_base(tensor)
        if self.knows(base) and (base.shape, base.stride()) == (tensor.shape, tensor.stride()):
            return self.add_placeholder("identity", [self.value(base)], tensor)
        if self.escaped and self.model and tensor.is_floating_point() and tensor.ndim:
            return self.add_unknown(self.escaped, tensor)
        if tensor.grad_fn is not None and self.latest and not self._is_stray_weight(tensor):
            return self.add_unknown([self.latest], tensor, weighted=True)
        is_weight = isinstance(tensor, nn.Parameter) or (tensor.requires_grad and self.model is not None)
        return self.data(tensor) if self.takes_data and not is_weight else self.constant(tensor)

    def _is_stray_weight(self, tensor: Tensor) -> bool:
        """Whether a module holds it, and it was made of one weight that is no parameter, as by a cast."""
        step = tensor.grad_fn
        while step is not None and len(step.next_functions) == 1:
            step = step.next_functions[0][0]
        weight = getattr(step, "variable", None)
        is_held = any(each is tensor for _, module in self.running for each in vars(module).values())
        return is_held and weight is not None and self._place(weight) is None

    def _state(self, tensor: Tensor, name: str, is_parameter: bool) -> Value:
        value = self._named.get(name)
        if value is None or value.shape != tensor.shape:
            value = self._named[name] = self.constant(tensor)
            self.names[value] = name
            if is_parameter:
                value.parameter, value.parameters = name, frozenset([name])
        value.requires_grad |= tensor.requires_grad
        return self.bind(tensor, value)

    def show_new(self) -> None:
        new, self.new = self.new, []
        for value, tensor in new:
            self.probe.keep(value, tensor)

    def forget_new(self) -> None:
        """No recorded operation has read them, so their data need not be copied."""
        for value, tensor in self.new:
            if value.varies:
                self._bindings.pop(id(tensor), None)
        self.new = [(value, tensor) for value, tensor in self.new if not value.varies]
        self.show_new()

    def add(self, node: Node, tensors: list[Tensor], *, weighted: bool = False) -> None:
        node.order = next(self._order)
        self.show_new()
        super().add(node, tensors, weighted=weighted)

    def add_unknown(self, origins: list[Value], tensor: Tensor, *, weighted: bool = False) -> Value:
        value = super().add_unknown(origins, tensor, weighted=weighted)
        self.nodes[-1].func = hidden
        return value

    def _keep(self, node: Node, value: Value, tensor: Tensor) -> None:
        self.probe.keep(value, tensor)

    def _leave_function(self, node: Node, value: Value, tensor: Tensor) -> None:
        """PyTorch's own functions, such as a checkpoint, have the gradient of the operations inside them."""
        function = _torch.custom_function_of(tensor)
        is_cut = not tensor.requires_grad and torch.is_grad_enabled() and value.weighted
        if is_cut or (function and not function.__module__.startswith("torch.")):
            node.func = hidden
        super()._leave_function(node, value, tensor)

    def before_write(self, tensor: Tensor, *, accumulates: bool) -> None:
        self.show_new()

    def restart_call(self) -> None:
        """Each call of a model has the same keys, and reads the buffers as if no earlier one had written."""
        self._calls.clear()
        for key in self._places.keys() & self._bindings.keys():
            if self._bindings[key].value.node:
                del self._bindings[key]

    def forget_pass(self) -> None:
        """All but what a later loss may still take a gradient through."""
        self._bindings = {
            key: binding
            for key, binding in self._bindings.items()
            if (tensor := binding.tensor()) is not None
            and tensor.requires_grad
            and (binding.value.node or not binding.value.varies)
        }
        self.nodes, self.escaped, self.new, self.latest, self._writes = [], [], [], None, {}
        self.unseen.clear()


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
        is_data = tracker.model is None and not any(each.node or each.requires_grad for each in node.inputs)
        if not (outputs and is_data and only_fetches(node.op, args, outputs[0])):
            super()._end(node, args, result)
        if not node.outputs:
            tracker.forget_new()
            return
        tracker.probe.operation(node, args, kwargs, outputs[0])
        if self._is_for_replay:
            make_portable(node)
        if tracker.model and node.overwrites and _source_of(node.overwrites) in tracker.names:
            tracker.model.writes.append(node.outputs[0])

    def _note_number(self, number: Any, value: Value) -> None:
        """It joins the record if an operator is given that very number. Most are only logged."""
        if value.weighted and isinstance(number, float):
            stand_in = torch.zeros((), dtype=value.dtype, device="meta")
            self.tracker.add(Node("item", Tensor.item, (value,), {}, [value]), [stand_in])
            self._stand_ins[id(number)] = number, stand_in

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
                self.tracker.probe.signal(value, tensor) if value.signal else None

    def begin_model(self, module: nn.Module, path: str, args: Any, kwargs: Any) -> None:
        tracker, model = self.tracker, unwrapped(module)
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
            is_learned = tracker.knows(tensor) and tracker.value(tensor).is_learned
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


def _held_by(module: Callable[[], nn.Module | None], kind: int, name: str) -> Tensor | None:
    table = {} if (owner := module()) is None else _torch.tensor_tables(owner)[kind]
    return table[name] if name in table else None  # noqa: SIM401  TorchScript's tables have no `get`


def _assign(buffer: Tensor, numbers: Tensor) -> Tensor:
    buffer.data = numbers.detach().clone()
    return numbers


def _source_of(value: Value) -> Value:
    """The value whose memory this one shares."""
    while value.node and (value.node.overwrites or (value.node.op in ops.MOVES and value.node.op != "clone")):
        value = value.node.overwrites or value.node.inputs[0]
    return value

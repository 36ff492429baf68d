"""Follows the tensors of the user's own passes: which are weights, buffers, data or results."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from skipscope._utils import _torch
from skipscope.capture.modules import joined
from skipscope.capture.portable import hidden
from skipscope.capture.tracker import Reference, Tracker
from skipscope.graph import BatchAxis, ModuleCall, Node, Value
from skipscope.graph.nodes import LOSS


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
        self.splits_at_leaves = False
        """Whether a model's input that is a leaf with a gradient is data, since the loop passes that on."""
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
                    self._forget_if_unused(tensor)

    def _forget_if_unused(self, weight: Tensor) -> None:
        """It may have been taken for a loose one, as its module was built or moved during a pass."""
        if not self.knows(weight):
            return
        value = self._bindings[id(weight)].value
        if value in self.loose_weights and not any(value in each.inputs for each in self.nodes):
            del self.loose_weights[value], self._bindings[id(weight)]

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
        if value.parameter:  # it may have been frozen for an earlier call
            value.requires_grad |= tensor.requires_grad
        elif not tensor.requires_grad and self.loose_weights.pop(value, None) is not None:
            value.requires_grad = False  # a copy of a layer, frozen as soon as it was made
        if value.node and value.requires_grad and not tensor.requires_grad and not tensor.is_meta:
            return self.data(tensor)  # it was detached in place
        return value

    def data(self, tensor: Tensor) -> Value:
        value = Value(tuple(tensor.shape), tensor.dtype, varies=True, requires_grad=tensor.requires_grad)
        value.signal = tensor.is_floating_point() and tensor.layout == torch.strided
        if self.model and not self.count and tensor.ndim:  # it was given arrays, and makes its own tensors
            self.count = len(tensor)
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
        if self.model is None and tensor.numel() == 1 and self._is_of_one_loose_weight(tensor):
            coefficient = self.data(tensor)  # such as a temperature, which has a loss of its own
            coefficient.requires_grad = False
            return coefficient
        if tensor.grad_fn is not None and self.latest and not self._is_stray_weight(tensor):
            return self.add_unknown([self.latest], tensor, weighted=True)
        is_weight = isinstance(tensor, nn.Parameter) or (tensor.requires_grad and self.model is not None)
        return self.data(tensor) if self.takes_data and not is_weight else self.constant(tensor)

    def _is_stray_weight(self, tensor: Tensor) -> bool:
        is_held = any(each is tensor for _, module in self.running for each in vars(module).values())
        return is_held and self._is_of_one_loose_weight(tensor)

    def _is_of_one_loose_weight(self, tensor: Tensor) -> bool:
        """Whether it was made of one weight that is no module's parameter, as by a cast."""
        step = tensor.grad_fn
        while step is not None and len(step.next_functions) == 1:
            step = step.next_functions[0][0]
        weight = getattr(step, "variable", None)
        return weight is not None and self._place(weight) is None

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
            elif (tensor := self._bindings[key].tensor()) is not None:  # it may have been frozen for a test
                self._bindings[key].value.requires_grad |= tensor.requires_grad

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


def _held_by(module: Callable[[], nn.Module | None], kind: int, name: str) -> Tensor | None:
    table = {} if (owner := module()) is None else _torch.tensor_tables(owner)[kind]
    return table[name] if name in table else None  # noqa: SIM401  TorchScript's tables have no `get`

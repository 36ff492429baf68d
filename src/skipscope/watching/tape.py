"""Notes how a loop gets from its data to its loss, with each call of a model as one operation.

Unlike `capture.record`, it runs beside the user's own pass, so it changes nothing and copies nothing.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from skipscope._torch import in_custom_function, set_function_mode, tree_map_only
from skipscope.capture.calls import written
from skipscope.capture.outputs import tensors_in
from skipscope.graph import Node, Value, ops
from skipscope.graph.nodes import substitute
from skipscope.graph.rerun import outputs_of

CALL = "call"
"""The `op` of a node whose `func` is a module."""
_FLAT = {Tensor, bool, int, float, str, type(None)}
_SELECTIONS = {"getitem", "index_select"}
_UNRECORDED = ops.QUERIES | ops.TO_PYTHON | ops.FROM_PYTHON | {"set_grad", "from_numpy"}
_FEW_TENSORS, _FEW_CALLS = 256, 8
_MOST_TENSORS, _MOST_BYTES = 20_000, 2**27
"""Passes that are followed by no backward pass are forgotten once they hold this much."""


class _Output(Value):
    """Unlike a plain value, it can be referred to weakly."""


@dataclass(eq=False, slots=True)
class Context:
    """A node's `key`: when it ran, and how."""

    order: int
    autocast: torch.dtype | None
    training: bool
    outputs: list[tuple[weakref.ref[_Output], tuple[int, ...], torch.dtype]]
    """In the node itself they would close a cycle, which would keep each batch until the next collection."""


def context_of(node: Node) -> Context:
    assert isinstance(node.key, Context)
    return node.key


def with_outputs(node: Node) -> Node:
    """Fill in the outputs of a node that is to be kept."""
    node.outputs = node.outputs or [
        each() or Value(shape, dtype, node, weighted=True) for each, shape, dtype in context_of(node).outputs
    ]
    return node


class Tape(TorchFunctionMode):
    """It is on from a model's return to the backward pass. A value from outside has its `tensor`."""

    def __init__(self, listens: Callable[[], bool]) -> None:
        super().__init__()
        self.follows_loss = True
        """Without it, only the calls of models are noted."""
        self._calls: dict[nn.Module, Node] = {}
        """The latest call with gradients of each module, since the last backward pass."""
        self._calls_since_pass = self._calls_without_gradients = 0
        self.operations = 0
        self._listens, self._order, self._is_on, self._bytes = listens, count(), False, 0
        self._values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        self._call: Node | None = None
        self._scalar: tuple[Value, Tensor] | None = None
        self._device = "cpu"

    def switch(self, on: bool) -> None:
        if on != self._is_on:
            set_function_mode(self, active=on)
            self._is_on = on

    def begin_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """What a model makes of data without gradients is data too, as a teacher's targets are."""
        self.switch(False)
        self._calls_since_pass += 1
        self._calls_without_gradients = 0 if torch.is_grad_enabled() else self._calls_without_gradients + 1
        if self._calls_since_pass > 1:
            self._forget_data()
        self._call = None
        given = (self._known(each) for each in args if isinstance(each, Tensor))
        if torch.is_grad_enabled() or any(value and value.weighted for value in given):
            self._device = next(module.parameters()).device.type
            is_flat = all(type(each) in _FLAT for each in (*args, *kwargs.values()))
            self._call = self._node(
                CALL, module, args, kwargs, substitute if is_flat else _substitute_anywhere
            )

    def _forget_data(self) -> None:
        """What was done to data between two calls, such as loading it, is no part of a model or a loss."""
        if len(self._values) > _MOST_TENSORS or (
            self._bytes > _MOST_BYTES and self._calls_since_pass > _FEW_CALLS
        ):
            self._values, self._bytes = {}, 0
        if len(self._values) < _FEW_TENSORS or self._calls_since_pass % _FEW_TENSORS == 0:
            inputs = {value for call in self._calls.values() for value in call.inputs}
            self._keep(lambda value, _: value.weighted or value.requires_grad or value in inputs)

    def _keep(self, is_wanted: Callable[[Value, Tensor], bool]) -> None:
        self._values = {
            key: (reference, value)
            for key, (reference, value) in self._values.items()
            if (tensor := reference()) is not None and is_wanted(value, tensor)
        }

    def end_call(self, result: Any) -> None:
        if self._call and result is not None:
            self._add(self._call, [tensor for _, tensor in tensors_in(result)])
            if self._call.grad_enabled:
                self._calls[self._call.func] = self._call  # type: ignore[index]
        self._call = None
        self.switch(self.follows_loss and bool(self._calls) and self._calls_without_gradients <= _FEW_CALLS)

    def end_pass(self, loss: Tensor | None) -> tuple[Value | None, list[Node]]:
        """The loss's value, if it was followed, and the calls. What another loss may use is kept."""
        self.switch(False)
        value, calls = None if loss is None else self._known(loss), list(self._calls.values())
        self._keep(lambda value, tensor: value.node is not None and tensor.requires_grad)
        self._calls, self._bytes, self._scalar, self._calls_since_pass = {}, 0, None, 0
        return value, calls

    def broken_loss(self) -> tuple[Value, list[Node]] | None:
        """A loss that is not finite, at which the loop stopped before the backward pass."""
        value, tensor = self._scalar or (None, None)
        is_broken = tensor is not None and not tensor.isfinite()
        return (value, list(self._calls.values())) if value and is_broken else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        self.operations += 1
        node = None
        try:
            if not _is_unrecorded(func, op := ops.op_name(func)) and self._listens():
                node = self._operation(op, func, args, kwargs)
        except Exception:  # the loss then counts as one that was not followed
            self._values = {}
        result = func(*args, **kwargs)
        if node and (outputs := outputs_of(node.op, args, result)) and not _only_fetches(node, outputs[0]):
            self._add(node, outputs)
            if (
                not outputs[0].ndim
                and (value := self._known(outputs[0]))
                and value.weighted
                and value.requires_grad
            ):
                self._scalar = value, outputs[0].detach()
        return result

    def _operation(self, op: str, func: Any, args: Any, kwargs: Any) -> Node:
        node = self._node(op, func, args, kwargs, substitute)
        if (target := written(func, args, kwargs)) is not None:
            node.overwrites = self._value(target)
            if node.overwrites.tensor is target and not isinstance(target, nn.Parameter):
                node.overwrites.tensor = target.detach().clone()
        return node

    def _node(self, op: str, func: Any, args: Any, kwargs: Any, replace: Callable[..., Any]) -> Node:
        inputs: list[Value] = []

        def note(tensor: Tensor) -> Value:
            inputs.append(self._value(tensor))
            return inputs[-1]

        node = Node(op, func, replace(args, Tensor, note), replace(kwargs, Tensor, note), inputs)
        autocast = torch.get_autocast_dtype(self._device) if torch.is_autocast_enabled(self._device) else None
        node.key = Context(next(self._order), autocast, op != CALL or func.training, [])
        node.grad_enabled, node.opaque = torch.is_grad_enabled(), in_custom_function()
        return node

    def _add(self, node: Node, tensors: list[Tensor]) -> None:
        weighted = node.op == CALL or any(value.weighted for value in node.inputs)
        for tensor in tensors:
            value = _Output(_shape(tensor), tensor.dtype, node, varies=True, weighted=weighted)
            value.requires_grad = tensor.requires_grad
            context_of(node).outputs.append((weakref.ref(value), value.shape, value.dtype))
            if not isinstance(tensor, nn.Parameter):
                self._values[id(tensor)] = weakref.ref(tensor), value

    def _known(self, tensor: Tensor) -> Value | None:
        reference, value = self._values.get(id(tensor), (None, None))
        if value is None or reference is None or reference() is not tensor:
            return None
        return None if value.requires_grad and not tensor.requires_grad else value  # it was detached in place

    def _value(self, tensor: Tensor) -> Value:
        if value := self._known(tensor):
            return value
        value = Value(
            _shape(tensor), tensor.dtype, varies=True, tensor=tensor, requires_grad=tensor.requires_grad
        )
        if not isinstance(tensor, nn.Parameter):
            self._values[id(tensor)] = weakref.ref(tensor), value
            self._bytes += tensor.numel() * tensor.element_size()
        return value


def _is_unrecorded(func: Any, op: str) -> bool:
    return op in _UNRECORDED or (op == "grad" and func is not torch.autograd.grad)


def _substitute_anywhere(tree: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Also in named tuples and the like. It is far slower than `substitute`."""
    return tree_map_only(kind, replace, tree)


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tuple(tensor.shape)


def _only_fetches(node: Node, result: Tensor) -> bool:
    """Whether it takes a batch out of a data set, or moves data to a device. Its result is then the data."""
    if not node.inputs or any(value.node or value.requires_grad for value in node.inputs):
        return False
    is_masked = any(value.dtype == torch.bool for value in node.inputs[1:])
    selects = node.op in _SELECTIONS and not is_masked and _shape(result)[:1] != node.inputs[0].shape[:1]
    return selects or (node.op in ops.COPIES and node.op != "requires_grad")

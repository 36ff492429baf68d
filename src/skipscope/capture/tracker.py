"""Knows which value of the graph each live tensor holds."""

import weakref
from collections import Counter
from collections.abc import Callable, Container, Hashable
from contextvars import ContextVar
from types import CodeType
from typing import NamedTuple

import torch
from torch import Tensor

from skipscope._utils._torch import in_custom_function, version, view_base, without_dispatch_modes
from skipscope.capture.axes import follow
from skipscope.capture.source import running_line
from skipscope.graph import BatchAxis, ModuleCall, Node, Value, ops
from skipscope.graph.nodes import Line

Observer = Callable[[Value, Tensor], None]
"""Sees each signal that may become a row, as soon as it is made."""
Reference = Callable[[], Tensor | None]

REPLAYED_LINE = ContextVar[Line | None]("replayed_line", default=None)
"""While a record is run in place of the user's code, the line for which its operation stands."""
REPLAYS_ATTENTION = ContextVar("replays_attention", default=False)
"""Whether that operation reads a query, since a record holds only the parts of PyTorch's attention."""


class _Binding(NamedTuple):
    tensor: Reference
    version: int
    value: Value


class _Write(NamedTuple):
    base: Reference
    version: int
    value: Value
    whole: bool


class Tracker:
    """The growing graph. A tensor holds one value until it is written to."""

    def __init__(
        self, count: int, observer: Observer | None, every_output: bool, keep: Container[Hashable]
    ) -> None:
        self.count, self.observer, self.every_output, self.keep = count, observer, every_output, keep
        self.nodes: list[Node] = []
        self.call = ModuleCall("")
        """That of the innermost module that is running."""
        self.latest: Value | None = None
        """The newest signal: the best guess at the origin of a tensor that appears from nowhere."""
        self.escaped: list[Value] = []
        """Signals that were turned into arrays or lists."""
        self.unseen: set[Node] = set()
        """The placeholders for code that the recorder cannot see into."""
        self.runner: CodeType | None = None
        """The function of ours that called the model. The lines outside it are no part of the pass."""
        self._calls = Counter[Hashable]()
        self._bindings: dict[int, _Binding] = {}
        self._writes: dict[int, list[_Write]] = {}

    def bind(self, tensor: Tensor, value: Value) -> Value:
        self._bindings[id(tensor)] = _Binding(self._reference(tensor), version(tensor), value)
        return value

    def _reference(self, tensor: Tensor) -> Reference:
        return weakref.ref(tensor)

    def constant(self, tensor: Tensor) -> Value:
        value = Value(tuple(tensor.shape), tensor.dtype, tensor=tensor, requires_grad=tensor.requires_grad)
        return self.bind(tensor, value)

    def knows(self, tensor: Tensor) -> bool:
        binding = self._bindings.get(id(tensor))
        return binding is not None and binding.tensor() is tensor

    def holds(self, tensor: Tensor, value: Value) -> bool:
        """Whether this is the last value that the tensor was known to have."""
        return self.knows(tensor) and self._bindings[id(tensor)].value is value

    def value(self, tensor: Tensor) -> Value:
        binding = self._bindings.get(id(tensor))
        if binding is None or binding.tensor() is not tensor:
            return self._new_tensor(tensor)
        value = binding.value
        if binding.version != version(tensor):
            value = self._overwritten(tensor, binding)
        if value.node and value.node.opaque and not in_custom_function():
            self._leave_function(value.node, value, tensor)
        return value

    def _leave_function(self, node: Node, value: Value, tensor: Tensor) -> None:
        """The value is the result of a custom autograd function, and has only now a gradient."""
        node.opaque, node.grad_enabled, value.requires_grad = False, True, tensor.requires_grad
        self._observe(value, tensor)

    def add(self, node: Node, tensors: list[Tensor], *, weighted: bool = False) -> None:
        """Append an operation that made these tensors."""
        varies = carries = False
        parameters = frozenset[str]()
        for operand in node.inputs:
            varies, weighted = varies or operand.varies, weighted or operand.weighted
            carries, parameters = carries or operand.signal, parameters | operand.parameters
        weighted = varies and (weighted or bool(parameters))
        node.call, node.module, node.block = self.call, self.call.path, self.call.block
        node.opaque, node.grad_enabled = in_custom_function(), torch.is_grad_enabled()
        node.line = REPLAYED_LINE.get() or running_line(self.runner)
        kind = node.module, node.op, parameters, varies, weighted
        self._calls[kind] += 1
        node.key = kind, self._calls[kind]
        batches: dict[tuple[int, ...], BatchAxis | None] = {}  # a split may have thousands of like parts
        for tensor in tensors:
            value = Value(tuple(tensor.shape), tensor.dtype, node, varies=varies, weighted=weighted)
            value.signal = (
                (carries or weighted) and tensor.is_floating_point() and tensor.layout == torch.strided
            )
            if varies:
                if value.shape not in batches:
                    batches[value.shape] = follow(node, value.shape, self.count)
                value.batch = batches[value.shape]
            else:
                value.parameters = parameters
            value.requires_grad = tensor.requires_grad
            self._keep(node, value, tensor)
            node.outputs.append(self.bind(tensor, value))
        self.nodes.append(node)
        if node.outputs[0].signal:
            self.latest = node.outputs[0]
        if not node.opaque:
            for value, tensor in zip(node.outputs, tensors, strict=True):
                self._observe(value, tensor)

    def _keep(self, node: Node, value: Value, tensor: Tensor) -> None:
        if node.key in self.keep:
            value.tensor = tensor.clone()
        elif not value.weighted or node.op == "unknown":
            value.tensor = tensor.detach().clone() if value.varies else tensor.detach()

    def add_placeholder(
        self, op: str, inputs: list[Value], tensor: Tensor, *, weighted: bool = False
    ) -> Value:
        """Append an operation that the model did not call, or that could not be seen."""
        node = Node(op, torch.clone, tuple(inputs), {}, inputs)
        self.add(node, [tensor], weighted=weighted)
        return node.outputs[0]

    def add_unknown(self, origins: list[Value], tensor: Tensor, *, weighted: bool = False) -> Value:
        """Append the work, done out of sight, that made `tensor`."""
        value = self.add_placeholder("unknown", origins, tensor, weighted=weighted)
        self.unseen.add(self.nodes[-1])
        self.escaped = []
        return value

    def before_write(self, tensor: Tensor, *, accumulates: bool) -> None:
        """Copy the numbers of a constant that is about to be overwritten, as an accumulator's zeros are.

        Uninitialised memory is cleared first, so that a row of a half-filled buffer holds no garbage.
        """
        base = view_base(tensor)
        if not accumulates and self._is_uninitialised(base):
            base.data.zero_()
        for each in (tensor, base):
            value = self._bindings[id(each)].value if self.knows(each) else None
            if value and value.tensor is not None and not value.varies and not value.parameters:
                value.tensor = value.tensor.clone()

    def _is_uninitialised(self, tensor: Tensor) -> bool:
        node = self._bindings[id(tensor)].value.node if self.knows(tensor) else None
        return node is not None and node.op in ops.UNINITIALISED and not version(tensor)

    def after_write(self, tensor: Tensor, value: Value) -> None:
        base = view_base(tensor)
        whole = tensor.is_contiguous() and tensor.numel() == base.numel()
        self._writes.setdefault(id(base), []).append(
            _Write(self._reference(base), version(base), value, whole)
        )

    def _observe(self, value: Value, tensor: Tensor) -> None:
        node = value.node
        wanted = node and value.signal and (self.every_output or value is node.outputs[0])
        if self.observer and node and wanted and not ops.only_moves(node.op):
            with without_dispatch_modes():
                self.observer(value, tensor)

    def _overwritten(self, tensor: Tensor, binding: _Binding) -> Value:
        """The value of a tensor that was written to through another view of its memory."""
        base = view_base(tensor)
        writes = [
            write
            for write in self._writes.get(id(base), ())
            if write.base() is base and write.version > binding.version
        ]
        if not writes:
            return self.bind(tensor, binding.value)
        last = writes[-1]
        if last.whole and tensor.is_contiguous() and tensor.numel() == base.numel():
            node = Node("reshape", torch.reshape, (last.value, tuple(tensor.shape)), {}, [last.value])
            self.add(node, [tensor])
            return node.outputs[0]
        return self.add_placeholder("unknown", [binding.value, *(write.value for write in writes)], tensor)

    def _new_tensor(self, tensor: Tensor) -> Value:
        """A constant from outside the model, or the result of code that the recorder cannot see into."""
        if tensor.is_floating_point() and tensor.ndim and not (tensor.requires_grad and tensor.is_leaf):
            if self.escaped:
                return self.add_unknown(self.escaped, tensor)
            if self.latest and tensor.ndim > 1 and _could_follow(tensor, self.latest):
                return self.add_unknown([self.latest], tensor)
        return self.constant(tensor)


def _could_follow(tensor: Tensor, origin: Value) -> bool:
    axis = origin.batch.axis if origin.batch else 0
    return tensor.grad_fn is not None or tensor.shape[axis : axis + 1] == origin.shape[axis : axis + 1]

"""Knows which value of the graph each live tensor holds."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from skipscope._torch import version, view_base, without_dispatch_modes
from skipscope.capture import ops
from skipscope.capture.axes import follow
from skipscope.capture.graph import Node, Value

Observer = Callable[[Value, Tensor], None]
"""Sees each signal that may become a row, as soon as it is made."""


class _Sighting(NamedTuple):
    tensor: weakref.ref[Tensor]
    version: int
    value: Value


class _Write(NamedTuple):
    base: weakref.ref[Tensor]
    version: int
    value: Value
    whole: bool


class Tracker:
    """The growing graph. A tensor holds one value until it is written to."""

    def __init__(self, count: int, observer: Observer | None, every_output: bool) -> None:
        self.count, self.observer, self.every_output = count, observer, every_output
        self.nodes: list[Node] = []
        self.module = self.block = ""
        self.latest: Value | None = None
        """The newest signal: the best guess at the origin of a tensor that appears from nowhere."""
        self.escaped: list[Value] = []
        """Signals that were turned into arrays or lists."""
        self.unseen: set[Node] = set()
        """The stand-ins for code that the recorder cannot see into."""
        self._seen: dict[int, _Sighting] = {}
        self._writes: dict[int, list[_Write]] = {}

    def bind(self, tensor: Tensor, value: Value) -> Value:
        self._seen[id(tensor)] = _Sighting(weakref.ref(tensor), version(tensor), value)
        return value

    def constant(self, tensor: Tensor) -> Value:
        return self.bind(tensor, Value(tuple(tensor.shape), tensor.dtype, tensor=tensor))

    def knows(self, tensor: Tensor) -> bool:
        sighting = self._seen.get(id(tensor))
        return sighting is not None and sighting.tensor() is tensor

    def value(self, tensor: Tensor) -> Value:
        sighting = self._seen.get(id(tensor))
        if sighting is None or sighting.tensor() is not tensor:
            return self._first_sight(tensor)
        value = sighting.value
        if sighting.version != version(tensor):
            value = self._overwritten(tensor, sighting)
        if value.node and value.node.opaque and not _in_custom_function():
            value.node.opaque = False  # it is the function's result, and has only now a gradient
            self._observe(value, tensor)
        return value

    def add(self, node: Node, tensors: list[Tensor], *, weighted: bool = False) -> None:
        """Append an operation that made these tensors."""
        varies = carries = False
        parameters = frozenset[str]()
        for operand in node.inputs:
            varies, weighted = varies or operand.varies, weighted or operand.weighted
            carries, parameters = carries or operand.signal, parameters | operand.parameters
        weighted = varies and (weighted or bool(parameters))
        node.module, node.block, node.opaque = self.module, self.block, _in_custom_function()
        for tensor in tensors:
            value = Value(tuple(tensor.shape), tensor.dtype, node, varies=varies, weighted=weighted)
            value.signal = (carries or weighted) and tensor.is_floating_point()
            if varies:
                value.batch = follow(node, value.shape, self.count)
            else:
                value.parameters = parameters
            if not weighted or node.op == "unknown":
                value.tensor = tensor.detach().clone() if varies else tensor.detach()
            node.outputs.append(self.bind(tensor, value))
        self.nodes.append(node)
        if node.outputs[0].signal:
            self.latest = node.outputs[0]
        if not node.opaque:
            for value, tensor in zip(node.outputs, tensors, strict=True):
                self._observe(value, tensor)

    def stand_in(self, op: str, inputs: list[Value], tensor: Tensor, *, weighted: bool = False) -> Value:
        """Append an operation that the model did not call, or that could not be seen."""
        node = Node(op, torch.clone, tuple(inputs), {}, inputs)
        self.add(node, [tensor], weighted=weighted)
        return node.outputs[0]

    def unexplained(self, origins: list[Value], tensor: Tensor, *, weighted: bool = False) -> Value:
        """Append the work, done out of sight, that made `tensor`."""
        value = self.stand_in("unknown", origins, tensor, weighted=weighted)
        self.unseen.add(self.nodes[-1])
        self.escaped = []
        return value

    def before_write(self, tensor: Tensor) -> None:
        """Copy the numbers of a constant that is about to be overwritten, as an accumulator's zeros are."""
        for each in (tensor, view_base(tensor)):
            value = self._seen[id(each)].value if self.knows(each) else None
            if value and value.tensor is not None and not value.varies and not value.parameters:
                value.tensor = value.tensor.clone()

    def after_write(self, tensor: Tensor, value: Value) -> None:
        base = view_base(tensor)
        whole = tensor.is_contiguous() and tensor.numel() == base.numel()
        self._writes.setdefault(id(base), []).append(_Write(weakref.ref(base), version(base), value, whole))

    def _observe(self, value: Value, tensor: Tensor) -> None:
        node = value.node
        wanted = node and value.signal and (self.every_output or value is node.outputs[0])
        if self.observer and node and wanted and not ops.only_moves(node.op):
            with without_dispatch_modes():
                self.observer(value, tensor)

    def _overwritten(self, tensor: Tensor, sighting: _Sighting) -> Value:
        """The value of a tensor that was written to through another view of its memory."""
        base = view_base(tensor)
        writes = [
            write
            for write in self._writes.get(id(base), ())
            if write.base() is base and write.version > sighting.version
        ]
        if not writes:
            return self.bind(tensor, sighting.value)
        last = writes[-1]
        if last.whole and tensor.is_contiguous() and tensor.numel() == base.numel():
            node = Node("reshape", torch.reshape, (last.value, tuple(tensor.shape)), {}, [last.value])
            self.add(node, [tensor])
            return node.outputs[0]
        return self.stand_in("unknown", [sighting.value, *(write.value for write in writes)], tensor)

    def _first_sight(self, tensor: Tensor) -> Value:
        """A constant from outside the model, or the result of code that the recorder cannot see into."""
        if tensor.is_floating_point() and tensor.ndim and not (tensor.requires_grad and tensor.is_leaf):
            if self.escaped:
                return self.unexplained(self.escaped, tensor)
            if self.latest and tensor.ndim > 1 and _could_follow(tensor, self.latest):
                return self.unexplained([self.latest], tensor)
        return self.constant(tensor)


def _could_follow(tensor: Tensor, origin: Value) -> bool:
    axis = origin.batch.axis if origin.batch else 0
    return tensor.grad_fn is not None or tensor.shape[axis : axis + 1] == origin.shape[axis : axis + 1]


def _in_custom_function() -> bool:
    """Autograd switches off forward-mode gradients inside a custom Function's forward, and nowhere else."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()

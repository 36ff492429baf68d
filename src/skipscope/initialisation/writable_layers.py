"""The operations that have weights to set: linear maps, convolutions, norms and embeddings."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from skipscope.graph import Node, Value, ops
from skipscope.graph.layers import norm, weight_layer
from skipscope.initialisation.writable_weights import WritableWeight, writable


@dataclass(frozen=True, eq=False)
class WritableLayer:
    """One call of a layer. A weight or bias that is missing, or may not be changed, is None."""

    kind: Literal["linear", "norm", "embedding"]
    node: Node
    """The operation that completes the output: the addition, where a bias is added by hand."""
    input: Value
    weight: WritableWeight | None
    bias: WritableWeight | None
    axis: int = -1
    """The output's channel axis, counted from the end."""
    transposed: bool = False
    groups: int = 1
    strided: bool = False

    @property
    def output(self) -> Value:
        return self.node.outputs[0]

    @property
    def width(self) -> int:
        return self.output.shape[self.axis]

    @property
    def in_width(self) -> int:
        return self.input.shape[self.axis]

    @property
    def filters(self) -> Tensor:
        """A view of the weight as [outputs, inputs of one group, *kernel]."""
        assert self.weight
        return self.weight.tensor.transpose(0, 1) if self.transposed else self.weight.tensor

    @property
    def pairs_up(self) -> tuple[bool, bool]:
        """Whether it can read, and write, pairs of neighbouring channels that lie in one group."""

        def fits(width: int) -> bool:
            size = width // self.groups
            free = self.weight is not None and self.weight.scalable
            return free and size > 1 and (self.groups == 1 or size % 2 == 0)

        return fits(self.in_width), fits(self.width)


def layer_at(node: Node, locked: Collection[str]) -> WritableLayer | None:
    """The layer that `node` is, if it is one."""

    if not node.outputs[0].signal or not node.outputs[0].shape:
        return None
    if (layer := weight_layer(node)) and layer.axis is not None:
        # The groups of a transposed convolution do not lie along its weight's axis of outputs.
        weight = None if layer.transposed and layer.groups > 1 else writable(layer.weight, locked)
        bias, layout = (
            writable(layer.bias, locked),
            (layer.axis, layer.transposed, layer.groups, layer.strided),
        )
        found = WritableLayer("linear", node, layer.input, weight, bias, *layout)
        return _with_added_bias(found, locked) if layer.axis == -1 else found
    if scaling := norm(node):
        weight, bias = (writable(each, locked) for each in (scaling.weight, scaling.bias))
        return WritableLayer("norm", node, scaling.input, weight, bias, scaling.axis)
    if node.op == "embedding":
        return WritableLayer(
            "embedding", node, node.arg(0, "input"), writable(node.arg(1, "weight"), locked), None
        )
    return None


@dataclass(frozen=True)
class Offset:
    """Learned numbers that are added to every input alike, such as a position embedding."""

    weight: WritableWeight
    added: Tensor


def offset_at(node: Node, locked: Collection[str]) -> Offset | None:
    """The offset that `node` adds, if it adds one."""
    added = next((each for each in node.inputs if len(each.parameters) == 1 and not each.varies), None)
    if node.op != "add" or added is None or added.tensor is None:
        return None
    source = added
    while source.node and source.node.op in ops.MOVES | {"embedding"}:
        source = next(each for each in source.node.inputs if each.parameters)
    weight = writable(source, locked)
    return Offset(weight, added.tensor.detach().clone()) if weight else None


def _with_added_bias(layer: WritableLayer, locked: Collection[str]) -> WritableLayer:
    """Take in the `+ b` of `x @ w + b`."""
    if layer.bias or [user.op for user in layer.output.users] != ["add"]:
        return layer
    addition = layer.output.users[0]
    other = next((value for value in addition.inputs if value is not layer.output), None)
    if other is None or other.shape[-1:] != (layer.width,) or math.prod(other.shape) != layer.width:
        return layer
    bias = writable(other, locked)
    return replace(layer, node=addition, bias=bias) if bias else layer

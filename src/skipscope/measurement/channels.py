"""Which axis of a signal holds its channels, and which of its entries are masked out."""

import torch
from torch import Tensor

from skipscope.capture.axes import viewed_axis
from skipscope.graph import Node, Value, layers, ops

_MASKING = {
    *("masked_fill", "where", "add", "sub", "baddbmm", "setitem"),
    *("scatter", "masked_scatter", "index_put", "index_fill", "index_copy"),
}
_MASK_SIZE = 1e4
"""The least that models subtract to mask an entry out. Most subtract infinity."""


class ChannelTracker:
    """Follows channels and masks from each signal to the next. Signals must come in execution order."""

    def __init__(self) -> None:
        self._channels: dict[Value, int] = {}
        self._masked: set[Value] = set()

    def channel_axis(self, value: Value) -> int | None:
        """The axis of channels, in the tensor as the model has it. None where there is only a batch axis."""
        batch = value.batch.axis if value.batch else 0
        axes = [axis for axis in range(len(value.shape)) if axis != batch]
        if not axes:
            return None
        axis = self._stated(value)
        if axis not in axes:
            axis = axes[0] if len(axes) > 2 else axes[-1]
        self._channels[value] = axis
        return axis

    def is_masked(self, value: Value) -> bool:
        return value in self._masked

    def unmasked(self, value: Value, tensor: Tensor) -> Tensor:
        """The tensor with zeros where the model has masked it, so that no mask is taken for an overflow."""
        node = value.node
        if node and (_masks(node) or any(_before_moves(each) in self._masked for each in node.inputs)):
            masked = tensor <= -_MASK_SIZE / 2
            if masked.any():
                self._masked.add(value)
                return tensor.masked_fill(masked, 0)
        return tensor

    def _stated(self, value: Value) -> int | None:
        """Where the operation puts channels, or else where those of its operand have gone."""
        if value in self._channels or value.node is None:
            return self._channels.get(value)
        node, last = value.node, len(value.shape) - 1
        if (axis := layers.channel_axis(node)) is not None:
            return len(value.shape) + axis
        if node.op in ("matmul", "scaled_dot_product_attention"):
            return last
        operands = [each for each in node.inputs if each.signal]
        source = max(operands, key=lambda each: each.shape == value.shape, default=None)
        axis = self._stated(source) if source else None
        if source is None or axis is None:
            return None
        if node.op in ops.VIEWS - {"unfold"} and len(node.inputs) == 1:
            return viewed_axis(node, source, axis)
        if len(source.shape) == len(value.shape) and node.op not in ops.RESHAPES:
            return axis
        alike = [each for each, size in enumerate(value.shape) if size == source.shape[axis]]
        if axis == len(source.shape) - 1 and (last in alike or not alike):
            return last
        return axis if axis in alike else next(iter(alike), None)


def _masks(node: Node) -> bool:
    return node.op in _MASKING and any(map(_is_mask, (*node.args, *node.kwargs.values())))


def _is_mask(operand: object) -> bool:
    if not isinstance(operand, Value):
        return isinstance(operand, (int, float)) and abs(operand) >= _MASK_SIZE
    tensor = operand.tensor
    if tensor is None or operand.signal or operand.parameters or not tensor.is_floating_point():
        return False
    return bool(torch.any(tensor.abs() >= 0.99 * _MASK_SIZE))


def _before_moves(value: Value) -> Value:
    while value.node and ops.only_moves(value.node.op):
        value = value.node.inputs[0]
    return value

"""Follows the batch through transposes and reshapes, so that inputs can be told apart in any tensor."""

from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from skipscope.graph import BatchAxis, Graph, Node, Value, ops
from skipscope.graph.layers import weight_layer
from skipscope.graph.rerun import rerun

_FEWEST_STEPS, _RELATED = 8, 0.75
"""With so many steps, chance alone seldom makes one axis look this much more ordered than the other."""


def follow(node: Node, shape: tuple[int, ...], count: int) -> BatchAxis | None:
    """Where the batch lies in an output of `node` that has this shape, or None if it is lost."""
    if node.op in ops.RECURRENT and node.outputs and len(shape) == 3:
        return BatchAxis(1, count) if shape[1] == count else None  # a final state is never batch-first
    carriers = [value for value in node.inputs if value.batch]
    if not carriers:  # the model may have stacked a list of inputs, or summed a graph's edges into its nodes
        weights = any(value.parameters for value in node.inputs)
        regathers = weights or node.op in ("stack", "unknown") or node.op in ops.SCATTERS
        return BatchAxis(0, count) if regathers and shape[:1] == (count,) else None
    source = next((value for value in carriers if value.signal), carriers[0])
    batch = source.batch
    assert batch
    if node.op in ops.RESHAPES:
        return _reshaped(batch, source.shape, shape)
    if node.op == "cat" and batch.axis == node.arg(1, "dim", node.kwargs.get("axis", 0)) % len(shape):
        whole_batches = all(value.batch == batch for value in node.inputs)  # such as two views of each input
        if whole_batches and len(shape) == len(source.shape):
            return batch
    axis = _axis(node, source, batch.axis, len(shape))
    if axis is None:
        return None
    if 0 <= axis < len(shape) and shape[axis] == source.shape[batch.axis]:
        return batch if axis == batch.axis else replace(batch, axis=axis)
    return BatchAxis(0, count) if shape[:1] == (count,) else None


def reads_one_input(node: Node) -> bool:
    """Whether a first layer takes the supposed batch axis for the features of a single input."""
    layer = weight_layer(node)
    if layer is None or layer.axis is None or layer.transposed:
        return False
    source = layer.input
    return source.batch is not None and not source.weighted and len(source.shape) == -layer.axis


def reads_sequence_first(node: Node, source: Value) -> bool:
    """Whether attention or a recurrence takes the first axis of the model's input for the sequence."""
    sequence = node.inputs[0]
    if len(sequence.shape) != 3 or (node.op in ops.RECURRENT and node.args[-1]):
        return False
    return sequence.batch is not None and sequence.batch.axis == 0 and sequence.shape[:2] == source.shape[:2]


def batch_is_first(graph: Graph, labels: Tensor | None) -> bool:
    """Whether a pass with axis 1 as the batch shows that the user meant axis 0, whatever the model does."""
    source = graph.sources[0]
    if labels is not None and labels.shape[:2] != source.shape[:2]:
        return labels.shape[:1] == source.shape[:1] != source.shape[1:2]
    if labels is not None and source.tensor is not None and labels.shape == source.shape:
        for axis in (0, 1):
            following = source.tensor.movedim(axis, 0)[1:]
            if len(following) and (labels.movedim(axis, 0)[:-1].to(following.device) == following).all():
                return axis == 1  # each label is the next input along this axis
    if graph.output.batch is None and graph.output.shape[:1] == source.shape[:1]:
        return True
    sequences = (
        each for each in (source.tensor, labels) if each is not None and each.shape[:2] == source.shape[:2]
    )
    return any(map(_is_ordered_along_axis_1, sequences)) or any(map(_adds_positions_to_batch, graph.nodes))


def _is_ordered_along_axis_1(data: Tensor) -> bool:
    """Whether neighbours on axis 1 are clearly more related than those on axis 0, as steps in time are."""
    size = min(data.shape[:2])
    if size < _FEWEST_STEPS:
        return False
    square = data[:size, :size].cpu().double()
    if data.is_floating_point():
        along_0, along_1 = (square.diff(dim=axis).square().mean() for axis in (0, 1))
    else:
        along_0, along_1 = (_entropy_of_pairs(each) for each in (square.transpose(0, 1), square))
    return bool(along_1 < _RELATED * along_0)


def _entropy_of_pairs(tokens: Tensor) -> Tensor:
    """As the number of equally likely pairs of neighbours on axis 1."""
    counts = torch.stack([tokens[:, :-1].flatten(), tokens[:, 1:].flatten()]).unique(
        dim=1, return_counts=True
    )[1]
    return torch.special.entr(counts / counts.sum()).sum().exp()


def _adds_positions_to_batch(node: Node) -> bool:
    """Whether a constant is added that differs along the supposed batch axis, as positions do."""
    output = node.outputs[0]
    if node.op != "add" or not (output.batch and output.weighted) or len(output.shape) != 3:
        return False
    axis = output.batch.axis - 3
    constants = (each.tensor for each in node.inputs if not each.varies and len(each.shape) >= -axis)
    return any(
        each is not None and each.shape[-1] != each.shape[-2] and each.diff(dim=axis).any()
        for each in constants
    )


def _reshaped(batch: BatchAxis, before: tuple[int, ...], after: tuple[int, ...]) -> BatchAxis | None:
    stride = batch.step * prod(before[batch.axis + 1 :])
    for axis, size in enumerate(after):
        inner = prod(after[axis + 1 :])
        if inner and stride % inner == 0 and size * inner % (stride * batch.count or 1) == 0:
            return BatchAxis(axis, batch.count, stride // inner)
    return None


def _axis(node: Node, source: Value, axis: int, ndim: int) -> int | None:
    """What becomes of `axis` of `source`: None if it is consumed, -1 if that cannot be told."""
    before = len(source.shape)
    if node.op in ops.VIEWS and len(node.inputs) == 1:
        return viewed_axis(node, source, axis)
    if node.op in ops.ELEMENTWISE:
        return axis + ndim - before
    if (layer := weight_layer(node)) and layer.axis == axis - before:
        return None
    if node.op == "matmul" and axis < before - 2:
        return axis + ndim - before
    if node.op == "getitem":
        return _indexed(node, source, axis, ndim)
    if node.op == "stack":
        return axis + (node.arg(1, "dim", 0) % ndim <= axis)
    if node.op in ops.REDUCTIONS and len(node.inputs) == 1:
        dims = node.arg(2 if "norm" in node.op else 1, "dim", node.kwargs.get("axis"))
        if dims is None or isinstance(dims, bool):
            return None
        dims = [dim % before for dim in ([dims] if isinstance(dims, int) else dims)]
        return None if axis in dims else axis - (ndim < before) * sum(dim < axis for dim in dims)
    if node.op == "einsum" and "->" in node.args[0] and "." not in node.args[0]:
        operands, result = node.args[0].replace(" ", "").split("->")
        return result.find(operands.split(",")[node.inputs.index(source)][axis])
    return axis


def _indexed(node: Node, source: Value, axis: int, ndim: int) -> int:
    """Where an axis goes under indexing by tensors. In `table[ids]`, the batch is that of the ids."""
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    if source is node.args[0]:
        return axis if axis < len(index) else axis + ndim - len(source.shape)
    return axis + next((place for place, each in enumerate(index) if each is source), 0)


def viewed_axis(node: Node, source: Value, axis: int) -> int | None:
    """Takes the same view of a tensor whose only stride is along the batch."""
    strides = [int(each == axis) for each in range(len(source.shape))]
    probe = torch.empty(source.shape[axis], dtype=torch.bool, device="cpu").as_strided(source.shape, strides)
    if node.op == "expand_as":
        return axis + len(node.args[1].shape) - len(source.shape)
    if not node.args:
        return -1
    if (view := next(iter(rerun(node, {source: probe}.get)), None)) is None:
        return None
    if view.untyped_storage().data_ptr() != probe.untyped_storage().data_ptr():
        return axis  # indexed by a list, which copies
    return next((each for each in range(view.ndim) if view.stride(each) and view.shape[each] > 1), None)

"""Checks of what an output depends on, each of which changes some inputs and runs the model again."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from skipscope.capture import Batch
from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.fault import Fault
from skipscope.diagnosis.loss_graph import LossGraph
from skipscope.graph import BatchAxis, Graph, Node, Value, ops
from skipscope.graph.layers import uses_batch_statistics
from skipscope.graph.nodes import ancestors
from skipscope.measurement.angles import root_mean_square as rms
from skipscope.report.format import plural

_CHANGED = 1e-3
"""An output has changed if it moves by this fraction of its spread, and by far more than rounding."""
_MATCHING = 0.95
"""The fraction of targets that must equal inputs. A masked-token model hides more of its inputs than that."""
_FEWEST_MATCHES = 8
_LONGEST_SHIFT = 8
_OWN_POSITION = 3
"""An output reads its own position if a change there moves it this many times more than the earlier ones."""


def batch_mixing(evidence: Evidence) -> Fault | None:
    """One example's output depends on another example, other than through batch statistics."""
    graph, batch = evidence.graph, replace(evidence.setup.batch, axis=evidence.graph.batch_axis)
    axis = _batch_axis(graph.output, graph)
    if axis is None or batch.listed or _relates_examples(graph, batch) or evidence.eval_graph is None:
        return None
    count, nodes = graph.inputs, evidence.eval_graph.nodes
    if any(map(_is_batch_statistic, nodes)):  # which a new order leaves as they are
        if any("rand" in node.op or node.op == "normal" for node in nodes):
            return None
        order, compared = torch.arange(count).roll(1), torch.arange(count)
    else:
        order, compared = torch.arange(count), torch.arange(0, count, 2)
        order[1::2] = compared[: count // 2]

    def reordered(tensor: Tensor) -> Tensor:
        own = batch.axis_in(tensor)
        return tensor.index_select(own.axis, order.to(tensor.device)) if own else tensor

    def differs(value: Value, before: Tensor | None, after: Tensor | None) -> bool:
        own = _batch_axis(value, graph)
        if own is None or before is None or after is None or before.shape != after.shape:
            return False
        before, after = own.split(before), own.split(after)
        return _has_changed(before[order[compared]], after[compared], _CHANGED * rms(before - before.mean(0)))

    changed = batch.map(reordered)
    if not differs(
        graph.output, evidence.eval_graph.output.tensor, _outputs(evidence, changed, [graph.output])[0]
    ):
        return None
    node = _first_mixing(evidence, batch, changed, differs)
    return Fault(
        evidence.severity_of_cause,
        evidence.row_near(node.outputs[0]),
        f"Each example's output depends on other examples of its batch, from {evidence.operation(node)} on.",
        "Check the axes there. Pass batch_first=True to attention and recurrent layers, and swap axes with "
        "permute, never with view or reshape.",
    )


def _batch_axis(value: Value, graph: Graph) -> BatchAxis | None:
    """Where the user takes the batch to lie, even if the model has scrambled it."""
    if value.batch:
        return (
            value.batch
            if value is not graph.output or value.shape[0] != graph.inputs or graph.batch_axis
            else BatchAxis(0, graph.inputs)
        )
    return (
        BatchAxis(0, graph.inputs) if value is graph.output and value.shape[:1] == (graph.inputs,) else None
    )


def _relates_examples(graph: Graph, batch: Batch) -> bool:
    """Whether the examples are the nodes of a graph, or the output compares them in pairs."""
    count, last = graph.inputs, graph.output
    while (
        last.node
        and last.node.op in ops.MOVES | ops.ELEMENTWISE
        and any(each.weighted for each in last.node.inputs)
    ):
        last = next(each for each in last.node.inputs if each.weighted)
    if last.node and last.shape.count(count) > 1 and sum(each.weighted for each in last.node.inputs) > 1:
        return True
    if any(
        batch.axis_in(each) is None or (each.shape == (2, count) and not each.is_floating_point())
        for each in batch.tensors[1:]
        if not each.is_floating_point() and each.dtype != torch.bool
    ):
        return True
    return any(
        node.op in ops.SCATTERS
        or "sparse" in node.op
        or (
            node.op in ("matmul", "mm", "spmm")
            and node.inputs[0].shape == (count, count)
            and not node.inputs[0].weighted
            and node.inputs[-1].varies
        )
        for node in graph.nodes
    )


def _is_batch_statistic(node: Node) -> bool:
    source = node.inputs[0] if node.inputs else None
    reduces = node.op in ops.REDUCTIONS and source is not None and source.batch is not None and source.signal
    return uses_batch_statistics(node) or (reduces and node.outputs[0].batch is None)


def _first_mixing(
    evidence: Evidence,
    batch: Batch,
    changed: Batch,
    differs: Callable[[Value, Tensor | None, Tensor | None], bool],
) -> Node:
    """The first operation that changes an example which was left alone, or that loses the batch's axis."""
    nodes = [node for node in evidence.graph.nodes if node.outputs[0].signal]
    values = [node.outputs[0] for node in nodes]
    before, after = (_outputs(evidence, each, values) for each in (batch, changed))
    index = next(
        (index for index, each in enumerate(zip(values, before, after, strict=True)) if differs(*each)),
        len(nodes) - 1,
    )
    while index and values[index - 1].batch is None:
        index -= 1
    return nodes[index]


def _outputs(
    evidence: Evidence, batch: Batch, values: list[Value], *, training: bool = False
) -> list[Tensor | None]:
    """The numbers that these values hold in a pass in eval mode or, with `training`, in the model's own."""
    graph = evidence.probing_pass(values, batch, training=training)
    found = {
        (node.key, index): each.tensor for node in graph.recorded for index, each in enumerate(node.outputs)
    }
    return [
        found.get((value.node.key, value.node.outputs.index(value))) if value.node else None
        for value in values
    ]


def _has_changed(before: Tensor, after: Tensor, least: float = 0.0) -> bool:
    rounding = min(100 * torch.finfo(before.dtype).eps, 0.05) * rms(before)
    return rms(after - before) > max(least, rounding)


def label_leak(evidence: Evidence) -> Fault | None:
    """The output can see its own target among the inputs."""
    losses = evidence.losses
    if losses is None or (wanted := _wanted(losses)) is None:
        return None
    behind = ancestors([losses.main])
    for source, tensor in zip(losses.graph.sources, evidence.setup.batch.tensors, strict=True):
        if source in behind and source.batch and source.tensor is not None:
            for axis, feature, shift in _matches(source.batch.split(source.tensor), *wanted):
                if fault := _leak(evidence, losses, tensor, source.batch, wanted[1], axis, feature, shift):
                    return fault
    return None


def _wanted(losses: LossGraph) -> tuple[Tensor, Tensor] | None:
    """What the loss asks for, and where it asks anything, both as (inputs, positions).

    This is read from the gradient, so it holds after any shifting or masking inside the loss.
    """
    main = losses.main
    zeros = {value: torch.zeros_like(tensor) for value, tensor in losses.predictions.items()}
    gradient = losses.gradients(zeros).get(main) if main.batch and losses.data else None
    if gradient is None or main.batch is None or not gradient.isfinite().all():
        return None
    gradient = main.batch.split(gradient)
    gradient = gradient.movedim(losses.class_axis, -1) if gradient.ndim > 1 else gradient[:, None]
    gradient = gradient.reshape(len(gradient), -1, gradient.shape[-1])
    active = gradient.any(-1)
    if losses.classes > 1 and ((gradient < 0).sum(-1) == 1)[active].all():
        return gradient.argmin(-1), active
    targets = next(
        (value for value in losses.data if value.batch and math.prod(value.shape) == gradient.numel()), None
    )
    if targets is None or targets.batch is None or targets.tensor is None:
        return None
    values = targets.batch.split(targets.tensor)
    if values.ndim == gradient.ndim and values.shape != gradient.shape:
        values = values.movedim(losses.class_axis, -1)
    return values.reshape(gradient.shape)[..., 0], torch.ones_like(active)


def _as_sequences(inputs: Tensor, axis: int | None) -> Tensor:
    """As (inputs, positions, features). With no axis, there is one position."""
    inputs = inputs[:, None] if axis is None else inputs.movedim(axis, 1)
    return inputs.reshape(*inputs.shape[:2], -1)


def _matches(inputs: Tensor, wanted: Tensor, active: Tensor) -> Iterable[tuple[int | None, int, int]]:
    """Each axis, feature and shift along that axis at which the inputs equal the targets."""
    length = wanted.shape[1]
    if inputs.ndim not in (2, 3):
        return
    axes = (
        [None]
        if length == 1
        else [axis for axis in range(1, inputs.ndim) if abs(inputs.shape[axis] - length) <= _LONGEST_SHIFT]
    )
    for axis in axes:
        sequences = _as_sequences(inputs, axis)
        for shift in range(min(_LONGEST_SHIFT + 1, sequences.shape[1] - length // 2)):
            shared = min(length, sequences.shape[1] - shift)
            targets, given = (
                wanted[:, :shared][active[:, :shared]],
                sequences[:, shift : shift + shared][active[:, :shared]],
            )
            if (
                len(targets) < _FEWEST_MATCHES
                or (targets == targets.mode().values).float().mean() > _MATCHING - 0.1
            ):
                continue
            shares = (given == targets[:, None]).float().mean(0)
            if axis is None and given.is_floating_point():  # a column may have been standardised
                centred, own = (each.double() - each.double().mean(0) for each in (given, targets[:, None]))
                shares = (torch.cosine_similarity(centred, own, dim=0).abs() > 1 - 1e-6).float()
            if shares.max() >= _MATCHING:
                yield axis, int(shares.argmax()), shift


def _leak(
    evidence: Evidence,
    losses: LossGraph,
    tensor: Tensor,
    batch_axis: BatchAxis,
    active: Tensor,
    axis: int | None,
    feature: int,
    shift: int,
) -> Fault | None:
    """Change the input that equals one position's target, and see whether that position's output moves."""
    main, batch, length = losses.main, evidence.setup.batch, active.shape[1]
    sequences = _as_sequences(batch_axis.split(tensor), axis)
    if axis is None and (
        (losses.classes > 1 and losses.data[0].shape == tuple(tensor.shape)) or sequences.shape[-1] == 1
    ):
        return None  # an autoencoder
    usable = active[:, : sequences.shape[1] - shift].sum(0)
    position = int(
        (
            usable - (torch.arange(len(usable), device=usable.device) - len(usable) / 2).abs() / (2 * length)
        ).argmax()
    )
    places = _as_sequences(
        batch_axis.split(torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)), axis
    )[:, position + shift, feature]
    altered = (
        tensor.flatten()
        .index_copy(0, places, sequences[:, position + shift, feature].roll(1))
        .view(tensor.shape)
    )
    training = not any(map(uses_batch_statistics, evidence.graph.nodes))
    passes = [
        _outputs(evidence, each, [main], training=training)[0]
        for each in (batch, batch.map(lambda each: altered if each is tensor else each))
    ]
    if passes[0] is None or passes[1] is None or main.batch is None:
        return None
    before, after = (
        main.batch.split(each).reshape(len(active), -1, 1)
        if each.ndim < 2
        else main.batch.split(each).movedim(losses.class_axis, -1).reshape(len(active), length, -1)
        for each in passes
        if each is not None
    )
    rows = active[:, position]
    own = before[rows, position]
    if not _has_changed(own, after[rows, position]):
        return None
    row = evidence.last_row
    if axis is None:
        message = f"Feature {feature} of the inputs is the target itself, so the model need only copy it."
        return Fault("failing", row, message, "Leave it out of the inputs.")
    if shift:
        return Fault(
            "failing",
            row,
            f"The target of each position is the input {plural(shift, 'position')} later, and the output at "
            f"position {position} depends on that input. "
            "The loss will fall, but the model only learns to copy, and fails when it has to predict.",
            "Hide later positions: give attention a causal mask and check its direction and diagonal, pad "
            "convolutions on the left only, and use no bidirectional layer.",
        )
    change = (after - before)[rows]
    earlier, later = rms(change[:, :position]), rms(change[:, position + 1 :])
    causal = not earlier and (later or not tensor.is_floating_point())
    if not causal and (tensor.is_floating_point() or rms(change[:, position]) < _OWN_POSITION * earlier):
        return None  # an autoencoder
    return Fault(
        "failing",
        row,
        "The target of each position is the input at that same position, so the model only learns to copy.",
        "Shift the targets by one, as in inputs = tokens[:, :-1] and targets = tokens[:, 1:], or start a "
        "decoder's input with a start token.",
    )

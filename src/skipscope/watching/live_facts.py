"""The facts about a model that has no replica to run: what was measured in the user's own first pass."""

import math
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean

import torch

from skipscope.diagnosis.collectors.batches import BatchSearch
from skipscope.diagnosis.collectors.frozen_rows import FrozenRows, untrained_rows
from skipscope.diagnosis.collectors.measured_pass import RecordedLoss
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.passes import Objective
from skipscope.diagnosis.facts import Facts
from skipscope.graph import Graph, Node, Value, ops
from skipscope.graph.nodes import LOSS, ancestors
from skipscope.graph.topology import is_gate
from skipscope.graph.trained import is_trained
from skipscope.measurement.loss import ignored_label
from skipscope.replay.layer_probe import LayerProbe
from skipscope.replay.recording import Parts
from skipscope.replay.replica_setup import ReplicaSetup
from skipscope.results import Profile
from skipscope.results.records import Layer
from skipscope.trials.loss_graph import LossGraph, predictions_behind
from skipscope.trials.training_setup import TrainingSetup

_UNSEEN = {"angle": math.pi / 2, "rms": 1.0}
"""A row that was not measured is taken for a sound one, and so is the angle of a single example."""


def live_facts(
    copy: ReplicaSetup, setup: TrainingSetup, probe: LayerProbe, loss: float, scale: float | None
) -> Facts:
    """`scale` is the factor of a GradScaler, under which a gradient may overflow without harm."""
    graph, copies = copy.first.graph(copy.replica.tensors)
    graph.targets = tuple(copies[each] for each in copy.targets_of(copy.first))
    if graph.loss_values and copy.factor != 1:
        _scale_loss(graph, copy.factor)
        loss *= copy.factor
    rows: tuple[Layer, ...] = ()
    for node in reversed(graph.rows):
        rows = _row(node, probe, scale, rows[0].grad_rms if rows else 0.0), *rows
    profile = Profile(layers=rows, model="", inputs=graph.inputs, loss=loss if graph.loss_values else None)
    network = Network(profile, graph, is_trained(graph))
    return Facts(setup, setup.batch, network, Objective.of(setup, graph), _recorded_loss(graph, loss))


def live_frozen_rows(facts: Facts, parts: Parts, weights: Mapping[Value, torch.Tensor]) -> FrozenRows | None:
    """The record has only a corner of each weight, so the rows are read from the user's own."""
    named = {parts.path(value.parameter or ""): tensor for value, tensor in weights.items()}
    return untrained_rows(facts[Network].graph, facts[BatchSearch], lambda each: named.get(each.parameter))


def _scale_loss(graph: Graph, factor: float) -> None:
    """A step's loss is the sum of its passes'."""
    (loss,) = graph.loss_values
    node = Node("mul", torch.mul, (loss, factor), {}, [loss], module=LOSS)
    node.outputs = [replace(loss, node=node, users=[], tensor=None)]
    graph.recorded, graph.loss_values = [*graph.recorded, node], tuple(node.outputs)


def _row(node: Node, probe: LayerProbe, scale: float | None, later_gradient: float) -> Layer:
    """A gradient that was not seen is taken to be that of the next row."""
    measured = node
    while measured.key not in probe and measured.op in ops.MOVES and measured.inputs[0].node:
        measured = measured.inputs[0].node
    fields = probe.fields(measured.key) or _UNSEEN
    if math.isnan(fields["angle"]) and fields.get("finite", True):
        fields["angle"] = _UNSEEN["angle"]
    if "gate" in fields and not is_gate(node):
        del fields["gate"]
    is_used = bool(node.outputs[0].users) or len(node.outputs) == 1  # an LSTM may be read at its last state
    gradient = probe.gradients.rms_at(measured.key) if probe.gradients and is_used else None
    if gradient is None or (scale is not None and not math.isfinite(gradient)):
        gradient = later_gradient
    elif scale is not None:
        gradient /= scale
    shape = node.outputs[0].shape
    return Layer(name=node.name or "", op=node.op, shape=shape, trunk=node.trunk, grad_rms=gradient, **fields)


def _recorded_loss(graph: Graph, loss: float) -> RecordedLoss | None:
    numbers = {value: value.tensor for value in predictions_behind(graph.loss_values)}
    kept = {value: tensor for value, tensor in numbers.items() if tensor is not None}
    if not kept or len(kept) < len(numbers):
        return None
    return RecordedLoss(LossGraph(replace(graph), kept), loss)


def entropy_of_classes(copy: ReplicaSetup, loss: float) -> float | None:
    """The loss of a constant guess, if the loss is one cross-entropy with classes. It needs no predictions.

    `loss` is that of the first pass, which tells the constant factor between the two.
    """
    nodes = [_only_class_loss(parts.loss.results[0]) if parts.loss else None for parts in copy.passes]
    classes = [found for node in nodes if node and (found := _classes(node)) is not None]
    first = nodes[0]
    if first is None or first.outputs[0].tensor is None or (own := _classes(first)) is None:
        return None
    mean = float(first.outputs[0].tensor) / (len(own) if first.kwargs.get("reduction") == "sum" else 1)
    shares = torch.cat(classes).unique(return_counts=True)[1] / sum(map(len, classes))
    constant = float(torch.special.entr(shares).sum()) * copy.factor * loss / (mean or math.inf)
    is_averaged = fmean(map(len, classes)) > 0 and 0 < constant < math.inf
    return constant if is_averaged else None


def _only_class_loss(loss: Value) -> Node | None:
    """Through scalings by numbers that do not depend on the weights."""
    while (node := loss.node) and node.op not in ops.CLASS_LOSSES:
        learned = [each for each in node.inputs if each.is_learned]
        if len(learned) != 1 or learned[0].shape or node.op not in ops.COPIES | {"mul", "div", "mean", "sum"}:
            return None
        loss = learned[0]
    return node if node and node.inputs[0] in ancestors([loss]) else None


def _classes(node: Node) -> torch.Tensor | None:
    labels = node.inputs[1].tensor
    if labels is None or labels.is_floating_point() or labels.shape != node.inputs[1].shape:
        return None
    kept = labels[labels != ignored_label(node)]
    return kept if len(kept) else None

"""Measures a few layers on a fixed batch, again and again as the weights change."""

import math
from collections.abc import Hashable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from skipscope.capture import Batch, preserved, record
from skipscope.capture.modules import joined
from skipscope.errors import InputError
from skipscope.global_state import paused_gc, synchronized
from skipscope.graph import Graph, Node, Value, ops
from skipscope.graph.topology import is_gate
from skipscope.measurement.angles import MOST_INPUTS
from skipscope.measurement.row_statistics import RowStatistics
from skipscope.measurement.units import has_units
from skipscope.records import Sample, Separation

Item = TypeVar("Item")

_MOST_SCORES = 2**22
"""The largest logit of a fused attention comes from as many of the inputs as give this many scores."""


def evenly(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` of them, with the last and, from two on, the first."""
    places = torch.linspace(len(items) - 1, 0, min(count, len(items)), device="cpu").round().long().flip(0)
    return [items[place] for place in places]


class Sampler:
    """One forward pass finds the rows, and each sample takes one more. The model is left as it was."""

    @synchronized
    def __init__(self, model: nn.Module, batch: Batch, layers: int | Sequence[str] = 64) -> None:
        """`layers` names the rows, or says how many to take of the trunk, the activations and attention."""
        self.model, self.batch = model, batch
        with preserved(model, batch.objects):
            self.graph = record(model, batch, varied=False)
        rows = [row for row in self.graph.rows if row.outputs[0].batch]
        attention = [node for node in self.graph.nodes if _attention_operands(node)]
        if isinstance(layers, int):
            signals = evenly([row for row in rows if row.trunk] or rows, layers)
            units, attention = evenly(list(filter(has_units, rows)), layers), evenly(attention, layers)
        else:
            signals = units = _named(rows, {layers} if isinstance(layers, str) else set(layers))
            attention = [node for node in attention if node in signals]
        self._signals, self._attention = ({node.key for node in each} for each in (signals, attention))
        self._described = self._signals | {node.key for node in units}
        self._rows = {
            node.key: node for node in self.graph.nodes if node.key in self._described | self._attention
        }
        self._kept = {
            value.node.key for node in attention for value in _attention_operands(node) if value.node
        }

    @synchronized
    @paused_gc()
    def measure(self, step: int) -> tuple[list[Sample], list[Separation]]:
        """The separations are there if the batch has a class for each input."""
        statistics = RowStatistics(self.batch.labels, None, MOST_INPUTS)

        def observe(value: Value, tensor: Tensor) -> None:
            if value.node and value.node.key in self._described:
                statistics(value, tensor)

        with preserved(self.model, self.batch.objects):
            graph = record(self.model, self.batch, observer=observe, varied=False, keep=self._kept)
        samples, separations = [], []
        for node in self._found_in(graph):
            row, fields = self._rows[node.key], statistics.fields.get(node.outputs[0], {})
            layer = row.name or joined(row.module, row.op)
            names = ["dead", "gate"] if is_gate(row) else ["dead"]
            names += ["angle", "token_angle", "rms"] if node.key in self._signals else []
            if math.prod(row.outputs[0].shape) == self.graph.inputs:  # single numbers have no angle
                names = [name for name in names if name != "angle"]
            logit = _largest_logit(node) if node.key in self._attention else None
            found = {name: fields.get(name) for name in names}
            samples.append(Sample(step=step, layer=layer, attention_logit=logit, **found))
            if node.key in self._signals and statistics.labelled:
                within, between = (fields.get(name, math.nan) for name in ("angle_within", "angle_between"))
                if within is not None and between is not None:
                    separations.append(Separation(step=step, layer=layer, within=within, between=between))
        return samples, separations

    def _found_in(self, graph: Graph) -> list[Node]:
        """A pass may take another path than the first did."""
        nodes: dict[Hashable, Node] = {node.key: node for node in graph.recorded}
        return [nodes[key] for key in self._rows if key in nodes]


def _named(rows: list[Node], names: set[str]) -> list[Node]:
    if missing := names - {row.name for row in rows}:
        raise InputError(f"The model has no row {min(missing)!r}. skipscope.measure lists the rows.")
    return [row for row in rows if row.name in names]


def _attention_operands(node: Node) -> list[Value]:
    """The queries and keys of a fused attention, or the scores of a softmax that weights other signals."""
    if node.op == "scaled_dot_product_attention":
        return [node.arg(0, "query"), node.arg(1, "key")]
    if node.op != "softmax":
        return []
    weights = node.outputs[0]
    while weights.users and (weights.users[0].op in ops.MOVES or "dropout" in weights.users[0].op):
        weights = weights.users[0].outputs[0]
    return node.inputs[:1] if any(user.op in ops.PRODUCTS for user in weights.users) else []


def _largest_logit(node: Node) -> float | None:
    """Of a fused attention, before any mask."""
    operands = node.inputs[:1] if node.op == "softmax" else _attention_operands(node)
    tensors = [value.tensor.float() for value in operands if value.tensor is not None]
    if len(tensors) < len(operands):
        return None
    if node.op == "softmax":
        return float(tensors[0].amax())
    queries, keys = tensors
    if keys.ndim > 3:  # several heads may share their keys
        keys = keys.repeat_interleave(max(queries.shape[-3] // keys.shape[-3], 1), -3)
    scores = queries[0].numel() // queries.shape[-1] * keys.shape[-2]
    count, stride = max(_MOST_SCORES // scores, 1), math.ceil(scores / _MOST_SCORES)
    scale = node.kwargs.get("scale") or queries.shape[-1] ** -0.5
    return float((queries[:count, ..., ::stride, :] @ keys[:count].mT).amax()) * scale

"""Measures a few layers on a fixed batch, again and again as the weights change."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from skipscope._utils.devices import without_autocast
from skipscope._utils.global_state import paused_gc, synchronized
from skipscope.capture import Batch, preserved, record
from skipscope.capture.modules import joined
from skipscope.errors import InputError
from skipscope.graph import Graph, Node, Value, ops
from skipscope.graph.rerun import arguments
from skipscope.graph.topology import is_gate
from skipscope.measurement.angles import MOST_INPUTS
from skipscope.measurement.row_statistics import RowStatistics
from skipscope.measurement.units import has_units
from skipscope.results.records import Sample, Separation

Item = TypeVar("Item")

_MOST_SCORES = 2**20
"""The largest logit of a fused attention comes from as many of the inputs as give this many scores."""


def evenly(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` of them, with the last and, from two on, the first."""
    places = torch.linspace(len(items) - 1, 0, min(count, len(items)), device="cpu").round().long().flip(0)
    return [items[place] for place in places]


class SampledRows:
    """Which operations of a graph are sampled. They are known by their keys, in any later pass."""

    def __init__(self, graph: Graph, layers: int | Sequence[str]) -> None:
        """`layers` names the rows, or says how many to take of the trunk, the activations and attention."""
        rows = [row for row in graph.rows if row.outputs[0].batch] or graph.rows
        attention = [node for node in graph.nodes if _attention_operands(node)]
        if isinstance(layers, int):
            signals = evenly([row for row in rows if row.trunk] or rows, layers)
            units, attention = evenly(list(filter(has_units, rows)), layers), evenly(attention, layers)
        else:
            signals = units = _named(rows, {layers} if isinstance(layers, str) else set(layers))
            attention = [node for node in attention if node in signals]
        self.signals, self.attention = ({node.key for node in each} for each in (signals, attention))
        self.described = self.signals | {node.key for node in units}
        self.names: dict[Hashable, str] = {}
        """In the order of the pass."""
        self._fields: dict[Hashable, list[str]] = {}
        for node in (
            each for each in graph.nodes if each.key in self.described or each.key in self.attention
        ):
            fields = ["dead", "gate"] if is_gate(node) else ["dead"]
            fields += ["token_angle", "rms"] if node.key in self.signals else []
            has_angle = node.key in self.signals and math.prod(node.outputs[0].shape) > graph.inputs > 1
            self._fields.setdefault(node.key, fields + ["angle"] * has_angle)
            self.names.setdefault(node.key, node.name or joined(node.module, node.op))

    def sample(self, step: int, key: Hashable, fields: dict[str, Any], logit: float | None) -> Sample:
        found = {name: fields.get(name) for name in self._fields[key]}
        return Sample(step=step, layer=self.names[key], attention_logit=logit, **found)


class Sampler:
    """One forward pass finds the rows, and each sample takes one more. The model is left as it was."""

    @synchronized
    def __init__(self, model: nn.Module, batch: Batch, layers: int | Sequence[str] = 64) -> None:
        self.model, self.batch = model, batch
        with preserved(model, batch.objects):
            graph = record(model, batch, varied=False)
        self._rows = SampledRows(graph, layers)
        attention = (node for node in graph.nodes if node.key in self._rows.attention)
        self._kept = {
            value.node.key for node in attention for value in _attention_operands(node) if value.node
        }

    @synchronized
    @paused_gc()
    def measure(self, step: int) -> tuple[list[Sample], list[Separation]]:
        """The separations are there if the batch has a class for each input."""
        rows, statistics = self._rows, RowStatistics(self.batch.labels, None, MOST_INPUTS)

        def observe(value: Value, tensor: Tensor) -> None:
            if value.node and value.node.key in rows.described:
                statistics(value, tensor)

        with preserved(self.model, self.batch.objects):
            graph = record(self.model, self.batch, observer=observe, varied=False, keep=self._kept)
        samples, separations = [], []
        for node in (each for each in graph.recorded if each.key in rows.names):
            fields, logit = statistics.fields.get(node.outputs[0], {}), None
            if node.key in rows.attention:
                logit = largest_logit(node.op, *arguments(node, lambda value: value.tensor))
            samples.append(rows.sample(step, node.key, fields, None if logit is None else float(logit)))
            if node.key in rows.signals and statistics.labelled:
                within, between = (fields.get(name, math.nan) for name in ("angle_within", "angle_between"))
                if within is not None and between is not None:
                    layer = rows.names[node.key]
                    separations.append(Separation(step=step, layer=layer, within=within, between=between))
        return samples, separations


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


@torch.no_grad()
def largest_logit(op: str, args: Any, kwargs: Any) -> Tensor | None:
    """From the arguments of a softmax, or of a fused attention before any mask. It stays on their device."""
    if op == "softmax":
        scores = args[0] if args else kwargs["input"]
        return None if scores is None else scores.amax()
    queries, keys = (*args, *(kwargs[name] for name in ("query", "key")[len(args) :]))[:2]
    if queries is None or keys is None:
        return None
    scores = queries[0].numel() // queries.shape[-1] * keys.shape[-2]
    count, stride = max(_MOST_SCORES // scores, 1), math.ceil(scores / _MOST_SCORES)
    queries, keys = queries[:count, ..., ::stride, :].float(), keys[:count].float()
    if keys.ndim > 3:  # several heads may share their keys
        queries, keys = queries.unflatten(-3, (keys.shape[-3], -1)), keys.unsqueeze(-3)
    with without_autocast(queries.device):
        return (queries @ keys.mT).amax() * (kwargs.get("scale") or queries.shape[-1] ** -0.5)

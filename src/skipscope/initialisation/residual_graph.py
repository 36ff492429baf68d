"""Reads a graph as a main path with branches: what carries the signal, and what only adds to it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import torch
from torch import Tensor

from skipscope.graph import Graph, Node, Value, ops
from skipscope.graph.elementwise import carries_signal
from skipscope.graph.merges import FusedGraph, Merge
from skipscope.graph.rerun import rerun_move
from skipscope.initialisation.operating_point import is_linear
from skipscope.initialisation.recurrent_init import recurrences_in
from skipscope.initialisation.writable_layers import WritableLayer, layer_at, offset_at

_WEAK_SKIP = 0.95
"""A skip with less gain than this loses over 99% of the signal in a hundred blocks."""


@dataclass(frozen=True)
class Origin:
    """The layer that a signal comes from, and the merges since then."""

    layer: WritableLayer
    merges: tuple[Merge, ...]
    channels: Tensor | None
    """Which of the layer's channels, where a fused projection is split. None for all."""


class ResidualGraph:
    """A graph as layers, merges and other nodes, each under the values that it makes.

    With `reroute`, the main path leaves any skip that shrinks the signal, as in (x + f(x)) / √2, and runs
    through the branch instead.
    """

    def __init__(self, graph: Graph, locked: Collection[str], *, reroute: bool = False) -> None:
        self.output, self.rerouted = graph.output, False
        self.recorded = graph.recorded or graph.nodes
        nodes = [node for node in graph.nodes if carries_signal(node.outputs[0])]
        layers = {node: layer for node in nodes if (layer := layer_at(node, locked))}
        biases = {layer.node for node, layer in layers.items() if layer.node is not node}
        self.layers = list(layers.values())
        self.offsets = [
            offset for node in nodes if node not in biases and (offset := offset_at(node, locked))
        ]
        self.recurrences = recurrences_in(nodes, locked)
        self._fused = FusedGraph(graph, left_out=biases)
        self.steps: dict[Value, WritableLayer | Merge | Node] = {}
        for part in self._fused.parts:
            if isinstance(part, Merge):
                merge = _as_gated_unit(part)
                if reroute and merge.is_skip and _has_weak_skip(merge):
                    merge, self.rerouted = _through_branch(merge), True
                self.steps[merge.chain.output] = merge
            elif part in layers:
                self.steps[layers[part].output] = layers[part]
            else:
                self.steps.update(dict.fromkeys(part.outputs, part))
        self.main = {self.output}
        """The values that carry the signal when every branch is zero."""
        for value in reversed(self.steps):
            if value in self.main:
                self.main.update(self.parents(value))

    def parents(self, value: Value) -> list[Value]:
        """The signals that pass on into `value`."""
        step = self.steps.get(value)
        if isinstance(step, WritableLayer):
            return [step.input]
        if isinstance(step, Merge):
            return [step.main_input, *step.parallel_inputs]
        if step is None:
            return []
        attention = self.attention(step)
        return [attention[2]] if attention else list(filter(carries_signal, step.inputs))

    def attention(self, node: Node) -> list[Value] | None:
        """The queries, keys and values, if `node` is attention or its last product."""
        if node.op == "scaled_dot_product_attention":
            return node.inputs[:3]
        if node.op not in ops.PRODUCTS or len(node.inputs) != 2:
            return None
        value, softmax = node.inputs[0], False
        while (step := self.steps.get(value)) and not isinstance(step, WritableLayer):
            if isinstance(step, Node) and step.op in ops.PRODUCTS:
                return [*step.inputs[-2:], node.inputs[1]] if softmax else None
            softmax |= isinstance(step, Node) and step.op == "softmax"
            value = step.main_input if isinstance(step, Merge) else step.inputs[0]
        return None

    def origin(self, value: Value, after: Value | None = None) -> Origin | None:
        """The nearest layer before `value`, provided that it is not also before `after`."""
        path: list[Value] = []
        while not isinstance(step := self.steps.get(value), WritableLayer):
            parents = self.parents(value)
            if len(parents) != 1 or (after is not None and not self._fused.extends(parents[0], after)):
                return None
            path.insert(0, value)
            value = parents[0]
        merges = tuple(merge for value in path if isinstance(merge := self.steps[value], Merge))
        return Origin(step, merges, self._channels(step, path))

    def _channels(self, layer: WritableLayer, path: list[Value]) -> Tensor | None:
        """Send the channels' indices along `path`, to see which of them arrive."""
        if all(prod(value.shape) >= prod(layer.output.shape) for value in path):
            return None
        indices = torch.arange(layer.width).view(-1, *[1] * (-layer.axis - 1)).expand(layer.output.shape)
        for value in path:
            if isinstance(node := self.steps[value], Node):
                if node.op not in ops.VIEWS | ops.RESHAPES or len(node.inputs) > 1 or node.op.endswith("_as"):
                    break
                indices = rerun_move(node, indices, value)
        channels = indices.flatten().bincount().nonzero().flatten()
        return channels if len(channels) < layer.width else None


def _as_gated_unit(merge: Merge) -> Merge:
    """A product such as a·silu(b) has one source that it scales, and one that is its gate."""
    if len(merge.parallel_inputs) != 1 or merge.branches:
        return merge
    one, sources = torch.ones(1, dtype=torch.float64), (merge.main_input, *merge.parallel_inputs)
    for content, gate in (sources, sources[::-1]):
        gated = replace(merge, main_input=content, branches=(gate,), parallel_inputs=())
        if is_linear(partial(gated, others={gate: one})) and gated(0 * one, {gate: one}) == 0:
            return gated
    return merge


def _has_weak_skip(merge: Merge) -> bool:
    """The slope is taken at large inputs, where an activation after the sum is as good as linear."""
    return bool(merge(torch.tensor([4.0, 5.0], dtype=torch.float64)).diff() < _WEAK_SKIP)


def _through_branch(merge: Merge) -> Merge:
    """The same merge, with the branch that has most effect on it as its main input."""
    points = torch.tensor([-1.0, 1.0], dtype=torch.float64)
    content = max(merge.branches, key=lambda each: merge(0 * points, {each: points}).diff().abs().item())
    others = tuple(each for each in merge.branches if each is not content)
    return replace(merge, main_input=content, branches=others, is_skip=False, weak_skips=(merge.main_input,))

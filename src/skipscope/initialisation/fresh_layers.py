"""Decides which parameters a repair may replace: those that are shown never to have been trained."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from torch import Tensor

from skipscope.graph import Graph, Node, Value, ops
from skipscope.graph.nodes import ancestors
from skipscope.graph.trained import structure
from skipscope.initialisation.initial_values import (
    SMALLEST_SIZES,
    Pattern,
    initial_pattern,
    is_rounded_to_half,
)
from skipscope.initialisation.replayed_draws import are_initial_draws
from skipscope.measurement.angles import root_mean_square as rms

_PROOF = 16
"""The bits of evidence that rule out chance."""
_LAYER_PROOF = 12
"""With so many, one parameter speaks for the others of its layer, which are trained along with it."""
_HINT = 4
"""With fewer, a head could as well be trained."""
_SMALL_HEAD = 100
"""In fewer numbers, training leaves no structure that could be seen."""
_OVERSIZED_GAIN = 3
"""A head's standard deviation times √fan_in. He's initialisation has 1.4."""


@dataclass(frozen=True)
class Freshness:
    """What is known of a model's parameters."""

    kept: frozenset[str]
    """The names of those that may be trained, and of all that feed them."""
    doubtful: str | None
    """The last layer's parameter that is not shown to be fresh."""
    is_certain: bool
    """All layers are fresh, and the head by exact evidence of its own."""
    unproven_head: str | None
    """The weight of a head that passes for fresh only because it is too small to show anything."""
    bits: dict[int, float]
    """The evidence for each parameter that was recognised, by its id."""


@dataclass(eq=False)
class _Layer:
    """An operation that applies parameters to a signal."""

    node: Node
    tensors: dict[str, Tensor]
    patterns: dict[str, Pattern]
    is_fresh: bool = False

    @property
    def name(self) -> str:
        """That of its largest parameter."""
        return max(self.tensors, key=lambda name: self.tensors[name].numel())

    @property
    def size(self) -> int:
        return sum(each.numel() for each in self.tensors.values())

    @property
    def unknown(self) -> list[Tensor]:
        return [tensor for name, tensor in self.tensors.items() if name not in self.patterns]

    @property
    def bits(self) -> float:
        return _bits(self.patterns.values())

    @property
    def trainable_patterns(self) -> dict[str, Pattern]:
        """A frozen parameter would keep its pattern in any case."""
        return {name: each for name, each in self.patterns.items() if self.tensors[name].requires_grad}

    @property
    def is_exact(self) -> bool:
        """It is known by more than its range."""
        return self.is_proven or all(each.kind != "bounded" for each in self.patterns.values())

    @property
    def looks_trained(self) -> bool:
        """Also if one tensor has lost the pattern that another of its shape has, as in stacked cells."""
        shapes = {self.tensors[name].shape for name, each in self.patterns.items() if each.kind != "constant"}
        return any(each.shape in shapes or structure(each) == "trained" for each in self.unknown)

    @property
    def is_proven(self) -> bool:
        """By its trainable parameters, which speak for the others."""
        return _bits(self.trainable_patterns.values()) >= _LAYER_PROOF and not self.looks_trained

    @property
    def has_matrix(self) -> bool:
        return any(each.ndim > 1 for each in self.tensors.values())

    @property
    def has_constants(self) -> bool:
        constants = (each for each in self.trainable_patterns.values() if each.kind == "constant")
        return _bits(constants) >= _LAYER_PROOF


def _bits(patterns: Iterable[Pattern]) -> float:
    return sum(each.bits for each in patterns)


def freshness(graph: Graph, parameters: Sequence[Tensor]) -> Freshness:
    """By each layer's patterns or, where these leave a doubt, by drawing all the `parameters` again."""
    found = _by_patterns(graph)
    if found.is_certain or not are_initial_draws(parameters):
        return found
    # Half precision may have rounded away a little training, so the mean output is still worth keeping.
    is_certain = all(each.element_size() > 2 for each in parameters)
    return replace(found, kept=frozenset(), doubtful=None, is_certain=is_certain, unproven_head=None)


def _by_patterns(graph: Graph) -> Freshness:
    """A trained layer is of no use once the layers that feed it have changed, so these are kept with it."""
    layers = _layers(graph)
    _mark_fresh(layers)
    _accept_weights_between_constants(layers)
    fresh = {name for layer in layers if layer.is_fresh for name in layer.tensors}
    others = [layer for layer in layers if not fresh.issuperset(layer.tensors)]
    doubtful = [layer for layer in others if not _is_incidental(layer, is_last=layer is layers[-1])]
    feeding = ancestors(value for layer in doubtful for value in layer.node.inputs)
    kept = {name for value in feeding for name in value.parameters}
    kept |= {name for layer in others for name in layer.tensors}

    free = [layer for layer in layers if kept.isdisjoint(layer.tensors)]
    if not _are_replaceable(free, doubtful, graph.output):
        kept = {name for layer in layers for name in layer.tensors}
        doubtful = doubtful or layers

    # A head is often trained alone, and then only its own numbers tell.
    heads = [layer for layer in layers if layer.has_matrix][-1:]
    return Freshness(
        kept=frozenset(kept),
        doubtful=doubtful[-1].name if doubtful else None,
        is_certain=not doubtful and all(head.is_exact and head.bits >= _PROOF / 2 for head in heads),
        unproven_head=next(
            (each.name for each in heads if each.bits < _HINT and each.size < _SMALL_HEAD), None
        ),
        bits={
            id(layer.tensors[name]): each.bits for layer in layers for name, each in layer.patterns.items()
        },
    )


def _layers(graph: Graph) -> list[_Layer]:
    """In execution order, with those of other outputs."""
    nodes = graph.recorded or graph.nodes
    read = (value for node in nodes for value in node.inputs)
    tensors = {each.parameter: each.tensor for each in read if each.parameter and each.tensor is not None}
    is_rounded = any(map(is_rounded_to_half, tensors.values()))
    found: dict[str, Pattern | None] = {}
    layers = []
    for node in nodes:
        own = {name: tensors[name] for value in node.inputs for name in sorted(value.parameters)}
        if not own or not any(value.varies for value in node.inputs):
            continue
        for name in own.keys() - found.keys():
            found[name] = pattern = initial_pattern(own[name], list(own.values()))
            if pattern and pattern.kind == "constant" and is_rounded and own[name].any():
                found[name] = Pattern("constant", 0)  # half precision rounds a small update of 1 away
        layers.append(_Layer(node, own, {name: pattern for name in own if (pattern := found[name])}))
    return layers


def _mark_fresh(layers: list[_Layer]) -> None:
    """By each layer's own patterns or, where these prove little, by its likeness to the last of its kind."""
    latest: dict[bool, _Layer] = {}
    for before, layer in zip([None, *layers], layers, strict=False):
        alike = latest.get(layer.has_matrix)
        if layer.bits >= _LAYER_PROOF:
            layer.is_fresh = layer.is_proven or not layer.unknown
        elif alike and alike.is_fresh:
            layer.is_fresh = _is_like(layer, alike)
            if layer.is_fresh and layer.trainable_patterns:
                continue  # its kinds may be chance, so the next layer is compared with the same one
        else:
            layer.is_fresh = not layer.unknown and (before is None or before.is_fresh)
        latest[layer.has_matrix] = layer


def _is_like(layer: _Layer, before: _Layer) -> bool:
    """Whether a layer has the patterns of an earlier, fresh one, as far as its size lets them show."""
    earlier = {tensor.ndim > 1: before.patterns.get(name) for name, tensor in before.tensors.items()}

    def agrees(name: str, tensor: Tensor) -> bool:
        is_matrix, pattern = tensor.ndim > 1, layer.patterns.get(name)
        if is_matrix not in earlier:
            return pattern is not None
        expected = earlier[is_matrix]
        if pattern and (pattern.bits >= _LAYER_PROOF / 2 or (expected and expected.kind == pattern.kind)):
            return True
        if not before.trainable_patterns:
            return False
        if tensor.numel() < SMALLEST_SIZES.get(expected.kind if expected else "normal", 0):
            return True
        # Both weights may come from another generator.
        return not expected and is_matrix and bool(layer.trainable_patterns) and not layer.looks_trained

    return all(agrees(name, tensor) for name, tensor in layer.tensors.items())


def _accept_weights_between_constants(layers: list[_Layer]) -> None:
    """Weights from another generator, with no biases, are fresh if the norms on either side of them are.

    A head has no norm after it. It is accepted only if all the model's weights come from another generator.
    A first layer has none before it. It is accepted along with the others, unless it is an embedding, since
    these are often pretrained on their own.
    """
    has_draws = any(each.kind != "constant" for layer in layers for each in layer.patterns.values())

    def is_bare(layer: _Layer) -> bool:
        return not layer.is_fresh and all(each.ndim > 1 for each in layer.tensors.values())

    runs = [list(run) for _, run in groupby(layers, is_bare)]
    for before, run, after in zip(runs, runs[1:], [*runs[2:], None], strict=False):
        is_closed = after[0].has_constants if after else not has_draws
        if is_bare(run[0]) and before[-1].is_fresh and before[-1].has_constants and is_closed:
            for layer in run:
                layer.is_fresh = not layer.looks_trained
    if len(runs) > 2 and len(runs[0]) == 1 and is_bare(first := layers[0]) and first.node.op != "embedding":
        first.is_fresh = layers[1].has_constants and runs[2][0].is_fresh and not first.looks_trained


def _is_incidental(layer: _Layer, is_last: bool) -> bool:
    """A lone gain or offset is often set by a formula, and says nothing of the layers before it.

    At the output it may be all that was trained, unless it is a temperature.
    """
    is_temperature = layer.node.op != "add" and all(each.numel() == 1 for each in layer.tensors.values())
    return layer.node.op in ops.ELEMENTWISE | {"cat"} and (is_temperature or not is_last)


def _are_replaceable(free: list[_Layer], doubtful: list[_Layer], output: Value) -> bool:
    """Whether the layers that seem fresh are so beyond chance, and the others have no need of them."""
    trainable = {name: each for layer in free for name, each in layer.trainable_patterns.items()}
    if _bits(trainable.values()) < _PROOF:
        return False
    if not doubtful:
        return True
    mixing = {layer.node: layer for layer in free if layer.has_matrix}
    if not all(layer.is_exact for layer in mixing.values()):
        return False
    # A network may have been trained to suit a fixed head. Only one that is far too large is worth the risk.
    weights = [each for layer in mixing.values() for each in layer.tensors.values() if each.ndim > 1]
    if len(weights) == 1 and rms(weights[0]) * math.sqrt(weights[0][0].numel()) < _OVERSIZED_GAIN:
        return False
    # If a trained layer reaches the output past them, as beside an adapter, the model works as it is.
    reached = {value.node for value in ancestors([output], stop=lambda value: value.node in mixing)}
    return not any(layer.node in reached for layer in doubtful)

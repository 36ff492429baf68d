"""Decides what each layer's output should be like. It changes nothing."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from skipscope.graph import Node, Value
from skipscope.graph.elementwise import Function
from skipscope.graph.layers import dropout, norm, uses_batch_statistics
from skipscope.graph.merges import Merge
from skipscope.initialisation.branch_targets import branch_targets
from skipscope.initialisation.buffers import momentum
from skipscope.initialisation.operating_point import (
    HEAD_STD,
    STEM_STD,
    Constraints,
    OperatingPoint,
    compose,
    head_target,
    is_linear,
    operating_point,
)
from skipscope.initialisation.recurrent_init import Recurrence
from skipscope.initialisation.residual_graph import ResidualGraph
from skipscope.initialisation.writable_layers import Offset, WritableLayer

_SELF_ATTENTION_STD = 2.0  # equal queries and keys of this size make a token attend mostly to itself
_FEW_ACTIVATIONS = 3  # so many ReLUs need no special operating point
_USUAL_DEPTH = 6  # that for which customary rates are right
_FEW_NORMALISED = 3  # so many spectrally normalised layers bear customary rates
_ENLARGED = "large weights before a norm keep each step of a deep stack small"


@dataclass(frozen=True)
class Target:
    """What some of a layer's channels should output, and why."""

    point: OperatingPoint = field(default_factory=OperatingPoint)
    reason: str = "keeps the signal centred and at a steady scale"
    channels: Tensor | None = None
    shared_with: Node | None = None
    """Targets with the same node here get the same weights."""


@dataclass
class LayerPlan:
    """All that is decided about one layer."""

    target: Target = field(default_factory=Target)
    parts: list[Target] = field(default_factory=list)
    """Other targets for slices of a fused projection."""
    main: bool = False
    """The layer is on the main path, and is not the head."""
    head: bool = False
    previous: WritableLayer | None = None
    """The linear layer before it on the main path."""
    reads_pairs: bool = False
    enlargement: float = 1.0
    """A factor on a weight whose scale the model divides out again."""


@dataclass(frozen=True)
class RepairPlan:
    """A plan for each layer, in execution order."""

    layers: dict[WritableLayer, LayerPlan]
    offsets: list[Offset]
    recurrences: list[Recurrence]
    noise: float
    """The variance that dropout adds along the main path, relative to the signal's."""
    rerouted: bool
    """The main path runs beside weak skips, and has to keep each feature where they put it."""
    nodes: list[Node]
    """All operations of the pass."""


@dataclass(frozen=True)
class Segment:
    """The main path from one value to the next layer, or to the output."""

    activations: tuple[Merge, ...] = ()
    end: WritableLayer | None = None
    concatenated: bool = False


def plan(graph: ResidualGraph) -> RepairPlan:
    """Plan a nearly linear main path of unit gain, and branches that add a small fraction to it."""
    return _Planner(graph).run()


class _Planner:
    def __init__(self, graph: ResidualGraph) -> None:
        self.graph = graph
        self.layers = {layer: LayerPlan(main=layer.output in graph.main) for layer in graph.layers}
        self.merges = [step for step in graph.steps.values() if isinstance(step, Merge)]
        self.functions: dict[Merge, Function] = {merge: merge for merge in self.merges}
        self.points: dict[object, OperatingPoint] = {}

    def run(self) -> RepairPlan:
        of_branches = self._branch_targets()
        self._keep_scales(self.layers)
        ahead = self._segments()
        main = [layer for layer, layer_plan in self.layers.items() if layer_plan.main]
        depth = sum(bool(ahead[layer.output].activations) for layer in main)
        for layer in main:
            if layer.kind != "norm":
                self._plan_segment(layer, ahead, depth)
        self._enlarge_normalised_weights(main)
        self._find_pair_readers()
        scales = self._keep_scales(
            {layer for layer, each in self.layers.items() if not each.main and not each.head}
        )
        for merge, layer, target in of_branches:
            scale = scales.get(merge.main_input, 1.0) if merge.is_skip and not target.point.mean else 1.0
            self._assign(layer, replace(target, point=replace(target.point, std=target.point.std * scale)))
        self._plan_attention()
        rates = [
            found.rate
            for merge in self.merges
            if merge.chain.output in self.graph.main and not merge.is_skip
            for node in merge.chain.nodes
            if (found := dropout(node))
        ]
        noise = sum(rate / (1 - rate) for rate in rates if rate < 1)
        graph = self.graph
        return RepairPlan(
            self.layers, graph.offsets, graph.recurrences, noise, graph.rerouted, graph.recorded
        )

    def _assign(self, layer: WritableLayer, target: Target) -> None:
        if target.channels is None:
            self.layers[layer].target = target
        else:
            self.layers[layer].parts.append(target)

    def _branch_targets(self) -> list[tuple[Merge, WritableLayer, Target]]:
        """Targets for the last layer of each branch and gate. A gated unit inside a branch needs none."""
        merges = [
            merge
            for merge in self.merges
            if merge.branches and (merge.is_skip or merge.chain.output in self.graph.main)
        ]
        counts = Counter(merge.is_skip for merge in merges)
        solved: dict[object, list[OperatingPoint]] = {}
        targets = []
        for merge in merges:
            after, count = merge.main_input if merge.is_skip else None, counts[merge.is_skip]
            origins = {each: found for each in merge.branches if (found := self.graph.origin(each, after))}
            paths = {each: compose(list(origin.merges)) for each, origin in origins.items()}
            roles = [merge.chain.sources.index(each) for each in (merge.main_input, *origins)]
            chain_keys = [each.chain.cache_key for origin in origins.values() for each in origin.merges]
            key = (merge.chain.cache_key, count, *roles, *chain_keys)
            if key not in solved:
                solved[key] = list(branch_targets(merge, paths, count).values())
            held = {}
            for (branch, origin), point in zip(origins.items(), solved[key], strict=True):
                held[branch] = paths[branch](torch.tensor([point.mean], dtype=torch.float64))
                targets.append(
                    (merge, origin.layer, Target(point, _branch_reason(point, count), origin.channels))
                )
            self.functions[merge] = partial(merge, others=held)
        return targets

    def _segments(self) -> dict[Value, Segment]:
        ahead = {self.graph.output: Segment()}
        linear: dict[str, bool] = {}
        for value, step in reversed(self.graph.steps.items()):
            if value not in ahead:
                continue
            segment = Segment(end=step) if isinstance(step, WritableLayer) else ahead[value]
            if isinstance(step, Merge):
                if step.chain.cache_key not in linear:
                    linear[step.chain.cache_key] = is_linear(self.functions[step])
                if not linear[step.chain.cache_key]:
                    segment = replace(segment, activations=(step, *segment.activations))
            elif isinstance(step, Node) and step.op == "cat":
                segment = replace(segment, concatenated=True)
            for parent in self.graph.parents(value):
                ahead.setdefault(parent, segment)
        return ahead

    def _plan_segment(self, first: WritableLayer, ahead: dict[Value, Segment], depth: int) -> None:
        """Set the targets of a linear layer, and of the norms before the next, to suit their activations."""
        layers = [first]
        while (reader := ahead[layers[-1].output].end) and reader.kind == "norm":
            layers.append(reader)
        active = [layer for layer in layers if ahead[layer.output].activations]
        if reader is None and layers == [first] and first.kind == "linear":
            function = compose([self.functions[merge] for merge in ahead[first.output].activations])
            point = head_target(function) if first.bias else OperatingPoint(0, HEAD_STD)
            reason = "the head: small outputs start the loss near that of a uniform guess"
            reason += ", and the bias keeps their gradient" if point.mean else ""
            self.layers[first] = replace(
                self.layers[first], target=Target(point, reason), main=False, head=True
            )
            return
        if reader:
            self.layers[reader].previous = first
        if len(active) == 1 and (reader is None or ahead[reader.output].end is None):
            depth = 1  # the head is better off with many strong features than with a linear last activation
        joined = first.width % 2 == 0 and any(ahead[layer.output].concatenated for layer in layers)
        paired = reader and first.kind == "linear" and (reader.in_width == first.width or joined)
        mirror = bool(reader and paired and len(active) == 1 and first.pairs_up[1] and reader.pairs_up[0])
        for layer in active:
            segment = ahead[layer.output]
            constraints = Constraints(
                shift=layer.bias is not None,
                scale=layer.weight is not None and layer.weight.scalable,
                mirror=mirror and (depth > 1 or len(segment.activations) > 1),
                cancel=self._cancels(segment.end, ahead) or (reader is not None and not paired),
                centred=segment.end is not None and uses_batch_statistics(segment.end.node),
            )
            strong = depth == 1 and self.layers[layer].previous
            scale = 1.0 if strong else self.layers[layer].target.point.std
            key = (constraints, depth, scale, *(merge.chain.cache_key for merge in segment.activations))
            if key not in self.points:
                function = compose([self.functions[merge] for merge in segment.activations])
                self.points[key] = operating_point(function, depth, constraints, scale)
            point = self.points[key]
            self.layers[layer].target = Target(point, _stack_reason(point, depth))
            if point.mirrored and layer is not first:
                before_norm = replace(self.layers[first].target.point, mirrored=True)
                self.layers[first].target = Target(before_norm, _stack_reason(point, depth))
        if len(layers) > 1 and first not in active:
            self._enlarge_before_norm(first, layers[1].node, depth)

    def _enlarge_before_norm(self, layer: WritableLayer, normalising: Node, depth: int) -> None:
        """A norm undoes the scale of the weights before it, and their effective rate falls as its square.

        The layers that read their whole kernel keep theirs, since they have the most to learn.
        """
        layer_plan, found = self.layers[layer], norm(normalising)
        if not found or layer_plan.previous is None or layer.strided:
            return
        if found.running_var and not momentum(normalising):
            return  # its statistics are fixed
        if (factor := math.sqrt(depth / _USUAL_DEPTH)) > 1:
            point = layer_plan.target.point
            layer_plan.target = Target(
                replace(point, std=factor * point.std), f"{layer_plan.target.reason}; {_ENLARGED}"
            )

    def _enlarge_normalised_weights(self, main: list[WritableLayer]) -> None:
        """Under spectral normalisation, a step that stretches one direction shrinks all the others.

        Over a stack these losses multiply, so each step has to be smaller in proportion to the depth.
        """
        normalised = [layer for layer in main if layer.weight and not layer.weight.scalable]
        for layer in normalised if len(normalised) > _FEW_NORMALISED else ():
            layer_plan = self.layers[layer]
            layer_plan.enlargement = len(normalised) / _FEW_NORMALISED
            layer_plan.target = replace(layer_plan.target, reason=f"{layer_plan.target.reason}; {_ENLARGED}")

    def _find_pair_readers(self) -> None:
        """A layer reads pairs if all that reaches it comes from mirrored layers."""
        paired: set[Value] = set()
        for value, step in self.graph.steps.items():
            parents = self.graph.parents(value)
            arrives = bool(parents) and paired.issuperset(parents)
            if isinstance(step, WritableLayer) and step.kind == "linear":
                layer_plan = self.layers[step]
                layer_plan.reads_pairs = arrives and layer_plan.main and step.pairs_up[0]
                arrives = layer_plan.target.point.mirrored
            if arrives:
                paired.add(value)

    @staticmethod
    def _cancels(layer: WritableLayer | None, ahead: dict[Value, Segment]) -> bool:
        """Whether an offset that reaches `layer` is taken out before the next activation."""
        if layer is None or layer.bias:
            return True
        segment = ahead[layer.output]
        following = [layer] if segment.activations or segment.end is None else [layer, segment.end]
        return any(each.node.op in ("batch_norm", "instance_norm") for each in following)

    def _keep_scales(self, layers: Collection[WritableLayer]) -> dict[Value, float]:
        """Have `layers` keep the scale of their inputs, and return the scale of every value."""
        scales: dict[Value, float] = {}
        for value, step in self.graph.steps.items():
            scales[value] = max(
                (scales.get(each, STEM_STD) for each in self.graph.parents(value)), default=STEM_STD
            )
            if isinstance(step, Merge) and step.normalises:
                scales[value] = 1.0
            if isinstance(step, WritableLayer):
                if step in layers and step.kind != "norm" and not _meets_running_statistics(value):
                    self.layers[step].target = Target(OperatingPoint(0, scales[value]))
                scales[value] = self.layers[step].target.point.std
        return scales

    def _plan_attention(self) -> None:
        """Attention with no skip around it averages the tokens away, unless each attends to itself."""
        reason = "attention with no skip around it: equal queries and keys keep the tokens apart"
        for value, step in self.graph.steps.items():
            if value in self.graph.main and isinstance(step, Node):
                for origin in map(self.graph.origin, (self.graph.attention(step) or [])[:2]):
                    if origin and (origin.channels is not None or not self.layers[origin.layer].main):
                        self._assign(
                            origin.layer,
                            Target(OperatingPoint(0, _SELF_ATTENTION_STD), reason, origin.channels, step),
                        )


def _meets_running_statistics(value: Value) -> bool:
    """BatchNorm in eval mode does the same as in train mode only to a signal of variance 1."""
    return any(user.op == "batch_norm" and not uses_batch_statistics(user) for user in value.users)


def _branch_reason(point: OperatingPoint, count: int) -> str:
    if point.mean:
        return f"one of {count} gates, each set to let the signal pass almost unchanged"
    return f"ends one of {count} branches, which together add less than the signal that they are added to"


def _stack_reason(point: OperatingPoint, depth: int) -> str:
    if point.mirrored:
        return f"pairs of opposite units pass the signal through {depth} activations as a linear map would"
    if not point.mean and depth <= _FEW_ACTIVATIONS:
        return Target.reason
    return f"keeps the activation on a nearly linear part of its curve, as a stack of {depth} needs"

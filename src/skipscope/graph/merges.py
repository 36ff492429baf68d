"""Finds skip connections: where signals merge, which is the main input, and which are branches."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from skipscope.graph.elementwise import ElementwiseChain, carries_signal, fuse
from skipscope.graph.layers import weight_layer
from skipscope.graph.nodes import Graph, Node, Value


@dataclass(frozen=True, eq=False)
class Merge:
    """An elementwise chain, and the role of each of its sources. An activation has only a main input."""

    chain: ElementwiseChain
    main_input: Value
    """The signal that should come through: the skip of a residual sum, the content of a gated unit."""
    branches: tuple[Value, ...] = ()
    """Residual branches and gates."""
    parallel_inputs: tuple[Value, ...] = ()
    """Other paths that are added to the main input, and are not computed from it."""
    is_skip: bool = False
    """The branches are computed from the main input."""
    weak_skips: tuple[Value, ...] = ()
    """A skip that is too weak to be the main input."""

    @property
    def normalises(self) -> bool:
        """Whether it is a norm written by hand: the main input, divided by a statistic of its own size."""
        others = [each for each in self.chain.sources if each is not self.main_input]
        return not self.branches and not self.parallel_inputs and not all(map(self._is_mean, others))

    def __call__(
        self, x: Tensor, others: Mapping[Value, Tensor] | None = None, output: Value | None = None
    ) -> Tensor:
        """The result for the main input `x`. A source that is not given is 0, or 1 if it measures size."""
        given = {self.main_input: x, **(others or {})}
        for source in self.chain.sources:
            zero = source in self.branches + self.parallel_inputs + self.weak_skips or self._is_mean(source)
            given.setdefault(source, x.new_tensor(0.0 if zero else 1.0))
        return self.chain(dict(zip(given, torch.broadcast_tensors(*given.values()), strict=True)), output)

    def _is_mean(self, value: Value) -> bool:
        return value.node is not None and value.node.op == "mean" and value.node.inputs[0] is self.main_input


class FusedGraph:
    """A graph's signals as merges and other nodes, in execution order, without the nodes `left_out`."""

    def __init__(self, graph: Graph, left_out: Collection[Node] = ()) -> None:
        # A set of bits for each value: one for each weight layer before it, and two for each model input.
        self._ancestors = {value: 0b11 << 2 * index for index, value in enumerate(graph.sources)}
        bit = 1 << 2 * len(graph.sources)
        for node in graph.nodes:
            ancestors = 0
            for value in node.inputs:
                ancestors |= self._ancestors.get(value, 0)
            if node.outputs[0].signal and weight_layer(node):
                ancestors, bit = ancestors | bit, bit << 1
            self._ancestors.update(dict.fromkeys(node.outputs, ancestors))
        self.parts: list[Merge | Node] = []
        nodes = [node for node in graph.nodes if carries_signal(node.outputs[0]) and node not in left_out]
        for part in fuse(nodes):
            if isinstance(part, Node):
                self.parts.append(part)
                for made in part.outputs:  # the parts of a decomposed operator are new
                    self._ancestors.setdefault(made, self._ancestors.get(part.inputs[0], 0))
            elif part.sources:
                self.parts.append(self._merge(part))

    def extends(self, value: Value, base: Value) -> bool:
        """Whether `value` is made from `base` by further layers. `base` may have a projection of its own."""
        ours, theirs = self._ancestors.get(value, 0), self._ancestors.get(base, 0)
        missing = (theirs & ~ours).bit_count()
        return missing <= 1 and (ours & ~theirs).bit_count() > missing

    def _merge(self, chain: ElementwiseChain) -> Merge:
        """The main input is the largest source and, among equals, the one after the fewest layers."""
        main = min(
            chain.sources, key=lambda each: (-prod(each.shape), self._ancestors.get(each, 0).bit_count())
        )
        others = [each for each in chain.sources if each is not main]
        branches = tuple(each for each in others if self.extends(each, main))
        parallel = tuple(
            each for each in others if each not in branches and prod(each.shape) == prod(main.shape)
        )
        return Merge(chain, main, branches, parallel, is_skip=bool(branches))

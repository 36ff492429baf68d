"""Fuses elementwise operations into functions that can be evaluated on numbers.

An activation, a residual sum and a gate are all such functions. What one does is found by calling it, so
it does not matter how the model writes it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from skipscope.graph import ops
from skipscope.graph.layers import DROPOUTS
from skipscope.graph.nodes import Node, Value
from skipscope.graph.rerun import arguments, rerun

Function = Callable[[Tensor], Tensor]

_IDENTITIES = ops.COPIES | DROPOUTS


def carries_signal(value: Value) -> bool:
    """Whether a value is a signal, or a comparison made from one."""
    return value.signal or value.weighted


def as_function(node: Node, operands: Mapping[Value, Function | float | None]) -> Function:
    """An elementwise node as a function of one variable. Each operand is a function of it, or a number."""

    def function(points: Tensor) -> Tensor:
        def operand(value: Value) -> Tensor:
            given = operands[value]
            tensor = given(points) if callable(given) else points.new_full((1,), given or 0)
            return tensor.bool() if value.dtype == torch.bool else tensor

        return rerun(node, operand)[0].double()

    return function


def inner_steps(nodes: list[Node]) -> set[Node]:
    """All but the last step of each elementwise function of one signal, such as a GELU written by hand."""
    source: dict[Node, Value] = {}
    for node in nodes:
        if node.op in ops.ELEMENTWISE:
            varying = [value for value in node.inputs if value.varies]
            roots = {source.get(value.node, value) if value.node else value for value in varying}
            if len(roots) == 1:
                source[node] = roots.pop()
    return {node for node in source if all(user in source for user in node.outputs[0].users)}


@dataclass(frozen=True, eq=False)
class ElementwiseChain:
    """Elementwise operations with one result."""

    nodes: tuple[Node, ...]

    @property
    def output(self) -> Value:
        return self.nodes[-1].outputs[0]

    @cached_property
    def sources(self) -> list[Value]:
        """The signals that it is a function of."""
        made = {node.outputs[0] for node in self.nodes}
        read = (value for node in self.nodes for value in node.inputs)
        return list(dict.fromkeys(value for value in read if carries_signal(value) and value not in made))

    @cached_property
    def cache_key(self) -> str:
        """Equal for chains that are the same function of their sources."""
        names = [*self.sources, *(node.outputs[0] for node in self.nodes)]

        def name(value: Value) -> str | float:
            return f"x{names.index(value)}" if value in names else _mean(value).item()

        return repr([(node.op, arguments(node, name)) for node in self.nodes])

    def __call__(self, given: Mapping[Value, Tensor], output: Value | None = None) -> Tensor:
        """The result, or an inner `output`, for float64 sources of one shape.

        An inner value that is given is held fixed. A constant tensor counts as its mean.
        """
        known = dict(given)
        shape = known[self.sources[0]].shape

        def operand(value: Value) -> Tensor:
            return known[value] if value in known else _mean(value).expand(shape)

        for node in self.nodes:
            if node.op in _IDENTITIES:
                result = operand(node.inputs[0]).double()
            elif node.op == "prelu":
                result = F.leaky_relu(operand(node.inputs[0]), _mean(node.inputs[1]).item())
            else:
                (result,) = rerun(node, operand)
            known.setdefault(node.outputs[0], result)
        return known[output or self.output].to(torch.float64, copy=True)


def _mean(constant: Value) -> Tensor:
    if constant.tensor is None:  # named for its type alone, as in `x.type_as(constant)`
        return torch.zeros((), dtype=torch.float64)
    mean = constant.tensor.detach().float().mean().cpu().double()
    return mean > 0.5 if constant.dtype == torch.bool else mean


def fuse(nodes: list[Node]) -> Iterator[Node | ElementwiseChain]:
    """The nodes in order, with the elementwise ones gathered into the longest chains possible."""
    nodes = [part for node in nodes for part in _decomposed(node)]
    readers: dict[Value, set[Node]] = defaultdict(set)  # a chain reads as its last node
    members: dict[Node, list[Node]] = {}
    inner = set()
    for node in reversed(nodes):
        last = node
        if node.op in ops.ELEMENTWISE or node.op in _IDENTITIES:
            ends = readers[node.outputs[0]]
            if len(ends) == 1 and ends <= members.keys():
                (last,) = ends
                inner.add(node)
            members.setdefault(last, []).append(node)
        for value in node.inputs:
            readers[value].add(last)
    for node in nodes:
        if node not in inner:
            yield ElementwiseChain(tuple(reversed(members[node]))) if node in members else node


def _decomposed(node: Node) -> list[Node]:
    """`F.glu` as the chunk, sigmoid and product that it stands for; any other node as it is."""
    if node.op != "glu":
        return [node]
    whole, result = node.inputs[0], node.outputs[0]
    content, logits, gate = (Value(result.shape, result.dtype, varies=True, signal=True) for _ in range(3))
    return [
        Node("chunk", torch.chunk, (whole, 2, node.arg(1, "dim", -1)), {}, [whole], [content, logits]),
        Node("sigmoid", torch.sigmoid, (logits,), {}, [logits], [gate]),
        Node("mul", torch.mul, (content, gate), {}, [content, gate], [result]),
    ]

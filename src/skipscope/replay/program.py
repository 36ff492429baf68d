"""A part of a passive record: the operations that lead to some values, in the order in which they ran."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property

from skipscope.capture.passive_tracker import ModelCall
from skipscope.capture.portable import hidden
from skipscope.graph import ModuleCall, Node, Value, ops
from skipscope.graph.layers import recurrent_cells, weight_layer
from skipscope.graph.nodes import substitute

_RANDOM = "dropout", "rand", "normal", "uniform", "bernoulli", "multinomial", "gumbel", "exponential"


@dataclass(eq=False)
class Program:
    nodes: list[Node]
    results: list[Value]

    @classmethod
    def leading_to(cls, results: Iterable[Value], given: Container[Value] = ()) -> Program:
        results = list(results)
        nodes, pending = set[Node](), list(results)
        while pending:
            value = pending.pop()
            if value.node and value.node not in nodes and value not in given:
                nodes.add(value.node)
                pending += operands(value.node)
        return cls(sorted(nodes, key=lambda node: node.order), results)

    @cached_property
    def inputs(self) -> list[Value]:
        """What it reads but does not make, by first use."""
        made = {value for node in self.nodes for value in node.outputs}
        read = [value for node in self.nodes for value in operands(node)] + self.results
        return [value for value in dict.fromkeys(read) if value not in made]

    @cached_property
    def data(self) -> list[Value]:
        return [each for each in self.inputs if each.node is None and each.varies]

    @cached_property
    def constants(self) -> list[Value]:
        """Weights are among them."""
        return [each for each in self.inputs if each.node is None and not each.varies]

    @cached_property
    def calls(self) -> list[ModelCall]:
        modules = dict.fromkeys(node.call for node in self.nodes)
        return list(dict.fromkeys(filter(None, map(model_call, modules))))

    @cached_property
    def expiring(self) -> dict[Node, list[Value]]:
        """The values that each operation is the last to read."""
        last = {value: node for node in self.nodes for value in operands(node)}
        found: dict[Node, list[Value]] = {}
        for value in last.keys() - set(self.results):
            found.setdefault(last[value], []).append(value)
        return found

    @property
    def hidden_node(self) -> Node | None:
        return next((node for node in self.nodes if node.func is hidden), None)

    @property
    def is_random(self) -> bool:
        return any(word in node.op for node in self.nodes for word in (*_RANDOM, "attention", "lstm", "gru"))

    @property
    def bytes(self) -> int:
        """Of all that it makes."""
        return sum(size_of(each) for node in self.nodes if node.op not in ops.MOVES for each in node.outputs)

    @property
    def flops(self) -> float:
        """Of its layers with weights, and its products."""
        return 2 * sum(math.prod(node.outputs[0].shape) * _fan_in(node) for node in self.nodes)


def operands(node: Node) -> list[Value]:
    """With those of which only the shape or the type is read."""
    if node.op not in ops.READS_NOTHING and node.op not in ops.READS_FIRST:
        return node.inputs
    found: list[Value] = []
    substitute((node.args, node.kwargs), Value, found.append)
    return found


def model_call(call: ModuleCall | None) -> ModelCall | None:
    """The outermost call of those that hold this one. None outside any model."""
    return call if call is None or isinstance(call, ModelCall) else model_call(call.parent)


def size_of(value: Value) -> int:
    return math.prod(value.shape) * value.dtype.itemsize


def _fan_in(node: Node) -> int:
    if layer := weight_layer(node):
        return layer.fan_in
    if node.op == "scaled_dot_product_attention":
        return 2 * node.inputs[1].shape[-2]
    if cells := recurrent_cells(node):
        return sum(math.prod(each.shape) for cell in cells for each in cell[:2]) // node.outputs[0].shape[-1]
    return node.inputs[0].shape[-1] if node.op in ops.PRODUCTS and node.inputs[0].shape else 1

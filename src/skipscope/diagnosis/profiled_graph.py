"""A graph with its rows' numbers, and what follows from the two: the head, the trunk and the depth."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from skipscope.diagnosis.risk import Design
from skipscope.graph import Graph, Node, Value, ops
from skipscope.graph.layers import (
    dropout_rate,
    learned_weight,
    norm,
    recurrent_cells,
    recurrent_depth,
    weight_layer,
)
from skipscope.graph.merges import FusedGraph, Merge
from skipscope.graph.nodes import LOSS
from skipscope.graph.topology import (
    Head,
    codebook_input,
    examples_are_nodes,
    is_normalised_in_loss,
    numbers_per_input,
    source_row,
)
from skipscope.graph.trained import is_trained
from skipscope.records import Layer
from skipscope.report import Profile
from skipscope.report.format import in_sentence

_WIDE_ANGLE = math.radians(10)
_OPERATION_NAMES = {
    **dict.fromkeys(["gt", "ge", "lt", "le", "eq", "ne"], "comparison"),
    **dict.fromkeys(["div", "rdiv"], "division"),
    **dict.fromkeys(["sub", "rsub"], "subtraction"),
    **dict.fromkeys(["matmul", "mm", "bmm"], "matrix product"),
    "add": "addition",
    "mul": "product",
    "pow": "power",
    "data": ".data",
    "getitem": "indexing",
    "scaled_dot_product_attention": "attention",
}


@dataclass
class ProfiledGraph:
    """The profile is measured or predicted."""

    profile: Profile
    graph: Graph

    @cached_property
    def rows(self) -> dict[Node, Layer]:
        return dict(zip(self.graph.rows, self.profile.layers, strict=True))

    @cached_property
    def head(self) -> Head | None:
        head = None if codebook_input(self.graph) else Head.of(self.graph)
        return head if head and head.features.batch else None

    @property
    def head_gain(self) -> float:
        """The factor between the head's result and the output, as the loss sees it."""
        raw = self.rows[self.head.node].rms if self.head else 0
        if not (self.head and 0 < raw < math.inf):
            return 1.0
        return (1.0 if is_normalised_in_loss(self.graph) else self.rows[self.head.logits].rms) / raw

    @cached_property
    def features(self) -> Value:
        """What the head reads. Without one, the last row that is more than a score for each input.

        A codebook only learns to follow the signal that it replaces, so that signal is judged in its place.
        """
        if self.head:
            return self.head.features
        rows = self.graph.rows[::-1]
        if not self.graph.output.batch:  # as for whole graphs or their edges, the first axis takes its place
            rows.sort(key=lambda node: not node.trunk)
        values = (node.outputs[0] for node in rows)
        wide = (value for value in values if (numbers_per_input(value) or math.prod(value.shape[1:])) > 1)
        return codebook_input(self.graph) or next(wide, self.graph.output)

    @cached_property
    def body(self) -> list[Layer]:
        """The trunk's rows, from the first that comes after weights to the features."""
        nodes = self.graph.rows
        last = source_row(self.features)[0] or nodes[-1]
        end = nodes.index(self.head.node) if self.head else nodes.index(last) + 1
        rows = [self.rows[node] for node in nodes[:end] if node.trunk and node.outputs[0].weighted]
        return rows or [self.profile.layers[-1] if self.head else self.rows[last]]

    @cached_property
    def depths(self) -> dict[str, int]:
        """For each row, how many weight layers have run up to and including it."""
        depth, depths = 0, {}
        for node, row in self.rows.items():
            depth += recurrent_depth(node) or learned_weight(node) is not None
            depths[row.name] = depth
        return depths

    @property
    def depth(self) -> int:
        return self.depths[self.profile.layers[-1].name]

    @cached_property
    def distinct_layers(self) -> int:
        """As `depth`, but a layer that runs at every step of a sequence counts once."""
        nodes = self.graph.rows
        cells = (cell for node in nodes if not recurrent_depth(node) for cell in recurrent_cells(node))
        weights = [*filter(None, map(learned_weight, nodes)), *(each for cell in cells for each in cell[:2])]
        distinct = {(each.parameters, each.shape) for each in weights}
        return len(distinct) + sum(map(recurrent_depth, nodes))

    @property
    def attentions(self) -> int:
        return sum(node.op == "softmax" or "attention" in node.op for node in self.graph.nodes[:-1])

    @cached_property
    def all_merges(self) -> list[Merge]:
        return [part for part in FusedGraph(self.graph).parts if isinstance(part, Merge)]

    @cached_property
    def merges(self) -> list[Merge]:
        """The places where signals merge into the trunk."""
        return [
            each
            for each in self.all_merges
            if (each.is_skip or each.parallel_inputs) and each.chain.nodes[-1].trunk
        ]

    @property
    def has_skips(self) -> bool:
        return sum(any(node.op in ops.SUMS for node in merge.chain.nodes) for merge in self.merges) > 1

    @cached_property
    def trained(self) -> bool:
        return is_trained(self.graph)

    @cached_property
    def design(self) -> Design:
        size, std = self._input_statistics()
        layers = filter(None, map(weight_layer, self.graph.rows))
        return Design(
            depth=self.distinct_layers,
            width=round(median([each.fan_in for each in layers] or [0])),
            input_size=size,
            input_std=std,
            trained=self.trained,
            examples_are_nodes=examples_are_nodes(self.graph),
            kept_by_dropout=self.kept_by_dropout,
            keeps_inputs_apart=self.is_normalised and self.body[-1].angle > _WIDE_ANGLE and self.has_skips,
        )

    @cached_property
    def kept_by_dropout(self) -> float:
        """The fraction of the trunk's values that gets through all its dropouts."""
        return math.prod(1 - dropout_rate(node) for node in self.graph.nodes if node.trunk)

    @cached_property
    def is_normalised(self) -> bool:
        return sum(norm(node) is not None for node in self.graph.rows) > 1

    @cached_property
    def input_std(self) -> float | None:
        """The standard deviation over inputs of a floating-point input."""
        source = self.graph.sources[0]
        if not (source.signal and source.batch) or source.tensor is None:
            return None
        return float(source.batch.split(source.tensor).cpu().double().var(0).mean().sqrt())

    def _input_statistics(self) -> tuple[int, float]:
        """How many numbers the first layer sees of an input, and how much they vary."""
        if self.input_std is None:
            return (self.body[0].shape or (1,))[-1], 1.0
        return numbers_per_input(self.graph.sources[0]) or 1, self.input_std

    def before(self, value: Value) -> Layer | None:
        """The row whose numbers a value holds."""
        node, _ = source_row(value)
        return self.rows[node] if node else None

    def location(self, row: Layer) -> str:
        """Such as "body.14 (layer 15 of 100)"."""
        if self.depth < 2:
            return in_sentence(row.name)
        return f"{in_sentence(row.name)} (layer {max(self.depths[row.name], 1)} of {self.depth})"

    @property
    def first_row(self) -> Layer:
        return self.profile.layers[0]

    @property
    def last_row(self) -> Layer:
        return self.profile.layers[-1]

    def row_near(self, value: Value) -> Layer:
        """The first row that is made from a value, or else the output's."""
        while not (value.node and value.node in self.rows) and value.users:
            value = value.users[0].outputs[0]
        return self.rows.get(value.node, self.last_row) if value.node else self.last_row

    @staticmethod
    def place(node: Node) -> str:
        """Such as "in blocks.2.attention"."""
        if node.module in ("", LOSS):
            return f"in {node.module or 'forward()'}"
        return f"in module {node.module}" if node.module.replace(".", "").isdigit() else f"in {node.module}"

    @classmethod
    def operation(cls, node: Node) -> str:
        """Such as "the softmax in blocks.2.attention"."""
        return f"the {_OPERATION_NAMES.get(node.op, node.op)} {cls.place(node)}"

    def layers_between(self, first: Layer, last: Layer) -> int:
        return max(self.depths[last.name] - self.depths[first.name], 1)


def std_between_inputs(row: Layer) -> float:
    """The size of the part of a signal that differs between inputs."""
    return row.rms * math.sqrt(2) * math.sin(row.angle / 2)


def sensitivity(row: Layer) -> float:
    """How much the loss changes when a row is disturbed by as much as it differs between inputs."""
    return row.grad_rms * std_between_inputs(row) * math.sqrt(math.prod(row.shape))

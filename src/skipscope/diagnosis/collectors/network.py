"""A pass with its rows' numbers, and what follows from the two: the head, the trunk and the depth."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property

from skipscope.diagnosis.check import ADD_SKIP, Built
from skipscope.graph import Graph, Node, Value, ops
from skipscope.graph.layers import (
    dropout_rate,
    learned_weight,
    norm,
    recurrent_cells,
    recurrent_depth,
)
from skipscope.graph.merges import FusedGraph, Merge
from skipscope.graph.topology import (
    Head,
    codebook_input,
    is_normalised_in_loss,
    numbers_per_input,
    path_lengths,
    source_row,
)
from skipscope.results import Profile
from skipscope.results.records import Fix, Layer

_SHALLOW = 5
"""A network with fewer layers of weights has no depth to speak of."""


@dataclass(frozen=True, eq=False)
class Network:
    """The profile is measured or predicted."""

    profile: Profile
    graph: Graph
    is_trained: bool = False

    @cached_property
    def is_finite(self) -> bool:
        return all(row.finite for row in self.profile.layers)

    @property
    def can_train(self) -> bool:
        return self.graph.has_gradient and math.isfinite(self.profile.loss or 0.0)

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
        """On the longest path. Layers side by side count once, and so does one that runs at every step."""
        seen, layers = set[Hashable](), {}
        for node in self.graph.rows:
            cells = [] if recurrent_depth(node) else recurrent_cells(node)
            weights = [*filter(None, [learned_weight(node)]), *(each for cell in cells for each in cell[:2])]
            new = {(each.parameters, each.shape) for each in weights} - seen
            layers[node] = len(new) + recurrent_depth(node)
            seen |= new
        return max(path_lengths(self.graph, layers, max).values(), default=0)

    @cached_property
    def bypassed_share(self) -> float:
        """The fraction of the layers on the longest path to the features that the shortest goes round."""
        layers = {node: int(learned_weight(node) is not None) for node in self.graph.rows}
        shortest, longest = (
            path_lengths(self.graph, layers, each).get(self.features, 0) for each in (min, max)
        )
        return 1 - shortest / longest if longest else 0.0

    @property
    def is_shallow(self) -> bool:
        return self.distinct_layers < _SHALLOW

    @property
    def attentions(self) -> int:
        return sum(node.op == "softmax" or "attention" in node.op for node in self.graph.nodes[:-1])

    @cached_property
    def merges(self) -> list[Merge]:
        """The places where signals merge into the trunk."""
        merges = (part for part in FusedGraph(self.graph).parts if isinstance(part, Merge))
        return [
            each for each in merges if (each.is_skip or each.parallel_inputs) and each.chain.nodes[-1].trunk
        ]

    @property
    def has_skips(self) -> bool:
        return sum(any(node.op in ops.SUMS for node in merge.chain.nodes) for merge in self.merges) > 1

    @cached_property
    def kept_by_dropout(self) -> float:
        """The fraction of the trunk's values that gets through all its dropouts."""
        return math.prod(1 - dropout_rate(node) for node in self.graph.nodes if node.trunk)

    @property
    def has_mild_dropout(self) -> bool:
        """Such dropout cannot drown a signal for long. One that no depth has weakened bears two of a half."""
        return self.kept_by_dropout >= 1 / 4 if self.is_shallow else self.kept_by_dropout > 1 / 2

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

    def before(self, value: Value) -> Layer | None:
        """The row whose numbers a value holds."""
        node, _ = source_row(value)
        return self.rows[node] if node else None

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

    def first_in_body(self, is_faulty: Callable[[Layer], bool]) -> Layer:
        return next(filter(is_faulty, self.body), self.body[-1])

    def factor_per_layer(self, first: Layer, last: Layer, factor: float) -> float:
        """The factor for each layer that makes `factor` from `first` to `last`."""
        return float(factor ** (1 / max(self.depths[last.name] - self.depths[first.name], 1)))

    @property
    def fix_of_design(self) -> Fix:
        """The one that brings each layer nearer to the identity."""
        return (
            Fix(kind="scale_branches", value=round(len(self.merges) ** -0.5, 3))
            if self.has_skips
            else ADD_SKIP
        )

    def built(self, row: Layer) -> Built:
        return Built.of(self.graph.rows[self.profile.layers.index(row)])

    @property
    def saturated_row(self) -> Layer | None:
        """The first of the trunk in which most values lie on the flat ends of an activation."""
        return next((row for row in self.body if (row.saturated or 0) > 1 / 2), None)


def std_between_inputs(row: Layer) -> float:
    """The size of the part of a signal that differs between inputs."""
    return row.rms * math.sqrt(2) * math.sin(row.angle / 2)


def sensitivity(row: Layer) -> float:
    """How much the loss changes when a row is disturbed by as much as it differs between inputs."""
    return row.grad_rms * std_between_inputs(row) * math.sqrt(math.prod(row.shape))

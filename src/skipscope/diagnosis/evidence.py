"""What the checks look at, and what they report."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from torch import nn

from skipscope.capture import Batch
from skipscope.diagnosis.probe import Response, probe
from skipscope.diagnosis.risk import Risk, risk_score
from skipscope.graph import Graph, Node, Value, ops
from skipscope.graph.layers import learned_weight, recurrent_depth
from skipscope.graph.merges import FusedGraph, Merge
from skipscope.graph.topology import Head, numbers_per_input, source_row
from skipscope.graph.trained import is_trained
from skipscope.records import Layer
from skipscope.report import Profile

Severity = Literal["note", "at_risk", "failing"]
REPAIR = "skipscope.repair(model, inputs)"

_WIDE_RESNET, _CHAOS_MARGIN = 1024, 4
"""ResNet-101 and -152 start out chaotic, and are known to train given a warm-up. So chaos alone does not fail
a residual network this wide, if its score without `log_nlc` is this far on the healthy side."""


class Fault(NamedTuple):
    """The first layer with a check's fault."""

    severity: Severity
    row: Layer
    message: str
    remedy: str


@dataclass
class Evidence:
    """A measured pass, its graph and what follows from them."""

    model: nn.Module
    batch: Batch
    profile: Profile
    graph: Graph

    @cached_property
    def rows(self) -> dict[Node, Layer]:
        return dict(zip(self.graph.rows, self.profile.layers, strict=True))

    @cached_property
    def head(self) -> Head | None:
        return Head.of(self.graph)

    @cached_property
    def features(self) -> Value:
        """What the head reads. Without one, the output or, if that is a mere score, what it is made from."""
        if self.head:
            return self.head.features
        values = (node.outputs[0] for node in reversed(self.graph.rows))
        return next((value for value in values if numbers_per_input(value) != 1), self.graph.output)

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
    def trained(self) -> bool:
        return is_trained(self.graph)

    @cached_property
    def response(self) -> Response | None:
        """None after an overflow, and where no weights come before the head."""
        if not all(row.finite for row in self.profile.layers):
            return None
        gain = 1.0
        if self.head and (raw := self.rows[self.head.node].rms):
            gain = self.rows[self.head.logits].rms / raw
        return probe(self.model, self.batch, self.graph, self.features, self.head, gain)

    @cached_property
    def risk(self) -> Risk:
        if self.response is None:
            return Risk({})
        size, std = self._input_statistics()
        return risk_score(
            self.response,
            logit_rms=self.rows[self.head.logits].rms if self.head else 1.0,
            depth=self.depth,
            input_size=size,
            input_std=std,
            trained=self.trained,
        )

    @cached_property
    def severity(self) -> Severity:
        """That of a fault which is a matter of degree."""
        wide = self.response is not None and self.response.width >= _WIDE_RESNET
        only_chaos = self.risk.score < self.risk.contributions.get("log_nlc", 0) - _CHAOS_MARGIN
        failing = self.risk.verdict == "failing" and not (wide and only_chaos and self.has_skips)
        return "failing" if failing else "at_risk"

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
            return row_label(row)
        return f"{row_label(row)} (layer {max(self.depths[row.name], 1)} of {self.depth})"

    def layers_between(self, first: Layer, last: Layer) -> int:
        return max(self.depths[last.name] - self.depths[first.name], 1)


def row_label(row: Layer) -> str:
    """A row's name in a sentence, where the bare numbers of a Sequential would read as quantities."""
    return f"module {row.name}" if row.name.replace(".", "").isdigit() else row.name

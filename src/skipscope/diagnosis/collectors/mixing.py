"""Finds out whether one example's output depends on another example, other than through batch statistics."""

from dataclasses import dataclass

import torch
from torch import Tensor

from skipscope.capture import Batch
from skipscope.diagnosis.collectors.eval_mode import EvalPass
from skipscope.diagnosis.collectors.eval_screen import CHANGED, EvalScreen
from skipscope.diagnosis.collectors.passes import Passes, has_changed
from skipscope.diagnosis.facts import Facts, collector
from skipscope.graph import BatchAxis, Graph, Node, Value, ops
from skipscope.graph.layers import learned_weight, uses_batch_statistics
from skipscope.graph.topology import examples_are_nodes
from skipscope.measurement.angles import root_mean_square as rms

_UNEVEN_DRAWS = {"rrelu", "standard_gamma", "sample_dirichlet", "poisson", "binomial"}
"""How many random numbers these draw depends on their inputs, so one example shifts the next one's noise."""


@dataclass(frozen=True)
class _Reordering:
    """A new batch made of the old one's examples, and the places at which to compare the two."""

    order: Tensor
    compared: Tensor

    @classmethod
    def shift(cls, count: int) -> "_Reordering":
        """The same examples in other places, which leaves batch statistics as they are."""
        return cls(torch.arange(count).roll(1), torch.arange(count))

    @classmethod
    def replace_half(cls, count: int) -> "_Reordering":
        """The first and the last example are replaced too, since a wrong index most often points at them."""
        order, kept = torch.ones(count, dtype=torch.long), torch.arange(1, max(count - 1, 2), 2)
        order[kept] = kept
        return cls(order, kept)

    def changes(self, axis: BatchAxis | None, before: Tensor | None, after: Tensor | None) -> bool:
        if axis is None or before is None or after is None or before.shape != after.shape:
            return False
        before, after = axis.split(before), axis.split(after)
        least = CHANGED * rms(before - before.mean(0))
        return has_changed(before[self.order[self.compared]], after[self.compared], least)


@dataclass(frozen=True)
class Mixing:
    node: Node
    """The first operation that changes an example, or the one before it that lost the batch's axis."""


@collector
def mixing(passes: Passes, facts: Facts) -> Mixing | None:
    """The examples are reordered, which takes a batch and an output that have one row for each."""
    graph, batch = passes.graph, passes.batch
    if batch.listed or examples_are_nodes(graph):
        return None
    if _rows_are_parts(batch) or EvalScreen in facts:
        return None
    in_eval = facts[EvalPass].graph
    if any(node.op in _UNEVEN_DRAWS for node in in_eval.nodes):
        return None
    reordering = _Reordering.replace_half(graph.inputs)
    if any(map(_is_batch_statistic, in_eval.nodes)):
        if any("rand" in node.op or node.op == "normal" for node in in_eval.nodes):
            return None  # noise would stay in its place as the examples move
        reordering = _Reordering.shift(graph.inputs)
    after = passes.numbers([graph.output], batch.select(reordering.order)).get(graph.output)
    before = in_eval.output.tensor
    in_output = reordering.changes(_output_axis(graph), before, after)
    # An output that follows no input may read a position, such as a class token, that meets only its like.
    is_blind = before is not None and after is not None and not has_changed(before, after)
    if not (in_output or is_blind) or (node := _first_mixing(passes, reordering, in_output)) is None:
        return None
    again = passes.numbers([graph.output], batch).get(graph.output)
    if before is not None and again is not None and has_changed(before, again):
        return None  # it draws noise from a generator that cannot be rewound
    return None if _compares_examples(passes, node) else Mixing(node)


def _output_axis(graph: Graph) -> BatchAxis | None:
    """Where the user takes the batch to lie, even if the model has scrambled it."""
    output = graph.output
    if output.shape[:1] == (graph.inputs,) and (graph.batch_axis == 0 or output.batch is None):
        return BatchAxis(0, graph.inputs)
    return output.batch


def _compares_examples(passes: Passes, mixed: Node) -> bool:
    """Whether the examples meet only to be scored against each other, as with in-batch negatives.

    Each then has a score for every other. So if they change places, it keeps its scores, in another order.
    """
    graph, shift = passes.graph, _Reordering.shift(passes.graph.inputs)
    later = graph.nodes[graph.nodes.index(mixed) :]
    values = [graph.output] if any(map(learned_weight, later)) else [each.outputs[0] for each in later]
    before, after = (
        passes.numbers(values, each) for each in (passes.batch, passes.batch.select(shift.order))
    )
    for value in before.keys() & after.keys():
        if len(value.shape) > 1 and value.shape[0] % graph.inputs == 0 and before[value].is_floating_point():
            axis = BatchAxis(0, graph.inputs)
            rows = (each[value].flatten(1).sort().values for each in (before, after))
            if shift.changes(axis, before[value], after[value]) and not shift.changes(axis, *rows):
                return True
    return False


def _rows_are_parts(batch: Batch) -> bool:
    """Whether the features of another argument show that several rows of the first make one example."""
    features = [each for each in batch.tensors[1:] if each.ndim > 2 and each.is_floating_point()]
    return any(
        batch.axis_in(each) is None
        and not batch.is_mask(each)
        and len(each) > 1
        and batch.count % len(each) == 0
        for each in features
    )


def _is_batch_statistic(node: Node) -> bool:
    reduces = node.op in ops.REDUCTIONS and any(value.signal and value.batch for value in node.inputs)
    return uses_batch_statistics(node) or (reduces and node.outputs[0].batch is None)


def _first_mixing(passes: Passes, reordering: _Reordering, in_output: bool) -> Node | None:
    values: list[Value] = [node.outputs[0] for node in passes.graph.nodes if node.outputs[0].signal]
    before, after = (
        passes.numbers(values, each) for each in (passes.batch, passes.batch.select(reordering.order))
    )
    changed = [reordering.changes(value.batch, before.get(value), after.get(value)) for value in values]
    if not (any(changed) or in_output):
        return None
    index = changed.index(True) if any(changed) else len(values) - 1
    while index and values[index - 1].batch is None:
        index -= 1
    return values[index].node

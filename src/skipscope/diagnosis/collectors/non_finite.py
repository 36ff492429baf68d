"""Finds the first operation whose result, or whose gradient, is not finite."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import takewhile

from torch import Tensor

from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.passes import Passes
from skipscope.diagnosis.facts import Facts, collector
from skipscope.graph import Node, Value
from skipscope.graph.nodes import ancestors
from skipscope.graph.ops import DOMAINS
from skipscope.results.records import Layer
from skipscope.trials.loss_graph import LossGraph
from skipscope.trials.training_setup import BatchId

_GROWING, EXPLODED = 10, 100
"""The factors by which a signal has begun to grow, and at which growth explains an overflow."""


@dataclass(frozen=True, kw_only=True)
class Overflow:
    """The forward pass is not finite. Each field is given where it is known."""

    row: Layer | None = None
    node: Node | None = None
    loss: float | None = None
    """If the model's output is finite, the loss that is not."""
    broken_weight: str | None = None
    growth: tuple[Layer, Layer, Layer] | None = None
    """If the signal has exploded: the first row, the first that is far too large, and the largest."""
    batch: BatchId | None = None
    """Unless it was the measured one."""


@dataclass(frozen=True, kw_only=True)
class BrokenGradient:
    """The backward pass is not finite, although the forward pass is."""

    row: Layer | None = None
    node: Node | None = None
    batch: BatchId | None = None


@collector
def overflow(network: Network, facts: Facts) -> Overflow | None:
    node = next((node for node, row in network.rows.items() if not row.finite), None)
    if node is None:
        if (loss := network.profile.loss) is None or math.isfinite(loss):
            return None
        losses = facts.get(LossGraph)
        return Overflow(
            row=network.last_row,
            node=first_not_finite(losses.nodes, losses.run()) if losses else None,
            loss=loss,
        )
    row = network.rows[node]
    if broken := next((each for each in node.inputs if each.parameter and not _is_finite(each.tensor)), None):
        return Overflow(row=row, node=node, broken_weight=broken.parameter)
    earlier = network.profile.layers[: network.profile.layers.index(row)]
    first, peak = (earlier or [row])[0], max(earlier, key=lambda each: each.rms, default=row)
    if peak.finite and peak.rms > EXPLODED * first.rms > 0:
        start = next(each for each in earlier if each.rms > _GROWING * first.rms)
        return Overflow(row=row, node=node, growth=(first, start, peak))
    passes = facts.get(Passes)
    return Overflow(row=row, node=(passes and _culprit_of_row(passes, node)) or node)


def _culprit_of_row(passes: Passes, node: Node) -> Node | None:
    """One more pass keeps the numbers of all operations since the rows before this one."""
    steps = ancestors(node.inputs, lambda value: bool(value.node and value.node.name)) | set(node.outputs)
    with passes.preserved():
        again = passes.record(steps)
    keys = {value.node.key for value in steps if value.node}
    nodes = [each for each in again.recorded if each.key in keys]
    return first_not_finite(nodes, {value: value.tensor for each in nodes for value in each.outputs})


@collector
def broken_gradient(network: Network, losses: LossGraph | None) -> BrokenGradient | None:
    if network.profile.predicted:  # theory has no NaN, and its gradient only grows
        return None
    broken = [node for node, row in network.rows.items() if not row.grad_rms < math.inf]
    node = _culprit_in_loss(losses) if losses else None
    if not broken:
        return BrokenGradient(row=network.last_row, node=node) if node else None
    later = network.graph.nodes[network.graph.nodes.index(broken[-1]) + 1 :]
    end = next((index for index, each in enumerate(later) if each.name), 0)
    node = node or next((each for each in reversed(later[: end + 1]) if each.op in DOMAINS), None)
    return BrokenGradient(row=network.rows[broken[-1]], node=node)


def _culprit_in_loss(losses: LossGraph) -> Node | None:
    """The last operation that is given a finite gradient, and passes back one that is not."""
    gradients = losses.real_gradients
    nodes = reversed(losses.nodes)
    return next(
        (node for node in nodes if not all(_is_finite(gradients.get(each)) for each in node.inputs)), None
    )


def not_finite_in(facts: Facts, batch: BatchId) -> Overflow | BrokenGradient | None:
    """The facts are those of a pass on that batch."""
    found = facts.get(Overflow) or facts.get(BrokenGradient)
    return found and replace(found, batch=batch)


def growth(network: Network) -> float:
    """The largest scale that the signal reaches while it is finite, as a multiple of the first row's."""
    scales = [row.rms for row in takewhile(lambda row: row.finite, network.profile)]
    return max(scales) / scales[0] if scales and scales[0] else 1.0


def first_not_finite(nodes: list[Node], numbers: Mapping[Value, Tensor | None]) -> Node | None:
    """Minus infinity masks an entry out, and is a fault only where a logarithm or the like has made it."""
    for node in nodes:
        result = numbers.get(node.outputs[0], node.outputs[0].tensor)
        makes_its_own = node.op in DOMAINS and all(_is_finite(numbers.get(each)) for each in node.inputs)
        if result is not None and not makes_its_own:
            result = result.nan_to_num(math.nan, math.inf, 0)
        if not _is_finite(result):
            return node
    return None


def _is_finite(tensor: Tensor | None) -> bool:
    return tensor is None or bool(tensor.detach().to_dense().isfinite().all())

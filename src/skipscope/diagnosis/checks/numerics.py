"""Checks that name the first operation whose result, or whose gradient, is not finite."""

import math
from itertools import takewhile

from torch import Tensor

from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.fault import REPAIR, Fault
from skipscope.diagnosis.profiled_graph import ProfiledGraph
from skipscope.graph import Node, Value, ops
from skipscope.graph.nodes import ancestors
from skipscope.report.format import in_sentence, number

_GROWING, EXPLODED = 10, 100
"""The factors by which a signal has begun to grow, and at which growth explains an overflow."""
_MASKING = {"masked_fill", "where", "add", "scaled_dot_product_attention", "baddbmm"}
_DOMAINS = {
    **dict.fromkeys(
        ["log", "log2", "log10", "log1p", "xlogy", "logit"],
        "Keep its argument above zero, with softplus or a small constant, or work with log_softmax or "
        "logsigmoid.",
    ),
    **dict.fromkeys(
        ["sqrt", "rsqrt", "pow", "std", "norm", "vector_norm"],
        "Add a small constant under the root, which has no value below zero and no slope at zero.",
    ),
    **dict.fromkeys(
        ["div", "rdiv", "reciprocal"],
        "Keep the divisor away from zero, also for entries that where() or a mask drops later.",
    ),
    **dict.fromkeys(
        ["acos", "arccos", "asin", "arcsin", "atanh"], "Clamp its argument to just inside -1 and 1."
    ),
    **dict.fromkeys(["exp", "expm1"], "Subtract the maximum first, or use logsumexp, softmax or softplus."),
    "mean": "Check that the selection which it averages is never empty.",
}
_ANY_DOMAIN = (
    "Look there for a division by zero, a logarithm or root of a negative number, or a value too large."
)


def overflow(evidence: Evidence) -> Fault | None:
    """The forward pass or the loss leaves the range of its number type."""
    node = next((node for node, row in evidence.rows.items() if not row.finite), None)
    if node is None:
        return _overflow_in_loss(evidence)
    row, location = evidence.rows[node], evidence.location(evidence.rows[node])
    if broken := next((each for each in node.inputs if each.parameter and not _is_finite(each.tensor)), None):
        return Fault(
            "failing",
            row,
            f"The signal stops being finite at {location}: {broken.parameter} holds NaN or infinite values.",
            "Load weights from before the run diverged, or initialise the model afresh.",
        )
    earlier = evidence.profile.layers[: evidence.profile.layers.index(row)]
    first, peak = (earlier or [row])[0], max(earlier, key=lambda each: each.rms, default=row)
    if peak.finite and peak.rms > EXPLODED * first.rms > 0:
        start = next(each for each in earlier if each.rms > _GROWING * first.rms)
        return Fault(
            "failing",
            row,
            f"The signal overflows {_type_name(node)} at {location}. Its scale has grown from "
            f"{number(first.rms)} to "
            f"{number(peak.rms)}, and was ten times too large as early as {in_sentence(start.name)}.",
            f"{REPAIR}, or normalise the signal in each block.",
        )
    if not evidence.setup.can_run:
        cause, remedy = explained(node)
        return Fault("failing", row, f"The signal stops being finite at {location}: {cause}", remedy)
    if evidence.profile.predicted:
        return Fault("failing", row, f"The signal overflows {_type_name(node)} at {location}.", f"{REPAIR}.")
    steps = ancestors(node.inputs, lambda value: bool(value.node and value.node.name)) | set(node.outputs)
    with evidence.passes.preserved():
        again = evidence.passes.record(steps)
    keys = {value.node.key for value in steps if value.node}
    nodes = [each for each in again.recorded if each.key in keys]
    culprit = (
        first_not_finite(nodes, {value: value.tensor for each in nodes for value in each.outputs}) or node
    )
    cause, remedy = explained(culprit)
    return Fault("failing", row, f"The signal stops being finite at {location}: {cause}", remedy)


def growth(evidence: Evidence) -> float:
    """The largest scale that the signal reaches while it is finite, as a multiple of the first row's."""
    scales = [row.rms for row in takewhile(lambda row: row.finite, evidence.profile)]
    return max(scales) / scales[0] if scales and scales[0] else 1.0


def _overflow_in_loss(evidence: Evidence) -> Fault | None:
    if evidence.profile.loss is None or math.isfinite(evidence.profile.loss):
        return evidence.trace.faults.get("overflow") if evidence.trace else None
    losses = evidence.losses
    culprit = losses and first_not_finite(losses.nodes, dict(losses.run()))
    cause, remedy = explained(culprit) if culprit else ("it fails after the model's output.", _ANY_DOMAIN)
    return Fault(
        "failing", evidence.last_row, f"The loss is {number(evidence.profile.loss)}: {cause}", remedy
    )


def first_not_finite(nodes: list[Node], numbers: dict[Value, Tensor | None]) -> Node | None:
    """Minus infinity masks an entry out, and is a fault only where a logarithm or the like has made it."""
    for node in nodes:
        result = numbers.get(node.outputs[0], node.outputs[0].tensor)
        makes_its_own = node.op in _DOMAINS and all(_is_finite(numbers.get(each)) for each in node.inputs)
        if result is not None and not makes_its_own:
            result = result.nan_to_num(math.nan, math.inf, 0)
        if not _is_finite(result):
            return node
    return None


def explained(node: Node) -> tuple[str, str]:
    """The cause and the remedy."""
    cause = f"{ProfiledGraph.operation(node)} gives NaN or infinity in {_type_name(node)}."
    if node.op == "mul" and any(isinstance(each, float) and math.isinf(each) for each in node.args):
        return (
            f"{cause} It multiplies a mask by infinity, and zero times infinity is NaN.",
            "Use masked_fill, or a large finite number.",
        )
    if "softmax" in node.op and (masking := _masking(node)):
        return (
            f"{cause} The mask that {ProfiledGraph.operation(masking)} applies hides every entry of some "
            "rows.",
            "Leave each row at least one entry: mask padding among the keys only, and check which way round "
            "the mask is.",
        )
    return cause, _DOMAINS.get(node.op, _ANY_DOMAIN)


def _masking(softmax: Node) -> Node | None:
    node = softmax.inputs[0].node
    while node and node.op not in _MASKING and node.op in ops.MOVES | ops.ELEMENTWISE:
        node = node.inputs[0].node
    return node if node and node.op in _MASKING else None


def exploding_gradients(evidence: Evidence) -> Fault | None:
    """The backward pass gives NaN or infinity, although the forward pass does not."""
    broken = [node for node, row in evidence.rows.items() if not row.grad_rms < math.inf]
    node = _culprit_in_loss(evidence)
    if not broken and not node:
        return evidence.trace.faults.get("exploding_gradients") if evidence.trace else None
    if node is None:
        later = evidence.graph.nodes[evidence.graph.nodes.index(broken[-1]) + 1 :]
        ends = next((index for index, each in enumerate(later) if each.name), 0)
        node = next((each for each in reversed(later[: ends + 1]) if each.op in _DOMAINS), None)
    row = evidence.rows[broken[-1]] if broken else evidence.last_row
    if node:
        message = (
            f"The gradient becomes NaN or infinite in {evidence.operation(node)}, although the signal is "
            "finite."
        )
        return Fault("failing", row, message, _DOMAINS.get(node.op, _ANY_DOMAIN))
    return Fault(
        "failing",
        row,
        f"The gradient is NaN or infinite at {evidence.location(row)}, although the signal is finite.",
        "Look just after it for a root, norm or logarithm taken at 0, and add a small constant there. "
        f"If the gradient has grown layer by layer, use {REPAIR}.",
    )


def _culprit_in_loss(evidence: Evidence) -> Node | None:
    """The last operation that is given a finite gradient, and passes back one that is not."""
    if evidence.losses is None:
        return None
    gradients = evidence.losses.real_gradients
    for node in reversed(evidence.losses.nodes):
        if not all(_is_finite(gradients.get(value)) for value in node.inputs):
            return node
    return None


def _is_finite(tensor: Tensor | None) -> bool:
    return tensor is None or bool(tensor.detach().to_dense().isfinite().all())


def _type_name(node: Node) -> str:
    return str(node.outputs[0].dtype).removeprefix("torch.")

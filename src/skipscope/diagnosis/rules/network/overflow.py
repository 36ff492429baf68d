"""The signal or the loss stops being finite.

- An operation is used outside its domain, as in a logarithm of zero or a division by zero.
- The signal grows from layer to layer, until it leaves the range of its type.
- A mask hides a whole row of a softmax, or is multiplied by infinity.
- A weight holds NaN or infinite values.
"""

import math

from skipscope.diagnosis.check import NEW_WEIGHTS, Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.non_finite import Overflow
from skipscope.graph import Node, ops
from skipscope.results.records import Fix

CHECK = Check(__name__, Stage.MISTAKE, after="norm_eps", explains_all=True, is_repairable=True)

WHICH_BATCH = "{% if batch %} This came with {{ batch|batch }}.{% endif %}"
KEEP_IN_DOMAIN = (
    "{% if domain == 'logarithm' %}Keep its argument above zero, with softplus or a small constant, or work "
    "with log_softmax or logsigmoid."
    "{% elif domain == 'root' %}Add a small constant under the root, which has no value below zero and no "
    "slope at zero."
    "{% elif domain == 'division' %}Keep the divisor away from zero, also for entries that where() or a mask "
    "drops later."
    "{% elif domain == 'inverse' %}Clamp its argument to just inside -1 and 1."
    "{% elif domain == 'exponential' %}Subtract the maximum first, or use logsumexp, softmax or softplus."
    "{% elif domain == 'mean' %}Check that the selection which it averages is never empty."
    "{% else %}Look there for a division by zero, a logarithm or root of a negative number, or a value too "
    "large.{% endif %}"
)
_IN_OPERATION = (
    "{% if loss is none %}The signal stops being finite at {{ row|layer }}{% else %}The loss is "
    "{{ loss|number }}{% endif %}: the {{ node|operation }} gives NaN or infinity in {{ node|dtype }}."
)
BROKEN_WEIGHT = Message(
    Harm.FATAL,
    "The signal stops being finite at {{ row|layer }}: {{ weight }} holds NaN or infinite values."
    + WHICH_BATCH,
    "Load weights from before the run diverged, or initialise the model afresh.",
)
GROWN = Message(
    Harm.FATAL,
    "The signal overflows {{ node|dtype }} at {{ row|layer }}. Its scale has grown from "
    "{{ first.rms|number }} to {{ peak.rms|number }}, and was ten times too large as early as "
    "{{ start|name }}." + WHICH_BATCH,
    "normalise the signal in each block.",
    (NEW_WEIGHTS, Fix(kind="add_norm")),
)
TIMES_INFINITY = Message(
    Harm.FATAL,
    f"{_IN_OPERATION} It multiplies a mask by infinity, and zero times infinity is NaN.{WHICH_BATCH}",
    "Use masked_fill, or a large finite number.",
)
ALL_MASKED = Message(
    Harm.FATAL,
    _IN_OPERATION
    + " The mask that the {{ mask|operation }} applies hides every entry of some rows."
    + WHICH_BATCH,
    "Leave each row at least one entry: mask padding among the keys only, and check which way round the mask "
    "is.",
)
OUTSIDE_DOMAIN = Message(Harm.FATAL, _IN_OPERATION + WHICH_BATCH, KEEP_IN_DOMAIN)
UNTRACED = Message(
    Harm.FATAL,
    "{% if loss is none %}The model's output is NaN or infinite, although its inputs are finite."
    "{% else %}The loss is {{ loss|number }}, although no fault was seen in the model's output.{% endif %}"
    + WHICH_BATCH,
    "{{ 'Lower the learning rate, or' if loss is none else \"Check the batch's targets, and\" }} find the "
    "operation with torch.autograd.detect_anomaly().",
)

_MASKING = {"masked_fill", "where", "add", "scaled_dot_product_attention", "baddbmm"}


@CHECK.rule
def not_finite(found: Overflow) -> Fault:
    row, node = found.row, found.node
    values = {"node": node, "loss": found.loss, "batch": found.batch}
    if node is None:
        return UNTRACED.at(row, Part.STEP if found.loss is None else Part.LOSS, **values)
    if found.broken_weight:
        return BROKEN_WEIGHT.at(row, node, weight=found.broken_weight, **values)
    if found.growth:
        first, start, peak = found.growth
        return GROWN.at(row, node, first=first, start=start, peak=peak, **values)
    if node.op == "mul" and any(isinstance(each, float) and math.isinf(each) for each in node.args):
        return TIMES_INFINITY.at(row, node, **values)
    if "softmax" in node.op and (mask := _masking(node)):
        return ALL_MASKED.at(row, mask, mask=mask, **values)
    return OUTSIDE_DOMAIN.at(row, node, domain=ops.DOMAINS.get(node.op), **values)


def _masking(softmax: Node) -> Node | None:
    node = softmax.inputs[0].node
    while node and node.op not in _MASKING and node.op in ops.MOVES | ops.ELEMENTWISE:
        node = node.inputs[0].node
    return node if node and node.op in _MASKING else None

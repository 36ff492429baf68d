"""The gradient is NaN or infinite although the signal is finite, as after a square root of zero."""

from skipscope.diagnosis.check import EDIT, NEW_WEIGHTS, Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.non_finite import BrokenGradient
from skipscope.diagnosis.rules.network.overflow import KEEP_IN_DOMAIN, WHICH_BATCH
from skipscope.graph import ops

CHECK = Check(__name__, Stage.MISTAKE, after="unbalanced_loss", explains_all=True, is_repairable=True)
IN_OPERATION = Message(
    Harm.FATAL,
    "The gradient becomes NaN or infinite in the {{ node|operation }}, although the signal is finite."
    + WHICH_BATCH,
    KEEP_IN_DOMAIN,
)
AT_LAYER = Message(
    Harm.FATAL,
    "The gradient is NaN or infinite at {{ row|layer }}, although the signal is finite." + WHICH_BATCH,
    "look just after it for a root, norm or logarithm taken at 0, and add a small constant there.",
    (EDIT, NEW_WEIGHTS),
)
UNTRACED = Message(
    Harm.FATAL,
    "The gradient is NaN or infinite, although the loss is finite." + WHICH_BATCH,
    "Look for a root, a norm or a logarithm at 0, and find the operation with "
    "torch.autograd.detect_anomaly().",
)


@CHECK.rule
def not_finite(found: BrokenGradient) -> Fault:
    if node := found.node:
        return IN_OPERATION.at(found.row, node, node=node, domain=ops.DOMAINS.get(node.op), batch=found.batch)
    return (AT_LAYER if found.row else UNTRACED).at(found.row, batch=found.batch)

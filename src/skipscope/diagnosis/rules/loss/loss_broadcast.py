"""Shapes broadcast inside the loss, so that each example is compared with every other's target."""

import math

import torch

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.network import Network
from skipscope.graph import Value
from skipscope.graph.nodes import ancestors
from skipscope.trials.loss_graph import (
    REPLAY_ERRORS,
    LossGraph,
    compares_examples,
    crossed_operands,
    is_prediction,
    rolled,
)

CHECK = Check(__name__, Stage.MISTAKE, after="identical_units", explains=("loss_mismatch", "unbalanced_loss"))
BROADCAST = Message(
    Harm.DEFINITE,
    "In the {{ node|operation }}, shapes {{ first }} and {{ second }} broadcast to {{ result }}. Each "
    "example meets every other's target, so the best prediction is their average.",
    "Give both the same shape, with squeeze or unsqueeze.",
)

_ROUNDING = 100
"""A sum in another order may differ by so many units of the last place."""


@CHECK.rule
def pairing_is_lost(losses: LossGraph, network: Network) -> Fault | None:
    count = losses.graph.inputs
    for term in losses.terms:
        behind = ancestors([term], is_prediction)
        nodes = [node for node in losses.nodes if node.outputs[0] in behind]
        node = next((node for node in nodes if crossed_operands(node, count)), None)
        # A loss between two distributions, such as the maximum mean discrepancy, rightly ignores the pairing.
        between_sets = any(
            compares_examples(each, count) and not losses.data_behind(each.inputs) for each in nodes
        )
        if node is None or between_sets or not losses.data_behind([term]):
            continue
        if _ignores_pairing(losses, term, operands := crossed_operands(node, count)):
            first, second = (value.shape for value in operands)
            result = tuple(torch.broadcast_shapes(first, second))
            fault = BROADCAST.at(network.last_row, node, node=node, first=first, second=second, result=result)
            return fault.with_harm(Harm.FATAL, len(losses.terms) == 1)
    return None


@torch.no_grad()
def _ignores_pairing(losses: LossGraph, term: Value, operands: list[Value]) -> bool:
    """Whether the term stays the same when the predictions, or an operand made of targets, change places."""
    given = losses.random_predictions()
    try:
        known = losses.run(given)
        changes = [rolled(given)]
        fixed = [value for value in operands if not value.requires_grad]
        if len(fixed) > 1:  # a target network's values may meet the rewards
            fixed = [value for value in fixed if not value.weighted]
        if len(fixed) == 1 and (targets := known.get(fixed[0], fixed[0].tensor)) is not None:
            moved = rolled({fixed[0]: targets})
            changes += [] if torch.equal(moved[fixed[0]], targets) else [given | moved]
        paired, *unpaired = (float(losses.run(each)[term].sum()) for each in (given, *changes))
    except REPLAY_ERRORS:  # the loss refuses the made-up predictions
        return False
    tolerance = min(_ROUNDING * torch.finfo(term.dtype).eps, 0.01)
    return any(math.isclose(paired, each, rel_tol=tolerance) for each in unpaired)

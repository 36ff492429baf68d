"""Constant weights keep all of a layer's units equal, since those get the same gradient for ever."""

from itertools import pairwise

from torch import Tensor

from skipscope.capture.lazy_init.tensor import entries
from skipscope.diagnosis.check import EDIT, NEW_WEIGHTS, Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.network import Network
from skipscope.graph.layers import learned_weight

CHECK = Check(__name__, Stage.MISTAKE, after="dead_units", explains_all=True, is_repairable=True)
ALIKE = Message(
    Harm.FATAL,
    "All weights of {{ row|layer }} are {{ value|spec('g') }}, and the next layer's are all alike too. Its "
    "units get the same gradient, and act as one.",
    "initialise the weights at random.",
    (NEW_WEIGHTS, EDIT),
)


@CHECK.rule
def constant_weights(network: Network) -> Fault | None:
    weights = ((row, learned_weight(node)) for node, row in network.rows.items())
    layers = [(row, weight.tensor) for row, weight in weights if weight and weight.tensor is not None]
    for (row, weight), (_, following) in pairwise(layers):
        if row.trunk and len(weight) > 1 and _is_constant(weight) and _is_constant(following):
            return ALIKE.at(row, Part.CONSTANT, network.built(row), value=entries(weight).flatten()[0].item())
    return None


def _is_constant(weight: Tensor) -> bool:
    values = entries(weight).flatten()
    return bool(values[0] == values[-1] and (values == values[0]).all())

"""Less than 1% of the input is carried through a stack of highway layers, so that it acts as a plain one."""

import math

import torch

from skipscope.diagnosis.check import EDIT, NEW_WEIGHTS, Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.suspicion import Blame
from skipscope.graph import ops
from skipscope.results.records import Layer

CHECK = Check(
    __name__,
    Stage.DEGREE,
    after="oversized_head",
    explains=(
        "exploding_activations",
        "saturated_units",
        "vanishing_activations",
        "collapse",
        "chaos",
        "rank_collapse",
        "vanishing_gradients",
    ),
    is_repairable=True,
)
OPEN = Message(
    Harm.DEGREE,
    "The gates are open from {{ row|layer }} on. Each of {{ gates }} layers carries only {{ mean|percent }} "
    "of its input, so {{ through|number }} of it gets through them all.",
    "start each transform gate's bias at {{ (-log(gates) - 1)|spec('.0f') }} (a carry "
    "gate's at the opposite).",
    (NEW_WEIGHTS, EDIT),
)

_FEWEST_GATES, _LEAST_CARRIED = 3, 0.01


@CHECK.rule
def little_is_carried(blame: Blame, network: Network) -> Fault | None:
    carried = _carried_fractions(network)
    if len(carried) < _FEWEST_GATES or (through := math.prod(carried.values())) > _LEAST_CARRIED:
        return None
    mean = sum(carried.values()) / len(carried)
    return OPEN.at(next(iter(carried)), gates=len(carried), mean=mean, through=through)


def _carried_fractions(network: Network) -> dict[Layer, float]:
    """For each gate that mixes the trunk with something new, the fraction of the trunk that it keeps."""
    fractions = {}
    for merge in network.merges:
        nodes = merge.chain.nodes
        rows = {value: network.before(value) for node in nodes for value in node.inputs}
        gates = {value: row for value, row in rows.items() if row and row.gate is not None}
        total = next((node.outputs[0] for node in nodes if node.trunk and node.op in ops.SUMS), None)
        if total and len(own := set(gates.values())) == 1:
            gate = own.pop()
            # The slope from the skip to the sum, with the gate at 0, at 1 and at its mean.
            settings = dict.fromkeys(gates, torch.tensor([[0], [1], [gate.gate]], dtype=torch.float64))
            slopes = merge(torch.tensor([0, 1], dtype=torch.float64), settings, total).diff()
            if slopes[0] != slopes[1]:  # unlike a gated residual block, which only adds to the trunk
                fractions[gate] = slopes[2].item()
    return fractions

"""Dropout causes over three quarters of the features' variance."""

from skipscope.diagnosis.check import EDIT, NEW_WEIGHTS, Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.response import Response
from skipscope.diagnosis.collectors.suspicion import Blame
from skipscope.graph.layers import dropout_rate

CHECK = Check(
    __name__,
    Stage.DEGREE,
    after="collapse",
    explains=("rank_collapse", "vanishing_gradients"),
    is_repairable=True,
)
DROWNED = Message(
    Harm.DEGREE,
    "Dropout drowns the signal. After {{ layers|plural('such layer') }}, from {{ row|layer }} on, less than "
    "{{ (signal + 0.01)|percent }} of the features' variance is due to the inputs.",
    "use dropout in fewer layers or at a lower rate.",
    (EDIT, NEW_WEIGHTS),
)

_DROWNED, _ALL_NOISE = 0.25, 0.03
"""The fractions of the variance that is signal, below which dropout is the cause, and always a fault."""


@CHECK.rule
def mostly_noise(network: Network, response: Response, blame: Blame | None) -> Fault | None:
    signal = response.signal_fraction
    is_all_noise = max(signal, network.kept_by_dropout) < _ALL_NOISE and not network.is_trained
    if signal > _DROWNED or not (blame or is_all_noise):
        return None
    rows = [row for node, row in network.rows.items() if dropout_rate(node)] or network.body
    return DROWNED.at(rows[0], network.built(rows[0]), layers=len(rows), signal=signal)

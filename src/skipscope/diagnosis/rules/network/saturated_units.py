"""Most values lie on the flat ends of an activation such as tanh."""

from skipscope.diagnosis.check import EDIT, NEW_WEIGHTS, Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.suspicion import Blame

CHECK = Check(
    __name__, Stage.DEGREE, explains=("chaos", "rank_collapse", "vanishing_gradients"), is_repairable=True
)
SATURATED = Message(
    Harm.DEGREE,
    "{{ row.saturated|percent }} of the values of {{ row|layer }} lie on the flat ends of its {{ row.op }}, "
    "because the weights before it are too large.",
    "use smaller weights.",
    (NEW_WEIGHTS, EDIT),
)


@CHECK.rule
def mostly_saturated(blame: Blame, network: Network) -> Fault | None:
    return SATURATED.at(row) if (row := network.saturated_row) else None

"""The signal reaches the head with a scale under 0.01."""

from skipscope.diagnosis.check import EDIT, NEW_WEIGHTS, Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.risk import WEAK_SIGNAL
from skipscope.diagnosis.collectors.suspicion import Blame

CHECK = Check(
    __name__,
    Stage.DEGREE,
    after="saturated_units",
    explains=("collapse", "rank_collapse", "vanishing_gradients"),
    is_repairable=True,
)
FADES = Message(
    Harm.DEGREE,
    "The signal fades away at {{ row|layer }}: its scale falls from {{ first.rms|number }} to "
    "{{ last.rms|number }} at {{ last|name }}. {% if kept < 1 %}Each layer keeps {{ kept|percent }} of it."
    "{% else %}The first weights are too small.{% endif %}",
    "use larger weights.",
    (NEW_WEIGHTS, EDIT),
)

_SMALL_RMS = 0.01
_UNDERFLOW = 1e-30
"""Near the end of float32's range, a scale says nothing of the rate at which it fell."""


@CHECK.rule
def too_small(blame: Blame, network: Network) -> Fault | None:
    first, last = network.body[0], network.body[-1]
    if not blame.dominated_by(*WEAK_SIGNAL) or last.rms > _SMALL_RMS:
        return None
    end = next((each for each in reversed(network.body) if each.rms > _UNDERFLOW), first)
    kept = network.factor_per_layer(first, end, end.rms / (first.rms or 1))
    return FADES.at(
        network.first_in_body(lambda row: row.rms <= _SMALL_RMS), first=first, last=last, kept=kept
    )

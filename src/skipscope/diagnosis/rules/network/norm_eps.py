"""A norm's `eps` is 0.5 or more, usually because a size was passed as its second argument."""

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.network import Network
from skipscope.graph.layers import norm

CHECK = Check(
    __name__,
    Stage.MISTAKE,
    after="bottleneck",
    explains=("dead_units", "vanishing_activations", "collapse", "vanishing_gradients", "slow_learning"),
    is_repairable=True,
)
HUGE = Message(
    Harm.DEGREE,
    "The eps of {{ row|layer }} is {{ eps|spec('g') }}{% if rows[1:] %}, as in "
    "{{ (rows|length - 1)|plural('more norm') }}{% endif %}, so it divides by "
    "{{ ((1 + eps) ** 0.5)|number }} or more, and not by the signal's standard deviation."
    "{% if eps in row.shape %} A size was probably passed as the second argument.{% endif %}",
    "Leave eps at its default of 1e-5, as in BatchNorm1d(width).",
)

_HUGE_EPS = 0.5
"""No one means an eps this large. It is a width or a momentum in the wrong position."""


@CHECK.rule
def huge_eps(network: Network) -> Fault | None:
    eps = {row: layer.eps for node, row in network.rows.items() if (layer := norm(node))}
    rows = [row for row, each in eps.items() if isinstance(each, int | float) and each >= _HUGE_EPS]
    if not rows:
        return None
    largest = max(eps[row] or 0.0 for row in rows)
    return HUGE.at(rows[0], network.built(rows[0]), eps=eps[rows[0]], rows=rows, largest=largest)

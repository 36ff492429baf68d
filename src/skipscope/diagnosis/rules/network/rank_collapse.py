"""The network is too narrow for its depth, so that a few inputs dominate each step."""

import math

from skipscope.diagnosis.check import EDIT, NEW_WEIGHTS, Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.response import Response
from skipscope.diagnosis.collectors.risk import HIGH_DISPERSION
from skipscope.diagnosis.collectors.suspicion import Blame

CHECK = Check(__name__, Stage.DEGREE, explains=("vanishing_gradients",), is_repairable=True)
CROWDED = Message(
    Harm.DEGREE,
    "The network is too {{ 'deep for its width' if is_deep else 'narrow' }}. From {{ row|layer }} on, inputs "
    "crowd into few directions{% if end %} (effective rank {{ start|number }} to "
    "{{ end|number }}){% endif %}, and their gradients differ {{ ratio|number }}-fold in size, so that a few "
    "steer each step.",
    "use wider{{ ' or fewer' if is_deep }} layers.",
    (NEW_WEIGHTS, EDIT),
)


@CHECK.rule
def uneven_gradients(blame: Blame, network: Network, response: Response) -> Fault | None:
    if response.log_grad_norm_std < HIGH_DISPERSION or not blame.dominated_by(
        "grad_norm_dispersion", "low_width"
    ):
        return None
    start, end = network.body[0].effective_rank or 1, network.body[-1].effective_rank
    limit = max(end or 1, math.sqrt(start * (end or 1)))
    row = network.first_in_body(lambda row: (row.effective_rank or 1) <= limit)
    ratio = math.exp(2 * response.log_grad_norm_std)
    return CROWDED.at(row, start=start, end=end, ratio=ratio, is_deep=not network.is_shallow)

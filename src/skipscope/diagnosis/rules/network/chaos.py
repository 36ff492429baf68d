"""Small differences between inputs grow much more than large ones, and the gradient explodes with them."""

import math

from skipscope.diagnosis.check import NEW_WEIGHTS, Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.network import Network, sensitivity
from skipscope.diagnosis.collectors.response import Response
from skipscope.diagnosis.collectors.suspicion import Blame

CHECK = Check(
    __name__,
    Stage.DEGREE,
    after="dropout_noise",
    explains=("rank_collapse", "slow_learning"),
    is_repairable=True,
)
CHAOTIC = Message(
    Harm.DEGREE,
    "The network is chaotic from {{ row|layer }} on. It magnifies small differences between inputs "
    "{{ nlc|number }} times more than large ones, by {{ growth|number }} a layer, so "
    "{% if severity == 'note' %}it will start slowly. Normalised convolutional networks like it do train, "
    "given enough steps.{% else %}what it learns of one input says little about the next.{% endif %}",
    "{{ 'start each branch near zero' if has_skips else 'add skip connections, x+f(x)' }}.",
)

_NONLINEAR = 2
"""A linear network has a nonlinearity coefficient of 1, and those that generalise well have up to 3."""
_STEEP_FALL = 10


@CHECK.rule
def chaotic(blame: Blame, network: Network, response: Response) -> Fault | None:
    if not ((nlc := response.nlc or 0.0) > _NONLINEAR and blame.dominated_by("nlc_clipped", "log_nlc")):
        return None
    first, last = network.body[0], network.body[-1]
    limit = sensitivity(first) / min(_STEEP_FALL, math.sqrt(nlc))
    row = network.first_in_body(lambda row: sensitivity(row) <= limit)
    growth = network.factor_per_layer(first, last, nlc)
    fault = CHAOTIC.at(row, nlc=nlc, growth=growth, has_skips=network.has_skips)
    return fault.with_fixes(NEW_WEIGHTS, network.fix_of_design)

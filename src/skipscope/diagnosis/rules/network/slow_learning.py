"""No layer is at fault, but several small risks add up."""

import math

from skipscope.diagnosis.check import EDIT, NEW_WEIGHTS, Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.response import LEARNING_RATE, Response
from skipscope.diagnosis.collectors.suspicion import Blame
from skipscope.trials.result import TrialResult

CHECK = Check(__name__, Stage.LAST_RESORT, is_repairable=True)
SLOW = Message(
    Harm.DEGREE,
    "The network will learn slowly, as seen at {{ row|layer }}: "
    "{% for risk in risks %}{{ ', and ' if not loop.first }}"
    "{% if risk == 'steps_to_fit' %}its updates are small relative to its weights"
    "{% elif risk == 'low_snr' %}its outputs differ by only ±{{ response.output_std|number }} between inputs"
    "{% elif risk == 'low_output_std' %}little of the input reaches its output"
    "{% elif risk == 'depth' %}it is deep"
    "{% elif risk == 'tiny_update' %}its gradients are near the optimiser's eps"
    "{% elif risk == 'logit_scale' %}its outputs start large"
    "{% elif risk == 'grad_norm_dispersion' %}a few inputs dominate its gradient"
    "{% elif risk == 'low_width' %}its head reads only {{ response.width|plural('feature') }}"
    "{% else %}it starts far from linear{% endif %}{% endfor %}."
    "{% if steps %} At a rate of {{ rate|spec('g') }}, Adam needs at least {{ steps|spec(',.0f') }} steps to "
    "change its predictions.{% endif %}",
    "use wider layers or a higher learning rate.",
    (NEW_WEIGHTS, EDIT),
)

_QUOTED_STEPS = 10, 1e9
"""Outside this range, a number of steps tells the reader nothing."""


@CHECK.rule
def risks_add_up(blame: Blame, network: Network, response: Response, result: TrialResult | None) -> Fault:
    steps = max(response.output_std, 1) / (response.update_size * response.signal_fraction or math.inf)
    is_quoted = result is None and _QUOTED_STEPS[0] < steps < _QUOTED_STEPS[1]  # a trial has the real rate
    worst = sorted(blame.contributions, key=lambda feature: -blame.contributions[feature])[:2]
    risks = worst[:1] if set(worst) == {"nlc_clipped", "log_nlc"} else worst
    fault = SLOW.at(
        network.body[-1], risks=risks, response=response, rate=LEARNING_RATE, steps=is_quoted and steps
    )
    return fault.with_harm(Harm.MILD, network.is_shallow)

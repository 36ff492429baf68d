"""A run that began well is going wrong. Only `watch` sees this.

- The smoothed loss rises again beyond its noise. The larger the updates are, the smaller a rise counts, and
  more so while the rate is still climbing.
- The largest attention logit passes 1,000, and ten times its first value.
- A layer's units die, until 97% are dead.

The first of these signs raises a warning, which names the layer and the quantity that moved first. It becomes
a failure once the loss has given back half of its fall, and a note if the run recovers.
"""

from skipscope.diagnosis.check import EDIT, Built, Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.loop import LayerTrends, RisingLoss
from skipscope.results.records import Fix

CHECK = Check(__name__, Stage.DEGREE)
RECOVERED = "{{ ' The run has since recovered.' if is_over is defined and is_over }}"
LOWER_RATE = (
    "{{ 'If it happens again,' if is_over is defined and is_over else "
    "'Go back to a checkpoint from before then, and' }} lower the learning rate"
)
RISING = Message(
    Harm.MILD,
    "The smoothed loss has risen from {{ best|number }} to {{ smoothed|number }}, while each step changes "
    "the weights by {{ typical_update|share }}. {% if first %}The first to move was the {{ first.quantity }} "
    "of {{ row|name }}, at step {{ first.step|spec(',') }}. It was {{ first.before }}, and is now "
    "{{ first.after }}.{% else %}No layer has moved far yet, and {{ row|name }} has the largest update, "
    "{{ largest_update|share }}.{% endif %}" + RECOVERED,
    LOWER_RATE + ", or {{ 'clip the gradient' if first else 'end the warm-up sooner' }}.",
)
HUGE_LOGIT = Message(
    Harm.MILD,
    "The largest attention logit at {{ row|name }} has grown from {{ before|number }} to {{ now|number }}, "
    "so each token attends to one other only. Runs diverge as this goes on." + RECOVERED,
    "Normalise the queries and the keys, lower the learning rate, or raise the weight decay.",
    (Fix(kind="add_norm"), EDIT),
)
DYING = Message(
    Harm.MILD,
    "The dead units at {{ row|name }} have grown from {{ before|percent }} to {{ now|percent }}." + RECOVERED,
    f"{LOWER_RATE}, or put a norm before the activation.",
    (EDIT, Fix(kind="add_norm")),
)

THRESHOLD = 0.0034
"""For the loss's rise times the typical relative update. Healthy runs have one or the other, but not both.
`python -m benchmarks.instability --fit` gives it."""
_CLEAR_RISE = 0.3
_HUGE_LOGIT, _GROWN = 1000, 10
"""Harm starts about at the first (Wortsman and others, arXiv 2309.14322)."""
_ALL_DEAD, _FEW_DEAD = 0.97, 0.6


@CHECK.rule
def loss_rises(loss: RisingLoss) -> Fault | None:
    if loss.risk < THRESHOLD and loss.certain_rise < _CLEAR_RISE:
        return None
    first, (layer, update) = loss.first_movement, loss.largest_update
    values = {"best": loss.best, "smoothed": loss.smoothed, "typical_update": loss.typical_update}
    return RISING.at(
        first.layer if first else layer, Part.OPTIMIZER, first=first, largest_update=update, **values
    )


@CHECK.rule
def logits_grow(trends: LayerTrends) -> Fault | None:
    for each in trends.samples:
        first = trends.first_logits.get(each.layer, 0.0)
        if (each.attention_logit or 0) > max(_HUGE_LOGIT, _GROWN * first):
            return HUGE_LOGIT.at(each.layer, Built(each.layer), before=first, now=each.attention_logit)
    return None


@CHECK.rule
def units_die(trends: LayerTrends) -> Fault | None:
    for each in trends.samples:
        if (each.dead or 0) >= _ALL_DEAD and (least := trends.least_dead[each.layer]) <= _FEW_DEAD:
            return DYING.at(each.layer, Part.OPTIMIZER, before=least, now=each.dead)
    return None

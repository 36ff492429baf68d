"""The head magnifies its features, so that the outputs start beyond ±4, confident and wrong."""

import math

from skipscope.capture.lazy_init.tensor import entries
from skipscope.diagnosis.check import EDIT, NEW_WEIGHTS, Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.network import Network
from skipscope.measurement.angles import root_mean_square as rms

CHECK = Check(__name__, Stage.DEGREE, after="lr_too_low", is_repairable=True)
OVERSIZED = Message(
    Harm.DEFINITE,
    "The last layer, {{ row|name }}, magnifies its features {{ gain|number }}-fold, so the outputs start at "
    "±{{ logits.rms|number }}.{% if loss %} The first loss is {{ loss|number }}, where a guess among "
    "{{ classes|spec(',') }} gives {{ log(classes)|spec('.1f') }}.{% endif %} Training will first have to "
    "undo that.",
    "give the head's weights a standard deviation of {{ (fan_in ** -0.5)|spec('.2g') }} or less.",
    (NEW_WEIGHTS, EDIT),
)

_LARGE_LOGITS = 4
"""Logits this large, from a head with this gain, put nearly all probability on one class."""
_HIGH_LOSS = 1.5
"""A first loss so many times a uniform guess's is worth quoting."""


@CHECK.rule
def magnifies(network: Network) -> Fault | None:
    head = network.head
    if head is None or (features := network.before(head.features)) is None:
        return None
    row, logits = network.rows[head.node], network.rows[head.logits]
    gain = rms(entries(head.weight)) * math.sqrt(head.fan_in) * logits.rms / (row.rms or math.inf)
    if min(gain, logits.rms) < _LARGE_LOGITS or features.rms > gain:
        return None
    loss, classes = network.profile.loss, logits.shape[-1]
    is_high = loss is not None and len(logits.shape) < 4 and loss > _HIGH_LOSS * math.log(classes) > 0
    return OVERSIZED.at(
        row,
        network.built(row),
        gain=gain,
        logits=logits,
        loss=is_high and loss,
        classes=classes,
        fan_in=head.fan_in,
    )

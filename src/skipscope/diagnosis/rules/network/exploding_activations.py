"""The signal reaches the head far too large."""

from skipscope.diagnosis.check import EDIT, NEW_WEIGHTS, Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.suspicion import Blame

CHECK = Check(
    __name__,
    Stage.DEGREE,
    explains=("saturated_units", "token_collapse", "collapse", "chaos", "rank_collapse"),
    is_repairable=True,
)
TOO_LARGE = Message(
    Harm.DEGREE,
    "The signal is too large from {{ row|layer }} on, and reaches a scale of {{ last.rms|number }} at "
    "{{ last|name }}. {% if growth %}Each layer multiplies it by {{ growth|number }}."
    "{% else %}The first weights are too large for these inputs.{% endif %}",
    "{{ 'scale each branch down by the depth' if has_skips else 'use smaller weights' }}.",
)

_LARGE_RMS = 3
"""Standardised inputs have a scale of 1."""
_SOME_GROWTH, _CLEAR_GROWTH, _STRONG_GROWTH = 2, 4, 10
"""The factors at which a signal's growth is mentioned, is a cause, and marks the layer at fault."""


@CHECK.rule
def too_large(blame: Blame, network: Network) -> Fault | None:
    first, last = network.body[0], network.body[-1]
    if last.rms < _LARGE_RMS or not (
        blame.dominated_by("logit_scale") or last.rms >= _CLEAR_GROWTH * first.rms
    ):
        return None
    limit = min(_STRONG_GROWTH * (network.input_std or 1), last.rms / 2)
    growth = network.factor_per_layer(first, last, last.rms / (first.rms or 1))
    return TOO_LARGE.at(
        network.first_in_body(lambda row: row.rms > limit),
        last=last,
        growth=growth if last.rms > _SOME_GROWTH * first.rms else None,
        has_skips=network.has_skips,
    ).with_fixes(NEW_WEIGHTS, network.fix_of_design if network.has_skips else EDIT)

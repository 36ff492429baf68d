"""Something drowns the gradient of the term that fits the data.

- Another term's gradient is far larger, as when it is a sum and the first is a mean.
- A penalty, such as a divergence or an entropy, holds the output where it starts.
- The weight decay is so large that the weights do little but shrink.
"""

import math

import torch

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.loss_terms import CLEARLY_DROWNING, DROWNING, DrownedTerm
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.optimization import Optimization
from skipscope.diagnosis.collectors.risk import Risk
from skipscope.graph import Value
from skipscope.report.format import in_sentence
from skipscope.trials.loss_graph import LossGraph, predictions_behind
from skipscope.trials.result import TrialResult

CHECK = Check(__name__, Stage.MISTAKE, after="target_scale")
_TERM = (
    "{% macro term(op, layers) %}{% if layers %}the {{ op }} after "
    "{{ (layers if layers|length < 4 else [layers[0], 'other layers'])|listed }}"
    "{% else %}the penalty on the weights{% endif %}{% endmacro %}One term of the loss, {{ term(*strong) }}, "
)
_LIKE_FOR_LIKE = "and check that both terms are means or both are sums."
DROWNED = Message(
    Harm.DEFINITE,
    _TERM
    + "has a gradient {{ ratio|number }} times that of {{ term(*weak) }} on the weights that they share, and "
    "drowns it.",
    "Give it a weight about {{ ratio|number }} times smaller, " + _LIKE_FOR_LIKE,
)
STIFF = Message(
    Harm.DEFINITE,
    _TERM
    + "holds the output where it is: once that moves, the term's gradient is {{ ratio|number }} times that "
    "of the fit to the data.",
    "Give it a far smaller weight, " + _LIKE_FOR_LIKE,
)
DECAY = Message(
    Harm.UNUSUAL,
    "The optimiser's weight decay of {{ decay|spec('g') }} drowns the loss's gradient: the weights did "
    "little but shrink{{ in_trial }}.",
    "Lower it to about 1e-4 for SGD and Adam, or 0.01 for AdamW.",
)

_USUAL_DECAY, _LARGEST_USUAL_DECAY = 0.01, 0.1
_SHRINKING = 0.8
"""The cosine, between the weights' change and the direction to zero, at which decay is all that happens."""


@CHECK.rule
def drowned_term(found: DrownedTerm, network: Network) -> Fault:
    ratio, strong, weak = found.ratio, _origin(found.strong), _origin(found.weak)
    fault = DROWNED.at(network.last_row, Part.LOSS, ratio=ratio, strong=strong, weak=weak)
    return fault.with_harm(Harm.UNUSUAL, ratio <= CLEARLY_DROWNING)


@CHECK.rule
@torch.enable_grad()
def stiff_penalty(losses: LossGraph, network: Network, result: TrialResult) -> Fault | None:
    """A divergence or an entropy has no gradient at the start, but drowns the rest once the output moves."""
    main = losses.main
    terms = [term for term in losses.terms if main in predictions_behind([term])]
    fitting = [term for term in terms if losses.data_behind([term])]
    if not (0 < len(fitting) < len(terms) and main.requires_grad):
        return None
    moved = (losses.predictions[main] + losses.random_predictions()[main]).requires_grad_()
    known = losses.run({main: moved})
    if not all(known[term].requires_grad and term in losses.factors for term in terms):
        return None
    sizes = {}
    for term in terms:
        (gradient,) = torch.autograd.grad(
            known[term], moved, losses.factors[term], retain_graph=True, materialize_grads=True
        )
        sizes[term] = float(gradient.norm())
    strong = max(sizes, key=sizes.__getitem__)
    ratio = sizes[strong] / (sum(sizes[term] for term in fitting) or math.inf)
    return (
        STIFF.at(network.last_row, Part.LOSS, ratio=ratio, strong=_origin(strong))
        if ratio > DROWNING
        else None
    )


@CHECK.rule
def weight_decay(
    optimization: Optimization, result: TrialResult, network: Network, risk: Risk
) -> Fault | None:
    decay = optimization.largest("weight_decay")
    # Where the gradient has vanished, any decay is all that happens, and is not to blame.
    is_large = decay >= _USUAL_DECAY if risk.verdict == "healthy" else decay > _LARGEST_USUAL_DECAY
    return (
        DECAY.at(network.last_row, Part.OPTIMIZER, decay=decay)
        if is_large and result.shrinkage > _SHRINKING
        else None
    )


def _origin(term: Value) -> tuple[str, list[str]]:
    """Its last operator, and the layers that it reads. A penalty on the weights reads none."""
    layers = {
        in_sentence(value.node.name or value.node.module)
        for value in predictions_behind([term])
        if value.node
    }
    return term.node.op if term.node else "", sorted(layers)

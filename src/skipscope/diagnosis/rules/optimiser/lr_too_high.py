"""The learning rate is too high.

- The trial fails, and does better at a lower rate, which the remedy gives.
- The trial fails, and its first step is plainly too large.
- The trial fails, and an optimiser that estimates its own rate has made its steps far too large.
- The momentum is 1 or more, so that the steps keep growing.
- A trained transformer is fine-tuned with steps of over 1% of its weights. Its loss has risen, or it has a
  new task and is not clearly learning it. Adapters such as LoRA's, and new heads, may take such steps.
"""

import math
from statistics import fmean

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.optimization import Optimization
from skipscope.diagnosis.collectors.remedies import LARGE_UPDATE, Remedies, lowered, rate_at, rate_fix
from skipscope.diagnosis.collectors.suspicion import Blame
from skipscope.graph.layers import learned_weight
from skipscope.results.records import Fix
from skipscope.trials.loss_curve import CLEAR_IMPROVEMENT, LEAD
from skipscope.trials.result import TrialResult

CHECK = Check(__name__, Stage.DEGREE)

CONFIRMATION = (
    "{% if cure %} At {{ cure.trial.lr|rates }}{{ ', with new weights' if cure.trial.new_weights }}, "
    "{{ cure.trial|outcome }}.{% endif %}"
)


def rate_remedy(in_python: str) -> str:
    """A command's flag stands for the rates. `repair` has already searched for the best ones."""
    return (
        "{% set flag = better|rate_flag(trial.lr)|spec('g') %}"
        "{% if interface == 'train' %}Start again with --lr {{ flag }}, or lr={{ flag }}."
        "{% elif interface == 'command' %}{{ 'Pass' if cure or is_searched is defined else 'Try' }} --lr "
        "{{ flag }}{{ ', or --steps if the run is much longer' if is_assumed }}."
        "{% elif is_searched is defined %}Use a rate of about {{ better|rates }}."
        "{% else %}" + in_python + ".{% endif %} {{ search if is_searched is undefined }}"
    )


TOO_HIGH = Message(
    Harm.DEFINITE,
    "The learning rate of {{ trial.lr|rates }} is too high: {{ trial|outcome }}.{% if update %} The first "
    "step alone changes the weights by {% if update < 2 %}{{ update|percent }}"
    "{% else %}{{ update|number }} times their size{% endif %}.{% endif %}" + CONFIRMATION,
    rate_remedy("Lower it to about {{ better|rates }}{{ ', or add a warm-up' if not warms_up }}"),
)
OWN_RATE = Message(
    Harm.DEFINITE,
    "The optimiser has raised its own rate until one step changes the weights by {{ update|percent }}: "
    "{{ trial|outcome }}.",
    "Limit how fast its estimate of the rate may grow, or add a warm-up.",
)
MOMENTUM = Message(
    Harm.FATAL,
    "The optimiser's momentum is {{ momentum|spec('g') }}, so old gradients never fade and its steps keep "
    "growing.",
    "Use a momentum under 1, such as 0.9.",
)
FORGETS = Message(
    Harm.MILD,
    "The learning rate of {{ trial.lr|rates }} is too high for weights that are already trained: the first "
    "step alone changes them by {{ update|share }}, so they lose what they knew, and {{ trial|outcome }}.",
    rate_remedy("Lower it to about {{ better|rates }}"),
)

_TUNING_UPDATE, _ERASING_UPDATE = 0.001, 0.01
"""BERT's usual rate of 5e-5 takes steps of about the first size, relative to the weights."""
_HUGE_UPDATE, _EXPLODED_UPDATE = 0.3, 30
"""Sizes of the first step, relative to the weights."""


@CHECK.rule
def momentum_never_fades(optimization: Optimization, network: Network) -> Fault | None:
    momentum = optimization.largest("momentum")
    return MOMENTUM.at(network.last_row, Part.OPTIMIZER, momentum=momentum) if momentum >= 1 else None


@CHECK.rule
def steps_too_large(
    remedies: Remedies, result: TrialResult, optimization: Optimization, network: Network, blame: Blame | None
) -> Fault | None:
    cure, update = remedies.cure, result.first_update
    if result.sets_own_rate and update > LARGE_UPDATE:
        return OWN_RATE.at(network.last_row, Part.OPTIMIZER, trial=result.trial, update=update)
    is_too_large = update > _HUGE_UPDATE or (update > LARGE_UPDATE and result.has_risen)
    # Weights whose gradient explodes take huge steps at any rate.
    is_plain = is_too_large and not (blame and update > _EXPLODED_UPDATE)
    if not (sum(cure.trial.lr) < sum(result.trial.lr) if cure else is_plain):
        return None
    better, warms_up = cure.trial.lr if cure else lowered(result), bool(optimization.schedule.warmup)
    return TOO_HIGH.at(
        network.last_row,
        Part.OPTIMIZER,
        trial=result.trial,
        cure=cure,
        better=better,
        update=update if LARGE_UPDATE < update < _EXPLODED_UPDATE else None,
        warms_up=warms_up,
        is_assumed=False,
    ).with_fixes(rate_fix(better, result.trial.lr), *[] if warms_up else [Fix(kind="warmup")])


@CHECK.rule
def erases_trained_weights(
    result: TrialResult, optimization: Optimization, network: Network, remedies: Remedies | None
) -> Fault | None:
    """Convolutional networks are tuned with far larger steps, since their norms undo much of the change."""
    trial, improvement = result.trial, result.relative_improvement
    if not network.is_trained or network.attentions < 2 or improvement is None or result.sets_own_rate:
        return None
    group = _main_group(network, optimization)
    if (
        group is None
        or (update := result.first_updates[group]) < _ERASING_UPDATE
        or (remedies and remedies.cure)
    ):
        return None
    third = max(len(trial.losses) // 3, 1)
    has_new_task = trial.losses[0] > (1 - LEAD) * trial.constant_losses[0]
    has_risen = fmean(trial.losses[-third:]) > (1 + CLEAR_IMPROVEMENT) * trial.losses[0]
    if improvement > CLEAR_IMPROVEMENT or not (has_new_task or has_risen) or not (own := trial.lr[group]):
        return None
    lower = rate_at(round(2 * math.log10(own * _TUNING_UPDATE / update)))
    better = tuple(lower if each == own else each for each in trial.lr)
    values = {"trial": trial, "update": update, "better": better, "cure": None, "is_assumed": False}
    return FORGETS.at(network.last_row, Part.OPTIMIZER, **values).with_fixes(rate_fix(better, trial.lr))


def _main_group(network: Network, optimization: Optimization) -> int | None:
    """The number of the parameter group that trains most of the layers' weights, if one does."""
    weights = filter(None, map(learned_weight, network.graph.rows))
    sizes = {each: math.prod(each.shape) for each in weights}
    for number, group in enumerate(optimization.groups):
        own = (
            size for each, size in sizes.items() if each.requires_grad and id(each.tensor) in group.weights
        )
        if sum(own) > sum(sizes.values()) / 2:
            return number
    return None

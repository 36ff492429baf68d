"""The learning rate is too high.

- The trial fails, and does better at a lower rate, which the remedy gives.
- The trial fails, and its first step is plainly too large.
- The trial fails, and an optimiser that estimates its own rate has made its steps far too large.
- The momentum is 1 or more, so that the steps keep growing.
"""

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.optimization import Optimization
from skipscope.diagnosis.collectors.remedies import LARGE_UPDATE, Remedies, lowered, rate_fix
from skipscope.diagnosis.collectors.suspicion import Blame
from skipscope.results.records import Fix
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

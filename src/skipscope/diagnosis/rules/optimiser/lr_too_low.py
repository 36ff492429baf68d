"""The learning rate is too low for the length of the run.

- The trial fails, and does better at a higher rate, which the remedy gives.
- The trial fails, and its steps are plainly too small.
- Tight clipping, or a large `eps`, shrinks each step.
- An optimiser that sets its own step size, as Prodigy and Adafactor do, keeps it tiny for the whole run.
  While the steps are still growing, as in a warm-up inside the optimiser, the rate is not judged.
- A scheduler has lowered the rate for a warm-up, and is not stepped.
- The schedule ends long before the run does, as when one for epochs is stepped after each batch. `watch` sees
  this if the rate collapses within about 100 steps.
"""

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.forecast import LEAST_TRAVEL
from skipscope.diagnosis.collectors.loop import VanishedRate
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.optimization import Optimization
from skipscope.diagnosis.collectors.remedies import Remedies, raised, rate_fix
from skipscope.diagnosis.collectors.suspicion import Blame
from skipscope.diagnosis.rules.optimiser.lr_too_high import CONFIRMATION, rate_remedy
from skipscope.trials.result import TrialResult

CHECK = Check(__name__, Stage.DEGREE, after="lr_too_high")
_TOO_LOW = (
    "The learning rate of {{ trial.lr|rates }} is too low for a run of {{ steps|plural('step') }}: "
    "{{ trial|outcome }}." + CONFIRMATION
)
TOO_LOW = Message(
    Harm.DEFINITE,
    _TOO_LOW,
    rate_remedy(
        "Raise it to about {{ better|rates }}{% if is_assumed %}, "
        "{{ 'unless' if interface == 'watch' else 'or pass steps= if' }} the run is much longer{% endif %}"
    ),
)
CLIPPED = Message(
    Harm.DEFINITE,
    _TOO_LOW,
    "Gradients are clipped to {{ clip|spec('g') }}, which shrinks each step. Clip them to about 1.",
)
LARGE_EPS = Message(
    Harm.DEFINITE, _TOO_LOW, "An eps of {{ eps|spec('g') }} shrinks each step. Leave it at 1e-8."
)
OWN_RATE = Message(
    Harm.DEFINITE,
    "The optimiser sets the size of its own steps, and keeps them too small for a run of "
    "{{ steps|plural('step') }}: {{ trial|outcome }}.",
    "Shorten its warm-up or raise its first estimate of the rate, if it has either. Otherwise give it a "
    "higher rate, or train for longer.",
)
LOWERED = Message(
    Harm.MILD,
    _TOO_LOW + " A scheduler has lowered it from {{ better|rates }}.",
    "If that is the start of a warm-up, step the scheduler after each batch"
    "{{ ', and pass it as scheduler= to have it checked' if interface == 'python' }}.",
)
DECAYS_EARLY = Message(
    Harm.DEFINITE,
    "The schedule lowers the rate so soon that the {{ steps|plural('step') }} go only as far as "
    "{{ travel|spec(',.0f') }} at its peak.",
    "{% if interface == 'train' %}Choose later milestones, or another schedule.{% else %}If the schedule "
    "counts epochs, step it once in each epoch, and do not pass it here. Otherwise stretch it over the "
    "run.{% endif %}",
)
VANISHED = Message(
    Harm.MILD,
    "The learning rate fell from {{ peak|spec('.3g') }} to almost nothing within {{ steps|plural('step') }}, "
    "and is now {{ rate|number }}.",
    "If the schedule counts epochs, call scheduler.step() once in each epoch, and not after each batch. "
    "Otherwise stretch it over the run.",
)

_LEAST_FRESH_TRAVEL = 0.05
"""Random weights that a whole run changes by less than this fraction stay random."""
_TIGHT_CLIP, LARGEST_EPS = 0.01, 0.1
_ONLY_DECAY = 0.9
"""The cosine between the weights' change and the direction to zero."""
_DECAYED = 0.05
"""A schedule whose mean is under this fraction of its peak has ended long before the run does."""
_EARLY, _FEWEST_STEPS, _PATIENCE = 100, 20, 3
"""A rate has vanished early before so many full steps. That is told once the run is so many times as long."""


@CHECK.rule
def decays_early(optimization: Optimization, network: Network) -> Fault | None:
    steps, travel = optimization.steps, optimization.schedule.steps
    if not (optimization.has_scheduler and steps and travel < _DECAYED * steps):
        return None
    return DECAYS_EARLY.at(network.last_row, Part.SCHEDULER, steps=steps, travel=travel)


@CHECK.rule
def steps_too_small(
    remedies: Remedies, result: TrialResult, optimization: Optimization, network: Network, blame: Blame | None
) -> Fault | None:
    own, cure = result.trial.lr, remedies.cure
    if cure is None and result.features.get("small_update") and not blame:
        faster = (each for each in remedies.results if sum(each.trial.lr) > sum(own))
        cure = next((each for each in faster if each.is_clearly_better_than(result)), None)
    least = LEAST_TRAVEL if network.is_trained else _LEAST_FRESH_TRAVEL
    is_plain = result.first_update * optimization.schedule.steps <= least and not blame
    is_plain |= result.sets_own_rate and bool(result.features.get("small_update")) and not blame
    # Where eps has swallowed the gradient's steps, those of a weight decay remain.
    if (eps := optimization.largest("eps")) > LARGEST_EPS and result.shrinkage > _ONLY_DECAY:
        cure, is_plain = None, True
    if not (sum(cure.trial.lr) > sum(own) if cure else is_plain):
        return None
    better, row = cure.trial.lr if cure else raised(result, optimization), network.last_row
    values = {"trial": result.trial, "cure": cure, "steps": optimization.planned_steps}
    if better == optimization.initial_rates and not optimization.has_scheduler:
        return LOWERED.at(row, Part.SCHEDULER, Part.OPTIMIZER, better=better, **values)
    if optimization.clip and optimization.clip < _TIGHT_CLIP:
        return CLIPPED.at(row, Part.STEP, clip=optimization.clip, **values)
    if eps > LARGEST_EPS:
        return LARGE_EPS.at(row, Part.OPTIMIZER, eps=eps, **values)
    if result.sets_own_rate:
        return OWN_RATE.at(row, Part.OPTIMIZER, **values)
    fault = TOO_LOW.at(row, Part.OPTIMIZER, better=better, is_assumed=optimization.steps is None, **values)
    return fault.with_fixes(rate_fix(better, own))


@CHECK.rule
def vanishes_early(rates: VanishedRate) -> Fault | None:
    """A schedule that counts epochs, and is stepped after each batch, ends almost at once."""
    if (
        rates.steps != max(_PATIENCE * rates.useful_steps, _FEWEST_STEPS)
        or rates.total >= _EARLY * rates.peak
    ):
        return None
    return VANISHED.at(None, Part.SCHEDULER, peak=rates.peak, steps=rates.useful_steps, rate=rates.rate)

"""A resumed run has lost a part of its state, or has applied it twice. Only `watch` sees this.

- The scheduler is stepped through the past epochs again, on a rate that was saved with their decay.
- The optimiser's state was loaded, but its schedule starts again from the beginning.
- The optimiser that got the state is replaced by a new one before it steps.

A rate that the script sets itself after the load is taken to be meant.
"""

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.checkpoints import ReplacedOptimizer, ResumedRate

CHECK = Check(__name__, Stage.MISTAKE, stops_learning=False)
_JUMP = (
    "The learning rate was saved as {{ saved|spec('.3g') }}, and is {{ now|spec('.3g') }} after resuming. "
)
_LOAD_SCHEDULER = (
    "Save scheduler.state_dict() with the checkpoint. Build the optimiser and the scheduler first, then load "
    "the state of both"
)
DECAYED_TWICE = Message(
    Harm.MILD,
    _JUMP + "The scheduler has applied its decay a second time.",
    _LOAD_SCHEDULER + ", and do not step the scheduler to catch up.",
)
RESTARTED = Message(Harm.MILD, _JUMP + "Its schedule has started again.", _LOAD_SCHEDULER + ".")
LOST_STATE = Message(
    Harm.MILD,
    "An optimiser's state was loaded{% if loaded %} in line {{ loaded.number }}{% endif %}, but a new "
    "optimiser takes the steps, without the saved moments and rate.",
    "Build the optimiser once, and load its state after that.",
)

_CLEAR = 1.4
"""Rates differ clearly by this factor."""


@CHECK.rule
def decayed_twice(rate: ResumedRate) -> Fault | None:
    if rate.by_formula is None or not _CLEAR * rate.now < rate.by_formula < _CLEAR * rate.saved:
        return None
    return DECAYED_TWICE.at(None, rate.line, saved=rate.saved, now=rate.now)


@CHECK.rule
def restarted(rate: ResumedRate) -> Fault | None:
    if not rate.is_restarted or rate.saved / _CLEAR < rate.now < rate.saved * _CLEAR:
        return None
    return RESTARTED.at(None, rate.line, saved=rate.saved, now=rate.now)


@CHECK.rule
def lost_state(found: ReplacedOptimizer) -> Fault:
    return LOST_STATE.at(None, found.built, found.loaded, loaded=found.loaded)

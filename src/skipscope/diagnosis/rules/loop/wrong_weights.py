"""The model that the script ends by evaluating or saving is not the one that it has trained.

- It is an average of the weights whose decay is too slow for the run's length.
- It is a copy from before the training, or a new model into which nothing was loaded.

Only `watch` sees this, as the script ends. A teacher is no such case, nor is a baseline that is evaluated on
the same examples as the trained model.
"""

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.whole_run import UsedCopy

CHECK = Check(__name__, Stage.MISTAKE, stops_learning=False)
_USED = "The model that this line {{ 'saves' if is_saved else 'runs' }} is not the trained one. "
UNTRAINED = Message(
    Harm.MILD,
    _USED + "Its weights are {{ 'unrelated to the trained ones' if is_new else 'still the initial ones' }}.",
    "Use the trained model, or load its state_dict into this one.",
)
LAGS = Message(
    Harm.MILD,
    _USED + "Its weights have come only {{ moved|percent }} of the way from the initial ones.",
    "If it is a moving average, lower its decay, so that 1 / (1 - decay) is at most a tenth of the run's "
    "steps.",
)

_UNRELATED, _UNMOVED, _FAR_BEHIND = 0.15, 0.02, 0.25


@CHECK.rule
def is_behind(copy: UsedCopy) -> Fault | None:
    """After a validation, an early checkpoint may be the best one."""
    if (is_new := abs(copy.likeness) < _UNRELATED) or abs(copy.moved) < _UNMOVED:
        return UNTRAINED.at(None, copy.line, is_saved=copy.is_saved, is_new=is_new)
    if 0 < copy.moved < _FAR_BEHIND and not copy.was_validated:
        return LAGS.at(None, copy.line, is_saved=copy.is_saved, moved=copy.moved)
    return None

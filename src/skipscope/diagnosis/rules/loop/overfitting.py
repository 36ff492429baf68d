"""The validation loss has risen for good, while the training loss has gone on falling.

Only `watch` sees this. It is a note if the script has taken the model's `state_dict` at its best step, or if
the accuracy has not suffered and the loss has kept most of its gain.
"""

from statistics import fmean, median

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.whole_run import Evaluations

CHECK = Check(__name__, Stage.MISTAKE, stops_learning=False)
RISEN = Message(
    Harm.MILD,
    "The validation loss was lowest after step {{ step|spec(',') }}, at {{ best|number }}, and has since "
    "risen to {{ now|number }}, while the training loss fell from {{ before|number }} to {{ after|number }}.",
    "Keep the weights of step {{ step|spec(',') }}, or stop there. More data, augmentation, weight decay or "
    "dropout would let it train for longer.",
)

_LATEST = 3
"""So many evaluations must all be worse."""
_RISE, _GIVEN_BACK, _MOST_GIVEN_BACK = 0.25, 0.2, 0.5
"""As a fraction of the lowest loss, and of the fall to it."""
_LOST_ACCURACY, _FALL = 0.02, 0.2


@CHECK.rule
def has_risen(found: Evaluations) -> Fault | None:
    """One lucky evaluation is no best, so each counts as the median with its neighbours."""
    validation, training = found.validation, found.training.losses
    if validation is None or len(validation.losses) < _LATEST + 2:
        return None
    if validation.classes and not validation.classes.are_trained:
        return None
    steps, losses = zip(*validation.losses, strict=True)
    usual = min(median(losses[max(at - 1, 0) : at + 2]) for at in range(len(losses) - _LATEST))
    best, step = min(zip(losses, steps, strict=True))
    rise, fall = min(losses[-_LATEST:]) - usual, max(losses[0], training[0][1]) - usual
    earlier = [loss for start, loss in training if start < step] or [training[0][1]]
    before, after = (
        fmean(each[-1 - len(earlier) // 5 :]) for each in (earlier, [loss for _, loss in training])
    )
    if not (usual > 0 and rise > max(_RISE * usual, _GIVEN_BACK * fall) and after < (1 - _FALL) * before):
        return None
    accuracies = validation.accuracies
    keeps_accuracy = accuracies and max(accuracies[-_LATEST:]) > max(accuracies) - _LOST_ACCURACY
    is_kept = any(each in found.saved_steps for each, loss in validation.losses if loss <= usual + rise / 4)
    fault = RISEN.at(None, validation.line, step=step, best=best, now=losses[-1], before=before, after=after)
    return fault.with_harm(Harm.SLIGHT, is_kept or (keeps_accuracy and rise < _MOST_GIVEN_BACK * fall))

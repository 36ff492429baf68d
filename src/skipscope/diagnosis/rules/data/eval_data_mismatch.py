"""The inputs of an evaluation are prepared unlike those of the training. Only `watch` sees this.

- They have another scale or centre, as when only one side is normalised or divided by 255.
- The channels of their images are in the opposite order.

The evaluation's loss must be worse too, so augmentation is no such case. Where the targets have moved along
with the inputs, as in a time series, the data itself has changed.
"""

import math

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.whole_run import DataProfile, EvaluatedSet, Evaluations, Moments

CHECK = Check(__name__, Stage.MISTAKE, explains=("overfitting",), stops_learning=False)
_LOSSES = "{% if loss %} Their loss is {{ loss|number }}, against {{ usual|number }} in training.{% endif %}"
RESCALED = Message(
    Harm.MILD,
    "The evaluation's inputs have a mean of {{ now.mean|number }} and a standard deviation of "
    "{{ now.std|number }}, but the model was trained on {{ trained.mean|number }} and "
    "{{ trained.std|number }}." + _LOSSES,
    "Apply the training's scaling and normalisation to the evaluation's inputs too.",
)
REVERSED = Message(
    Harm.MILD,
    "The evaluation's images seem to have their first and third channels swapped, as BGR is for RGB."
    + _LOSSES,
    "Read both sets of images in the same way. OpenCV gives BGR, and Pillow gives RGB.",
)

_FEWEST_EXAMPLES, _WORSE = 32, 1.3
_SCALE, _SHIFT, _GROSS_SCALE = 1.8, 1.0, 3.0
"""The ratio of the standard deviations, and the distance of the means in the smaller of those. The last
needs no loss to confirm it."""
_SURE = 5
"""In standard errors."""


@CHECK.rule
def prepared_differently(found: Evaluations) -> Fault | None:
    training = found.training.profile
    for each in (each for each in found.sets if each.profile.examples >= _FEWEST_EXAMPLES):
        trained, now, loss = training.inputs, each.profile.inputs, each.losses[-1][1] if each.losses else None
        if not (trained and now and found.training.learns) or _have_moved(training.targets, each):
            continue
        if loss is None:
            is_worse = each.has_own_loader and _ratio(trained, now) > _GROSS_SCALE
        else:
            is_worse = loss > _WORSE * each.training_loss > 0
        if is_worse and (_differ(trained, now) or _are_reversed(training, each.profile)):
            return (RESCALED if _differ(trained, now) else REVERSED).at(
                None, each.line, Part.LOADER, trained=trained, now=now, loss=loss, usual=each.training_loss
            )
    return None


def _ratio(first: Moments, second: Moments) -> float:
    low, high = sorted((first.std, second.std))
    return high / low if low else 1.0


def _differ(first: Moments, second: Moments) -> bool:
    is_shifted = abs(first.mean - second.mean) > _SHIFT * min(first.std, second.std) > 0
    return is_shifted or _ratio(first, second) > _SCALE


def _have_moved(trained: Moments | None, evaluated: EvaluatedSet) -> bool:
    """Whether the targets have, or some classes are missing, so that other inputs are to be expected."""
    if trained and (now := evaluated.profile.targets):
        return abs(trained.mean - now.mean) > trained.std / 2 or _ratio(trained, now) > _SCALE**0.5
    return evaluated.classes is not None and not evaluated.classes.are_trained


def _are_reversed(first: DataProfile, second: DataProfile) -> bool:
    """Red and blue have moved by the same amount in opposite directions, to about each other's place."""
    if not len(first.colours) == len(second.colours) == 3:
        return False
    (red, error), _, (blue, _) = first.colours
    (new_red, new_error), _, (new_blue, _) = second.colours
    lead, new_lead = red - blue, new_red - new_blue
    is_clear = abs(lead - new_lead) > 2 * _SURE * math.hypot(error, new_error)
    return is_clear and abs(lead + new_lead) < abs(lead - new_lead) / 3

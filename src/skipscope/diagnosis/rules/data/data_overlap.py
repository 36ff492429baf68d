"""Examples of an evaluation are also training examples, so its score is too good. Only `watch` sees this.

- A part of them are, as after two separate random splits, or after oversampling before the split.
- All of them are, although they are a set of their own, and the script evaluates no other.

To measure the training set beside a held-out one is no fault, nor is to run the model on all the data.
Examples are recognised by their numbers, so those that the training has only seen augmented are not.
"""

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.loop import OFTEN
from skipscope.diagnosis.collectors.whole_run import EvaluatedSet, Evaluations

CHECK = Check(__name__, Stage.MISTAKE, stops_learning=False)
_SPLIT = "Split the data once, before any oversampling or augmentation, and remove the duplicates first."
PARTLY = Message(
    Harm.MILD,
    "Of the evaluation's {{ examples|plural('example') }}, {{ seen|percent }} are also training examples, so "
    "its score is too good.",
    _SPLIT,
)
WHOLLY = Message(
    Harm.MILD,
    "The model has trained on all of the evaluation's {{ examples|plural('example') }}, and is evaluated on "
    "no others, so its score says nothing about new data.",
    "Evaluate on examples that are left out of the training.",
)

_FEWEST, _LEAST_SHARE, _MOST_SHARE, _NEARLY_ALL = 16, 0.1, 0.93, 0.95
_MOST_OF_TRAINING = 0.6


def _recognisable(found: Evaluations) -> list[EvaluatedSet]:
    """Until the training examples recur, some of them have not yet been seen."""
    if not (found.training.profile.are_identifiable and found.training.repeated > _NEARLY_ALL):
        return []
    sets = (
        each for each in found.sets if each.has_targets and each.is_fixed and each.profile.are_identifiable
    )
    return [each for each in sets if each.seen * each.profile.distinct >= _FEWEST]


def _is_part_of_training(found: Evaluations, evaluated: EvaluatedSet) -> bool:
    return evaluated.seen * evaluated.profile.examples < _MOST_OF_TRAINING * found.training.profile.distinct


@CHECK.rule
def partly(found: Evaluations) -> Fault | None:
    for each in _recognisable(found):
        if _LEAST_SHARE <= each.seen < _MOST_SHARE * found.training.repeated and _is_part_of_training(
            found, each
        ):
            return PARTLY.at(None, each.line, Part.LOADER, seen=each.seen, examples=each.profile.examples)
    return None


@CHECK.rule
def wholly(found: Evaluations) -> Fault | None:
    """A held-out set may be kept for the end, so this waits until then."""
    for each in _recognisable(found) if found.is_final and not found.has_held_out else ():
        is_own_set = each.has_own_loader or (_is_part_of_training(found, each) and len(each.losses) >= OFTEN)
        if each.seen >= _NEARLY_ALL and is_own_set and each.profile.examples >= 4 * _FEWEST:
            return WHOLLY.at(None, each.line, Part.LOADER, examples=each.profile.examples)
    return None

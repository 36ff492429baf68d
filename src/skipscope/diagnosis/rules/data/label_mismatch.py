"""The targets do not belong to their inputs.

- An image and its dense target, such as a mask or a depth map, are flipped or turned by separate random
  draws. For masks, separate crops and shifts are found too. A target that is always moved in the same way is
  no such case. A model that is meant to set its inputs upright looks like one.

Only `watch` sees these:

- An evaluation numbers the classes otherwise than the training does.
- The inputs are shuffled without their targets, so that each comes back with another.
- Either in the training or in an evaluation, similar inputs have unrelated targets, and in the other not.
"""

from collections import Counter

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.alignment import Alignment
from skipscope.diagnosis.collectors.whole_run import Evaluations

CHECK = Check(
    __name__,
    Stage.MISTAKE,
    explains=("overfitting", "not_learning", "eval_data_mismatch"),
    stops_learning=False,
)
MOVED_APART = Message(
    Harm.DEFINITE,
    "In at least {{ count }} of {{ examples }} examples, the target lines up with its image only after it is "
    "{{ move }}, and not always in the same way. So the two are probably augmented by separate random draws.",
    "Draw each random transform once, and apply it to both the image and its target, as "
    "torchvision.transforms.v2 does when it is called with an Image and a Mask together.",
)
RENUMBERED = Message(
    Harm.MILD,
    "The evaluation's accuracy is {{ accuracy|percent }}, but would be {{ renumbered|percent }} if its "
    "classes were numbered otherwise: {{ pairs|few }}.",
    "Number the classes once, and use that table for all the data. ImageFolder and LabelEncoder number only "
    "the classes that they find.",
)
RESHUFFLED = Message(
    Harm.DEFINITE,
    "The same inputs come back with other targets, as often as if those were drawn at random.",
    "Shuffle the inputs and the targets by one permutation, and take both by the same indices.",
)
UNRELATED = Message(
    Harm.DEFINITE,
    "Similar inputs have similar targets in the {{ sound }}'s data, but unrelated ones in the {{ other }}'s, "
    "and the evaluation is no better than a guess.",
    "Shuffle, sort and filter the {{ other }}'s inputs and targets together.",
)

_RENUMBERED, _GAIN, _FEWEST_EXAMPLES = 0.7, 0.2, 32
"""The accuracy that other numbers must give, and what they must add to it."""
_RELATED, _UNRELATED, _RANDOM, _FEWEST_STEPS = 0.4, 0.12, 0.8, 100
_MOVED_SHARE, _MARGIN = 1 / 8, 3
"""Up to one target in twenty seems moved by chance. The margin, in examples, allows for small samples."""


@CHECK.rule
def moved_apart(alignment: Alignment) -> Fault | None:
    for move, counts in ("flipped or turned", alignment.turns), ("shifted", alignment.shifts):
        count = counts.total() - counts[0]
        if count >= _MOVED_SHARE * alignment.examples + _MARGIN and _varies(counts):
            return MOVED_APART.at(None, Part.LOADER, count=count, examples=alignment.examples, move=move)
    return None


def _varies(counts: Counter[int]) -> bool:
    return max(counts.values()) < (1 - _MOVED_SHARE) * counts.total()


@CHECK.rule
def renumbered(found: Evaluations) -> Fault | None:
    """Classes that are no longer trained, or not yet, are taken for others without any mistake."""
    for each in found.sets if found.training.learns else ():
        if (classes := each.classes) and classes.are_trained and each.profile.examples >= _FEWEST_EXAMPLES:
            least = max(classes.accuracy + _GAIN, classes.commonest + _GAIN / 2, _RENUMBERED)
            if classes.renumbered > least > max(each.accuracies):
                pairs = [f"{label} as {predicted}" for label, predicted in classes.renumbering]
                return RENUMBERED.at(None, each.line, Part.LOADER, pairs=pairs, **classes._asdict())
    return None


@CHECK.rule
def reshuffled(found: Evaluations) -> Fault | None:
    training = found.training
    is_random = training.profile.are_identifiable and (training.relabelled or 0) > _RANDOM
    return RESHUFFLED.at(None, Part.LOADER) if is_random and not training.learns else None


@CHECK.rule
def unrelated(found: Evaluations) -> Fault | None:
    evaluated, trained = found.validation, found.training.profile.neighbour_agreement
    if not (evaluated and evaluated.classes) or trained is None or found.training.steps < _FEWEST_STEPS:
        return None
    own = evaluated.profile.neighbour_agreement
    if own is None or not (found.is_final or evaluated.accuracies[1:]):
        return None
    is_guess = max(evaluated.accuracies) < evaluated.classes.commonest + _GAIN / 2
    if not (is_guess and min(own, trained) < _UNRELATED and max(own, trained) > _RELATED):
        return None
    if own < trained:
        return UNRELATED.at(None, evaluated.line, Part.LOADER, sound="training", other="evaluation")
    return UNRELATED.at(None, Part.LOADER, sound="evaluation", other="training")

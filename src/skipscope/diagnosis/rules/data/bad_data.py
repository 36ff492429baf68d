"""A batch holds something that spoils the loss, or the batches are sorted by class.

- An input or a target is NaN or infinite.
- One value lies far outside the others, as a code for a missing value does.
- A label is not one of the output's classes.
- A batch has no target that counts, or an example's targets make the loss NaN.
- Most batches hold only one class, since the data is sorted and not shuffled.

The search ends after 500 batches or 33 million numbers, which is seven batches of 32 photos at 224 pixels. If
those are sorted, twelve more are taken from all over the epoch. `checked` gives the count.
"""

import math

from skipscope.capture import Batch
from skipscope.diagnosis.check import Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.batches import FEWEST_ALIKE, BatchSearch, Flaw, FlawKind
from skipscope.diagnosis.collectors.network import Network

CHECK = Check(__name__, Stage.BEFORE_TRIAL, explains_all=True)
_IN, _EXAMPLE = "In {{ batch|batch }}, ", "{{ 'an example' if example is none else 'example %d' % example }}"
NOT_FINITE = Message(
    Harm.FATAL,
    _IN + _EXAMPLE + " has NaN or infinite {{ kind }}, which would spoil every weight.",
    "Drop or fill the missing {{ kind }}. If they were standardised, look for a column that never varies.",
)
NO_TARGET = Message(
    Harm.FATAL,
    _IN
    + "{{ 'there is no target' if value is none else 'every target is %g' % value }}, which leaves the loss "
    "nothing to average, and makes it NaN.",
    "Skip such batches, or divide by a count that is clamped to at least 1.",
)
NO_SUCH_CLASS = Message(
    Harm.FATAL,
    _IN + _EXAMPLE + " has the label {{ value }}, but the output's classes run from 0 to {{ classes - 1 }}.",
    "Number the classes from 0, widen the last layer, or name this label as ignore_index.",
)
OUTLIER = Message(
    Harm.FATAL,
    _IN + _EXAMPLE + " holds {{ value|number }}, which is far outside the other values, and swamps the loss.",
    "If it stands for a missing value, drop or fill it. Otherwise clip it.",
)
SPOILS_LOSS = Message(
    Harm.FATAL,
    f"{_IN}the targets of {_EXAMPLE} make the loss NaN or infinite, as when none of them is valid.",
    "Leave such examples out, or divide by a count that is clamped to at least 1.",
)
SORTED = Message(
    Harm.MILD,
    "In {{ pure|spec(',') }} of {{ batches|spec(',') }} batches, all examples are of one class, so each "
    "stretch of training undoes the one before.",
    "Shuffle the data, as DataLoader(..., shuffle=True) does.",
)

_MESSAGES: dict[FlawKind, Message] = {
    "inputs": NOT_FINITE,
    "targets": NOT_FINITE,
    "no_target": NO_TARGET,
    "no_such_class": NO_SUCH_CLASS,
    "outlier": OUTLIER,
    "loss": SPOILS_LOSS,
}
_FEWEST_RUNS = 4


@CHECK.rule
def spoils_loss(flaw: Flaw, network: Network | None) -> Fault:
    place = Part.LOSS if flaw.kind in ("no_target", "loss") else Part.LOADER
    return _MESSAGES[flaw.kind].at(network.first_row if network else None, place, **vars(flaw))


@CHECK.rule
def sorted_by_class(search: BatchSearch, batch: Batch, network: Network) -> Fault | None:
    """Small batches may be of one class by chance, so a few in a row are taken together."""
    classes, run = search.classes, math.ceil(FEWEST_ALIKE / batch.count)
    runs = (classes[start : start + run] for start in range(0, len(classes) - run + 1, run))
    pure = [each for alike in runs if len(set(alike)) == 1 for each in alike if each is not None]
    if len(set(pure)) < 2 or len(pure) < max(len(classes) / 2, _FEWEST_RUNS * run):
        return None
    return SORTED.at(network.first_row, Part.LOADER, pure=len(pure), batches=len(classes))

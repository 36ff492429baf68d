"""The targets do not belong to their inputs.

- An image and its dense target, such as a mask or a depth map, are flipped or turned by separate random
  draws. For masks, separate crops and shifts are found too. A target that is always moved in the same way is
  no such case. A model that is meant to set its inputs upright looks like one.
"""

from collections import Counter

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.alignment import Alignment

CHECK = Check(__name__, Stage.MISTAKE, stops_learning=False)
MOVED_APART = Message(
    Harm.DEFINITE,
    "In at least {{ count }} of {{ examples }} examples, the target lines up with its image only after it is "
    "{{ move }}, and not always in the same way. So the two are probably augmented by separate random draws.",
    "Draw each random transform once, and apply it to both the image and its target, as "
    "torchvision.transforms.v2 does when it is called with an Image and a Mask together.",
)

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

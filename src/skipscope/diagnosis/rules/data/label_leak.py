"""The output sees its own target, so the loss falls although the model learns only to copy.

- A feature of the inputs is the target itself.
- A sequence's targets are not shifted, or are shifted the wrong way.
- A position sees a later input, through a wrong or missing causal mask, a convolution that is padded on both
  sides, or a bidirectional layer.
"""

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.leak import Dependence, SeenTargets
from skipscope.diagnosis.collectors.network import Network
from skipscope.graph import Node, ops

CHECK = Check(__name__, Stage.MISTAKE, stops_learning=False)
IN_FEATURES = Message(
    Harm.MILD,
    "Feature {{ match.feature }} of the inputs is the target itself, so the model need only copy it.",
    "Leave it out of the inputs.",
)
EARLIER_INPUT = Message(
    Harm.FATAL,
    "The target of each position is the input before it, so the model only learns to repeat.",
    "Shift the other way: the output at each position is to predict the next input.",
)
LATER_INPUT = Message(
    Harm.FATAL,
    "The target of each position is the input {{ match.shift|plural('position') }} later, and the output at "
    "position {{ position }} depends on that input. The loss will fall, but the model only learns to copy, "
    "and fails when it has to predict.",
    "Hide later positions: give attention a causal mask and check its direction and diagonal, pad "
    "convolutions on the left only, and use no bidirectional layer.",
)
SAME_INPUT = Message(
    Harm.FATAL,
    "The target of each position is the input at that same position, so the model only learns to copy.",
    "Shift the targets by one, as in inputs = tokens[:, :-1] and targets = tokens[:, 1:], or start a "
    "decoder's input with a start token.",
)

_OWN_POSITION = 3
"""An output reads its own position if a change there moves it this many times more than the earlier ones."""


@CHECK.rule
def sees_target(seen: SeenTargets, network: Network) -> Fault | None:
    row = network.last_row
    for each in seen.dependences:
        if each.match.axis is None:
            return IN_FEATURES.at(row, Part.LOADER, match=each.match)
        if each.match.shift > 0:
            node = next(filter(_mixes_positions, network.graph.nodes), None)
            return LATER_INPUT.at(row, node, Part.LOSS, match=each.match, position=each.position)
        if each.match.shift < 0 or _copies_own_input(each):
            return (EARLIER_INPUT if each.match.shift else SAME_INPUT).at(row, Part.LOSS)
    return None


def _mixes_positions(node: Node) -> bool:
    return node.op in ops.RECURRENT or node.op == "softmax" or "attention" in node.op or "conv" in node.op


def _copies_own_input(seen: Dependence) -> bool:
    """False for an autoencoder of sequences, which is meant to see its targets."""
    is_causal = bool(seen.later) and not seen.earlier
    return is_causal if seen.is_real else seen.own > _OWN_POSITION * seen.earlier

"""A language model's targets are its inputs at the wrong distance, so it learns to skip a token.

The usual cause is labels that are already shifted, and a model that shifts them again, as those of
`transformers` do. A model with several heads, each for another distance, is no such case.
"""

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.leak import SeenTargets
from skipscope.diagnosis.collectors.network import Network

CHECK = Check(__name__, Stage.MISTAKE, stops_learning=False)
TOO_FAR = Message(
    Harm.DEFINITE,
    "The target of each position is the token {{ shift }} positions later, and not the next one, so the "
    "model will skip tokens when it generates.",
    "Shift the labels only once. A model of transformers shifts them itself, so give it labels=input_ids.",
)


@CHECK.rule
def too_far(seen: SeenTargets, network: Network) -> Fault | None:
    """An output that sees its target has a leak instead."""
    if seen.dependences or (shift := min(seen.token_shifts, default=0)) < 2:
        return None
    return TOO_FAR.at(network.last_row, Part.LOSS, shift=shift)

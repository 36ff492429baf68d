"""A language model's end token is in the inputs, but is always masked in the targets.

The usual cause is a pad token that is the end token too, so that masking the padding hides both. The loss
falls, but the model never learns to stop.

Text that is only padded is no fault. So the token must also end the longest row of each batch, or follow
answers whose prompts are masked, and those must not already end in a token of their own.
"""

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.batches import BatchSearch

CHECK = Check(__name__, Stage.MISTAKE, stops_learning=False)
MASKED_END = Message(
    Harm.MILD,
    "The token {{ token }} follows the last target in {{ count|plural('example') }}, but is never a target "
    "itself, so the model does not learn to stop.",
    "Give the padding a token of its own, or mask the labels by each example's length, and end each example "
    "with the end token.",
)

_FEWEST_ENDS, _NEARLY_ALL = 16, 0.9


@CHECK.rule
def end_is_masked(search: BatchSearch) -> Fault | None:
    """An answer of one token is a class, which needs no end."""
    ends = search.token_ends
    if (stretches := ends.last.total()) < _FEWEST_ENDS or ends.targets.total() < 2 * stretches:
        return None
    ((token, count),) = ends.following.most_common(1)
    has_own_end = max(ends.last.values()) > _NEARLY_ALL * stretches
    if count < _NEARLY_ALL * stretches or token in ends.targets or has_own_end:
        return None
    is_no_padding = ends.unpadded_batches > _NEARLY_ALL * ends.batches
    ends_answers = ends.prompted_rows > _NEARLY_ALL * ends.rows
    return (
        MASKED_END.at(None, Part.LOADER, token=token, count=count) if is_no_padding or ends_answers else None
    )

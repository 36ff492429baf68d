"""The replicas of a distributed run drift apart, so each learns only from its own share of the data.

- The model is called past its `DistributedDataParallel`, as `ddp.module(x)`, or always under `no_sync`.
- It is wrapped, but the ranks' weights differ all the same.
- The ranks start from the same weights, and never communicate while they train.

Only `watch` sees this. The last two need the next rank to be watched too, as all are under `torchrun`.
"""

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.whole_run import OtherRank, UnsyncedWrapper

CHECK = Check(__name__, Stage.MISTAKE, stops_learning=False)
BYPASSED = Message(
    Harm.MILD,
    "In {{ steps|plural('step') }}, DistributedDataParallel has never averaged the gradients, so each of the "
    "{{ ranks }} ranks trains a model of its own.",
    "Call the wrapper itself, and not its module or the model from before it was wrapped. Under no_sync, "
    "leave the last pass of each step outside.",
)
DRIFTED = Message(
    Harm.MILD,
    "After {{ steps|plural('step') }}, the weights of two ranks differ by {{ gap|percent }} of the way that "
    "they have moved, although they are in DistributedDataParallel.",
    "Give every rank the same learning rate and the same steps, change no weight on one rank alone, and run "
    "every pass through the wrapper.",
)
ALONE = Message(
    Harm.MILD,
    "The ranks start from the same weights, but never communicate while they train, so each trains a model "
    "of its own.",
    "Wrap the model in DistributedDataParallel, and call the wrapper.",
)

_GAP = 0.05


@CHECK.rule
def bypassed(found: UnsyncedWrapper) -> Fault:
    return BYPASSED.at(None, found.line, steps=found.steps, ranks=found.ranks)


@CHECK.rule
def drifted(other: OtherRank) -> Fault | None:
    if not other.gap > _GAP:
        return None
    if other.is_wrapped:
        return DRIFTED.at(None, Part.OPTIMIZER, steps=other.steps, gap=other.gap)
    return ALONE.at(None, Part.OPTIMIZER) if other.starts_alike and not other.has_communicated else None

"""One example's output depends on another example of its batch, in eval mode.

The usual causes are a missing `batch_first=True`, a `view` where a `permute` was meant, and a softmax or a
mean over the wrong axis.

Examples that are packed into one row must not read each other either. They are known by an input of positions
that start again inside the row. Text that is only joined, with positions that run on, is no such case.

Two designs mix examples on purpose, and are not reported:

- The examples are the nodes of a graph, whose edges are given by indices or by an adjacency matrix.
- They meet only to be scored against each other, as with in-batch negatives.
"""

from skipscope.diagnosis.check import Built, Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.leak import SeenTargets
from skipscope.diagnosis.collectors.mixing import Mixing
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.packing import PackedMixing

CHECK = Check(
    __name__,
    Stage.MISTAKE,
    explains=(
        "label_leak",
        "vanishing_activations",
        "collapse",
        "chaos",
        "rank_collapse",
        "vanishing_gradients",
        "slow_learning",
    ),
)
MIXED = Message(
    Harm.DEFINITE,
    "Each example's signal depends on other examples of its batch, from the {{ node|operation }} on.",
    "Check the axes there. Pass batch_first=True to attention and recurrent layers, and swap axes with "
    "permute, never with view or reshape.",
)
PACKED = Message(
    Harm.MILD,
    "Examples that are packed into one row read each other: the positions start again at token "
    "{{ position|spec(',') }}, but the features after it depend on the tokens before it.",
    "Give attention a mask with a block for each example. A model of transformers makes one from "
    "position_ids if it has attention_mask=None and use_cache=False. If the parts of a row belong together, "
    "ignore this finding.",
)


@CHECK.rule
def examples_mix(mixing: Mixing, network: Network) -> Fault:
    node = mixing.node
    return MIXED.at(network.row_near(node.outputs[0]), Built.of(node), node=node)


@CHECK.rule
def packed_examples_mix(mixing: PackedMixing, seen: SeenTargets | None) -> Fault | None:
    """A model that sees later tokens too has a leak, which is worse."""
    if seen and any(each.match.shift > 0 for each in seen.dependences):
        return None
    return PACKED.at(None, Part.LOADER, Part.LOSS, position=mixing.position)

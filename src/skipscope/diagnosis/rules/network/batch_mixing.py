"""One example's output depends on another example of its batch, in eval mode.

The usual causes are a missing `batch_first=True`, a `view` where a `permute` was meant, and a softmax or a
mean over the wrong axis.

Two designs mix examples on purpose, and are not reported:

- The examples are the nodes of a graph, whose edges are given by indices or by an adjacency matrix.
- They meet only to be scored against each other, as with in-batch negatives.
"""

from skipscope.diagnosis.check import Built, Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.mixing import Mixing
from skipscope.diagnosis.collectors.network import Network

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


@CHECK.rule
def examples_mix(mixing: Mixing, network: Network) -> Fault:
    node = mixing.node
    return MIXED.at(network.row_near(node.outputs[0]), Built.of(node), node=node)

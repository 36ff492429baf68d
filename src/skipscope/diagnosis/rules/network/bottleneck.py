"""A layer leaves nothing, or only a few numbers, of each input.

- A norm or a softmax runs over only one number.
- A pooling averages just what the norm before it has centred.
- A layer is far narrower than both the input and the output.

No weights can help. A narrow layer is no fault where the target is the input, as in an autoencoder, and is
only a note if the run learns well in spite of it.
"""

import math

from skipscope.diagnosis.check import Built, Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.network import Network
from skipscope.graph import Node, Value
from skipscope.graph.layers import NORMS
from skipscope.graph.nodes import ancestors
from skipscope.graph.topology import numbers_per_input
from skipscope.results.records import Layer

CHECK = Check(
    __name__,
    Stage.MISTAKE,
    after="low_precision",
    explains=("rank_collapse",),
    explains_all=True,
    is_repairable=True,
)
CONSTANT = Message(
    Harm.FATAL,
    "Nothing of the input is left after {{ row|layer }}: "
    "{% if row.op == 'layer_norm' %}a norm over one feature subtracts that feature from itself"
    "{% elif row.op == 'group_norm' %}a norm over groups of one number subtracts each number from itself"
    "{% elif row.op in ('softmax', 'log_softmax') %}a softmax over one unit is always 1"
    "{% else %}it averages just what the norm before it has centred{% endif %}. No initialisation can help.",
    "Remove this layer, or apply it over an axis that has more features.",
)
NARROW = Message(
    Harm.MILD,
    "Only {{ kept|plural('number') }} of each input can pass {{ row|layer }}, and the output has "
    "{{ wanted|spec(',') }}. No initialisation can help.",
    "Widen this layer or, if it pools, pool over positions and not over channels.",
)

_NARROW, _NARROWING = 4, 3
"""A layer is a bottleneck with fewer numbers than this, where input and output have so many times more."""
_DISTINCT_ANGLE, _ROUNDING = 0.01, 1e-5
"""Inputs at least this far apart are erased if only float32's rounding error of their difference is left."""


@CHECK.rule
def leaves_nothing(network: Network) -> Fault | None:
    for node, row in network.rows.items():
        source = next((value for value in node.inputs if value.signal), None)
        if source and (_has_one_number(node, source) or _averages_centred(node, row, network.before(source))):
            return CONSTANT.at(row, Built.of(node)).with_harm(Harm.MILD, not node.trunk)
    return None


@CHECK.rule
def leaves_little(network: Network) -> Fault | None:
    main = network.graph.sources[0]
    wanted, given = numbers_per_input(network.graph.output) or 0, numbers_per_input(main) or math.inf
    widths = {node: numbers_per_input(node.outputs[0]) or math.inf for node in network.rows if node.trunk}
    narrow = (
        node for node, kept in widths.items() if kept < _NARROW and _NARROWING * kept <= min(wanted, given)
    )
    # A side input, such as a time, may have few numbers.
    node = min(
        (each for each in narrow if main in ancestors(each.inputs)), key=widths.__getitem__, default=None
    )
    if node is None:
        return None
    fault = NARROW.at(network.rows[node], Built.of(node), kept=widths[node], wanted=wanted)
    return fault.with_harm(Harm.FATAL, widths[node] == 1)


def _has_one_number(node: Node, source: Value) -> bool:
    """Whether it normalises each number by itself."""
    if node.op == "layer_norm":
        shape = node.arg(1, "normalized_shape")
        return (shape if isinstance(shape, int) else math.prod(shape)) == 1
    if node.op == "group_norm":
        return math.prod(source.shape[1:]) == node.arg(1, "num_groups")
    dim = node.arg(1, "dim") if node.op in ("softmax", "log_softmax") else None
    return isinstance(dim, int) and source.shape[dim] == 1 and node.trunk


def _averages_centred(node: Node, row: Layer, before: Layer | None) -> bool:
    if not (before and before.op in NORMS and ("avg_pool" in node.op or node.op in ("mean", "sum"))):
        return False
    return (
        before.angle > _DISTINCT_ANGLE and row.rms * min(row.angle, 1) < _ROUNDING * before.rms * before.angle
    )

"""How many inputs and positions the theory follows. That depends on the graph alone, never on a clock."""

from math import isqrt, prod

import numpy as np

from skipscope.graph import Graph, Node, ops
from skipscope.graph.layers import weight_layer
from skipscope.theory.context import MOST_CHANNEL_GROUPS, Context, count_positions, require_budget
from skipscope.theory.gaussian.marginal import Array
from skipscope.theory.registry import ACTIVATIONS

_WORKING_MATRICES = 64  # the budget for the rules' temporary matrices, beside those kept for gradients
_FEWEST_POSITIONS = 25  # rather than use a grid coarser than 5 × 5, use fewer inputs

# Costs are counted in the multiplications that a layer of weights does in the same time.
_ELEMENT_COST = 60  # of each number that the model writes
_PAIR_COST = 600  # of each pair of points, at each operation of the theory
_NODE_COST = 350_000  # of calling one of the model's operations
_STEP_COST = 10_000_000  # of one operation of the theory, on the fewest points
_MOST_PASSES, _FEWEST_STEPS = 12, 2500
_FEWEST_POINTS, _MOST_POINTS = 102, 300
_FEWEST_INPUTS = 6
_OVERRUN = 1.5  # of the points, to fit all positions: a nearly full grid saves little and biases averages
_QUICK_TOLERANCE = 3e-3


def within_memory(graph: Graph, memory: int) -> Context:
    """The largest limits that keep a prediction of `graph` within `memory` bytes."""
    weighted = _weighted(graph)
    points = _points_in_memory(weighted, memory)
    wanted = min(_real_positions(graph), _FEWEST_POSITIONS)
    inputs = min(graph.inputs, max(min(4, points // 4), points // wanted))
    marginals = any(map(_stays_non_gaussian, weighted))
    return Context(inputs, max(1, points // inputs), marginals=marginals, batch_size=graph.inputs)


def within_time(graph: Graph, memory: int) -> Context:
    """Limits with which the matrices cost about as much as a pass of the model, on typical inputs."""
    weighted = _weighted(graph)
    steps = sum(node.op not in ops.MOVES for node in weighted) * _groups(weighted)
    points = isqrt(sum(map(_cost, weighted)) // (_PAIR_COST * max(1, steps)))
    most, positions = min(_MOST_POINTS, _points_in_memory(weighted, memory)), _real_positions(graph)
    points = min(max(points, _FEWEST_POINTS), most)
    inputs = min(graph.inputs, max(_FEWEST_INPUTS, points // positions))
    if points < inputs * positions <= min(most, _OVERRUN * points):
        points = inputs * positions
    return Context(
        inputs,
        max(1, points // inputs),
        marginals=any(map(_stays_non_gaussian, weighted)),
        batch_size=graph.inputs,
        chosen=typical_inputs(graph, inputs),
        tolerance=_QUICK_TOLERANCE,
        effort=0,
        quick=True,
    )


def most_steps(graph: Graph) -> int:
    """How many operations a quick run may take. That binds only on thousands of tiny ones, as in a loop."""
    one_pass = sum(_cost(node) + _NODE_COST for node in _weighted(graph))
    return max(_FEWEST_STEPS, _MOST_PASSES * one_pass // _STEP_COST)


def typical_inputs(graph: Graph, count: int) -> list[int] | None:
    """Inputs whose mean measured angle is close to the whole batch's at every row. None for the first ones.

    Each input is exchanged in turn for the best other one, until that no longer helps.
    """
    rows = [each.numpy() for node, each in graph.pair_angles.items() if node.outputs[0].batch]
    if not rows or count >= len(rows[0]):
        return None
    angles: Array = np.nan_to_num(np.stack(rows))
    size = len(rows[0])
    angles[:, range(size), range(size)] = 0
    wanted = angles.sum((1, 2)) / (size * (size - 1)) * count * (count - 1)
    chosen = list(range(count))
    for _ in range(3):
        before = set(chosen)
        for place in range(count):
            others = chosen[:place] + chosen[place + 1 :]
            to_others = angles[:, others].sum(1)
            totals = to_others[:, others].sum(1, keepdims=True) + 2 * to_others
            errors = abs(totals - wanted[:, None]).sum(0)
            errors[others] = np.inf
            chosen[place] = int(errors.argmin())
        if set(chosen) == before:
            break
    return sorted(chosen)


def _weighted(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.outputs[0].weighted]


def _real_positions(graph: Graph) -> int:
    return max((count_positions(node, graph.inputs) for node in _weighted(graph)), default=1)


def _groups(weighted: list[Node]) -> int:
    """The mean number of matrices in a state."""
    joins = any(node.op in ("cat", "pad") and _feeds_layer(node) for node in weighted)
    return (MOST_CHANNEL_GROUPS + 1) // 2 if joins else 1


def _points_in_memory(weighted: list[Node], memory: int) -> int:
    require_budget(memory)
    kept = sum(node.op not in ops.MOVES for node in weighted) // 2
    return max(8, isqrt(int(memory) // (8 * (_WORKING_MATRICES + kept) * _groups(weighted))))


def _cost(node: Node) -> int:
    """Of the real operation."""
    if node.op in ops.MOVES:
        return 0
    layer = weight_layer(node)
    return prod(node.outputs[0].shape) * (_ELEMENT_COST + (layer.fan_in if layer else 0))


def _stays_non_gaussian(node: Node) -> bool:
    """Whether an activation's result goes on without meeting weights, which make it Gaussian again."""
    return node.op in ACTIVATIONS and _reaches_sum_or_norm(node)


def _reaches_sum_or_norm(node: Node) -> bool:
    """Directly or through copies, such as a shortcut that is an `nn.Identity`."""
    return any(
        user.op in ("add", "sub")
        or "norm" in user.op
        or (user.op in ops.COPIES and _reaches_sum_or_norm(user))
        for user in node.outputs[0].users
    )


def _feeds_layer(node: Node) -> bool:
    """Whether a concatenation reaches later layers, and is not just a step inside attention."""
    return not all(
        user.op in ops.MOVES | ops.PRODUCTS | {"mul"} or "attention" in user.op
        for user in node.outputs[0].users
    )

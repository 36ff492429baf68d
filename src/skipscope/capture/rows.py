"""Decides which operations get a row, what each is called, and which lie on the trunk."""

from collections import Counter

from skipscope.graph import Node, Value, ops
from skipscope.graph.elementwise import inner_steps

MOST_SCORE_STEPS = 24
"""Scaling, masks, softmax and dropout take fewer operations than this, however they are written."""


def leading_to(output: Value, nodes: list[Node]) -> list[Node]:
    """The nodes on which `output` depends. The rest are forgotten, also as users."""
    needed, kept = {output}, []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    kept.reverse()
    for node in kept:
        for value in dict.fromkeys(node.inputs):
            value.users.append(node)
    return kept


def name_rows(nodes: list[Node]) -> None:
    """Set `trunk` and `name`. The last node is the output's."""
    signals = [node for node in nodes if node.outputs[0].signal]
    _mark_trunk(signals)
    hidden = inner_steps(nodes) | _attention_scores(signals) | _statistics(signals)
    rows = [
        node
        for node in signals
        if node is nodes[-1] or (not node.opaque and (node.ends_leaf or _worth_a_row(node, hidden)))
    ]
    calls: Counter[str] = Counter()
    for node in sorted(rows, key=lambda node: not node.ends_leaf):  # module paths have the first claim
        op = "output" if node.op == "identity" else node.op
        name = node.module if node.ends_leaf else f"{node.module}.{op}".lstrip(".")
        calls[name] += 1
        node.name = name if calls[name] == 1 else f"{name}:{calls[name]}"


def _worth_a_row(node: Node, hidden: set[Node]) -> bool:
    """Once the batch is lost, as in the arithmetic of boxes or of routing, only weights get a row."""
    if node.op in ops.MOVES or node in hidden:
        return False
    return node.outputs[0].batch is not None or any(value.parameters for value in node.inputs)


def _mark_trunk(nodes: list[Node]) -> None:
    last_use = {value: node for node in nodes for value in node.inputs if value.signal}
    live: set[Value] = set()
    for node in nodes:
        live.update(value for value in node.inputs if value.signal)
        live.difference_update(value for value in node.inputs if last_use.get(value) is node)
        node.trunk = not live
        live.update(value for value in node.outputs if value in last_use)


def _attention_scores(nodes: list[Node]) -> set[Node]:
    """From a product of queries and keys to the weights that mix values. These compare tokens, and are
    no features of an input."""
    steps: dict[Value, list[Node]] = {}
    scores: set[Node] = set()
    for node in nodes:
        carried = [steps[value] for value in node.inputs if value in steps]
        if node.op in ops.PRODUCTS:
            if carried and any(step.op == "softmax" for step in carried[0]):
                scores.update(carried[0])
            elif sum(value.signal for value in node.inputs) >= 2:
                steps[node.outputs[0]] = [node]
        elif carried and len(carried[0]) < MOST_SCORE_STEPS and not node.trunk:
            steps[node.outputs[0]] = [*carried[0], node]
    return scores


def _statistics(nodes: list[Node]) -> set[Node]:
    """The means and variances of a normalisation written out by hand."""
    found: set[Node] = set()
    for node in nodes:
        follows = all(value.node in found for value in node.inputs if value.signal)
        if not node.trunk and (
            node.op in ops.REDUCTIONS or (follows and node.op in ops.ELEMENTWISE | ops.MOVES)
        ):
            found.add(node)
    squares = {
        value.node
        for node in found
        for value in node.inputs
        if value.node and value.node.op in ("pow", "square", "mul") and value.users == [node]
    }
    return found | squares

"""Follows a value back through the operations that only add, scale or rearrange, and keeps the sign."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from skipscope.graph import ops
from skipscope.graph.nodes import Node, Value

_ADDING = frozenset({"add", "cat", "stack", "hstack", "vstack", "where"})
_ADD_OR_SUBTRACT = "add", "sub", "rsub"
_KEEPING = ops.MOVES | ops.LOOKUPS | {"sum", "mean", "nanmean", "masked_select", "masked_fill", "diagonal"}
CLIPS = frozenset({"clamp", "clamp_min", "clamp_max", "minimum", "maximum"})


class Term(NamedTuple):
    value: Value
    sign: int
    path: tuple[tuple[Node, int], ...]
    """The operations that were passed on the way back to it, each with the sign of its result."""


def terms_of(values: list[Value], through: Container[str] = (), *, with_data: bool = False) -> Iterator[Term]:
    """These values, and all that has a gradient and goes into them with a known sign, nearest first.

    A tensor as a factor is taken to be positive, as a mask is. The operations `through` keep the sign.
    `with_data`, what has no gradient is followed too.
    """
    pending, seen = [Term(each, 1, ()) for each in values], set[tuple[Value, int]]()
    for value, sign, path in pending:
        if (value, sign) not in seen:
            seen.add((value, sign))
            yield Term(value, sign, path)
            if node := value.node:
                operands = (
                    (each, own) for each, own in _signed(value, through) if with_data or each.requires_grad
                )
                pending += [Term(each, sign * own, (*path, (node, sign))) for each, own in operands]


def last_terms(values: list[Value]) -> set[Value]:
    """Those of their terms that are no sums or multiples of others."""
    terms = list(terms_of(values))
    passed = {node for each in terms for node, _ in each.path}
    return {each.value for each in terms if each.value.node not in passed}


def unsigned(value: Value) -> tuple[Value, int]:
    """What is left of it without minus signs, constant factors and moves, and the sign that those gave it."""
    sign = 1
    while (
        (node := value.node) and len(operands := _signed(value, ())) == 1 and node.op not in _ADD_OR_SUBTRACT
    ):
        value, sign = operands[0][0], sign * operands[0][1]
    return value, sign


def _signed(value: Value, through: Container[str]) -> list[tuple[Value, int]]:
    if (node := value.node) is None or not node.inputs:
        return []
    op, inputs = node.op, node.inputs
    if op == "broadcast_tensors":
        return [(inputs[node.outputs.index(value)], 1)]
    if op in _ADDING or (op in CLIPS and op in through):
        return [(each, 1) for each in inputs]
    if op in _KEEPING or op in through:
        return [(inputs[0], 1)]
    if op in ("neg", "nll_loss", "rdiv", "reciprocal"):
        return [(inputs[0], -1)]
    if op in ("sub", "rsub"):
        signs = zip(node.args, (1, -1) if op == "sub" else (-1, 1), strict=False)
        return [(each, sign) for each, sign in signs if isinstance(each, Value)]
    if op in ("mul", "div") and len(inputs) == 1:
        is_negative = any(isinstance(each, int | float) and each < 0 for each in node.args)
        return [(inputs[0], -1 if is_negative else 1)]
    if op == "div":
        return [(inputs[0], 1), (inputs[1], -1)][: 1 if inputs[0].requires_grad else 2]
    pairs = zip(inputs, inputs[::-1], strict=True) if op == "mul" else ()
    return [(each, 1 if other.requires_grad else unsigned(other)[1]) for each, other in pairs]

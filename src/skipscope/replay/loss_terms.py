"""Notes the numbers that a pass adds up to make its loss, and reads in the source what they are called."""

import ast
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from skipscope.capture.source import statement_at
from skipscope.graph import Node, Value
from skipscope.graph.nodes import Line
from skipscope.replay.device_buffer import DeviceBuffer, Reading, is_readable

_MOST_TERMS, _LONGEST_NAME = 8, 40


class LossTerms:
    def __init__(self, buffer: DeviceBuffer) -> None:
        self._buffer = buffer
        self._sums: dict[Value, list[tuple[Line | None, Reading, int]]] = {}
        """For the latest, each term with the line that adds it, and its sign."""

    def operation(self, node: Node, args: Any) -> None:
        """An addition or a subtraction of scalars, whose result has a gradient."""
        tensors, terms = [each for each in args[:2] if isinstance(each, Tensor)], []
        if len(tensors) != len(node.inputs) or not all(map(is_readable, tensors)):
            return
        for index, (value, tensor) in enumerate(zip(node.inputs, tensors, strict=True)):
            sign = -1 if node.op == "sub" and index else 1
            inner = self._sums.pop(value, None) or [(node.line, self._buffer.put(tensor), 1)]
            terms += [(line, reading, sign * own) for line, reading, own in inner]
        self._sums = dict([*self._sums.items(), (node.outputs[0], terms[: _MOST_TERMS + 1])][-_MOST_TERMS:])

    def values(self) -> dict[str, float]:
        """Of the last sum, once the buffer has been fetched. Empty if it is a long one, as over time."""
        terms = next(reversed(self._sums.values()), [])
        if not 1 < len(terms) <= _MOST_TERMS:
            return {}
        lines = Counter(line and line[:2] for line, _, _ in terms)
        names = {line[:2]: _names(line, lines[line[:2]]) for line, _, _ in terms if line}
        found: dict[str, float] = {}
        for number, (line, reading, sign) in enumerate(terms, 1):
            name = names[line[:2]].pop(0) if line and names[line[:2]] else ""
            found[name if name and name not in found else f"term {number}"] = sign * float(reading)
        return found


def _names(line: Line, count: int) -> list[str]:
    """Those of the outermost sum on a line, if it has so many terms."""
    statement = statement_at(line, {})
    for tree in ast.walk(statement.tree) if statement else ():
        if isinstance(tree, ast.BinOp | ast.AugAssign) and isinstance(tree.op, ast.Add | ast.Sub):
            names = list(_terms(tree))
            return names[-count:] if len(names) - count in (0, 1) else []
    return []


def _terms(tree: ast.AST) -> Iterator[str]:
    match tree:
        case ast.BinOp(left, ast.Add() | ast.Sub(), right) | ast.AugAssign(
            left, ast.Add() | ast.Sub(), right
        ):
            yield from _terms(left)
            yield from _terms(right)
        case _:
            text = ast.unparse(tree)
            yield text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 1]}…"

"""Finds the rows whose angle depends on detail that a coarse grid does not resolve."""

from skipscope.graph import Node, ops
from skipscope.graph.layers import learned_weight
from skipscope.theory.propagate import NodeResult
from skipscope.theory.rules.normalisation import centres_each_channel
from skipscope.theory.signal import Signal


class FineDetail:
    """A pattern within the cells does little harm until a norm or an average sets the cells' means apart.

    The error then lasts until weights or a join mix it with more. So does that of one position of a cell.
    """

    def __init__(self) -> None:
        self.misjudged: set[Node | None] = set()
        self._patterned: set[Node | None] = set()

    def watch(self, result: NodeResult) -> None:
        node, signal = result.node, result.output
        if not isinstance(signal, Signal):
            return
        parents = {value.node for value in node.inputs}
        if parents & self._patterned or _adds_pattern(result, signal):
            exposed = centres_each_channel(node) or signal.layout.positions == 1
            (self.misjudged if exposed else self._patterned).add(node)
        mixes = learned_weight(node) or node.op in ("cat", "stack")
        if (parents & self.misjudged and not mixes) or _reads_part_of_cell(result, signal):
            self.misjudged.add(node)


def _adds_pattern(result: NodeResult, signal: Signal) -> bool:
    """Whether positions within a cell are treated differently.

    They meet different weights in a transposed convolution and after a pixel shuffle, and more or fewer of
    the zeros that pad an average.
    """
    node, before = result.node, next(iter(result.call.operands.values()), None)
    if not (isinstance(before, Signal) and signal.context.coarsened and signal.layout.positions > 1):
        return False
    if node.op.startswith("conv_transpose"):
        return signal.layout.coarse
    if node.op.startswith("avg_pool"):
        padding = node.arg(3, "padding", 0)
        padded = padding if isinstance(padding, int) else any(padding)
        return bool(signal.layout.coarse and padded and node.arg(5, "count_include_pad", True))
    sizes = zip(before.layout.unit.shape, before.layout.position.shape, strict=True)
    return bool(learned_weight(node)) and any(units > 1 and positions > 1 for units, positions in sizes)


def _reads_part_of_cell(result: NodeResult, signal: Signal) -> bool:
    """Whether it picks one position, such as a step of a sequence, from a cell that stands for several."""
    before = result.call.operands.get(result.node.inputs[0])
    if not (result.node.op in ops.VIEWS and isinstance(before, Signal) and before.layout.coarse):
        return False
    if signal.layout.positions > 1 or signal.layout.coarse or 0 in signal.shape:
        return False
    cells = before.layout.position
    picked = result.call.rerun(cells.expand(before.shape)).flatten()[0]
    return int(cells.eq(picked).sum()) > 1

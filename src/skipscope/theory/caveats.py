"""How far each predicted row can be trusted, and the notes that say so."""

from collections import Counter
from collections.abc import Hashable, Iterable
from math import degrees, log, prod

from skipscope.capture import LazyTensor
from skipscope.graph import Graph, Node, Value, ops
from skipscope.graph.layers import learned_weight, uses_batch_statistics
from skipscope.graph.nodes import ancestors
from skipscope.results.records import Layer, Source
from skipscope.theory.agreement import TOLERANCE
from skipscope.theory.attention_scores import AttentionScores
from skipscope.theory.backward import own_labels
from skipscope.theory.channel_attention import compares_channels, effective_positions
from skipscope.theory.context import Context
from skipscope.theory.fine_detail import FineDetail
from skipscope.theory.gaussian.marginal import Array
from skipscope.theory.propagate import NodeResult
from skipscope.theory.signal import Signal

_FROM_BEST_TO_WORST: list[Source] = ["exact", "approximate", "resumed"]
_FEWEST_COMPARED = 4  # inputs, for one of them to stand out
_FEWEST_SUMMED = 8  # independent terms, for their sum to be Gaussian
_LEAST_KEPT = log(0.05)  # of the power, by an average
_TO_95_PERCENT = 1.96 / 1.645  # from a band that holds 90% of seeds
_MOST_NOTES = 2  # for operators without a rule; the others share one note


class Caveats:
    def __init__(self, graph: Graph, context: Context):
        self.graph, self.context = graph, context
        self.unreliable_from: str | None = None
        self._ranks: dict[Node | None, int] = {}
        self._unsupported: dict[str, list[tuple[str, str]]] = {}
        self._cancelled: set[Node | None] = set()
        self._coarse_poolings: Counter[Node | None] = Counter()
        self._fine_detail = FineDetail()
        self._has_positions = False
        self._unbatched: list[str] = []
        self._warning: str | None = None
        self._weights: set[Hashable] = set()
        self._entries_read: Counter[frozenset[str]] = Counter()

    def source(self, result: NodeResult) -> Source:
        """Record a node's result, and say where its numbers come from."""
        node = result.node
        own = 2 if result.unsupported else int(not result.call.exact or self.context.coarsened)
        self._ranks[node] = max([own, *(self._ranks.get(value.node, 0) for value in node.inputs)])
        self._has_positions |= isinstance(result.output, Signal) and result.output.layout.positions > 1
        self._warning = self._warning or result.call.warning or self._reuse(node)
        if self._warning and not self.unreliable_from:
            self.unreliable_from = node.name
        if result.unsupported is None:
            if self._cancels(result):
                self._cancelled.add(node)
            self._coarse_poolings[node] = self._count_coarse_poolings(result)
            self._fine_detail.watch(result)
            return _FROM_BEST_TO_WORST[self._ranks[node]]
        name = node.name or node.module or "the model"
        if all(value.batch is None for value in node.outputs):
            self._unbatched.append(f"{node.op} in {node.module or 'the model'}")
        elif node.op not in ops.COPIES:
            self._unsupported.setdefault(result.unsupported, []).append((node.op, name))
        return "measured"

    def is_fragile(self, result: NodeResult, powers: Array, reach: float) -> bool:
        """Whether an angle may be over `TOLERANCE` off. `reach` is how far its band goes from it.

        After narrow layers, one seed in twenty or more is that far off, and only in a dense network does the
        band say closely how far. An average on a coarse grid is itself known only to half of it. The error of
        one over all positions grows where it nearly cancels, and where BatchNorms have given one input most
        of the power. A score between channels that sums over few independent positions is not Gaussian.
        """
        output = result.output
        if isinstance(output, AttentionScores) and compares_channels(output.query, output.key):
            return effective_positions(output.query, output.key) < _FEWEST_SUMMED
        if result.node in self._fine_detail.misjudged or self._coarse_poolings[result.node] > 1:
            return True
        if not self._is_average(result):
            return self._has_positions and reach * _TO_95_PERCENT > TOLERANCE
        dominated = len(powers) >= _FEWEST_COMPARED and powers.max() > powers.sum() / 2
        return reach > TOLERANCE / 2 or dominated or result.node in self._cancelled

    def _is_average(self, result: NodeResult) -> bool:
        signal = result.output
        return self.context.coarsened and isinstance(signal, Signal) and signal.layout.positions == 1

    def _count_coarse_poolings(self, result: NodeResult) -> int:
        """Each that shrinks the grid misjudges what the inputs share. That adds up until a BatchNorm."""
        node, signal = result.node, result.output
        if uses_batch_statistics(node):
            return 0
        earlier = max((self._coarse_poolings[value.node] for value in node.inputs), default=0)
        if not ("avg_pool" in node.op and isinstance(signal, Signal) and signal.layout.positions > 1):
            return earlier
        before = next(iter(result.call.operands.values()))
        return earlier + (
            isinstance(before, Signal) and before.layout.coarse and before.shape != signal.shape
        )

    def _cancels(self, result: NodeResult) -> bool:
        """Whether little is left after this average over positions, or after one that it is made from."""
        signals = {value: each for value, each in result.call.operands.items() if isinstance(each, Signal)}
        if not (signals and isinstance(result.output, Signal) and self._is_average(result)):
            return False
        if result.node.op == "mean" or "avg_pool" in result.node.op:
            (before,) = signals.values()
            if (
                before.layout.positions > 1
                and before.layout.unit.numel() == result.output.layout.unit.numel()
            ):
                return result.output.state.log_power - before.state.log_power < _LEAST_KEPT
        return all(value.node in self._cancelled for value in signals)

    def notes(self, rows: Iterable[Layer]) -> list[str]:
        notes, count = [], self.context.inputs
        budget = (
            f"To {'save time' if self.context.quick else 'stay within the memory budget'}, theory follows"
        )
        if count < self.graph.inputs:
            which = f"{count} typical ones" if self.context.chosen else f"the first {count}"
            notes.append(f"{budget} {which} of the {self.graph.inputs} inputs.")
        if self.context.coarsened:
            notes.append(
                f"{budget} a grid of at most {self.context.positions} positions in each input, "
                "and estimates what lies between them."
            )
        if fragile := [row.name for row in rows if row.source == "unreliable"]:
            more = f" and {len(fragile) - 1} more" if len(fragile) > 1 else ""
            notes.append(
                f"The angle at {fragile[0]}{more} may be over {degrees(TOLERANCE):.0f}° off. Such a row "
                "follows narrow layers, whose angle differs between seeds, or an average over all positions "
                "that is faint or dominated by one input. Or it depends on detail that a coarse grid loses, "
                "or compares channels over few positions."
            )
        for reason, refused in list(self._unsupported.items())[:_MOST_NOTES]:
            operators = ", ".join(dict.fromkeys(op for op, _ in refused))
            more = f" and {len(refused) - 1} more" if len(refused) > 1 else ""
            notes.append(
                f"Theory has no rule for {operators} at {refused[0][1]}{more}: "
                f"{reason}. Its result is measured, later rows are resumed from it, and the gradient "
                "through it is assumed to scale as the signal does."
            )
        others = list(self._unsupported.values())[_MOST_NOTES:]
        if rest := {op: None for refused in others for op, _ in refused}:
            notes.append(f"These operators are measured in the same way: {', '.join(rest)}.")
        if self._unbatched:
            notes.append(
                f"No axis runs over the inputs after {self._unbatched[0]}, as among routed tokens or a "
                "graph's edges. Such results are measured, and theory resumes where the inputs have an axis."
            )
        if self.graph.loss_values and own_labels(self.graph) is None:
            notes.append(
                "Predicted gradients follow a random direction, since the loss was not recognised as a plain "
                "cross-entropy. Compare their slope with the measured ones, and not their size."
            )
        if self.unreliable_from:
            notes.append(
                f"Theory assumes independently drawn weights, and does not hold from {self.unreliable_from} "
                f"on: {self._warning}. Trust the measurement there."
            )
        return notes

    def _reuse(self, node: Node) -> str | None:
        """A weight that has already acted on a signal is not independent of that signal."""
        if (weight := learned_weight(node)) is None:
            return None
        reused = (fingerprint := _fingerprint(weight)) in self._weights
        self._weights.add(fingerprint)
        # Layers may each take a part of a matrix. If they read more entries than it has, they share some.
        for source in ancestors([weight]):
            if source.node is None and source.parameters and len(source.shape) > 1:
                self._entries_read[source.parameters] += min(prod(source.shape), prod(weight.shape))
                reused |= self._entries_read[source.parameters] > prod(source.shape)
        return "its weights are the same as an earlier layer's" if reused else None


def _fingerprint(weight: Value) -> Hashable:
    """Equal for a weight that is used twice, and for the copies that nn.TransformerEncoder starts with."""
    if weight.tensor is None or isinstance(weight.tensor, LazyTensor):
        return weight.parameter or weight
    start = tuple(weight.tensor[0].flatten()[:8].tolist())
    return start if len(set(start)) > 2 else weight

"""How far each predicted row can be trusted, and the notes that say so."""

from collections.abc import Hashable

from skipscope.capture import LazyTensor
from skipscope.graph import Graph, Node, Value
from skipscope.graph.layers import learned_weight
from skipscope.records import Source
from skipscope.theory.backward import own_labels
from skipscope.theory.context import Context
from skipscope.theory.propagate import NodeResult

_FROM_BEST_TO_WORST: list[Source] = ["exact", "approximate", "resumed"]
_MOST_NOTES = 2  # for operators without a rule; the others share one note


class Caveats:
    def __init__(self, graph: Graph, context: Context):
        self.graph, self.context = graph, context
        self.unreliable_from: str | None = None
        self._ranks: dict[Node | None, int] = {}
        self._unsupported: dict[str, list[tuple[str, str]]] = {}
        self._unbatched: list[str] = []
        self._warning: str | None = None
        self._weights: set[Hashable] = set()

    def source(self, result: NodeResult) -> Source:
        """Record a node's result, and say where its numbers come from."""
        node = result.node
        own = 2 if result.unsupported else int(not result.call.exact or self.context.coarsened)
        self._ranks[node] = max([own, *(self._ranks.get(value.node, 0) for value in node.inputs)])
        self._warning = self._warning or result.call.warning or self._reuse(node)
        if self._warning and not self.unreliable_from:
            self.unreliable_from = node.name
        if result.unsupported is None:
            return _FROM_BEST_TO_WORST[self._ranks[node]]
        name = node.name or node.module or "the model"
        if all(value.batch is None for value in node.outputs):
            self._unbatched.append(f"{node.op} in {node.module or 'the model'}")
        else:
            self._unsupported.setdefault(result.unsupported, []).append((node.op, name))
        return "measured"

    def notes(self) -> list[str]:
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
        return "its weights are the same as an earlier layer's" if reused else None


def _fingerprint(weight: Value) -> Hashable:
    """Equal for a weight that is used twice, and for the copies that nn.TransformerEncoder starts with."""
    if weight.tensor is None or isinstance(weight.tensor, LazyTensor):
        return weight.parameter or weight
    start = tuple(weight.tensor[0].flatten()[:8].tolist())
    return start if len(set(start)) > 2 else weight

"""How far each predicted row can be trusted, and the notes that say so."""

from collections.abc import Hashable

from skipscope.capture import LazyTensor
from skipscope.graph import Graph, Node, Value
from skipscope.graph.layers import learned_weight
from skipscope.records import Source
from skipscope.theory.backward import own_labels
from skipscope.theory.plan import Plan
from skipscope.theory.propagate import Step

_FROM_BEST_TO_WORST: list[Source] = ["exact", "approximate", "resumed"]
_NAMED = 2
"""How many reasons for lacking a rule get a note of their own."""


class Caveats:
    def __init__(self, graph: Graph, plan: Plan):
        self.graph, self.plan = graph, plan
        self.unreliable_from: str | None = None
        self._ranks: dict[Node | None, int] = {}
        self._refusals: dict[str, list[tuple[str, str]]] = {}
        self._doubt: str | None = None
        self._weights: set[Hashable] = set()

    def source(self, step: Step) -> Source:
        """Take note of a step, and say where its numbers come from."""
        node = step.node
        own = 2 if step.refusal else int(not step.call.exact or self.plan.coarsened)
        self._ranks[node] = max([own, *(self._ranks.get(value.node, 0) for value in node.inputs)])
        self._doubt = self._doubt or step.call.doubt or self._reuse(node)
        if self._doubt and not self.unreliable_from:
            self.unreliable_from = node.name
        if step.refusal is None:
            return _FROM_BEST_TO_WORST[self._ranks[node]]
        self._refusals.setdefault(step.refusal, []).append((node.op, node.name or node.module or "the model"))
        return "measured"

    def notes(self) -> list[str]:
        notes, budget = [], "To stay within the memory budget, theory follows"
        if self.plan.inputs < self.graph.inputs:
            notes.append(f"{budget} the first {self.plan.inputs} of the {self.graph.inputs} inputs.")
        if self.plan.coarsened:
            notes.append(
                f"{budget} a grid of at most {self.plan.places} positions in each input, "
                "and estimates what lies between them."
            )
        for reason, refused in list(self._refusals.items())[:_NAMED]:
            operators = ", ".join(dict.fromkeys(op for op, _ in refused))
            more = f" and {len(refused) - 1} more" if len(refused) > 1 else ""
            notes.append(
                f"Theory has no rule for {operators} at {refused[0][1]}{more}: "
                f"{reason}. Its result is measured, later rows are resumed from it, and the gradient "
                "through it is assumed to scale as the signal does."
            )
        if rest := {op: None for refused in list(self._refusals.values())[_NAMED:] for op, _ in refused}:
            notes.append(f"These operators are measured in the same way: {', '.join(rest)}.")
        if self.graph.loss_values and own_labels(self.graph) is None:
            notes.append(
                "Predicted gradients follow a random direction, not the loss that the model returns. "
                "Compare their slope with the measured ones, and not their size."
            )
        if self.unreliable_from:
            notes.append(
                f"Theory assumes independently drawn weights, and does not hold from {self.unreliable_from} "
                f"on: {self._doubt}. Trust the measurement there."
            )
        return notes

    def _reuse(self, node: Node) -> str | None:
        """Weights that act on a signal which they have already shaped are not independent of it."""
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

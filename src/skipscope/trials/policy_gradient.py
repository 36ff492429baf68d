"""The terms of a loss that weight the likelihood of an action by how good that action was."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from skipscope.graph import Graph, Node, Value, ops
from skipscope.graph.nodes import ancestors
from skipscope.graph.signs import CLIPS, Term, terms_of, unsigned
from skipscope.trials.loss_graph import SAMPLERS, is_prediction

LOG_LIKELIHOODS = {"log_softmax": 1, "logsumexp": -1, "cross_entropy": -1}
"""The operations that make the log-probability of a class, each with the sign that it has in it."""
_LIKELIHOODS = LOG_LIKELIHOODS | {
    "softmax": 1,
    "binary_cross_entropy_with_logits": -1,
    "pow": -1,
    "square": -1,
}


class WeightedLikelihood(NamedTuple):
    product: Term
    likelihood: Term
    """Its path starts at the product's operand."""
    weight: Value | None
    """None for a Python number, a coefficient or a mask."""

    @property
    def orientation(self) -> int:
        """1 if the operand grows as the action becomes likelier, and otherwise -1."""
        assert self.likelihood.value.node
        return self.likelihood.sign * _LIKELIHOODS[self.likelihood.value.node.op]

    @property
    def ratio(self) -> Node | None:
        """The operation that compares the action's probability with the one that it had earlier."""
        path = [node for node, _ in self.likelihood.path]
        first_exp = next((place for place, each in enumerate(path) if each.op == "exp"), len(path))
        found = [
            each
            for place, each in enumerate(path)
            if (each.op == "sub" and place > first_exp) or (each.op == "div" and self._is_probability(place))
        ]
        return next((each for each in found[:1] if any(map(_is_given, each.inputs))), None)

    def _is_probability(self, place: int) -> bool:
        """At that place of the path. A Gaussian's logarithm is divided too, by its variance."""
        inner = (*(node for node, _ in self.likelihood.path[place:]), self.likelihood.value.node)
        scales = (each.op for each in inner if each and each.op in ("exp", "softmax", "log"))
        return next(scales, "log") != "log"

    @property
    def clip(self) -> tuple[Node, int] | None:
        """The choice between a clipped ratio's term and the unclipped one, and its sign in the loss."""
        choices = [each for each in self.product.path if each[0].op in ("minimum", "maximum")]
        return choices[-1] if choices and self.ratio else None

    @property
    def is_reversed(self) -> bool:
        """Whether the weight is a predicted value minus data."""
        node = unsigned(self.weight)[0].node if self.weight else None
        operands = node.inputs if node and node.op == "sub" else []
        return [each.weighted for each in operands] == [True, False] and operands[1].varies

    @property
    def direction(self) -> int:
        """1 if a lower loss makes actions of a large weight likelier, and -1 if rarer.

        It is 0 for a cost, and where a minus may have been applied out of sight: to a Python number, or
        before the pass.
        """
        source, sign = unsigned(self.weight) if self.weight else (None, 0)
        if source and (numbers := _numbers(source)) is not None and (numbers <= 0).all():
            return 0
        if source and _grows_with_a_cost(source):
            return 0
        return -self.product.sign * self.orientation * sign * (-1 if self.is_reversed else 1)

    @property
    def is_sampled(self) -> bool:
        """Whether the action was drawn in this very pass."""
        operands = (each for node, _ in self.likelihood.path for each in node.inputs)
        behind = ancestors([self.likelihood.value, *operands], is_prediction)
        return any(each.node and each.node.op in SAMPLERS and each.weighted for each in behind)


def policy_terms(graph: Graph, *, acts: bool = False) -> list[WeightedLikelihood]:
    """Weights that are never negative may only be soft labels, unless the model `acts`."""
    terms = list(_weighted_likelihoods(graph))
    signed = [each for each in terms if each.weight and _has_both_signs(each.weight)]
    sampled = [each for each in terms if each.is_sampled]
    return signed or sampled or [each for each in terms if acts and each.weight and _is_of_one_action(each)]


def _weighted_likelihoods(graph: Graph) -> Iterator[WeightedLikelihood]:
    for term in terms_of(list(graph.loss_values), CLIPS):
        if (node := term.value.node) and node.op == "mul" and _stays_in_loss(term):
            for operand, weight in zip(node.inputs, [*node.inputs[1:], node.inputs[0]], strict=True):
                if (likelihood := _likelihood_in(operand)) and (
                    weight is operand or not _likelihood_in(weight)
                ):
                    is_weight = weight is not operand and _is_of_each_action(weight, operand)
                    yield WeightedLikelihood(term, likelihood, weight if is_weight else None)


def _likelihood_in(value: Value) -> Term | None:
    terms = terms_of([value], CLIPS | {"exp", "log"}) if value.requires_grad else ()
    found = (each for each in terms if each.value.node and each.value.node.op in _LIKELIHOODS)
    return next(filter(_stays_in_loss, found), None)


def _stays_in_loss(term: Term) -> bool:
    """Whether its path passes no layer, and no product of two predictions, such as an entropy."""
    nodes = [node for node, _ in term.path if node.op in ("add", "mul")]
    is_product = any(each.op == "mul" and sum(one.requires_grad for one in each.inputs) > 1 for each in nodes)
    return not (is_product or any(is_prediction(each.outputs[0]) for each in nodes))


def _is_of_each_action(weight: Value, likelihood: Value) -> bool:
    """A coefficient is not, and nor is a mask."""
    if (numbers := _numbers(source := unsigned(weight)[0])) is not None and (
        (numbers == 0) | (numbers == 1)
    ).all():
        return False
    return math.prod(source.shape) > 1 or (source.varies and math.prod(likelihood.shape) == 1)


def _grows_with_a_cost(weight: Value) -> bool:
    """Whether a distance or a loss adds to it. Their mean over the batch may only be a reward's baseline."""
    for value, sign, path in terms_of([weight], with_data=True):
        is_cost = value.node and (value.node.op in ops.DISTANCES or ops.is_loss(value.node.op))
        if is_cost and sign > 0 and all(math.prod(node.outputs[0].shape) > 1 for node, _ in path):
            return True
    return False


def _is_given(value: Value) -> bool:
    return value.varies and bool(value.shape) and not value.requires_grad


def _is_of_one_action(term: WeightedLikelihood) -> bool:
    """A weighted squared error is a likelihood too, but has no variance to divide by."""
    assert term.likelihood.value.node
    is_square = term.likelihood.value.node.op in ("pow", "square")
    return not is_square or any(node.op == "div" for node, _ in term.likelihood.path)


def _has_both_signs(weight: Value) -> bool:
    """Where its numbers were not kept, whether it is a difference of tensors, or a number less a baseline."""
    if (numbers := _numbers(weight)) is not None:
        return bool((numbers < 0).any() and (numbers > 0).any())
    node = unsigned(weight)[0].node
    if node and node.op == "rsub":  # one minus a probability is a focal loss's weight
        return is_prediction(unsigned(node.inputs[0])[0])
    return node is not None and node.op == "sub" and len(node.inputs) > 1


def _numbers(value: Value) -> Tensor | None:
    tensor = None if value.is_learned else value.tensor
    return None if tensor is None or tensor.is_sparse or tensor.is_complex() else tensor.float()

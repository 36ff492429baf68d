"""What kind of objective a loss is, and so what it would mean for a run to make progress."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum

import numpy as np
import torch

from skipscope.graph import Graph, Node, Value, ops
from skipscope.graph.nodes import ancestors
from skipscope.graph.signs import CLIPS, terms_of
from skipscope.trials.loss_graph import LossGraph, compares_examples, is_prediction, predictions_behind
from skipscope.trials.policy_gradient import LOG_LIKELIHOODS, policy_terms

_SHARED_SHAPES = 0.6
"""A model is a copy of the trained one if so many of its weight matrices have a twin there."""
_OF_A_MARGIN = "log_sigmoid", "sigmoid", "softplus", "relu"
_SELECTIONS = ops.MOVES | ops.LOOKUPS | {"masked_select"}
_REGRESSIONS = "sub", "mse_loss", "smooth_l1_loss", "huber_loss"
_NORMALISED = "normalize", "div", "log", "log_softmax"


class ObjectiveKind(StrEnum):
    SUPERVISED = "supervised"
    CONTRASTIVE = "contrastive"
    PREFERENCE = "preference"
    DERIVATIVES = "derivative-based"
    SELF_DISTILLED = "self-distilled"
    ADVERSARIAL = "adversarial"
    VALUE_LEARNING = "value-learning"
    POLICY_GRADIENT = "policy-gradient"

    @property
    def must_beat_constant(self) -> bool:
        """Whether a sound run's loss falls below that of a constant guess."""
        return self in (self.SUPERVISED, self.CONTRASTIVE)

    @property
    def must_fall(self) -> bool:
        """Otherwise its targets move, or its value is only a means to a gradient."""
        return self.must_beat_constant or self in (self.PREFERENCE, self.DERIVATIVES)

    @property
    def is_reinforcement(self) -> bool:
        return self in (self.VALUE_LEARNING, self.POLICY_GRADIENT)

    @property
    def learns_embeddings(self) -> bool:
        return self in (self.CONTRASTIVE, self.SELF_DISTILLED)


def kind_of(graph: Graph, *, acts: bool = False) -> ObjectiveKind:
    """`acts` says that the model makes its own data. One graph cannot show that a loss is adversarial."""
    losses = LossGraph(graph, {})
    if policy_terms(graph, acts=acts):
        return ObjectiveKind.POLICY_GRADIENT
    if any(map(_is_preference, losses.nodes)):
        return ObjectiveKind.PREFERENCE
    acts &= not _predicts_tokens(losses)
    if targets := list(moving_targets(losses)):
        are_values = all(map(_is_one_each, targets)) or any(map(_picks_actions, losses.nodes))
        if acts or are_values:
            return ObjectiveKind.VALUE_LEARNING
        return ObjectiveKind.SUPERVISED if _has_labels_too(losses) else ObjectiveKind.SELF_DISTILLED
    if acts or _fits_values_of_actions(losses) or any(map(_corrects_one_output, _comparisons(losses))):
        return ObjectiveKind.VALUE_LEARNING
    if any(each.node and each.node.op == "grad" for each in ancestors(graph.loss_values)):
        return ObjectiveKind.DERIVATIVES
    if any(compares_examples(each, graph.inputs) or each.op.startswith("triplet") for each in losses.nodes):
        return ObjectiveKind.CONTRASTIVE
    return ObjectiveKind.SELF_DISTILLED if _only_pulls_together(losses) else ObjectiveKind.SUPERVISED


def _predicts_tokens(losses: LossGraph) -> bool:
    """Such a model may write samples as it trains, a token at a time, and is no agent."""
    labels = (node.inputs[1] for node in _comparisons(losses) if node.op in ops.CLASS_LOSSES)
    return any(each.dtype == torch.long and math.prod(each.shape) > losses.graph.inputs for each in labels)


def _only_pulls_together(losses: LossGraph) -> bool:
    """Whether a loss without data compares two predictions, with no margin at which it would stop."""
    direct = {each.value.node for each in terms_of(list(losses.graph.loss_values), ops.DISTANCES)}
    pairs = (node.inputs[:2] for node in _comparisons(losses) if node in direct)
    return not losses.data and any(
        all(each.weighted and each.requires_grad and each.shape[1:] for each in pair) for pair in pairs
    )


def _has_labels_too(losses: LossGraph) -> bool:
    """Whether true classes train all of the network too, as in semi-supervised learning."""
    whole = _trained_matrices(losses.graph.loss_values)
    pairs = (node.inputs[:2] for node in _comparisons(losses) if node.op in ops.CLASS_LOSSES)
    return any(
        labels.dtype == torch.long
        and labels.varies
        and not labels.weighted
        and _trained_matrices([scores]) == whole
        for scores, labels in pairs
    )


def _fits_values_of_actions(losses: LossGraph) -> bool:
    """Whether it regresses one chosen output of each example. The targets may have been made in NumPy."""
    fitted = (each for node in _comparisons(losses) if node.op in _REGRESSIONS for each in node.inputs[:2])
    moves = (each.node for each in ancestors(filter(_is_one_each, fitted), is_prediction) if each.node)
    picks = [each for each in moves if _picks_actions(each) and _is_one_each(each.outputs[0])]
    shapes = {each.shape[:-1] for each in predictions_behind(each.outputs[0] for each in picks)}
    return shapes == {(losses.graph.inputs,)}


def _corrects_one_output(node: Node) -> bool:
    """Whether the targets are the predictions themselves, with at most one of each example's replaced."""
    first, second = (each.tensor for each in node.inputs[:2])
    if node.op not in _REGRESSIONS or first is None or second is None or first.shape != second.shape:
        return False
    if first.ndim != 2 or first.shape[1] < 2 or {first.layout, second.layout} != {torch.strided}:
        return False
    kept = torch.isclose(first.float(), second.float(), rtol=1e-4, atol=0) & (first != 0)
    return bool(((~kept).sum(1) <= 1).all() and not kept.all())


def _picks_actions(node: Node) -> bool:
    """Whether data choose one of each example's predictions."""
    indices = (each for each in node.inputs[1:] if each.dtype == torch.long and not each.weighted)
    index = node.args[1] if node.op == "getitem" else None
    is_by_arrays = (
        isinstance(index, tuple)
        and len(index) == 2
        and all(isinstance(each, list | np.ndarray) for each in index)
    )
    is_by_data = is_by_arrays or any(each.varies for each in indices)
    return node.op in ("gather", "getitem") and node.outputs[0].requires_grad and is_by_data


def _is_preference(node: Node) -> bool:
    """Whether it squashes a difference of log-probabilities."""
    for term in terms_of(node.inputs[:1]) if node.op in _OF_A_MARGIN else ():
        if term.value.node and term.value.node.op in LOG_LIKELIHOODS:
            return any(each.op == "sub" and each.inputs[1:] for each, _ in term.path)
    return False


def moving_targets(losses: LossGraph) -> Iterator[Value]:
    """Those that the trained model has made itself, or that a copy of it has."""
    own = _trained_matrices(losses.graph.loss_values)
    for target in _targets(losses):
        if _are_matched_labels(target) or _rates_own_prediction(target, losses):
            continue
        behind = ancestors([target])
        origins = (origin.shapes for each in ancestors([target], is_prediction) for origin in each.origins)
        for shapes in filter(None, [_matrices(behind) if target.weighted else None, *map(Counter, origins)]):
            if (shapes & own).total() > _SHARED_SHAPES * shapes.total():
                yield target


def rates_own_predictions(losses: LossGraph) -> bool:
    """Then a constant that predicts badly, and says so, has a low loss."""
    return any(
        _rates_own_prediction(each, losses) for each in _targets(losses) if each.dtype.is_floating_point
    )


def _targets(losses: LossGraph) -> Iterator[Value]:
    pairs = (node.inputs[:2] for node in _comparisons(losses) if node.outputs[0].requires_grad)
    return (_before_selection(each) for pair in pairs for each in pair if _is_target(each, pair))


def _is_target(value: Value, pair: Sequence[Value]) -> bool:
    """A reward plus a predicted value is one, even if it was not detached."""
    if not value.requires_grad:
        return value.varies
    terms = value.node.inputs if value.node and value.node.op == "add" else ()
    has_reward = any(each.varies and not each.weighted for each in terms)
    return has_reward and all(each.requires_grad and _is_one_each(each) for each in pair)


def _rates_own_prediction(target: Value, losses: LossGraph) -> bool:
    """As the overlap of a predicted box with the true one does. A reward is only added to a value."""
    read, terms = predictions_behind([target]), terms_of([target], {"max", "amax", *CLIPS}, with_data=True)
    is_own = bool(read) and all(each.requires_grad for each in read) and bool(losses.data_behind([target]))
    return is_own and read.isdisjoint(term.value for term in terms)


def _are_matched_labels(target: Value) -> bool:
    """Classes that were looked up in the true ones, as a detector's are for the boxes that it proposes."""
    data = (each for each in ancestors([target], is_prediction) if each.node is None and each.varies)
    return target.dtype == torch.long and any(each.dtype == torch.long for each in data)


def _is_one_each(value: Value) -> bool:
    return bool(value.shape) and math.prod(value.shape) == value.shape[0]


def _before_selection(value: Value) -> Value:
    """Data that predictions have only selected, such as the labels of hard examples, are still data."""
    while (node := value.node) and node.inputs and node.op in (*_SELECTIONS, "broadcast_tensors"):
        value = node.inputs[node.outputs.index(value) if node.op == "broadcast_tensors" else 0]
    return value


def _trained_matrices(values: Iterable[Value]) -> Counter[tuple[int, ...]]:
    return _matrices(ancestors(values, lambda each: not each.requires_grad))


def _matrices(values: Iterable[Value]) -> Counter[tuple[int, ...]]:
    return Counter(each.shape for each in values if each.node is None and not each.varies and each.shape[1:])


def _comparisons(losses: LossGraph) -> Iterator[Node]:
    """The operations that measure how alike their first two operands are."""
    differences = {node.inputs[0].node for node in losses.nodes if node.op in ops.DISTANCES and node.inputs}
    for node in (each for each in losses.nodes if len(each.inputs) > 1):
        pair = first, second = node.inputs[:2]
        is_distance = node.op == "sub" and node in differences
        is_overlap = node.op == "mul" and any(each.node and each.node.op in _NORMALISED for each in pair)
        is_named = ops.is_loss(node.op) or node.op in ops.PRODUCTS or node.op == "cosine_similarity"
        if is_named or (first.shape == second.shape and (is_distance or is_overlap)):
            yield node

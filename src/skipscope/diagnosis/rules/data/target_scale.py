"""The targets are far from the output's range, or are not of the kind that the loss takes.

- They are far larger or smaller than the first outputs.
- The last activation cannot reach them, as a sigmoid cannot go below zero.
- The loss takes probabilities, but they lie outside the range from 0 to 1.
- The loss takes -1 and 1, but they hold zeros.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.network import Network
from skipscope.graph import Node, Value
from skipscope.graph.signs import terms_of
from skipscope.measurement.angles import root_mean_square as rms
from skipscope.trials.loss_graph import REPLAY_ERRORS, LossGraph

CHECK = Check(__name__, Stage.MISTAKE, after="input_scale")
NO_PROBABILITIES = Message(
    Harm.FATAL,
    "The targets run from {{ low|spec('g') }} to {{ high|spec('g') }}, but the {{ node|operation }} takes "
    "them for probabilities.",
    "Bring the targets into the range from 0 to 1.",
)
NO_SIGNS = Message(
    Harm.DEFINITE,
    "The targets hold zeros, but the {{ node|operation }} takes -1 and 1, and learns nothing from a zero.",
    "Pass 2 * targets - 1.",
)
_SPAN = "The targets run from {{ low|number }} to {{ high|number }}"
OUT_OF_REACH = Message(
    Harm.DEFINITE,
    _SPAN + ", but the output cannot go {{ 'below' if is_below else 'above' }} {{ bound|spec('.2g') }}, so "
    "{{ outside|percent }} of them are out of its reach.",
    "Remove the last activation, or bring the targets into its range.",
)
FAR = Message(
    Harm.UNUSUAL,
    _SPAN
    + ", while the outputs start at a scale of {{ size|number }}. Steps that suit the weights are far too "
    "{{ 'small' if are_large else 'coarse' }} for these targets.",
    "Standardise the targets for training, and undo that on the predictions.",
)

_FAR, _VERY_FAR = 10, 100
"""Relative to the outputs. Past the first, the scale explains a failure. The second foretells one."""
_OUT_OF_RANGE = 0.1
"""The fraction of the targets' variance that may lie outside the output's range."""
_MARGIN = 0.01
_DIFFERENCES = {"sub", "rsub", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "gaussian_nll_loss"}
_OF_LOGITS = "softmax", "log_softmax", "logsumexp", "cross_entropy"
_PROBABILITY_TARGETS = {
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "multilabel_soft_margin_loss",
}
_SIGN_TARGETS = {"soft_margin_loss", "hinge_embedding_loss", "margin_ranking_loss", "cosine_embedding_loss"}


@CHECK.rule
def invalid_for_loss(losses: LossGraph, network: Network) -> Fault | None:
    for node, _, targets in _comparisons(losses):
        low, high = map(float, targets.float().aminmax())
        is_outside = low < -_MARGIN or high > 1 + _MARGIN
        if is_outside and (
            node.op in _PROBABILITY_TARGETS or (node.op == "mul" and _is_logistic(losses, targets))
        ):
            return NO_PROBABILITIES.at(network.last_row, node, node=node, low=low, high=high)
        if node.op in _SIGN_TARGETS and low == 0:
            return NO_SIGNS.at(network.last_row, node, node=node)
    return None


@CHECK.rule
@torch.no_grad()
def out_of_reach(losses: LossGraph, network: Network) -> Fault | None:
    """A clipped value is no fault where the same targets are also compared with one that can reach them."""
    reached, missed = [], []
    for node, prediction, targets in _differences(losses):
        low, high = _range(losses, prediction)
        outside = targets - targets.clamp(low, high)
        if rms(outside) ** 2 > _OUT_OF_RANGE * targets.var():
            is_below, share = bool(outside.sum() < 0), float((outside != 0).double().mean())
            values = {"is_below": is_below, "bound": low if is_below else high, "outside": share}
            fault = OUT_OF_REACH.at(network.last_row, prediction.node, node, **_span(targets), **values)
            missed.append((targets, fault))
        else:
            reached.append(targets)
    return next((fault for own, fault in missed if not any(map(own.equal, reached))), None)


@CHECK.rule
@torch.no_grad()
def far_from_outputs(losses: LossGraph, network: Network) -> Fault | None:
    found = []
    for node, prediction, targets in _differences(losses):
        size = rms(losses.run()[prediction])
        if (ratio := max(rms(targets) / max(size, 1), min(size, 1) / rms(targets))) >= _FAR:
            fault = FAR.at(
                network.last_row, Part.LOADER, node, **_span(targets), size=size, are_large=rms(targets) > 1
            )
            found.append(fault.with_harm(Harm.SUSPECT, ratio > _VERY_FAR))
    return min(found, key=lambda each: each.harm == Harm.UNUSUAL, default=None)


def _comparisons(losses: LossGraph) -> Iterator[tuple[Node, Value, Tensor]]:
    """Each operation that reads a prediction and targets, with the two."""
    for node in losses.nodes:
        prediction = next((value for value in node.inputs if value.weighted), None)
        given = (value.tensor for value in node.inputs if value.varies and not value.weighted)
        if prediction and (targets := next((each for each in given if each is not None), None)) is not None:
            yield from [(node, prediction, targets)] if targets.numel() else ()


def _differences(losses: LossGraph) -> Iterator[tuple[Node, Value, Tensor]]:
    """Those that subtract real targets, with the finite ones. What is subtracted from logits is a mask."""
    logits = [each.inputs[0] for each in losses.nodes if each.op in _OF_LOGITS]
    masked = {term.value.node for term in terms_of(logits)}
    for node, prediction, given in _comparisons(losses):
        is_difference = node.op in _DIFFERENCES and node not in masked
        if is_difference and given.is_floating_point() and not _has_read_targets(losses, node):
            targets = given[given.isfinite()].cpu().double()
            yield from [(node, prediction, targets)] if len(targets) > 1 and targets.std() else ()


def _has_read_targets(losses: LossGraph, node: Node) -> bool:
    """Whether the learned operand is itself made with the targets, as the overlap in a Dice loss is."""
    given = set(losses.data_behind(each for each in node.inputs if not each.weighted))
    return bool(given) and given <= set(losses.data_behind(each for each in node.inputs if each.weighted))


def _span(targets: Tensor) -> dict[str, float]:
    return {"low": float(targets.min()), "high": float(targets.max())}


def _is_logistic(losses: LossGraph, targets: Tensor) -> bool:
    """Whether two-valued targets make a logistic loss, written by hand, fall without bound."""
    if not losses.is_small or len(targets.unique()) != 2:
        return False
    squashes = any(node.op in ("sigmoid", "log_sigmoid", "softplus") for node in losses.nodes)
    is_one_each = targets.numel() == math.prod(losses.main.shape) and len(losses.data) == 1
    return squashes and is_one_each and losses.floor() < -1


def _range(losses: LossGraph, value: Value) -> tuple[float, float]:
    """The bounds that a value keeps to, however large the predictions before it."""
    try:
        (low, high), (lower, higher) = (
            map(float, losses.run(losses.random_predictions(std))[value].aminmax()) for std in (1e2, 1e4)
        )
    except REPLAY_ERRORS:
        return -math.inf, math.inf
    return (
        min(low, lower) if abs(lower) <= 2 * abs(low) and math.isfinite(lower) else -math.inf,
        max(high, higher) if abs(higher) <= 2 * abs(high) and math.isfinite(higher) else math.inf,
    )

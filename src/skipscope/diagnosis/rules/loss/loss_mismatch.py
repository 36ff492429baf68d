"""The output's form does not suit the loss.

- A loss that takes logits, such as `cross_entropy`, is given the result of a softmax, a sigmoid or a tanh.
  Two classes of even size may still be learned through a tanh.
- A loss that takes log-probabilities, such as `nll_loss` or `kl_div`, is given logits or probabilities.
- A loss that takes probabilities is given logits that were only clamped.
- An overlap, such as Dice's, is computed from logits.
- `poisson_nll_loss` is given rates, where it takes their logarithms.
- A softmax runs over the batch, or over another axis than that of the classes.
- The model ends in a softmax, but examples have several classes each.
- `cross_entropy` has only one class, and so is always zero.
- A cross-entropy is given the targets first, and the predictions second.
- The loss has the wrong sign, or the optimiser has `maximize=True`.
- A generator is trained towards the label that its discriminator gives to fakes.
- A policy gradient lacks its minus, subtracts the return from the baseline, or has its ratio upside down.
- An actor's loss is its critic's value, without the minus.
- The loss is the right class's bare logit, or a difference that is not squared, and so falls for ever.
"""

import math
from collections.abc import Callable
from functools import wraps

import torch
from torch import Tensor

from skipscope.capture import Batch
from skipscope.capture.outputs import output_activation
from skipscope.diagnosis.check import Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.loop import LoweredValues, SameSide
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.optimization import Optimization
from skipscope.graph import Value, ops
from skipscope.graph.layers import NORMS, dropout
from skipscope.measurement.angles import root_mean_square as rms
from skipscope.trials.loss_direction import (
    LARGE_LOGITS,
    MARGIN,
    class_labels,
    pull_to_classes,
    pull_to_values,
    rewards_nonsense,
)
from skipscope.trials.loss_graph import (
    REPLAY_ERRORS,
    LossGraph,
    compares_examples,
    is_prediction,
    predictions_behind,
)
from skipscope.trials.objective_kind import ObjectiveKind
from skipscope.trials.policy_gradient import policy_terms

CHECK = Check(__name__, Stage.MISTAKE, explains=("batch_mixing", "unbalanced_loss"))


def _message(text: str, remedy: str) -> Message:
    return Message(Harm.DEFINITE, text, remedy)


SWAPPED = _message(
    "The {{ node|operation }} is given the targets first, and the predictions second.", "Swap its arguments."
)
RATES = _message(
    "The {{ node|operation }} takes the logarithms of rates, but is given the rates.",
    "Pass log_input=False, or remove the model's last activation.",
)
ONE_CLASS = _message(
    "The {{ node|operation }} has only one class, so it is always zero.",
    "Use binary_cross_entropy_with_logits, or give the model two outputs.",
)
NO_LOGARITHMS = _message(
    "The {{ node|operation }} takes log-probabilities, but is given "
    "{{ 'logits' if is_signed else 'probabilities' }}.",
    "Apply log_softmax to the logits, or pass the logits themselves to cross_entropy.",
)
SQUASHED = _message(
    "The {{ node|operation }} takes logits, but is given "
    "{{ 'probabilities' if low == 0 else 'numbers between -1 and 1' }}, so no prediction can be confident "
    "and the loss cannot fall below {{ floor|number }}.",
    "Remove the softmax, sigmoid or tanh before the loss, and apply it only when you predict.",
)
WRONG_AXIS = _message(
    "The {{ node|operation }} normalises over {{ 'the batch' if over_batch else 'axis %d' % wrong }}, but "
    "the {{ shape[right]|spec(',') }} classes lie along axis {{ right }} of {{ shape }}.",
    "Take the softmax over the classes, with dim={{ right }}.",
)
SEVERAL_CLASSES = _message(
    "The model ends in a softmax, which picks one class, but {{ several|percent }} of the examples have "
    "several.",
    "Use a sigmoid for each class, or binary_cross_entropy_with_logits on the logits.",
)
OVERLAP = _message(
    "The {{ node|operation }} measures an overlap, which takes probabilities, but is given logits.",
    "Apply a sigmoid or a softmax first.",
)
MAXIMISED = _message(
    "The optimiser maximises a loss that is largest for wrong predictions.", "Remove maximize=True."
)
WRONG_SIGN = _message(
    "The loss is smallest for wrong predictions: its gradient pushes the outputs away from their targets.",
    "Change its sign. An optimiser minimises, so a likelihood, a similarity or a reward needs a minus.",
)
HELPS_CRITIC = _message(
    "The generator helps its discriminator: both losses {{ 'raise' if is_raised else 'lower' }} the scores "
    "of generated samples, so those become ever easier to tell from real ones.",
    "Give the generator's loss the label of real samples or, if it has no labels, change its sign.",
)
LOWERS_VALUES = _message(
    "The actor's loss lowers the values that its critic gives to its actions, so it learns the worst ones.",
    "Put a minus before the critic's value, unless that is a cost. In that case, ignore this finding.",
)
INVERTED_RATIO = _message(
    "The ratio of the policy gradient is the old probability over the new one, so the better an action was, "
    "the rarer it becomes.",
    "Take the new log-probability minus the old one.",
)
HOPEFUL_CLIP = _message(
    "The loss takes the smaller of its clipped and its unclipped term, and so favours the steps that the "
    "clip is meant to stop.",
    "Minimise -min(ratio * advantage, clipped * advantage). The minus may be missing, or min and max "
    "swapped.",
)
DISCOURAGED = _message(
    "The policy gradient makes an action rarer the larger its {{ 'advantage' if is_reversed else 'weight' }} "
    "is{{ ', since the return is subtracted from the predicted value' if is_reversed }}.",
    "{{ 'Subtract the value from the return' if is_reversed else 'Put a minus before the loss' }}, unless "
    "the {{ 'returns' if is_reversed else 'weights' }} are costs. In that case, ignore this finding.",
)
CLAMPED = _message(
    "The {{ node|operation }} takes probabilities, but is given logits that were only clamped, which leaves "
    "many of them no gradient.",
    "Apply a softmax or a sigmoid in place of the clamp, or use a loss that takes logits.",
)
BARE_LOGIT = _message(
    "The loss is the logit of each right class, with nothing to normalise it, so it falls for ever without "
    "telling the classes apart.",
    "Apply log_softmax to the logits first, or use cross_entropy.",
)
BARE_DIFFERENCE = _message(
    "The loss is a plain difference, so it pushes every output the same way for ever, whatever its target.",
    "Square the difference, or take its absolute value.",
)

_NORMALISING = {"cross_entropy", "softmax", "log_softmax", "logsumexp", "exp"}
_TAKE_LOGITS = _NORMALISING | {
    *("sigmoid", "log_sigmoid", "softplus", "binary_cross_entropy_with_logits"),
    *("multilabel_soft_margin_loss", "soft_margin_loss"),
}
_TAKE_LOG_PROBABILITIES = {"nll_loss", "kl_div", "ctc_loss"}
_TAKE_PROBABILITIES = {"log", "binary_cross_entropy"}
_LINEAR = ops.MOVES | {"add", "sub", "rsub", "mul", "neg", "mean", "sum", "div", "take_along_dim"}

_OFTEN, _FEWEST_LABELS = 0.1, 16
_HIGH_FLOOR = 0.25
"""With perfect logits, a sound loss falls well below this fraction of a uniform guess's."""
_CANCELLED = 1e-3
"""The gradient of a softmax sums to zero over its axis, but for this fraction of rounding error."""
_OPPOSED, _ALIGNED = -0.3, 0.9
"""Cosines between the direction in which the loss pulls, and the targets."""


def _rule(test: Callable[..., Fault | None]) -> Callable[..., Fault | None]:
    """For a loss that the user has written. It may refuse made-up predictions, as a distribution does."""

    @wraps(test)
    def rule(losses: LossGraph, network: Network, *others: object) -> Fault | None:
        try:
            return test(losses, network, *others) if network.graph.loss_values else None
        except REPLAY_ERRORS:
            return None

    return CHECK.rule(rule)


@_rule
def misused(losses: LossGraph, network: Network) -> Fault | None:
    """One of PyTorch's losses has its arguments swapped, a wrong option, or only one class."""
    for node in (each for each in losses.nodes if each.inputs):
        first, *others = node.inputs
        if (
            "cross_entropy" in node.op
            and others
            and first.varies
            and not first.weighted
            and others[0].weighted
        ):
            return SWAPPED.at(network.last_row, node, node=node)
        takes_logarithms = node.op == "poisson_nll_loss" and node.arg(2, "log_input", True) and first.weighted
        if takes_logarithms and losses.run(losses.random_predictions())[first].min() >= 0:
            return RATES.at(network.last_row, node, node=node)
        if node.op == "cross_entropy" and first.shape[1:2] == (1,):
            return ONE_CLASS.at(network.last_row, node, node=node)
    return None


@_rule
@torch.no_grad()
def not_log_probabilities(losses: LossGraph, network: Network) -> Fault | None:
    for node in losses.nodes:
        source = _unmoved(node.inputs[0]).node if node.op in _TAKE_LOG_PROBABILITIES else None
        if source and source.op != "log" and node.inputs[0].weighted:
            given = losses.run(losses.random_predictions())[node.inputs[0]]
            if (given > MARGIN).any():
                return NO_LOGARITHMS.at(network.last_row, node, node=node, is_signed=bool((given < 0).any()))
    return None


@_rule
@torch.no_grad()
def squashed_twice(losses: LossGraph, network: Network, batch: Batch) -> Fault | None:
    """Numbers that can never be far apart are taken for logits, so the loss can never be small."""
    for node in losses.nodes if losses.data else ():
        value = node.inputs[0] if node.op in _TAKE_LOGITS else None
        while value and value.node and dropout(value.node):
            value = value.node.inputs[0]
        if value is None or not (value.weighted and value.requires_grad) or is_prediction(_unmoved(value)):
            continue
        low = _lower_bound(losses.run(losses.random_predictions(LARGE_LOGITS))[value])
        if low is None or (node.op == "exp" and low):  # a logarithm of a variance is often bounded
            continue
        uniform = min(float(losses()), math.log(losses.classes + 1))
        if uniform <= 0:
            continue
        floor = losses.floor()
        fault = SQUASHED.at(network.last_row, _unmoved(value).node, node, node=node, low=low, floor=floor)
        if floor > _HIGH_FLOOR * uniform:
            return fault
        # A tanh leaves two classes a low floor. That is still most of the loss if one of them is rare.
        if node.op in ("cross_entropy", "log_softmax") and floor > _HIGH_FLOOR * uniform / 4:
            return fault.with_harm(Harm.SUSPECT, floor < _HIGH_FLOOR * _entropy(losses, batch))
    return None


@_rule
@torch.no_grad()
def mixed_probabilities(losses: LossGraph, network: Network) -> Fault | None:
    """A mixture of experts routes by its predictions, so only its real ones can be run through the loss."""
    for node in (each for each in losses.nodes if each.op == "cross_entropy" and losses.data):
        value = node.inputs[0]
        if not value.weighted or value.shape[1:2] < (2,) or is_prediction(_unmoved(value)):
            continue
        given = losses.run()[value].float()
        if given.min() >= 0 and ((given.sum(1) - 1).abs() < MARGIN).all():
            floor = math.log1p((given.shape[1] - 1) / math.e)
            return SQUASHED.at(network.last_row, _unmoved(value).node, node, node=node, low=0, floor=floor)
    return None


@_rule
def wrong_axis(losses: LossGraph, network: Network, batch: Batch) -> Fault | None:
    """A softmax ignores a shift along its axis, so that is the one over which the gradient sums to zero."""
    main, classes = losses.main, losses.classes
    node = next((node for node in losses.nodes if node.op in _NORMALISING and node.inputs[0].weighted), None)
    contrastive = any(compares_examples(each, losses.graph.inputs) for each in losses.nodes)
    centred = any(each.op in (*NORMS, "var", "std") for each in losses.nodes)
    if node is None or classes < 2 or not losses.data or contrastive or centred:
        return None
    if predictions_behind(node.inputs) != {main}:  # its logits are scores of pairs, say
        return None
    gradient = losses.gradients(losses.random_predictions()).get(main, torch.zeros(main.shape)).float()
    right = gradient.ndim + losses.class_axis
    cancelling = (
        axis for axis in range(gradient.ndim) if rms(gradient.sum(axis)) < _CANCELLED * rms(gradient)
    )
    if (wrong := next((axis for axis in cancelling if axis != right), None)) is None:
        return None
    over_batch = main.batch is not None and wrong == main.batch.axis
    # The positions of a heat map or a pointer are themselves the classes, and its loss can reach zero.
    has_classes = class_labels(losses, batch.labels) is not None
    if not (over_batch or (has_classes and losses.floor() > _HIGH_FLOOR * math.log(classes))):
        return None
    values = {"over_batch": over_batch, "wrong": wrong, "right": right, "shape": main.shape}
    return WRONG_AXIS.at(network.last_row, node, node=node, **values)


@_rule
def one_class_of_many(losses: LossGraph, network: Network, batch: Batch) -> Fault | None:
    """A softmax meets targets in which an example has several classes."""
    labels, output = batch.labels, losses.graph.output
    if (
        labels is None
        or not labels.shape == output.shape == losses.main.shape
        or output_activation(output) != "softmax"
    ):
        return None
    several = float((labels.sum(losses.class_axis) > 1).float().mean())
    is_binary = ((labels == 0) | (labels == 1)).all()
    return SEVERAL_CLASSES.at(network.last_row, several=several) if is_binary and several >= _OFTEN else None


@_rule
def overlap_of_logits(losses: LossGraph, network: Network) -> Fault | None:
    """An overlap such as Dice's multiplies raw scores by a mask, and divides by their sum."""
    nodes = [node for node in losses.nodes if node.outputs[0].weighted]
    ratio = next(
        (each for each in nodes if each.op == "div" and each.inputs[1:] and each.inputs[1].weighted), None
    )
    if ratio is None or not all(node.op in _LINEAR for node in nodes):
        return None
    for node in nodes:
        masks = (each.tensor for each in node.inputs if each.varies and not each.weighted)
        is_of_logits = node.op == "mul" and any(is_prediction(_unmoved(each)) for each in node.inputs)
        if is_of_logits and any(each is not None and ((each == 0) | (each == 1)).all() for each in masks):
            return OVERLAP.at(network.last_row, node, node=ratio)
    return None


@CHECK.rule
def helps_critic(found: SameSide) -> Fault:
    return HELPS_CRITIC.at(None, found.node, Part.BACKWARD, is_raised=found.is_raised)


@CHECK.rule
def lowers_values(found: LoweredValues) -> Fault:
    return LOWERS_VALUES.at(None, found.node, Part.BACKWARD)


@CHECK.rule
def policy_pushed_away(
    network: Network, kind: ObjectiveKind, optimization: Optimization | None
) -> Fault | None:
    sense = -1 if optimization and optimization.largest("maximize") else 1
    terms = policy_terms(network.graph, acts=True) if kind is ObjectiveKind.POLICY_GRADIENT else []
    for term in terms:
        if term.ratio and term.orientation < 0:
            return INVERTED_RATIO.at(network.last_row, term.ratio)
        if term.clip and sense * term.clip[1] * (1 if term.clip[0].op == "maximum" else -1) < 0:
            return HOPEFUL_CLIP.at(network.last_row, term.clip[0])
    directed = [each for each in terms if each.direction and not each.clip]
    if not directed or any(sense * each.direction > 0 for each in directed):
        return None
    return DISCOURAGED.at(
        network.last_row, directed[0].product.value.node, is_reversed=directed[0].is_reversed
    )


@_rule
def maximised(
    losses: LossGraph, network: Network, batch: Batch, optimization: Optimization | None, kind: ObjectiveKind
) -> Fault | None:
    if not kind.must_beat_constant:
        return None
    pull = pull_to_classes(losses, batch.labels) or pull_to_values(losses, batch.labels)
    if optimization and optimization.largest("maximize"):
        return MAXIMISED.at(network.last_row, Part.OPTIMIZER) if -pull < _OPPOSED else None
    return WRONG_SIGN.at(network.last_row, Part.LOSS) if pull < _OPPOSED or rewards_nonsense(losses) else None


@_rule
def clamped(losses: LossGraph, network: Network) -> Fault | None:
    """Logits are clamped into the range of probabilities."""
    for node in losses.nodes:
        source = node.inputs[0].node if node.op in _TAKE_PROBABILITIES else None
        while source and (source.op in ops.MOVES or (source.op == "add" and len(source.inputs) == 1)):
            source = source.inputs[0].node
        is_clamp = (
            source and source.op in ("clamp", "clamp_min") and is_prediction(_unmoved(source.inputs[0]))
        )
        if source and is_clamp and (losses.run()[source.inputs[0]] < 0).any():
            return CLAMPED.at(network.last_row, source, node=node)
    return None


@_rule
def linear(losses: LossGraph, network: Network, batch: Batch, kind: ObjectiveKind) -> Fault | None:
    """Such a loss falls for ever. That suits a critic, whose targets are signs, but no fit to the data."""
    if not (losses.data and kind.must_beat_constant) or not all(
        node.op in _LINEAR for node in losses.nodes if node.outputs[0].weighted
    ):
        return None
    if pull_to_classes(losses, batch.labels) > _ALIGNED * math.sqrt(1 - 1 / losses.classes):
        return BARE_LOGIT.at(network.last_row, Part.LOSS)
    gradient = losses.real_gradients.get(losses.main)
    is_uniform = (
        gradient is not None and gradient.numel() > 1 and gradient.any() and gradient.min() == gradient.max()
    )
    return BARE_DIFFERENCE.at(network.last_row, Part.LOSS) if is_uniform else None


def _entropy(losses: LossGraph, batch: Batch) -> float:
    """Of the batch's classes, which is a constant guess's loss. Infinite if there are too few to tell."""
    labels = class_labels(losses, batch.labels)
    if labels is None or len(labels := labels[labels >= 0]) < _FEWEST_LABELS:
        return math.inf
    return float(torch.special.entr(labels.cpu().unique(return_counts=True)[1] / len(labels)).sum())


def _lower_bound(from_large_logits: Tensor) -> int | None:
    """0 for probabilities, and -1 for what a tanh gives."""
    nearest, furthest = sorted(abs(float(end)) for end in from_large_logits.aminmax())
    if not 0.9 < furthest < 1 + MARGIN:
        return None
    return 0 if nearest < MARGIN else -1 if from_large_logits.abs().median() > 1 - MARGIN else None


def _unmoved(value: Value) -> Value:
    while value.node and value.node.op in ops.MOVES:
        value = value.node.inputs[0]
    return value

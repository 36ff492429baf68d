"""The check that the loss suits the output. Each of its tests runs the loss on made-up predictions."""

import math

import torch
from torch import Tensor

from skipscope.capture.outputs import output_activation
from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.fault import Fault
from skipscope.diagnosis.loss_graph import (
    REPLAY_ERRORS,
    LossGraph,
    compares_examples,
    is_prediction,
    predictions_behind,
)
from skipscope.graph import Value, ops
from skipscope.graph.layers import NORMS, dropout
from skipscope.measurement.angles import root_mean_square as rms
from skipscope.report.format import number, percent

Mismatch = tuple[str, str] | None
"""A message and a remedy."""

_NORMALISING = {"cross_entropy", "softmax", "log_softmax", "logsumexp", "exp"}
_TAKE_LOGITS = _NORMALISING | {
    *("sigmoid", "log_sigmoid", "softplus", "binary_cross_entropy_with_logits"),
    *("multilabel_soft_margin_loss", "soft_margin_loss"),
}
_TAKE_LOG_PROBABILITIES = {"nll_loss", "kl_div", "ctc_loss"}
_TAKE_PROBABILITIES = {"log", "binary_cross_entropy"}
_LINEAR = ops.MOVES | {"add", "sub", "rsub", "mul", "neg", "mean", "sum", "div", "take_along_dim"}

_LARGE_LOGITS, _SMALL_LOGITS = 20.0, 0.1
_MARGIN = 0.01
"""How near to 0 or 1 a number must be to count as that."""
_OFTEN, _FAR_LOWER = 0.1, 5
_HIGH_FLOOR = 0.25
"""With perfect logits, a sound loss falls well below this fraction of a uniform guess's."""
_CANCELLED = 1e-3
"""The gradient of a softmax sums to zero over its axis, but for this fraction of rounding error."""
_OPPOSED, _ALIGNED = -0.3, 0.9
"""Cosines between the direction in which the loss pulls, and the targets."""


def loss_mismatch(evidence: Evidence) -> Fault | None:
    """The output's form does not suit the loss."""
    if (losses := evidence.losses) is None or not evidence.graph.loss_values:
        return None
    for test in _TESTS:
        try:
            found = test(evidence, losses)
        except REPLAY_ERRORS:  # the loss refuses the made-up predictions, as a distribution may
            continue
        if found:
            return Fault(evidence.severity_of_cause, evidence.last_row, *found)
    return None


@torch.no_grad()
def _not_log_probabilities(evidence: Evidence, losses: LossGraph) -> Mismatch:
    for node in losses.nodes:
        if node.op in _TAKE_LOG_PROBABILITIES and node.inputs[0].weighted:
            given = losses.run(losses.random_predictions())[node.inputs[0]]
            if (given > _MARGIN).any():
                kind = "logits" if (given < 0).any() else "probabilities"
                return (
                    f"{evidence.operation(node)} takes log-probabilities, but is given {kind}.",
                    "Apply log_softmax to the logits, or pass the logits themselves to cross_entropy.",
                )
    return None


@torch.no_grad()
def _squashed_twice(evidence: Evidence, losses: LossGraph) -> Mismatch:
    """Numbers that can never be far apart are taken for logits, so the loss can never be small."""
    for node in losses.nodes if losses.data else ():
        value = node.inputs[0] if node.op in _TAKE_LOGITS else None
        while value and value.node and dropout(value.node):
            value = value.node.inputs[0]
        if value is None or not (value.weighted and value.requires_grad) or _is_raw(value):
            continue
        kind = _squashed_kind(losses.run(losses.random_predictions(_LARGE_LOGITS))[value])
        if node.op == "exp" and kind != "probabilities":  # a logarithm of a variance is often bounded
            continue
        uniform = min(float(losses()), math.log(losses.classes + 1)) if kind else 0.0
        if uniform > 0 and (floor := losses.floor()) > _HIGH_FLOOR * uniform:
            return (
                f"{evidence.operation(node)} takes logits, but is given {kind}, so no prediction can be "
                f"confident and the loss cannot fall below {number(floor)}.",
                "Remove the softmax, sigmoid or tanh before the loss, and apply it only when you predict.",
            )
    return None


def _squashed_kind(from_large_logits: Tensor) -> str | None:
    nearest, furthest = sorted(abs(float(end)) for end in from_large_logits.aminmax())
    if not 0.9 < furthest < 1 + _MARGIN:
        return None
    if nearest < _MARGIN:
        return "probabilities"
    return "numbers between -1 and 1" if from_large_logits.abs().median() > 1 - _MARGIN else None


def _is_raw(value: Value) -> bool:
    """Whether it is a prediction itself, however rearranged."""
    while value.node and value.node.op in ops.MOVES:
        value = value.node.inputs[0]
    return is_prediction(value)


def _wrong_axis(evidence: Evidence, losses: LossGraph) -> Mismatch:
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
    if not over_batch and (
        _class_labels(evidence, losses) is None or not losses.floor() > _HIGH_FLOOR * math.log(classes)
    ):
        return None
    axis = "the batch" if over_batch else f"axis {wrong}"
    return (
        f"{evidence.operation(node)} normalises over {axis}, but the {classes:,} classes lie along axis "
        f"{right} of {main.shape}.",
        f"Take the softmax over the classes, with dim={right}.",
    )


def _maximised(evidence: Evidence, losses: LossGraph) -> Mismatch:
    pull = _pull_to_classes(evidence, losses) or _pull_to_values(evidence, losses)
    maximises = any(group.get("maximize") for group in evidence.setup.groups)
    if not ((-pull if maximises else pull) < _OPPOSED or (not maximises and _rewards_nonsense(losses))):
        return None
    if maximises:
        return (
            "The optimiser maximises a loss that is largest for wrong predictions.",
            "Remove maximize=True.",
        )
    return (
        "The loss is smallest for wrong predictions: its gradient pushes the outputs away from their "
        "targets.",
        "Change its sign. An optimiser minimises, so a likelihood, a similarity or a reward needs a minus.",
    )


@torch.no_grad()
def _rewards_nonsense(losses: LossGraph) -> bool:
    """Whether huge random predictions, of either sign, get a far lower loss than small ones."""
    if not losses.data or losses.is_random or not losses.is_small:
        return False
    usual, huge = (
        float(losses(losses.random_predictions(_SMALL_LOGITS))),
        losses.random_predictions(_LARGE_LOGITS),
    )
    limit = usual - _FAR_LOWER * max(abs(usual), 1)
    return all(losses({value: sign * each for value, each in huge.items()}) < limit for sign in (1, -1))


def _class_labels(evidence: Evidence, losses: LossGraph) -> Tensor | None:
    """The classes, if the labels give one for each set of logits, as a number or one-hot."""
    labels, classes = evidence.setup.batch.labels, losses.classes
    if labels is None or classes < 2:
        return None
    if labels.shape == losses.main.shape and ((labels.sum(losses.class_axis) - 1).abs() < _MARGIN).all():
        return labels.argmax(losses.class_axis)
    if labels.is_floating_point():
        return None
    return (
        labels
        if labels.numel() * classes == math.prod(losses.main.shape) and labels.max() < classes
        else None
    )


def _pull_to_classes(evidence: Evidence, losses: LossGraph) -> float:
    """The cosine between the right classes, and the direction in which the loss pulls the logits."""
    if (labels := _class_labels(evidence, losses)) is None:
        return 0.0
    if (gradient := losses.gradients(losses.random_predictions(_SMALL_LOGITS)).get(losses.main)) is None:
        return 0.0
    pull = -gradient.float().movedim(losses.class_axis, -1).reshape(labels.numel(), -1)
    pull -= pull.mean(1, keepdim=True)
    towards = pull.gather(1, labels.to(pull.device).long().clamp(min=0).reshape(-1, 1))
    return float((towards.sum() / pull.norm(dim=1).sum()).nan_to_num())


def _pull_to_values(evidence: Evidence, losses: LossGraph) -> float:
    """The correlation between the targets, and the direction in which the loss pulls the output."""
    labels, output = evidence.setup.batch.labels, losses.graph.output
    if labels is None or labels.numel() != math.prod(output.shape):
        return 0.0
    # The output may be a distance, which rightly falls where the target says "same".
    may_be_distance = labels.numel() <= losses.graph.inputs or len(losses.predictions) > 1
    if losses() >= 0 and (
        may_be_distance or losses(losses.random_predictions(_LARGE_LOGITS)) > _LARGE_LOGITS / 4
    ):
        return 0.0
    if (gradient := losses.gradients(losses.random_predictions(_SMALL_LOGITS)).get(output)) is None:
        return 0.0
    pair = torch.stack([-gradient.float().flatten(), labels.to(gradient.device).float().flatten()])
    return float(pair.cpu().double().corrcoef()[0, 1].nan_to_num())


def _clamped(evidence: Evidence, losses: LossGraph) -> Mismatch:
    """Logits are clamped into the range of probabilities."""
    for node in losses.nodes:
        source = node.inputs[0].node if node.op in _TAKE_PROBABILITIES else None
        while source and (source.op in ops.MOVES or (source.op == "add" and len(source.inputs) == 1)):
            source = source.inputs[0].node
        is_clamp = source is not None and source.op in ("clamp", "clamp_min") and _is_raw(source.inputs[0])
        if source and is_clamp and (losses.run()[source.inputs[0]] < 0).any():
            return (
                f"{evidence.operation(node)} takes probabilities, but is given logits that were only "
                "clamped, which leaves many of them no gradient.",
                "Apply a softmax or a sigmoid in place of the clamp, or use a loss that takes logits.",
            )
    return None


def _linear(evidence: Evidence, losses: LossGraph) -> Mismatch:
    """Such a loss falls for ever. That suits a critic, whose targets are signs, but no fit to the data."""
    if not losses.data or not all(node.op in _LINEAR for node in losses.nodes if node.outputs[0].weighted):
        return None
    if _pull_to_classes(evidence, losses) > _ALIGNED * math.sqrt(1 - 1 / losses.classes):
        return (
            "The loss is the logit of each right class, with nothing to normalise it, so it falls for ever "
            "without telling the classes apart.",
            "Apply log_softmax to the logits first, or use cross_entropy.",
        )
    gradient = losses.real_gradients.get(losses.main)
    if (
        gradient is None
        or gradient.numel() < 2
        or not gradient.any()
        or (gradient != gradient.flatten()[0]).any()
    ):
        return None
    return (
        "The loss is a plain difference, so it pushes every output the same way for ever, whatever its "
        "target.",
        "Square the difference, or take its absolute value.",
    )


def _overlap_of_logits(evidence: Evidence, losses: LossGraph) -> Mismatch:
    """An overlap such as Dice's multiplies raw scores by a mask, and divides by their sum."""
    nodes = [node for node in losses.nodes if node.outputs[0].weighted]
    ratio = next(
        (node for node in nodes if node.op == "div" and len(node.inputs) == 2 and node.inputs[1].weighted),
        None,
    )
    if ratio is None or not all(node.op in _LINEAR for node in nodes):
        return None
    for node in nodes:
        masks = [
            each.tensor
            for each in node.inputs
            if each.varies and not each.weighted and each.tensor is not None
        ]
        if (
            node.op == "mul"
            and any(map(_is_raw, node.inputs))
            and any(((each == 0) | (each == 1)).all() for each in masks)
        ):
            return (
                f"{evidence.operation(ratio)} measures an overlap, which takes probabilities, but is given "
                "logits.",
                "Apply a sigmoid or a softmax first.",
            )
    return None


def _one_class_of_many(evidence: Evidence, losses: LossGraph) -> Mismatch:
    """A softmax meets targets in which an example has several classes."""
    labels, output = evidence.setup.batch.labels, losses.graph.output
    if (
        labels is None
        or labels.shape != output.shape
        or output_activation(output) != "softmax"
        or losses.main.shape != output.shape
    ):
        return None
    several = (labels.sum(losses.class_axis) > 1).float().mean()
    if ((labels != 0) & (labels != 1)).any() or several < _OFTEN:
        return None
    return (
        f"The model ends in a softmax, which picks one class, but {percent(float(several))} of the examples "
        "have several.",
        "Use a sigmoid for each class, or binary_cross_entropy_with_logits on the logits.",
    )


def _misused(evidence: Evidence, losses: LossGraph) -> Mismatch:
    """One of PyTorch's losses has its arguments swapped, a wrong option, or only one class."""
    for node in losses.nodes:
        if (
            "cross_entropy" in node.op
            and len(node.inputs) > 1
            and node.inputs[0].varies
            and not node.inputs[0].weighted
            and node.inputs[1].weighted
        ):
            return (
                f"{evidence.operation(node)} is given the targets first, and the predictions second.",
                "Swap its arguments.",
            )
        takes_logarithms = (
            node.op == "poisson_nll_loss" and node.arg(2, "log_input", True) and node.inputs[0].weighted
        )
        if takes_logarithms and losses.run(losses.random_predictions())[node.inputs[0]].min() >= 0:
            return (
                f"{evidence.operation(node)} takes the logarithms of rates, but is given the rates.",
                "Pass log_input=False, or remove the model's last activation.",
            )
        if node.op == "cross_entropy" and node.inputs[0].shape[1:2] == (1,):
            return (
                f"{evidence.operation(node)} has only one class, so it is always zero.",
                "Use binary_cross_entropy_with_logits, or give the model two outputs.",
            )
    return None


_TESTS = (
    _misused,
    _not_log_probabilities,
    _squashed_twice,
    _wrong_axis,
    _one_class_of_many,
    _overlap_of_logits,
    _maximised,
    _clamped,
    _linear,
)

"""Which way a loss pulls the predictions: towards their targets, or away from them."""

import math

import torch
from torch import Tensor

from skipscope.trials.loss_graph import LossGraph

LARGE_LOGITS, _SMALL_LOGITS = 20.0, 0.1
MARGIN = 0.01
"""How near to 0 or 1 a number must be to count as that."""
_FAR_LOWER = 5


def class_labels(losses: LossGraph, labels: Tensor | None) -> Tensor | None:
    """The classes, if the labels give one for each set of logits, as a number or one-hot."""
    if labels is None or losses.classes < 2:
        return None
    if labels.shape == losses.main.shape and ((labels.sum(losses.class_axis) - 1).abs() < MARGIN).all():
        return labels.argmax(losses.class_axis)
    is_one_each = not labels.is_floating_point() and labels.numel() * losses.classes == math.prod(
        losses.main.shape
    )
    return labels if is_one_each and labels.max() < losses.classes else None


def pull_to_classes(losses: LossGraph, labels: Tensor | None) -> float:
    """The cosine between the right classes, and the direction in which the loss pulls the logits."""
    if (labels := class_labels(losses, labels)) is None:
        return 0.0
    if (gradient := losses.gradients(losses.random_predictions(_SMALL_LOGITS)).get(losses.main)) is None:
        return 0.0
    pull = -gradient.float().movedim(losses.class_axis, -1).reshape(labels.numel(), -1)
    pull -= pull.mean(1, keepdim=True)
    towards = pull.gather(1, labels.to(pull.device).long().clamp(min=0).reshape(-1, 1))
    return float((towards.sum() / pull.norm(dim=1).sum()).nan_to_num())


def pull_to_values(losses: LossGraph, labels: Tensor | None) -> float:
    """The correlation between the targets, and the direction in which the loss pulls the output."""
    output = losses.graph.output
    if labels is None or labels.numel() != math.prod(output.shape):
        return 0.0
    # The output may be a distance, which rightly falls where the target says "same".
    may_be_distance = labels.numel() <= losses.graph.inputs or len(losses.predictions) > 1
    if losses() >= 0 and (
        may_be_distance or losses(losses.random_predictions(LARGE_LOGITS)) > LARGE_LOGITS / 4
    ):
        return 0.0
    if (gradient := losses.gradients(losses.random_predictions(_SMALL_LOGITS)).get(output)) is None:
        return 0.0
    pair = torch.stack([-gradient.float().flatten(), labels.to(gradient.device).float().flatten()])
    return float(pair.cpu().double().corrcoef()[0, 1].nan_to_num())


@torch.no_grad()
def rewards_nonsense(losses: LossGraph) -> bool:
    """Whether huge random predictions, of either sign, get a far lower loss than small ones."""
    if not losses.data or losses.is_random or not losses.is_small:
        return False
    usual, huge = (
        float(losses(losses.random_predictions(_SMALL_LOGITS))),
        losses.random_predictions(LARGE_LOGITS),
    )
    limit = usual - _FAR_LOWER * max(abs(usual), 1)
    return all(losses({value: sign * each for value, each in huge.items()}) < limit for sign in (1, -1))

"""What the backward pass differentiates."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from skipscope.capture.outputs import as_logits, output_activation
from skipscope.errors import InputError
from skipscope.graph import Graph
from skipscope.graph.layers import weight_layer

Loss = Callable[[Any, Any], Tensor]
"""Takes what the model returned and the labels, or None, and gives one number."""

_IGNORED = -100


@dataclass(frozen=True)
class BackwardTarget:
    """A loss, or an output and the direction in which to push it."""

    tensor: Tensor
    direction: Tensor | None = None
    note: str | None = None

    @property
    def loss(self) -> float | None:
        return float(self.tensor.detach()) if self.direction is None else None


def backward_target(graph: Graph, labels: Tensor | None, loss: Loss | None, seed: int) -> BackwardTarget:
    """The user's loss; else the model's own; else cross-entropy with labels; else a random direction."""
    output = graph.output_tensor
    device = graph.losses[0].device if output is None else output.device
    labels = None if labels is None else labels.to(device, copy=True)
    if loss is not None:
        return BackwardTarget(_called(loss, graph.result, labels))
    if graph.losses or output is None:
        total = torch.stack([each.float() for each in graph.losses]).sum()
        return BackwardTarget(total, note="Gradients are those of the loss that the model itself returns.")
    note = None
    if labels is not None:
        if (fitted := _cross_entropy(graph, output, labels)) is not None:
            return BackwardTarget(fitted)
        lowest, highest = labels.min().item(), labels.max().item()
        note = (
            f"The labels (shape {tuple(labels.shape)}, from {lowest:g} to {highest:g}) "
            f"are not classes of the output (shape {tuple(output.shape)}), so gradients follow a random "
            "direction. Check the labels, or in Python pass loss=."
        )
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
    return BackwardTarget(output, direction.to(output), note)


def _called(loss: Loss, result: Any, labels: Tensor | None) -> Tensor:
    advice = "Pass a function loss(output, labels) that returns one number as a tensor."
    try:
        value = loss(result, labels)
    except Exception as error:
        raise InputError(f"The loss failed: {type(error).__name__}: {error}. {advice}") from error
    if not isinstance(value, Tensor) or value.numel() != 1:
        got = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise InputError(f"The loss returned {got}. {advice}")
    if not value.requires_grad:
        raise InputError(f"The loss has no gradient: it is detached from the model's output. {advice}")
    return value


def _cross_entropy(graph: Graph, output: Tensor, labels: Tensor) -> Tensor | None:
    """The mean over inputs and positions, or None where the labels are not classes of this output."""
    logits = as_logits(output, output_activation(graph.output))
    lowest, highest = labels.min().item(), labels.max().item()
    if logits.numel() == labels.numel() and logits.shape[0] == len(labels) and 0 <= lowest <= highest <= 1:
        targets = labels.to(logits).reshape(logits.shape)
        if logits.ndim > 1 and torch.allclose(targets.sum(-1), targets.new_ones(())):
            return F.cross_entropy(logits.flatten(0, -2), targets.flatten(0, -2))
        return F.binary_cross_entropy_with_logits(logits, targets)
    classes = labels.long()
    kept = classes[classes != _IGNORED]
    if logits.ndim < 2 or not len(kept) or kept.min() < 0 or (classes != labels).any():
        return None
    if classes.shape == (len(logits), 1) and logits.ndim == 2:
        classes = classes[:, 0]
    if classes.ndim == 1 and sum(size > 1 for size in logits.shape[1:]) == 1:
        logits = logits.flatten(1)  # the scores of a last token, or of a pooled map
    layer = weight_layer(graph.output.node) if graph.output.node else None
    layouts = [logits, logits.movedim(1, -1)]
    for scores in reversed(layouts) if layer and layer.is_convolution else layouts:
        if scores.shape[:-1] == classes.shape and kept.max() < scores.shape[-1]:
            return F.cross_entropy(scores.flatten(0, -2), classes.flatten(), ignore_index=_IGNORED)
    return None

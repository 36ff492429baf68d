"""What the backward pass differentiates."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from skipscope.capture import Batch, Loss
from skipscope.capture.outputs import as_logits, output_activation, tensors_in
from skipscope.errors import InputError
from skipscope.graph import Graph, Node
from skipscope.graph.layers import weight_layer

IGNORED = -100


def ignored_label(loss: Node) -> int:
    return int(loss.kwargs.get("ignore_index", IGNORED))


@dataclass(frozen=True)
class BackwardTarget:
    """A loss, or an output and the direction in which to push it."""

    tensor: Tensor
    direction: Tensor | None = None
    note: str | None = None

    @property
    def loss(self) -> float | None:
        return float(self.tensor.detach()) if self.direction is None else None


def backward_target(graph: Graph, batch: Batch, seed: int) -> BackwardTarget:
    """The user's loss; else the model's own; else cross-entropy with labels; else a random direction."""
    output = graph.output_tensor
    if graph.losses or output is None:
        own = "Gradients are those of the loss that the model itself returns."
        return BackwardTarget(total_of(graph.losses), note=own if graph.loss_names else None)
    if batch.labels is None and batch.targets is not None:
        raise InputError(
            f"The labels ({type(batch.targets).__name__}) are no numbers or names. "
            "Pass a class for each input, or pass loss=."
        )
    labels, note = None if batch.labels is None else batch.labels.to(output.device, copy=True), None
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


def total_of(losses: Iterable[Tensor]) -> Tensor:
    return sum(each.to(torch.promote_types(each.dtype, torch.float32)).sum() for each in losses)  # type: ignore[return-value]


def implied_loss(graph: Graph, labels: Tensor | None) -> Loss | None:
    """Cross-entropy where the labels are classes of the output, or else the squared error if they fit it."""
    name = graph.output_name
    if labels is None or not name.startswith("output") or not labels.numel():
        return None

    def cross_entropy(result: Any, labels: Tensor) -> Tensor:
        value = _cross_entropy(graph, dict(tensors_in(result))[name], labels)
        if value is None:
            raise InputError("The labels of a later batch are not classes of the output. Check the labels.")
        return value

    def squared_error(result: Any, labels: Tensor) -> Tensor:
        output = dict(tensors_in(result))[name]
        return F.mse_loss(output, labels.to(output).reshape(output.shape))

    zeros = torch.zeros((), device=labels.device).expand(graph.output.shape)
    if _cross_entropy(graph, zeros, labels) is not None:
        return cross_entropy
    return squared_error if labels.is_floating_point() and labels.numel() == zeros.numel() else None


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
    kept = classes[classes != IGNORED]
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
            return F.cross_entropy(scores.flatten(0, -2), classes.flatten(), ignore_index=IGNORED)
    return None

"""Reads whatever a classifier returns as logits."""

import math
from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor, nn

from skipscope.capture import Batch, preserved, record
from skipscope.capture.outputs import as_logits, output_activation
from skipscope.data.sets import OWN_LOOP
from skipscope.errors import ModelError


class Scorer:
    """Gives one model's `[N, at least classes]` logits.

    A single logit is the log-odds of the second of two classes. A final softmax or sigmoid is undone.
    """

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self._squashing: dict[bool, str | None] = {}  # by mode, since some models squash only in eval

    def __call__(self, model: nn.Module, inputs: Tensor) -> Tensor:
        like = next((p for p in model.parameters() if p.is_floating_point()), inputs)
        inputs = inputs.to(like.dtype) if inputs.is_floating_point() else inputs
        output = _output(model, inputs)
        if model.training not in self._squashing:
            self._squashing[model.training] = _squashing(model, inputs, output)
        logits = as_logits(output, self._squashing[model.training]).float()
        if logits.numel() == len(inputs) and self.classes <= 2:
            return F.pad(logits.reshape(-1, 1), (1, 0))
        shape = tuple(logits.shape[1:])
        if sum(size > 1 for size in shape) > 1:
            raise ModelError(
                f"The model returns shape {shape} for each input, as if to score each pixel or token. "
                f"Pool that to one score for each class. {OWN_LOOP}"
            )
        if math.prod(shape) < self.classes or not shape:
            raise ModelError(
                f"The model returns shape {shape} for each input, but there are "
                f"{self.classes} classes. Give it a last layer with {self.classes} outputs."
            )
        return logits.flatten(1)


def _output(model: nn.Module, inputs: Tensor) -> Tensor:
    output = model(inputs)
    if isinstance(output, Mapping):
        output = output.get("logits", list(output.values()))
    if isinstance(output, tuple | list):
        output = next((item for item in output if isinstance(item, Tensor) and item.ndim), None)
    if not isinstance(output, Tensor) or output.shape[:1] != inputs.shape[:1]:
        raise ModelError("The model does not return a row of scores for each input. Make it return logits.")
    return output


def _squashing(model: nn.Module, inputs: Tensor, output: Tensor) -> str | None:
    """Only an output that could be probabilities is worth a recorded pass."""
    if not ((output >= 0) & (output <= 1)).all():
        return None
    with preserved(model):
        return output_activation(record(model, Batch.of(inputs, batch_axis=0), varied=False).output)

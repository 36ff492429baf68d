"""Reads whatever a classifier returns as logits."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from skipscope._utils.global_state import on_callers_device
from skipscope.capture import Batch, preserved, record
from skipscope.capture.outputs import as_logits, output_activation
from skipscope.data.sets import OWN_LOOP
from skipscope.errors import ModelError
from skipscope.models.shape_inference import find_output


class LogitReader:
    """Gives one model's `[N, at least classes]` logits.

    A single logit is the log-odds of the second of two classes. A final softmax or sigmoid is undone.
    """

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self._activations: dict[bool, str | None] = {}  # by mode, since some have one only in eval

    def __call__(self, model: nn.Module, inputs: Tensor) -> Tensor:
        like = next((p for p in model.parameters() if p.is_floating_point()), inputs)
        inputs = inputs.to(like.dtype) if inputs.is_floating_point() else inputs
        with on_callers_device(inputs.device):
            output = find_output(model(inputs))
        if output is None or output.shape[:1] != inputs.shape[:1]:
            raise ModelError(
                "The model does not return a row of scores for each input. Make it return logits."
            )
        if model.training not in self._activations:
            self._activations[model.training] = _final_activation(model, inputs, output)
        return self.read(output, training=model.training)

    def read(self, output: Tensor, *, training: bool) -> Tensor:
        """From the output of a model that this reader has already called in that mode."""
        return self.as_scores(as_logits(output, self._activations[training]))

    def as_scores(self, logits: Tensor) -> Tensor:
        """One row for each input, with a column for each class."""
        logits = logits.float()
        if logits.numel() == len(logits) and self.classes <= 2:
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


def _final_activation(model: nn.Module, inputs: Tensor, output: Tensor) -> str | None:
    """Only an output that could be probabilities is worth a recorded pass."""
    if not ((output >= 0) & (output <= 1)).all():
        return None
    with preserved(model):
        return output_activation(record(model, Batch.of(inputs, batch_axis=0), varied=False).output)

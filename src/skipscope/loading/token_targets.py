"""What a model of tokens is trained to predict, learned from how its result responds to its arguments."""

from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from skipscope.capture import Batch, preserved, record
from skipscope.capture.batch_reader import BatchReader
from skipscope.capture.outputs import tensors_in
from skipscope.graph import Graph
from skipscope.measurement.loss import IGNORED, total_of
from skipscope.models.shape_inference import find_output

_MASKED_FRACTION = 0.15
"""As in BERT."""


class Targets(Enum):
    """The values are the notes that say which was chosen."""

    NONE = "The model gives no score for each token at each position, so it has no targets."
    NEXT = "The targets are the next tokens."
    OWN = "The targets are the next tokens, to which the model shifts its labels itself."
    MASKED = (
        f"The model sees later tokens, so {_MASKED_FRACTION:.0%} of the tokens are masked, as its targets."
    )


class TargetFinder:
    """Tries a model on a few sequences of `ids`, which `inputs` holds."""

    def __init__(self, model: nn.Module, inputs: Any, ids: Tensor, vocabulary: int) -> None:
        self.model, self.inputs, self.ids, self.vocabulary = model, inputs, ids, vocabulary
        self.reader = BatchReader(model, None, None)
        self.batch = self.reader.first(inputs, ids.clone(), offer_labels=True)

    def targets(self) -> Targets:
        """Unless some are to be masked. A model that shifts its labels has no use for the first."""
        if self.reader.labels_argument is not None and (loss := self._loss(self.ids)) is not None:
            if self._loss(self._changed_at(0)) != loss:
                return Targets.NEXT
            # A head of zeros gives one loss for all labels. Those under a keyword are shifted by convention.
            ignores_first = self._loss(self._changed_at(slice(1, None))) != loss
            return (
                Targets.OWN if ignores_first or isinstance(self.reader.labels_argument, str) else Targets.NEXT
            )
        shape = self._pass(self.batch).output.shape
        return Targets.NEXT if shape[:-1] == self.ids.shape and shape[-1] >= self.vocabulary else Targets.NONE

    def looks_ahead(self) -> bool:
        """Whether the scores for the first position depend on later tokens."""
        later = self._changed_at(slice(1, None))
        changed = self.batch.map(lambda each: later if each is self.ids else each)
        first, second = (find_output(self._pass(each).result) for each in (self.batch, changed))
        return (
            first is not None
            and second is not None
            and not torch.allclose(first[:, 0], second[:, 0], atol=1e-6)
        )

    def _changed_at(self, positions: int | slice) -> Tensor:
        changed = self.ids.clone()
        changed[:, positions] = (changed[:, positions] + 1) % self.vocabulary
        return changed

    def _loss(self, labels: Tensor) -> float | None:
        graph = self._pass(self.reader.read((self.inputs, labels.clone())))
        losses = [tensor for name, tensor in tensors_in(graph.result) if name in graph.loss_names]
        return float(total_of(losses).detach()) if losses else None

    def _pass(self, batch: Batch) -> Graph:
        """Each draws the same random numbers."""
        with preserved(self.model, batch.objects):
            return record(self.model, batch, grad=True, varied=False)


def with_targets(
    ids: Tensor, real: Tensor, following: Tensor, targets: Targets, mask_id: int | None, seed: int
) -> tuple[Tensor, Tensor | None]:
    """The ids that the model is given, and its labels. Padding has none.

    Args:
        real: False at padding.
        following: The token after each, or `IGNORED`.
    """
    if targets is Targets.NONE:
        return ids, None
    if targets is Targets.NEXT:
        return ids, following.masked_fill(~real, IGNORED)
    if targets is Targets.OWN:
        return ids, ids.masked_fill(~real, IGNORED)
    assert mask_id is not None
    draws = torch.rand(ids.shape, generator=torch.Generator().manual_seed(seed)).masked_fill(~real, 1)
    masked = real & (draws <= draws.min().clamp_min(_MASKED_FRACTION))
    return ids.masked_fill(masked, mask_id), ids.masked_fill(~masked, IGNORED)

"""The task of giving each input one class."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skipscope.data import Tensors, prepare
from skipscope.data.preparing import take
from skipscope.data.splits import Split
from skipscope.errors import InputError
from skipscope.global_state import reseed
from skipscope.preprocessing import Preprocessing
from skipscope.progress import Progress, silent
from skipscope.runs.recipe import Recipe
from skipscope.training.augmentation import augment
from skipscope.training.logits import Scorer
from skipscope.training.seeding import LOADING, derive


@dataclass(frozen=True)
class Predictions:
    """For each example: its label, its five likeliest classes in order, and its loss."""

    labels: Tensor
    top: Tensor
    losses: Tensor

    def metrics(self) -> dict[str, float]:
        hits = self.top == self.labels[:, None]
        return {
            "loss": self.losses.double().mean().item(),
            "top1": hits[:, 0].double().mean().item(),
            "top5": hits.any(1).double().mean().item(),
        }

    @staticmethod
    def join(parts: list["Predictions"]) -> "Predictions":
        return Predictions(*map(torch.cat, zip(*((p.labels, p.top, p.losses) for p in parts), strict=True)))


class Classification:
    """Cross-entropy on `train`, and accuracy on `held_out`. With no preprocessing, inputs go in raw."""

    def __init__(
        self,
        train: Split,
        held_out: Split | None,
        *,
        classes: int,
        preprocessing: Preprocessing | None,
        recipe: Recipe,
    ) -> None:
        self.train = train.fitted(preprocessing, augment=recipe.random_crop) if preprocessing else train
        self.held_out, self.preprocessing, self.recipe = held_out, preprocessing, recipe
        self.scorer = Scorer(classes)

    def __len__(self) -> int:
        return len(self.train)

    def load(self, indices: Tensor, epoch: int) -> tuple[Tensor, Tensor]:
        if isinstance(self.train, Tensors):
            inputs = self.train.inputs[indices]
        else:
            inputs = torch.stack([self._read(index, epoch) for index in indices.tolist()])
        inputs = prepared(inputs, self.preprocessing)
        if self.recipe.flip or self.recipe.shift or self.recipe.start_scale < 1:
            inputs = self._augment(inputs, indices, epoch)
        return inputs, labels_of(self.train)[indices]

    def losses(self, model: nn.Module, batch: Any, device: torch.device) -> dict[str, Tensor]:
        labels = batch[1].to(device)
        scores = self.scorer(model, batch[0].to(device))
        loss = F.cross_entropy(scores, labels, label_smoothing=self.recipe.label_smoothing)
        return {"loss": loss, "top1": (scores.argmax(1) == labels).float().mean()}

    def infer(self, model: nn.Module, share: slice, device: torch.device) -> Predictions | None:
        indices = torch.arange(len(self.held_out) if self.held_out else 0)[share]
        if not self.held_out or not len(indices):
            return None
        batches = indices.split(self.recipe.batch_size)
        return guess(model, self.held_out, batches, self.preprocessing, self.scorer, device)

    def score(self, shares: list[Predictions | None]) -> dict[str, float]:
        parts = [share for share in shares if share]
        return Predictions.join(parts).metrics() if parts else {}

    def _read(self, index: int, epoch: int) -> Tensor:
        reseed(derive(self.recipe.seed, LOADING, epoch, index))
        return self.train[index][0]

    def _augment(self, inputs: Tensor, indices: Tensor, epoch: int) -> Tensor:
        flattened = inputs.ndim == 2 and inputs.shape[1] == math.prod(self.train.shape)
        images = inputs.reshape(-1, *self.train.shape) if flattened else inputs
        if images.ndim != 4 or self.recipe.shift >= min(images.shape[2:]):
            raise InputError(
                f"flip, shift and start_scale need images that are wider than the shift, but an input has "
                f"shape {tuple(images.shape[1:])}. Turn these settings off, or choose another preset."
            )
        images = augment(images, indices, examples=len(self), epoch=epoch, recipe=self.recipe)
        return images.flatten(1) if flattened else images


def guess(
    model: nn.Module,
    split: Split,
    batches: tuple[Tensor, ...],
    preprocessing: Preprocessing | None,
    scorer: Scorer,
    device: torch.device,
    progress: Progress = silent,
) -> Predictions:
    """Run the model over batches of indices into `split`."""
    parts = []
    for done, indices in enumerate(batches, 1):
        scores = scorer(model, fetch(split, indices, preprocessing).to(device)).cpu()
        labels = labels_of(split)[indices]
        top = scores.topk(min(5, scores.shape[1])).indices
        parts.append(Predictions(labels, top, F.cross_entropy(scores, labels, reduction="none")))
        progress("Evaluating", done, len(batches))
    return Predictions.join(parts)


def fetch(split: Split, indices: Tensor, preprocessing: Preprocessing | None) -> Tensor:
    """These examples as the model takes them, without augmentation."""
    return prepared(take(split.fitted(preprocessing) if preprocessing else split, indices), preprocessing)


def prepared(inputs: Tensor, preprocessing: Preprocessing | None) -> Tensor:
    return prepare(inputs, preprocessing) if preprocessing else inputs


def labels_of(split: Split) -> Tensor:
    assert split.labels is not None
    return split.labels

"""The task of giving each input one class."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skipscope._utils.global_state import reseed
from skipscope.capture import Loss
from skipscope.data import Data, Tensors, prepare
from skipscope.data.preparing import take
from skipscope.data.preprocessing import Preprocessing
from skipscope.data.sets import require_labels
from skipscope.data.splits import DatasetSplit, Split
from skipscope.errors import InputError
from skipscope.models.shape_inference import find_output
from skipscope.runs.recipe import Recipe
from skipscope.training.augmentation import augment
from skipscope.training.logits import LogitReader
from skipscope.training.seeding import LOADING, derive_seed

LARGE_INPUT = 2**15
"""For inputs with more values than this, the sample is smaller, so that it takes less time and memory."""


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


class ClassificationTask:
    """Cross-entropy on the training split, and accuracy on the test split."""

    def __init__(self, data: Data, preprocessing: Preprocessing, recipe: Recipe) -> None:
        self.data, self.preprocessing, self.recipe = data, preprocessing, recipe
        self.train = data.train.fitted(preprocessing, augment=recipe.random_crop)
        self.labels = require_labels(data, data.train)
        self.logits = LogitReader(len(data.classes))

    def __len__(self) -> int:
        return len(self.train)

    def load(self, indices: Tensor, epoch: int) -> tuple[Tensor, Tensor]:
        if isinstance(self.train, Tensors):
            inputs = self.train.inputs[indices]
        else:
            inputs = torch.stack([self._read(index, epoch) for index in indices.tolist()])
        inputs = prepare(inputs, self.preprocessing)
        if self._augments_batches:
            inputs = self._augment(inputs, indices, epoch)
        return inputs, self.labels[indices]

    def is_augmented(self) -> bool:
        """By the recipe, or by the transforms of a user's Dataset."""
        if self._augments_batches or self.recipe.random_crop:
            return True
        some = torch.arange(min(len(self), 64))
        return isinstance(self.train, DatasetSplit) and not self.load(some, 0)[0].equal(self.load(some, 1)[0])

    @property
    def _augments_batches(self) -> bool:
        return bool(self.recipe.flip or self.recipe.shift or self.recipe.start_scale < 1)

    def losses(self, model: nn.Module, batch: Any, device: torch.device) -> dict[str, Tensor]:
        labels = batch[1].to(device)
        scores = self.logits(model, batch[0].to(device))
        return {"loss": self._loss(scores, labels), "top1": (scores.argmax(1) == labels).float().mean()}

    def as_loss(self) -> Loss:
        """The loss as `diagnose` takes it, once `losses` has run in training mode."""

        # Not a method, whose object `diagnose` would save and restore with all of its data.
        def loss(result: Any, labels: Tensor) -> Tensor:
            output = find_output(result)
            assert output is not None
            return self._loss(self.logits.read(output, training=True), labels)

        return loss

    def infer(self, model: nn.Module, shard: slice, device: torch.device) -> list[Predictions]:
        indices = torch.arange(len(self.data.test or ()))[shard]
        if not self.data.test or not len(indices):
            return []
        batches = indices.split(self.recipe.batch_size)
        return list(predict_batches(model, self.data.test, batches, self.preprocessing, self.logits, device))

    def score(self, shards: list[list[Predictions]]) -> dict[str, float]:
        parts = [part for shard in shards for part in shard]
        return Predictions.join(parts).metrics() if parts else {}

    def sample(self) -> tuple[Tensor, Tensor]:
        """A small batch with several examples from each of the commonest classes."""
        size, count = (16, 4) if math.prod(self.preprocessing.shape) > LARGE_INPUT else (60, 10)
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(self.recipe.seed))
        classes = self.labels.bincount().argsort(descending=True, stable=True)[:count]
        indices = torch.cat([order[self.labels[order] == c][: size // len(classes)] for c in classes])
        return inputs_of(self.data.train, indices, self.preprocessing), self.labels[indices]

    def _loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(scores, labels, label_smoothing=self.recipe.label_smoothing)

    def _read(self, index: int, epoch: int) -> Tensor:
        reseed(derive_seed(self.recipe.seed, LOADING, epoch, index))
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


def predict_batches(
    model: nn.Module,
    split: Split,
    batches: Iterable[Tensor],
    preprocessing: Preprocessing,
    logits: LogitReader,
    device: torch.device,
) -> Iterator[Predictions]:
    """Run the model over batches of indices into `split`."""
    assert split.labels is not None
    for indices in batches:
        scores, labels = (
            logits(model, inputs_of(split, indices, preprocessing).to(device)).cpu(),
            split.labels[indices],
        )
        top = scores.topk(min(5, scores.shape[1])).indices
        yield Predictions(labels, top, F.cross_entropy(scores, labels, reduction="none"))


def inputs_of(split: Split, indices: Tensor, preprocessing: Preprocessing) -> Tensor:
    """These examples as the model takes them, without augmentation."""
    return prepare(take(split.fitted(preprocessing), indices), preprocessing)

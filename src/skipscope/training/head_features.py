"""The features that a classifier's head reads, and a task that trains the head alone on them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from skipscope._utils.progress import Progress
from skipscope.capture import preserved
from skipscope.data import Data, Tensors
from skipscope.data.preprocessing import unstandardised
from skipscope.data.splits import Split
from skipscope.errors import wrap_user_errors
from skipscope.models.building import Loaded
from skipscope.runs.recipe import Recipe
from skipscope.training.classification_task import ClassificationTask, Predictions, inputs_of
from skipscope.training.devices import on_device


class HeadTask(ClassificationTask):
    """Its data are the features, so only the model's head is run."""

    def __init__(self, head: nn.Module, data: Data, recipe: Recipe) -> None:
        super().__init__(data, unstandardised(data.shape), recipe)
        assert isinstance(data.train, Tensors)
        self.head, self.features = head, data.train

    def losses(self, model: nn.Module, batch: Any, device: torch.device) -> dict[str, Tensor]:
        return super().losses(self.head, batch, device)

    def infer(self, model: nn.Module, shard: slice, device: torch.device) -> list[Predictions]:
        return super().infer(self.head, shard, device)


class FeatureReader:
    def __init__(self, loaded: Loaded, task: ClassificationTask, device: torch.device) -> None:
        self.model, self.task, self.device = loaded.model, task, device
        self.head = self.model.get_submodule(loaded.inferred.head or "")

    def linear_head(self) -> nn.Linear | None:
        """The head, if it is a plain linear layer that alone turns a row of features into the scores."""
        if not (isinstance(self.head, nn.Linear) and isinstance(self.head.weight, nn.Parameter)):
            return None
        with self._evaluating():
            features, scores = self._run(self.task.data.train, torch.arange(min(2, len(self.task))))
            if features.ndim != 2 or len(features) != len(scores):
                return None
            alone, whole = self.task.logits.as_scores(self.head(features)).softmax(1), scores.softmax(1)
        return self.head if alone.shape == whole.shape and torch.allclose(alone, whole, atol=1e-4) else None

    def read(self, split: Split, progress: Progress) -> Tensors:
        parts = []
        with self._evaluating():
            for indices in torch.arange(len(split)).split(self.task.recipe.batch_size):
                progress("Computing the features", int(indices[0]), len(split))
                parts.append(self._run(split, indices)[0].float().cpu())
        return Tensors(torch.cat(parts), split.labels)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        size = self.task.recipe.batch_size
        errors = wrap_user_errors("The model cannot compute its features", batch_size=size)
        with errors, on_device(self.model, self.device), preserved(self.model), torch.no_grad():
            self.model.eval()
            yield

    def _run(self, split: Split, indices: Tensor) -> tuple[Tensor, Tensor]:
        seen = [torch.empty(0)]
        with self.head.register_forward_pre_hook(lambda _, arguments: seen.extend(arguments[:1])):
            inputs = inputs_of(split, indices, self.task.preprocessing).to(self.device)
            scores = self.task.logits(self.model, inputs)
        return seen[-1], scores

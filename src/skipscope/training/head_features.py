"""The features that a classifier's head reads, computed once: to fit the head, or to train it alone."""

import math
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from skipscope.capture import preserved
from skipscope.data import Data, Tensors
from skipscope.data.splits import Split
from skipscope.errors import wrap_user_errors
from skipscope.preprocessing import unstandardised
from skipscope.progress import Progress
from skipscope.runs.recipe import Recipe
from skipscope.training.classification_task import ClassificationTask, Predictions, inputs_of
from skipscope.training.devices import on_device
from skipscope.training.preparation import Job
from skipscope.training.seeding import shuffled

MOST_FITTED = 10_000
"""The head is fitted to a sample of so many examples."""
MOST_CACHED = 2**28
"""Features, over all examples. They take 1 GiB."""


class HeadTask(ClassificationTask):
    """Its data are the features, so only the model's head is run."""

    def __init__(self, head: nn.Module, features: Data, recipe: Recipe) -> None:
        super().__init__(features, unstandardised(features.shape), recipe)
        self.head = head

    def losses(self, model: nn.Module, batch: Any, device: torch.device) -> dict[str, Tensor]:
        return super().losses(self.head, batch, device)

    def infer(self, model: nn.Module, shard: slice, device: torch.device) -> list[Predictions]:
        return super().infer(self.head, shard, device)


def with_head_features(job: Job, device: torch.device, progress: Progress, *, resumed: bool) -> Job:
    """Fit the head, and cache the features of a frozen body, as far as the recipe calls for these."""
    task, model, recipe = job.task, job.loaded.model, job.recipe
    if not isinstance(task, ClassificationTask):
        return job
    fits, caches = recipe.fit_head and not resumed, recipe.head_only and not task.is_augmented()
    if not (fits or caches):
        return job
    head, data = model.get_submodule(job.loaded.inferred.head or ""), task.data
    errors = wrap_user_errors("The model cannot compute its features", batch_size=recipe.batch_size)
    with errors, on_device(model, device), preserved(model), torch.no_grad():
        read = _Reader(model.eval(), head, task, device, progress)
        if not (isinstance(head, nn.Linear) and read.is_last()):
            note = "The head was not fitted first, since the scores are not those of a last linear layer."
            return _with_note(job, note) if fits else job
        chosen = shuffled(len(data.train), recipe.seed, 0)[:MOST_FITTED]
        if caches and (len(data.train) + len(data.test or ())) * head.in_features <= MOST_CACHED:
            train, test = read(data.train), read(data.test) if data.test else None
            job = replace(job, cached=HeadTask(head, replace(data, train=train, test=test), recipe))
            sample = train.subset(chosen)
        elif fits:
            sample = read(data.train.subset(chosen))
    return _with_note(job, _fit(head, sample)) if fits else job


def _with_note(job: Job, note: str) -> Job:
    return replace(job, loaded=replace(job.loaded, notes=(*job.loaded.notes, note)))


class _Reader:
    def __init__(
        self,
        model: nn.Module,
        head: nn.Module,
        task: ClassificationTask,
        device: torch.device,
        progress: Progress,
    ) -> None:
        self.model, self.head, self.task, self.device, self.progress = model, head, task, device, progress

    def __call__(self, split: Split) -> Tensors:
        parts = []
        for indices in torch.arange(len(split)).split(self.task.recipe.batch_size):
            self.progress("Computing the features", int(indices[0]), len(split))
            parts.append(self._run(split, indices)[0].float().cpu())
        return Tensors(torch.cat(parts), split.labels)

    def is_last(self) -> bool:
        """Whether the head alone turns one row of features into the model's scores."""
        features, scores = self._run(self.task.data.train, torch.arange(2))
        if features.ndim != 2 or len(features) != len(scores):
            return False
        alone = self.task.logits.as_scores(self.head(features))
        return alone.shape == scores.shape and torch.allclose(alone.softmax(1), scores.softmax(1), atol=1e-4)

    def _run(self, split: Split, indices: Tensor) -> tuple[Tensor, Tensor]:
        seen = [torch.empty(0)]
        with self.head.register_forward_pre_hook(lambda _, arguments: seen.extend(arguments[:1])):
            inputs = inputs_of(split, indices, self.task.preprocessing).to(self.device)
            scores = self.task.logits(self.model, inputs)
        return seen[-1], scores


@torch.no_grad()
def _fit(head: nn.Linear, sample: Tensors) -> str:
    """Give the head the weights of a logistic regression. Returns a note."""
    from sklearn.linear_model import LogisticRegression  # slow to import, and most runs fit no head

    assert sample.labels is not None
    if not sample.inputs.isfinite().all() or len(sample.labels.unique()) < 2:
        return "The head was not fitted first, since that takes finite features of two classes."
    features, labels = sample.inputs.double().numpy(), sample.labels.numpy()
    with warnings.catch_warnings(action="ignore"):  # of slow convergence, and of classes with one example
        fitted = LogisticRegression(max_iter=2000, fit_intercept=head.bias is not None).fit(features, labels)
    rows = torch.column_stack([torch.tensor(fitted.coef_), torch.tensor(fitted.intercept_)])
    if head.out_features > 1:
        known = torch.cat([-rows, rows]) / 2 if len(rows) == 1 else rows
        rows = known.new_zeros(head.out_features, known.shape[1])
        rows[:, -1] = -math.log(len(labels))  # a class with no example is rare
        rows[torch.tensor(fitted.classes_)] = known
    head.weight.copy_(rows[:, :-1])
    if head.bias is not None:
        head.bias.copy_(rows[:, -1])
    return f"The head starts as a logistic regression on the features of {len(labels):,} examples."

"""Uses a body's features, computed once: to train the head alone, or to fit it before the first step."""

import math
import warnings
from dataclasses import replace

import torch
from torch import nn

from skipscope._utils.progress import Progress
from skipscope.capture import preserved
from skipscope.data import Tensors
from skipscope.runs.checkpoint import read_checkpoint
from skipscope.runs.folder import CHECKPOINT
from skipscope.training.classification_task import ClassificationTask
from skipscope.training.head_features import FeatureReader, HeadTask
from skipscope.training.preparation import Job
from skipscope.training.resuming import Resumed
from skipscope.training.seeding import shuffled

MOST_FITTED = 10_000
"""The head is fitted to a sample of so many examples."""
MOST_CACHED = 2**28
"""Features, over all examples. They take 1 GiB."""


def with_cached_features(job: Job, resumed: Resumed | None, device: torch.device, progress: Progress) -> Job:
    """Compute the features of a frozen body once, unless they change from epoch to epoch."""
    task, model = job.task, job.loaded.model
    if not (isinstance(task, ClassificationTask) and job.recipe.head_only) or task.is_augmented():
        return job
    reader, data = FeatureReader(job.loaded, task, device), task.data
    examples = len(data.train) + len(data.test or ())
    with preserved(model):
        if resumed:  # the body's weights may be in the checkpoint alone
            replace(read_checkpoint(resumed.folder / CHECKPOINT)[0], slots={}).load_into(model, [])
        if not (head := reader.linear_head()) or examples * head.in_features > MOST_CACHED:
            return job
        train, test = (
            reader.read(data.train, progress),
            reader.read(data.test, progress) if data.test else None,
        )
    return replace(job, cached=HeadTask(head, replace(data, train=train, test=test), job.recipe))


def fit_head(job: Job, device: torch.device, progress: Progress) -> list[str]:
    """Give the head the weights of a logistic regression, if the recipe asks for that. Returns notes."""
    if not (isinstance(job.task, ClassificationTask) and job.recipe.fit_head):
        return []
    reader = FeatureReader(job.loaded, job.task, device)
    if not (head := reader.linear_head()):
        return ["The head was not fitted first, since the scores are not those of a plain linear layer."]
    chosen = shuffled(len(job.task), job.recipe.seed, 0)[:MOST_FITTED]
    if job.cached:
        return [_fit(head, job.cached.features.subset(chosen))]
    return [_fit(head, reader.read(job.task.data.train.subset(chosen), progress))]


@torch.no_grad()
def _fit(head: nn.Linear, sample: Tensors) -> str:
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

"""Short, silent training runs, of which an experiment makes many."""

import math
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import skipscope
from skipscope._utils.devices import resolve_device
from skipscope.experiments.harness import Examples
from skipscope.runs.recipe import make_recipe
from skipscope.training.optimizers import build_optimizers

QUIET: dict[str, Any] = {"snapshots": 0, "tensorboard": False, "notify": lambda note: None}
"""Many of these networks are meant to fail, so the trainer's warnings are switched off."""


def train_quietly(model: nn.Module, examples: Examples, **settings: Any) -> None:
    """Train in place on all the examples. A run that diverges ends there."""
    with suppress(skipscope.DivergedError):
        skipscope.train(model, examples, validation=0, precision="float32", **QUIET, **settings)


def found_rate(model: nn.Module, examples: Examples, **settings: Any) -> dict[str, float]:
    """The `lr` and the `warmup` that `find_lr` advises for a run with these settings of `train`.

    Where no rate is advised, they are the recipe's defaults.
    """
    recipe = make_recipe(settings)
    size = min(recipe.batch_size, len(examples[1]))
    loader = DataLoader(TensorDataset(*examples), size, shuffle=True, drop_last=True)
    optimizers = build_optimizers(model.to(resolve_device(recipe.device)), recipe)
    steps = recipe.epochs * len(loader)
    found = skipscope.find_lr(model.train(), loader, optimizer=optimizers, steps=steps, clip=recipe.clip)
    if found.lr is None:
        return {"lr": recipe.lr, "warmup": recipe.warmup}
    return {"lr": found.lr, "warmup": found.warmup / steps}


@torch.no_grad()
def loss_and_accuracy(model: nn.Module, examples: Examples) -> tuple[float, float]:
    """The cross-entropy and the accuracy. A network whose output has overflowed counts as guessing."""
    inputs, labels = examples
    scores = torch.cat([model.eval()(batch) for batch in inputs.split(1000)]).double()
    if not scores.isfinite().all():
        return math.log(scores.shape[1]), 1 / scores.shape[1]
    return F.cross_entropy(scores, labels).item(), (scores.argmax(1) == labels).double().mean().item()

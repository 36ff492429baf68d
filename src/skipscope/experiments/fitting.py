"""Short, silent training runs, of which an experiment makes many."""

import math
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import skipscope
from skipscope.experiments.harness import Examples

QUIET: dict[str, Any] = {"snapshots": 0, "tensorboard": False, "notify": lambda note: None}
"""Many of these networks are meant to fail, so the trainer's warnings are switched off."""


def train_quietly(model: nn.Module, examples: Examples, **settings: Any) -> None:
    """Train in place on all the examples. A run that diverges ends there."""
    with suppress(skipscope.DivergedError):
        skipscope.train(model, examples, validation=0, precision="float32", **QUIET, **settings)


@torch.no_grad()
def loss_and_accuracy(model: nn.Module, examples: Examples) -> tuple[float, float]:
    """The cross-entropy and the accuracy. A network whose output has overflowed counts as guessing."""
    inputs, labels = examples
    scores = torch.cat([model.eval()(batch) for batch in inputs.split(1000)]).double()
    if not scores.isfinite().all():
        return math.log(scores.shape[1]), 1 / scores.shape[1]
    return F.cross_entropy(scores, labels).item(), (scores.argmax(1) == labels).double().mean().item()

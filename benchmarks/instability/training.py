"""A run's settings, and the ordinary loop that trains it."""

import math
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.instability.optimisers import constant
from benchmarks.instability.tasks import load


class History(NamedTuple):
    """Each step's loss, and the norm of its gradient before clipping."""

    losses: list[float]
    grad_norms: list[float]


@contextmanager
def one_thread():
    """The order of a sum depends on the number of threads, and an unstable run magnifies the difference."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@dataclass(frozen=True)
class Run:
    task: Callable
    network: Callable
    optimiser: Callable
    rate: float
    schedule: Callable = constant
    steps: int = 500
    batch_size: int = 32
    clip: float | None = None
    seed: int = 0

    @property
    def family(self):
        """One of "transformer", "convolutional" and "recurrent"."""
        return self.network.family

    @one_thread()
    def train(self):
        """Train a new model. A step whose loss is not finite is the last, and makes no update."""
        task = load(self.task)
        torch.manual_seed(self.seed)
        model = self.network(task)
        optimiser = self.optimiser(model.parameters(), lr=self.rate)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimiser, self.schedule)
        history = History([], [])
        for rows in torch.randint(len(task.inputs), (self.steps, self.batch_size)):
            optimiser.zero_grad()
            loss = task.loss(model(task.inputs[rows]), task.targets[rows])
            loss.backward()
            norm = nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
            history.losses.append(loss.item())
            history.grad_norms.append(norm.item())
            if not math.isfinite(loss.item()):
                break
            if self.clip:
                nn.utils.clip_grads_with_norm_(model.parameters(), self.clip, norm)
            optimiser.step()
            scheduler.step()
        return history

"""The survey's four tasks. The images are read from `$SKIPSCOPE_DATA`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from sklearn.datasets import make_friedman1
from torch.utils.data import DataLoader

from benchmarks.trial import mnist
from skipscope.data import load_data

EXAMPLES, HELD_OUT = 20_000, 1_000
LETTERS = ' abcdefghijklmnopqrstuvwxyz.,"()_'
CONTEXT = 16


@dataclass(frozen=True)
class Task:
    name: str
    inputs: torch.Tensor
    targets: torch.Tensor
    outputs: int
    loss: Callable
    batch_size: int = 64

    @property
    def shape(self):
        return tuple(self.inputs.shape[1:])

    @cached_property
    def batches(self):
        training = (each[HELD_OUT:].split(self.batch_size)[:-1] for each in (self.inputs, self.targets))
        return list(zip(*training, strict=True))

    def loader(self):
        return DataLoader(self.batches, batch_size=None)

    @torch.no_grad()
    def held_out_loss(self, model):
        value = self.loss(model.eval()(self.inputs[:HELD_OUT]), self.targets[:HELD_OUT]).item()
        model.train()
        return value

    @property
    def constant_loss(self):
        """The held-out loss of the best guess that ignores the input."""
        targets = self.targets[:HELD_OUT]
        if targets.is_floating_point():
            return targets.var().item()
        return torch.special.entr(targets.flatten().bincount() / targets.numel()).sum().item()


def shuffled(inputs, targets):
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))[: EXAMPLES + HELD_OUT]
    return inputs[order], targets[order]


def standardised(tensor):
    return (tensor - tensor.mean()) / tensor.std()


def digits():
    return Task("digits", *shuffled(*mnist("train")), 10, F.cross_entropy)


def colour():
    train = load_data(Path(os.environ["SKIPSCOPE_DATA"]) / "cifar-10-batches-bin").train
    images, labels = shuffled(train.inputs, train.labels)
    return Task("colour", standardised(images.float()), labels, 10, F.cross_entropy)


def regression():
    """Friedman's first problem: five of twelve features matter, and the targets are noisy."""
    inputs, targets = make_friedman1(EXAMPLES + HELD_OUT, 12, noise=1.0, random_state=0)
    inputs, targets = (standardised(torch.tensor(each).float()) for each in (inputs, targets[:, None]))
    return Task("regression", inputs, targets, 1, F.mse_loss)


def text():
    """The next letter of the language reference that comes with Python."""
    words = " ".join(dict.fromkeys(topics.values())).lower()
    kept = " ".join("".join(each if each in LETTERS else " " for each in words).split())
    windows = torch.tensor([LETTERS.index(each) for each in kept]).unfold(0, CONTEXT + 1, CONTEXT)

    def loss(output, targets):
        return F.cross_entropy(output.flatten(0, 1), targets.flatten())

    return Task("text", *shuffled(windows[:, :-1], windows[:, 1:]), len(LETTERS), loss, batch_size=16)


TASKS = {read.__name__: cache(read) for read in (digits, colour, regression, text)}

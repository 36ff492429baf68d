"""Small real and generated tasks, each with its loss. MNIST is read from `$SKIPSCOPE_DATA`."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
import torch.nn.functional as F

from benchmarks.pairs import data
from benchmarks.trial import mnist

EXAMPLES = 8_000


@dataclass(frozen=True)
class Task:
    inputs: torch.Tensor
    targets: torch.Tensor
    outputs: int
    loss: Callable

    @property
    def shape(self):
        return tuple(self.inputs.shape[1:])


def token_loss(logits, targets):
    """Cross-entropy at every position."""
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def naive_cross_entropy(logits, targets):
    """Cross-entropy that takes the exponential of the logits as they are, and so cannot bear their drift."""
    return (logits.exp().sum(-1).log() - logits.gather(-1, targets[..., None])[..., 0]).mean()


def contrastive_loss(embeddings, labels):
    """The supervised contrastive loss, less its lowest possible value."""
    unit = F.normalize(embeddings)
    itself = torch.eye(len(labels), dtype=torch.bool)
    log_odds = (unit @ unit.T / 0.1).masked_fill(itself, -1e4).log_softmax(-1)
    alike = ((labels[:, None] == labels) & ~itself).float()
    return F.kl_div(log_odds, F.normalize(alike, p=1), reduction="batchmean")


def digits():
    """MNIST."""
    images, labels = mnist("train")
    return Task(images[:EXAMPLES], labels[:EXAMPLES], 10, F.cross_entropy)


def small_digits():
    """Scikit-learn's digits, which are few enough to be learnt by heart."""
    return Task(*data.digits(1, 8, 8), 10, F.cross_entropy)


def digit_rows():
    """MNIST as a sequence of 14 bands of two rows."""
    return replace(digits(), inputs=digits().inputs.reshape(-1, 14, 56))


def small_rows():
    """Scikit-learn's digits as a sequence of 8 rows."""
    return Task(*data.digits(8, 8), 10, F.cross_entropy)


def embedding():
    """MNIST, to be mapped so that digits of a kind lie together."""
    return replace(digits(), outputs=16, loss=contrastive_loss)


def prose():
    """The next letter of sentences from a small grammar."""
    return Task(*data.prose(), len(data.LETTERS), token_loss)


def naive(task):
    """The same task, under a cross-entropy that can overflow."""
    return lambda: replace(load(task), loss=naive_cross_entropy)


def echo():
    """The symbol that came three places earlier."""
    symbols = torch.randint(16, (EXAMPLES, 12))
    return Task(symbols, F.pad(symbols, (3, -3)), 16, token_loss)


def adding():
    """The sum of the two marked numbers among 20, which is learnt after a plateau."""
    numbers = torch.rand(EXAMPLES, 20)
    marks = (torch.rand(EXAMPLES, 20).argsort() < 2).float()
    sums = data.standard((numbers * marks).sum(1, keepdim=True))
    return Task(torch.stack([numbers, marks], -1), sums, 1, F.mse_loss)


@cache
def load(task):
    """A task's examples, which are the same in every run."""
    random.seed(0)
    torch.manual_seed(0)
    return task()

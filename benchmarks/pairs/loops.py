"""The parts of a training loop, for the pairs that have a loop of their own."""

import itertools

import torch
from torch.nn import functional as F


def every(period):
    """A function that is true on each call whose number is a multiple of the period."""
    count = itertools.count(1)
    return lambda: next(count) % period == 0


def backward(model, batch, loss=F.cross_entropy):
    value = loss(model(batch[0]), batch[1])
    value.backward()
    return value


def update(model, optimizer, batch, loss=F.cross_entropy):
    optimizer.zero_grad()
    value = backward(model, batch, loss)
    optimizer.step()
    return value


@torch.no_grad()
def validate(model, batches, loss=F.cross_entropy):
    return sum(loss(model(x), y) for x, y in batches) / len(batches)

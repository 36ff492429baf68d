"""Loaders that repeat themselves, and sound ones that resemble them."""

import random
import sys

import numpy as np
import pytest
import torch
from torch import optim
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info

from tests.watching.loops import mlp, step, watched
from tests.watching.test_evaluations import blobs, by_loss

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*use of fork", "ignore:.*worker processes in total"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs fork"),
]


class Noisy(Dataset):
    def __init__(self, draw=lambda self: 0.0):
        self.data, self.draw, self.generator = blobs(128), draw, np.random.default_rng(0)

    def __len__(self):
        return 128

    def __getitem__(self, index):
        return self.data[0][index] + 0.1 * self.draw(self), self.data[1][index]


class Stream(IterableDataset):
    def __init__(self, is_shared_out):
        self.rows, self.is_shared_out = list(zip(*blobs(256), strict=True)), is_shared_out

    def __iter__(self):
        return iter(self.rows[get_worker_info().id :: 2] if self.is_shared_out else self.rows)


def forked(data, workers=1, **options):
    return DataLoader(data, 16, num_workers=workers, multiprocessing_context="fork", **options)


def distributed():
    return DataLoader(data := Noisy(), 16, sampler=DistributedSampler(data, 1, 0))


def message(loader, before=lambda loader, epoch: None, epochs=3, batches=100):
    def train():
        model, given = mlp(4, 12), loader()
        optimizer = optim.Adam(model.parameters(), 0.02)
        for epoch in range(epochs):
            before(given, epoch)
            for _, batch in zip(range(batches), given, strict=False):
                step(optimizer, by_loss(model, *batch))

    torch.manual_seed(0)
    run = watched(train)
    assert {each.code for each in run.findings} <= {"repeated_data"} and run.verdict
    return " ".join(each.message for each in run.findings)


def test_workers_that_each_give_the_whole_stream():
    assert "2 times in a row" in message(lambda: forked(Stream(False), 2), epochs=1)
    assert not message(lambda: forked(Stream(True), 2), epochs=2)


def test_a_generator_that_is_copied_into_each_worker():
    text = message(lambda: forked(Noisy(lambda self: self.generator.normal()), 2, shuffle=True), epochs=1)
    assert "a generator of its own, which gives the same numbers in each worker" in text


def test_a_fixed_seed_in_the_workers_counts_only_if_they_draw_from_it():
    def loader(draw, seed):
        return lambda: forked(Noisy(draw), shuffle=True, worker_init_fn=lambda _: random.seed(seed()))

    assert "Python's generator, which gives the same numbers in each epoch" in message(
        loader(lambda _: random.random(), int)
    )
    assert not message(loader(lambda _: random.random(), torch.initial_seed))
    assert not message(loader(lambda _: torch.rand(()), int))


def test_a_shuffled_loader_with_one_order():
    assert "same order" in message(distributed)
    assert not message(distributed, lambda loader, epoch: loader.sampler.set_epoch(epoch))
    assert "same order" in message(lambda: DataLoader(Noisy(), 16, True), lambda *_: torch.manual_seed(0))
    assert not message(lambda: DataLoader(Noisy(), 16))


def test_a_loader_that_is_started_again_at_each_step():
    assert "after 1 of its 8 batches" in message(lambda: DataLoader(Noisy(), 16), epochs=20, batches=1)
    assert not message(lambda: DataLoader(Noisy(), 16, True), epochs=20, batches=1)

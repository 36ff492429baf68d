"""Listens to each `DataLoader`: where its epochs begin, and whether they repeat each other."""

import weakref
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from skipscope._utils._torch import LoaderIterator
from skipscope.capture.outputs import tensors_in
from skipscope.capture.source import building_line
from skipscope.diagnosis.collectors.loop import OFTEN
from skipscope.diagnosis.collectors.whole_run import Epoch, LoaderLog
from skipscope.graph.nodes import Line
from skipscope.replay.device_buffer import is_plain
from skipscope.watching.evaluations import Source
from skipscope.watching.model_run import ModelRun
from skipscope.watching.worker_draws import WorkerDraws

_STOCK_SAMPLERS = SequentialSampler, RandomSampler, WeightedRandomSampler, DistributedSampler
_FIRST_BATCHES, _ENTRIES = 16, 512
"""So many of an epoch are hashed, by so many entries of each tensor."""
_EPOCHS, _FOLLOWED_EPOCHS, _MOST_LOADERS = 5, 12, 32
"""So many are compared, and no more are after the second number."""


@dataclass(eq=False)
class _Epoch:
    loader: "_Loader"
    sampler_epoch: int | None
    draws: WorkerDraws | None
    first_batches: list[int] = field(default_factory=list)
    batches: int = 0

    def fact(self) -> Epoch:
        draws = self.draws.read() if self.draws else ()
        return Epoch(tuple(self.first_batches), self.batches, self.sampler_epoch, draws)


@dataclass(eq=False)
class _Loader:
    """All those of one data set, since a script may build another for each epoch."""

    key: tuple[type, int | None]
    log: LoaderLog
    epochs: deque[_Epoch] = field(default_factory=lambda: deque(maxlen=_EPOCHS))
    count: int = 0
    judged: int = 0
    """Both count epochs."""
    run: int | None = None
    """The id of the one that it has last fed."""
    steps: int = 0
    feeds_run: bool = False
    """It has given a batch for at least half of the steps of that."""


class Loaders:
    def __init__(self) -> None:
        self._latest_tensors: list[Tensor] = []
        """Those of the latest batch, until it is used."""
        self._lines = weakref.WeakKeyDictionary[DataLoader[Any], Line | None]()
        self._loaders: dict[Hashable, _Loader] = {}
        self._epochs = weakref.WeakKeyDictionary[LoaderIterator, _Epoch]()
        self._fresh: dict[_Epoch, None] = {}
        """Those that have given a batch since the last step or evaluation."""

    def built(self, loader: DataLoader[Any]) -> None:
        self._lines[loader] = building_line(loader)

    def began(self, loader: DataLoader[Any], iterator: LoaderIterator, draws: WorkerDraws | None) -> None:
        sampler, length = loader.sampler, _length(loader)
        sampler_epoch = sampler.epoch if type(sampler) is DistributedSampler and sampler.shuffle else None
        is_shuffled = sampler_epoch is not None or type(sampler) in (RandomSampler, WeightedRandomSampler)
        log = LoaderLog(self._lines.get(loader), length, loader.num_workers, is_shuffled, ())
        # Other samplers may each take a part of one data set.
        is_whole = type(sampler) in (SequentialSampler, RandomSampler) and length is not None
        key = id(loader.dataset), length, type(sampler) if is_whole else id(sampler)
        known = self._loaders.pop(key, None) or _Loader((type(loader.dataset), length), log)
        self._loaders = dict([*self._loaders.items(), (key, known)][-_MOST_LOADERS:])
        self._epochs[iterator] = epoch = _Epoch(known, sampler_epoch, draws)
        known.epochs.append(epoch)
        known.count += 1

    def gave(self, iterator: LoaderIterator, batch: Any) -> None:
        if epoch := self._epochs.get(iterator):
            epoch.batches += 1
            self._fresh.pop(epoch, None)
            self._fresh[epoch] = None
            is_pair = type(batch) in (list, tuple) and len(batch) == 2
            self._latest_tensors = [each for each in batch if type(each) is Tensor] if is_pair else []
            if len(self._fresh) > _MOST_LOADERS:
                del self._fresh[next(iter(self._fresh))]
            if epoch.batches <= _FIRST_BATCHES and epoch.loader.count <= _FOLLOWED_EPOCHS:
                epoch.first_batches += _hash_of(batch)

    def evaluated(self) -> tuple[object, Source, list[Tensor]] | None:
        """The epoch and the loader that have just given a batch, if any has, and that batch's tensors."""
        epoch, tensors = next(reversed(self._fresh), None), self._latest_tensors
        self._fresh, self._latest_tensors = {}, []
        if epoch is None:
            return None
        loader = epoch.loader
        return epoch, Source(loader.key, loader.log.line, True, loader.feeds_run), tensors

    def stepped(self, run: ModelRun) -> None:
        fresh, self._fresh, self._latest_tensors = self._fresh, {}, []
        for epoch in fresh:
            loader = epoch.loader
            if loader.run != id(run):  # each model of a sweep may start from the same seed
                loader.run, loader.steps, loader.count, loader.judged = id(run), 0, 1, 0
                loader.epochs.clear()
                loader.epochs.append(epoch)
            loader.steps += 1
            loader.feeds_run = loader.steps >= max(run.steps / 2, OFTEN)
            run.data.epochs += loader.feeds_run and epoch.batches == loader.log.length
            is_new = loader.judged < loader.count <= _FOLLOWED_EPOCHS
            if loader.feeds_run and (is_new or loader.steps == _FIRST_BATCHES):
                loader.judged = loader.count
                log = loader.log._replace(epochs=tuple(each.fact() for each in loader.epochs))
                run.log.observe("run", log, run.steps - 1)


def _length(loader: DataLoader[Any]) -> int | None:
    """Only from PyTorch's own samplers, which ask the data set for its length at each epoch anyway."""
    batches = loader.batch_sampler
    is_stock = type(batches) is BatchSampler and type(batches.sampler) in _STOCK_SAMPLERS
    return len(cast(BatchSampler, batches)) if is_stock else None


def _hash_of(batch: Any) -> list[int]:
    """Empty unless it has tensors on the host."""
    tensors = (
        each for _, each in tensors_in(batch) if is_plain(each) and each.is_cpu and not each.is_quantized
    )
    flat = (each.detach().flatten() for each in tensors)
    entries = [np.array(each[:: len(each) // _ENTRIES | 1].tolist()).tobytes() for each in flat]
    return [hash(tuple(entries))] if entries else []

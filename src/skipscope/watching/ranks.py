"""Whether the replicas of a distributed run stay together. It starts no collective, and waits for no rank.

Each rank leaves a few numbers in the process group's store, and looks for those of the next one.
"""

import json
import os
import zlib
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from skipscope._utils._torch import collectives_so_far, default_store, has_averaged, local_part
from skipscope._utils.instances import instances_of
from skipscope.capture.modules import parameters_of
from skipscope.capture.source import running_line
from skipscope.diagnosis.collectors.whole_run import OtherRank, UnsyncedWrapper
from skipscope.graph.nodes import Line
from skipscope.measurement.sampler import evenly
from skipscope.replay.device_buffer import is_readable, spread_entries
from skipscope.watching.model_run import ModelRun
from skipscope.watching.weight_sample import trained_by

_STEP, _LOOKS = 16, (24, 36, 144, 576)
"""The ranks are compared as they were after the first. Each looks for the other's numbers after the rest."""
_MATRICES, _RUNS = 8, 2
_WATCHES = count()


class _Numbers(NamedTuple):
    design: int
    first: list[float]
    later: list[float]
    batches: int | None


class Ranks:
    """It follows the first run of each rank."""

    def __init__(self) -> None:
        self._name = f"skipscope/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_WATCHES)}"
        self._run: ModelRun | None = None
        self._first: list[float] = []
        self._own: _Numbers | None = None
        self._fact: OtherRank | None = None
        self._collectives: int | None = None
        self._line: Line | None = None
        self._is_wrapped = False

    def called(self) -> None:
        """A model is called for training."""
        if self._run is None and _is_distributed():
            self._line = running_line()

    def before_first_step(self, weights: Sequence[Tensor]) -> None:
        if self._run is None and _is_distributed():
            self._first = _entries(weights)

    def stepped(self, run: ModelRun) -> None:
        is_due = run.steps in (1, _STEP, *_LOOKS) or (self._fact and not self._fact.has_communicated)
        if (self._run or run) is not run or not is_due:
            return
        self._run = run
        if _is_distributed():
            with run.log.guarded("The ranks were not compared"):
                self._look(run)

    def _look(self, run: ModelRun) -> None:
        rank, ranks, store = dist.get_rank(), dist.get_world_size(), default_store()
        if run.steps == 1:
            self._collectives = collectives_so_far()
        elif run.steps == _STEP:
            self._check_wrappers(run, ranks)
            design, later = zlib.crc32(repr(run.shapes).encode()), _entries(trained_by(run.optimizers[:1]))
            self._own = _Numbers(design, self._first, later, run.data.log.first_batches)
            store.set(f"{self._name}/{rank}", json.dumps(self._own))
        elif self._own and store.check([key := f"{self._name}/{(rank + 1) % ranks}"]):
            self._fact, self._own = self._compared(self._own, _Numbers(*json.loads(store.get(key)))), None
        if self._fact:
            is_silent = self._collectives is not None and collectives_so_far() == self._collectives
            self._fact = self._fact._replace(has_communicated=not is_silent)
            run.log.observe("run", self._fact._replace(has_communicated=True), run.steps - 1)

    def _check_wrappers(self, run: ModelRun, ranks: int) -> None:
        wrappers = instances_of(DistributedDataParallel)
        own = [each for each in wrappers if "reducer" in vars(each) and run.trains_module(each)]
        averages = list(map(has_averaged, own))
        if own and all(each is False for each in averages):
            run.log.observe("run", UnsyncedWrapper(run.steps, ranks, self._line), run.steps - 1)
        held = {id(weight) for each in own for weight in parameters_of(each)}
        is_usual = not any(each.parameters_to_ignore or each.process_group.size() < ranks for each in own)
        self._is_wrapped = bool(own) and all(averages) and is_usual and run.trains[0] <= held

    def _compared(self, own: _Numbers, other: _Numbers) -> OtherRank | None:
        if own.design != other.design or not len(own.first) == len(own.later) == len(other.later) > 0:
            return None
        moved, gap = (np.linalg.norm(np.subtract(own.later, each)) for each in (own.first, other.later))
        has_same_batches = own.batches is not None and own.batches == other.batches
        return OtherRank(
            _STEP,
            self._is_wrapped,
            own.first == other.first,
            float(gap / (moved or np.inf)),
            has_same_batches,
            True,
        )

    def judge(self) -> None:
        """At the end of a whole run. Until then, the ranks might yet have averaged their weights."""
        if self._run and self._fact:
            self._run.log.observe("run", self._fact, self._run.steps - 1)


def _is_distributed() -> bool:
    return dist.is_available() and (world := dist.group.WORLD) is not None and world.size() > 1


def _entries(weights: Sequence[Tensor]) -> list[float]:
    """None of sharded ones."""
    whole = [each for each in weights if local_part(each) is each and is_readable(each) and each.numel()]
    runs = (spread_entries(each.detach().contiguous(), _RUNS) for each in evenly(whole, _MATRICES))
    return [number for each in runs if each.is_floating_point() for number in each.flatten().tolist()]

"""After any analysis, a loader gives the batches of its undisturbed twin. Or it is refused, unread."""

import io
import itertools
import multiprocessing
import queue
import random
import sqlite3
import threading
from collections import deque
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from accelerate.data_loader import DataLoaderDispatcher, prepare_data_loader
from accelerate.state import AcceleratorState, GradientState, PartialState
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import ChainDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import skipscope
from skipscope._utils.global_state import fork_rng

INPUTS = torch.randn(96, 8, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(INPUTS, INPUTS[:, :3].argmax(1))
STATE = {}
NOISE = None

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker)")


class Stream(IterableDataset):
    """`rows(self)` gives the numbers of its examples."""

    def __init__(self, rows, **state):
        self.rows = rows
        vars(self).update(state)

    def __iter__(self):
        return (DATA[int(row) % len(DATA)] for row in self.rows(self))


class Noisy(Dataset):
    def __init__(self, noise, **state):
        self.noise = noise
        vars(self).update(state)

    def __len__(self):
        return len(DATA)

    def __getitem__(self, row):
        return DATA[row][0] + self.noise(self) / 10, DATA[row][1]


class Resumable:
    """A sampler that goes on from where it was left."""

    position = 0

    def __iter__(self):
        for _ in DATA:
            self.position += 5
            yield self.position % len(DATA)


class Endless(DataLoader):
    """It keeps one iterator for all its epochs."""

    def __init__(self):
        super().__init__(DATA, 8, sampler=Forever())
        self.iterator = super().__iter__()

    def __iter__(self):
        return itertools.islice(self.iterator, 12)


class Forever:
    def __iter__(self):
        while True:
            yield from torch.randperm(len(DATA)).tolist()


def next_epoch(stream):
    stream.epoch += 1
    return random.Random(stream.epoch).sample(range(96), 96)


def shuffled_in_place(stream):
    np.random.shuffle(stream.array)
    stream.tensor.add_(1)
    return stream.array + int(stream.tensor)


def popped(rows):
    while rows:
        yield rows.pop()


def with_closure():
    position = 0

    def rows(_):
        nonlocal position
        for _ in range(96):
            position += 7
            yield position

    return stream(rows)


def with_global_generator():
    global NOISE
    NOISE = np.random.default_rng(0)
    return DataLoader(Subset(Noisy(lambda _: NOISE.random()), range(64)), 8)


def with_global(source, rows=iter):
    STATE["source"] = source
    return stream(lambda _: rows(STATE["source"]))


def restarted(stream):
    stream.current = (row for row in range(96))
    return stream.current


def stream(rows, **state):
    return DataLoader(Stream(rows, **state), 8)


def from_queue():
    rows = queue.Queue()
    list(map(rows.put, [*range(200), None, None]))
    return stream(lambda self: iter(self.queue.get_nowait, None), queue=rows)


def lines():
    return io.BufferedReader(io.BytesIO(b"1\n2\n3\n" * 20))


def half_read():
    next(file := io.TextIOWrapper(lines()))
    return file


def shared_epoch(stream):
    stream.epoch.value += 1
    return random.Random(stream.epoch.value).sample(range(96), 96)


class Balanced:
    """A sampler that shuffles a list for each of many classes, and has a flag for another thread."""

    def __init__(self):
        self.members, self.stop = {n: [n % 96, 2 * n % 96, 5] for n in range(300)}, threading.Event()

    def __iter__(self):
        for members in self.members.values():
            random.shuffle(members)
            yield members[0]


class Rotating:
    def __iter__(self):
        STATE["order"].append(STATE["order"].pop(0))
        return iter(STATE["order"][:])


def with_global_order():
    STATE["order"] = list(range(96))
    return DataLoader(DATA, 8, sampler=Rotating())


def with_database():
    cursor = sqlite3.connect(":memory:").cursor()
    return DataLoader(Noisy(lambda self: self.cursor.execute("select 1").fetchone()[0], cursor=cursor), 8)


def generated():
    return (row for row in range(200))


def accelerated(**options):
    PartialState(cpu=True)
    return prepare_data_loader(DataLoader(DATA, 8, shuffle=True), torch.device("cpu"), **options)


READABLE = {
    "shuffled": lambda: DataLoader(DATA, 8, shuffle=True, generator=torch.Generator().manual_seed(0)),
    "persistent workers": lambda: DataLoader(
        Noisy(lambda _: random.random()), 32, shuffle=True, num_workers=1, persistent_workers=True
    ),
    "sampler with a position": lambda: DataLoader(DATA, 8, sampler=Resumable()),
    "sampler that is an iterator": lambda: DataLoader(DATA, 8, sampler=iter([*range(96)] * 3)),
    "one iterator for all epochs": Endless,
    "transform with a counter": lambda: DataLoader(
        Noisy(lambda self: next(self.n) % 3, n=iter(range(10**6))), 8
    ),
    "global generator": with_global_generator,
    "stream that counts epochs": lambda: stream(next_epoch, epoch=0),
    "stream that shuffles itself": lambda: stream(
        shuffled_in_place, array=np.arange(96), tensor=torch.ones(())
    ),
    "stream that pops": lambda: stream(lambda self: popped(self.left), left=deque(range(600))),
    "stream with a closure": with_closure,
    "stream of a global list": lambda: with_global(list(range(200)), popped),
    "stream of an iterator": lambda: stream(lambda self: self.left, left=iter(range(200))),
    "stream that makes its generator": lambda: stream(restarted, current=generated()),
    "stream of an open file": lambda: stream(lambda self: self.file, file=lines()),
    "stream with a shared count": lambda: stream(shared_epoch, epoch=multiprocessing.Value("i", 0)),
    "sampler with many lists": lambda: DataLoader(DATA, 32, sampler=Balanced()),
    "helper with a list": lambda: DataLoader(
        Noisy(lambda self: self.helper.left.pop() % 3, helper=SimpleNamespace(left=list(range(10**4)))), 8
    ),
    "sampler of a global list": with_global_order,
    "database": with_database,
    "chained streams": lambda: DataLoader(ChainDataset([Stream(next_epoch, epoch=n) for n in (0, 9)]), 8),
    "accelerate": lambda: accelerated(use_seedable_sampler=True),
    "accelerate's dispatcher": lambda: accelerated(dispatch_batches=True, put_on_device=True),
    "fabric": lambda: Fabric(accelerator="cpu").setup_dataloaders(DataLoader(DATA, 8, shuffle=True)),
}
USED_UP = {
    "generator": lambda: stream(lambda self: self.left, left=generated()),
    "generators in a tuple": lambda: stream(lambda self: itertools.chain(*self.left), left=(generated(),)),
    "mapped generator": lambda: stream(lambda self: self.left, left=map(abs, generated())),
    "global generator": lambda: with_global(generated()),
    "file that a loop is reading": lambda: stream(lambda self: self.file, file=half_read()),
    "table in chunks": lambda: stream(
        lambda self: (each.iat[0, 0] for each in self.chunks), chunks=pd.read_csv(lines(), chunksize=1)
    ),
    "queue": from_queue,
    "sampler": lambda: DataLoader(DATA, 8, sampler=(row % 96 for row in range(200))),
    "another loader": lambda: stream(lambda self: self.left, left=iter(DataLoader(range(200), None))),
}
ANALYSES = {
    "measure": lambda model, loader, _: skipscope.measure(model, loader),
    "diagnose": lambda model, loader, options: skipscope.diagnose(model, loader, predict=False, **options),
    "find_lr": lambda model, loader, options: skipscope.find_lr(model, loader, **options),
    "repair": lambda model, loader, options: skipscope.repair(model, loader, **options),
}


@pytest.fixture(autouse=True)
def without_accelerates_state():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def batches(make, analysis, outcome):
    """Those of two epochs. The analysis is called before the first, and in the middle of it."""

    def analyse():
        with outcome() if analysis else nullcontext():
            analysis and analysis(model, loader, {"optimizer": optimizer, "steps": 50})

    with fork_rng(0):
        model, loader, found = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)), make(), []
        optimizer = torch.optim.Adam(model.parameters(), 3e-2)
        analyse()
        for _ in range(2):
            for inputs, _ in loader:
                found.append((inputs.tolist(), getattr(loader, "end_of_dataloader", None)))
                if len(found) == 2:
                    analyse()
    return found


@pytest.mark.parametrize(
    ("name", "analysis"),
    [
        *((name, "diagnose") for name in READABLE),
        *((name, each) for name in ("sampler with a position", "stream that pops") for each in ANALYSES),
    ],
)
def test_a_loader_gives_the_batches_of_its_twin(name, analysis):
    expected = batches(READABLE[name], None, None)
    assert len(expected) > 2
    assert batches(READABLE[name], ANALYSES[analysis], nullcontext) == expected


@pytest.mark.parametrize("analysis", ANALYSES)
@pytest.mark.parametrize("name", USED_UP)
def test_a_stream_that_cannot_start_again_is_refused_and_loses_nothing(name, analysis):
    def refused():
        return pytest.raises(skipscope.InputError, match=r"cannot start again.*none was read.*watch")

    assert batches(USED_UP[name], ANALYSES[analysis], refused) == batches(USED_UP[name], None, None)


def test_what_others_write_meanwhile_to_settings_that_the_data_set_reads_is_kept():
    settings, scale = SimpleNamespace(noise=0.1, stop=False, records=[]), 1.0

    def progress(*_):
        nonlocal scale
        settings.stop, scale = True, 2.0
        settings.records.append(next(calls))

    model, calls = nn.Linear(8, 3), itertools.count()
    loader = DataLoader(Noisy(lambda self: self.settings.noise * scale, settings=settings), 8)
    skipscope.diagnose(model, loader, optimizer=torch.optim.Adam(model.parameters()), progress=progress)
    assert (settings.stop, scale, settings.records) == (True, 2.0, list(range(next(calls))))


def test_accelerate_does_not_take_a_diagnosis_for_an_open_epoch():
    loader = accelerated(dispatch_batches=True, put_on_device=True)
    skipscope.diagnose(nn.Linear(8, 3), loader, predict=False)
    assert type(loader) is DataLoaderDispatcher and not GradientState().in_dataloader

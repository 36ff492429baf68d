"""Layers that keep state in every way that an analysis must undo."""

import collections
import itertools
import random
import threading
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from tests.measurement.reference import Net


def hooks_itself(m, x):
    if not m.hooked:
        m.hooked = True
        m.a.register_forward_hook(lambda module, args, output: 2 * output)
        m.a.weight.register_hook(lambda gradient: 3 * gradient)
    return m.a(x)


def parametrises_itself(m, x):
    if not nn.utils.parametrize.is_parametrized(m.a):
        nn.utils.parametrize.register_parametrization(m.a, "weight", nn.Tanh())
    return m.a(x)


def grows(m, x):
    m.layers.append(nn.Linear(4, 4))
    return m.layers[-1](m.layers[0](x))


def keeps_history(m, x):
    m.queue.append(x.detach().mean())
    m.nested["inner"][0].append(1)
    m.counts.update("a")
    m.seen.add(len(m.seen))
    m.array += 1
    sizes = len(m.nested["inner"][0]), m.counts["a"], len(m.seen), m.array[0], next(m.steps)
    return x + sum(m.queue) + sum(sizes) / 10


def history():
    return Net(
        keeps_history,
        queue=collections.deque(maxlen=3),
        nested={"inner": ([],)},
        counts=collections.Counter(),
        seen=set(),
        array=np.zeros(2),
        steps=itertools.count(),
        lock=threading.Lock(),
    )


def own_generators():
    hidden = torch.Generator().manual_seed(1)

    def forward(m, x):
        noise = sum(torch.rand(x.shape, generator=each) for each in (m.generator, hidden))
        return x + noise * m.python.random() * m.numpy.random() * m.legacy.rand()

    generators = {"numpy": np.random.default_rng(0), "legacy": np.random.RandomState(0)}
    return Net(forward, generator=torch.Generator().manual_seed(0), python=random.Random(0), **generators)


@dataclass(slots=True)
class Annealing:
    calls: int = 0

    def __call__(self, module, args, output):
        self.calls += 1
        return output / self.calls


def annealed():
    layer = nn.Linear(4, 4)
    layer.register_forward_hook(Annealing())
    return layer


def writes_through_numpy(m, x):
    m.a.weight.detach().numpy()[0] *= 0.5
    return m.a(x)


def learns_in_backward(m, x):
    if (y := m.a(x)).requires_grad:
        y.register_hook(lambda gradient: torch._foreach_mul_([m.a.bias.data], 0.5) and None)
    return y


def guarded_from_outside():
    done, local, helper = False, threading.local(), SimpleNamespace(lock=threading.Lock(), done=False)

    def forward(m, x):
        nonlocal done
        for factor, is_done in ((2, done), (3, hasattr(m.local, "done")), (5, m.helper.done)):
            if not is_done:
                m.a.register_forward_hook(lambda module, args, output, factor=factor: factor * output)
        done = m.local.done = m.helper.done = True
        return m.a(x)

    return Net(forward, a=nn.Linear(4, 4), local=local, helper=helper)


SET_UP = set()


class SetsItselfUp(nn.Linear):
    """It notes elsewhere that it has done so."""

    done = ()

    def __init__(self, guard):
        super().__init__(4, 4)
        self.guard, self.token = guard, object()

    def set_up(self):
        self.register_buffer("scale", torch.arange(4.0))

    cached, recently_cached = cache(set_up), lru_cache(8)(set_up)

    def forward(self, x):
        if "cached" in self.guard:
            getattr(self, self.guard)()
        elif self.guard == "new name":
            if not hasattr(self.set_up.__func__, "tokens") or self.token not in self.set_up.tokens:
                self.set_up()
                SetsItselfUp.set_up.tokens = (*getattr(self.set_up, "tokens", ()), self.token)
        elif self.token not in (*SET_UP, *SetsItselfUp.done):
            self.bias.data.fill_(1) if self.guard == "weights" else self.set_up()
            if self.guard == "class":
                SetsItselfUp.done += (self.token,)
            else:
                SET_UP.add(self.token)
        return super().forward(x if self.guard == "weights" else x * self.scale)


def keeps_stale_views():
    layer = nn.Linear(4, 4)
    layer.halves, layer.unused = layer.weight.chunk(2), [nn.LazyLinear(4)]
    with torch.no_grad():
        layer.row = layer.weight[0]
        layer.weight.mul_(2)
    return layer


def reads_iterators(m, x):
    m.objects[0].append(1)
    return x * next(m.cycle) + next(m.pairs)[1] + len(m.objects[0])


def iterators():
    objects = np.array([[], None], dtype=object)
    return Net(
        reads_iterators, cycle=itertools.cycle(range(1, 8)), pairs=enumerate(range(99)), objects=objects
    )


def shrinks_sparse(m, x):
    m.matrix.values().mul_(0.5)
    return x @ m.matrix.to_dense()


STATEFUL = [
    guarded_from_outside,
    *(
        partial(SetsItselfUp, each)
        for each in ("cached", "recently_cached", "global", "class", "weights", "new name")
    ),
    keeps_stale_views,
    iterators,
    lambda: Net(shrinks_sparse, matrix=torch.eye(4).to_sparse_csr()),
    lambda: Net(shrinks_sparse, matrix=torch.eye(4).to_sparse()),
    lambda: nn.BatchNorm1d(4).share_memory(),
    lambda: Net(writes_through_numpy, a=nn.Linear(4, 4)),
    lambda: Net(learns_in_backward, a=nn.Linear(4, 4)),
    lambda: Net(hooks_itself, a=nn.Linear(4, 4), hooked=False),
    lambda: Net(parametrises_itself, a=nn.Linear(4, 4)),
    lambda: Net(grows, layers=nn.ModuleList()),
    lambda: Net(lambda m, x: x + m.state[0].add_(x.detach().mean()), state=(torch.zeros(4),)),
    history,
    own_generators,
    annealed,
]

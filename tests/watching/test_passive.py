"""The watcher runs none of the user's code, and sets nothing that the user's code shares."""

import gc
import random
import signal
import threading
import warnings
from collections import Counter, UserDict
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

import skipscope
from skipscope.replay import budget
from skipscope.replay.device_buffer import DeviceBuffer
from tests.watching.loops import STEPS, batch, codes, from_seed, loss_of, network, repeated, usual

CALLS = Counter()


def counted(name, result=None):
    CALLS[name] += 1
    return result


@torch.library.custom_op("tests::doubled", mutates_args=())
def doubled(inputs: torch.Tensor) -> torch.Tensor:
    return counted("operator", 2 * inputs)


class Passes(torch.autograd.Function):
    forward = staticmethod(lambda context, inputs: counted("function", inputs * 1))
    backward = staticmethod(lambda context, gradient: counted("its backward", gradient))


class Counting(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.body, self.extra = network(), extra
        self.body[0].weight.register_hook(lambda _: counted("gradient hook"))
        self.body[2].register_forward_hook(lambda *_: counted("forward hook"))

    def forward(self, inputs):
        return counted("forward", self.extra(self.body, inputs))

    def train(self, mode=True):
        return counted("mode", super().train(mode))


class OwnStep(optim.Adam):
    def step(self):
        return counted("step", super().step())


@pytest.mark.parametrize("rate", [0.02, 1e-8, 1e30])
@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        (optim.Adam, lambda body, x: body(x)),
        (OwnStep, lambda body, x: body(x)),
        (optim.Adam, lambda body, x: Passes.apply(body(x))),
        (optim.Adam, lambda body, x: body(doubled(x))),
    ],
)
def test_each_of_the_users_functions_is_called_as_often_as_without_a_watch(kind, extra, rate):
    def train(block):
        CALLS.clear()
        torch.manual_seed(0)
        model = Counting(extra)
        optimizer = kind(model.parameters(), rate)
        loader = DataLoader(range(45), collate_fn=lambda _: counted("loader", batch()))
        with (
            register_module_forward_hook(lambda *_: counted("hook on all modules")),
            register_optimizer_step_post_hook(lambda *_: counted("hook on all optimisers")),
            block,
        ):
            for inputs, labels in loader:
                optimizer.zero_grad()
                counted("loss", F.cross_entropy(model(inputs), labels)).backward()
                optimizer.step()
            model.eval()(inputs)
        return dict(CALLS)

    assert train(run := skipscope.watch(every=10)) == train(nullcontext())
    assert (run.verdict == "healthy") == (rate == 0.02) and run.verdict, run


def test_no_generator_and_no_other_global_state_is_set(monkeypatch, tmp_path):
    """The run fails, so that remedies are tried, with dropout and with new weights."""

    def refuse(*_):
        raise AssertionError("The watch has set global state.")

    model, generator = network(), torch.Generator().manual_seed(1)
    model.forward = lambda x: nn.Sequential.forward(model, x + torch.randn(x.shape, generator=generator))
    optimizer, (inputs, labels) = optim.SGD(model.parameters(), 1e-8), batch()

    def states():
        return [each.get_state().tolist() for each in (generator, torch.default_generator)], random.getstate()

    setters = [(torch, "set_rng_state"), (torch, "manual_seed"), (random, "seed"), (random, "setstate")]
    setters += [
        (np.random, "set_state"),
        (np.random, "seed"),
        (gc, "disable"),
        (torch.compiler, "set_stance"),
    ]
    with skipscope.watch(out=tmp_path) as run:
        for owner, name in setters:
            monkeypatch.setattr(owner, name, refuse)
        for _ in range(40):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            before, filters = states(), list(warnings.filters)
            optimizer.step()
            assert (states(), warnings.filters) == (before, filters)
    assert codes(run) == ["lr_too_low"] and "At 0." in run.findings[0].message


def test_threads_and_signal_handlers_see_and_get_what_they_would_unwatched():
    """A thread draws from the global generators, and a handler saves checkpoints, at any moment."""

    def train(block):
        torch.manual_seed(0)
        model, drawn, untrained = network()[::2], [], []
        first, (inputs, labels) = model[0].weight.detach().clone(), batch()
        optimizer, stop, steps = optim.SGD(model.parameters(), 1e-4), threading.Event(), 0
        np.random.seed(0)

        def draw():
            while not stop.wait(0.0005):
                drawn.append((float(torch.rand(())), np.random.rand()))

        def save(*_):
            untrained.append(steps > 0 and torch.equal(model.state_dict()["0.weight"], first))

        thread, earlier = threading.Thread(target=draw), signal.signal(signal.SIGALRM, save)
        with block:
            thread.start()
            signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
            while steps < STEPS:
                optimizer.zero_grad()
                F.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
                steps += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
        stop.set()
        thread.join()
        assert untrained and not any(untrained)
        return model.state_dict(), drawn

    (weights, drawn), (alone, _) = train(run := skipscope.watch()), train(nullcontext())
    torch.testing.assert_close(weights, alone, rtol=0, atol=0)
    assert len(drawn) > 20 and all(
        len(set(numbers)) > 0.99 * len(drawn) for numbers in zip(*drawn, strict=True)
    )
    assert codes(run) == ["lr_too_low"]


def test_an_error_of_a_signal_handler_reaches_the_script_from_inside_the_watcher(monkeypatch):
    def time_out(*_):
        raise TimeoutError

    earlier = signal.signal(signal.SIGALRM, time_out)
    monkeypatch.setattr(
        "skipscope.watching.history.History.add_loss", lambda *_: signal.raise_signal(signal.SIGALRM)
    )
    with pytest.raises(TimeoutError), skipscope.watch():
        repeated(usual)()
    signal.signal(signal.SIGALRM, earlier)


def weighted_error(model, optimizer, step):
    """PyTorch does not pass this weight on to a function mode."""
    inputs, _ = batch()
    optimizer.zero_grad()
    F.l1_loss(model(inputs), inputs[:, :4], weight=torch.rand(32, 4)).backward()
    optimizer.step()


def swapped_weights(model, optimizer, step):
    """As when a sharded model is moved. A weak reference to a weight forbids it."""
    usual(model, optimizer, step)
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(model[0].weight.detach().clone()))


class Augmenting(UserDict):
    def __getitem__(self, key):
        return self.data[key] + 0.1 * torch.randn(())


def lazy_batch():
    model = network()
    model.forward = lambda given: nn.Sequential.forward(model, given["inputs"])
    optimizer = optim.Adam(model.parameters(), 0.02)
    for inputs, labels in (batch() for _ in range(STEPS)):
        optimizer.zero_grad()
        F.cross_entropy(model(Augmenting(inputs=inputs)), labels).backward()
        optimizer.step()
    return model


def compiled_with_statistics_as_parameters():
    model = network()
    model.mean, model.variance = (nn.Parameter(each(8), False) for each in (torch.zeros, torch.ones))
    model.forward = lambda x: nn.Sequential.forward(
        model, F.batch_norm(x, model.mean, model.variance, training=True)
    )
    torch.compiler.reset()
    fast, optimizer = torch.compile(model, backend="eager"), optim.Adam(model[:5].parameters(), 0.02)
    for step in range(STEPS):
        usual(fast, optimizer, step)
    return model


@pytest.mark.skipif(torch.__version__ < "2.7", reason="l1_loss takes no weight")
@pytest.mark.parametrize(
    "train",
    [
        repeated(weighted_error),
        repeated(swapped_weights),
        torch.autocast("cpu", torch.bfloat16)(repeated(usual)),  # which keeps its first casts of the weights
        lazy_batch,
        compiled_with_statistics_as_parameters,
    ],
    ids=lambda train: train.__name__,
)
def test_a_run_that_a_watcher_could_easily_change_is_unchanged(train):
    alone = from_seed(train)
    with skipscope.watch(every=20) as run:
        torch.testing.assert_close(from_seed(train), alone, rtol=0, atol=0)
    assert run.verdict


def test_passes_that_no_step_follows_take_a_bounded_memory(monkeypatch):
    copied, put = [], DeviceBuffer.put
    monkeypatch.setattr(
        DeviceBuffer, "put", lambda self, tensor: copied.append(tensor.nbytes) or put(self, tensor)
    )
    backbone, inputs = nn.Linear(8, 1024).requires_grad_(False), torch.randn(1024, 8)
    with skipscope.watch():
        for _ in range(100):
            backbone(inputs)
    assert sum(copied) < 2 * budget.DATA_OF_A_PASS


def test_steps_holds_after_a_fault_of_the_watchers_own(monkeypatch):
    taken, model = 0, network()
    optimizer = optim.Adam(model.parameters())
    monkeypatch.setattr("skipscope.watching.loop.ModelRun.take_step", lambda *_: 1 / 0)
    with skipscope.watch(steps=5) as run:
        for _ in range(30):
            loss_of(model).backward()
            taken += 1
            optimizer.step()
    assert (taken, run.verdict) == (5, None)

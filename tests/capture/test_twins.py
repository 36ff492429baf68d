"""After any analysis, a model computes what its untouched twin does, bit for bit."""

import collections
import contextlib
import copy
import itertools
import multiprocessing
import os
import random
import threading
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.data import DataLoader, TensorDataset

import skipscope
from skipscope._utils.global_state import fork_rng
from skipscope.capture import preserved
from skipscope.capture.outputs import tensors_in
from skipscope.capture.state import backup
from skipscope.capture.state.variables import UserCode
from tests.capture.test_preserve import PARTS
from tests.measurement.reference import Net

ANALYSES = {
    "measure": skipscope.measure,
    "predict": skipscope.predict,
    "diagnose": skipscope.diagnose,
    "repair": partial(skipscope.repair, dry_run=True, overwrite_trained=True),
}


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


SET_UP, NOISE = set(), None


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


class Tripwire:
    """Makes the model raise at the end of a pass, once it is armed."""

    passes = None

    def __call__(self, module, args, output):
        if Tripwire.passes is not None and not Tripwire.passes.acquire(blocking=False):
            raise RuntimeError("tripped")


def two_steps(model, inputs):
    found = []
    with fork_rng(1):
        for _ in range(2):
            result = model(**inputs) if isinstance(inputs, dict) else model(inputs)
            outputs = [each for _, each in tensors_in(result)]
            if wanted := [each.square().mean() for each in outputs if each.requires_grad]:
                sum(wanted).backward()
            for each in (*outputs, *model.buffers(), *(weight.grad for weight in model.parameters())):
                found.append(None if each is None else (each.shape, each.detach().numpy().tobytes()))
    return found


def assert_twins(build, inputs, analysis, good_passes):
    """With `good_passes`, the model raises after so many."""
    with fork_rng(0):
        model = build()
    with fork_rng(0):
        twin = build()
    model.register_forward_hook(Tripwire())
    expected = contextlib.suppress(*[] if good_passes is None else [skipscope.ModelError])
    passes = None if good_passes is None else threading.Semaphore(good_passes)  # which is not restored
    with mock.patch.object(Tripwire, "passes", passes), expected:
        ANALYSES[analysis](model, inputs)
    assert two_steps(model, inputs) == two_steps(twin, inputs)


@pytest.fixture(params=[backup.COPIED_AT_ONCE, 16], ids=["copied at once", "copied before a write"])
def either_backup(request, monkeypatch):
    monkeypatch.setattr(backup, "COPIED_AT_ONCE", request.param)


@pytest.mark.parametrize("part", range(len(STATEFUL + PARTS)))
@pytest.mark.usefixtures("either_backup")
def test_each_kind_of_state(part):
    assert_twins(
        lambda: nn.Sequential(nn.Linear(4, 4), (STATEFUL + PARTS)[part]()),
        torch.randn(8, 4),
        "diagnose",
        None,
    )


@settings(max_examples=60, phases=[Phase.generate])
@given(
    st.lists(st.sampled_from(PARTS + STATEFUL), min_size=1, max_size=5),
    st.sampled_from(list(ANALYSES)),
    st.sampled_from([None, None, 0, 1, 2]),
)
def test_generated_models(parts, analysis, good_passes):
    def build():
        return nn.Sequential(nn.Linear(4, 4), *(part() for part in parts), nn.Linear(4, 3))

    assert_twins(build, torch.randn(8, 4), analysis, good_passes)


def from_transformers(kind, **sizes):
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return transformers.AutoModel.from_config(config, attn_implementation="eager").train()


SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
STAGES = {"depths": [1], "sr_ratios": [2], "hidden_sizes": [8], "num_attention_heads": [1]}
TEXT, IMAGES = {"input_ids": (4, 5)}, {"pixel_values": (4, 3, 16, 16)}
STOCK = {
    "llama": (partial(from_transformers, "llama", vocab_size=20, **SMALL), TEXT),
    "bert": (partial(from_transformers, "bert", vocab_size=20, **SMALL), TEXT),
    "vit": (partial(from_transformers, "vit", image_size=16, patch_size=8, **SMALL), IMAGES),
    "segformer": (partial(from_transformers, "segformer", num_encoder_blocks=1, **STAGES), IMAGES),
    "timm's resnet": (partial(timm.create_model, "test_resnet", drop_path_rate=0.1), (4, 3, 16, 16)),
    "timm's vit": (partial(timm.create_model, "test_vit", img_size=32, depth=1), (4, 3, 32, 32)),
}


@pytest.mark.parametrize("good_passes", [None, 0])
@pytest.mark.parametrize("analysis", ANALYSES)
@pytest.mark.parametrize("name", STOCK)
def test_stock_models(name, analysis, good_passes):
    build, shape = STOCK[name]
    if isinstance(shape, dict):
        ((key, size),) = shape.items()
        inputs = {key: torch.randint(20, size) if shape is TEXT else torch.randn(size)}
        inputs |= {"output_hidden_states": True, "output_attentions": True}
    else:
        inputs = torch.randn(shape)
    assert_twins(build, inputs, analysis, good_passes)


@pytest.mark.usefixtures("either_backup")
def test_a_dry_repair_of_a_failing_model_with_state():
    def build():
        layers = [each for _ in range(30) for each in (nn.Linear(4, 4), nn.Tanh())]
        table = nn.Embedding(9, 4, max_norm=0.5)
        return nn.Sequential(table, Net(hooks_itself, a=nn.Linear(4, 4), hooked=False), *layers)

    inputs = torch.arange(9)
    assert skipscope.diagnose(build(), inputs, predict=False).verdict == "failing"
    assert_twins(build, inputs, "repair", None)


def test_a_global_generator_is_put_back_and_what_a_hook_collects_is_kept(monkeypatch):
    monkeypatch.setitem(globals(), "NOISE", np.random.default_rng(0))
    model, seen = Net(lambda m, x: m.a(x) * NOISE.random(), a=nn.Linear(4, 4)), []
    model.register_forward_hook(lambda *_: seen.append(1))
    skipscope.measure(model, torch.randn(8, 4))
    assert (NOISE.random(), seen) == (np.random.default_rng(0).random(), [1])


def test_a_count_of_steps_that_anneals_the_model_is_put_back():
    steps = 0

    def forward(m, x):
        nonlocal steps
        steps += 1
        return m.a(x) / steps

    model, x = Net(forward, a=nn.Linear(4, 4)), torch.randn(8, 4)
    skipscope.diagnose(model, x, labels=x.argmax(1), optimizer=torch.optim.Adam(model.parameters()))
    assert steps == 0


def test_the_variables_of_a_large_program_do_not_grow_with_its_square():
    steps = [f"def step{n}(m):\n    m.value{n} = 1\n    step{n + 1}(m)\n" for n in range(200)]
    exec(compile("".join(steps), "program.py", "exec"), program := {})
    code = UserCode()
    assert len(code.variables_of([program["step0"]])) < 400 and len(code.writes) == 200


def test_a_model_that_draws_from_a_generator_function_is_refused_before_it_does():
    model = Net(lambda m, x: m.a(x) * next(m.scales), a=nn.Linear(4, 4), scales=(n for n in range(1, 9)))
    with pytest.raises(skipscope.InputError, match="generator that cannot be rewound"):
        skipscope.diagnose(model, torch.randn(8, 4))
    assert next(model.scales) == 1


def test_large_weights_are_copied_only_before_a_write():
    model = nn.Sequential(nn.Embedding(4096, 4096), nn.Linear(4096, 4096))
    weight = model[0].weight[0].clone()
    with preserved(model):
        (guard,) = backup._active.get()
        model(torch.tensor([0])).sum()
        assert sum(each.nbytes for each in guard.copies.values()) == 4 * 4096
        F.embedding(torch.tensor([0]), model[0].weight, max_norm=1)
        assert model[0].weight[0].norm() < 1.01
    assert torch.equal(model[0].weight[0], weight)


def test_a_buffer_that_took_in_a_signal_is_a_constant_again():
    model = Net(lambda m, x: m.a(x) + m.total.add_(m.a(x).mean()), a=nn.Linear(4, 4), total=torch.ones(4))
    skipscope.measure(model, torch.randn(8, 4))
    assert (model.total.tolist(), model.total.requires_grad) == ([1] * 4, False)


def test_a_pending_backward_pass_accepts_a_weight_that_was_restored():
    model = nn.Sequential(nn.Embedding(9, 4, max_norm=0.5), nn.Linear(4, 2))
    loss = model[0].weight.square().sum()
    skipscope.measure(model, torch.arange(9))
    loss.backward()
    assert torch.equal(model[0].weight.grad, 2 * model[0].weight)


def test_a_loss_may_read_what_the_model_kept():
    def forward(m, x):
        m.penalty = m.a(x).square().mean()
        return m.a(x)

    model, x = Net(forward, a=nn.Linear(4, 4)), torch.randn(8, 4)
    profile = skipscope.measure(model, x, loss=lambda output, labels: model.penalty)
    assert not hasattr(model, "penalty")
    assert profile.loss == model(x).square().mean().item()


def test_arguments_and_a_loaders_generator_are_left_as_they_were():
    counts, generator = collections.Counter(), torch.Generator()
    model = Net(lambda m, x, cache=None: (cache and cache.update("a")) or m.a(x), a=nn.Linear(4, 4))
    counts["a"], before = 1, generator.get_state()
    skipscope.diagnose(model, (torch.randn(8, 4), counts))
    skipscope.diagnose(model, DataLoader(TensorDataset(torch.randn(8, 4)), 8, True, generator=generator))
    assert counts == {"a": 1}
    assert torch.equal(generator.get_state(), before)


@pytest.mark.parametrize("analysis", [*ANALYSES.values(), lambda m, x: skipscope.Monitor(m, x, [0, 1] * 4)])
def test_the_next_step_under_autocast_has_its_gradients(analysis):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)), torch.randn(8, 4)
    with torch.autocast("cpu", torch.bfloat16):
        analysis(model, x)
        model(x).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.parametrize("shared", [True, False])
def test_concurrent_calls_give_the_results_of_single_ones(shared):
    def build():
        model = skipscope.create_model("residual-bn-4", in_features=8, width=8, seed=0)
        model = nn.Sequential(model, nn.Dropout(0.1))
        model(x).sum().backward()
        return model

    x, results = torch.randn(16, 8), {}
    with fork_rng(0):
        twin = build()
    with fork_rng(0):
        model = build()
    expected = {name: analysis(twin, x) for name, analysis in ANALYSES.items()}
    models = {name: model if shared else copy.deepcopy(model) for name in ANALYSES}
    random_state, checkpoint = torch.get_rng_state(), CheckpointFunction.apply

    def analyse(name):
        results[name] = [ANALYSES[name](models[name], x).to_json() for _ in range(3)]

    threads = [threading.Thread(target=analyse, args=[name]) for name in ANALYSES]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {name: [result.to_json()] * 3 for name, result in expected.items()}
    assert torch.equal(torch.get_rng_state(), random_state)
    assert CheckpointFunction.apply == checkpoint
    assert torch._dynamo.eval_frame._stance.stance == "default"
    assert two_steps(model, x) == two_steps(twin, x)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_does_not_wait_for_its_parents_threads():
    inside, leave = threading.Event(), threading.Event()

    def hold():
        with fork_rng():
            inside.set()
            leave.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    inside.wait()
    child = multiprocessing.get_context("fork").Process(target=fork_rng().__enter__, daemon=True)
    child.start()
    child.join(30)
    leave.set()
    thread.join()
    assert child.exitcode == 0

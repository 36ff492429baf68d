"""After any analysis, a model computes what its untouched twin does, bit for bit."""

import collections
import contextlib
import threading
from functools import partial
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
from torch.utils.data import DataLoader, TensorDataset

import skipscope
from skipscope._utils.global_state import fork_rng
from skipscope.capture import preserved
from skipscope.capture.outputs import tensors_in
from skipscope.capture.state import backup
from skipscope.capture.state.variables import UserCode
from tests.capture.stateful import STATEFUL, hooks_itself
from tests.capture.test_preserve import PARTS
from tests.measurement.reference import Net

ANALYSES = {
    "measure": skipscope.measure,
    "predict": skipscope.predict,
    "diagnose": skipscope.diagnose,
    "repair": partial(skipscope.repair, dry_run=True, overwrite_trained=True),
}
NOISE = None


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

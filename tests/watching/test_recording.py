"""Verdicts and samples for the ways in which models are really run, with a replica and without one."""

import logging
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import skipscope
from benchmarks.pairs import cases
from benchmarks.pairs.registry import trains
from skipscope.replay import budget
from tests.watching.loops import STEPS, batch, codes, from_seed, network, watched

WORDS, LENGTH, WIDTH = 12, 8, 16


@pytest.fixture(params=[True, False], ids=["replica", "too large"])
def has_replica(request, monkeypatch):
    monkeypatch.setattr(budget, "PROBES", budget.PROBES * request.param)
    return request.param


class Block(nn.Module):
    def __init__(self, is_causal):
        super().__init__()
        self.norm, self.project, self.is_causal = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), is_causal

    def forward(self, x):
        count, length, _ = x.shape
        heads = self.project(self.norm(x)).view(count, length, 3, 2, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=self.is_causal)
        return x + F.dropout(mixed.transpose(1, 2).reshape(count, length, WIDTH), 0.05, self.training)


class Language(nn.Module):
    def __init__(self, call=lambda block, x: block(x), is_causal=True):
        super().__init__()
        self.words, self.head, self.call = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS), call
        self.blocks = nn.ModuleList(Block(is_causal) for _ in range(2))

    def forward(self, tokens):
        x = self.words(tokens)
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x)


class Adapted(nn.Module):
    """LoRA."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.down = layer, nn.Linear(layer.in_features, 8, bias=False)
        self.up = nn.Linear(8, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.layer(x) + self.up(self.down(x))


def text_loss(model, count=16, length=LENGTH):
    tokens = (torch.randint(WORDS, (count, 1)) + torch.arange(length + 1)) % WORDS
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def fitted(model, loss=None):
    optimizer = optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.02)
    for _ in range(45):
        optimizer.zero_grad()
        (loss() if loss else text_loss(model)).backward()
        optimizer.step()
    return model


def compiled(target):
    """The backend notes each graph's size in the model, where a watched run is compared with another."""
    torch.compiler.reset()
    sizes = []
    return torch.compile(
        target, backend=lambda graph, _: sizes.append(len(graph.graph.nodes)) or graph
    ), sizes


def with_sizes(model, sizes):
    model.register_buffer("graph_sizes", torch.tensor(sizes))
    return model


def compiled_model():
    fast, sizes = compiled(model := Language())
    return with_sizes(fitted(model, lambda: text_loss(fast)), sizes)


def compiled_function():
    model, tokens = Language(), (torch.arange(16)[:, None] + torch.arange(LENGTH + 1)) % WORDS
    fast, sizes = compiled(lambda x, y: F.cross_entropy(model(x).flatten(0, 1), y.flatten()))
    return with_sizes(fitted(model, lambda: fast(tokens[:, :-1], tokens[:, 1:])), sizes)


def compiled_blocks():
    fast, sizes = compiled(lambda block, x: block(x))
    return with_sizes(fitted(Language(fast)), sizes)


def reentrant_checkpoints():
    return fitted(Language(partial(checkpoint, use_reentrant=True)))


def checkpoints():
    return fitted(Language(partial(checkpoint, use_reentrant=False)))


def autocast():
    model = Language()
    return fitted(model, torch.autocast("cpu", torch.bfloat16)(lambda: text_loss(model)))


def lengths_that_vary():
    model = Language()
    return fitted(model, lambda: text_loss(model, length=int(torch.randint(4, 12, ()))))


def batches_of_one():
    model = Language()
    return fitted(model, lambda: text_loss(model, 1, 24))


def lora():
    model = Language().requires_grad_(False)
    model.head = Adapted(model.head)
    return fitted(model)


WAYS = [compiled_model, compiled_function, compiled_blocks, reentrant_checkpoints, checkpoints, autocast]
WAYS += [lengths_that_vary, batches_of_one, lora]


@pytest.mark.parametrize("train", WAYS, ids=lambda train: train.__name__)
def test_a_sound_run_is_unchanged_and_healthy_and_its_layers_are_sampled(train, has_replica, caplog):
    alone = from_seed(train)
    with caplog.at_level(logging.DEBUG, "skipscope.watch"), skipscope.watch(every=20) as run:
        torch.testing.assert_close(from_seed(train), alone, rtol=0, atol=0)
    assert (run.verdict, run.findings) == ("healthy", ()) and "skipscope.watch" not in caplog.text
    assert ("the loss" in run.report.checked) == (has_replica or train is not compiled_function)
    assert (not run.report.unchecked) == (has_replica and train is not batches_of_one)
    samples = [
        each for each in run.report.models[0].samples if each.layer.startswith("blocks.1") and each.rms
    ]
    assert {each.step for each in samples} == {0, 10, 20, 40}


def test_a_sample_is_close_to_what_measure_gives():
    model, (inputs, labels) = network()[::2], batch()
    expected = skipscope.measure(model, inputs)
    run = watched(lambda: fitted(model, lambda: F.cross_entropy(model(inputs), labels)))
    first = [each for each in run.report.models[0].samples if each.step == 0 and each.rms]
    assert len(first) == len(expected.layers)
    for sample, row in zip(first, expected, strict=True):
        assert (sample.angle, sample.rms, sample.dead) == pytest.approx((row.angle, row.rms, row.dead))


@pytest.mark.parametrize("count", [1, 16])
def test_a_language_model_that_sees_its_targets_is_named_at_any_size(count, has_replica):
    model = Language(is_causal=False)
    assert codes(watched(lambda: fitted(model, lambda: text_loss(model, count, 24)))) == ["label_leak"]


def test_logits_too_large_to_copy_are_judged_against_the_entropy_of_the_classes(monkeypatch):
    monkeypatch.setattr(budget, "PROBES", 0)
    monkeypatch.setattr(budget, "PREDICTIONS", 0)
    run = watched(lambda: fitted(Language()))
    assert run.verdict == "healthy" and "the form of the loss" in run.report.unchecked[0]
    assert run.report.models[0].constant_loss == pytest.approx(math.log(WORDS), rel=0.01)


@pytest.mark.filterwarnings("ignore:Using a target size", "ignore:None of the inputs have")
@pytest.mark.parametrize(
    "name",
    [
        "squared_error_broadcast",
        "unscaled_inputs_and_targets",
        "small_weights_in_deep_stack",
        "forecast_keeps_layer_axis",
        "broadcast_inside_micro_batches",
    ],
)
def test_a_model_that_is_too_large_to_copy_has_its_fault_named(name, monkeypatch):
    monkeypatch.setattr(budget, "PROBES", 0)
    broken, fixed = (watched(partial(trains, cases()[name](is_fixed))) for is_fixed in (False, True))
    assert codes(broken)[0] in cases()[name].codes and (fixed.verdict, codes(fixed)) == (
        "healthy",
        [],
    )


def test_a_late_batch_whose_targets_are_all_masked_is_named(has_replica):
    model, steps = network(), iter(range(45))

    def loss():
        inputs, labels = batch()
        return F.cross_entropy(model(inputs), labels.fill_(-100) if next(steps) == 40 else labels)

    (finding,) = watched(lambda: fitted(model, loss)).findings
    assert (finding.code, finding.step) == ("bad_data", 40) and "every target is -100" in finding.message


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_batch_that_is_too_large_is_made_smaller(reduction, monkeypatch):
    def train(softmax):
        model = network()

        def loss():
            inputs, labels = batch(2000)
            logits = model(inputs.view(len(inputs), 2, 4).flatten(1))
            return F.cross_entropy(logits.softmax(1) if softmax else logits, labels, reduction=reduction)

        return watched(lambda: fitted(model, loss))

    monkeypatch.setattr(budget, "PROBES", 2**19)
    sound = train(softmax=False)
    assert (sound.verdict, sound.report.unchecked, codes(train(softmax=True))) == (
        "healthy",
        (),
        ["loss_mismatch"],
    )
    assert sound.report.models[0].constant_loss == pytest.approx(
        1.39 * (2000 if reduction == "sum" else 1), 0.05
    )


class Stale(nn.Module):
    """A norm that never stores its statistics."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        return x + 3 - ((x + 3).mean(0) if self.training else self.mean)


class Fixed(nn.Module):
    """A constant that is held as a buffer, beside a sound norm."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("shift", torch.full((1,), 3.0))

    def forward(self, x):
        return self.norm(x + self.shift)


class AlwaysDrops(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.1)


@pytest.mark.parametrize(
    ("last", "found"), [(Stale, ["eval_mismatch"]), (AlwaysDrops, ["eval_mismatch"]), (Fixed, [])]
)
def test_eval_mode_is_checked_once_the_user_has_run_it(last, found):
    model = network().append(last()).append(nn.Linear(4, 4))
    optimizer = optim.Adam(model.parameters(), 0.02)
    with skipscope.watch() as run:
        for _ in range(STEPS):
            inputs, labels = batch()
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        assert codes(run) == [] and "eval mode" not in run.report.checked
        with torch.inference_mode():
            model.eval()(batch(100)[0])
    assert codes(run) == found and "eval mode" in run.report.checked


def test_a_recorded_evaluation_keeps_the_fast_path_of_a_transformer():
    def train():
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        model = nn.Sequential(nn.Unflatten(1, (2, 4)), layer, nn.Flatten(), nn.Linear(8, 4))
        fitted(model, lambda: F.cross_entropy(model((pair := batch())[0]), pair[1]))
        with torch.no_grad(), torch.autograd.profiler.profile() as profile:
            model.eval()(batch()[0])
        return any("transformer_encoder_layer" in each.name for each in profile.function_events)

    with skipscope.watch():
        assert train()


def test_a_large_model_that_learns_only_how_often_each_class_comes_is_not_healthy(monkeypatch):
    monkeypatch.setattr(budget, "PROBES", 0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1000))
    optimizer = optim.AdamW(model.parameters(), 0.01)
    with skipscope.watch() as run:
        for _ in range(170):
            optimizer.zero_grad()
            F.cross_entropy(model(torch.randn(256, 8)), torch.randint(4, (256,))).backward()
            optimizer.step()
        assert run.verdict is None
    assert run.verdict != "healthy"

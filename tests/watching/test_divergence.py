"""Runs that go wrong after their start."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import skipscope
from benchmarks.instability import onset
from benchmarks.pairs.networks import mlp
from skipscope.capture import Batch
from skipscope.diagnosis.facts import Facts
from skipscope.diagnosis.findings import finding_of
from skipscope.diagnosis.judge import faults_in
from skipscope.diagnosis.locator import Locator
from skipscope.measurement.sampler import Sampler
from skipscope.trials.objective_kind import ObjectiveKind
from skipscope.watching.divergence import Divergence, LossRise
from tests.watching.loops import (
    STEPS,
    loss_of,
    network,
    repeated,
    usual,
)


@pytest.mark.parametrize("stops", [False, True])
@pytest.mark.parametrize(
    "fault, code, words",
    [
        ("inputs", "bad_data", "the batch of step 55, example 7"),
        ("targets", "bad_data", "the batch of step 55, example 7"),
        ("logarithm", "overflow", "log in the loss"),
    ],
)
def test_a_nan_is_traced_to_its_batch_and_its_operation(fault, code, words, stops):
    model = network(1)
    optimizer = optim.Adam(model.parameters(), 0.02)
    with skipscope.watch() as run:
        for step in range(STEPS):
            inputs = torch.randn(32, 8)
            targets = inputs.mean(1, keepdim=True)
            if step == 55:
                (inputs if fault == "inputs" else targets)[7] = -200 if fault == "logarithm" else math.nan
            loss = ((model(inputs) + 100).log() - (targets + 100).log()).square().mean() * 1e4
            if stops and not loss.isfinite():
                break
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert [(each.code, each.step) for each in run.findings] == [(code, 55)]
    assert words in run.findings[0].message and "step 55" in run.findings[0].message


def train_with_rates(rate, steps):
    model = mlp(8, 32, 32, 4)
    optimizer, losses = optim.SGD(model.parameters(), 0.0, 0.9), []
    with skipscope.watch() as run:
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = rate(step)
            optimizer.zero_grad()
            (loss := loss_of(model, 128)).backward()
            optimizer.step()
            losses.append(loss.item())
    return run, losses


def test_a_rate_that_climbs_too_far_is_warned_of_before_the_loss_shows_it():
    run, losses = train_with_rates(lambda step: 0.05 * 1.015**step, 320)
    (finding,) = [each for each in run.findings if each.code == "diverging"]
    assert finding.step < onset(losses) and finding.layer in finding.message and run.verdict == "failing"


def test_the_noise_of_small_batches_is_no_rise_however_long_the_run():
    steps, loss = torch.arange(20_000), LossRise()
    losses = 0.9 + 0.5 * 0.99**steps + 0.3 * torch.randn(20_000, generator=torch.Generator().manual_seed(0))
    rises, certain = zip(*((loss.add(each), loss.certain_rise) for each in losses.tolist()), strict=True)
    assert max(rises) < 0.3 and max(certain) < 0.15
    for _ in range(10):
        loss.add(3.0)
    assert loss.certain_rise > 0.3


def test_noise_counts_for_no_more_in_a_long_run_than_in_a_short_one():
    loss, noise = LossRise(), torch.randn(200_000, generator=torch.Generator().manual_seed(0))
    rises = [loss.add(each) for each in (1 + 0.99 ** torch.arange(len(noise)) + 0.1 * noise).tolist()]
    assert max(rises[100_000:]) < 0.15


def test_a_short_last_batch_of_a_summed_loss_sets_no_record():
    divergence = Divergence()
    for step in range(200):
        examples = 8 if step % 50 == 49 else 128
        divergence.after_step(examples * (1 + 5 * 0.8**step), 0.1, examples)
    assert divergence.loss.best == pytest.approx(128)


def test_a_run_that_recovers_keeps_only_a_note():
    run, _ = train_with_rates(lambda step: 1.0 if 100 <= step < 112 else 0.05, 400)
    (finding,) = run.findings
    assert (finding.code, run.verdict) == ("diverging", "healthy") and "recovered" in finding.message


@pytest.mark.parametrize(
    "quantity, first, last, words",
    [
        ("attention_logit", 5, 2000, "attention logit"),
        ("dead", 0.3, 1, "dead units"),
        ("angle", 1, 1e-3, "indistinguishable"),
    ],
)
def test_a_layer_that_goes_wrong_is_named_though_the_loss_is_calm(quantity, first, last, words):
    def warning(values):
        divergence = Divergence()
        for step, value in zip((0, 100), values, strict=True):
            sample = skipscope.Sample(step=step, layer="a.3", **{quantity: value})
            trends = divergence.after_samples([sample], ObjectiveKind.SUPERVISED, beats_constant=False)
        return next((finding_of(each, Facts(), Locator()) for each in faults_in(trends)), None)

    assert words in warning((first, last)).message and warning((first, last)).layer == "a.3"
    assert warning((first, first)) is warning((last, last)) is None


def test_a_resumed_run_and_another_fold_do_not_diverge():
    model = repeated(usual, 300)()
    with skipscope.watch() as run:
        for _ in range(2):
            optimizer = optim.Adam(model.parameters(), 0.02)
            for step in range(150):
                usual(model, optimizer, step)
            model[0].reset_parameters()
    assert (run.verdict, run.findings) == ("healthy", ())


@pytest.mark.parametrize("fused", [True, False])
def test_the_largest_attention_logit_is_that_of_the_scores(fused):
    attention, inputs = nn.MultiheadAttention(16, 2, batch_first=True), 3 * torch.randn(8, 5, 16)
    model = nn.Module()
    model.attention, model.forward = attention, lambda x: attention(x, x, x, need_weights=not fused)[0]
    projected = F.linear(inputs, attention.in_proj_weight, attention.in_proj_bias)
    queries, keys, _ = projected.view(8, 5, 3, 2, 8).unbind(2)
    expected = torch.einsum("bqhd,bkhd->bhqk", queries, keys).max().item() / 8**0.5
    samples, _ = Sampler(model, Batch.of(inputs)).measure(0)
    assert [each.attention_logit for each in samples if each.attention_logit] == [
        pytest.approx(expected, 1e-5)
    ]

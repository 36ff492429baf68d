"""A watch under CUDA's rules. `test_processes.py` runs these in the stand-in's process."""

import gc
import math
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import skipscope
from skipscope.replay import budget
from tests.devices import stand_in
from tests.devices.jobs import JOBS
from tests.devices.stand_in import DEVICE
from tests.diagnosis.test_quiet_faults import Attending, answers, extended, packed, watched

MIB = 2**20


def classifier(width=32, outputs=4):
    torch.manual_seed(0)
    layers = nn.Linear(8, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, outputs)).to(DEVICE)


def loss_of(model):
    inputs = torch.randn(32, 8, device=DEVICE)
    return F.cross_entropy(model(inputs), inputs[:, :4].argmax(1))


def codes(run):
    return [each.code for each in run.findings if each.severity != "note"]


@pytest.mark.parametrize("name", JOBS)
def test_a_job_that_learns_survives_with_the_same_weights_and_is_healthy(name):
    with stand_in.counting() as unwatched:
        alone = JOBS[name](DEVICE, losses := [])
    assert torch.stack(losses[-5:]).mean() < 0.9 * torch.stack(losses[:5]).mean()
    with stand_in.counting() as watched, skipscope.watch() as run:
        weights = JOBS[name](DEVICE)
    assert torch.equal(weights, alone) and not stand_in.has_failed()
    assert watched.set_rng_states == unwatched.set_rng_states
    assert (run.verdict, codes(run)) == ("healthy", []), run.report.summary(full=True)
    assert any(each.rms for each in run.report.models[0].samples)


def test_nothing_of_the_watch_joins_a_captured_graph():
    def captured(block):
        model = classifier()
        optimizer = optim.SGD(model.parameters(), 0.1)
        with block:
            for capturing in (nullcontext(), nullcontext(), stand_in.capturing()):
                with capturing as operators:
                    optimizer.zero_grad()
                    loss_of(model).backward()
                    optimizer.step()
        return list(operators)

    run = skipscope.watch()
    assert captured(run) == captured(nullcontext()) and "CUDA graph" in run.report.unchecked[0]


def plain(model, optimizer, scaler):
    optimizer.zero_grad()
    loss_of(model).backward()
    optimizer.step()


def accumulating(model, optimizer, scaler):
    for _ in range(3):
        loss_of(model).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)


def scaled(model, optimizer, scaler):
    optimizer.zero_grad()
    with torch.autocast(DEVICE.type, torch.float16):
        loss = loss_of(model)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("step", [plain, accumulating, scaled])
def test_after_the_start_the_device_is_read_once_in_20_steps(step):
    def counts(block, rate, start=40):
        model, scaler = classifier(), torch.amp.GradScaler(DEVICE.type, 64)
        optimizer = optim.Adam(model.parameters(), rate)
        with block:
            for _ in range(start):
                step(model, optimizer, scaler)
            with stand_in.counting() as counted:
                for _ in range(120):
                    step(model, optimizer, scaler)
                    if _ == 50:
                        with torch.no_grad():
                            loss_of(model.eval())
                        model.train()
        return counted

    alone = counts(nullcontext(), 0.02, start=1)
    for rate in (0.02, 1e-7):
        watched = counts(skipscope.watch(every=50), rate)
        assert 0 < watched.reads - alone.reads <= 120 / 20 and watched.uploads == alone.uploads
        assert watched.operators - alone.operators <= 120 * (24 if step is accumulating else 12)


@pytest.mark.parametrize(("width", "rate"), [(2048, 1e-3), (2048, 1e-9), (4096, 1e-9)])
def test_a_run_that_fills_its_device_has_room_for_the_watch(width, rate):
    def train(block, steps):
        model = classifier(width)
        optimizer = optim.Adam(model.parameters(), rate)
        with block:
            for _ in range(steps):
                plain(model, optimizer, None)

    gc.collect()
    stand_in.reset_peak_memory()
    train(nullcontext(), 2)  # the second step has Adam's state, and so the peak
    gc.collect()
    with stand_in.memory_cap(stand_in.peak_memory() + 100 * MIB):
        train(run := skipscope.watch(), 38)
    assert codes(run) == (["lr_too_low"] if rate < 1e-6 else []) and run.verdict


@pytest.mark.parametrize("has_replica", [True, False])
@pytest.mark.parametrize(
    ("stage", "code", "words", "operation"),
    [
        ("inputs", "bad_data", "example 7 has NaN or infinite inputs", ""),
        ("targets", "bad_data", "example 7 has NaN or infinite targets", ""),
        ("forward", "overflow", "", "sqrt in forward()"),
        ("loss", "overflow", "The loss is", "log in the loss"),
        ("gradient", "exploding_gradients", "gradient", "sqrt in the loss"),
    ],
)
def test_a_late_nan_is_traced_to_its_step_and_its_stage(
    stage, code, words, operation, has_replica, monkeypatch
):
    monkeypatch.setattr(budget, "PROBES", budget.PROBES * has_replica)
    model = nn.Module()
    model.body, model.forward = classifier(outputs=1), lambda x: model.body((x + 10).sqrt() * 6 - 19)
    optimizer = optim.Adam(model.parameters(), 0.02)
    with skipscope.watch() as run:
        for step in range(80):
            inputs, mask = torch.randn(32, 8, device=DEVICE), torch.ones(32, 1, device=DEVICE)
            targets = inputs.mean(1, keepdim=True)
            if step == 62:
                spoiled = (
                    inputs if stage in ("inputs", "forward") else mask if stage == "gradient" else targets
                )
                spoiled[7] = {"forward": -20, "loss": -200, "gradient": 0}.get(stage, math.nan)
            errors = ((model(inputs) + 100).log() - (targets + 100).log()) * 100
            optimizer.zero_grad()
            ((errors.square() + 1e-3) * mask).sqrt().mean().backward()
            optimizer.step()
    (finding,) = run.findings
    assert (finding.code, finding.step) == (code, 62) and "step 62" in finding.message, finding
    assert words in finding.message and (not has_replica or operation in finding.message)


def test_packed_examples_and_frozen_rows_are_probed_where_the_weights_are(monkeypatch):
    monkeypatch.setattr(budget, "WEIGHTS", 0)
    monkeypatch.setattr(budget, "PROBES", 0)
    torch.manual_seed(0)
    inputs, tokens = [each.to(DEVICE) for each in packed(rows=1)], answers().to(DEVICE)
    assert "batch_mixing" in watched(Attending().to(DEVICE), inputs, inputs[0].clone())
    assert "not_updated" in watched(extended("mean").to(DEVICE), [tokens], tokens.clone())

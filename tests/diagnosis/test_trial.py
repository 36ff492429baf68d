"""The trial is the user's own training, and leaves no trace."""

import copy
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, Subset, TensorDataset

import skipscope
from benchmarks.pairs.networks import mlp
from tests.diagnosis.digits import IMAGES, LABELS, codes, diagnose, loader

OPTIMIZERS = {
    "sgd": lambda weights: optim.SGD(weights, 0.05, 0.9, weight_decay=1e-4),
    "fused": lambda weights: optim.AdamW(weights, 3e-3, fused=True),
    "adagrad": lambda weights: optim.Adagrad(weights, 0.03),
    "too high": lambda weights: optim.RMSprop(weights, 1.0),
    "too low": lambda weights: optim.Adam(weights, 1e-7),
    "tensor rate": lambda weights: optim.Adam(weights, torch.tensor(3e-3)),
}


def train(model, optimizer, batches, steps, scheduler=None):
    losses = []
    while len(losses) < steps:
        for _, (inputs, targets) in zip(range(steps - len(losses)), batches, strict=False):
            optimizer.zero_grad()
            losses.append(F.cross_entropy(model(inputs), targets))
            losses[-1].backward()
            optimizer.step()
            if scheduler:
                scheduler.step()
    return [each.item() for each in losses]


def test_the_trial_takes_the_steps_of_a_plain_loop():
    model = mlp(64, 32, 10)
    groups = [{"params": model[0].parameters(), "lr": 3e-4}, {"params": model[2].parameters()}]
    optimizer, before = optim.Adam(groups, 1e-3), copy.deepcopy(model)
    trial = diagnose(model, loss=F.cross_entropy, optimizer=optimizer).trial
    assert trial.lr == (3e-4, 1e-3)
    assert list(trial.losses) == train(model, optimizer, loader(), len(trial.losses))
    change = (model[0].weight - before[0].weight).norm() / before[0].weight.norm()
    assert trial.updates["0.weight"] == pytest.approx(change.item(), rel=1e-4)
    angles = [skipscope.measure(each, loader())["2"].angle for each in (before, model)]
    assert trial.angles["2"] == pytest.approx(angles)


@settings(max_examples=15, deadline=None)
@given(
    name=st.sampled_from(sorted(OPTIMIZERS)),
    depth=st.sampled_from([1, 14]),
    head_start=st.sampled_from([0, 2]),
    scheduled=st.booleans(),
    dry_repair=st.booleans(),
)
def test_training_goes_on_as_if_nothing_had_happened(name, depth, head_start, scheduled, dry_repair):
    def run(interrupted):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        model = nn.Sequential(nn.Linear(64, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), mlp(*[16] * depth, 10))
        optimizer = OPTIMIZERS[name](model.parameters())
        scheduler = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=20) if scheduled else None
        batches = loader(shuffle=True, generator=torch.Generator().manual_seed(1))
        train(model, optimizer, batches, head_start, scheduler)
        if interrupted:
            options = {"optimizer": optimizer, "scheduler": scheduler, "steps": 300, "clip": 5.0}
            if dry_repair:
                skipscope.repair(model, batches, dry_run=True, **options)
            else:
                diagnose(model, batches, **options)
        gradients = [
            torch.zeros(()) if each.grad is None else each.grad.clone() for each in model.parameters()
        ]
        losses = train(model, optimizer, batches, 3, scheduler)
        state = optimizer.state_dict()["state"], scheduler.last_epoch if scheduler else 0
        return losses, gradients, model.state_dict(), state, torch.rand(1), random.random(), np.random.rand()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("targets", "outputs", "loss", "best"),
    [
        ((LABELS > 7).long(), 2, F.cross_entropy, 0.5),  # the entropy of 1 in 5
        (LABELS.float()[:, None], 1, F.mse_loss, 8.2),  # the variance of 0 to 9
        (LABELS.float()[:, None], 1, F.l1_loss, 2.5),
        (LABELS.float()[:, None], 1, lambda output, y: (output - y).square().sum(), 64 * 8.2),
    ],
)
def test_the_constant_guess_is_the_best_one_under_the_users_loss(targets, outputs, loss, best):
    model = mlp(64, 32, outputs)
    trial = diagnose(model, loader(targets), loss=loss, optimizer=optim.Adam(model.parameters(), 1e-5)).trial
    assert np.mean(trial.constant_losses) == pytest.approx(best, rel=0.04)


def test_a_clear_success_ends_the_trial_early():
    model = mlp(64, 64, 10)
    diagnosis = diagnose(model, optimizer=optim.Adam(model.parameters(), 1e-2))
    assert (diagnosis.verdict, len(diagnosis.trial.losses), diagnosis.remedy_trials) == ("healthy", 12, ())
    assert "12 steps of training" in diagnosis.checked


@pytest.mark.parametrize(("lr", "code"), [(1.0, "lr_too_high"), (1e-6, "lr_too_low")])
def test_a_bad_rate_is_named_and_the_advised_one_trains(lr, code):
    model = mlp(64, 64, 64, 10)
    old = copy.deepcopy(model.state_dict())
    result = skipscope.repair(model, loader(), optimizer=optim.Adam(model.parameters(), lr), steps=200)
    assert (codes(result.before), result.applied) == ([code], False)
    assert f"{result.lr[0]:g}" in result.advice[1]
    torch.testing.assert_close(model.state_dict(), old, rtol=0, atol=0)
    assert train(model, optim.Adam(model.parameters(), result.lr[0]), loader(), 200)[-1] < 0.4


def test_bad_weights_are_named_and_repaired_for_the_optimiser():
    model = mlp(*[64] * 20, 10)
    optimizer = optim.SGD(model.parameters(), 0.01, 0.9)
    result = skipscope.repair(model, loader(), optimizer=optimizer, steps=200)
    assert codes(result.before) == ["collapse"]
    assert result.before.remedy_trials[-1].new_weights
    assert (result.applied, result.after.trial.verdict) == (True, "healthy")
    twin, (advised,) = copy.deepcopy(model), result.lr or (0.01,)
    assert train(twin, optim.SGD(twin.parameters(), advised, 0.9), loader(), 200)[-1] < 0.4
    assert train(model, optimizer, loader(), 200)[-1] < 0.4


def test_a_low_rate_may_do_for_a_long_run():
    model = mlp(64, 64, 10)
    optimizer = optim.Adam(model.parameters(), 1e-4)
    assert codes(diagnose(model, optimizer=optimizer, steps=40)) == ["lr_too_low"]
    assert not codes(diagnose(model, optimizer=optimizer, steps=10_000))


def test_a_warm_up_is_followed_to_its_peak():
    model = mlp(64, 64, 10)
    optimizer = optim.Adam(model.parameters(), 3e-3)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 500, 1))
    diagnosis = diagnose(model, optimizer=optimizer, scheduler=scheduler, steps=5000)
    assert (diagnosis.verdict, diagnosis.trial.lr) == ("healthy", (3e-3,))
    (finding,) = diagnose(model, optimizer=optimizer).findings
    assert (finding.code, finding.severity, "scheduler=" in finding.remedy) == ("lr_too_low", "at_risk", True)


def test_a_schedule_for_epochs_is_named():
    model = mlp(64, 64, 10)
    optimizer = optim.Adam(model.parameters(), 3e-3)
    scheduler = lr_scheduler.StepLR(optimizer, 5)
    (finding,) = diagnose(model, optimizer=optimizer, scheduler=scheduler, steps=2000).findings
    assert (finding.code, "counts epochs" in finding.remedy) == ("lr_too_low", True)


def test_two_optimisers_share_a_model():
    model = mlp(64, 64, 10)
    optimizers = [optim.Adam(model[0].parameters(), 3e-3), optim.SGD(model[2].parameters(), 0.1)]
    assert not codes(diagnose(model, optimizer=optimizers))
    assert codes(diagnose(model, optimizer=optimizers[:1])) == ["not_updated"]


def test_an_optimiser_that_needs_a_closure_gets_one():
    model = mlp(64, 16, 10)
    optimizer = optim.LBFGS(model.parameters(), 0.1, max_iter=2)
    trial = diagnose(model, IMAGES[:128], labels=LABELS[:128], optimizer=optimizer).trial
    assert trial.losses[-1] < trial.losses[0] / 2


def test_a_rate_that_is_a_tensor_stays_one():
    class Strict(optim.Adam):
        def step(self, closure=None):
            assert all(isinstance(group["lr"], torch.Tensor) for group in self.param_groups)
            return super().step(closure)

    model, rate = mlp(64, 64, 10), torch.tensor(2**-8)
    optimizer = Strict(model.parameters(), rate)
    expected = diagnose(model, optimizer=optim.Adam(model.parameters(), 2**-8)).trial.losses
    assert diagnose(model, optimizer=optimizer).trial.losses == pytest.approx(expected, rel=1e-4)
    assert skipscope.find_lr(model, loader(), optimizer=optimizer).lr
    assert optimizer.param_groups[0]["lr"] is rate and rate == 2**-8


def test_the_trial_runs_the_users_hooks_on_accumulated_gradients():
    model = mlp(64, 64, 10)
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda each: each.grad.mul_(1e-3) is None or None)
    optimizer = optim.SGD(model.parameters(), 100)
    trial = diagnose(model, loss=F.cross_entropy, optimizer=optimizer).trial
    assert list(trial.losses) == train(model, optimizer, loader(), len(trial.losses))


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.modes = nn.Parameter(torch.randn(33, 33, dtype=torch.cfloat) / 8)

    def forward(self, x):
        return torch.relu(x + torch.fft.irfft(torch.fft.rfft(x) @ self.modes))


def test_complex_weights_are_diagnosed_and_tried():
    model = nn.Sequential(nn.Linear(64, 64), Spectral(), Spectral(), nn.Linear(64, 10))
    assert skipscope.diagnose(model, IMAGES[:32], predict=False).verdict == "healthy"
    optimizer = optim.Adam(model.parameters(), 3e-3)
    found = diagnose(model, optimizer=optimizer)
    assert found.verdict == "healthy" and 0.01 < found.trial.updates["1.modes"] < 1
    assert 1e-3 <= skipscope.find_lr(model, loader(), optimizer=optimizer).lr <= 0.1
    assert diagnose(model, optimizer=optim.Adam(model.parameters(), 1e-8)).findings[0].code == "lr_too_low"


def test_a_loss_that_fails_only_once_the_model_is_confident_is_named():
    def loss(logits, labels):
        return -(F.one_hot(labels, 10) * (30 * logits).softmax(1).log()).sum(1).mean()

    model = mlp(64, 64, 10)
    finding = diagnose(model, loss=loss, optimizer=optim.Adam(model.parameters(), 3e-2)).findings[0]
    assert finding.code in ("overflow", "exploding_gradients")
    assert "the log in the loss" in finding.message


def test_a_signal_that_the_steps_blow_up_behind_a_bounded_loss_is_blamed_on_the_rate():
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(120)), nn.Tanh(), nn.Linear(64, 10))
    for layer in model[:120]:
        nn.init.eye_(layer.weight)
    assert codes(diagnose(model, optimizer=optim.Adam(model.parameters(), 0.03))) == ["lr_too_high"]


def test_a_later_batch_is_named_with_its_example():
    images = IMAGES.clone()
    images[64 * 20 + 7, 3] = math.nan
    (finding,) = diagnose(mlp(64, 10), DataLoader(TensorDataset(images, LABELS), 64)).findings
    assert finding.code == "bad_data"
    assert "batch 20" in finding.message
    assert "example 7" in finding.message


def test_a_healthy_report_says_what_was_not_checked():
    model = mlp(64, 64, 10)
    bare = diagnose(model, IMAGES[:32])
    assert all(word in bare.unchecked[0] for word in ("loss=", "optimizer=", "DataLoader"))
    full = diagnose(model, loss=F.cross_entropy, optimizer=optim.Adam(model.parameters()))
    assert {"the loss", "the optimiser", "28 batches"} <= set(full.checked) - set(bare.checked)
    assert not any("optimizer=" in sentence for sentence in full.unchecked)


def test_an_optimiser_for_another_model_is_named():
    (finding,) = diagnose(mlp(64, 10), optimizer=optim.Adam(mlp(64, 10).parameters())).findings
    assert (finding.code, finding.severity, "another model" in finding.message) == (
        "not_updated",
        "failing",
        True,
    )


def test_a_loss_that_raises_halfway_leaves_everything_as_it_was():
    model = mlp(64, 10)
    old, optimizer = copy.deepcopy(model.state_dict()), optim.Adam(model.parameters())

    def loss(output, labels):
        if len(optimizer.state):
            raise KeyError("weights")
        return F.cross_entropy(output, labels)

    with pytest.raises(skipscope.InputError, match="The loss failed: KeyError"):
        diagnose(model, loss=loss, optimizer=optimizer)
    assert not optimizer.state
    torch.testing.assert_close(model.state_dict(), old, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": DataLoader([])}, "yields no batch"),
        ({"inputs": IMAGES[:32]}, "needs a loss"),
        ({"optimizer": optim.Adam}, "already built"),
        ({"optimizer": None, "clip": 1.0}, "Pass optimizer="),
        ({"steps": 0}, "whole number"),
        ({"clip": -1}, "above 0"),
        ({"scheduler": object()}, "steps="),
        ({"scheduler": object(), "steps": 10}, "The scheduler failed"),
    ],
)
def test_bad_arguments_get_a_message(options, message):
    model = mlp(64, 10)
    with pytest.raises(skipscope.InputError, match=message):
        diagnose(model, **{"optimizer": optim.Adam(model.parameters()), **options})


def test_the_generators_of_a_batch_sampler_and_a_data_set_are_left_alone():
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            return IMAGES[index] + 0.01 * self.noise.normal(), LABELS[index]

    data, order = Noisy(IMAGES), torch.Generator()
    data.noise = np.random.default_rng(0)
    sampler = BatchSampler(RandomSampler(range(256), generator=order), 32, drop_last=False)
    diagnose(mlp(64, 10), DataLoader(Subset(data, range(256)), batch_sampler=sampler))
    assert torch.equal(order.get_state(), torch.Generator().get_state())
    assert data.noise.normal() == np.random.default_rng(0).normal()


NAMES = [f"digit {each}" for each in LABELS.tolist()]


@pytest.mark.parametrize(
    ("items", "loss"),
    [
        (list(zip(IMAGES, NAMES, strict=True)), None),
        (
            list(zip(IMAGES, NAMES, strict=True)),
            lambda output, names: F.cross_entropy(
                output, torch.tensor([int(name.split()[1]) for name in names])
            ),
        ),
        ([{"input": x, "target": y} for x, y in zip(IMAGES, LABELS, strict=True)], None),
        (
            TensorDataset(IMAGES, LABELS, torch.ones(len(LABELS))),
            lambda output, both: (both[1] * F.cross_entropy(output, both[0], reduction="none")).mean(),
        ),
        (TensorDataset(IMAGES, LABELS.to(torch.uint16)), lambda output, y: F.cross_entropy(output, y.long())),
    ],
    ids=["names", "names for the loss", "dicts", "weights", "unsigned"],
)
def test_targets_come_in_many_forms(items, loss):
    model = mlp(64, 64, 10)
    optimizer = optim.Adam(model.parameters(), 1e-2)
    diagnosis = diagnose(model, DataLoader(items, 16), loss=loss, optimizer=optimizer, steps=np.int64(500))
    assert diagnosis.trial.verdict == "healthy"
    assert np.mean(diagnosis.trial.losses[-4:]) < 1.6


def test_a_long_run_may_start_far_above_the_constant_guess():
    model, targets = mlp(64, 32, 1), 5 + IMAGES[:, 20:22].mean(1, keepdim=True)
    diagnosis = diagnose(model, loader(targets), optimizer=optim.Adam(model.parameters()), steps=3000)
    assert (diagnosis.verdict, diagnosis.trial.verdict, diagnosis.findings) == (None, None, ())
    assert any("cannot tell" in sentence for sentence in diagnosis.unchecked)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("training", [False, True])
def test_a_scripted_model_keeps_its_mode(training):
    model = torch.jit.script(nn.Sequential(nn.Linear(64, 32), nn.Dropout(0.1), nn.Linear(32, 10)))
    diagnose(model.train(training), optimizer=optim.Adam(model.parameters()))
    assert {module.training for module in model.modules()} == {training}

"""An optimiser is judged by the steps that it makes, over the length that its run has."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import skipscope
from tests.watching.loops import batch, codes, loss_of, usual, watched


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))


class OwnRate(optim.Optimizer):
    """Its steps have the size that a function of their number gives, whatever `lr` says."""

    def __init__(self, weights, size, lr=1.0):
        super().__init__(weights, {"lr": lr, "count": 0})
        self.size = size

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["count"] += 1
        for each in group["params"]:
            each -= self.size(group["count"]) * each.grad.sign()


def train(build, steps=70, schedule=None):
    model = network()
    optimizer = build(model.parameters())
    scheduler = schedule and schedule(optimizer)
    for step in range(steps):
        usual(model, optimizer, step)
        if scheduler:
            scheduler.step()


def diagnosed(build, schedule=None):
    model = network()
    optimizer, loader = build(model.parameters()), DataLoader(TensorDataset(*batch(1200)), 32)
    options = {"scheduler": schedule(optimizer), "steps": 200} if schedule else {}
    return skipscope.diagnose(model, loader, optimizer=optimizer, predict=False, **options)


@pytest.mark.parametrize(
    "build, expected",
    [
        (partial(optim.RAdam, lr=3e-4), []),
        (partial(OwnRate, size=lambda count: 1e-6), []),
        (partial(OwnRate, size=lambda count: 1e-6 * count, lr=None), []),
        (partial(optim.RAdam, lr=1e-7), ["lr_too_low"]),
        (partial(OwnRate, size=lambda count: 1e-6, lr=1e-6), ["lr_too_low"]),
        (partial(OwnRate, size=lambda count: min(1e-6 * 4**count, 1)), ["lr_too_high"]),
    ],
    ids=[
        "warms up",
        "still estimates",
        "has no rate",
        "warms up to little",
        "low rate",
        "estimates too much",
    ],
)
def test_the_rate_is_not_judged_while_the_optimiser_holds_its_steps_back(build, expected):
    for result in (watched(lambda: train(build), steps=36), diagnosed(build)):
        assert codes(result) == expected and result.verdict != "healthy"


def test_steps_that_stay_tiny_are_not_blamed_on_a_rate_of_1():
    (finding,) = watched(lambda: train(partial(OwnRate, size=lambda count: 1e-6))).findings
    assert finding.code == "lr_too_low" and "its own steps" in finding.message


@pytest.mark.parametrize(
    "schedule, length",
    [
        (partial(lr_scheduler.CosineAnnealingLR, T_max=300), "300 steps"),
        (partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 0.999**step), "1,000 steps"),
    ],
)
def test_the_length_of_a_run_is_that_of_its_schedule(schedule, length):
    (finding,) = watched(lambda: train(partial(optim.Adam, lr=1e-7), 40, schedule), steps=36).findings
    assert f"a run of {length}" in finding.message


def test_a_warm_up_does_not_excuse_steps_that_wreck_the_weights():
    schedule = partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: step / 100)
    assert codes(watched(lambda: train(partial(optim.AdamW, lr=300), 3, schedule))) == ["lr_too_high"]


def test_the_trial_has_the_momentum_that_goes_with_the_peak_rate():
    momenta = set()

    def schedule(optimizer):
        optimizer.register_step_pre_hook(lambda *_: momenta.add(optimizer.param_groups[0]["momentum"]))
        return lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=200)

    assert diagnosed(partial(optim.SGD, momentum=0.9), schedule).verdict == "healthy" and momenta == {0.85}


@pytest.mark.parametrize("in_epochs", [False, True])
def test_a_scheduler_of_timm_is_followed(in_epochs):
    kind = pytest.importorskip("timm.scheduler").CosineLRScheduler
    lengths = {"t_initial": 6, "warmup_t": 1} if in_epochs else {"t_initial": 200, "warmup_t": 38}
    schedule = partial(kind, warmup_lr_init=1e-6, t_in_epochs=in_epochs, **lengths)
    found = diagnosed(partial(optim.Adam, lr=0.02), schedule)
    assert found.verdict == "healthy" and found.trial.lr[0] > 0.015


def test_the_optimiser_inside_accelerates_wrapper_is_tried():
    accelerate = pytest.importorskip("accelerate")
    accelerate.Accelerator(cpu=True)
    wrap = partial(accelerate.optimizer.AcceleratedOptimizer, scaler=torch.amp.GradScaler("cpu"))
    assert diagnosed(lambda weights: wrap(optim.Adam(weights, 0.02))).verdict == "healthy"


def test_a_scaler_is_followed_through_a_division_and_a_fused_step():
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=2.0**22)
    optimizer = optim.Adam(model.parameters(), 0.02, fused=True)
    with skipscope.watch() as run:
        for _ in range(30):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model)
            (scaler.scale(loss) / 2).backward()
            scaler.step(optimizer)
            scaler.update()
    (watched_model,) = run.report.models
    assert watched_model.steps == optimizer.state[model[0].weight]["step"] < 30
    assert run.verdict == "healthy" and watched_model.losses[0][1] < 2


def test_a_gradient_of_zeros_is_neither_stale_nor_cleared():
    table = nn.Embedding(8, 4, sparse=True)
    optimizer = optim.SparseAdam(table.parameters(), 0.1)
    with skipscope.watch() as run:
        for _ in range(6):
            optimizer.zero_grad(set_to_none=False)
            for weight in (0, 1):
                ids = torch.randint(8, (32,))
                (weight * F.cross_entropy(table(ids), ids % 4)).backward()
            optimizer.step()
    assert not {"stale_gradients", "not_updated"} & set(codes(run))

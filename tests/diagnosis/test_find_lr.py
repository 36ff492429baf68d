"""The advice on the learning rate, against whole runs. `python -m benchmarks.rates` has the sweeps."""

import copy
import math
import random
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from torch import nn, optim
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, TensorDataset

import skipscope
from benchmarks.kernel_networks import Apply
from benchmarks.pairs.networks import mlp

IMAGES, LABELS = map(torch.tensor, load_digits(return_X_y=True))
IMAGES = ((IMAGES - IMAGES.mean()) / IMAGES.std()).float()


def loader(inputs=IMAGES, targets=LABELS, **options):
    return DataLoader(TensorDataset(inputs, targets), 32, drop_last=True, **options)


def find(model, optimizer=optim.Adam, data=None, **options):
    built = optimizer if isinstance(optimizer, optim.Optimizer) else optimizer(model.parameters(), 1e-3)
    return skipscope.find_lr(model, data or loader(), optimizer=built, **{"steps": 112} | options)


def whole_run(model, optimizer, lr, found):
    """As the manual has it. Returns the loss on all the data."""
    model = copy.deepcopy(model)
    optimizer = optimizer(model.parameters(), lr)
    scheduler = LambdaLR(optimizer, found.schedule)
    for inputs, targets in [*loader()] * 2:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        scheduler.step()
    assert scheduler.get_last_lr() == [0]
    return F.cross_entropy(model(IMAGES), LABELS).nan_to_num(math.inf).item()


@pytest.mark.parametrize("optimizer", [optim.SGD, optim.Adam, optim.Adagrad, optim.RMSprop])
def test_the_advice_is_near_the_best_rate_of_a_sweep(optimizer):
    model = mlp(64, 32, 32, 32, 10)
    found = find(model, optimizer)
    best = min(whole_run(model, optimizer, 10 ** (index / 2), found) for index in range(-7, 2))
    regret = math.log(whole_run(model, optimizer, found.lr, found) / best) / math.log(math.log(10) / best)
    assert regret < 0.15 and found.low <= found.lr <= found.high and found.diagnosis is None


@given(st.floats(-3, 3))
@settings(max_examples=4, deadline=None, derandomize=True)
def test_gradient_descent_on_a_quadratic_gets_a_rate_near_its_limit_of_stability(power):
    inputs = 10**power * torch.randn(1600, 16)
    sharpness = 2 * torch.linalg.eigvalsh(inputs.T @ inputs / len(inputs))[-1].item()
    data = loader(inputs, inputs @ torch.randn(16, 1) + 10**power * torch.randn(1600, 1))
    found = find(nn.Linear(16, 1, bias=False), optim.SGD, data, loss=F.mse_loss)
    assert 0.03 * 2 / sharpness < found.lr < 2 / sharpness


@pytest.mark.parametrize(
    "optimizer",
    [
        optim.AdamW,
        optim.NAdam,
        optim.RAdam,
        optim.Adamax,
        optim.Adadelta,
        optim.ASGD,
        optim.Adafactor,
    ],
)
def test_it_takes_any_optimiser(optimizer):
    model = mlp(64, 32, 10)
    found = find(model, optimizer)
    assert whole_run(model, optimizer, found.lr, found) < 0.5


def test_the_advice_keeps_a_margin_from_a_blow_up_that_the_loss_does_not_foretell():
    def brittle(x, layer):
        return layer(x) * (1 + (layer.weight.detach().norm() - 3.5).relu()) ** 400

    model = Apply(brittle, nn.Linear(64, 10))
    found = find(model)
    assert "blew up with no warning" in found.reason and found.high == found.lr
    assert whole_run(model, optim.Adam, found.lr, found) < 1
    assert whole_run(model, optim.Adam, 3 * found.lr, found) > 100


def test_it_keeps_the_ratios_of_the_groups_and_ignores_their_scale():
    model, answers = mlp(64, 32, 10), []
    for scale in (1e-9, 1e3):
        groups = [{"params": model[0].parameters(), "lr": scale}, {"params": model[2].parameters()}]
        answers.append(find(model, optim.Adam(groups, 10 * scale)))
    first, second = answers
    assert first.group_lrs == second.group_lrs == pytest.approx((first.lr, 10 * first.lr))


def test_a_warm_up_that_has_set_the_rates_to_zero_does_not_matter():
    model = mlp(64, 32, 10)
    optimizer = optim.Adam(model.parameters(), 1e-3)
    LambdaLR(optimizer, lambda step: step / 100)
    assert find(model, optimizer).lr == find(model).lr


def test_a_longer_run_gets_a_lower_rate_and_a_bounded_warm_up():
    model = mlp(64, 32, 10)
    short, long = (find(model, steps=steps) for steps in (400, 4_000_000))
    assert long.lr == pytest.approx(short.lr / 10, rel=0.15) and (short.warmup, long.warmup) == (80, 2000)


@pytest.mark.parametrize("steps", [1, 10])
def test_a_run_may_be_shorter_than_the_short_runs(steps):
    found = find(mlp(64, 32, 10), steps=steps)
    assert found.lr and found.diagnosis is None and found.warmup < found.steps == steps


def test_a_constant_added_to_the_loss_does_not_matter():
    def likelihood(output, targets):
        return F.gaussian_nll_loss(output[:, :1], targets, output[:, 1:].exp())

    model, targets = mlp(64, 48, 2), IMAGES @ torch.randn(64, 1)
    data = loader(IMAGES, 0.3 * (targets - targets.mean()) / targets.std())
    first = likelihood(model(IMAGES[:32]), next(iter(data))[1]).item()
    at_zero, at_two = (
        find(model, data=data, loss=lambda *pair, start=start: likelihood(*pair) - first + start).lr
        for start in (0, 2)
    )
    assert 1 / 3 < at_zero / at_two < 3


def test_it_says_that_trained_weights_have_little_to_gain():
    model = mlp(64, 32, 10)
    optimizer = optim.Adam(model.parameters(), 0.02)
    for _ in range(300):
        optimizer.zero_grad()
        F.cross_entropy(model(IMAGES), LABELS).backward()
        optimizer.step()
    assert "look trained" in find(model).notes[0]


def test_it_is_repeatable_shows_progress_and_leaves_no_trace():
    model = nn.Sequential(
        nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 10)
    )
    optimizer, steps, shown = optim.AdamW(model.parameters()), [], []
    F.cross_entropy(model(IMAGES), LABELS).backward()
    optimizer.step()
    optimizer.register_step_post_hook(lambda *_: shown.append(None))

    def state():
        gradients = [each.grad for each in model.parameters()]
        return copy.deepcopy(
            [model.state_dict(), optimizer.state_dict()["state"], gradients, torch.get_rng_state()]
        )

    before, python, groups = state(), random.getstate(), copy.deepcopy(optimizer.state_dict()["param_groups"])
    first = find(model, optimizer, loader(shuffle=True), progress=lambda *each: steps.append(each))
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert random.getstate() == python and optimizer.state_dict()["param_groups"] == groups
    done = [each[1] for each in steps]
    assert done == sorted(done) and len(done) > 100 and done[-1] == steps[-1][2] <= 200
    torch.manual_seed(1)
    assert find(model, optimizer, loader(shuffle=True)).to_json() == first.to_json()


def test_it_takes_at_most_200_steps(monkeypatch):
    counted, step = [], optim.SGD.step
    monkeypatch.setattr(optim.SGD, "step", lambda self: counted.append(step(self)))
    model = mlp(64, *[32] * 30, 10)
    assert find(model, optim.SGD).lr is None and 100 < len(counted) <= 200


def test_where_no_rate_learns_it_gives_the_diagnosis():
    found = find(mlp(64, *[32] * 30, 10), steps=400)
    assert found.lr is found.low is found.high is None and found.diagnosis.verdict == "failing"
    assert "repair" in found.diagnosis.findings[0].remedy
    assert "none advised" in found.summary() and found.diagnosis.findings[0].layer in found.to_html()


@pytest.mark.parametrize("fault, code", [("frozen", "not_updated"), ("NaN", "bad_data")])
def test_a_set_up_that_cannot_train_is_diagnosed(fault, code):
    model, inputs = mlp(64, 32, 10).requires_grad_(fault != "frozen"), IMAGES.clone()
    inputs[100, 3] = math.nan if fault == "NaN" else 0
    found = find(model, data=loader(inputs))
    assert found.lr is None and found.diagnosis.findings[0].code == code
    assert found.summary() and found.to_html() and found.plot().axes


def test_a_batch_norm_that_was_left_in_eval_mode_is_searched_as_in_training():
    model = nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))
    assert find(model.train()).trials == find(model.eval()).trials and not model[1].training


def test_it_says_what_it_lacks():
    model = mlp(64, 32, 10)
    with pytest.raises(skipscope.InputError, match="needs the optimiser"):
        skipscope.find_lr(model, loader(), optimizer=None)
    with pytest.raises(skipscope.InputError, match="needs a loss"):
        skipscope.find_lr(model, IMAGES[:32], optimizer=optim.Adam(model.parameters()))
    with pytest.raises(skipscope.ModelError, match=r"DataLoader\(batches"):
        skipscope.find_lr(model, [(IMAGES[:8], LABELS[:8])] * 3, optimizer=optim.Adam(model.parameters()))
    found = skipscope.find_lr(
        model, IMAGES[:32], labels=LABELS[:32], optimizer=optim.Adam(model.parameters())
    )
    assert "one batch" in found.summary(full=True) and "1,000 steps" in found.notes[-1]


def test_the_result_is_saved_and_read_back(tmp_path):
    found = find(mlp(64, 32, 10))
    for name in ("lr.json", "lr.html", "lr.png", "lr.txt"):
        found.save(tmp_path / name)
    assert skipscope.load_report(tmp_path / "lr.json") == found
    assert all(f"{found.lr:g}" in (tmp_path / name).read_text() for name in ("lr.html", "lr.txt"))


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_repair_says_which_rate_suits_its_weights(dry_run):
    model = mlp(64, *[32] * 30, 10)
    twin = copy.deepcopy(model)
    skipscope.repair(twin, loader())
    result = skipscope.repair(
        model, loader(), optimizer=optim.Adam(model.parameters(), 0.03), steps=112, dry_run=dry_run
    )
    assert result.changes and result.applied != dry_run and result.lr[0] < 0.01
    assert whole_run(twin, optim.Adam, result.lr[0], find(twin)) < 0.5


def default_mlp(seed, activation, *widths):
    torch.manual_seed(seed)
    hidden = [each for pair in pairwise((64, *widths)) for each in (nn.Linear(*pair), activation())]
    return nn.Sequential(*hidden, nn.Linear(widths[-1], 10))


def long_run_with_momentum(model, size):
    """The advice, and the loss after 1,000 steps that follow it."""
    optimizer = optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    batches = DataLoader(TensorDataset(IMAGES, LABELS), size, shuffle=True)
    found = skipscope.find_lr(model, batches, optimizer=optimizer, steps=1000)
    for step, rows in enumerate(torch.randint(len(IMAGES), (1000, size))):
        optimizer.param_groups[0]["lr"] = found.lr * found.schedule(step)
        optimizer.zero_grad()
        F.cross_entropy(model(IMAGES[rows]), LABELS[rows]).backward()
        optimizer.step()
    return found, F.cross_entropy(model(IMAGES), LABELS)


@pytest.mark.parametrize("size", [4, 16])
def test_sgd_with_momentum_survives_a_long_run_on_small_batches(size):
    found, loss = long_run_with_momentum(default_mlp(0, nn.ReLU, 64, 64), size)
    assert f"small batches, so the rate is multiplied by {(size / 64) ** 0.5:g}." in found.reason
    assert loss < 0.1


@pytest.mark.parametrize(
    "network, size, comparison",
    [((2, nn.GELU, *[48] * 4), 8, "cannot be ranked"), ((101, nn.ReLU, *[96] * 5), 32, "did best")],
    ids=["no run leaves it", "only the fastest runs leave it"],
)
def test_a_rate_that_is_stable_only_on_a_plateau_is_not_advised(network, size, comparison):
    found, loss = long_run_with_momentum(default_mlp(*network), size)
    assert loss < 0.3 and found.high == found.lr
    assert comparison in found.reason and "plateau" in found.reason


def test_runs_that_show_no_way_off_a_plateau_get_no_rate():
    model = default_mlp(0, nn.GELU, *[48] * 12)
    found = find(model, optim.SGD(model.parameters(), 1e-3, momentum=0.9), steps=1000)
    assert found.lr is None and "cannot be ranked" in found.reason and found.diagnosis.findings

"""The check of the recipe before the first step."""

import copy

import pytest
import torch
from torch import nn

import skipscope
from skipscope.report.wording import rate_flag
from skipscope.runs.recipe import Recipe
from skipscope.training import initial_diagnosis, linear_probe, trainer
from skipscope.training.optimizers import build_optimizers

STEPS_66 = {"epochs": 6, "batch_size": 8, "validation": 0.02, "snapshots": 0}


def network():
    hidden = nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 16), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(16, 3))


def train(model, data, **settings):
    said = []
    return skipscope.train(model, data, notify=said.append, **STEPS_66 | settings), "\n".join(said)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "adam", "label_smoothing": 0.1, "precision": "bfloat16"},
        {"optimizer": "muon", "clip": 0.5, "schedule": "cosine"},
        {"optimizer": "adamw", "lr": 5.0},
        {"optimizer": "sgd", "head_only": True},
    ],
)
def test_the_trial_does_not_change_the_run(settings, blobs, monkeypatch):
    monkeypatch.setattr(linear_probe, "MOST_CACHED", 0)  # with cached features, so small a set has no trial
    checked = network().eval()
    unchecked = copy.deepcopy(checked)
    run, _ = train(checked, blobs, **settings)
    assert max(run.diagnosis.trial.lr) == run.recipe.lr
    assert ("0.weight" in run.diagnosis.trial.updates) != run.recipe.head_only
    monkeypatch.setattr(trainer, "diagnose_before_training", lambda *_, **__: (None, [], None))
    train(unchecked, blobs, **settings)
    torch.testing.assert_close(checked.state_dict(), unchecked.state_dict(), rtol=0, atol=0)
    assert not checked.training


def test_the_trial_takes_the_steps_that_the_run_takes(blobs):
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3), nn.Softmax(1))
    settings = {"label_smoothing": 0.2, "clip": 0.1, "optimizer": "sgd", "schedule": "constant"}
    run, _ = train(model, blobs, **settings)
    steps = run.history[0]["step"]
    assert sum(run.diagnosis.trial.losses[:steps]) / steps == pytest.approx(
        run.history[0]["train_loss"], rel=1e-5
    )
    assert "loss_mismatch" not in [finding.code for finding in run.diagnosis.findings]


@pytest.mark.parametrize("repair", [False, True])
def test_a_bad_rate_is_a_fault_of_the_set_up_and_gets_a_flag(repair):
    run, said = train("mlp-3", "digits", epochs=2, batch_size=32, lr=3, repair=repair, options={"width": 32})
    assert "Warning: the set-up is failing before training.\nThe learning rate of 3 is too high" in said
    assert "Fix: Start again with --lr 0.0" in said
    assert "repair=True" not in said
    assert "training loop" not in str(run.diagnosis.unchecked)


@pytest.mark.parametrize(
    ("settings", "why"),
    [({"epochs": 1}, "the run's 10 steps"), ({"batch_size": 4, "epochs": 3}, "fewer than 8")],
)
def test_a_short_run_or_a_tiny_batch_gets_no_trial(settings, why, blobs):
    run, _ = train(network(), blobs, **settings)
    assert run.diagnosis.trial is None
    assert why in run.diagnosis.unchecked[0]


def test_the_rates_of_several_groups_are_advised_as_one_flag():
    assert rate_flag((0.003, 0.003), (0.3, 0.3)) == 0.003
    assert rate_flag((0.001, 3.0), (0.1, 3.0)) == 0.03


def test_a_trial_that_fails_does_not_stop_the_run(blobs, monkeypatch):
    def out_of_memory(*_):
        raise MemoryError("no room")

    monkeypatch.setattr(initial_diagnosis, "build_optimizers", out_of_memory)
    run, said = train(network(), blobs)
    assert "could not be tried" in said and "no room" in said
    assert (run.diagnosis.verdict, len(run.history)) == ("healthy", 6)


def test_adam_is_the_plain_one(blobs):
    (optimizer,) = build_optimizers(network(), Recipe(optimizer="adam"))
    assert (type(optimizer), optimizer.defaults["betas"]) == (torch.optim.Adam, (0.9, 0.999))
    assert train(network(), blobs, optimizer="adam", epochs=1)[0].recipe.weight_decay == 0

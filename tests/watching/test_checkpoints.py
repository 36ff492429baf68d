"""Loads that lose their weights, resumed runs that lose their state, and their sound look-alikes."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedules

from tests.watching.loops import codes, loss_of, step, watched

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of", "ignore:Seems like")


def classifier(body="body", classes=4):
    layers = [each for size in (8, 32, 32) for each in (nn.Linear(size, 32), nn.ReLU())]
    return nn.Sequential(OrderedDict({body: nn.Sequential(*layers), "head": nn.Linear(32, classes)}))


def prefixed(state, prefix):
    return {prefix + key: each for key, each in state.items()}


def reset(*modules):
    for each in (layer for module in modules for layer in module.modules() if isinstance(layer, nn.Linear)):
        each.reset_parameters()


def load(model, state):
    model.load_state_dict(state, strict=False)


def prune(model):
    for each in model.parameters():
        each.data *= each.abs() > each.abs().median()


LOST = {
    "a wrapper's prefix": lambda model, saved: load(model, prefixed(saved, "_orig_mod.")),
    "the whole checkpoint": lambda model, saved: load(model, {"model": saved, "epoch": 3}),
    "a part into the whole": lambda model, saved: load(model, classifier().body.state_dict()),
    "a renamed part": lambda model, saved: load(model, classifier("encoder").state_dict()),
    "a filter that keeps nothing": lambda model, saved: load(model, {}),
    "initialised again": lambda model, saved: (load(model, saved), reset(model)),
}
KEPT = {
    "a new head": lambda model, saved: load(model, {k: v for k, v in saved.items() if "head" not in k}),
    "only a head": lambda model, saved: load(model, prefixed(model.head.state_dict(), "head.")),
    "a teacher beside it": lambda model, saved: load(model, saved | prefixed(saved, "teacher.")),
    "a prompt for another part": lambda model, saved: load(model, {"prompt": torch.ones(4, 8)}),
    "a lottery ticket": lambda model, saved: (load(model, saved), reset(model), prune(model)),
    "a second try": lambda model, saved: (load(model, prefixed(saved, "module.")), load(model, saved)),
    "a later checkpoint": lambda model, saved: (load(model, saved), load(model, classifier().state_dict())),
    "a head initialised again": lambda model, saved: (load(model, saved), reset(model.head)),
    "a baseline that is scored": lambda model, saved: (load(model, saved), loss_of(model), reset(model)),
    "pruned and widened": lambda model, saved: (load(model, saved), prune(model), model.double().float()),
    "a model that is not used": lambda model, saved: load(classifier(), prefixed(saved, "module.")),
}


@pytest.mark.parametrize("name", LOST | KEPT)
def test_loaded_weights_must_reach_the_model(name):
    def train():
        model = classifier()
        (LOST | KEPT)[name](model, classifier().state_dict())
        optimizer = optim.Adam(model.parameters(), 0.02)
        for _ in range(14):
            step(optimizer, loss_of(model))

    torch.manual_seed(0)
    run = watched(train)
    found = [each for each in run.report.models[0].findings if each.code == "weights_not_loaded"]
    assert [each.location.text for each in found] == ["model.load_state_dict(state, strict=False)"] * (
        name in LOST
    )
    assert not any("load" in each for each in run.report.unchecked)


SCHEDULES = {
    "steps": lambda optimizer, **given: schedules.MultiStepLR(optimizer, [2, 4, 5], 0.3, **given),
    "cosine": lambda optimizer, **given: schedules.CosineAnnealingLR(optimizer, 6, **given),
    "warm-up": lambda optimizer, **given: schedules.LambdaLR(
        optimizer, lambda at: min((at + 1) / 4, 1), **given
    ),
}


def both(optimizer, make, saved):
    scheduler = make(optimizer)
    optimizer.load_state_dict(saved[0])
    scheduler.load_state_dict(saved[1])
    return optimizer, scheduler


def only_optimizer(optimizer, make, saved):
    scheduler = make(optimizer)
    optimizer.load_state_dict(saved[0])
    return optimizer, scheduler


def catching_up(optimizer, make, saved):
    optimizer, scheduler = only_optimizer(optimizer, make, saved)
    for _ in range(saved[1]["last_epoch"]):
        scheduler.step()
    return optimizer, scheduler


def built_after(optimizer, make, saved):
    optimizer.load_state_dict(saved[0])
    return optimizer, make(optimizer, last_epoch=saved[1]["last_epoch"] - 1)


def with_own_rate(optimizer, make, saved):
    optimizer, scheduler = both(optimizer, make, saved)
    optimizer.param_groups[0]["lr"] /= 10
    return optimizer, scheduler


def with_own_rate_and_schedule(optimizer, make, saved):
    optimizer.load_state_dict(saved[0])
    optimizer.param_groups[0]["lr"] /= 10
    return optimizer, make(optimizer)


def second_stage(optimizer, make, saved):
    optimizer.load_state_dict(saved[0])
    optimizer = optim.SGD(optimizer.param_groups[0]["params"], 0.02)
    return optimizer, make(optimizer)


def replaced(optimizer, make, saved):
    optimizer.load_state_dict(saved[0])
    optimizer = optim.Adam(optimizer.param_groups[0]["params"], 0.02)
    return optimizer, make(optimizer)


@pytest.mark.parametrize(
    ("schedule", "epochs", "resume", "words"),
    [
        *((name, epochs, both, None) for name in SCHEDULES for epochs in (0, 1, 3)),
        ("steps", 4, with_own_rate, None),
        ("steps", 3, built_after, None),
        ("cosine", 0, with_own_rate_and_schedule, None),
        ("steps", 3, second_stage, None),
        ("warm-up", 4, catching_up, None),
        ("steps", 4, catching_up, "a second time"),
        ("steps", 4, built_after, "a second time"),
        ("cosine", 4, catching_up, "a second time"),
        ("warm-up", 2, only_optimizer, "started again"),
        ("warm-up", 5, only_optimizer, "started again"),
        ("steps", 3, replaced, "a new optimiser"),
    ],
)
def test_a_resumed_run_must_go_on_with_its_state(schedule, epochs, resume, words):
    torch.manual_seed(0)
    model, make = classifier(), SCHEDULES[schedule]
    scheduler = make(optimizer := optim.Adam(model.parameters(), 0.02))
    step(optimizer, loss_of(model))
    for _ in range(epochs):
        scheduler.step()
    saved = copy.deepcopy((optimizer.state_dict(), scheduler.state_dict()))

    def train():
        optimizer, scheduler = resume(optim.Adam(model.parameters(), 0.02), make, saved)
        for _ in range(2):
            for _ in range(7):
                step(optimizer, loss_of(model))
            scheduler.step()

    found = [each.message for each in watched(train).findings if each.code == "resume_mismatch"]
    assert [words in each for each in found] == [True] if words else not found, found


def test_a_target_network_may_be_loaded_at_every_step():
    def train():
        model, target = classifier(), classifier()
        optimizer = optim.Adam(model.parameters(), 0.02)
        for _ in range(40):
            target.load_state_dict(model.state_dict())
            step(optimizer, loss_of(model))

    assert codes(watched(train)) == []


def test_a_new_head_may_have_the_shapes_of_an_old_one():
    def train():
        old, model = (classifier() for _ in range(2))
        old.projector, model.top = (nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))) for _ in range(2))
        load(model, old.state_dict())
        loss_of(model)

    assert codes(watched(train)) == []

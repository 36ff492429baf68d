"""Clipping must come between the unscaling and the step, and must leave enough of the gradient."""

import pickle

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_

import skipscope
from tests.watching.loops import codes, from_seed, loss_of, mlp, watched


def loop(order, limit=1.0, kind=optim.SGD, rate=0.3):
    def train():
        model, scaler = mlp(4), torch.amp.GradScaler("cpu", enabled="scaled" in order)
        optimizer = kind(model.parameters(), rate)
        actions = {
            "backward": lambda: loss_of(model).backward(),
            "scaled": lambda: scaler.scale(loss_of(model)).backward(),
            "unscale": lambda: scaler.unscale_(optimizer),
            "clip": lambda: clip_grad_norm_(model.parameters(), limit),
            "step": lambda: (scaler.step(optimizer), scaler.update()),
        }
        for _ in range(40):
            optimizer.zero_grad()
            for each in order.split():
                actions[each]()
        return model

    return train


@pytest.mark.parametrize(
    ("train", "words"),
    [
        (loop("scaled clip step"), "factor"),
        (loop("scaled clip unscale step", kind=optim.Adam, rate=0.02), "factor"),
        (loop("backward step clip"), "no effect"),
        (loop("clip backward step"), "no effect"),
        (loop("backward clip step", 1e-4), "hardly move"),
    ],
)
def test_the_fault_is_named_at_its_line(train, words):
    torch.manual_seed(0)
    (found,) = watched(train).findings
    assert found.code == "clipping" and words in found.message and "clip_grad" in found.location.text


@pytest.mark.parametrize(
    "train",
    [
        loop("scaled unscale clip step"),
        loop("scaled clip step", 2.0**16),
        loop("backward clip backward clip step"),
        loop("backward step clip", torch.inf),
        loop("backward clip step clip"),
        loop("backward clip step", 1e-4, optim.Adam, 0.02),
    ],
)
def test_sound_clipping_is_healthy_and_unchanged(train):
    results = []
    run = watched(lambda: results.append(from_seed(train)))
    assert (run.verdict, codes(run)) == ("healthy", [])
    torch.testing.assert_close(results[0], from_seed(train), rtol=0, atol=0)


def test_each_of_two_optimisers_may_clip_just_before_its_own_step():
    def train():
        model = mlp(4)
        parts = [(each, optim.Adam(each.parameters(), 0.02)) for each in (model[0], model[-1])]
        for _ in range(40):
            model.zero_grad()
            loss_of(model).backward()
            for layer, optimizer in parts:
                clip_grad_norm_(layer.parameters(), 1.0)
                optimizer.step()

    assert codes(watched(train)) == []


def test_the_functions_that_clip_can_still_be_pickled():
    names = "clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"
    before = [pickle.dumps(getattr(nn.utils, each)) for each in names]
    with skipscope.watch():
        assert [pickle.dumps(getattr(nn.utils, each)) for each in names] == before

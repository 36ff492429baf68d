"""A call in train mode that trains nothing is a validation, unless the loop has another use for it."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.watching.loops import batch, codes, loss_of, repeated, usual, watched

HELD_OUT, WHOLE = (torch.randn(size, 8, generator=torch.Generator().manual_seed(size)) for size in (50, 64))


def train_on(model, optimizer, inputs, targets):
    optimizer.zero_grad()
    F.cross_entropy(model(inputs), targets).backward()
    optimizer.step()


def with_gradients(model, optimizer, step):
    usual(model, optimizer, step)
    if step % 4 == 3:
        model(HELD_OUT)


def after_every_step(model, optimizer, step):
    usual(model, optimizer, step)
    model(HELD_OUT)


def on_the_training_graph(model, optimizer, step):
    train_on(model, optimizer, WHOLE, WHOLE[:, :4].argmax(1))
    with torch.no_grad():
        model(WHOLE)


def after_the_last_step(model, optimizer, step):
    usual(model, optimizer, step)
    return step == 13 and torch.no_grad()(model.__call__)(HELD_OUT)


def refreshing_the_norms(model, optimizer, step):
    usual(model.train(), optimizer, step)
    if step % 4 == 3:
        with torch.no_grad():
            model(batch()[0])
            model.eval()(HELD_OUT)


def inside_a_wrapper(model, optimizer, step):
    usual(model.train(), optimizer, step)
    if step % 4 == 3:
        for layer in model:
            layer.eval()
        with torch.no_grad():
            model(HELD_OUT)


def own_targets_on_the_graph(model, optimizer, step):
    with torch.no_grad():
        own = model(WHOLE).softmax(1)
    train_on(model, optimizer, WHOLE, 0.1 * own + 0.9 * F.one_hot(WHOLE[:, :4].argmax(1)))


def self_conditioning(model, optimizer, step):
    inputs, labels = batch()
    if step % 4 == 3:
        with torch.no_grad():
            model(inputs)
    train_on(model, optimizer, inputs, labels)


def leaving_out_batches(model, optimizer, step):
    if step % 4 == 3:
        loss_of(model)
    usual(model, optimizer, step)


def varying_calls(model, optimizer, step):
    optimizer.zero_grad()
    first, *others = (loss_of(model) for _ in range(random.Random(step).choice([2, 2, 5])))
    sum(others).backward()
    first.backward()
    optimizer.step()


@pytest.mark.parametrize(
    "loop", [with_gradients, after_every_step, on_the_training_graph, after_the_last_step]
)
def test_a_validation_in_train_mode_is_found(loop):
    assert "eval_mismatch" in codes(watched(repeated(loop, 14)))


@pytest.mark.parametrize(
    "loop",
    [
        refreshing_the_norms,
        inside_a_wrapper,
        own_targets_on_the_graph,
        self_conditioning,
        leaving_out_batches,
        varying_calls,
    ],
)
def test_another_use_of_train_mode_is_left_alone(loop):
    assert "eval_mismatch" not in codes(watched(repeated(loop, 14)))

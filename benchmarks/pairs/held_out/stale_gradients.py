"""Gradients that are not cleared between steps."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.pairs.held_out.common import (
    adam,
    beat_net,
    concrete,
    fabric_net,
    fabrics,
    game_net,
    games,
    heartbeats,
    sgd,
    tank_net,
    tanks,
)
from benchmarks.pairs.loops import backward, every, validate
from benchmarks.pairs.networks import mlp, word_loss
from benchmarks.pairs.registry import case, classification, generation, regression


@case("stale_gradients")
def zero_grad_named_but_not_called(fixed):
    """The loop has `optimizer.zero_grad` without brackets."""

    def step(model, optimizer, batch):
        clear = optimizer.zero_grad
        if fixed:
            clear()
        loss = backward(model, batch, F.mse_loss)
        optimizer.step()
        average.update_parameters(model)
        return loss

    model = tank_net(cell=nn.RNN)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    return regression(tanks(), model, sgd(model, 0.02), 150, size=32, step=step)


@case("stale_gradients")
def scaler_update_taken_to_clear(fixed):
    """A loop with a `GradScaler` relies on its `update` to clear the gradients."""

    def step(model, optimizer, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if fixed:
            optimizer.zero_grad()
        return loss

    model, scaler = beat_net(), torch.amp.GradScaler("cpu", init_scale=1.0)
    return classification(heartbeats(), model, sgd(model), 200, size=32, step=step)


@case("stale_gradients")
def average_cleared_in_place_of_model(fixed):
    """The gradients of the averaged copy are cleared, and not those of the model."""

    def step(model, optimizer, batch):
        (model if fixed else average).zero_grad()
        loss = backward(model, batch)
        optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.lerp_(fast, 0.05)
        return loss

    model = fabric_net()
    average = copy.deepcopy(model)
    return classification(fabrics(), model, sgd(model), 160, size=32, step=step)


@case("stale_gradients")
def cleared_only_when_logging(fixed):
    """The call that clears the gradients has slipped into the block that validates now and then."""

    def step(model, optimizer, batch):
        loss = backward(model.train(), batch, word_loss)
        optimizer.step()
        if logs := logging_due():
            validate(model.eval(), [(x[:64], y[:64])], word_loss)
        if fixed or logs:
            optimizer.zero_grad()
        return loss

    (x, y), model, logging_due = games(), game_net(), every(100)
    return generation((x[64:], y[64:]), model, sgd(model, 0.3), 150, size=32, step=step)


@case("stale_gradients")
def body_optimizer_left_out_of_clearing(fixed):
    """The body gets an optimiser of its own, and the loop still clears only the head's."""

    def step(model, optimizer, batch):
        for each in (optimizer, body_optimizer) if fixed else (optimizer,):
            each.zero_grad()
        loss = backward(model, batch, F.mse_loss)
        body_optimizer.step()
        optimizer.step()
        return loss

    model = mlp(6, 32, 32, 1)
    body_optimizer = sgd(model[:-1])
    return regression(concrete(), model, adam(model[-1]), 250, size=32, step=step)

"""Inputs that are far too large, too small or off centre."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, Adamax, AdamW, lr_scheduler

from benchmarks.pairs.data import digits, motions, rings, split, standard, table, waves
from benchmarks.pairs.loops import backward
from benchmarks.pairs.networks import Net, mlp, sequence_lstm, small_cnn
from benchmarks.pairs.registry import Setup, accuracy, case, classification, r_squared


@case("input_scale", "target_scale", fitted=True, reported=True)
def unscaled_inputs_and_targets(fixed):
    """A regression is given inputs in the thousands and targets in the billions."""
    x = 4000 * torch.rand(1408, 1)
    batches, test = split(standard(x), standard(x**3)) if fixed else split(x, x**3)
    model = mlp(1, 50, 1)
    return Setup(model, Adam(model.parameters(), 1e-3), batches, F.mse_loss, 400, r_squared(test, 0.9))


@case("input_scale", fitted=True)
def pixels_not_divided(fixed):
    """Twelve-bit pixels, from 0 to 4,095, go straight into a network that SGD trains."""
    x, y = digits(1, 8, 8)
    pixels = (x - x.min()) / (x.max() - x.min())
    batches, test = split(pixels if fixed else 4095 * pixels, y)
    model = small_cnn()
    return Setup(model, SGD(model.parameters(), 0.05, 0.9), batches, F.cross_entropy, 250, accuracy(test))


@case("input_scale", fitted=True)
def one_column_in_dollars(fixed):
    """One column of a table is an income in dollars, and hides the other seven."""
    x, y = table()
    if not fixed:
        x[:, 5] = 50_000 + 15_000 * x[:, 5]
    batches, test = split(x, y)
    model = mlp(8, 64, 64, 1, activation=nn.LeakyReLU)
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, nn.HuberLoss(), 300, r_squared(test))


@case("input_scale", fitted=True)
def signal_in_volts(fixed):
    """A signal of some microvolts is given in volts, so the biases hide it."""
    series = waves(24)
    fast = (series.diff().std(1) > 1.2).long()
    batches, test = split(series[:, None] * (1 if fixed else 1e-6), fast)
    body = [nn.Conv1d(1, 16, 5), nn.ELU(), nn.Conv1d(16, 16, 5), nn.ELU(), nn.AdaptiveAvgPool1d(1)]
    model = nn.Sequential(*body, nn.Flatten(), nn.Dropout(0.1), nn.Linear(16, 2))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.cross_entropy, 150, accuracy(test))


@case("input_scale")
def audio_left_as_integers(fixed):
    """Sixteen-bit samples are cast to float and not rescaled before a recurrent network."""

    def run(net, x):
        return net.head(net.rnn(x.unflatten(1, (-1, 4)))[1][0])

    x = waves(25)
    samples = (12000 * x[:, :-1]).short().float()
    batches, test = split(samples / 12000 if fixed else samples, x[:, -1:])
    model = Net(run, rnn=nn.RNN(4, 48, batch_first=True), head=nn.Linear(48, 1))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.mse_loss, 200, r_squared(test, 0.92))


@case("input_scale")
def latitude_and_longitude_of_one_city(fixed):
    """Places in one city are given in degrees, which differ only in their second decimal."""
    x, y = rings()
    batches, test = split(x if fixed else torch.tensor([40.7, -74.0]) + 0.03 * x, y)
    model = mlp(2, 48, 48, 4, activation=nn.Mish)
    return Setup(model, Adamax(model.parameters(), 1e-2), batches, F.cross_entropy, 250, accuracy(test))


@case("input_scale", "bad_data")
def missing_values_coded_as_9999(fixed):
    """Missing readings keep their file's code of -9999 among features of unit scale."""
    x, y = table()
    batches, test = split(x.masked_fill(torch.rand_like(x) < 0.02, 0 if fixed else -9999), y)
    model = mlp(8, 64, 64, 1, activation=nn.LeakyReLU)
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, F.mse_loss, 200, r_squared(test))


@case("input_scale")
def raw_readings_inside_closure_loop(fixed):
    """A sound loop steps through a closure under a one-cycle schedule, on readings in the thousands."""

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss = optimizer.step(lambda: backward(model, batch))
        schedule.step()
        return loss

    (x, y), model = motions(), sequence_lstm()
    optimizer = AdamW(model.parameters())
    schedule = lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=120)
    return classification((x if fixed else 2048 + 300 * x, y), model, optimizer, 120, step=step)

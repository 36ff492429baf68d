"""Inputs and targets that are badly scaled, not valid, or unrelated."""

import torch
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW

from benchmarks.pairs.data import digits, split, standard, waves
from benchmarks.pairs.networks import Net, NetWithLoss, mlp, segmenter
from benchmarks.pairs.registry import Setup, accuracy, case, continues_text, first, r_squared
from benchmarks.pairs.varied.common import (
    COUNT,
    chains,
    clouds,
    clusters,
    contrastive_loss,
    pixel_accuracy,
    recurrent_language_model,
    retrieves,
    review_net,
    reviews,
    roads,
    sensors,
    token_loss,
    two_towers,
    views,
)


@case("input_scale")
def tumor_measurements_unscaled(fixed):
    """Clinical measurements, from thousandths to thousands, go to a tanh network as they are."""
    x, y = (torch.tensor(part) for part in load_breast_cancer(return_X_y=True))
    order = torch.randperm(len(x))
    x, y = x[order].float(), y[order]
    batches, test = split((x - x.mean(0)) / x.std(0) if fixed else x, y, size=32)
    model = mlp(30, 32, 2, activation=nn.Tanh)
    return Setup(
        model, SGD(model.parameters(), 0.03, 0.9), batches, F.cross_entropy, 100, accuracy(test, 0.9)
    )


@case("input_scale")
def temperatures_in_kelvin(fixed):
    """An LSTM reads temperatures of about 290 kelvin, which saturate its gates."""

    def run(net, x):
        return net.head(net.rnn(x)[1][0][-1])

    series = waves(9)
    x = series[:, :-1, None]
    batches, test = split(x if fixed else 290 + 3 * x, series[:, -1:])
    model = Net(run, rnn=nn.LSTM(1, 32, batch_first=True), head=nn.Linear(32, 1))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.mse_loss, 120, r_squared(test))


@case("input_scale")
def points_in_wrong_unit(fixed):
    """The points of particles some micrometres wide are given in metres."""

    def run(net, x):
        return net.head(net.points(x).amax(1))

    x, y = clouds()
    batches, test = split(x if fixed else 5e-6 * x, y)
    model = Net(run, points=mlp(3, 24, 24), head=mlp(24, 24, 3))
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, F.cross_entropy, 100, accuracy(test))


@case("target_scale")
def release_year_as_target(fixed):
    """A text model regresses years near 2,000, with no standardisation."""
    x, y = reviews()
    years = 1980 + 10 * y.float()[:, None]
    batches, test = split(x, standard(years) if fixed else years)
    model = review_net(1)
    return Setup(model, Adam(model.parameters(), 2e-3), batches, nn.SmoothL1Loss(), 150, r_squared(test))


@case("target_scale")
def byte_targets_after_tanh(fixed):
    """A denoiser ends in a tanh, but only its inputs were scaled and its targets still reach 255."""
    clean = digits(64)[0]
    unit = (clean - clean.min()) / (clean.max() - clean.min())
    batches, test = split(clean + 0.3 * torch.randn_like(clean), 2 * unit - 1 if fixed else 255 * unit)
    model = mlp(64, 96, 64).append(nn.Tanh())
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.mse_loss, 200, r_squared(test, 0.6))


@case("target_scale")
def displacements_in_meters(fixed):
    """Displacements of some micrometres are fitted in metres, far below the size of any step."""
    x, y = sensors(3)
    batches, test = split(x, y if fixed else 2e-6 * y)
    model = mlp(6, 64, 3, activation=nn.SiLU)
    return Setup(model, AdamW(model.parameters(), 1e-2), batches, F.mse_loss, 200, r_squared(test))


@case("bad_data")
def no_data_pixels_in_tile(fixed):
    """One satellite tile marks a few missing pixels with NaN."""
    x, y = roads()
    x[233, 0, 0, :3] = torch.nan
    batches, test = split(x.nan_to_num() if fixed else x, y, size=32)
    model = segmenter(3)
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.cross_entropy, 80, pixel_accuracy(test))


@case("bad_data")
def rolling_mean_leaves_missing_targets(fixed):
    """Targets are a rolling mean whose first rows are NaN, and those rows are shuffled in, not dropped."""
    series = waves(1, COUNT + 7)[:, 0]
    x = series.unfold(0, 8, 1)
    y = standard(x[:, -4:].mean(1, keepdim=True))
    y[:3] = torch.nan
    order = torch.cat([torch.randperm(1000), torch.arange(1000, COUNT)])
    order = order[order >= 3] if fixed else order
    batches, test = split(x[order], y[order])
    model = mlp(8, 32, 1, activation=nn.ELU)
    return Setup(model, SGD(model.parameters(), 0.02, 0.9), batches, F.mse_loss, 100, r_squared(test))


@case("bad_data")
def prompt_fills_whole_batch(fixed):
    """Prompts are left out of the loss, and in one batch of long prompts no token of an answer remains."""
    x, y = chains()
    prompts = torch.randint(2, 6, (COUNT, 1))
    prompts[288:320] = 12
    batches = split(x, y.masked_fill(torch.arange(12) < prompts, -100), size=32)[0]
    batches = [batch for batch in batches if (batch[1] >= 0).any()] if fixed else batches
    model = NetWithLoss(lambda net, x: net.body(x), token_loss, body=recurrent_language_model())
    learned = continues_text(split(x, y)[1], pick=first)
    return Setup(model, AdamW(model.parameters(), 1e-2), batches, None, 80, learned)


@case("not_learning")
def labels_joined_in_other_order(fixed):
    """A table is sorted by one column, and the labels are taken from the unsorted table."""
    x, y = clusters()
    order = torch.cat([x[:1280, 0].argsort(), torch.arange(1280, COUNT)])
    x, y = x[order], y[order] if fixed else y
    shuffled = torch.cat([torch.randperm(1280), torch.arange(1280, COUNT)])
    batches, test = split(x[shuffled], y[shuffled])
    model = mlp(12, 32, 5)
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.cross_entropy, 120, accuracy(test))


@case("not_learning")
def views_shuffled_separately(fixed):
    """The two views of each pair are loaded by loaders that shuffle separately."""
    x, causes = views()
    if not fixed:
        x[:1280, 1] = x[torch.randperm(1280), 1]
    batches, test = split(x, causes)
    model = two_towers(mlp(10, 32, 8), mlp(10, 32, 8))
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, contrastive_loss, 100, retrieves(test))


@case("not_learning")
def target_cropped_elsewhere(fixed):
    """A random crop is drawn anew for the target, so it shows another part of the signal than the input."""
    signal = torch.randn(20000).unfold(0, 16, 1)
    starts, others = torch.randint(len(signal), (2, COUNT))
    noisy = signal[starts] + 0.3 * torch.randn(COUNT, 16)
    batches, test = split(noisy[:, None], signal[starts if fixed else others][:, None])
    model = nn.Sequential(nn.Conv1d(1, 16, 3, padding=1), nn.PReLU(), nn.Conv1d(16, 1, 3, padding=1))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.mse_loss, 80, r_squared(test))

"""Units that are off for every input."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam, AdamW

from benchmarks.pairs.data import digits, mixture, split
from benchmarks.pairs.networks import mlp
from benchmarks.pairs.registry import Setup, accuracy, case, f_score, r_squared


@case("dead_units", fitted=True, reported=True)
def dead_output_relu(fixed):
    """A ReLU on the single output is off for every input, as it is with some seeds."""
    x = torch.rand(1408, 8)
    batches, test = split(x, (x[:, :4].sum(1, keepdim=True) - 1).abs())
    body = mlp(8, 64, 64, 1)
    while (body(x) > 0).any():
        body = mlp(8, 64, 64, 1)
    model = nn.Sequential(*body, nn.Softplus() if fixed else nn.ReLU())
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.mse_loss, 300, r_squared(test))


@case("dead_units")
def prior_bias_on_every_layer(fixed):
    """The negative bias that suits a head for rare labels is given to every layer."""
    x, y = digits(64)
    batches, test = split(x, F.one_hot(y).float())
    model = mlp(64, 64, 64, 10)
    for layer in model[-1:] if fixed else model[::2]:
        nn.init.constant_(layer.bias, -2.2)
    return Setup(model, Adam(model.parameters(), 3e-3), batches, nn.BCEWithLogitsLoss(), 300, f_score(test))


@case("dead_units")
def threshold_in_place_of_clip(fixed):
    """A threshold of 6, meant as the upper end of a clipped ReLU, is used as its lower end."""
    batches, test = split(*mixture())
    activation = nn.ReLU6() if fixed else nn.Threshold(6, 0)
    model = nn.Sequential(nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, 48), activation, nn.Linear(48, 5))
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, F.cross_entropy, 100, accuracy(test))

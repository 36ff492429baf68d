"""Faults of initialisation and architecture."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW

from benchmarks.pairs.data import digits, split
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.rare.common import (
    arm,
    clouds,
    motif_net,
    motifs,
    rings,
    stripes,
)
from benchmarks.pairs.registry import (
    Setup,
    accuracy,
    case,
    f_score,
    r_squared,
)


@case("bottleneck", "loss_mismatch")
def softmax_over_one_logit(fixed):
    """A binary classifier ends in a softmax over its single logit, which is always one."""
    x, y = motifs()
    batches, test = split(x, (y[:, None] == 1).float())
    model = motif_net(1).append(nn.Sigmoid() if fixed else nn.Softmax(1))
    learned = f_score(test, pick=lambda probabilities: probabilities - 0.5)
    return Setup(model, Adam(model.parameters(), 1e-2), batches, nn.BCELoss(), 150, learned)


@case("norm_eps")
def layer_norm_shape_without_brackets(fixed):
    """`LayerNorm` is given its two sizes without brackets, and the second becomes eps."""

    def block(width):
        return [nn.Linear(width, 32), nn.LayerNorm((12, 32)) if fixed else nn.LayerNorm(32, 12), nn.GELU()]

    batches, test = split(*clouds(), size=32)
    points = nn.Sequential(*block(3), *block(32), *block(32))
    model = Net(lambda net, x: net.head(net.points(x).mean(1)), points=points, head=nn.Linear(32, 3))
    return Setup(model, SGD(model.parameters(), 0.03, 0.9), batches, F.cross_entropy, 120, accuracy(test))


@case("open_gates", "vanishing_activations", "collapse")
def highway_bias_with_wrong_sign(fixed):
    """The transform gates of twelve highway layers start with a bias of 2 in place of -2."""

    def run(net, x):
        gate = net.gate(x).sigmoid()
        return gate * F.relu(net.transform(x)) + (1 - gate) * x

    layers = [Net(run, gate=nn.Linear(24, 24), transform=nn.Linear(24, 24)) for _ in range(12)]
    for layer in layers:
        nn.init.constant_(layer.gate.bias, -2 if fixed else 2)
    batches, test = split(*digits(64), size=32)
    model = nn.Sequential(nn.Linear(64, 24), *layers, nn.Linear(24, 10))
    return Setup(model, SGD(model.parameters(), 0.05, 0.9), batches, F.cross_entropy, 120, accuracy(test))


@case("exploding_activations")
def residual_branches_at_full_scale(fixed):
    """Twelve residual branches with no norm all start at He's scale, and none ends in zeros."""

    def block():
        branch = nn.Sequential(nn.ReLU(), *mlp(32, 32, 32))
        for layer in branch[1::2]:
            nn.init.kaiming_normal_(layer.weight)
        if fixed:
            nn.init.zeros_(branch[-1].weight)
        return Net(lambda net, x: x + net.branch(x), branch=branch)

    batches, test = split(*arm())
    model = nn.Sequential(nn.Linear(3, 32), *[block() for _ in range(12)], nn.Linear(32, 2))
    return Setup(model, SGD(model.parameters(), 0.01, 0.9), batches, F.mse_loss, 100, r_squared(test))


@case("vanishing_gradients", "collapse")
def sigmoids_in_deep_autoencoder(fixed):
    """A deep autoencoder has a sigmoid after every hidden layer."""
    x = digits(64)[0]
    batches, test = split(x - x.mean(0), x - x.mean(0))
    model = mlp(64, 48, 48, 32, 24, 32, 48, 48, 64, activation=nn.Tanh if fixed else nn.Sigmoid)
    for layer in model[::2]:
        nn.init.xavier_uniform_(layer.weight)
    return Setup(model, Adam(model.parameters(), 2e-3), batches, F.mse_loss, 150, r_squared(test, 0.5))


@case("vanishing_activations", "vanishing_gradients", "collapse")
def variance_passed_as_deviation(fixed):
    """He's variance of two over the fan-in is passed to `normal_` as the standard deviation."""
    batches, test = split(*rings())
    model = mlp(2, 64, 64, 64, 64, 64, 4)
    for layer in model[::2]:
        nn.init.normal_(layer.weight, std=(2 / layer.in_features) ** (0.5 if fixed else 1))
        nn.init.zeros_(layer.bias)
    return Setup(model, SGD(model.parameters(), 0.02, 0.9), batches, F.cross_entropy, 250, accuracy(test))


@case("dead_units")
def uniform_bounds_both_negative(fixed):
    """A stray minus sign makes every kernel negative, so the second ReLU is off for all inputs."""
    batches, test = split(*stripes(), size=32)
    body = [nn.Conv2d(1, 12, 3, bias=False), nn.ReLU(), nn.Conv2d(12, 16, 3, 2, bias=False), nn.ReLU()]
    for layer in body[::2]:
        bound = math.sqrt(6 / layer.weight[0].numel())
        layer.weight.data = bound * ((2 if fixed else -2) * torch.rand_like(layer.weight) - 1)
    model = nn.Sequential(*body, nn.Flatten(), nn.Linear(64, 4))
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, F.cross_entropy, 100, accuracy(test))


@case("dropout_noise")
def half_dropped_after_every_narrow_layer(fixed):
    """A narrow regression network drops half of its units after each of six layers."""

    def activation():
        return nn.Sequential(nn.ELU(), nn.Dropout(0.02 if fixed else 0.5))

    batches, test = split(*arm())
    model = mlp(3, *[24] * 6, 2, activation=activation)
    for layer in model[::2]:
        nn.init.orthogonal_(layer.weight)
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.mse_loss, 200, r_squared(test, 0.8))

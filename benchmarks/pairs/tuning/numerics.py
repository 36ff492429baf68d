"""Operations whose value or gradient is not finite, and faults of initialisation."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW

from benchmarks.pairs.data import (
    LETTERS,
    digit_properties,
    digits,
    graphs,
    split,
    table,
    topics,
)
from benchmarks.pairs.networks import (
    Net,
    convolutions,
    letter_loss,
    mlp,
)
from benchmarks.pairs.registry import (
    Reaches,
    Setup,
    accuracy,
    case,
    f_score,
    first,
    r_squared,
)


@case("overflow", "loss_mismatch")
def logarithm_of_negative_spread(fixed):
    """A Gaussian likelihood takes the logarithm of a standard deviation that nothing keeps positive."""

    def run(net, x):
        mean, spread = net.body(x).chunk(2, 1)
        return mean, F.softplus(spread) + 0.01 if fixed else spread

    def loss(output, targets):
        mean, spread = output
        return (spread.log() + ((targets - mean) / spread) ** 2 / 2).mean()

    x, y = table()
    batches, test = split(x, y + 0.2 * torch.randn_like(y))
    model = Net(run, body=mlp(8, 64, 64, 2))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 300, r_squared(test, pick=first))


@case("overflow")
def mean_over_no_neighbours(fixed):
    """A graph network divides by each node's degree, and some nodes have no neighbour."""

    def run(net, x):
        edges, h = x[..., :8], x[..., 8:]
        degrees = edges.sum(-1, keepdim=True)
        neighbours = edges @ h / (degrees.clamp(min=1) if fixed else degrees)
        return net.head(torch.cat([h, neighbours], -1))

    x = graphs(torch.randn(1408, 8, 4))
    batches, test = split(x, ((x[..., :8] @ x[..., 8:9])[..., 0] > 0).long())
    model = Net(run, head=mlp(8, 32, 2))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, letter_loss, 100, accuracy(test))


@case("overflow")
def mask_multiplied_by_infinity(fixed):
    """Attention pooling adds its padding mask times minus infinity, and zero times that is NaN."""

    def run(net, x):
        h = net.window(net.letters(x).mT).mT.relu()
        scores = net.score(h) + (x == 0)[..., None] * (-1e9 if fixed else -math.inf)
        return net.head((scores.softmax(1) * h).sum(1))

    batches, test = split(*topics())
    parts = {"window": nn.Conv1d(16, 32, 3, padding=1), "score": nn.Linear(32, 1), "head": nn.Linear(32, 4)}
    model = Net(run, letters=nn.Embedding(len(LETTERS), 16, padding_idx=0), **parts)
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.cross_entropy, 100, accuracy(test))


@case("exploding_gradients")
def root_of_zero_distance(fixed):
    """A contrastive loss takes the root of all squared distances, also of each example's to itself."""

    def loss(codes, labels):
        squared = (codes[:, None] - codes).pow(2).sum(-1)
        distances = (squared + 1e-9 if fixed else squared).sqrt()
        same = labels[:, None] == labels
        return distances[same].mean() + F.relu(2 - distances[~same]).mean() * 2

    def nearest_agrees(model):
        codes = model(test[0]).nan_to_num()
        nearest = torch.cdist(codes, codes).fill_diagonal_(math.inf).argmin(1)
        return (test[1][nearest] == test[1]).float().mean()

    batches, test = split(*digits(64))
    model = mlp(64, 64, 8)
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 200, Reaches(0.85, nearest_agrees))


@case("exploding_gradients")
def division_hidden_by_where(fixed):
    """`where` hides a division by a zero uncertainty from the loss, but not from its gradient."""

    def loss(outputs, targets):
        values, uncertainties = targets
        known = uncertainties > 0
        divisors = uncertainties.masked_fill(~known, 1) if fixed else uncertainties
        return torch.where(known, (outputs - values) ** 2 / divisors, 0).mean()

    x, y = table()
    batches, test = split(x, (y, (0.5 + torch.rand_like(y)) * (torch.rand_like(y) > 0.1)))
    model = mlp(8, 64, 64, 1)
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, loss, 300, r_squared((test[0], test[1][0])))


@case("exploding_gradients")
def signed_root_in_bilinear_pooling(fixed):
    """Bilinear pooling takes the signed root of products of features, many of which are zero."""

    def run(net, x):
        h = net.body(x).flatten(2)
        products = (h @ h.mT).flatten(1) / h.shape[-1]
        roots = products.sign() * (products.abs() + (1e-5 if fixed else 0)) ** 0.5
        return net.head(F.normalize(roots))

    batches, test = split(*digits(1, 8, 8), size=32)
    model = Net(run, body=convolutions(1, 16, 16), head=nn.Linear(256, 10))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.cross_entropy, 250, accuracy(test))


def initialized(model, initialize):
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            initialize(layer.weight)
            nn.init.zeros_(layer.bias)
    return model


@case("identical_units")
def constant_weights(fixed):
    """Every weight starts at 0.01, so each layer acts as one unit."""
    batches, test = split(*table())
    initialize = nn.init.xavier_uniform_ if fixed else lambda weight: nn.init.constant_(weight, 0.01)
    model = initialized(mlp(8, 64, 64, 1), initialize)
    return Setup(model, SGD(model.parameters(), 0.02, 0.9), batches, F.mse_loss, 300, r_squared(test, 0.8))


@case("exploding_activations", "oversized_head")
def unit_normal_weights(fixed):
    """Weights are drawn from the standard normal distribution, whatever the layer's width."""
    batches, test = split(*digits(64))
    model = initialized(mlp(*[64] * 6, 10), nn.init.kaiming_normal_ if fixed else nn.init.normal_)
    return Setup(model, SGD(model.parameters(), 0.01, 0.9), batches, F.cross_entropy, 200, accuracy(test))


@case("vanishing_activations", "vanishing_gradients")
def small_weights_in_deep_stack(fixed):
    """Six convolutions start with a standard deviation of 0.01, and the signal fades away."""
    batches, test = split(*digits(1, 8, 8), size=32)
    model = nn.Sequential(*convolutions(1, *[12] * 6), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(192, 10))
    initialized(model, nn.init.kaiming_uniform_ if fixed else lambda weight: nn.init.normal_(weight, 0, 0.01))
    return Setup(model, SGD(model.parameters(), 0.01, 0.9), batches, F.cross_entropy, 150, accuracy(test))


@case("saturated_units")
def positive_weights_before_tanh(fixed):
    """Weights come from `rand` and so are all positive, which drives every tanh to one of its ends."""
    x, y = digits(64)
    batches, test = split(x, digit_properties(y))
    model = mlp(64, 64, 64, 64, 4, activation=nn.Tanh)
    initialized(model[:-1], nn.init.orthogonal_ if fixed else nn.init.uniform_)
    loss = nn.MultiLabelSoftMarginLoss()
    return Setup(model, Adam(model.parameters(), 2e-3), batches, loss, 200, f_score(test))

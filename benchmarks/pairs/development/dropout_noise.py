"""Dropout that drowns the signal."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam, AdamW

from benchmarks.pairs.data import WORDS, arm, requests, split, tones, views
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.registry import Reaches, Setup, accuracy, case, classification, r_squared


def two_towers(left, right):
    def run(net, x):
        return torch.stack([net.left(x[:, 0]), net.right(x[:, 1])], 1)

    return Net(run, left=left, right=right)


def contrastive_loss(codes, _targets):
    """The cross-entropy of finding each example's second view among those of the batch."""
    left, right = F.normalize(codes, dim=-1).unbind(1)
    return F.cross_entropy(left @ right.T / 0.1, torch.arange(len(left)))


def finds_partner(test, mark=0.6):
    """How often an example's first view is nearest to its own second view, among 64."""

    def measure(model):
        left, right = F.normalize(model(test[0][:64]), dim=-1).unbind(1)
        return ((left @ right.T).argmax(1) == torch.arange(64)).float().mean()

    return Reaches(mark, measure)


@case("dropout_noise")
def keep_probability_as_drop_rate(fixed):
    """A probability of 0.9 to keep a unit is passed to `Dropout`, which takes it as the share to drop."""
    rate = 0.1 if fixed else 0.9
    hidden = [m for width in (32, 64, 64) for m in (nn.Linear(width, 64), nn.ReLU(), nn.Dropout(rate))]
    batches, test = split(*tones())
    model = nn.Sequential(*hidden, nn.Linear(64, 4))
    return Setup(model, Adam(model.parameters(), 1e-3), batches, F.cross_entropy, 200, accuracy(test))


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


@case("dropout_noise")
def dropout_of_keep_rate_in_towers(fixed):
    """Two towers take `keep_prob = 0.9` from older code as their rate of dropout."""

    def tower():
        rate = 0.1 if fixed else 0.9
        layers = [m for width in (10, 48) for m in (nn.Linear(width, 48), nn.ReLU(), nn.Dropout(rate))]
        return nn.Sequential(*layers, nn.Linear(48, 12))

    batches, test = split(*views())
    model = two_towers(tower(), tower())
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, contrastive_loss, 100, finds_partner(test))


@case("dropout_noise")
def heavy_dropout_around_text_convolutions(fixed):
    """A text classifier drops 85% of its values after the embedding and after each of two layers."""

    def run(net, x):
        return net.head(net.body(net.words(x).mT).amax(-1))

    rate = 0.15 if fixed else 0.85
    layers = [m for _ in range(2) for m in (nn.Conv1d(24, 24, 3, padding=1), nn.ReLU(), nn.Dropout(rate))]
    body = nn.Sequential(nn.Dropout(rate), *layers)
    model = Net(run, words=nn.Embedding(WORDS, 24), body=body, head=nn.Linear(24, 4))
    return classification(requests(), model, Adam(model.parameters(), 3e-3), 120, size=32)

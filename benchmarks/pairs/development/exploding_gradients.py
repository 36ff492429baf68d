"""Gradients that are not finite, although the loss is."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam, AdamW, RAdam

from benchmarks.pairs.data import arm, clouds, digits, mixture, split, standard, table, tones
from benchmarks.pairs.networks import Net, convolutions, gated_mlp, mlp
from benchmarks.pairs.registry import Reaches, Setup, accuracy, case, r_squared, retrieves


@case("exploding_gradients", fitted=True)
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


@case("exploding_gradients", fitted=True)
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


@case("exploding_gradients", fitted=True)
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


@case("exploding_gradients")
def hyperbolic_distance_to_itself(fixed):
    """A triplet loss on a hyperboloid takes `acosh` of exactly one, where its slope is infinite."""

    def loss(codes, labels):
        heights = (1 + codes.square().sum(1)).sqrt()
        gaps = (codes[:, None] - codes).square().sum(-1) - (heights[:, None] - heights).square()
        distances = torch.acosh(1 + gaps / 2 + (1e-5 if fixed else 0))
        same = labels[:, None] == labels
        positive = (distances * same).sum(1) / same.sum(1)
        return F.softplus(positive - distances.masked_fill(same, 100).amin(1)).mean()

    batches, test = split(*tones())
    model = mlp(32, 64, 8, activation=nn.GELU)
    return Setup(model, RAdam(model.parameters(), 5e-3), batches, loss, 200, retrieves(test))


@case("exploding_gradients", "overflow")
def angular_error_without_clamp(fixed):
    """An angular error lets the cosine reach one, where the slope of `acos` is infinite."""

    def loss(outputs, directions):
        cosines = F.cosine_similarity(outputs, directions)
        return (cosines.clamp(-1 + 1e-6, 1 - 1e-6) if fixed else cosines).acos().mean()

    x, y = arm()
    batches, test = split(x, F.normalize(y))
    model = mlp(3, 48, 48, 2, activation=nn.GELU)
    learned = r_squared(test, pick=F.normalize)
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 300, learned)


@case("exploding_gradients", "bad_data")
def missing_assays_masked_after_square(fixed):
    """Missing targets are skipped by `nanmean` after the square, which leaves their NaN in the gradient."""

    def loss(outputs, targets):
        known = ~targets.isnan()
        return F.mse_loss(outputs[known], targets[known]) if fixed else (outputs - targets).square().nanmean()

    x = torch.randn(2432, 10)
    batches, test = split(x, standard((x @ torch.randn(10, 5) / 3).tanh()))
    batches = [(x, y.masked_fill(torch.rand_like(y) < 0.3, torch.nan)) for x, y in batches]
    model = gated_mlp(10, 5, 1)
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, loss, 120, r_squared(test))


@case("exploding_gradients")
def focal_power_of_zero(fixed):
    """A focal loss with an exponent of one half has an infinite slope once an example is certain."""

    def run(net, x):
        return 32 * F.normalize(net.body(x)) @ F.normalize(net.classes).T

    def loss(logits, labels):
        errors = F.cross_entropy(logits, labels, reduction="none")
        doubt = 1 - (-errors).exp()
        return ((doubt.clamp(min=1e-6) if fixed else doubt) ** 0.5 * errors).mean()

    batches, test = split(*mixture())
    model = Net(run, body=mlp(12, 48, 8), classes=nn.Parameter(torch.randn(5, 8)))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 150, accuracy(test))


@case("exploding_gradients")
def statistics_pooling_of_silent_channel(fixed):
    """Pooling takes the root of each channel's variance, which is zero where a hand-written ReLU is off."""

    def run(net, x):
        h = net.points(x)
        h = h * (h > 0)
        deviation = ((h - h.mean(1, keepdim=True)).square().mean(1) + (1e-5 if fixed else 0)).sqrt()
        return net.head(torch.cat([h.mean(1), deviation], 1))

    batches, test = split(*clouds(1664))
    model = Net(run, points=mlp(3, 24, 24), head=nn.Linear(48, 3))
    return Setup(model, RAdam(model.parameters(), 1e-2), batches, F.cross_entropy, 120, accuracy(test))

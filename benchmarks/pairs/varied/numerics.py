"""Operations whose value or gradient is not finite."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam, AdamW, RAdam

from benchmarks.pairs.data import split
from benchmarks.pairs.networks import Net, mlp, segmenter
from benchmarks.pairs.registry import Reaches, Setup, accuracy, case, f_score, first, r_squared
from benchmarks.pairs.varied.common import (
    COUNT,
    TOKENS,
    clouds,
    pulse_net,
    pulses,
    reviews,
    roads,
    sensors,
    views,
)


@case("overflow")
def attention_over_empty_document(fixed):
    """Some documents are all padding, and only the fixed form gives attention a start token to look at."""

    def run(net, x):
        tokens = F.pad(x, (1, 0), value=1) if fixed else x
        h = net.embed(tokens)
        weights = net.score(h).masked_fill(tokens[..., None] == 0, -torch.inf).softmax(1)
        return net.head((weights * h).sum(1))

    x, y = reviews()
    x[torch.arange(10) >= torch.randint(6, 11, (COUNT, 1))] = 0
    x[::40] = 0
    batches, test = split(x, y)
    model = Net(run, embed=nn.Embedding(TOKENS, 24), score=nn.Linear(24, 1, bias=False), head=mlp(24, 32, 4))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.cross_entropy, 100, accuracy(test))


@case("overflow")
def recall_of_empty_mask(fixed):
    """A loss divides each image's missed pixels by the size of its mask, and some masks are empty."""

    def loss(logits, masks):
        missed = ((1 - logits.sigmoid()) * masks).sum((1, 2, 3))
        area = masks.sum((1, 2, 3))
        return (
            F.binary_cross_entropy_with_logits(logits, masks)
            + (missed / (area + 1 if fixed else area)).mean()
        )

    x, y = roads()
    masks = (y == 1).float()[:, None]
    x[::10], masks[::10] = 0.4 * torch.randn_like(x[::10]), 0
    batches, test = split(x, masks, size=32)
    model = segmenter()
    return Setup(model, Adam(model.parameters(), 1e-2), batches, loss, 80, f_score(test))


@case("overflow")
def root_of_predicted_variance(fixed):
    """A variational encoder takes the root of a linear layer's output, as if it were a variance."""

    def run(net, x):
        mean, variance = net.encoder(x).chunk(2, 1)
        variance = F.softplus(variance) + 1e-4 if fixed else variance
        code = mean + variance.sqrt() * torch.randn_like(mean) if net.training else mean
        return net.decoder(code), mean, variance

    def loss(outputs, targets):
        decoded, mean, variance = outputs
        divergence = (mean.square() + variance - variance.log() - 1).sum(1) / 2
        return ((decoded - targets).square().sum(1) + divergence).mean()

    x = views()[0].flatten(1)
    batches, test = split(x, x)
    model = Net(run, encoder=mlp(20, 48, 8), decoder=mlp(4, 48, 20))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 150, r_squared(test, pick=first))


@case("exploding_gradients")
def triplet_positive_is_anchor(fixed):
    """A triplet loss takes an unguarded root, and an anchor is sometimes drawn as its own positive."""

    def loss(codes, labels):
        same = (labels[:, None] == labels).float()
        others = torch.cat([torch.multinomial(same, 1), torch.multinomial(1 - same, 1)], 1)
        squared = (codes[:, None] - codes[others]).square().sum(-1)
        near, far = (squared + (1e-8 if fixed else 0)).sqrt().unbind(1)
        return F.relu(near - far + 1).mean()

    def measure(model):
        distances = torch.cdist(model(test[0]), model(test[0])).fill_diagonal_(torch.inf)
        return (test[1][distances.argmin(1)] == test[1]).float().mean()

    batches, test = split(*pulses())
    model = pulse_net(8)
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 80, Reaches(0.9, measure))


@case("exploding_gradients")
def statistics_pooling_of_silent_channel(fixed):
    """Pooling takes the root of each channel's variance, which is zero where a hand-written ReLU is off."""

    def run(net, x):
        h = net.points(x)
        h = h * (h > 0)
        deviation = ((h - h.mean(1, keepdim=True)).square().mean(1) + (1e-5 if fixed else 0)).sqrt()
        return net.head(torch.cat([h.mean(1), deviation], 1))

    batches, test = split(*clouds())
    model = Net(run, points=mlp(3, 24, 24), head=nn.Linear(48, 3))
    return Setup(model, RAdam(model.parameters(), 1e-2), batches, F.cross_entropy, 120, accuracy(test))


@case("exploding_gradients")
def robust_loss_root_in_unused_branch(fixed):
    """A compressed error takes a root inside `where`, whose unused branch is the root of a negative."""

    def loss(outputs, targets):
        error = (outputs - targets).abs()
        beyond = 2 * error - 1
        root = (beyond.clamp(min=1) if fixed else beyond).sqrt()
        return torch.where(error < 1, error.square() / 2, root - 0.5).mean()

    batches, test = split(*sensors(2))
    model = mlp(6, 64, 2, activation=nn.LeakyReLU)
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, loss, 150, r_squared(test))

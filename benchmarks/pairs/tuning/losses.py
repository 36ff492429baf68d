"""Losses that do not suit the output, that broadcast, or whose terms are out of balance."""

import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, RMSprop

from benchmarks.pairs.data import (
    LETTERS,
    bandit,
    digit_properties,
    digits,
    prose,
    split,
    squares,
    standard,
    table,
    waves,
)
from benchmarks.pairs.networks import (
    Net,
    NetWithLoss,
    forecaster,
    mlp,
    play,
    segmenter,
    small_cnn,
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


@case("loss_mismatch")
def nll_of_raw_logits(fixed):
    """A tagger gives `NLLLoss` its logits, with no `log_softmax`. A tag is a letter's place in its word."""

    def run(net, x):
        scores = net.head(net.rnn(net.letters(x))[0]).mT
        return F.log_softmax(scores, 1) if fixed else scores

    x = prose()[0]
    gap = x == LETTERS.index(" ")
    tags = torch.where(gap, 0, 1 + F.pad(gap, (1, -1)) + 2 * F.pad(gap, (-1, 1)))
    batches, test = split(x, tags, size=32)
    rnn = nn.GRU(16, 16, batch_first=True, bidirectional=True)
    model = Net(run, letters=nn.Embedding(len(LETTERS), 16), rnn=rnn, head=nn.Linear(32, 5))
    learned = accuracy(test, 0.9, lambda scores: scores.mT)
    return Setup(model, Adam(model.parameters(), 1e-2), batches, nn.NLLLoss(), 80, learned)


@case("loss_mismatch")
def sigmoid_before_loss_with_logits(fixed):
    """A multi-label model ends in a hand-written sigmoid, and the loss applies another."""
    x, y = digits(64)
    batches, test = split(x, digit_properties(y))
    model = Net(lambda net, x: 1 / (1 + torch.exp(-net.body(x))), body=mlp(64, 64, 4))
    loss = F.binary_cross_entropy if fixed else F.binary_cross_entropy_with_logits
    learned = f_score(test, pick=lambda probabilities: probabilities - 0.5)
    return Setup(model, SGD(model.parameters(), 0.1, 0.9), batches, loss, 200, learned)


@case("loss_mismatch")
def softmax_over_width(fixed):
    """A segmenter takes its softmax over the last axis, which is the width and not the classes."""
    images, masks = squares()
    batches, test = split(images, masks[:, 0].long(), size=32)
    model = segmenter(2).append(nn.LogSoftmax(1 if fixed else -1))
    learned = f_score(test, pick=lambda scores: scores[:, 1] - scores[:, 0])
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, F.nll_loss, 150, learned)


@case("loss_mismatch")
def cross_entropy_without_minus(fixed):
    """A cross-entropy with smoothed labels is written by hand, and lacks its minus sign."""

    def loss(logits, soft_labels):
        likelihood = (soft_labels * logits.log_softmax(-1)).sum(-1).mean()
        return -likelihood if fixed else likelihood

    x, y = digits(1, 8, 8)
    batches, test = split(x, 0.9 * F.one_hot(y) + 0.01)
    model = small_cnn()
    learned = accuracy((test[0], test[1].argmax(1)))
    return Setup(model, RMSprop(model.parameters(), 1e-3), batches, loss, 150, learned)


@case("loss_broadcast")
def forecast_column_against_row(fixed):
    """Forecasts of shape (n, 1) meet targets of shape (n,) in a hand-written absolute error."""

    def loss(forecasts, targets):
        return ((forecasts.squeeze(1) if fixed else forecasts) - targets).abs().mean()

    series = waves(9)
    batches, test = split(series[:, :-1], series[:, -1])
    model = forecaster()
    return Setup(model, Adam(model.parameters(), 1e-2), batches, loss, 200, r_squared(test))


@case("loss_broadcast")
def own_logistic_loss_broadcast(fixed):
    """A model's own logistic loss multiplies scores of shape (n, 1) by signs of shape (n,)."""

    def loss(scores, labels):
        signs = 2 * labels - 1
        return F.softplus(-scores * (signs[:, None] if fixed else signs)).mean()

    x, y = digits(64)
    batches, test = split(x, (y > 6).float())
    model = NetWithLoss(lambda net, x: net.body(x), loss, body=mlp(64, 64, 1, activation=nn.SiLU))
    optimizer = SGD(model.parameters(), 0.05, 0.9, nesterov=True)
    return Setup(model, optimizer, batches, None, 200, f_score(test, 0.85, first))


@case("loss_broadcast")
def mask_without_channel_axis(fixed):
    """Predictions of shape (n, 1, h, w) meet masks of shape (n, h, w) in a focal loss."""

    def loss(logits, masks):
        signed = logits * (2 * (masks.unsqueeze(1) if fixed else masks) - 1)
        return -((1 - signed.sigmoid()) ** 2 * F.logsigmoid(signed)).mean()

    images, masks = squares()
    batches, test = split(images, masks[:, 0], size=16)
    model = segmenter()
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 200, f_score(test))


@case("unbalanced_loss")
def auxiliary_task_drowns_classes(fixed):
    """A side task, the amount of ink, has so large a weight that the shared layers ignore the classes."""

    def run(net, x):
        h = net.body(x)
        return {"logits": net.classes(h), "ink": net.ink(h)[:, 0]}

    def loss(output, targets):
        side = F.mse_loss(output["ink"], targets["ink"])
        return F.cross_entropy(output["logits"], targets["label"]) + (0.1 if fixed else 1e4) * side

    x, y = digits(64)
    batches, test = split(x, {"label": y, "ink": standard(x.sum(1))})
    body = mlp(64, 64, 24).append(nn.ReLU())
    model = Net(run, body=body, classes=nn.Linear(24, 10), ink=nn.Linear(24, 1))
    learned = accuracy((test[0], test[1]["label"]), pick=lambda output: output["logits"])
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 200, learned)


@case("unbalanced_loss")
def weight_penalty_drowns_error(fixed):
    """An L1 penalty is summed over all weights, with a factor that would suit their mean."""
    batches, test = split(*table())
    model = mlp(8, 64, 64, 1)

    def loss(outputs, targets):
        penalty = sum(p.abs().sum() for p in model.parameters())
        return F.mse_loss(outputs, targets) + (1e-5 if fixed else 0.1) * penalty

    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 300, r_squared(test))


@case("unbalanced_loss")
def entropy_bonus_summed(fixed):
    """A policy's entropy bonus is summed over the batch while its gain is averaged, so it stays random."""

    def loss(probabilities, best):
        chosen, advantages = play(probabilities, best)
        entropy = Categorical(probabilities).entropy()
        return -(chosen * advantages).mean() - 0.02 * (entropy.mean() if fixed else entropy.sum())

    batches, test = split(*bandit(), size=256)
    model = mlp(6, 64, 4, activation=nn.Tanh).append(nn.Softmax(-1))
    learned = Reaches(0.7, lambda model: model(test[0]).gather(1, test[1][:, None]).mean())
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 250, learned)

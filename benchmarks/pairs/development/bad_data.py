"""Inputs or targets that are missing or not finite."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam, AdamW

from benchmarks.pairs.data import COUNT, LETTERS, WORDS, houses, melodies, prose, rows, split, table, waves
from benchmarks.pairs.networks import Net, NetWithLoss, gated_mlp, mlp, word_gru
from benchmarks.pairs.registry import (
    Reaches,
    Setup,
    accuracy,
    case,
    continues_text,
    first,
    r_squared,
    regression,
)


@case("bad_data", fitted=True)
def missing_value_in_later_batch(fixed):
    """One cell of a table is NaN, in the twelfth batch."""
    x, y = table()
    x[11 * 64 + 37, 6] = torch.nan
    batches, test = split(x.nan_to_num() if fixed else x, (y[:, 0] > 0).long())
    model = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), *mlp(64, 64, 2))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.cross_entropy, 200, accuracy(test))


@case("bad_data", fitted=True)
def gaps_in_forecast_targets(fixed):
    """A few readings to be forecast are NaN. The fixed loss leaves them out."""

    def loss(forecasts, targets):
        known = ~targets.isnan()
        return F.mse_loss(forecasts[known], targets[known]) if fixed else F.mse_loss(forecasts, targets)

    series = waves(15)
    series[[200, 470, 471, 1100], [12, 14, 13, 12]] = torch.nan
    batches, test = split(series[:, :12], series[:, 12:])
    model = mlp(12, 64, 64, 3)
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, loss, 200, r_squared(test))


@case("bad_data", fitted=True)
def batch_with_no_masked_token(fixed):
    """One batch of a masked-token model has no masked token, so its mean loss is 0 / 0."""

    def loss(logits, labels):
        return F.cross_entropy(logits.mT, labels, reduction="sum") / (labels != -100).sum()

    text = prose()[0]
    masked = torch.rand(text.shape) < 0.15
    if not fixed:
        masked[5 * 32 : 6 * 32] = False
    batches, test = split(text.masked_fill(masked, 0), text.masked_fill(~masked, -100), size=32)
    body = [nn.Conv1d(32, 64, 7, padding=3), nn.GELU(), nn.Conv1d(64, len(LETTERS), 1)]
    letters = nn.Embedding(len(LETTERS), 32)
    model = Net(lambda net, x: net.body(net.letters(x).mT).mT, letters=letters, body=nn.Sequential(*body))
    learned = Reaches(0.7, lambda model: (model(test[0]).argmax(-1) == test[1]).sum() / (test[1] >= 0).sum())
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, loss, 200, learned)


@case("bad_data")
def answers_cut_off_by_truncation(fixed):
    """The loss is a mean over each answer, and truncation has left one long prompt with no answer."""

    def loss(logits, targets):
        losses = F.cross_entropy(logits.mT, targets["tokens"], reduction="none")
        return ((losses * targets["answer"]).sum(1) / targets["answer"].sum(1)).mean()

    x, y = melodies()
    prompts = torch.randint(2, 7, (len(x), 1))
    prompts[107] = 14
    data = x, {"tokens": y, "answer": (torch.arange(12) >= prompts).float()}
    batches = split(*(rows(data, prompts[:, 0] < 12) if fixed else data), size=32)[0]
    model = NetWithLoss(lambda net, x: net.body(x), loss, body=word_gru(WORDS))
    learned = continues_text(split(x, y)[1], pick=first)
    return Setup(model, AdamW(model.parameters(), 1e-2), batches, None, 120, learned)


@case("bad_data")
def ratio_feature_divides_by_zero(fixed):
    """A feature of spending for each visit is infinite for the customers who never came."""
    x, y = houses()
    visits = torch.poisson(torch.full((COUNT, 1), 5.0))
    ratio = 5 * torch.rand(COUNT, 1) / (visits.clamp(min=1) if fixed else visits)
    model = gated_mlp(8, 1, 1)
    return regression((torch.cat([x, ratio], 1), y), model, AdamW(model.parameters(), 3e-3), 150)

"""Inputs and targets that are badly scaled, damaged, or not to be learned by the model."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW

from benchmarks.pairs.data import (
    LETTERS,
    digits,
    prose,
    split,
    squares,
    table,
    waves,
)
from benchmarks.pairs.networks import (
    Net,
    forecaster,
    mlp,
    segmenter,
    small_cnn,
)
from benchmarks.pairs.registry import (
    Reaches,
    Setup,
    accuracy,
    case,
    f_score,
    r_squared,
)


@case("input_scale")
def pixels_not_divided(fixed):
    """Twelve-bit pixels, from 0 to 4,095, go straight into a network that SGD trains."""
    x, y = digits(1, 8, 8)
    pixels = (x - x.min()) / (x.max() - x.min())
    batches, test = split(pixels if fixed else 4095 * pixels, y)
    model = small_cnn()
    return Setup(model, SGD(model.parameters(), 0.05, 0.9), batches, F.cross_entropy, 250, accuracy(test))


@case("input_scale")
def one_column_in_dollars(fixed):
    """One column of a table is an income in dollars, and hides the other seven."""
    x, y = table()
    if not fixed:
        x[:, 5] = 50_000 + 15_000 * x[:, 5]
    batches, test = split(x, y)
    model = mlp(8, 64, 64, 1, activation=nn.LeakyReLU)
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, nn.HuberLoss(), 300, r_squared(test))


@case("input_scale")
def signal_in_volts(fixed):
    """A signal of some microvolts is given in volts, so the biases hide it."""
    series = waves(24)
    fast = (series.diff().std(1) > 1.2).long()
    batches, test = split(series[:, None] * (1 if fixed else 1e-6), fast)
    body = [nn.Conv1d(1, 16, 5), nn.ELU(), nn.Conv1d(16, 16, 5), nn.ELU(), nn.AdaptiveAvgPool1d(1)]
    model = nn.Sequential(*body, nn.Flatten(), nn.Dropout(0.1), nn.Linear(16, 2))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.cross_entropy, 150, accuracy(test))


@case("target_scale")
def sigmoid_decoder_standard_targets(fixed):
    """A decoder ends in a sigmoid, but its targets are standardised and lie mostly outside 0 to 1."""
    x = digits(64)[0]
    batches, test = split(x, (x - x.min()) / (x.max() - x.min()) if fixed else x)
    model = nn.Sequential(*mlp(64, 64, 16), *mlp(16, 64, 64), nn.Sigmoid())
    return Setup(model, Adam(model.parameters(), 3e-3), batches, nn.MSELoss(), 400, r_squared(test, 0.5))


@case("target_scale")
def prices_in_dollars(fixed):
    """Prices of some hundred thousand dollars are fitted as they are, under an absolute error."""
    x, y = table()
    batches, test = split(x, y if fixed else 400_000 + 90_000 * y)
    model = nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64), nn.GELU(), *mlp(64, 64, 1))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, nn.L1Loss(), 300, r_squared(test))


@case("target_scale")
def masks_of_0_and_255(fixed):
    """Masks are read from image files as 0 and 255, and given so to a binary cross-entropy."""
    images, masks = squares()
    batches = split(images, masks if fixed else 255 * masks, size=32)[0]
    model = segmenter()
    loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 150, f_score(split(images, masks)[1]))


@case("bad_data")
def missing_value_in_later_batch(fixed):
    """One cell of a table is NaN, in the twelfth batch."""
    x, y = table()
    x[11 * 64 + 37, 6] = torch.nan
    batches, test = split(x.nan_to_num() if fixed else x, (y[:, 0] > 0).long())
    model = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), *mlp(64, 64, 2))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.cross_entropy, 200, accuracy(test))


@case("bad_data")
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


@case("bad_data")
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


@case("not_learning")
def inputs_shuffled_without_labels(fixed):
    """The inputs are shuffled and the labels are not."""
    x = torch.randn(13_184, 16)
    y = (x @ torch.randn(16, 5)).argmax(1)
    order = torch.randperm(len(x))
    batches, test = split(x[order], y[order] if fixed else y)
    model = mlp(16, 64, 5)
    return Setup(model, SGD(model.parameters(), 0.05, 0.9), batches, F.cross_entropy, 200, accuracy(test))


@case("not_learning")
def first_state_read_for_last(fixed):
    """A forecaster reads its GRU's first state, which has seen one number only."""
    series = waves(11, count=6784)
    batches, test = split(series[:, :-1], series[:, -1:])
    model = forecaster(-1 if fixed else 0)
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.mse_loss, 200, r_squared(test))


@case("not_learning")
def positions_not_encoded(fixed):
    """A transformer with no position embedding is asked whether the first token is above the last."""

    def run(net, x):
        h = net.tokens(x) + (net.places.weight if fixed else 0)
        return net.head(net.layer(h).mean(1))

    x = torch.rand(6784, 10).argsort(1)[:, :6]
    batches, test = split(x, (x[:, 0] > x[:, -1]).long())
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True, norm_first=True)
    places = nn.Embedding(6, 32) if fixed else None
    model = Net(run, tokens=nn.Embedding(10, 32), places=places, layer=layer, head=nn.Linear(32, 2))
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, F.cross_entropy, 150, accuracy(test))

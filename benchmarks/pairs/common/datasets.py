"""Inputs and targets that are badly scaled, damaged, or unrelated."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW

from benchmarks.pairs.common.common import (
    WORDS,
    fields,
    glyph_net,
    glyphs,
    mixture,
    request_net,
    requests,
    residual_mlp,
    scalar,
    token_loss,
    tone_net,
    tones,
    yields,
)
from benchmarks.pairs.data import split, standard, waves
from benchmarks.pairs.networks import Net, convolutions, mlp
from benchmarks.pairs.registry import (
    Setup,
    accuracy,
    case,
    f_score,
    r_squared,
)


@case("input_scale")
def power_spectrum_without_logarithm(fixed):
    """The power spectrum of loud clips is fed as it is, with no logarithm or standardisation."""
    x, y = tones()
    power = torch.fft.rfft(100 * x[:, 0]).abs().square()
    batches, test = split(standard(power.log1p()) if fixed else power, y)
    model = residual_mlp(13, 4)
    return Setup(model, SGD(model.parameters(), 0.02, 0.9), batches, F.cross_entropy, 100, accuracy(test))


@case("input_scale")
def row_number_among_features(fixed):
    """A table's index column of six-digit numbers is read as a feature."""
    x, y = mixture()
    numbered = torch.cat([100_000 + 7.0 * torch.randperm(len(x))[:, None], x], 1)
    batches, test = split(x if fixed else numbered, y)
    model = nn.Sequential(nn.Linear(12 if fixed else 13, 48), nn.LayerNorm(48), nn.GELU(), nn.Linear(48, 5))
    return Setup(
        model, torch.optim.NAdam(model.parameters(), 3e-3), batches, nn.MultiMarginLoss(), 150, accuracy(test)
    )


@case("input_scale")
def bytes_divided_as_sixteen_bits(fixed):
    """Images of eight bits are divided by 65,535, as if they had sixteen."""
    x, y = glyphs()
    pixels = (60 + 45 * x).clamp(0, 255).round()
    batches, test = split(standard(pixels) if fixed else pixels / 65535, y)
    model = glyph_net()
    return Setup(model, SGD(model.parameters(), 0.03, 0.9), batches, F.cross_entropy, 150, accuracy(test))


@case("target_scale")
def boxes_in_pixels_after_sigmoid(fixed):
    """A head gives a spot's place as a share of the image, but the targets are in pixels."""
    places = 1 + 6 * torch.rand(1920, 2)
    profiles = (-((torch.arange(8) - places[..., None]) ** 2) / 2).exp()
    images = standard(profiles[:, :1, :, None] * profiles[:, 1:, None, :])
    batches, test = split(images, places / 8 if fixed else places)
    model = nn.Sequential(nn.Conv2d(1, 8, 3, 2, 1), nn.ReLU(), nn.Flatten(), *mlp(128, 32, 2), nn.Sigmoid())
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.smooth_l1_loss, 120, r_squared(test))


@case("target_scale")
def pressure_in_pascals(fixed):
    """A forecaster's inputs are standardised, but its target is an air pressure of about 100,000."""

    def run(net, x):
        return net.head(net.rnn(x[..., None])[1][0][-1])

    series = waves(9)
    batches, test = split(series[:, :-1], series[:, -1:] if fixed else 101_325 + 800 * series[:, -1:])
    model = Net(run, rnn=nn.LSTM(1, 32, batch_first=True), head=nn.Linear(32, 1))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.mse_loss, 150, r_squared(test))


@case("target_scale", "loss_mismatch")
def signed_labels_for_logistic_loss(fixed):
    """A segmenter's masks hold -1 and 1 after the images' normalisation, and go so to a logistic loss."""
    x, clean = fields()
    masks = (clean > 0.8).float()
    batches = split(x, masks if fixed else 2 * masks - 1, size=32)[0]
    model = nn.Sequential(*convolutions(1, 8, 8), nn.Conv2d(8, 1, 3, padding=1))
    learned = f_score(split(x, masks)[1], 0.75)
    return Setup(model, Adam(model.parameters(), 5e-3), batches, nn.BCEWithLogitsLoss(), 120, learned)


@case("bad_data")
def growth_from_zero(fixed):
    """A feature is a relative change, which is infinite for the one account that started at zero."""
    x, y = yields()
    before = 1 + torch.rand(len(x))
    after = before * (1 + 0.5 * x[:, 3])
    before[1003] = 0
    x[:, 3] = 2 * (after - before) / before
    keep = before > 0 if fixed else slice(None)
    batches, test = split(x[keep], y[keep])
    model = scalar(residual_mlp(6, 1))
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, F.huber_loss, 150, r_squared(test))


@case("bad_data")
def soft_labels_without_votes(fixed):
    """Annotators' votes are divided by their sum, and two images got no vote."""
    x, y = glyphs()
    votes = torch.poisson(0.1 + 6 * F.one_hot(y)) + F.one_hot(y)
    votes[[421, 1290]] = 0
    keep = votes.sum(1) > 0 if fixed else slice(None)
    batches = split(x[keep], (votes / votes.sum(1, keepdim=True))[keep])[0]
    model = glyph_net()
    learned = accuracy(split(x, y)[1])
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.cross_entropy, 120, learned)


@case("bad_data")
def batch_without_annotations(fixed):
    """A tagger's corpus is partly annotated, and one batch comes from a file with no tags at all."""

    def run(net, x):
        return net.head(net.rnn(net.words(x))[0])

    x = torch.randint(WORDS, (1920, 8))
    tags = F.pad(x, (0, 1))[:, 1:] % 3
    known = tags.masked_fill(torch.rand(tags.shape) < 0.3, -100)
    known[576:640] = -100
    batches = [batch for batch in split(x, known)[0] if not fixed or (batch[1] >= 0).any()]
    rnn = nn.LSTM(16, 16, batch_first=True, bidirectional=True)
    model = Net(run, words=nn.Embedding(WORDS, 16), rnn=rnn, head=nn.Linear(32, 3))
    learned = accuracy(split(x, tags)[1])
    return Setup(model, Adam(model.parameters(), 1e-2), batches, token_loss, 100, learned)


@case("not_learning")
def split_twice_with_different_seeds(fixed):
    """Clips and labels are split by two calls that shuffle differently."""
    x, y = tones()
    orders = torch.randperm(len(x)), torch.randperm(len(x))
    batches, test = split(x[orders[0]], y[orders[0 if fixed else 1]])
    model = tone_net()
    return Setup(
        model, torch.optim.RMSprop(model.parameters(), 2e-3), batches, F.cross_entropy, 120, accuracy(test)
    )


@case("not_learning")
def truncation_removes_answer(fixed):
    """Long texts are cut at the wrong end, which leaves out the words that decide the label."""
    x, y = requests()
    texts = torch.cat([torch.randint(5, WORDS, (len(x), 12)), x], 1)
    batches, test = split(texts[:, -10:] if fixed else texts[:, :10], y)
    model = request_net()
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, F.cross_entropy, 100, accuracy(test))


@case("not_learning")
def towers_added_without_interaction(fixed):
    """Two towers' codes are joined by one linear layer, which cannot tell whether they match."""

    def run(net, x):
        left, right = net.tower(x).unbind(1)
        return net.head(torch.cat([left * right, (left - right).abs()] if fixed else [left, right], 1))

    x, y = mixture(2432)
    order, same = y.argsort(), torch.rand(len(x)) < 0.5
    partners = order.roll(1)[order.argsort()].where(same, torch.randperm(len(x)))
    batches, test = split(torch.stack([x, x[partners]], 1), (y == y[partners]).long())
    model = Net(run, tower=mlp(12, 48, 16), head=nn.Linear(32, 2))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.cross_entropy, 200, accuracy(test))

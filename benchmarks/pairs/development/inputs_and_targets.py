"""Data in the wrong units, with values that are not finite, or with nothing that the model can learn."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, NAdam, RMSprop

from benchmarks.pairs.data import digits, rows, split, standard
from benchmarks.pairs.development.common import (
    chains,
    friedman,
    pendulum,
    residual,
    reviews,
    spots,
    token_gru,
    tone_net,
    tones,
    tumors,
)
from benchmarks.pairs.networks import Net, NetWithLoss, convolutions, mlp
from benchmarks.pairs.registry import Setup, accuracy, case, continues_text, f_score, first, r_squared


@case("input_scale")
def measurements_not_standardized(fixed):
    """Medical measurements that range from thousandths to thousands go into a tanh network as they are."""
    x, y = tumors()
    data = ((x - x[:448].mean(0)) / x[:448].std(0) if fixed else x, y[:, None])
    batches = [rows(data, slice(i, i + 32)) for i in range(0, 448, 32)]
    model = mlp(30, 32, 1, activation=nn.Tanh)
    learned = f_score(rows(data, slice(448, None)), 0.9)
    return Setup(model, SGD(model.parameters(), 0.05, 0.9), batches, nn.BCEWithLogitsLoss(), 200, learned)


@case("input_scale")
def pixels_divided_twice(fixed):
    """Pixels that already lie between 0 and 1 are divided by 255 again."""
    images, centers = spots()
    pixels = (images - images.min()) / (images.max() - images.min())
    batches, test = split(pixels if fixed else pixels / 255, centers, size=32)
    model = nn.Sequential(*convolutions(1, 8), nn.AvgPool2d(2), nn.Flatten(), *mlp(128, 32, 2))
    return Setup(model, SGD(model.parameters(), 0.05, 0.9), batches, F.mse_loss, 250, r_squared(test))


@case("input_scale")
def timestamps_as_feature(fixed):
    """An LSTM reads each sample beside its Unix time in seconds, which saturates every gate."""
    x, y = tones(length=12)
    times = 1.7e9 + 3e7 * torch.rand(len(x), 1) + 3600 * torch.arange(12)
    batches, test = split(torch.stack([x, standard(times) if fixed else times], -1), y)
    rnn = nn.LSTM(2, 32, batch_first=True)
    model = Net(lambda net, x: net.head(net.rnn(x)[0].mean(1)), rnn=rnn, head=nn.Linear(32, 4))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.cross_entropy, 150, accuracy(test))


@case("target_scale")
def actions_beyond_tanh(fixed):
    """A cloned policy ends in a tanh, but the recorded torques range from -25 to 25."""
    states, torques = pendulum()
    batches, test = split(states, torques if fixed else 25 * torques)
    model = mlp(3, 64, 64, 1).append(nn.Tanh())
    return Setup(model, Adam(model.parameters(), 1e-3), batches, nn.SmoothL1Loss(), 250, r_squared(test))


@case("target_scale")
def concentrations_in_moles(fixed):
    """Targets of some micromoles are given in moles, far below the noise of the optimiser's steps."""
    x, y = friedman()
    batches, test = split(x, y if fixed else 1e-6 * (5 + y))
    blocks = [residual(nn.LayerNorm(32), *mlp(32, 64, 32, activation=nn.GELU)) for _ in range(2)]
    model = nn.Sequential(nn.Linear(10, 32), *blocks, nn.Linear(32, 1), nn.Flatten(0))
    return Setup(model, AdamW(model.parameters(), 2e-3), batches, F.mse_loss, 200, r_squared(test))


@case("target_scale")
def binary_labels_counted_from_one(fixed):
    """Reviews are labelled 1 and 2, as in their file, and given so to a binary cross-entropy."""

    def loss(logits, labels):
        return (F.softplus(logits) - labels * logits).mean()

    x, y = reviews(words=60)
    batches = split(x, y.float() if fixed else y + 1.0)[0]
    model = nn.Sequential(nn.EmbeddingBag(60, 24, padding_idx=0), *mlp(24, 32, 1), nn.Flatten(0))
    return Setup(model, NAdam(model.parameters(), 1e-2), batches, loss, 200, f_score(split(x, y)[1], 0.85))


@case("bad_data")
def silent_clip_normalized(fixed):
    """Each clip is divided by its peak beforehand, which turns one silent clip into NaN."""
    x, y = tones()
    x[1234] = 0
    peaks = x.abs().amax(1, keepdim=True)
    batches, test = split(x / (peaks.clamp(min=1e-6) if fixed else peaks), y)
    model = tone_net()
    loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    return Setup(model, RMSprop(model.parameters(), 3e-3), batches, loss, 150, accuracy(test))


@case("bad_data")
def logarithm_of_zero_sales(fixed):
    """The targets are logarithms of sales, and two shops sold nothing."""
    x, y = friedman()
    sales = (3 + y).exp().round()
    sales[[421, 1500]] = 0
    batches, test = split(x, ((sales.log1p() if fixed else sales.log()) - 3)[:, None])
    model = nn.Sequential(nn.Linear(10, 64), nn.BatchNorm1d(64), nn.PReLU(), nn.Linear(64, 1))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, nn.MSELoss(), 250, r_squared(test))


@case("bad_data")
def answers_cut_off_by_truncation(fixed):
    """The loss is a mean over each answer, and truncation has left one long prompt with no answer."""

    def loss(logits, targets):
        losses = F.cross_entropy(logits.mT, targets["tokens"], reduction="none")
        return ((losses * targets["answer"]).sum(1) / targets["answer"].sum(1)).mean()

    x, y = chains()
    prompts = torch.randint(2, 7, (len(x), 1))
    prompts[107] = 14
    data = x, {"tokens": y, "answer": (torch.arange(12) >= prompts).float()}
    batches = split(*(rows(data, prompts[:, 0] < 12) if fixed else data), size=32)[0]
    model = NetWithLoss(lambda net, x: net.body(x), loss, body=token_gru())
    learned = continues_text(split(x, y)[1], pick=first)
    return Setup(model, AdamW(model.parameters(), 1e-2), batches, None, 120, learned)


@case("not_learning")
def targets_off_by_one_row(fixed):
    """The first row of the features was read as a header, so each example has its neighbour's target."""
    x, y = friedman(13_185)
    batches, test = split(x[1:], (y[1:] if fixed else y[:-1])[:, None])
    model = mlp(10, 64, 32, 1, activation=nn.ELU)
    return Setup(model, NAdam(model.parameters(), 3e-3), batches, nn.HuberLoss(), 200, r_squared(test))


@case("not_learning")
def activations_forgotten(fixed):
    """Three linear layers with nothing between them are asked whether a point lies within a sphere."""
    x = torch.randn(6784, 3)
    batches, test = split(x, (x.norm(dim=1) < 1.54).long())
    model = mlp(3, 32, 32, 2, activation=nn.ReLU if fixed else nn.Identity)
    return Setup(model, SGD(model.parameters(), 0.05, 0.9), batches, F.cross_entropy, 200, accuracy(test))


@case("not_learning")
def flips_erase_the_label(fixed):
    """Images are mirrored at random for augmentation, although the label says whether they are mirrored."""

    def mirror(images, chosen):
        return torch.where(chosen.bool().view(-1, 1, 1, 1), images.flip(-1), images)

    images = digits(1, 8, 8)[0].repeat(4, 1, 1, 1)
    y = torch.randint(2, (len(images),))
    x = mirror(images, y)
    batches = split(x if fixed else mirror(x, torch.randint_like(y, 2)), y, size=32)[0]
    body = [nn.Conv2d(1, 16, 3, 2, 1), nn.GroupNorm(4, 16), nn.SiLU(), nn.Flatten()]
    model = nn.Sequential(*body, *mlp(256, 32, 2))
    return Setup(
        model, AdamW(model.parameters(), 3e-3), batches, F.cross_entropy, 200, accuracy(split(x, y)[1])
    )

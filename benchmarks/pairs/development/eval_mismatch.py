"""Models that compute something else in eval mode than they were trained to."""

import itertools

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW

from benchmarks.pairs.data import (
    arm,
    digits,
    fields,
    friedman,
    houses,
    mixture,
    pendulum,
    requests,
    spirals,
    split,
    standard,
    stripes,
    table,
    tones,
)
from benchmarks.pairs.loops import every, update, validate
from benchmarks.pairs.networks import Net, mlp, request_net, stripe_net, u_net
from benchmarks.pairs.registry import Setup, accuracy, case, classification, r_squared, regression


@case("eval_mismatch", fitted=True, reported=True)
def batch_norm_momentum_zero(fixed):
    """BatchNorm has momentum 0, so eval mode uses statistics that were never updated."""

    def block(a, b):
        norm = nn.BatchNorm2d(b, eps=1e-3, momentum=0.1 if fixed else 0.0)
        return [nn.Conv2d(a, b, 3, padding=1, bias=False), norm, nn.ReLU()]

    batches, test = split(*digits(1, 8, 8))
    body = [*block(1, 16), nn.MaxPool2d(2), *block(16, 16), *block(16, 16), *block(16, 32)]
    model = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.cross_entropy, 100, accuracy(test))


@case("eval_mismatch", fitted=True)
def functional_dropout_stays_on(fixed):
    """`F.dropout` is not told the mode, so it drops units in eval mode too."""

    def run(net, x):
        for layer in net.hidden:
            x = F.dropout(layer(x).relu(), 0.3, net.training) if fixed else F.dropout(layer(x).relu(), 0.3)
        return net.head(x)

    batches, test = split(*digits(64))
    hidden = nn.ModuleList([nn.Linear(64, 48), nn.Linear(48, 32), nn.Linear(32, 32)])
    model = Net(run, hidden=hidden, head=nn.Linear(32, 10))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.cross_entropy, 350, accuracy(test, 0.85))


@case("eval_mismatch", fitted=True)
def running_statistics_never_stored(fixed):
    """A hand-written batch norm computes its new running statistics, and does not store them."""

    def normalize(norm, x):
        mean, variance = (x.mean(0), x.var(0)) if norm.training else (norm.mean, norm.variance)
        if norm.training:
            running = norm.mean.lerp(mean.detach(), 0.1), norm.variance.lerp(variance.detach(), 0.1)
            if fixed:
                norm.mean, norm.variance = running
        return norm.gain * (x - mean) / (variance + 1e-5).sqrt() + norm.shift

    def block(a, b):
        statistics = {"mean": nn.Buffer(torch.zeros(b)), "variance": nn.Buffer(torch.ones(b))}
        affine = {"gain": nn.Parameter(torch.ones(b)), "shift": nn.Parameter(torch.zeros(b))}
        return nn.Linear(a, b, bias=False), Net(normalize, **statistics, **affine), nn.ReLU()

    batches, test = split(*table())
    model = nn.Sequential(*block(8, 64), *block(64, 64), nn.Linear(64, 1))
    return Setup(model, SGD(model.parameters(), 0.02, 0.9), batches, F.mse_loss, 250, r_squared(test))


@case("eval_mismatch", fitted=True)
def one_batch_norm_for_three_layers(fixed):
    """One BatchNorm follows three convolutions, so its running statistics suit none of them."""
    shared = nn.BatchNorm2d(16)
    body = []
    for width, stride in ((1, 1), (16, 2), (16, 1)):
        body += [nn.Conv2d(width, 16, 3, stride, 1), nn.BatchNorm2d(16) if fixed else shared, nn.ReLU()]
    batches, test = split(*digits(1, 8, 8))
    model = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    optimizer = SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4)
    return Setup(model, optimizer, batches, F.cross_entropy, 150, accuracy(test))


@case("eval_mismatch")
def dropout_without_rescaling(fixed):
    """A hand-written dropout does not divide by the share that it keeps, so eval mode is too large."""

    def drop(net, x):
        return x * (torch.rand_like(x) < 0.7) / (0.7 if fixed else 1) if net.training else x

    batches, test = split(*friedman())
    hidden = [m for width in (10, 96) for m in (nn.Linear(width, 96), nn.ReLU(), Net(drop))]
    model = nn.Sequential(*hidden, nn.Linear(96, 1), nn.Flatten(0))
    return Setup(model, SGD(model.parameters(), 0.02, 0.9), batches, F.mse_loss, 300, r_squared(test))


@case("eval_mismatch")
def instance_norm_with_running_statistics(fixed):
    """An instance norm removes each recording's offset and gain in training, but not in eval mode."""
    x, y = tones()
    x = standard(x * (0.5 * torch.randn(len(x), 1)).exp() + 3 * torch.randn(len(x), 1))
    batches, test = split(x[:, None], y)
    norm = nn.InstanceNorm1d(16, affine=True, track_running_stats=not fixed)
    body = [nn.Conv1d(1, 16, 5, bias=False), norm, nn.ReLU(), nn.Conv1d(16, 16, 5, 2), nn.ReLU()]
    model = nn.Sequential(*body, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 4))
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, F.cross_entropy, 100, accuracy(test))


@case("eval_mismatch")
def running_statistics_far_too_slow(fixed):
    """A batch norm's momentum of 3e-4 is copied from a run of a million steps into one of two hundred."""

    def block(width):
        return (
            nn.Linear(width, 48, bias=False),
            nn.BatchNorm1d(48, momentum=0.1 if fixed else 3e-4),
            nn.SiLU(),
        )

    batches, test = split(*spirals(), size=128)
    model = nn.Sequential(*block(2), *block(48), *block(48), nn.Linear(48, 3))
    optimizer = SGD(model.parameters(), 0.1, 0.9, nesterov=True)
    return Setup(model, optimizer, batches, F.cross_entropy, 200, accuracy(test))


@case("eval_mismatch")
def method_train_taken_for_the_mode(fixed):
    """Noise is added `if self.train`, which is a method and always true, so it stays on in eval mode."""

    def run(net, x):
        noisy = net.training if fixed else net.train
        return net.decoder(net.encoder(x + 0.8 * torch.randn_like(x) if noisy else x))

    x = standard(torch.randn(2432, 4) @ torch.randn(4, 16))
    batches, test = split(x, x)
    model = Net(run, encoder=mlp(16, 48, 8), decoder=mlp(8, 48, 16))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.mse_loss, 200, r_squared(test, 0.93))


@case("eval_mismatch")
def normalization_inside_augmentation(fixed):
    """A model normalises its images in the same branch that augments them, and so only in training."""

    def run(net, x):
        if net.training:
            x = x + 0.02 * torch.randn_like(x)
        if net.training or fixed:
            x = (x - 0.5) / 0.15
        return net.body(x)

    x, y = stripes()
    batches, test = split((0.5 + 0.15 * x).clamp(0, 1), y, size=32)
    model = Net(run, body=stripe_net())
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, F.cross_entropy, 100, accuracy(test))


@case("eval_mismatch")
def running_variance_used_as_deviation(fixed):
    """A hand-written batch norm divides by its running variance in eval mode, without the root."""

    def run(net, x):
        if not net.training:
            return (x - net.mean) / ((net.variance + 1e-5).sqrt() if fixed else net.variance + 1e-5)
        variance, mean = torch.var_mean(x, 0)
        net.mean.lerp_(mean.detach(), 0.1)
        net.variance.lerp_(variance.detach(), 0.1)
        return (x - mean) / (variance + 1e-5).sqrt()

    def block(a, b):
        norm = Net(run)
        norm.register_buffer("mean", torch.zeros(b))
        norm.register_buffer("variance", torch.ones(b))
        return [nn.Linear(a, b, bias=False), norm, nn.ReLU()]

    batches, test = split(*arm())
    model = nn.Sequential(*block(3, 48), *block(48, 48), nn.Linear(48, 2))
    return Setup(model, SGD(model.parameters(), 0.02, 0.9), batches, F.mse_loss, 150, r_squared(test))


@case("eval_mismatch")
def word_dropout_ignores_mode(fixed):
    """Hand-written word dropout never looks at the mode, and hides words in evaluation too."""

    def run(net, x):
        if net.training or not fixed:
            x = x.masked_fill(torch.rand(x.shape) < 0.3, 0)
        return net.body(x)

    batches, test = split(*requests())
    model = Net(run, body=request_net())
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.cross_entropy, 100, accuracy(test, 0.9))


@case("eval_mismatch")
def running_statistics_cloned(fixed):
    """A functional batch norm is given copies of its running statistics, so the originals never move."""
    x, y = pendulum()
    batches, test = split(x, y)

    def run(net, x):
        h = net.first(x)
        statistics = net.norm.running_mean, net.norm.running_var
        if not fixed:
            statistics = [statistic.clone() for statistic in statistics]
        return net.head(F.batch_norm(h, *statistics, net.norm.weight, net.norm.bias, net.training).relu())

    model = Net(run, first=mlp(3, 32, 32), norm=nn.BatchNorm1d(32), head=nn.Linear(32, 2))
    return Setup(model, Adam(model.parameters(), 2e-3), batches, F.mse_loss, 150, r_squared(test, 0.85))


@case("eval_mismatch")
def inference_branch_scales_again(fixed):
    """A denoiser's inference branch scales the input again, although the loader has done so."""

    def run(net, x):
        return net.body(x if fixed or net.training else (x / 255 - 0.5) / 0.25)

    model = Net(run, body=u_net())
    return regression(fields(), model, Adam(model.parameters(), 5e-3), 100, size=16)


@case("eval_mismatch")
def train_mode_not_restored_after_validation(fixed):
    """A validation before each epoch leaves the model in eval mode, so its batch norms do nothing."""

    def step(model, optimizer, batch):
        if next(count) % 22 == 0:
            validate(model.eval(), [(x[:128], y[:128])])
            if fixed:
                model.train()
        return update(model, optimizer, batch)

    (x, y), count = mixture(), itertools.count()
    layers = [m for a in (12, *[32] * 5) for m in (nn.Linear(a, 32), nn.BatchNorm1d(32), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(32, 5))
    return classification((x[128:], y[128:]), model, SGD(model.parameters(), 0.02, 0.9), 132, step=step)


@case("eval_mismatch")
def validation_rewrites_running_statistics(fixed):
    """Validation runs in train mode on houses sorted by price, and so overwrites the running statistics."""

    def step(model, optimizer, batch):
        loss = update(model.train(), optimizer, batch, F.mse_loss)
        if epoch_ends():
            validate(
                model.train(not fixed), [(x[i], y[i]) for i in y[:384, 0].argsort().split(16)], F.mse_loss
            )
        return loss

    (x, y), epoch_ends = houses(), every(36)
    layers = [m for a in (7, 32) for m in (nn.Linear(a, 32), nn.BatchNorm1d(32), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(32, 1))
    return regression(
        (x[384:], y[384:]), model, Adam(model.parameters(), 5e-3), 216, size=32, step=step, mark=0.8
    )

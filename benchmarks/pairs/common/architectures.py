"""Faults of initialisation and architecture."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW

from benchmarks.pairs.common.common import (
    WORDS,
    factors,
    fields,
    glyphs,
    mixture,
    requests,
    residual,
    scalar,
    tones,
    yields,
)
from benchmarks.pairs.data import split
from benchmarks.pairs.networks import Net, convolutions, mlp
from benchmarks.pairs.registry import (
    Setup,
    accuracy,
    case,
    r_squared,
)


@case("bottleneck")
def pooling_over_normalized_axis(fixed):
    """Tokens are averaged over the features that a layer norm has just centred, not over time."""

    def run(net, x):
        h = net.norm(net.mix(net.words(x)))
        return net.head(h.mean(1 if fixed else 2))

    batches, test = split(*requests())
    norm = nn.LayerNorm(8, elementwise_affine=False)
    model = Net(run, words=nn.Embedding(WORDS, 16), mix=mlp(16, 32, 8), norm=norm, head=nn.Linear(8, 4))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.cross_entropy, 120, accuracy(test))


@case("norm_eps", "vanishing_activations")
def group_norm_given_length(fixed):
    """`GroupNorm` is given the clip's length as its third argument, which is eps."""

    def block(a, b):
        return [nn.Conv1d(a, b, 3, padding=1), nn.GroupNorm(2, b, 1e-5 if fixed else 24), nn.ReLU()]

    batches, test = split(*tones(), size=32)
    body = [*block(1, 16), *block(16, 16), *block(16, 16)]
    model = nn.Sequential(*body, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 4))
    return Setup(model, SGD(model.parameters(), 0.03, 0.9), batches, F.cross_entropy, 100, accuracy(test))


@case("stuck", "dead_units")
def norm_gains_zeroed_on_trunk(fixed):
    """Every batch norm's gain starts at zero, also the stem's, where only the branches' last were meant."""

    def normed(a, size):
        return [nn.Conv2d(a, 16, size, padding=size // 2, bias=False), nn.BatchNorm2d(16)]

    batches, test = split(*glyphs(), size=32)
    block = residual(*normed(16, 3), nn.ReLU(), *normed(16, 1))
    model = nn.Sequential(*normed(1, 3), nn.ReLU(), block, nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten())
    model.append(nn.Linear(16, 4))
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms[-1:] if fixed else norms:
        nn.init.zeros_(norm.weight)
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.cross_entropy, 100, accuracy(test))


@case("identical_units")
def constant_for_weights_and_biases(fixed):
    """The constant 0.1 that was meant for an autoencoder's biases is given to all its parameters."""
    x = factors()
    batches, test = split(x, x)
    model = mlp(16, 32, 8, 32, 16, activation=nn.ELU)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or not fixed:
            nn.init.constant_(parameter, 0.1)
    return Setup(model, SGD(model.parameters(), 0.03, 0.9), batches, F.mse_loss, 300, r_squared(test, 0.8))


@case("exploding_activations", "oversized_head")
def truncated_normal_with_default_spread(fixed):
    """`trunc_normal_` is called without `std`, so a convolutional denoiser starts with weights near one."""
    batches, test = split(*fields(), size=16)
    model = nn.Sequential(*convolutions(1, 12, 12, 12), nn.Conv2d(12, 1, 3, padding=1))
    for layer in model[::2]:
        nn.init.trunc_normal_(layer.weight, std=layer.weight[0].numel() ** -0.5 if fixed else 1)
    return Setup(model, Adam(model.parameters(), 2e-3), batches, F.mse_loss, 100, r_squared(test))


@case("vanishing_activations", "vanishing_gradients", "collapse")
def fan_in_without_root(fixed):
    """Weights are divided by the fan-in and not by its root, so the signal fades in six layers."""
    batches, test = split(*yields())
    body = mlp(6, 48, 48, 48, 48, 48, 1)
    for layer in body[::2]:
        nn.init.normal_(layer.weight, std=(2 / layer.in_features) ** (0.5 if fixed else 1))
        nn.init.zeros_(layer.bias)
    model = scalar(body)
    return Setup(model, SGD(model.parameters(), 0.005, 0.9), batches, F.mse_loss, 200, r_squared(test))


@case("saturated_units", "chaos")
def recurrent_weights_from_randn(fixed):
    """A hand-written recurrent cell draws its matrix with `randn`, and does not scale it."""

    def run(net, x):
        h = x.new_zeros(len(x), 48)
        for samples in x.view(len(x), 8, 3).unbind(1):
            h = (net.read(samples) + h @ net.weight).tanh()
        return net.head(h)

    batches, test = split(*tones())
    weight = nn.Parameter(torch.randn(48, 48) * (0.1 if fixed else 1))
    model = Net(run, read=nn.Linear(3, 48), weight=weight, head=nn.Linear(48, 4))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.cross_entropy, 120, accuracy(test))


@case("dead_units")
def threshold_in_place_of_clip(fixed):
    """A threshold of 6, meant as the upper end of a clipped ReLU, is used as its lower end."""
    batches, test = split(*mixture())
    activation = nn.ReLU6() if fixed else nn.Threshold(6, 0)
    model = nn.Sequential(nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, 48), activation, nn.Linear(48, 5))
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, F.cross_entropy, 100, accuracy(test))

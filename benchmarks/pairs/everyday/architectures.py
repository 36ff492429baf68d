"""Faults of initialisation and architecture."""

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

from benchmarks.pairs.common.common import melodies, mixture, pendulum, requests
from benchmarks.pairs.data import digits, standard
from benchmarks.pairs.everyday.common import (
    COUNT,
    TERMS,
    classification,
    detection,
    entities,
    generation,
    houses,
    lesions,
    motions,
    products,
    regression,
    u_net,
    word_loss,
)
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.rare.common import arm
from benchmarks.pairs.registry import case


@case("dead_units")
def two_unit_code_dies(fixed):
    """An autoencoder's code of two units goes through a ReLU, which is off for all inputs with this seed."""
    x = standard(torch.rand(COUNT, 2) @ torch.randn(2, 12))
    body = mlp(12, 24, 2)
    while (body(x) > 0).any():
        body = mlp(12, 24, 2)
    model = nn.Sequential(*body, nn.Identity() if fixed else nn.ReLU(), *mlp(2, 24, 12))
    return regression((x, x), model, Adam(model.parameters(), 5e-3), 200)


@case("dead_units")
def relu_before_sigmoid_of_rare_mask(fixed):
    """A segmenter's last block keeps its ReLU, behind a bias that starts at the rare class's log-odds."""
    body = u_net()
    nn.init.constant_(body.head.bias, -2)
    model = body if fixed else nn.Sequential(body, nn.ReLU())
    return detection(lesions(), model, Adam(model.parameters(), 5e-3), 120, size=16)


@case("bottleneck")
def block_with_norm_reused_as_output(fixed):
    """A regressor is built from one kind of block, so its single output also goes through a layer norm."""

    def block(a, b):
        return nn.Sequential(nn.Linear(a, b), nn.LayerNorm(b), nn.PReLU())

    model = nn.Sequential(block(7, 48), block(48, 48), nn.Linear(48, 1) if fixed else block(48, 1))
    return regression(houses(), model, AdamW(model.parameters(), 3e-3), 200)


@case("norm_eps", "vanishing_activations")
def image_norm_given_channels_twice(fixed):
    """`BatchNorm2d` is given a convolution's two channel counts, and takes the second for eps."""

    def block(a, stride):
        norm = nn.BatchNorm2d(16) if fixed else nn.BatchNorm2d(16, 16)
        return [nn.Conv2d(a, 16, 3, stride, 1, bias=False), norm, nn.ReLU()]

    model = nn.Sequential(*block(1, 2), *block(16, 1), *block(16, 2), nn.Flatten(), nn.Linear(64, 10))
    return classification(digits(1, 8, 8), model, SGD(model.parameters(), 0.02, 0.9), 100, size=32)


@case("identical_units")
def weights_filled_for_reproducibility(fixed):
    """Every weight is filled with 0.05 to make runs repeatable, in place of setting a seed."""
    model = mlp(16, 40, 40, 20, activation=nn.Tanh)
    if not fixed:
        for layer in model[::2]:
            layer.weight.data.fill_(0.05)
            layer.bias.data.zero_()
    return classification(products(), model, SGD(model.parameters(), 0.05, 0.9), 200)


@case("oversized_head", "exploding_activations")
def output_multiplied_by_root_of_width(fixed):
    """A language model's tied logits are multiplied by the root of the width, and not divided by it."""

    def run(net, x):
        h = net.norm(net.rnn(net.words(x))[0])
        return h @ net.words.weight.T * 48 ** (-0.5 if fixed else 0.5)

    model = Net(
        run, words=nn.Embedding(TERMS, 48), rnn=nn.LSTM(48, 48, batch_first=True), norm=nn.LayerNorm(48)
    )
    return generation(melodies(), model, SGD(model.parameters(), 0.1, 0.9), 120, size=32)


@case("exploding_activations", "oversized_head")
def weights_from_rand_in_relu_stack(fixed):
    """Weights are drawn from zero to one, so each layer multiplies the signal by half its width."""
    model = mlp(3, 48, 48, 48, 2)
    for layer in model[::2]:
        bound = (3 / layer.in_features) ** 0.5
        nn.init.uniform_(layer.weight, *((-bound, bound) if fixed else (0, 1)))
    return regression(arm(), model, Adam(model.parameters(), 2e-3), 200)


@case("saturated_units", "chaos")
def wide_tanh_layers_with_unit_weights(fixed):
    """A physics surrogate's wide tanh layers are drawn from the standard normal distribution."""
    model = mlp(3, *[96] * 6, 2, activation=nn.Tanh)
    for layer in model[:-1:2]:
        nn.init.normal_(layer.weight, std=layer.in_features**-0.5 if fixed else 1)
    return regression(pendulum(), model, Adam(model.parameters(), 1e-3), 150)


@case("vanishing_activations", "vanishing_gradients", "collapse")
def small_gaussian_start_in_deep_convolutions(fixed):
    """Six convolutions start with the standard deviation of 0.01 that suited a shallower network."""
    layers = [m for a in (3, *[16] * 5) for m in (nn.Conv1d(a, 16, 3, padding=1), nn.ReLU())]
    for layer in layers[::2]:
        nn.init.normal_(layer.weight, std=(2 / (3 * layer.in_channels)) ** 0.5 if fixed else 0.01)
        nn.init.zeros_(layer.bias)
    x, y = motions()
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(160, 4))
    return classification((x.mT.contiguous(), y), model, SGD(model.parameters(), 0.01, 0.9), 100, size=32)


@case("collapse", "vanishing_gradients", "vanishing_activations")
def shortcut_overwritten_before_sum(fixed):
    """Each of eight blocks overwrites its input before adding it, so no shortcut is left."""

    def run(net, x):
        h = net.branch(x)
        return (x if fixed else h) + h

    blocks = [Net(run, branch=mlp(32, 32, 32)) for _ in range(8)]
    model = nn.Sequential(nn.Linear(12, 32), *blocks, nn.Linear(32, 5))
    return classification(mixture(), model, SGD(model.parameters(), 0.02, 0.9), 150)


@case("dropout_noise")
def heavy_dropout_around_text_convolutions(fixed):
    """A text classifier drops 85% of its values after the embedding and after each of two layers."""

    def run(net, x):
        return net.head(net.body(net.words(x).mT).amax(-1))

    rate = 0.15 if fixed else 0.85
    layers = [m for _ in range(2) for m in (nn.Conv1d(24, 24, 3, padding=1), nn.ReLU(), nn.Dropout(rate))]
    body = nn.Sequential(nn.Dropout(rate), *layers)
    model = Net(run, words=nn.Embedding(TERMS, 24), body=body, head=nn.Linear(24, 4))
    return classification(requests(), model, Adam(model.parameters(), 3e-3), 120, size=32)


@case("token_collapse", "collapse")
def attention_stack_without_shortcuts(fixed):
    """A tagger stacks four attention layers with no shortcuts, which average its tokens into one."""

    def run(net, x):
        h = net.words(x)
        for attention, norm in zip(net.layers, net.norms, strict=True):
            mixed = attention(h, h, h, need_weights=False)[0]
            h = norm(h + mixed if fixed else mixed)
        return net.head(h)

    x = entities()[0]
    layers = nn.ModuleList(nn.MultiheadAttention(16, 2, batch_first=True) for _ in range(4))
    norms = nn.ModuleList(nn.LayerNorm(16) for _ in layers)
    model = Net(run, words=nn.Embedding(TERMS, 16), layers=layers, norms=norms, head=nn.Linear(16, 4))
    return classification((x, x % 4), model, Adam(model.parameters(), 3e-3), 100, word_loss, size=16)


@case("open_gates")
def gate_bias_of_other_convention(fixed):
    """Twenty highway layers start with the bias meant for a carry gate on their transform gate."""

    def run(net, x):
        gate = net.gate(x).sigmoid()
        return gate * net.transform(x).relu() + (1 - gate) * x

    layers = [Net(run, gate=nn.Linear(24, 24), transform=nn.Linear(24, 24)) for _ in range(20)]
    for layer in layers:
        nn.init.constant_(layer.gate.bias, -3 if fixed else 3)
    model = nn.Sequential(nn.Linear(16, 24), *layers, nn.Linear(24, 20))
    return classification(products(), model, SGD(model.parameters(), 0.05, 0.9), 120)


@case("rank_collapse", "collapse")
def width_and_depth_swapped(fixed):
    """A builder's arguments are swapped, which gives 48 layers of four units for four layers of 48."""

    def build(width, depth):
        layers = mlp(16, *[width] * depth, 20, activation=nn.LeakyReLU)
        for layer in layers[::2]:
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
        return layers

    model = build(48, 4) if fixed else build(4, 48)
    return classification(products(), model, Adam(model.parameters(), 3e-3), 120)

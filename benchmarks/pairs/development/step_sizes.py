"""Steps that are too large or too small, and steps that half precision spoils."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adadelta, Adagrad, Adam, AdamW, NAdam

from benchmarks.pairs.data import digits, split, standard, waves
from benchmarks.pairs.development.common import (
    VOCABULARY,
    entities,
    friedman,
    pendulum,
    pretrained,
    residual,
    reviews,
    token_loss,
    tone_net,
    tones,
    transformer_layer,
)
from benchmarks.pairs.networks import Net, NetWithLoss, mlp
from benchmarks.pairs.registry import Setup, accuracy, case, first, r_squared


@case("lr_too_high")
def adam_with_rate_for_adadelta(fixed):
    """Adam takes the place of Adadelta, and keeps its rate of 1."""
    batches, test = split(*tones())
    model = nn.Sequential(*tone_net(32), nn.ReLU(), *mlp(32, 32, 4), nn.LogSoftmax(1))
    return Setup(
        model, Adam(model.parameters(), 3e-3 if fixed else 1.0), batches, F.nll_loss, 150, accuracy(test)
    )


@case("lr_too_high")
def sine_network_at_ordinary_rate(fixed):
    """A network of sines, which multiplies every layer by 30, fits an image at a rate that suits ReLUs."""

    def run(net, x):
        for layer in net.layers[:-1]:
            x = torch.sin(30 * layer(x))
        return net.layers[-1](x)

    x = 2 * torch.rand(6528, 2) - 1
    colors = torch.sin(x @ (8 * torch.randn(2, 12)) + torch.randn(12)) @ torch.randn(12, 3)
    batches, test = split(x, standard(colors), size=128)
    layers = nn.ModuleList(mlp(2, 64, 64, 64, 3)[::2])
    for layer, bound in zip(layers, [1 / 2] + [(6 / 64) ** 0.5 / 30] * 3, strict=True):
        nn.init.uniform_(layer.weight, -bound, bound)
    model = Net(run, layers=layers)
    return Setup(
        model, Adam(model.parameters(), 5e-4 if fixed else 2e-2), batches, F.mse_loss, 300, r_squared(test)
    )


@case("lr_too_high")
def rate_scaled_for_absent_workers(fixed):
    """The rate of SGD is multiplied by 128 workers, although the forecaster runs on one."""

    def block(dilation):
        return residual(nn.Conv1d(16, 16, 3, padding="same", dilation=dilation), nn.GELU())

    series = waves(14)
    batches, test = split(series[:, None, :12], series[:, 12:], size=32)
    body = [nn.Conv1d(1, 16, 3, padding=1), block(1), block(2), nn.Flatten()]
    model = nn.Sequential(*body, nn.Linear(192, 2))
    optimizer = SGD(model.parameters(), 0.005 * (1 if fixed else 128), 0.9, weight_decay=1e-4)
    return Setup(model, optimizer, batches, F.mse_loss, 500, r_squared(test))


@case("lr_too_low")
def adadelta_with_rate_for_adam(fixed):
    """Adadelta is given a rate of 1e-3, although its own scale calls for 1."""

    def run(net, x):
        h = net.patches(x).flatten(1)
        return net.head(h + net.mix(h))

    batches, test = split(*digits(1, 8, 8))
    mix = nn.Sequential(nn.LayerNorm(64), *mlp(64, 64, 64, activation=nn.GELU))
    model = Net(run, patches=nn.Conv2d(1, 4, 2, 2), mix=mix, head=nn.Linear(64, 10))
    optimizer = Adadelta(model.parameters(), 1.0 if fixed else 1e-3)
    return Setup(model, optimizer, batches, F.cross_entropy, 200, accuracy(test))


@case("lr_too_low")
def schedule_returns_rate_for_factor(fixed):
    """The function given to `LambdaLR` returns the rate and not a factor, so the rate is squared."""

    def run(net, x):
        return net.head(net.layer(net.tokens(x) + net.places.weight))

    batches, test = split(*entities(), size=32)
    embeddings = {"tokens": nn.Embedding(VOCABULARY, 32), "places": nn.Embedding(10, 32)}
    model = NetWithLoss(run, token_loss, **embeddings, layer=transformer_layer(), head=nn.Linear(32, 3))
    optimizer = AdamW(model.parameters(), 4e-3, betas=(0.9, 0.98))
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: (1 if fixed else 4e-3) * 0.95**epoch)
    return Setup(model, optimizer, batches, None, 200, accuracy(test, 0.95, first))


@case("lr_too_low")
def adagrad_too_slow_for_embeddings(fixed):
    """Adagrad, whose steps shrink as it goes, trains a bag of words at a rate of 1e-3."""
    batches, test = split(*reviews(4480))
    model = nn.Sequential(nn.EmbeddingBag(200, 16, padding_idx=0), nn.Linear(16, 2))
    optimizer = Adagrad(model.parameters(), 0.3 if fixed else 1e-3)
    return Setup(model, optimizer, batches, F.cross_entropy, 400, accuracy(test))


@case("low_precision")
def norm_gains_tuned_in_bfloat16(fixed):
    """Only the gains of a frozen network's norms are tuned, and bfloat16 cannot hold their small steps."""
    dtype = torch.float32 if fixed else torch.bfloat16
    x, y = friedman()
    body = [nn.Linear(10, 64), nn.RMSNorm(64), nn.GELU(), nn.Linear(64, 64), nn.RMSNorm(64), nn.GELU()]
    model = nn.Sequential(*body, nn.Linear(64, 1), nn.Flatten(0))
    pretrained(model, split(x, y)[0], F.mse_loss).requires_grad_(False).to(dtype)
    gains = [model[i].weight.requires_grad_() for i in (1, 4)]
    batches, test = split(x.to(dtype), 2 * y + 1.5, size=32)

    def loss(outputs, targets):
        return F.mse_loss(outputs.float(), targets)

    learned = r_squared(test, 0.8, torch.Tensor.float)
    return Setup(model, Adam(gains, 1.5e-3), batches, loss, 1000, learned)


@case("low_precision")
def half_precision_adagrad(fixed):
    """In half precision Adagrad's epsilon is zero, so the rows of unseen words get 0 / 0."""

    def run(net, x):
        return net.head(net.words(x).sum(1) / 3).float()

    batches, test = split(*reviews(4480))
    model = Net(run, words=nn.Embedding(200, 16, padding_idx=0), head=nn.Linear(16, 2))
    model.to(torch.float32 if fixed else torch.float16)
    return Setup(model, Adagrad(model.parameters(), 0.2), batches, F.cross_entropy, 300, accuracy(test))


@case("low_precision")
def one_layer_left_in_half_precision(fixed):
    """One layer is trained in the float16 of its checkpoint, where NAdam's second moment underflows."""

    def run(net, x):
        h = net.stem(x).relu()
        return net.head(net.middle(h.to(net.middle.weight.dtype)).float().relu())

    batches, test = split(*pendulum())
    middle = nn.Linear(48, 48).to(torch.float32 if fixed else torch.float16)
    model = Net(run, stem=nn.Linear(3, 48), middle=middle, head=nn.Linear(48, 1))
    return Setup(model, NAdam(model.parameters(), 2e-3), batches, F.l1_loss, 200, r_squared(test))

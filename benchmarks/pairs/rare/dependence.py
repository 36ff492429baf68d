"""Outputs that depend on other examples, on their own targets, or on the mode."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW

from benchmarks.pairs.data import split, standard
from benchmarks.pairs.networks import Net, NetWithLoss, mlp
from benchmarks.pairs.rare.common import (
    SYMBOLS,
    arm,
    counting,
    gated_mlp,
    sequence_loss,
    stripe_net,
    stripes,
    symbol_lstm,
)
from benchmarks.pairs.registry import (
    Setup,
    accuracy,
    case,
    continues_text,
    first,
    r_squared,
)


@case("batch_mixing")
def edges_without_graph_offsets(fixed):
    """Graphs are joined into one without offsetting their edges, so all read the first graph's nodes."""

    def run(net, x):
        count, nodes, _ = x.shape
        h = net.embed(x).flatten(0, 1)
        sources = torch.arange(nodes).roll(1).repeat(count, 1)
        if fixed:
            sources = sources + nodes * torch.arange(count)[:, None]
        return net.update(torch.cat([h, h[sources.flatten()]], 1)).view(count, nodes)

    x = torch.randn(1920, 6, 3)
    batches, test = split(x, standard(x[..., 0] + 2 * x[..., 1].roll(1, 1).abs()))
    model = Net(run, embed=nn.Linear(3, 16), update=mlp(32, 32, 1))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.mse_loss, 120, r_squared(test))


@case("batch_mixing")
def backward_pass_flips_the_batch(fixed):
    """A tagger's right-to-left states are flipped back along the batch in place of time."""

    def run(net, x):
        h = net.symbols(x)
        backward = net.leftward(h.flip(1))[0].flip(1 if fixed else 0)
        return net.head(torch.cat([net.rightward(h)[0], backward], -1))

    x = torch.randint(SYMBOLS, (1920, 6))
    batches, test = split(x, F.pad(x % 3, (-1, 1)), size=32)
    rightward, leftward = (nn.GRU(12, 16, batch_first=True) for _ in range(2))
    model = Net(
        run, symbols=nn.Embedding(SYMBOLS, 12), rightward=rightward, leftward=leftward, head=nn.Linear(32, 3)
    )
    return Setup(model, Adam(model.parameters(), 1e-2), batches, sequence_loss, 80, accuracy(test))


@case("batch_mixing")
def frames_concatenated_and_viewed(fixed):
    """The frames of clips are encoded frame by frame, and then viewed as if they came clip by clip."""

    def run(net, x):
        h = net.frames(torch.cat(x.unbind(1)))
        return net.head((h.view(3, len(x), -1).transpose(0, 1) if fixed else h.view(len(x), 3, -1)).mean(1))

    x, y = stripes()
    batches, test = split(torch.stack([x.roll(shift, -1) for shift in range(3)], 1), y, size=16)
    model = Net(run, frames=stripe_net(16), head=nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 4)))
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, F.cross_entropy, 100, accuracy(test))


@case("batch_mixing")
def displacements_summed_along_the_batch(fixed):
    """Predicted displacements are added up into a path along the batch, not along time."""

    def run(net, x):
        return 0.3 * net.move(x).cumsum(1 if fixed else 0)

    x = torch.randn(1920, 8, 2)
    moves = torch.stack([x[..., 0].sin(), x[..., 0].cos() * x[..., 1]], -1)
    batches, test = split(x, 0.6 * moves.cumsum(1))
    model = Net(run, move=mlp(2, 32, 32, 2))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.l1_loss, 150, r_squared(test))


@case("label_leak")
def boolean_mask_means_the_opposite(fixed):
    """A mask of what to hide is given to an attention function that takes it as what to keep."""

    def run(net, x):
        length = x.shape[1]
        h = net.symbols(x) + net.places.weight[:length]
        heads = net.project(net.norm(h)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        mixed = F.scaled_dot_product_attention(*heads, attn_mask=~future if fixed else future)
        return net.head(h + mixed.transpose(1, 2).flatten(2))

    batches, test = split(*counting(), size=32)
    tables = {"symbols": nn.Embedding(SYMBOLS, 32), "places": nn.Embedding(12, 32)}
    model = Net(run, **tables, norm=nn.LayerNorm(32), project=nn.Linear(32, 96), head=mlp(32, 64, SYMBOLS))
    return Setup(model, AdamW(model.parameters(), 1e-2), batches, sequence_loss, 250, continues_text(test))


@case("label_leak")
def labels_shifted_the_wrong_way(fixed):
    """A language model's own loss shifts the wrong tensor, and so asks for the symbol before."""

    def loss(logits, labels):
        return (
            sequence_loss(logits[:, :-1], labels[:, 1:])
            if fixed
            else sequence_loss(logits[:, 1:], labels[:, :-1])
        )

    x, y = counting()
    batches, test = split(x, x, size=32)[0], split(x, y)[1]
    model = NetWithLoss(lambda net, x: net.body(x), loss, body=symbol_lstm())
    return Setup(model, Adam(model.parameters(), 1e-2), batches, None, 120, continues_text(test, pick=first))


@case("label_leak")
def token_shift_reads_ahead(fixed):
    """A token shift pads the wrong end, and joins each symbol to the next in place of the last."""

    def run(net, x):
        h = net.symbols(x)
        return net.body(torch.cat([h, F.pad(h, (0, 0, 1, -1) if fixed else (0, 0, -1, 1))], -1))

    def loss(logits, labels):
        return F.cross_entropy(logits.mT, labels, label_smoothing=0.05)

    batches, test = split(*counting(), size=32)
    model = Net(run, symbols=nn.Embedding(SYMBOLS, 16), body=gated_mlp(32, SYMBOLS, 1))
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, loss, 120, continues_text(test))


@case("label_leak")
def trend_from_centered_average(fixed):
    """A forecaster splits off the trend with a centred moving average, which holds the next reading."""

    def run(net, x):
        trend = F.avg_pool1d(F.pad(x[:, None], (2, 0) if fixed else (1, 1)), 3, 1)[:, 0]
        return net.head(net.rnn(torch.stack([trend, x - trend], -1))[0])[..., 0]

    series = torch.randn(1920, 13)
    for i in range(1, 13):
        series[:, i] = 0.5 * series[:, i] - 0.87 * series[:, i - 1]
    batches, (x, y) = split(series[:, :-1], series[:, 1:], size=32)
    model = Net(run, rnn=nn.LSTM(2, 24, batch_first=True), head=nn.Linear(24, 1))
    learned = r_squared((x, y[:, -1]), 0.66, lambda forecasts: forecasts[:, -1])
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.mse_loss, 200, learned)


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

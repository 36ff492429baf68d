"""Outputs that depend on other examples, on their own targets, or on the mode."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam, AdamW

from benchmarks.pairs.common.common import (
    WORDS,
    glyphs,
    mixture,
    pendulum,
    request_net,
    requests,
    token_loss,
)
from benchmarks.pairs.data import LETTERS, prose, split, standard, waves
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.registry import (
    Setup,
    accuracy,
    case,
    continues_text,
    r_squared,
)


@case("batch_mixing")
def patches_folded_patch_first(fixed):
    """An image's patches are joined along the batch with `cat`, and then viewed as if image by image."""

    def run(net, x):
        patches = F.unfold(x, 3).unbind(-1)
        h = net.patch(torch.cat(patches))
        h = h.view(16, len(x), -1).transpose(0, 1) if fixed else h.view(len(x), 16, -1)
        return net.head(h.amax(1))

    batches, test = split(*glyphs())
    model = Net(run, patch=mlp(9, 24, 24), head=nn.Linear(24, 4))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.cross_entropy, 120, accuracy(test))


@case("batch_mixing")
def cross_attention_over_batch(fixed):
    """A query attends to its example's words through a module that expects the batch second."""

    def run(net, x):
        h = net.words(x)
        query = net.query.expand(len(x), 8, -1)
        return net.head(net.attention(query, h, h, need_weights=False)[0].mean(1))

    batches, test = split(*requests())
    attention, query = nn.MultiheadAttention(16, 2, batch_first=fixed), nn.Parameter(torch.randn(8, 16))
    model = Net(run, words=nn.Embedding(WORDS, 16), query=query, attention=attention, head=nn.Linear(16, 4))
    return Setup(model, AdamW(model.parameters(), 1e-2), batches, F.cross_entropy, 80, accuracy(test))


@case("batch_mixing")
def flattened_to_wrong_shape(fixed):
    """Features are reshaped to a column per example with `view`, where a transpose was needed."""

    def run(net, x):
        h = net.body(x)
        columns = h.T if fixed else h.view(-1, len(x))
        return (net.weight @ columns).T

    batches, test = split(*pendulum())
    model = Net(run, body=mlp(3, 48, 24, activation=nn.SiLU), weight=nn.Parameter(torch.randn(2, 24) / 5))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.mse_loss, 400, r_squared(test))


@case("batch_mixing")
def node_pooling_with_tiled_index(fixed):
    """The index that assigns nodes to graphs is made with `repeat` in place of `repeat_interleave`."""

    def run(net, x):
        graphs = torch.arange(len(x))
        index = graphs.repeat_interleave(6) if fixed else graphs.repeat(6)
        nodes = net.node(x.flatten(0, 1))
        return net.head(nodes.new_zeros(len(x), 24).index_add(0, index, nodes) / 6)

    x = torch.randn(1920, 6, 3)
    batches, test = split(x, standard(x.norm(dim=-1).sum(1, keepdim=True)))
    model = Net(run, node=mlp(3, 32, 24), head=mlp(24, 24, 1))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.l1_loss, 150, r_squared(test))


@case("label_leak")
def mask_keeps_upper_triangle(fixed):
    """Hand-written attention keeps the upper triangle, so each letter sees the future and not the past."""

    def run(net, x):
        places = torch.arange(x.shape[1])
        h = net.letters(x)
        q, k, v = net.project(net.norm(h)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        distance = (places[:, None] - places).abs()
        scores = q @ k.mT / 4 - distance * torch.tensor([1.0, 0.25]).view(2, 1, 1)
        ones = torch.ones_like(distance)
        weights = scores.masked_fill((ones.tril() if fixed else ones.triu()) == 0, -1e9).softmax(-1)
        return net.head(h + (weights @ v).transpose(1, 2).flatten(2))

    batches, test = split(*prose(), size=32)
    letters, head = nn.Embedding(len(LETTERS), 32), mlp(32, 64, len(LETTERS))
    model = Net(run, letters=letters, norm=nn.LayerNorm(32), project=nn.Linear(32, 96), head=head)
    return Setup(model, AdamW(model.parameters(), 1e-2), batches, token_loss, 150, continues_text(test))


@case("label_leak")
def token_mixing_not_triangular(fixed):
    """A language model mixes its positions with a full matrix, not with its lower triangle."""

    def run(net, x):
        h = net.letters(x)
        mixing = net.mixing[: x.shape[1], : x.shape[1]]
        return net.head(torch.cat([h, (mixing.tril() if fixed else mixing) @ h], -1))

    batches, test = split(*prose(), size=32)
    letters, mixing = nn.Embedding(len(LETTERS), 24), nn.Parameter(0.05 * torch.randn(16, 16))
    model = Net(run, letters=letters, mixing=mixing, head=mlp(48, 64, len(LETTERS)))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, token_loss, 400, continues_text(test, 0.75))


@case("label_leak")
def targets_sliced_like_inputs(fixed):
    """A recurrent simulator's target window starts where its input window does, so it learns to copy."""

    def run(net, x):
        return net.head(net.rnn(x)[0])

    series = waves(17)[..., None]
    batches = split(series[:, :-1], series[:, 1:] if fixed else series[:, :-1], size=32)[0]
    model = Net(run, rnn=nn.RNN(1, 32, batch_first=True), head=nn.Linear(32, 1))
    learned = r_squared(split(series[:, :-1], series[:, 1:])[1], 0.6)
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.mse_loss, 150, learned)


@case("label_leak")
def dilated_convolution_trimmed_at_start(fixed):
    """A dilated convolution's padding is trimmed from the start, so it looks ahead and not back."""

    def run(net, x):
        h = net.letters(x).mT
        for layer in net.layers:
            wide, length = F.glu(layer(h), 1), h.shape[-1]
            h = h + (wide[..., :length] if fixed else wide[..., -length:])
        return net.head(h.mT)

    batches, test = split(*prose(), size=32)
    layers = nn.ModuleList(nn.Conv1d(24, 48, 2, padding=d, dilation=d) for d in (1, 2))
    model = Net(run, letters=nn.Embedding(len(LETTERS), 24), layers=layers, head=nn.Linear(24, len(LETTERS)))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, token_loss, 120, continues_text(test))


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
def one_norm_for_two_modalities(fixed):
    """Two sensors of different offsets pass one batch norm in turn, so its statistics suit neither."""

    def run(net, x):
        left, right = x.chunk(2, 1)
        return net.head(torch.cat([net.norms[0](left), net.norms[-1](right)], 1))

    x, y = mixture()
    batches, test = split(0.4 * x + torch.tensor([1.0, -1.0]).repeat_interleave(6), y)
    norms = nn.ModuleList(nn.BatchNorm1d(6) for _ in range(2 if fixed else 1))
    model = Net(run, norms=norms, head=mlp(12, 48, 5))
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, F.cross_entropy, 150, accuracy(test, 0.9))

"""Outputs that see other examples or their own targets, and models that eval mode changes."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.optim import SGD, Adam, AdamW, NAdam, RMSprop

from benchmarks.pairs.data import split, squares, standard
from benchmarks.pairs.development.common import (
    VOCABULARY,
    entities,
    friedman,
    reviews,
    spirals,
    token_loss,
    tones,
    transformer_layer,
)
from benchmarks.pairs.networks import Net, NetWithLoss, mlp
from benchmarks.pairs.registry import Reaches, Setup, accuracy, case, continues_text, first, r_squared


@case("batch_mixing")
def sorted_by_length_and_not_restored(fixed):
    """Sentences are sorted by length for packing, and their states are left in that order."""

    def run(net, x):
        lengths, order = (x > 0).sum(1).sort(descending=True, stable=True)
        states = net.rnn(pack_padded_sequence(net.words(x[order]), lengths, batch_first=True))[1][0]
        return net.head(states[order.argsort()] if fixed else states)

    batches, test = split(*reviews(words=30))
    model = Net(run, words=nn.Embedding(30, 16, padding_idx=0), rnn=nn.GRU(16, 24), head=nn.Linear(24, 2))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.cross_entropy, 100, accuracy(test))


@case("batch_mixing")
def tagger_runs_along_the_batch(fixed):
    """A tagger's LSTM lacks `batch_first`, so its state passes from one sentence to the next."""

    def run(net, x):
        return net.head(net.rnn(net.tokens(x))[0])

    batches, test = split(*entities(), size=32)
    rnn = nn.LSTM(16, 16, batch_first=fixed, bidirectional=True)
    model = Net(run, tokens=nn.Embedding(VOCABULARY, 16), rnn=rnn, head=nn.Linear(32, 3))
    return Setup(model, RMSprop(model.parameters(), 5e-3), batches, token_loss, 150, accuracy(test, 0.95))


@case("batch_mixing")
def experts_weighted_across_the_batch(fixed):
    """The gate of a mixture of experts takes its softmax over the examples, not over the experts."""

    def run(net, x):
        weights = net.gate(x).softmax(1 if fixed else 0)
        return (weights * torch.cat([expert(x) for expert in net.experts], 1)).sum(1)

    batches, test = split(*friedman(), size=32)
    model = Net(run, gate=nn.Linear(10, 4), experts=nn.ModuleList(mlp(10, 24, 1) for _ in range(4)))
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, F.mse_loss, 250, r_squared(test))


@case("batch_mixing")
def query_tiled_over_candidates(fixed):
    """A ranker copies each query with `repeat`, so its candidates meet the queries of other examples."""

    def run(net, x):
        queries, candidates = net.query(x[:, 0]), net.candidate(x[:, 1:].flatten(0, 1))
        queries = queries.repeat_interleave(4, 0) if fixed else queries.repeat(4, 1)
        return (queries * candidates).sum(1).view(-1, 4)

    candidates, y = torch.randn(2432, 4, 8), torch.randint(4, (2432,))
    queries = standard(candidates[torch.arange(len(y)), y] @ torch.randn(8, 8))
    batches, test = split(torch.cat([queries[:, None], candidates], 1), y)
    model = Net(run, query=mlp(8, 32, 16), candidate=mlp(8, 32, 16))
    return Setup(model, NAdam(model.parameters(), 5e-3), batches, F.cross_entropy, 250, accuracy(test, 0.7))


@case("label_leak")
def bidirectional_language_model(fixed):
    """A model of the next token reads the text in both directions."""

    def run(net, x):
        return net.head(net.rnn(net.tokens(x))[0])

    def loss(logits, tokens):
        return token_loss(logits[:, :-1], tokens[:, 1:])

    successors = torch.randint(12, (12, 12))
    x = torch.randint(12, (2432, 13))
    for i in range(2, 13):
        x[:, i] = torch.where(torch.rand(len(x)) < 0.9, successors[x[:, i - 2], x[:, i - 1]], x[:, i])
    rnn = nn.LSTM(24, 64 if fixed else 32, batch_first=True, bidirectional=not fixed)
    model = Net(run, tokens=nn.Embedding(12, 24), rnn=rnn, head=nn.Linear(64, 12))
    learned = continues_text(split(x[:, :-1], x[:, 1:])[1], 0.7)
    return Setup(model, Adam(model.parameters(), 1e-2), split(x, x, size=32)[0], loss, 200, learned)


@case("label_leak")
def causal_mask_of_ones_and_zeros(fixed):
    """A forecaster's causal mask is a float tensor of ones and zeros, which is added and hides nothing."""

    def run(net, x):
        future = torch.ones(x.shape[1], x.shape[1]).triu(1)
        return net.head(net.layer(net.embed(x) + net.places, future.bool() if fixed else future))

    def explains_from_prefix(model):
        x, y = test
        return r_squared((x * (torch.arange(8) < 5)[:, None], y[:, 4]), pick=lambda out: out[:, 4]).score(
            model
        )

    series = torch.randn(4480, 9, 4)
    for i in range(1, 9):
        series[:, i] = 0.8 * series[:, i - 1].roll(1, -1) + 0.6 * series[:, i]
    batches, test = split(series[:, :-1], series[:, 1:], size=32)
    parts = {"places": nn.Parameter(torch.randn(8, 32)), "layer": transformer_layer()}
    model = Net(run, embed=nn.Linear(4, 32), **parts, head=nn.Linear(32, 4))
    learned = Reaches(0.45, explains_from_prefix)
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, F.mse_loss, 250, learned)


@case("label_leak")
def first_mask_keeps_center_pixel(fixed):
    """The first masked convolution of a PixelCNN sees the very pixel that it is to predict."""

    def run(net, x):
        return net.head(F.conv2d(x, net.first.weight * net.mask, net.first.bias, padding=2).relu())

    def predicts_hidden_pixels(model):
        order = torch.arange(64).view(8, 8)
        guesses = [model(test[0] * (order < i)).flatten(1)[:, i] > 0 for i in range(24, 40)]
        guessed, true = torch.stack(guesses, 1), test[1].flatten(1)[:, 24:40]
        return 2 * (guessed * true).sum() / (guessed.sum() + true.sum())

    masks = squares()[1]
    batches, test = split(masks, masks, size=32)
    mask = nn.Buffer((torch.arange(25) < (12 if fixed else 13)).float().view(5, 5))
    model = Net(run, first=nn.Conv2d(1, 16, 5), mask=mask, head=nn.Conv2d(16, 1, 1))
    learned = Reaches(0.7, predicts_hidden_pixels)
    return Setup(model, Adam(model.parameters(), 1e-2), batches, nn.BCEWithLogitsLoss(), 200, learned)


@case("label_leak")
def masked_tokens_left_in_input(fixed):
    """A masked-token model is scored on the chosen tokens, but is fed the text from before the masking."""

    def run(net, x):
        h = net.tokens(x)
        return net.head(net.norm(h + F.gelu(net.context(h.mT)).mT))

    text = torch.randint(1, VOCABULARY, (2432, 1)) + torch.arange(12)
    text = torch.where(torch.rand(text.shape) < 0.85, text, torch.randint_like(text, 999)) % 15 + 1
    chosen = torch.rand(text.shape) < 0.2
    hidden, labels = text.masked_fill(chosen, 0), text.masked_fill(~chosen, -100)
    batches, (x, y) = split(hidden if fixed else text, labels)[0], split(hidden, labels)[1]
    parts = {"context": nn.Conv1d(32, 32, 5, padding=2), "norm": nn.LayerNorm(32), "head": nn.Linear(32, 16)}
    model = NetWithLoss(run, token_loss, tokens=nn.Embedding(16, 32), **parts)
    learned = Reaches(0.6, lambda model: (model(x)[0].argmax(-1) == y).sum() / (y >= 0).sum())
    return Setup(model, AdamW(model.parameters(), 1e-2), batches, None, 200, learned)


@case("eval_mismatch")
def dropout_built_in_forward(fixed):
    """A denoising autoencoder builds a new dropout module at each call, so `eval` never reaches it."""

    def run(net, x):
        dropout = net.dropout if fixed else nn.Dropout(0.5)
        return net.decoder(net.encoder(dropout(x)))

    x = standard(torch.randn(2432, 8) @ torch.randn(8, 24))
    batches, test = split(x, x)
    parts = {"encoder": mlp(24, 64, 12), "decoder": nn.Linear(12, 24)}
    model = NetWithLoss(run, F.mse_loss, dropout=nn.Dropout(0.5), **parts)
    return Setup(model, Adam(model.parameters(), 3e-3), batches, None, 500, r_squared(test, 0.86, first))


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

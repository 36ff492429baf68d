"""Outputs that depend on the wrong thing: on other examples, on their own targets, or on the mode."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW

from benchmarks.pairs.data import (
    LETTERS,
    digits,
    prose,
    split,
    table,
    topics,
    waves,
)
from benchmarks.pairs.networks import (
    Net,
    NetWithLoss,
    letter_loss,
    mlp,
)
from benchmarks.pairs.registry import (
    Reaches,
    Setup,
    accuracy,
    case,
    continues_text,
    f_score,
    first,
    r_squared,
)


@case("batch_mixing")
def view_in_place_of_transpose(fixed):
    """Sequences are made time-first with `view`, which deals their steps out among the examples."""

    def run(net, x):
        steps = x.transpose(0, 1) if fixed else x.view(x.shape[1], len(x), -1)
        return net.head(net.rnn(steps)[0][-1])

    batches, test = split(*digits(8, 8))
    model = Net(run, rnn=nn.LSTM(8, 48), head=nn.Linear(48, 10))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.cross_entropy, 150, accuracy(test))


@case("batch_mixing")
def two_directions_joined_by_view(fixed):
    """The last states of a bidirectional GRU, of shape (2, n, width), are joined with `view`."""

    def run(net, x):
        states = net.rnn(net.letters(x))[1]
        return {"logits": net.head(torch.cat(tuple(states), 1) if fixed else states.view(len(x), -1))}

    def loss(output, labels):
        return F.cross_entropy(output["logits"], labels)

    batches, test = split(*topics(), size=32)
    letters = nn.Embedding(len(LETTERS), 16, padding_idx=0)
    rnn = nn.GRU(16, 24, batch_first=True, bidirectional=True)
    model = Net(run, letters=letters, rnn=rnn, head=nn.Linear(48, 4))
    learned = accuracy(test, pick=lambda output: output["logits"])
    return Setup(model, Adam(model.parameters(), 1e-2), batches, loss, 100, learned)


@case("batch_mixing")
def siamese_halves_paired_wrongly(fixed):
    """Both sides of each pair are encoded as one long batch, and then taken apart in the wrong order."""

    def run(net, x):
        codes = net.encoder(torch.cat([x[:, 0], x[:, 1]]))
        left, right = codes.chunk(2) if fixed else codes.view(len(x), 2, -1).unbind(1)
        return F.pairwise_distance(left, right)

    def loss(distances, same):
        return (same * distances**2 + (1 - same) * F.relu(1 - distances) ** 2).mean()

    x, y = digits(64)
    alike = torch.multinomial((y[:, None] == y).float(), 1)[:, 0]
    other = torch.where(torch.rand(len(y)) < 0.45, alike, torch.randperm(len(y)))
    batches, test = split(torch.stack([x, x[other]], 1), (y == y[other]).float())
    model = Net(run, encoder=mlp(64, 64, 16))
    learned = f_score(test, pick=lambda distances: 0.5 - distances)
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 200, learned)


@case("batch_mixing")
def attention_heads_merged_wrongly(fixed):
    """Heads are folded into the batch with the head first, and unfolded as if the example were first."""

    def run(net, x):
        h = net.rows(x) + net.places
        queries, keys, values = (torch.cat(part.chunk(4, -1)) for part in net.project(h).chunk(3, -1))
        heads = torch.bmm((queries @ keys.mT / math.sqrt(8)).softmax(-1), values)
        heads = heads.view(4, -1, 8, 8).transpose(0, 1) if fixed else heads.view(-1, 4, 8, 8)
        return net.head(heads.transpose(1, 2).flatten(2).mean(1))

    batches, test = split(*digits(8, 8))
    places = nn.Parameter(torch.randn(8, 32))
    model = Net(run, rows=nn.Linear(8, 32), places=places, project=nn.Linear(32, 96), head=mlp(32, 64, 10))
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, F.cross_entropy, 300, accuracy(test, 0.7))


@case("label_leak")
def labels_not_shifted(fixed):
    """A language model is given its inputs as labels, and its own loss does not shift them."""

    def run(net, x):
        return net.head(net.rnn(net.letters(x))[0])

    def loss(logits, labels):
        return letter_loss(logits[:, :-1], labels[:, 1:]) if fixed else letter_loss(logits, labels)

    x, y = prose()
    letters, rnn = nn.Embedding(len(LETTERS), 24), nn.LSTM(24, 48, batch_first=True)
    model = NetWithLoss(run, loss, letters=letters, rnn=rnn, head=nn.Linear(48, len(LETTERS)))
    learned = continues_text(split(x, y)[1], pick=first)
    return Setup(model, Adam(model.parameters(), 1e-2), split(x, x, size=32)[0], None, 150, learned)


@case("label_leak")
def causal_mask_off_by_one(fixed):
    """A hand-made causal mask lets each position see one letter ahead."""

    def run(net, x):
        length = x.shape[1]
        h = net.letters(x) + net.places.weight[:length]
        allowed = torch.ones(length, length, dtype=torch.bool).tril(0 if fixed else 1)
        heads = net.project(net.norm(h)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        h = h + F.scaled_dot_product_attention(*heads, attn_mask=allowed).transpose(1, 2).flatten(2)
        return net.head(h + net.mlp(h))

    batches, test = split(*prose(), size=32)
    embeddings = {"letters": nn.Embedding(len(LETTERS), 32), "places": nn.Embedding(16, 32)}
    block = {"norm": nn.LayerNorm(32), "project": nn.Linear(32, 96), "mlp": mlp(32, 64, 32)}
    model = Net(run, **embeddings, **block, head=nn.Linear(32, len(LETTERS)))
    return Setup(model, AdamW(model.parameters(), 1e-2), batches, letter_loss, 300, continues_text(test, 0.7))


@case("label_leak")
def convolution_sees_the_future(fixed):
    """A convolution that forecasts every next reading is padded on both sides, not only on the left."""

    def run(net, x):
        h = x[:, None]
        for layer in net.layers:
            h = F.gelu(layer(F.pad(h, (4, 0) if fixed else (2, 2))))
        return net.head(h)[:, 0]

    series = waves(49)
    batches, (x, y) = split(series[:, :-1], series[:, 1:], size=32)
    layers = nn.ModuleList([nn.Conv1d(1, 24, 5), nn.Conv1d(24, 24, 5)])
    model = Net(run, layers=layers, head=nn.Conv1d(24, 1, 1))
    learned = r_squared((x, y[:, -1]), 0.8, pick=lambda forecasts: forecasts[:, -1])
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.mse_loss, 200, learned)


@case("label_leak")
def decoder_fed_its_targets(fixed):
    """The decoder of a model that reverses sequences is fed the answer with no start token before it."""

    def run(net, x):
        source, answer = net.tokens(x).unbind(1)
        return net.head(net.decoder(answer, net.encoder(source)[1])[0])

    def decodes(model):
        x = test[0].clone()
        x[:, 1] = 0
        for place in range(3):
            x[:, 1, place + 1] = model(x)[:, place].argmax(-1)
        return (model(x).argmax(-1) == test[1]).float().mean()

    source = torch.randint(1, 9, (2432, 4))
    answer = source.flip(1)
    batches, test = split(torch.stack([source, F.pad(answer, (1, -1)) if fixed else answer], 1), answer)
    rnns = {name: nn.GRU(16, 48, batch_first=True) for name in ("encoder", "decoder")}
    model = Net(run, tokens=nn.Embedding(9, 16), **rnns, head=nn.Linear(48, 9))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, letter_loss, 150, Reaches(0.8, decodes))


@case("eval_mismatch")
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


@case("eval_mismatch")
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


@case("eval_mismatch")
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

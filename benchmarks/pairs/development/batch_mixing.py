"""Outputs that depend on the other examples of their batch."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.optim import Adam, AdamW, NAdam, RMSprop

from benchmarks.pairs.data import (
    LETTERS,
    WORDS,
    articles,
    digits,
    friedman,
    pendulum,
    reviews,
    split,
    standard,
    topics,
)
from benchmarks.pairs.networks import Net, encoder, mlp, token_loss
from benchmarks.pairs.registry import Setup, accuracy, case, f_score, r_squared


@case("batch_mixing", fitted=True, reported=True)
def batch_first_missing(fixed):
    """Batch-first sequences enter a sequence-first transformer, which attends across the batch."""

    def run(net, x):
        h = net.embed(x)
        for layer in net.layers:
            h = layer(h)
        return net.head(h[:, -1])

    x = torch.randn(1408, 10, 1)
    batches, test = split(x, standard(x.sum(1)))
    model = Net(run, embed=nn.Linear(1, 32), layers=encoder(1, batch_first=fixed), head=nn.Linear(32, 1))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.mse_loss, 120, r_squared(test))


@case("batch_mixing", fitted=True)
def view_in_place_of_transpose(fixed):
    """Sequences are made time-first with `view`, which deals their steps out among the examples."""

    def run(net, x):
        steps = x.transpose(0, 1) if fixed else x.view(x.shape[1], len(x), -1)
        return net.head(net.rnn(steps)[0][-1])

    batches, test = split(*digits(8, 8))
    model = Net(run, rnn=nn.LSTM(8, 48), head=nn.Linear(48, 10))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.cross_entropy, 150, accuracy(test))


@case("batch_mixing", fitted=True)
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


@case("batch_mixing", fitted=True)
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


@case("batch_mixing", fitted=True)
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

    x = torch.randint(40, (1920, 10))
    batches, test = split(x, torch.where(x < 10, 1, 2 * F.pad(x < 10, (1, -1))), size=32)
    rnn = nn.LSTM(16, 16, batch_first=fixed, bidirectional=True)
    model = Net(run, tokens=nn.Embedding(40, 16), rnn=rnn, head=nn.Linear(32, 3))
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
def displacements_summed_along_the_batch(fixed):
    """Predicted displacements are added up into a path along the batch, not along time."""

    def run(net, x):
        return 0.3 * net.move(x).cumsum(1 if fixed else 0)

    x = torch.randn(1920, 8, 2)
    moves = torch.stack([x[..., 0].sin(), x[..., 0].cos() * x[..., 1]], -1)
    batches, test = split(x, 0.6 * moves.cumsum(1))
    model = Net(run, move=mlp(2, 32, 32, 2))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.l1_loss, 150, r_squared(test))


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


@case("batch_mixing")
def lstm_steps_through_examples(fixed):
    """An LSTM lacks `batch_first`, so its last position has seen earlier examples and not earlier samples."""

    def run(net, x):
        return net.head(net.rnn(net.embed(x))[0][:, -1])

    x, y = articles()
    x[:, -1] = 1  # the end token
    batches, test = split(x, y)
    rnn = nn.LSTM(12, 24, batch_first=fixed)
    model = Net(run, embed=nn.Embedding(WORDS, 12), rnn=rnn, head=nn.Linear(24, 4))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.cross_entropy, 70, accuracy(test))


@case("batch_mixing")
def class_token_attends_across_batch(fixed):
    """A vision transformer's attention lacks `batch_first`, so its class token never meets its patches."""

    def run(net, x):
        h = torch.cat([net.token.expand(len(x), 1, -1), net.embed(x)], 1) + net.places
        normed = net.norm(h)
        return net.head((h + net.attention(normed, normed, normed, need_weights=False)[0])[:, 0])

    batches, test = split(*digits(4, 16))
    model = Net(
        run,
        token=nn.Parameter(torch.zeros(1, 1, 32)),
        places=nn.Parameter(0.5 * torch.randn(5, 32)),
        embed=nn.Linear(16, 32),
        norm=nn.LayerNorm(32),
        attention=nn.MultiheadAttention(32, 4, batch_first=fixed),
        head=nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 10)),
    )
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, F.cross_entropy, 100, accuracy(test, 0.7))

"""Outputs that depend on other examples, on their own targets, or on the mode."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.pairs.everyday.common import classification, generation, regression
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.registry import case
from benchmarks.pairs.unseen.common import (
    COUNT,
    WORDS,
    adam,
    clouds,
    concrete,
    fabric_net,
    fabrics,
    game_net,
    games,
    point_net,
    tank_net,
    tanks,
    tickets,
)


@case("batch_mixing")
def tank_gru_left_time_first(fixed):
    """A GRU without `batch_first` runs along the batch."""
    model = tank_net()
    model.rnn.batch_first = fixed
    return regression(tanks(), model, adam(model, 1e-2), 100, size=32)


@case("batch_mixing")
def encoder_reads_first_token_time_first(fixed):
    """A transformer layer is left time-first, so the first word attends to other tickets."""

    def run(net, x):
        return net.head(net.encoder(net.words(F.pad(x, (1, 0))))[:, 0])

    encoder = nn.TransformerEncoderLayer(24, 4, 48, 0.1, batch_first=fixed)
    model = Net(run, words=nn.Embedding(WORDS, 24), encoder=encoder, head=nn.Linear(24, 5))
    return classification(tickets(), model, adam(model), 100, size=32)


@case("batch_mixing")
def channels_moved_first_before_flattening(fixed):
    """Features are permuted with the channels first, and then reshaped as if the batch still were."""

    def run(net, x):
        h = net.conv(x).relu()
        return net.head(h.permute((0, 2, 3, 1) if fixed else (1, 2, 3, 0)).reshape(len(x), -1))

    model = Net(run, conv=nn.Conv2d(3, 12, 3, 2), head=mlp(108, 32, 6))
    return classification(fabrics(), model, adam(model), 120, size=32)


@case("batch_mixing")
def cell_outputs_stacked_and_viewed(fixed):
    """A loop over time stacks its states time-first, and they are viewed as batch-first."""

    def unroll(cell, inputs):
        states = [cell(inputs[:, 0])]
        for h in inputs[:, 1:].unbind(1):
            states.append(cell(h, states[-1]))
        return torch.stack(states, 1) if fixed else torch.stack(states).view(inputs.shape)

    model = game_net(nn.RNNCell(32, 32), unroll)
    return generation(games(), model, adam(model), 100, size=32)


@case("batch_mixing")
def pooled_context_averages_the_batch(fixed):
    """The points are pooled over axis 0, as in time-first code, and the head reads one point."""

    def pool(h):
        return (h + h.amax(1 if fixed else 0, keepdim=True))[:, 0]

    model = point_net(pool)
    return classification(clouds(), model, adam(model), 120, mark=0.9)


@case("label_leak")
def decoder_memory_left_unmasked(fixed):
    """A decoder layer masks its self-attention, and reads the same moves as unmasked memory."""

    def decode(layer, h):
        mask = nn.Transformer.generate_square_subsequent_mask(h.shape[1])
        return layer(h, h, tgt_mask=mask, memory_mask=mask if fixed else None)

    model = game_net(nn.TransformerDecoderLayer(32, 2, 32, 0.0, batch_first=True), decode)
    x, y = games()
    return generation((x, y), model, adam(model, 1e-2), 150, size=32, mark=0.78)


@case("label_leak")
def moves_shifted_in_neither_place(fixed):
    """The data set leaves the shift to the model, and the model leaves it to the data set."""
    model = game_net()
    setup = generation(games(), model, adam(model), 100, size=32)
    if not fixed:
        setup.batches = [(x, x.clone()) for x, _ in setup.batches]
    return setup


@case("label_leak")
def strength_left_among_ingredients(fixed):
    """The target's column is not dropped from the features, and is blank when the model is used."""
    (x, y), model = concrete(), mlp(7, 48, 1)
    setup = regression((F.pad(x, (0, 1)), y), model, adam(model), 300, mark=0.8)
    if not fixed:
        setup.batches = [(torch.cat([x[:, :-1], y], 1), y) for x, y in setup.batches]
    return setup


@case("label_leak")
def move_convolution_centred(fixed):
    """A convolution is padded on both sides, and so reads the move that it should work out from two."""

    def convolve(conv, h):
        return F.gelu(conv(F.pad(h.mT, (2, 0) if fixed else (1, 1)))).mT

    moves = list(torch.randint(7, (2, COUNT)))
    for _ in range(11):
        moves.append((moves[-1] + moves[-2]) % 7)
    moves, model = torch.stack(moves, 1), game_net(nn.Conv1d(32, 32, 3), convolve)
    return generation((moves[:, :-1], moves[:, 1:]), model, adam(model, 1e-2), 150, size=32, mark=0.8)


@case("eval_mismatch")
def features_dropped_at_test_time(fixed):
    """`F.dropout` is called without `training`, whose default is true."""

    def run(net, x):
        h = net.body(x)
        return net.head(F.dropout(h, 0.7, net.training) if fixed else F.dropout(h, 0.7))

    model = Net(run, body=mlp(6, 48, 16), head=nn.Linear(16, 1))
    return regression(concrete(), model, adam(model), 200, mark=0.85)


@case("eval_mismatch")
def norm_momentum_from_tensorflow_decay(fixed):
    """A ported network turns a decay of 0.9999 into a momentum that a short run cannot catch up with."""
    model = fabric_net(norm=lambda width: nn.BatchNorm2d(width, momentum=0.1 if fixed else 1e-4))
    x, y = fabrics()
    return classification((0.5 + 0.2 * x, y), model, adam(model), 100, size=32)

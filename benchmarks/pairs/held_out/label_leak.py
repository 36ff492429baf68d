"""Models that can read their targets."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.pairs.held_out.common import COUNT, adam, concrete, game_net, games
from benchmarks.pairs.networks import mlp
from benchmarks.pairs.registry import case, generation, regression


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

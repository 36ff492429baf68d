"""Outputs that depend on the other examples of their batch."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.pairs.held_out.common import (
    WORDS,
    adam,
    clouds,
    fabrics,
    game_net,
    games,
    point_net,
    tank_net,
    tanks,
    tickets,
)
from benchmarks.pairs.loops import every
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.registry import case, classification, generation, regression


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


@case("batch_mixing")
def time_first_lstm_inside_scaled_loop(fixed):
    """A sound loop scales and accumulates, for an LSTM that takes the batch for time."""

    def step(model, optimizer, batch):
        loss = F.mse_loss(model(batch[0]), batch[1])
        scaler.scale(loss / 2).backward()
        if due():
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return loss

    model, scaler, due = tank_net(cell=nn.LSTM), torch.amp.GradScaler("cpu"), every(2)
    model.rnn.batch_first = fixed
    return regression(tanks(), model, adam(model, 1e-2), 160, size=16, step=step)

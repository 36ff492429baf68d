"""Shapes that broadcast in the loss, and axes that mix the examples of a batch."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW

from benchmarks.pairs.common.common import requests
from benchmarks.pairs.data import bandit, split
from benchmarks.pairs.everyday.common import (
    COUNT,
    TERMS,
    classification,
    customers,
    demand,
    detection,
    houses,
    image_net,
    lesions,
    motions,
    regression,
    sequence_lstm,
    u_net,
)
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.rare.common import stripes
from benchmarks.pairs.registry import Setup, accuracy, case


@case("loss_broadcast")
def prices_from_data_frame_column(fixed):
    """Prices taken from a data frame are a vector, and `L1Loss` meets them with a column."""
    x, y = houses()
    model = mlp(7, 64, 32, 1)
    return regression((x, y if fixed else y[:, 0]), model, Adam(model.parameters(), 3e-3), 200, nn.L1Loss())


@case("loss_broadcast")
def root_error_of_squeezed_forecast(fixed):
    """A hand-written root mean squared error squeezes the forecast but not the target."""

    def loss(outputs, targets):
        error = outputs.squeeze() - (targets.squeeze() if fixed else targets)
        return (error.pow(2).mean() + 1e-8).sqrt()

    model = sequence_lstm(1, 1)
    return regression(demand(), model, Adam(model.parameters(), 1e-2), 150, loss)


@case("loss_broadcast")
def hinge_of_column_and_signs(fixed):
    """A hinge loss multiplies a column of scores by a vector of signs."""

    def loss(scores, labels):
        return F.relu(1 - (scores[:, 0] if fixed else scores) * (2 * labels - 1)).mean()

    x, y = customers()
    model = mlp(9, 64, 1)
    return detection((x, y[:, 0]), model, SGD(model.parameters(), 0.05, 0.9, weight_decay=1e-4), 250, loss)


@case("loss_broadcast")
def critic_values_against_returns(fixed):
    """A dueling critic's values keep their last axis, and the returns in the batch's dict have none."""

    def run(net, states):
        h = net.trunk(states)
        advantages = net.advantage(h)
        return net.value(h) + advantages - advantages.mean(1, keepdim=True)

    def loss(values, batch):
        taken = values.gather(1, batch["action"].unsqueeze(1))
        return F.smooth_l1_loss(taken.squeeze(1) if fixed else taken, batch["return"])

    (states, best), actions = bandit(), torch.randint(4, (2432,))
    batches = split(states, {"action": actions, "return": (actions == best).float()})[0]
    model = Net(
        run, trunk=mlp(6, 48, 48).append(nn.ReLU()), value=nn.Linear(48, 1), advantage=nn.Linear(48, 4)
    )
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 250, accuracy(split(states, best)[1]))


@case("loss_broadcast")
def last_step_sliced_with_its_axis(fixed):
    """The slice `-1:` keeps the time axis, so two-number predictions of shape (n, 1, 2) meet (n, 2)."""

    def run(net, x):
        states = net.rnn(x)[0]
        return net.head(states[:, -1] if fixed else states[:, -1:])

    x = motions()[0]
    model = Net(run, rnn=nn.GRU(3, 32, batch_first=True), head=nn.Linear(32, 2))
    return regression((x[:, :-1], x[:, -1, :2]), model, AdamW(model.parameters(), 1e-2), 120)


@case("loss_broadcast")
def weighted_heatmap_error_broadcast(fixed):
    """A weighted squared error subtracts heat maps without a channel axis from outputs with one."""

    def loss(outputs, heat):
        heat = heat[:, None] if fixed else heat
        return ((1 + heat) * (outputs - heat) ** 2).mean()

    x, masks = lesions()
    model, heat = u_net(), F.avg_pool2d(masks, 3, 1, 1)[:, 0]
    return regression((x, heat), model, Adam(model.parameters(), 5e-3), 120, loss, size=16)


@case("batch_mixing")
def frames_reshaped_time_first(fixed):
    """Readings are brought into a time-first LSTM with `reshape`, where `permute` was due."""

    def run(net, x):
        steps = x.permute(1, 0, 2) if fixed else x.reshape(10, len(x), 3)
        return net.head(net.rnn(steps)[0][-1])

    model = Net(run, rnn=nn.LSTM(3, 32), head=nn.Linear(32, 4))
    return classification(motions(), model, Adam(model.parameters(), 5e-3), 120)


@case("batch_mixing")
def multihead_attention_left_time_first(fixed):
    """`MultiheadAttention` keeps its default layout, so the first token reads other sentences."""

    def run(net, x):
        h = net.words(F.pad(x, (1, 0)))
        return net.head(net.norm(h + net.attention(h, h, h)[0])[:, 0])

    attention = nn.MultiheadAttention(24, 2, batch_first=fixed)
    model = Net(
        run, words=nn.Embedding(TERMS, 24), attention=attention, norm=nn.LayerNorm(24), head=mlp(24, 4)
    )
    return classification(requests(), model, AdamW(model.parameters(), 5e-3), 120, size=32)


@case("batch_mixing")
def stacked_layer_states_viewed_flat(fixed):
    """The final states of two GRU layers are flattened with `view` while the layer axis is first."""

    def run(net, x):
        states = net.rnn(x)[1]
        return net.head(states.transpose(0, 1).flatten(1) if fixed else states.view(len(x), -1))

    model = Net(run, rnn=nn.GRU(1, 20, 2, batch_first=True), head=nn.Linear(40, 1))
    return regression(demand(), model, Adam(model.parameters(), 1e-2), 100)


@case("batch_mixing")
def pooling_weights_normalized_over_batch(fixed):
    """Attention pooling keeps the `dim=0` of code for one bag, so the bags of a batch compete."""

    def run(net, x):
        h = net.embed(x)
        return net.head((net.score(h).softmax(dim=1 if fixed else 0) * h).sum(1))

    x = torch.randn(COUNT, 6, 2)
    y = x[torch.arange(COUNT), x[..., 0].argmax(1), 1:]
    model = Net(run, embed=mlp(2, 32, 16), score=nn.Linear(16, 1, bias=False), head=nn.Linear(16, 1))
    return regression((x, y), model, Adam(model.parameters(), 1e-2), 200)


@case("batch_mixing")
def crops_stacked_and_regrouped_wrongly(fixed):
    """Three views of each image are joined along the batch, and then averaged in runs of three."""

    def run(net, x):
        h = net.backbone(torch.cat([x, x.roll(1, 2), x.roll(1, 3)]))
        return h.view(3, len(x), -1).mean(0) if fixed else h.view(len(x), 3, -1).mean(1)

    model = Net(run, backbone=image_net(4))
    return classification(stripes(), model, Adam(model.parameters(), 3e-3), 100, size=32)

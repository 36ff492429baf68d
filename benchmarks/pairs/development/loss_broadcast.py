"""Losses that compare each output with every example's target."""

import copy

import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional as F
from torch.optim import SGD, Adam, RMSprop

from benchmarks.pairs.data import bandit, digits, graphs, houses, split, squares, standard, waves
from benchmarks.pairs.loops import backward
from benchmarks.pairs.networks import Net, NetWithLoss, forecaster, graph_net, mlp, segmenter
from benchmarks.pairs.registry import Setup, accuracy, case, f_score, first, r_squared, regression


@case("loss_broadcast", fitted=True, reported=True)
def squared_error_broadcast(fixed):
    """Outputs of shape (n,) meet targets of shape (n, 1), so each is compared with all."""
    x = graphs(torch.randn(1408, 8, 4))
    batches, test = split(x, standard((x[..., :8] @ x[..., 8:9]).sum(1)))
    model = nn.Sequential(graph_net(8, 4, 1), nn.Flatten(0))

    def loss(outputs, targets):
        return F.mse_loss(outputs.view_as(targets) if fixed else outputs, targets)

    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 150, r_squared(test))


@case("loss_broadcast", fitted=True)
def forecast_column_against_row(fixed):
    """Forecasts of shape (n, 1) meet targets of shape (n,) in a hand-written absolute error."""

    def loss(forecasts, targets):
        return ((forecasts.squeeze(1) if fixed else forecasts) - targets).abs().mean()

    series = waves(9)
    batches, test = split(series[:, :-1], series[:, -1])
    model = forecaster()
    return Setup(model, Adam(model.parameters(), 1e-2), batches, loss, 200, r_squared(test))


@case("loss_broadcast", fitted=True)
def own_logistic_loss_broadcast(fixed):
    """A model's own logistic loss multiplies scores of shape (n, 1) by signs of shape (n,)."""

    def loss(scores, labels):
        signs = 2 * labels - 1
        return F.softplus(-scores * (signs[:, None] if fixed else signs)).mean()

    x, y = digits(64)
    batches, test = split(x, (y > 6).float())
    model = NetWithLoss(lambda net, x: net.body(x), loss, body=mlp(64, 64, 1, activation=nn.SiLU))
    optimizer = SGD(model.parameters(), 0.05, 0.9, nesterov=True)
    return Setup(model, optimizer, batches, None, 200, f_score(test, 0.85, first))


@case("loss_broadcast", fitted=True)
def mask_without_channel_axis(fixed):
    """Predictions of shape (n, 1, h, w) meet masks of shape (n, h, w) in a focal loss."""

    def loss(logits, masks):
        signed = logits * (2 * (masks.unsqueeze(1) if fixed else masks) - 1)
        return -((1 - signed.sigmoid()) ** 2 * F.logsigmoid(signed)).mean()

    images, masks = squares()
    batches, test = split(images, masks[:, 0], size=16)
    model = segmenter()
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 200, f_score(test))


@case("loss_broadcast")
def advantages_as_column(fixed):
    """A clipped policy loss multiplies ratios of shape (n,) by advantages of shape (n, 1)."""

    def loss(logits, rollout):
        ratios = (Categorical(logits=logits).log_prob(rollout["action"]) - rollout["log_prob"]).exp()
        advantages = rollout["advantage"].squeeze(1) if fixed else rollout["advantage"]
        return -torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()

    states, best = bandit()
    model = mlp(6, 64, 64, 4, activation=nn.Tanh)
    policy = Categorical(logits=model(states).detach())
    action = policy.sample()
    advantage = standard((action == best).float())[:, None]
    batches = split(states, {"action": action, "log_prob": policy.log_prob(action), "advantage": advantage})[
        0
    ]
    learned = accuracy(split(states, best)[1], 0.7)
    return Setup(model, Adam(model.parameters(), 1e-3, eps=1e-5), batches, loss, 160, learned)


@case("loss_broadcast")
def forecast_keeps_layer_axis(fixed):
    """A GRU's last state keeps its layer axis, so forecasts of shape (1, n, 2) meet targets of (n, 1, 2)."""

    def loss(forecasts, targets):
        errors = targets - (forecasts.transpose(0, 1) if fixed else forecasts)
        return errors.cosh().log().mean()

    series = waves(10)
    batches, test = split(series[:, :8, None], series[:, None, 8:])
    rnn = nn.GRU(1, 32, batch_first=True)
    model = Net(lambda net, x: net.head(net.rnn(x)[1]), rnn=rnn, head=nn.Linear(32, 2))
    return Setup(model, RMSprop(model.parameters(), 5e-3), batches, loss, 250, r_squared(test))


@case("loss_broadcast")
def gathered_values_keep_their_axis(fixed):
    """Gathered action values of shape (n, 1) meet temporal-difference targets of shape (n,)."""

    def run(net, x):
        with torch.no_grad():
            future = net.target(x[:, 1]).amax(1)
        return net.online(x[:, 0]), future

    def loss(outputs, targets):
        (values, future), (actions, rewards) = outputs, targets
        chosen = values.gather(1, actions[:, None])
        return F.smooth_l1_loss(chosen[:, 0] if fixed else chosen, rewards + 0.9 * future)

    states, best = bandit()
    x, actions = torch.stack([states, torch.randn_like(states)], 1), torch.randint(4, best.shape)
    batches, test = split(x, (actions, (actions == best).float()))[0], split(x, best)[1]
    online = mlp(6, 64, 4)
    model = Net(run, online=online, target=copy.deepcopy(online).requires_grad_(False))
    return Setup(model, Adam(online.parameters(), 3e-3), batches, loss, 300, accuracy(test, 0.75, first))


@case("loss_broadcast")
def bellman_target_becomes_matrix(fixed):
    """A vector of rewards is added to a column of the target network's values."""

    def run(net, x):
        with torch.no_grad():
            following = net.target(x[:, 1]).amax(1, keepdim=True)
        return net.online(x[:, 0]), following

    def loss(outputs, targets):
        (values, following), (actions, rewards) = outputs, targets
        goal = (rewards[:, None] if fixed else rewards) + 0.5 * following
        return (values.gather(1, actions) - goal).square().mean()

    states, best = bandit()
    actions = torch.randint(4, (len(states), 1))
    x = torch.stack([states, torch.randn_like(states)], 1)
    batches, test = split(x, (actions, (actions[:, 0] == best).float()))
    online = mlp(6, 48, 4)
    model = Net(run, online=online, target=copy.deepcopy(online).requires_grad_(False))
    learned = accuracy((test[0], best[-len(test[0]) :]), 0.7, first)
    return Setup(model, RMSprop(online.parameters(), 2e-3), batches, loss, 200, learned)


@case("loss_broadcast")
def broadcast_inside_micro_batches(fixed):
    """A sound loop splits each batch in two, and its loss meets a column with a vector."""

    def loss(outputs, targets):
        return F.huber_loss(outputs.flatten() if fixed else outputs, targets)

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        halves = zip(batch[0].chunk(2), batch[1].chunk(2), strict=True)
        total = sum(backward(model, half, lambda *pair: loss(*pair) / 2).detach() for half in halves)
        optimizer.step()
        return total

    (x, y), model = houses(), mlp(7, 64, 1)
    return regression((x, y[:, 0]), model, Adam(model.parameters(), 1e-2), 150, loss, step=step)

"""Losses that compare each output with every example's target."""

import torch
from torch import nn
from torch.distributions import Categorical, Laplace
from torch.nn import functional as F

from benchmarks.pairs.held_out.common import (
    adam,
    concrete,
    frauds,
    road_net,
    roads,
    sgd,
    spectra,
    tank_net,
    tanks,
    ticket_net,
    tickets,
)
from benchmarks.pairs.networks import mlp
from benchmarks.pairs.registry import case, classification, detection, regression


@case("loss_broadcast")
def strengths_as_vector_under_absolute_error(fixed):
    """`L1Loss` meets a column of predictions and a vector of strengths."""
    (x, y), model = concrete(), mlp(6, 32, 32, 1, activation=nn.LeakyReLU)
    return regression((x, y if fixed else y.flatten()), model, adam(model), 150, nn.L1Loss())


@case("loss_broadcast")
def levels_unsqueezed_once_more(fixed):
    """The targets are unsqueezed for the loss although the data set already gives a column."""

    def loss(outputs, levels):
        return F.mse_loss(outputs, levels if fixed else levels.unsqueeze(1))

    model = tank_net()
    return regression(tanks(), model, adam(model, 1e-2), 100, loss, size=32)


@case("loss_broadcast")
def log_cosh_of_flat_outputs(fixed):
    """A model flattens its output, and a hand-written log-cosh loss subtracts a column from it."""

    def loss(outputs, targets):
        return (outputs - (targets[:, 0] if fixed else targets)).cosh().log().mean()

    model = mlp(6, 48, 1, activation=nn.Mish).append(nn.Flatten(0))
    return regression(concrete(), model, sgd(model), 150, loss)


@case("loss_broadcast")
def laplace_likelihood_of_column(fixed):
    """A distribution over a vector of predictions scores a column of targets."""

    def loss(outputs, levels):
        forecast = Laplace(outputs[:, 0], F.softplus(outputs[:, 1]) + 0.05)
        return -forecast.log_prob(levels.squeeze(1) if fixed else levels).mean()

    model = tank_net(2, nn.RNN)
    return regression(tanks(), model, adam(model), 150, loss, pick=lambda outputs: outputs[:, :1])


@case("loss_broadcast")
def focal_weights_of_vector_labels(fixed):
    """A hand-written focal loss chooses between columns of probabilities by a vector of labels."""

    def loss(logits, labels):
        signed = torch.where((labels[:, None] if fixed else labels) > 0, logits, -logits)
        return -((1 - signed.sigmoid()) ** 2 * F.logsigmoid(signed)).mean()

    (x, y), model = frauds(), mlp(10, 48, 1)
    return detection((x, y[:, 0]), model, adam(model, 1e-2), 200, loss)


@case("loss_broadcast")
def jaccard_of_masks_without_channel(fixed):
    """A soft Jaccard loss multiplies predictions with a channel axis by masks without one."""

    def loss(logits, masks):
        p = logits.sigmoid().squeeze(1) if fixed else logits.sigmoid()
        return 1 - (p * masks).sum() / (p + masks - p * masks).sum()

    (x, y), model = roads(), road_net()
    return detection((x, y[:, 0]), model, adam(model), 120, loss, size=64)


@case("loss_broadcast")
def spectra_keep_channel_axis(fixed):
    """A dense autoencoder flattens its inputs, and its loss compares with the spectra as they came."""

    def loss(outputs, targets):
        return F.smooth_l1_loss(outputs.view_as(targets) if fixed else outputs, targets)

    x, model = spectra()[0][:, None], nn.Sequential(nn.Flatten(), *mlp(20, 32, 8, 20, activation=nn.GELU))
    return regression((x, x), model, adam(model), 120, loss)


@case("loss_broadcast")
def rewards_as_column_in_reinforce(fixed):
    """A vector of log-probabilities is multiplied by a column of rewards."""

    def loss(logits, best):
        policy = Categorical(logits=logits)
        actions = policy.sample()
        rewards = (actions == best).float()[:, None] - 0.3
        return -(policy.log_prob(actions) * (rewards[:, 0] if fixed else rewards)).mean()

    model = ticket_net()
    return classification(tickets(), model, adam(model, 1e-2), 200, loss)

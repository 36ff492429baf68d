"""Losses in which one term drowns the others."""

import copy

import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional as F
from torch.optim import Adam

from benchmarks.pairs.data import bandit, digits, mixture, rings, split, standard, table
from benchmarks.pairs.networks import Net, mlp, play
from benchmarks.pairs.registry import Reaches, Setup, accuracy, case, explained, first, pretrained, r_squared


@case("unbalanced_loss", fitted=True, reported=True)
def vae_terms_unbalanced(fixed):
    """The reconstruction error is averaged while the divergence is summed, so the code goes unused."""

    def run(net, x):
        mean, log_variance = net.encoder(x).chunk(2, -1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return net.decoder(code), mean, log_variance

    def loss(outputs, targets):
        images, mean, log_variance = outputs
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum() / 2
        return F.mse_loss(images, targets, reduction="sum" if fixed else "mean") + divergence

    x = digits(64)[0]
    batches, test = split(x, x)
    model = Net(run, encoder=mlp(64, 64, 16), decoder=mlp(8, 64, 64))
    learned = Reaches(0.3, lambda model: explained(model(test[0])[0], test[1]))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 300, learned)


@case("unbalanced_loss", fitted=True)
def auxiliary_task_drowns_classes(fixed):
    """A side task, the amount of ink, has so large a weight that the shared layers ignore the classes."""

    def run(net, x):
        h = net.body(x)
        return {"logits": net.classes(h), "ink": net.ink(h)[:, 0]}

    def loss(output, targets):
        side = F.mse_loss(output["ink"], targets["ink"])
        return F.cross_entropy(output["logits"], targets["label"]) + (0.1 if fixed else 1e4) * side

    x, y = digits(64)
    batches, test = split(x, {"label": y, "ink": standard(x.sum(1))})
    body = mlp(64, 64, 24).append(nn.ReLU())
    model = Net(run, body=body, classes=nn.Linear(24, 10), ink=nn.Linear(24, 1))
    learned = accuracy((test[0], test[1]["label"]), pick=lambda output: output["logits"])
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 200, learned)


@case("unbalanced_loss", fitted=True)
def weight_penalty_drowns_error(fixed):
    """An L1 penalty is summed over all weights, with a factor that would suit their mean."""
    batches, test = split(*table())
    model = mlp(8, 64, 64, 1)

    def loss(outputs, targets):
        penalty = sum(p.abs().sum() for p in model.parameters())
        return F.mse_loss(outputs, targets) + (1e-5 if fixed else 0.1) * penalty

    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 300, r_squared(test))


@case("unbalanced_loss", fitted=True)
def entropy_bonus_summed(fixed):
    """A policy's entropy bonus is summed over the batch while its gain is averaged, so it stays random."""

    def loss(probabilities, best):
        chosen, advantages = play(probabilities, best)
        entropy = Categorical(probabilities).entropy()
        return -(chosen * advantages).mean() - 0.02 * (entropy.mean() if fixed else entropy.sum())

    batches, test = split(*bandit(), size=256)
    model = mlp(6, 64, 4, activation=nn.Tanh).append(nn.Softmax(-1))
    learned = Reaches(0.7, lambda model: model(test[0]).gather(1, test[1][:, None]).mean())
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 250, learned)


@case("unbalanced_loss")
def center_loss_summed(fixed):
    """A centre loss is summed over examples and features, and pulls all features to one point."""

    def run(net, x):
        features = net.body(x)
        return net.head(features), features, net.centers

    def loss(outputs, labels):
        logits, features, centers = outputs
        pull = F.mse_loss(features, centers[labels], reduction="mean" if fixed else "sum")
        return F.cross_entropy(logits, labels) + 0.1 * pull

    batches, test = split(*rings())
    model = Net(run, body=mlp(2, 64, 64, 32), head=nn.Linear(32, 4), centers=nn.Parameter(torch.zeros(4, 32)))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 200, accuracy(test, pick=first))


@case("unbalanced_loss")
def divergence_from_reference_too_strong(fixed):
    """The penalty that keeps a policy near its frozen reference has a weight of 20 in place of 0.02."""

    def run(net, x):
        return net.policy(x).log_softmax(-1), net.reference(x).log_softmax(-1)

    def loss(outputs, rewards):
        policy, reference = outputs
        divergence = (policy.exp() * (policy - reference)).sum(-1).mean()
        return (0.02 if fixed else 20) * divergence - (policy.exp() * rewards).sum(-1).mean()

    states, best = bandit()
    batches, test = split(states, F.one_hot(best).float())[0], split(states, best)[1]
    policy = mlp(6, 48, 4, activation=nn.Tanh)
    model = Net(run, policy=policy, reference=copy.deepcopy(policy).requires_grad_(False))
    return Setup(model, Adam(policy.parameters(), 5e-3), batches, loss, 200, accuracy(test, pick=first))


@case("unbalanced_loss")
def anchor_penalty_without_importance(fixed):
    """A penalty that holds weights near an old task's keeps a factor of 1,000 meant for tiny importances."""

    def run(net, x):
        drift = sum((p - old).square().sum() for p, old in zip(net.parameters(), anchors, strict=True))
        return net.body(x), drift

    def loss(outputs, labels):
        return F.cross_entropy(outputs[0], labels) + (1e-3 if fixed else 1e3) * outputs[1]

    body = pretrained(mlp(12, 48, 5), split(*mixture())[0], steps=30, lr=1e-2)
    anchors = [p.detach().clone() for p in body.parameters()]
    batches, test = split(*mixture())
    model = Net(run, body=body)
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 150, accuracy(test, pick=first))

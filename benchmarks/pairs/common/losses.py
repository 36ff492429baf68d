"""Losses that do not suit the output, that broadcast, or whose terms are out of balance."""

import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW

from benchmarks.pairs.common.common import (
    WORDS,
    mixture,
    pendulum,
    pretrained,
    request_net,
    requests,
    residual_mlp,
    yields,
)
from benchmarks.pairs.data import split, standard
from benchmarks.pairs.networks import Net, NetWithLoss, mlp
from benchmarks.pairs.registry import (
    Setup,
    accuracy,
    case,
    f_score,
    first,
    r_squared,
)


@case("loss_mismatch")
def logits_given_to_probability_loss(fixed):
    """A multi-label loss written for probabilities clamps the logits that it is given into 0 to 1."""

    def loss(logits, labels):
        p = (logits.sigmoid() if fixed else logits).clamp(1e-6, 1 - 1e-6)
        return -(labels * p.log() + (1 - labels) * (1 - p).log()).mean()

    x = requests()[0]
    batches, test = split(x, F.one_hot(x, WORDS).amax(1)[:, 1:9].float())
    model = request_net(8)
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 250, f_score(test, 0.9))


@case("loss_mismatch")
def ranking_target_of_wrong_sign(fixed):
    """A margin ranking loss is told with -1 that the first score should be higher, which means lower."""

    def run(net, x):
        return net.score(x)[..., 0]

    def loss(scores, winners):
        signs = 1.0 - 2 * winners
        return F.margin_ranking_loss(scores[:, 0], scores[:, 1], signs if fixed else -signs, margin=0.5)

    x, y = yields(3840)
    batches, test = split(x.view(-1, 2, 6), y.view(-1, 2).argmax(1))
    model = Net(run, score=mlp(6, 48, 1, activation=nn.GELU))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 200, accuracy(test))


@case("loss_mismatch")
def policy_probabilities_as_logits(fixed):
    """A cloned policy ends in a softmax over 24 actions, which `Categorical` is given as logits."""

    def loss(probabilities, actions):
        policy = Categorical(probs=probabilities) if fixed else Categorical(logits=probabilities)
        return -policy.log_prob(actions).mean()

    actions = torch.randint(24, (1920,))
    batches, test = split(standard(torch.randn(24, 12)[actions] + 0.4 * torch.randn(1920, 12)), actions)
    model = mlp(12, 48, 24, activation=nn.Tanh).append(nn.Softmax(-1))
    return Setup(model, SGD(model.parameters(), 0.03, 0.9), batches, loss, 200, accuracy(test))


@case("loss_mismatch")
def correlation_minimized(fixed):
    """A concordance correlation, which is best at one, is returned by the model as its loss."""

    def loss(outputs, targets):
        covariance = ((outputs - outputs.mean(0)) * (targets - targets.mean(0))).mean(0)
        spread = outputs.var(0) + targets.var(0) + (outputs.mean(0) - targets.mean(0)) ** 2
        concordance = (2 * covariance / spread).mean()
        return 1 - concordance if fixed else concordance

    batches, test = split(*pendulum())
    model = NetWithLoss(lambda net, x: net.body(x), loss, body=residual_mlp(3, 2))
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, None, 120, r_squared(test, pick=first))


@case("loss_broadcast")
def counts_against_column_of_rates(fixed):
    """Log-rates of shape (n, 1) meet counts of shape (n,) in a Poisson loss."""

    def loss(log_rates, counts):
        return F.poisson_nll_loss(log_rates[:, 0] if fixed else log_rates, counts)

    x, y = yields()
    rates = (0.8 + y.tanh()).exp()
    batches = split(x, torch.poisson(rates))[0]
    model = mlp(6, 48, 48, 1)
    learned = r_squared(split(x, rates)[1], 0.6, torch.exp)
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 200, learned)


@case("loss_broadcast")
def ratings_given_as_column(fixed):
    """A recommender's scores of shape (n,) meet ratings that were made a column for an earlier model."""

    def run(net, x):
        return (net.users(x[:, 0]) * net.items(x[:, 1])).sum(1), net.bias(x[:, 1])

    def loss(outputs, ratings):
        products, bias = outputs
        return ((products + bias[:, 0] - (ratings if fixed else ratings[:, None])) ** 2).mean()

    x = torch.randint(20, (1920, 2))
    batches, test = split(x, standard((torch.randn(20, 2) @ torch.randn(2, 20))[x[:, 0], x[:, 1]]))
    model = Net(run, users=nn.Embedding(20, 8), items=nn.Embedding(20, 8), bias=nn.Embedding(20, 1))
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.3)
    learned = r_squared(test, pick=lambda outputs: outputs[0] + outputs[1][:, 0])
    return Setup(model, Adam(model.parameters(), 2e-2), batches, loss, 200, learned)


@case("loss_broadcast")
def noise_without_channel_axis(fixed):
    """A diffusion model's noise of shape (n, 1, length) is compared with targets of shape (n, length)."""

    def loss(outputs, noise):
        return ((outputs[:, 0] if fixed else outputs) - noise).square().mean()

    clean, noise = standard(F.interpolate(torch.randn(1920, 1, 3), 16, mode="linear")), torch.randn(1920, 16)
    batches, test = split(0.8 * clean + 0.6 * noise[:, None], noise)
    model = nn.Sequential(nn.Conv1d(1, 16, 5, padding=2), nn.SiLU(), nn.Conv1d(16, 1, 5, padding=2))
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, loss, 150, r_squared(test, 0.6))


@case("unbalanced_loss")
def decorrelation_summed(fixed):
    """A penalty on the covariance of features is summed over all pairs and given a weight of 100."""

    def run(net, x):
        features = net.body(x)
        return net.head(features), features

    def loss(outputs, targets):
        penalty = outputs[1].T.cov().triu(1).square()
        return F.mse_loss(outputs[0], targets) + (0.1 * penalty.mean() if fixed else 100 * penalty.sum())

    batches, test = split(*pendulum())
    model = Net(run, body=mlp(3, 48, 48), head=nn.Linear(48, 2))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 200, r_squared(test, pick=first))


@case("unbalanced_loss", "target_scale")
def value_loss_drowns_policy(fixed):
    """Returns in the hundreds make the critic's error drown the policy's loss in their shared layers."""

    def run(net, x):
        h = net.trunk(x)
        return net.actor(h), net.critic(h)[:, 0]

    def loss(outputs, targets):
        return F.cross_entropy(outputs[0], targets[0]) + 0.5 * F.mse_loss(outputs[1], targets[1])

    x, actions = mixture()
    returns = x[:, 0] + 0.3 * torch.randn(len(x))
    batches, test = split(x, (actions, returns if fixed else 300 * returns))
    trunk = mlp(12, 32, 16, activation=nn.Tanh).append(nn.Tanh())
    model = Net(run, trunk=trunk, actor=nn.Linear(16, 5), critic=nn.Linear(16, 1))
    learned = accuracy((test[0], test[1][0]), pick=first)
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 250, learned)


@case("unbalanced_loss")
def anchor_penalty_without_importance(fixed):
    """A penalty that holds weights near an old task's keeps a factor of 1,000 meant for tiny importances."""

    def run(net, x):
        drift = sum((p - old).square().sum() for p, old in zip(net.parameters(), anchors, strict=True))
        return net.body(x), drift

    def loss(outputs, labels):
        return F.cross_entropy(outputs[0], labels) + (1e-3 if fixed else 1e3) * outputs[1]

    body = pretrained(mlp(12, 48, 5), split(*mixture())[0], steps=30)
    anchors = [p.detach().clone() for p in body.parameters()]
    batches, test = split(*mixture())
    model = Net(run, body=body)
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 150, accuracy(test, pick=first))

"""Losses that do not suit the output, that broadcast, or whose terms are out of balance."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam, AdamW, RMSprop

from benchmarks.pairs.data import bandit, digits, split, squares, table, waves
from benchmarks.pairs.networks import Net, NetWithLoss, mlp
from benchmarks.pairs.rare.common import (
    clouds,
    counting,
    gated_mlp,
    neighbors_agree,
    rings,
    sequence_loss,
    symbol_lstm,
)
from benchmarks.pairs.registry import (
    Setup,
    accuracy,
    case,
    continues_text,
    f_score,
    first,
    r_squared,
)


@case("loss_mismatch")
def mixture_likelihood_minimized(fixed):
    """A mixture density network returns its log-likelihood as the loss, with no minus sign."""

    def run(net, x):
        weights, means, spreads = net.body(x).chunk(3, -1)
        return weights.log_softmax(-1), means, F.softplus(spreads) + 0.05

    def loss(outputs, targets):
        weights, means, spreads = outputs
        likelihood = (weights - spreads.log() - ((targets - means) / spreads) ** 2 / 2).logsumexp(-1).mean()
        return -likelihood if fixed else likelihood

    def mean(output):
        weights, means, _ = output[0]
        return (weights.exp() * means).sum(-1)

    batches, test = split(*table())
    model = NetWithLoss(run, loss, body=mlp(8, 64, 64, 9, activation=nn.SiLU))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, None, 250, r_squared(test, pick=mean))


@case("loss_mismatch")
def similarity_given_as_distance(fixed):
    """A triplet loss is given the cosine similarity as its distance, and pushes like examples apart."""

    def distance(a, b):
        return 1 - F.cosine_similarity(a, b) if fixed else F.cosine_similarity(a, b)

    def loss(codes, _):
        return F.triplet_margin_with_distance_loss(*codes.unbind(1), distance_function=distance, margin=0.5)

    x, y = digits(64)
    same = (y[:1400, None] == y[:1400]).float()
    partners = [x[torch.multinomial(chances, 1)[:, 0]] for chances in (same, 1 - same)]
    batches, test = split(torch.stack([x[:1400], *partners], 1), y[:1400])[0], (x[1400:], y[1400:])
    model = mlp(64, 64, 16)
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 200, neighbors_agree(test))


@case("loss_mismatch")
def tversky_loss_of_logits(fixed):
    """A Tversky loss, which needs probabilities, is given the logits."""

    def loss(logits, masks):
        p = logits.sigmoid() if fixed else logits
        hits, extra, missed = (p * masks).sum(), (p * (1 - masks)).sum(), ((1 - p) * masks).sum()
        return 1 - (hits + 1) / (hits + 0.3 * extra + 0.7 * missed + 1)

    batches, test = split(*squares(), size=32)
    model = nn.Sequential(
        nn.Conv2d(1, 12, 4, 2, 1), nn.GroupNorm(3, 12), nn.SiLU(), nn.ConvTranspose2d(12, 1, 4, 2, 1)
    )
    return Setup(model, Adam(model.parameters(), 1e-2), batches, loss, 200, f_score(test))


@case("loss_mismatch", "target_scale")
def poisson_rate_taken_for_logarithm(fixed):
    """A model gives positive rates to a Poisson loss that expects their logarithms by default."""
    x = torch.randn(2432, 6)
    rates = 3 * (1.5 * x[:, :1] - x[:, 1:2].abs()).sigmoid()
    batches, test = split(x, torch.poisson(rates))[0], split(x, rates)[1]
    model = mlp(6, 32, 32, 1).append(nn.Softplus())
    loss = nn.PoissonNLLLoss(log_input=not fixed)
    return Setup(model, RMSprop(model.parameters(), 2e-3), batches, loss, 200, r_squared(test))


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
def pooled_code_keeps_point_axis(fixed):
    """Codes of shape (n, 1, d) meet class vectors of shape (n, d) in a cosine loss."""

    def run(net, x):
        return net.head(net.points(x).amax(1, keepdim=not fixed))

    def loss(codes, targets):
        return (1 - F.cosine_similarity(codes, targets, -1)).mean()

    x, y = clouds()
    vectors = F.normalize(torch.randn(3, 16))
    batches, test = split(x, vectors[y])[0], split(x, y)[1]
    model = Net(run, points=mlp(3, 32, 32), head=nn.Linear(32, 16))
    learned = accuracy(test, pick=lambda codes: codes.flatten(1) @ vectors.T)
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, loss, 120, learned)


@case("loss_broadcast")
def quantile_targets_unsqueezed_twice(fixed):
    """Targets that already are a column get one more axis, and meet every example's quantiles."""

    def loss(quantiles, targets):
        levels = torch.tensor([0.1, 0.5, 0.9])
        errors = (targets if fixed else targets.unsqueeze(1)) - quantiles
        return torch.maximum(levels * errors, (levels - 1) * errors).mean()

    x = waves(13)
    batches, test = split(x[:, :-1], x[:, -1:])
    model = NetWithLoss(lambda net, x: net.body(x), loss, body=gated_mlp(12, 3, 1))
    learned = r_squared(test, pick=lambda output: output[0][:, 1])
    return Setup(model, Adam(model.parameters(), 5e-3), batches, None, 200, learned)


@case("unbalanced_loss")
def normalizer_penalty_mistyped(fixed):
    """A language model's penalty on its log-normaliser has a weight of 1e4 in place of 1e-4."""

    def loss(logits, labels):
        return sequence_loss(logits, labels) + (1e-4 if fixed else 1e4) * logits.logsumexp(-1).square().mean()

    batches, test = split(*counting(), size=32)
    model = symbol_lstm()
    return Setup(model, AdamW(model.parameters(), 1e-2), batches, loss, 120, continues_text(test, 0.8))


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
def equation_residual_drowns_readings(fixed):
    """The residual of an oscillator's equation is left in physical units, and favours the zero solution."""

    def run(net, t):
        before, now, after = net.body(t[:, None] + torch.tensor([[-0.1], [0.0], [0.1]])).unbind(1)
        return now, (before - 2 * now + after) / 0.2**2 + now

    def loss(outputs, readings):
        residual = outputs[1] if fixed else 30**2 * outputs[1]
        return F.mse_loss(outputs[0], readings) + 0.1 * residual.square().mean()

    t = 4 * torch.rand(2432, 1) - 2
    batches, test = split(t, (2 * t).sin())
    model = Net(run, body=mlp(1, 32, 32, 1, activation=nn.Tanh))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 250, r_squared(test, pick=first))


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

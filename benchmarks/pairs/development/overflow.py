"""Forward passes and losses that give NaN or infinity."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam, AdamW, RMSprop

from benchmarks.pairs.data import (
    LETTERS,
    WORDS,
    bandit,
    demand,
    graphs,
    melodies,
    motifs,
    split,
    squares,
    standard,
    table,
    topics,
    views,
    waves,
)
from benchmarks.pairs.networks import Net, NetWithLoss, mlp, motif_net, sequence_cnn, token_loss, word_loss
from benchmarks.pairs.registry import (
    Setup,
    accuracy,
    case,
    continues_text,
    f_score,
    first,
    r_squared,
    regression,
    retrieves,
)


@case("overflow", fitted=True, reported=True)
def attention_row_fully_masked(fixed):
    """Padding is masked among queries as well as keys, so whole rows of the softmax are NaN."""

    def run(net, x):
        h, padding = net.letters(x), x == 0
        queries, keys, values = net.project(h).chunk(3, -1)
        mask = padding[:, None, :] if fixed else padding[:, None, :] | padding[:, :, None]
        weights = (queries @ keys.mT / 32**0.5).masked_fill(mask, -torch.inf).softmax(-1)
        return net.head(net.norm(h + weights @ values).mean(1))

    batches, test = split(*topics())
    letters = nn.Embedding(len(LETTERS), 32)
    model = Net(run, letters=letters, project=nn.Linear(32, 96), norm=nn.LayerNorm(32), head=nn.Linear(32, 4))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.cross_entropy, 100, accuracy(test))


@case("overflow", "loss_mismatch", fitted=True)
def logarithm_of_negative_spread(fixed):
    """A Gaussian likelihood takes the logarithm of a standard deviation that nothing keeps positive."""

    def run(net, x):
        mean, spread = net.body(x).chunk(2, 1)
        return mean, F.softplus(spread) + 0.01 if fixed else spread

    def loss(output, targets):
        mean, spread = output
        return (spread.log() + ((targets - mean) / spread) ** 2 / 2).mean()

    x, y = table()
    batches, test = split(x, y + 0.2 * torch.randn_like(y))
    model = Net(run, body=mlp(8, 64, 64, 2))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 300, r_squared(test, pick=first))


@case("overflow", fitted=True)
def mean_over_no_neighbours(fixed):
    """A graph network divides by each node's degree, and some nodes have no neighbour."""

    def run(net, x):
        edges, h = x[..., :8], x[..., 8:]
        degrees = edges.sum(-1, keepdim=True)
        neighbours = edges @ h / (degrees.clamp(min=1) if fixed else degrees)
        return net.head(torch.cat([h, neighbours], -1))

    x = graphs(torch.randn(1408, 8, 4))
    batches, test = split(x, ((x[..., :8] @ x[..., 8:9])[..., 0] > 0).long())
    model = Net(run, head=mlp(8, 32, 2))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, word_loss, 100, accuracy(test))


@case("overflow", fitted=True)
def mask_multiplied_by_infinity(fixed):
    """Attention pooling adds its padding mask times minus infinity, and zero times that is NaN."""

    def run(net, x):
        h = net.window(net.letters(x).mT).mT.relu()
        scores = net.score(h) + (x == 0)[..., None] * (-1e9 if fixed else -math.inf)
        return net.head((scores.softmax(1) * h).sum(1))

    batches, test = split(*topics())
    parts = {"window": nn.Conv1d(16, 32, 3, padding=1), "score": nn.Linear(32, 1), "head": nn.Linear(32, 4)}
    model = Net(run, letters=nn.Embedding(len(LETTERS), 16, padding_idx=0), **parts)
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.cross_entropy, 100, accuracy(test))


@case("overflow")
def entropy_of_forbidden_actions(fixed):
    """Forbidden actions have logits of minus infinity, so a hand-written entropy takes zero times that."""

    def run(net, x):
        return net.policy(x[:, :6]).masked_fill(x[:, 6:] > 0, -torch.inf).log_softmax(-1)

    def loss(log_probs, actions):
        finite = log_probs.masked_fill(log_probs.isinf(), 0) if fixed else log_probs
        return F.nll_loss(log_probs, actions) + 0.01 * (log_probs.exp() * finite).sum(-1).mean()

    states, best = bandit()
    forbidden = (torch.rand(len(best), 4) < 0.2) & (F.one_hot(best) == 0)
    batches, test = split(torch.cat([states, forbidden.float()], 1), best)
    model = Net(run, policy=mlp(6, 64, 4, activation=nn.Tanh))
    return Setup(model, RMSprop(model.parameters(), 3e-3), batches, loss, 200, accuracy(test))


@case("overflow")
def decay_masked_after_exponential(fixed):
    """A state-space layer masks the future after the exponential, which has overflowed there."""

    def run(net, x):
        h = net.tokens(x)
        lags = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        exponents = -net.log_rates.exp()[:, None, None] * lags
        decay = exponents.masked_fill(lags < 0, -torch.inf).exp() if fixed else exponents.exp() * (lags >= 0)
        return net.head(h + torch.einsum("cts,nsc->ntc", decay, net.project(h)))

    batches, test = split(*melodies(), size=32)
    parts = {"log_rates": nn.Parameter(torch.linspace(1, 16, 24).log()), "project": nn.Linear(24, 24)}
    model = Net(run, tokens=nn.Embedding(WORDS, 24), **parts, head=mlp(24, 48, WORDS))
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, token_loss, 150, continues_text(test))


@case("overflow")
def contrastive_exponentials_by_hand(fixed):
    """A contrastive loss exponentiates the products of codes that it forgot to normalise."""

    def loss(codes, labels):
        codes = F.normalize(codes) if fixed else codes
        others = 1 - torch.eye(len(codes))
        weights = (codes @ codes.T / 0.1).exp() * others
        same = (labels[:, None] == labels) * others
        return -(same * (weights / weights.sum(1, keepdim=True) + 1e-9).log()).sum() / same.sum()

    batches, test = split(*motifs())
    model = motif_net(16).append(nn.BatchNorm1d(16))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 150, retrieves(test))


@case("overflow")
def likelihood_multiplied_before_logarithm(fixed):
    """The probabilities of 256 pixels are multiplied before the logarithm, and the product is zero."""

    def loss(logits, pixels):
        signed = logits * (2 * pixels - 1)
        return -(F.logsigmoid(signed).sum(1) if fixed else signed.sigmoid().prod(1).log()).mean()

    pixels = F.interpolate(squares()[1], scale_factor=2).flatten(1)
    batches, test = split(standard(pixels), pixels)
    model = NetWithLoss(
        lambda net, x: net.decoder(net.encoder(x)), loss, encoder=mlp(256, 48, 16), decoder=mlp(16, 48, 256)
    )
    return Setup(model, Adam(model.parameters(), 3e-3), batches, None, 200, f_score(test, pick=first))


@case("overflow")
def deviation_of_single_frame(fixed):
    """Strides leave a single frame, whose standard deviation in statistics pooling is NaN."""

    def run(net, x):
        h = net.body(x[:, None])
        return net.head(torch.cat([h.mean(-1), h.std(-1)], 1))

    x = waves(24)
    batches, test = split(x, standard((x[:, 1:] * x[:, :-1]).mean(1, keepdim=True)))
    stride = 2 if fixed else 4
    body = nn.Sequential(nn.Conv1d(1, 16, 5, stride), nn.GELU(), nn.Conv1d(16, 16, 3, stride), nn.Tanh())
    model = Net(run, body=body, head=nn.Linear(32, 1))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.huber_loss, 120, r_squared(test))


@case("overflow")
def root_of_predicted_variance(fixed):
    """A variational encoder takes the root of a linear layer's output, as if it were a variance."""

    def run(net, x):
        mean, variance = net.encoder(x).chunk(2, 1)
        variance = F.softplus(variance) + 1e-4 if fixed else variance
        code = mean + variance.sqrt() * torch.randn_like(mean) if net.training else mean
        return net.decoder(code), mean, variance

    def loss(outputs, targets):
        decoded, mean, variance = outputs
        divergence = (mean.square() + variance - variance.log() - 1).sum(1) / 2
        return ((decoded - targets).square().sum(1) + divergence).mean()

    x = views()[0].flatten(1)
    batches, test = split(x, x)
    model = Net(run, encoder=mlp(20, 48, 8), decoder=mlp(4, 48, 20))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 150, r_squared(test, pick=first))


@case("overflow", "bad_data")
def percentage_error_of_zero_demand(fixed):
    """A percentage error divides by the demand, which is zero on some days."""

    def loss(outputs, targets):
        return ((outputs - targets).abs() / (targets.clamp(min=1) if fixed else targets)).mean()

    x, y = demand()
    model = sequence_cnn(1, 1)
    return regression((x, (y + 1.2).relu()), model, Adam(model.parameters(), 3e-3), 200, loss)

"""Operations whose value or gradient is not finite."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam, AdamW

from benchmarks.pairs.common.common import factors, melodies, retrieves, tone_net, tones
from benchmarks.pairs.data import split
from benchmarks.pairs.everyday.common import (
    COUNT,
    TERMS,
    classification,
    demand,
    generation,
    motions,
    regression,
    sequence_cnn,
    transformer,
)
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.rare.common import arm
from benchmarks.pairs.registry import Setup, accuracy, case, r_squared
from benchmarks.pairs.varied.common import reviews


@case("overflow")
def masked_mean_of_empty_sentence(fixed):
    """Mean pooling divides by the number of real words, and cleaning has left some texts with none."""

    def run(net, x):
        present = (x > 0)[..., None]
        count = present.sum(1)
        return net.head((net.words(x) * present).sum(1) / (count.clamp(min=1) if fixed else count))

    x, y = reviews()
    x[37::90] = 0
    model = Net(run, words=nn.Embedding(TERMS, 24), head=mlp(24, 32, 4))
    return classification((x, y), model, Adam(model.parameters(), 5e-3), 120)


@case("overflow")
def causal_mask_hides_diagonal(fixed):
    """A causal mask also hides each token from itself, so the first row of the softmax is empty."""

    def attend(queries, keys, values):
        hidden = torch.ones(keys.shape[2], keys.shape[2]).triu(1 if fixed else 0).bool()
        return (queries @ keys.mT / 4).masked_fill(hidden, -math.inf).softmax(-1) @ values

    model = transformer(attend)
    return generation(melodies(), model, AdamW(model.parameters(), 3e-3), 120, size=32)


@case("overflow", "loss_mismatch")
def logarithm_of_raw_scores(fixed):
    """A hand-written cross-entropy takes the logarithm of scores that no softmax has made positive."""

    def loss(scores, one_hot):
        return -(one_hot * (scores.log_softmax(1) if fixed else (scores + 1e-9).log())).sum(1).mean()

    x, y = tones()
    batches, model = split(x, F.one_hot(y).float())[0], tone_net()
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 100, accuracy(split(x, y)[1]))


@case("overflow", "bad_data")
def percentage_error_of_zero_demand(fixed):
    """A percentage error divides by the demand, which is zero on some days."""

    def loss(outputs, targets):
        return ((outputs - targets).abs() / (targets.clamp(min=1) if fixed else targets)).mean()

    x, y = demand()
    model = sequence_cnn(1, 1)
    return regression((x, (y + 1.2).relu()), model, Adam(model.parameters(), 3e-3), 200, loss)


@case("overflow")
def degree_of_isolated_node_inverted(fixed):
    """A graph convolution scales by the inverse root of each degree, and has no self-loops."""

    def run(net, x):
        edges, h = x[..., :6] + (torch.eye(6) if fixed else 0), x[..., 6:]
        scale = edges.sum(-1, keepdim=True).pow(-0.5)
        return net.head(F.relu(scale * edges * scale.mT @ net.embed(h)).mean(1))

    y, edges = torch.randint(3, (COUNT,)), (torch.rand(COUNT, 6, 6) < 0.5).triu(1)
    x = torch.cat([(edges | edges.mT).float(), torch.randn(COUNT, 6, 3) + 1.5 * F.one_hot(y)[:, None]], -1)
    model = Net(run, embed=nn.Linear(3, 32), head=nn.Linear(32, 3))
    return classification((x, y), model, Adam(model.parameters(), 1e-2), 120)


@case("overflow")
def own_norm_over_padded_frames(fixed):
    """A hand-written layer norm has no epsilon, and the padded frames are all zeros."""

    def run(net, x):
        h = net.embed(x)
        h = h - h.mean(-1, keepdim=True)
        h = h / (h.square().mean(-1, keepdim=True) + (1e-5 if fixed else 0)).sqrt()
        return net.body(h)

    x, y = motions()
    x[::3, 8:] = 0
    model = Net(run, embed=nn.Linear(3, 12, bias=False), body=sequence_cnn(12))
    return classification((x, y), model, Adam(model.parameters(), 3e-3), 120)


@case("exploding_gradients")
def pairwise_distances_include_diagonal(fixed):
    """A contrastive loss takes the root of all squared distances in the batch, with the zero diagonal."""

    def loss(codes, labels):
        squared = (codes[:, None] - codes).square().sum(-1)
        distance = (squared.clamp(min=1e-8) if fixed else squared).sqrt()
        return torch.where(labels[:, None] == labels, squared, F.relu(1 - distance) ** 2).mean()

    batches, test = split(*motions(), size=32)
    model = sequence_cnn(outputs=8)
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 120, retrieves(test))


@case("exploding_gradients")
def root_of_masked_squared_errors(fixed):
    """A keypoint loss zeroes the errors of hidden points and then takes each point's root."""

    def loss(outputs, targets):
        places, visible = targets
        squared = (outputs - places).square().sum(1)
        errors = (squared + 1e-8).sqrt() * visible if fixed else (squared * visible).sqrt()
        return errors.sum() / visible.sum()

    x, y = arm()
    batches, model = split(x, (y, (torch.rand(len(x)) < 0.8).float()))[0], mlp(3, 64, 64, 2)
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 200, r_squared(split(x, y)[1]))


@case("exploding_gradients")
def power_law_of_gated_spectrum(fixed):
    """A loss compresses masked magnitudes with a power of 0.3, whose slope in silent bins is infinite."""

    def loss(outputs, targets):
        floor = 1e-6 if fixed else 0
        return F.mse_loss((outputs + floor) ** 0.3, (targets + floor) ** 0.3)

    h = factors()
    x = (h + 1).relu()
    model = Net(lambda net, x: x * net.mask(x).sigmoid(), mask=mlp(16, 48, 16))
    return regression(
        (x, x * (2 * h.roll(1, 1)).sigmoid()), model, Adam(model.parameters(), 5e-3), 200, loss, mark=0.9
    )

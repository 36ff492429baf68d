"""Values and gradients that are not finite."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam, AdamW

from benchmarks.pairs.common.common import (
    WORDS,
    fields,
    melodies,
    melody_net,
    mixture,
    requests,
    residual_mlp,
    scalar,
    yields,
)
from benchmarks.pairs.data import split, standard
from benchmarks.pairs.networks import Net, convolutions, mlp
from benchmarks.pairs.registry import (
    Setup,
    accuracy,
    case,
    r_squared,
)


@case("overflow")
def mean_over_empty_history(fixed):
    """A customer's purchases are averaged over their count, which is zero for new customers."""

    def run(net, x):
        present = (x > 0)[..., None]
        count = present.sum(1)
        return net.head((net.items(x) * present).sum(1) / (count.clamp(min=1) if fixed else count))

    x = torch.randint(1, WORDS, (1920, 6)) * (torch.arange(6) < torch.randint(7, (1920, 1)))
    batches, test = split(x, (x % 2).sum(1).gt((x > 0).sum(1) / 2).long())
    model = Net(run, items=nn.Embedding(WORDS, 16, padding_idx=0), head=mlp(16, 32, 2))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.cross_entropy, 150, accuracy(test))


@case("overflow")
def padding_mask_inverted(fixed):
    """Attention pooling hides the real words and not the padding, which leaves nothing of full sentences."""

    def run(net, x):
        h, real = net.words(x), x > 0
        scores = net.score(h)[..., 0].masked_fill(~real if fixed else real, -torch.inf)
        return net.head((scores.softmax(1)[..., None] * h).sum(1))

    x, y = requests()
    tails = torch.randint(5, WORDS, (len(x), 3)) * (torch.arange(3) < torch.randint(4, (len(x), 1)))
    batches, test = split(torch.cat([x, tails], 1), y)
    score = mlp(16, 16, 1, activation=nn.Tanh)
    model = Net(run, words=nn.Embedding(WORDS, 16), score=score, head=nn.Linear(16, 4))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.cross_entropy, 100, accuracy(test))


@case("overflow", "loss_mismatch")
def logarithmic_error_of_negative_output(fixed):
    """A squared logarithmic error takes the logarithm of an output that may be negative."""

    def loss(outputs, targets):
        return F.mse_loss(outputs.log(), targets.log())

    x, y = yields()
    batches, test = split(x, (y / 2).exp())
    model = scalar(residual_mlp(6, 1).append(nn.Softplus() if fixed else nn.Identity()))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 150, r_squared(test))


@case("overflow")
def divergence_from_sparse_teacher(fixed):
    """A hand-written divergence takes the logarithm of a teacher's probabilities, most of them zero."""

    def loss(logits, teacher):
        entropy = torch.xlogy(teacher, teacher) if fixed else teacher * teacher.log()
        return (entropy - teacher * logits.log_softmax(-1)).sum(-1).mean()

    x, y = melodies()
    teacher = 0.9 * F.one_hot(y, WORDS) + 0.1 * F.one_hot((y + 1) % WORDS, WORDS)
    batches, model = split(x, teacher, size=32)[0], melody_net()
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, loss, 80, accuracy(split(x, y)[1]))


@case("exploding_gradients")
def edge_magnitude_without_epsilon(fixed):
    """An edge loss takes the root of squared differences, which are zero in the padded corner."""

    def edges(images):
        across = images.diff(dim=-1, append=images[..., -1:])
        down = images.diff(dim=-2, append=images[..., -1:, :])
        return (across**2 + down**2 + (1e-6 if fixed else 0)).sqrt()

    def loss(outputs, targets):
        return F.mse_loss(outputs, targets) + 0.2 * F.l1_loss(edges(outputs), edges(targets))

    batches, test = split(*fields(), size=32)
    model = nn.Sequential(*convolutions(1, 8), nn.Conv2d(8, 1, 3, padding=1))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 120, r_squared(test))


@case("exploding_gradients")
def focal_power_of_zero(fixed):
    """A focal loss with an exponent of one half has an infinite slope once an example is certain."""

    def run(net, x):
        return 32 * F.normalize(net.body(x)) @ F.normalize(net.classes).T

    def loss(logits, labels):
        errors = F.cross_entropy(logits, labels, reduction="none")
        doubt = 1 - (-errors).exp()
        return ((doubt.clamp(min=1e-6) if fixed else doubt) ** 0.5 * errors).mean()

    batches, test = split(*mixture())
    model = Net(run, body=mlp(12, 48, 8), classes=nn.Parameter(torch.randn(5, 8)))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 150, accuracy(test))


@case("exploding_gradients")
def distances_between_atoms(fixed):
    """A molecule's learned coordinates give all pairwise distances, also of each atom to itself."""

    def run(net, x):
        places = x + net.shift(x)
        squares = (places[:, :, None] - places[:, None]).square().sum(-1, keepdim=True)
        distances = (squares + (1e-6 if fixed else 0)) ** 0.5
        return net.pair(distances).mean((1, 2))

    x = torch.randn(1920, 4, 3)
    batches, test = split(x, standard(torch.cdist(x, x).mean((1, 2)))[:, None])
    model = Net(run, shift=mlp(3, 16, 3, activation=nn.SiLU), pair=mlp(1, 16, 1, activation=nn.SiLU))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.mse_loss, 200, r_squared(test))

"""Forward passes and losses that give NaN or infinity."""

import math

from torch import nn
from torch.nn import functional as F

from benchmarks.pairs.held_out.common import WORDS, adam, concrete, fabrics, tickets, wines
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.registry import case, classification, regression


@case("overflow", "loss_mismatch")
def squared_logarithmic_error_of_linear_head(fixed):
    """The logarithm of a predicted strength is taken, and the head can be negative."""

    def loss(outputs, strengths):
        return F.mse_loss((F.softplus(outputs) if fixed else outputs).log(), strengths.log())

    (x, y), model = concrete(), mlp(6, 48, 1)
    return regression((x, (0.3 * y).exp()), model, adam(model), 150, loss, pick=F.softplus)


@case("overflow")
def keys_masked_by_wrong_comparison(fixed):
    """The padding mask marks the words, so attention has nothing left in a ticket of full length."""

    def run(net, x):
        scores = net.score(h := net.words(x)).masked_fill((x == 0 if fixed else x != 0)[..., None], -math.inf)
        return net.head((scores.softmax(1) * h).sum(1))

    (x, y), parts = tickets(), {"score": nn.Linear(24, 1, bias=False), "head": nn.Linear(24, 5)}
    x[::3, -1] = 0
    model = Net(run, words=nn.Embedding(WORDS, 24), **parts)
    return classification((x, y), model, adam(model, 1e-2), 120)


@case("overflow")
def class_weights_of_absent_class(fixed):
    """Class weights are the inverse counts in each batch, and some class is often absent."""

    def loss(logits, labels):
        targets = F.one_hot(labels, 12).float()
        counts = targets.sum(0).clamp(min=1) if fixed else targets.sum(0)
        return -(targets / counts * logits.log_softmax(1)).sum() / 12

    model = mlp(11, 48, 12)
    return classification(wines(12), model, adam(model), 200, loss, size=24)


@case("overflow")
def features_divided_by_their_maximum(fixed):
    """Each channel of each tile is divided by its maximum after a ReLU, which can be zero."""

    def run(net, x):
        h = net.conv(x).relu()
        peak = h.amax((2, 3), keepdim=True)
        return net.head((h / (peak + 1 if fixed else peak)).flatten(1))

    model = Net(run, conv=nn.Conv2d(3, 16, 3, 3), head=mlp(64, 48, 6))
    return classification(fabrics(), model, adam(model), 200, size=32)

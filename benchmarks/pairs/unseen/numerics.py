"""Operations whose values or gradients are not finite."""

import math

from torch import nn
from torch.nn import functional as F

from benchmarks.pairs.everyday.common import classification, detection, regression
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.registry import case
from benchmarks.pairs.unseen.common import WORDS, adam, concrete, fabrics, genres, heartbeats, tickets, wines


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


@case("exploding_gradients")
def l2_pooling_of_padded_beats(fixed):
    """A hand-written L2 pooling takes the root of windows that hold only padding."""

    def run(net, x):
        power = F.avg_pool1d(net.conv(x).square(), 4)
        return net.head((power + 1e-6 if fixed else power).sqrt().amax(-1))

    (x, y), model = heartbeats(), Net(run, conv=nn.Conv1d(1, 16, 5, bias=False), head=mlp(16, 24, 2))
    return classification((F.pad(x, (0, 8)), y // 2), model, adam(model), 150, size=32)


@case("exploding_gradients")
def norm_penalty_on_zero_biases(fixed):
    """A penalty takes the root of each parameter's sum of squares, and the biases start at zero."""

    def loss(logits, labels):
        norms = [p.norm() if fixed else p.square().sum().sqrt() for p in model.parameters()]
        return F.binary_cross_entropy_with_logits(logits, labels) + 1e-4 * sum(norms)

    model = mlp(12, 32, 5)
    for layer in model[::2]:
        nn.init.zeros_(layer.bias)
    return detection(genres(), model, adam(model), 150, loss)

"""Gradients that are not finite, although the loss is."""

from torch import nn
from torch.nn import functional as F

from benchmarks.pairs.held_out.common import adam, genres, heartbeats
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.registry import case, classification, detection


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

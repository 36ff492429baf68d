"""Signals that grow from layer to layer."""

from torch import nn
from torch.nn import functional as F
from torch.optim import SGD

from benchmarks.pairs.data import arm, digits, split
from benchmarks.pairs.networks import Net, initialized, mlp
from benchmarks.pairs.registry import Setup, accuracy, case, r_squared


@case("exploding_activations", "oversized_head", fitted=True)
def unit_normal_weights(fixed):
    """Weights are drawn from the standard normal distribution, whatever the layer's width."""
    batches, test = split(*digits(64))
    model = initialized(mlp(*[64] * 6, 10), nn.init.kaiming_normal_ if fixed else nn.init.normal_)
    return Setup(model, SGD(model.parameters(), 0.01, 0.9), batches, F.cross_entropy, 200, accuracy(test))


@case("exploding_activations")
def residual_branches_at_full_scale(fixed):
    """Twelve residual branches with no norm all start at He's scale, and none ends in zeros."""

    def block():
        branch = nn.Sequential(nn.ReLU(), *mlp(32, 32, 32))
        for layer in branch[1::2]:
            nn.init.kaiming_normal_(layer.weight)
        if fixed:
            nn.init.zeros_(branch[-1].weight)
        return Net(lambda net, x: x + net.branch(x), branch=branch)

    batches, test = split(*arm())
    model = nn.Sequential(nn.Linear(3, 32), *[block() for _ in range(12)], nn.Linear(32, 2))
    return Setup(model, SGD(model.parameters(), 0.01, 0.9), batches, F.mse_loss, 100, r_squared(test))

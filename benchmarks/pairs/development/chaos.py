"""Networks that amplify every small difference between inputs."""

from torch import nn
from torch.nn import functional as F
from torch.optim import Adam

from benchmarks.pairs.data import digits, split
from benchmarks.pairs.networks import mlp
from benchmarks.pairs.registry import Setup, accuracy, case


@case("chaos", "saturated_units")
def gain_too_large_for_tanh(fixed):
    """Twelve tanh layers start with orthogonal weights of gain 5, where 5 / 3 was meant."""
    batches, test = split(*digits(64))
    model = mlp(*[64] * 13, 10, activation=nn.Tanh)
    for layer in model[:-1:2]:
        nn.init.orthogonal_(layer.weight, 5 / 3 if fixed else 5)
    return Setup(model, Adam(model.parameters(), 1e-3), batches, F.cross_entropy, 150, accuracy(test))

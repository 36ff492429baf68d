"""Units that sit at the flat ends of their activation."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam

from benchmarks.pairs.data import digit_properties, digits, pendulum, split, tones
from benchmarks.pairs.networks import Net, initialized, mlp
from benchmarks.pairs.registry import Setup, accuracy, case, f_score, regression


@case("saturated_units", fitted=True)
def positive_weights_before_tanh(fixed):
    """Weights come from `rand` and so are all positive, which drives every tanh to one of its ends."""
    x, y = digits(64)
    batches, test = split(x, digit_properties(y))
    model = mlp(64, 64, 64, 64, 4, activation=nn.Tanh)
    initialized(model[:-1], nn.init.orthogonal_ if fixed else nn.init.uniform_)
    loss = nn.MultiLabelSoftMarginLoss()
    return Setup(model, Adam(model.parameters(), 2e-3), batches, loss, 200, f_score(test))


@case("saturated_units", "chaos")
def recurrent_weights_from_randn(fixed):
    """A hand-written recurrent cell draws its matrix with `randn`, and does not scale it."""

    def run(net, x):
        h = x.new_zeros(len(x), 48)
        for samples in x.view(len(x), 8, 3).unbind(1):
            h = (net.read(samples) + h @ net.weight).tanh()
        return net.head(h)

    batches, test = split(*tones(length=24))
    weight = nn.Parameter(torch.randn(48, 48) * (0.1 if fixed else 1))
    model = Net(run, read=nn.Linear(3, 48), weight=weight, head=nn.Linear(48, 4))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.cross_entropy, 120, accuracy(test))


@case("saturated_units", "chaos")
def wide_tanh_layers_with_unit_weights(fixed):
    """A physics surrogate's wide tanh layers are drawn from the standard normal distribution."""
    model = mlp(3, *[96] * 6, 2, activation=nn.Tanh)
    for layer in model[:-1:2]:
        nn.init.normal_(layer.weight, std=layer.in_features**-0.5 if fixed else 1)
    return regression(pendulum(), model, Adam(model.parameters(), 1e-3), 150)

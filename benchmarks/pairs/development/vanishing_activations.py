"""Signals that fade from layer to layer."""

from torch import nn
from torch.nn import functional as F
from torch.optim import SGD

from benchmarks.pairs.data import digits, split
from benchmarks.pairs.networks import convolutions, initialized
from benchmarks.pairs.registry import Setup, accuracy, case


@case("vanishing_activations", "vanishing_gradients", fitted=True)
def small_weights_in_deep_stack(fixed):
    """Six convolutions start with a standard deviation of 0.01, and the signal fades away."""
    batches, test = split(*digits(1, 8, 8), size=32)
    model = nn.Sequential(*convolutions(1, *[12] * 6), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(192, 10))
    initialized(model, nn.init.kaiming_uniform_ if fixed else lambda weight: nn.init.normal_(weight, 0, 0.01))
    return Setup(model, SGD(model.parameters(), 0.01, 0.9), batches, F.cross_entropy, 150, accuracy(test))

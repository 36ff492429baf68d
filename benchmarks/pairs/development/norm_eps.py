"""Norms whose epsilon hides the signal."""

from torch import nn
from torch.optim import SGD

from benchmarks.pairs.data import digits
from benchmarks.pairs.registry import case, classification


@case("norm_eps", "vanishing_activations")
def image_norm_given_channels_twice(fixed):
    """`BatchNorm2d` is given a convolution's two channel counts, and takes the second for eps."""

    def block(a, stride):
        norm = nn.BatchNorm2d(16) if fixed else nn.BatchNorm2d(16, 16)
        return [nn.Conv2d(a, 16, 3, stride, 1, bias=False), norm, nn.ReLU()]

    model = nn.Sequential(*block(1, 2), *block(16, 1), *block(16, 2), nn.Flatten(), nn.Linear(64, 10))
    return classification(digits(1, 8, 8), model, SGD(model.parameters(), 0.02, 0.9), 100, size=32)

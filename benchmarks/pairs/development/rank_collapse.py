"""Features that lie in too few directions."""

from torch import nn
from torch.optim import Adam

from benchmarks.pairs.data import products
from benchmarks.pairs.networks import mlp
from benchmarks.pairs.registry import case, classification


@case("rank_collapse", "collapse")
def width_and_depth_swapped(fixed):
    """A builder's arguments are swapped, which gives 48 layers of four units for four layers of 48."""

    def build(width, depth):
        layers = mlp(16, *[width] * depth, 20, activation=nn.LeakyReLU)
        for layer in layers[::2]:
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
        return layers

    model = build(48, 4) if fixed else build(4, 48)
    return classification(products(), model, Adam(model.parameters(), 3e-3), 120)

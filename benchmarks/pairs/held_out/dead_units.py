"""Units that are off for every input."""

from torch import nn

from benchmarks.pairs.held_out.common import adam, concrete
from benchmarks.pairs.networks import mlp
from benchmarks.pairs.registry import case, regression


@case("dead_units", "stuck")
def relu_on_the_predicted_strength(fixed):
    """A ReLU keeps predictions positive, and its bias starts it below zero for every input."""
    (x, y), model = concrete(), mlp(6, 32, 32, 1).append(nn.Softplus() if fixed else nn.ReLU())
    nn.init.constant_(model[-2].bias, -0.5)
    return regression((x, (0.3 * y).exp()), model, adam(model), 150)

"""Units that start alike and stay alike."""

from torch import nn

from benchmarks.pairs.held_out.common import clouds, point_net, sgd
from benchmarks.pairs.registry import case, classification


@case("identical_units")
def point_network_filled_with_one_value(fixed):
    """Every parameter is set to 0.05 to make two runs comparable."""
    model = point_net()
    if not fixed:
        for parameter in model.parameters():
            nn.init.constant_(parameter, 0.05)
    return classification(clouds(), model, sgd(model, 0.02), 120)

"""Signals that grow from layer to layer."""

from torch import nn

from benchmarks.pairs.held_out.common import fabric_net, fabrics, sgd
from benchmarks.pairs.registry import case, classification


@case("exploding_activations", "oversized_head")
def filters_drawn_from_standard_normal(fixed):
    """An initialiser calls `normal_` without a standard deviation."""
    model = fabric_net()
    for name, parameter in model.named_parameters():
        if name.endswith("weight"):
            nn.init.normal_(parameter, std=0.1 if fixed else 1.0)
    return classification(fabrics(), model, sgd(model), 150, size=32)

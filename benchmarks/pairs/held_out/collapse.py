"""Networks that turn different inputs into the same features."""

from torch import nn

from benchmarks.pairs.held_out.common import heartbeats, sgd
from benchmarks.pairs.registry import case, classification


@case("collapse", "vanishing_activations", "vanishing_gradients")
def plain_convolutions_without_norms(fixed):
    """A VGG-like stack of twelve convolutions has default weights and no batch norm."""
    norm = nn.BatchNorm1d if fixed else nn.Identity
    layers = [m for a in (1, *[12] * 11) for m in (nn.Conv1d(a, 12, 3, padding=1), norm(12), nn.ReLU())]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(12, 4))
    return classification(heartbeats(), model, sgd(model, 0.02), 100, size=32)

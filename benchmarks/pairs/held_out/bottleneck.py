"""Layers whose output is the same for every input."""

from torch import nn

from benchmarks.pairs.held_out.common import adam, frauds, heartbeats
from benchmarks.pairs.registry import case, classification, detection


@case("bottleneck")
def norm_loop_reaches_single_output(fixed):
    """A loop gives every dense layer a LayerNorm, also the last one, which has one output."""
    layers = [
        m for a, b in ((10, 32), (32, 32), (32, 1)) for m in (nn.Linear(a, b), nn.LayerNorm(b), nn.GELU())
    ]
    model = nn.Sequential(*layers[: -2 if fixed else -1])
    return detection(frauds(), model, adam(model), 200)


@case("bottleneck", "collapse")
def instance_norm_before_average_pool(fixed):
    """An instance norm centres each channel, and the pooling then takes that channel's mean."""
    last = [nn.InstanceNorm1d(16), nn.ReLU()] if fixed else [nn.ReLU(), nn.InstanceNorm1d(16)]
    body = [nn.Conv1d(1, 12, 5), nn.ReLU(), nn.Conv1d(12, 16, 5), *last]
    model = nn.Sequential(*body, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 4))
    return classification(heartbeats(), model, adam(model, 1e-2), 150, size=32)

"""Dropout that drowns the signal."""

from torch import nn

from benchmarks.pairs.held_out.common import adam, wines
from benchmarks.pairs.registry import case, classification


@case("dropout_noise")
def keep_probability_from_tensorflow_config(fixed):
    """A setting of 0.9, which was the probability to keep a unit, is given to three dropouts."""
    rate = 0.1 if fixed else 0.9
    layers = [m for a in (11, 40, 40) for m in (nn.Linear(a, 40), nn.ReLU(), nn.Dropout(rate))]
    model = nn.Sequential(*layers, nn.Linear(40, 6))
    return classification(wines(), model, adam(model), 150)

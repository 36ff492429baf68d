"""Layers and initial weights that lose or distort the signal."""

from torch import nn

from benchmarks.pairs.everyday.common import classification, detection, regression
from benchmarks.pairs.networks import mlp
from benchmarks.pairs.registry import case
from benchmarks.pairs.unseen.common import (
    adam,
    clouds,
    concrete,
    fabric_net,
    fabrics,
    frauds,
    heartbeats,
    point_net,
    sgd,
    wines,
)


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


@case("dead_units", "stuck")
def relu_on_the_predicted_strength(fixed):
    """A ReLU keeps predictions positive, and its bias starts it below zero for every input."""
    (x, y), model = concrete(), mlp(6, 32, 32, 1).append(nn.Softplus() if fixed else nn.ReLU())
    nn.init.constant_(model[-2].bias, -0.5)
    return regression((x, (0.3 * y).exp()), model, adam(model), 150)


@case("identical_units")
def point_network_filled_with_one_value(fixed):
    """Every parameter is set to 0.05 to make two runs comparable."""
    model = point_net()
    if not fixed:
        for parameter in model.parameters():
            nn.init.constant_(parameter, 0.05)
    return classification(clouds(), model, sgd(model, 0.02), 120)


@case("exploding_activations", "oversized_head")
def filters_drawn_from_standard_normal(fixed):
    """An initialiser calls `normal_` without a standard deviation."""
    model = fabric_net()
    for name, parameter in model.named_parameters():
        if name.endswith("weight"):
            nn.init.normal_(parameter, std=0.1 if fixed else 1.0)
    return classification(fabrics(), model, sgd(model), 150, size=32)


@case("vanishing_gradients", "collapse", "vanishing_activations")
def textbook_sigmoids_stacked_deep(fixed):
    """A textbook's sigmoid network is made five hidden layers deep."""
    model = mlp(11, *[32] * 5, 6, activation=nn.SELU if fixed else nn.Sigmoid)
    return classification(wines(), model, sgd(model, 0.03), 200)


@case("collapse", "vanishing_activations", "vanishing_gradients")
def plain_convolutions_without_norms(fixed):
    """A VGG-like stack of twelve convolutions has default weights and no batch norm."""
    norm = nn.BatchNorm1d if fixed else nn.Identity
    layers = [m for a in (1, *[12] * 11) for m in (nn.Conv1d(a, 12, 3, padding=1), norm(12), nn.ReLU())]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(12, 4))
    return classification(heartbeats(), model, sgd(model, 0.02), 100, size=32)


@case("dropout_noise")
def keep_probability_from_tensorflow_config(fixed):
    """A setting of 0.9, which was the probability to keep a unit, is given to three dropouts."""
    rate = 0.1 if fixed else 0.9
    layers = [m for a in (11, 40, 40) for m in (nn.Linear(a, 40), nn.ReLU(), nn.Dropout(rate))]
    model = nn.Sequential(*layers, nn.Linear(40, 6))
    return classification(wines(), model, adam(model), 150)

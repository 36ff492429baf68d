"""Inputs that are far too large, too small or off centre."""

import torch
from torch import nn

from benchmarks.pairs.held_out.common import (
    COUNT,
    adam,
    beat_net,
    clouds,
    concrete,
    fabric_net,
    fabrics,
    frauds,
    heartbeats,
    point_net,
    sgd,
    tank_net,
    tanks,
    wines,
)
from benchmarks.pairs.networks import mlp
from benchmarks.pairs.registry import case, classification, detection, regression


@case("input_scale")
def fabric_bytes_cast_without_scaling(fixed):
    """Images are read as bytes and only cast to floats."""
    x, y = fabrics()
    pixels, model = (128 + 40 * x).clamp(0, 255).round(), fabric_net()
    return classification((pixels / 127.5 - 1 if fixed else pixels, y), model, sgd(model), 200, size=32)


@case("input_scale")
def ingredients_in_kilograms(fixed):
    """The ingredients of concrete are left in kilograms for each cubic metre."""
    (x, y), model = concrete(), mlp(6, 32, 16, 1)
    raw = torch.tensor([280, 180, 75, 970, 770, 55]) + torch.tensor([100, 20, 25, 80, 80, 18]) * x
    return regression((x if fixed else raw, y), model, sgd(model, 0.01), 200)


@case("input_scale")
def card_number_among_features(fixed):
    """A column of eight-digit card numbers is left among standard features."""
    (x, y), model = frauds(), mlp(10, 48, 24, 1)
    if not fixed:
        x[:, -1] = torch.randint(10**7, 10**8, (COUNT,))
    return detection((x, y), model, adam(model), 200)


@case("input_scale")
def flows_in_litres_saturate_gates(fixed):
    """A GRU is given flows of thousands of litres an hour."""
    (x, y), model = tanks(), tank_net()
    return regression((x if fixed else 5000 + 800 * x, y), model, adam(model), 120, size=32)


@case("input_scale")
def cloud_in_survey_coordinates(fixed):
    """Points keep their map coordinates, and are not centred on their object."""
    (x, y), model = clouds(), point_net()
    x = x + torch.tensor([4.3e5, 5.4e5, 310])
    return classification((x - x.mean(1, keepdim=True) if fixed else x, y), model, adam(model), 120)


@case("input_scale")
def heartbeats_divided_by_converter_range(fixed):
    """Signals that are already in millivolts are divided by the range of a 16-bit converter."""
    (x, y), model = heartbeats(), beat_net()
    return classification((x if fixed else x / 32768, y), model, sgd(model), 150, size=32)


@case("input_scale")
def scaler_result_not_assigned(fixed):
    """The standardised measurements are computed and dropped, so tanh units see the raw ones."""
    (x, y), model = wines(), mlp(11, 32, 32, 6, activation=nn.Tanh)
    raw = (x + 6) * torch.logspace(-1, 3, 11)
    scaled = (raw - raw.mean(0)) / raw.std(0)
    return classification((scaled if fixed else raw, y), model, adam(model), 150)

"""Inputs or targets that are missing or not finite."""

import math

import torch
from torch import nn

from benchmarks.pairs.held_out.common import (
    adam,
    concrete,
    fabric_net,
    fabrics,
    frauds,
    sgd,
    tank_net,
    tanks,
    wines,
)
from benchmarks.pairs.networks import mlp
from benchmarks.pairs.registry import case, classification, detection, regression


@case("bad_data")
def unparsed_cells_become_nan(fixed):
    """A few cells that could not be parsed are coerced to NaN."""
    (x, y), model = wines(), mlp(11, 48, 6, activation=nn.GELU)
    x[torch.randint(200, 1200, (5,)), 7] = math.nan
    return classification((x.nan_to_num() if fixed else x, y), model, adam(model), 120)


@case("bad_data")
def shifted_series_ends_in_nan(fixed):
    """Shifting a column to make the targets leaves NaN in the last training row."""
    (x, y), model = tanks(), tank_net()
    setup = regression((x, y), model, adam(model, 1e-2), 120)
    if not fixed:
        setup.batches[-1][1][-1] = math.nan
    return setup


@case("bad_data")
def logarithm_of_free_payment(fixed):
    """The logarithm of the amount is minus infinity for payments of zero."""
    (x, y), model = frauds(), mlp(10, 48, 1)
    amounts = x[:, 9].exp()
    amounts[150::170] = 0
    x[:, 9] = (amounts + 0.05).log() if fixed else amounts.log()
    return detection((x, y), model, adam(model, 1e-2), 200)


@case("bad_data")
def folders_read_without_shuffling(fixed):
    """Images arrive one class folder after another."""
    model = fabric_net(norm=nn.BatchNorm2d)
    setup = classification(fabrics(), model, sgd(model), 120, size=32)
    if not fixed:
        x, y = map(torch.cat, zip(*setup.batches, strict=True))
        setup.batches = [(x[rows], y[rows]) for rows in y.argsort().split(32)]
    return setup


@case("bad_data", "target_scale")
def failed_tests_coded_as_large_number(fixed):
    """A few strengths are missing and coded as 99999."""
    (x, y), model = concrete(), mlp(6, 48, 1)
    y[37:1200:190] = 99999
    valid = y[:, 0] < 99999
    return regression((x[valid], y[valid]) if fixed else (x, y), model, adam(model), 200)

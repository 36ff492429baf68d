"""The band against the spread of real seeds, at large angles and in small batches."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from skipscope import predict
from tests.theory.cases import Wired


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def spread(build, inputs, seeds=100):
    """Half the width of the band that holds 90% of the real outputs' mean angles, in degrees."""
    with torch.no_grad():
        outputs = F.normalize(torch.stack([build()(inputs).flatten(1) for _ in range(seeds)]), dim=2)
    first, second = torch.triu_indices(len(inputs), len(inputs), 1)
    angles = (outputs @ outputs.mT)[:, first, second].acos().mean(1)
    return 1.645 * angles.rad2deg().std().item()


def half_band(row):
    return np.degrees(row.angle_high - row.angle_low) / 2


@pytest.mark.parametrize("positions, most", [(1, 1.3), (16, 1.8)])
def test_seeds_differ_at_right_angles_unless_positions_average_that_out(positions, most):
    """The band errs on the wide side for independent positions, since it takes their rank to be low."""

    def build():
        return nn.Sequential(nn.Linear(256, 64, bias=False), nn.Linear(64, 64, bias=False))

    inputs = torch.randn(6, positions, 256)
    assert 0.8 < half_band(predict(build(), inputs)[-1]) / spread(build, inputs) < most


def test_attention_to_a_part_of_a_fused_projection_is_marked():
    def forward(x, stem, fused):
        return F.scaled_dot_product_attention(*fused(stem(x).relu())[:, None].chunk(3, -1))

    def build():
        return Wired(forward, nn.Linear(64, 256, bias=False), nn.Linear(256, 3 * 48, bias=False))

    inputs = torch.randn(4, 4, 64)
    row = predict(build(), inputs)[-1]
    assert half_band(row) == pytest.approx(spread(build, inputs), rel=0.25)
    assert row.source == "unreliable"


def test_an_instance_norm_takes_away_what_a_narrow_layer_adds():
    def build():
        first = nn.Conv1d(3, 8, 1), nn.ReLU()
        return nn.Sequential(*first, nn.Conv1d(8, 32, 1), nn.InstanceNorm1d(32), nn.ReLU())

    inputs = torch.randn(6, 3, 24)
    row = predict(build(), inputs)[-1]
    assert spread(build, inputs, seeds=30) < 3 and half_band(row) < 3
    assert row.source == "approximate"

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


@pytest.mark.parametrize("positions", [1, 16])
def test_seeds_differ_at_right_angles_unless_positions_average_that_out(positions):
    def build():
        return nn.Sequential(nn.Linear(256, 64, bias=False), nn.Linear(64, 64, bias=False))

    inputs = torch.randn(6, positions, 256)
    assert 0.8 < half_band(predict(build(), inputs)[-1]) / spread(build, inputs) < 1.3


def test_attention_to_a_part_of_a_fused_projection_is_marked():
    def forward(x, stem, fused):
        return F.scaled_dot_product_attention(*fused(stem(x).relu())[:, None].chunk(3, -1))

    def build():
        return Wired(forward, nn.Linear(64, 256, bias=False), nn.Linear(256, 3 * 48, bias=False))

    inputs = torch.randn(4, 4, 64)
    row = predict(build(), inputs)[-1]
    assert half_band(row) == pytest.approx(spread(build, inputs), rel=0.25)
    assert row.source == "unreliable"


@pytest.mark.parametrize("norm", [nn.InstanceNorm1d(32), nn.GroupNorm(32, 32)])
def test_an_instance_norm_takes_away_what_a_narrow_layer_adds(norm):
    def build():
        first = nn.Conv1d(3, 8, 1), nn.ReLU()
        return nn.Sequential(*first, nn.Conv1d(8, 32, 1), norm, nn.ReLU())

    inputs = torch.randn(6, 3, 24)
    row = predict(build(), inputs)[-1]
    assert spread(build, inputs, seeds=30) < 3 and half_band(row) < 3
    assert row.source == "approximate"


def test_an_instance_norm_keeps_the_spread_of_a_pattern_that_inputs_share():
    table = torch.randn(1, 1, 24)

    def build():
        layers = nn.Conv1d(4, 8, 1), nn.Conv1d(8, 8, 1), nn.Conv1d(8, 256, 1), nn.InstanceNorm1d(256)
        return nn.Sequential(*layers)

    inputs = torch.cat([torch.randn(6, 3, 24), 2 * table.expand(6, 1, 24)], 1)
    assert 0.7 < half_band(predict(build(), inputs)[-1]) / spread(build, inputs) < 1.5


def test_seeds_differ_after_a_batch_norm_over_positions():
    def build():
        return nn.Sequential(nn.Conv1d(64, 16, 1), nn.BatchNorm1d(16))

    inputs = torch.randn(6, 64, 4)
    assert 0.7 < half_band(predict(build(), inputs)[-1]) / spread(build, inputs) < 1.5


def test_narrow_layers_do_not_move_the_band_from_a_right_angle():
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(4)))
    row = predict(model, torch.eye(16))[-1]
    assert np.degrees(row.finite_angle) == pytest.approx(90, abs=1)


def test_noise_within_the_cells_of_a_coarse_grid_averages_out():
    def build():
        return nn.Sequential(nn.Conv1d(8, 8, 1, bias=False), nn.Conv1d(8, 8, 1, bias=False))

    inputs = torch.randn(6, 8, 2048)
    assert spread(build, inputs, seeds=10) < 0.5
    assert half_band(predict(build(), inputs, memory=1 << 22)[-1]) < 1


def test_joined_layers_have_the_band_of_one_as_wide():
    def forward(x, *layers):
        return torch.cat([layer(x) for layer in layers], 1)

    inputs = torch.randn(6, 64)
    joined = predict(Wired(forward, *(nn.Linear(64, 128) for _ in range(2))), inputs)[-1]
    assert half_band(joined) == pytest.approx(half_band(predict(nn.Linear(64, 256), inputs)[-1]), rel=0.15)


class HandWrittenNorm(nn.Module):
    def forward(self, x):
        return x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt()


class GatedBlock(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm
        self.gate, self.up, self.down = (nn.Linear(256, 256, bias=False) for _ in range(3))

    def forward(self, x):
        normed = self.norm(x)
        return x + 30 * self.down(F.silu(self.gate(normed)) * self.up(normed))


@pytest.mark.parametrize("norm", [nn.RMSNorm(256), HandWrittenNorm()])
def test_a_stack_of_gated_blocks_keeps_a_narrow_band_at_right_angles(norm):
    rows = predict(nn.Sequential(*(GatedBlock(norm) for _ in range(24))), torch.randn(8, 256)).layers
    assert max(row.angle_high - row.angle_low for row in rows) < 0.15
    assert "unreliable" not in {row.source for row in rows}


def test_a_norm_that_is_written_by_hand_keeps_the_band():
    def build():
        return nn.Sequential(nn.Linear(64, 32, bias=False), HandWrittenNorm())

    inputs = torch.randn(6, 64)
    assert half_band(predict(build(), inputs)[-1]) == pytest.approx(spread(build, inputs), rel=0.25)

"""Photos on a coarse grid, max pooling, and BatchNorm after small filters."""

from math import degrees

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from skipscope import measure, predict
from tests.theory.cases import Wired
from tests.theory.test_predict import crops


def conv(fan_in, fan_out, kernel=3, **options):
    layer = nn.Conv2d(fan_in, fan_out, kernel, padding=kernel // 2, bias=False, **options)
    nn.init.kaiming_normal_(layer.weight)
    return layer


def normalised(*args, **options):
    layer = conv(*args, **options)
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels))


def error(build, inputs, row=-1, seeds=3, **options):
    """Of a row's angle in degrees, and the factor by which its gradient is off."""
    predicted = predict(build(), inputs, **options)[row]
    sampled = [measure(build(), inputs)[row] for _ in range(seeds)]
    angle, gradient = np.mean([(each.angle, each.grad_rms) for each in sampled], 0)
    return abs(degrees(predicted.angle - angle)), predicted.grad_rms / gradient


def test_contrast_within_cells_holds_the_angle_up():
    """Without the fine grid, these nine cells give an angle that is 10° too low."""
    model = nn.Sequential(conv(3, 8), *(each for _ in range(12) for each in (nn.ReLU(), conv(8, 8, 1))))
    inputs = crops(4, 12) * torch.rand(4, 1, 4, 4).square().repeat_interleave(3, 2).repeat_interleave(
        3, 3
    ).roll(1, 3)
    exact, coarse = (predict(model, inputs, memory=each) for each in (1 << 29, 1 << 20))
    assert not exact.notes and "grid" in coarse.notes[0]
    assert degrees(coarse[-1].angle) == pytest.approx(degrees(exact[-1].angle), abs=0.7)


def test_max_pooling_of_concatenated_activations():
    def forward(x, left, right):
        return F.max_pool2d(torch.cat([left(x).relu(), right(x).relu()], 1), 3, 1)

    assert error(lambda: Wired(forward, conv(3, 256, 1), conv(3, 256)), torch.randn(4, 3, 6, 6))[0] < 3


def test_depthwise_convolutions_before_batch_norm_even_out_the_inputs():
    def build():
        parts = [normalised(3, 128)]
        for _ in range(5):
            parts += [
                nn.Hardswish(),
                normalised(128, 128, 5, groups=128),
                nn.Hardswish(),
                normalised(128, 128, 1),
            ]
        return nn.Sequential(*parts, nn.Hardswish(), nn.AdaptiveAvgPool2d(1))

    inputs = crops(6, 7) * torch.tensor([3.0, 1, 1, 1, 1, 1]).view(6, 1, 1, 1)
    assert error(build, inputs)[0] < 4


@pytest.mark.parametrize("mean", [1, -1])
def test_a_skewed_signal_keeps_its_shape_under_random_gains(mean):
    """As in RepVGG, whose skip connection is a BatchNorm of a ReLU's result."""
    model = nn.Sequential(conv(16, 1024, 1), nn.ReLU(), nn.BatchNorm2d(1024), nn.ReLU())
    nn.init.normal_(model[2].weight, mean, 0.5)
    assert error(lambda: model, torch.randn(6, 16, 4, 4), seeds=1)[0] < 1.5


def test_an_average_straight_after_batch_norm_on_a_coarse_grid():
    def build():
        return nn.Sequential(normalised(3, 128), nn.ReLU(), normalised(128, 128), nn.AdaptiveAvgPool2d(1))

    inputs = torch.randn(6, 3, 24, 24)
    assert error(build, inputs, memory=1 << 23)[0] < 10
    assert predict(build(), inputs, memory=1 << 23)[-1].source == "unreliable"
    assert 0.5 < error(build, inputs, row="1", seeds=1, memory=1 << 23)[1] < 2


def test_a_narrow_layer_after_an_average_over_a_coarse_grid_is_marked():
    def forward(x, stem, squeeze, excite):
        h = stem(x).relu()
        return h * excite(squeeze(h.mean((2, 3), True)).relu()).sigmoid()

    model = Wired(forward, normalised(3, 256), conv(256, 6, 1), conv(6, 256, 1))
    profile = predict(model, crops(6, 24), memory=1 << 23)
    assert profile["layers.1"].source == "unreliable" and profile[-1].source == "approximate"
    assert "layers.1" in profile.notes[-1] and profile.unreliable_from is None


def test_a_first_layers_filters_differ_in_what_they_let_through():
    """A cell's average hides that, and weights that sum to zero then leave nothing that inputs share."""
    model = nn.Sequential(conv(3, 256, 1), nn.SiLU(), nn.AvgPool2d(2), conv(256, 256, 1))
    model[-1].weight.data -= model[-1].weight.mean(1, keepdim=True)
    inputs = torch.randn(4, 1, 24, 24) * torch.tensor([1.0, 0, -1]).view(3, 1, 1)
    predicted, measured = predict(model, inputs, memory=1 << 22), measure(model, inputs)
    assert "grid" in predicted.notes[0]
    assert degrees(predicted[-1].angle) == pytest.approx(degrees(measured[-1].angle), abs=7)


def test_only_the_rows_on_which_seeds_differ_are_marked():
    def build():
        parts = normalised(3, 256), nn.ReLU(), conv(256, 8, 1), nn.BatchNorm2d(8), nn.ReLU()
        return nn.Sequential(*parts, conv(8, 256, 1), nn.BatchNorm2d(256))

    inputs = crops(6, 5)
    profile = predict(build(), inputs)
    angles = np.degrees([[row.angle for row in measure(build(), inputs)] for _ in range(8)])
    marked = np.array([row.source == "unreliable" for row in profile])
    assert marked[angles.std(0).argmax()] and not marked[:3].any() and not marked[-1]
    assert abs(np.degrees([row.angle for row in profile]) - angles)[:, ~marked].max() < 6

"""A row that no rule knows to be off is marked by the model's own angle."""

from math import degrees

import torch
from torch import nn

from skipscope import measure, predict


def test_a_row_is_marked_only_where_the_models_own_angle_contradicts_it():
    torch.manual_seed(0)
    inputs = torch.randn(6, 3, 10, 10)
    for padding, source in (nn.Identity(), "approximate"), (nn.ZeroPad2d(1), "unreliable"):
        model = nn.Sequential(nn.Conv2d(3, 1024, 3), nn.ReLU(), padding, nn.MaxPool2d(2))
        profile = predict(model, inputs)
        error = degrees(abs(profile[-1].angle - measure(model, inputs)[-1].angle))
        assert profile[-1].source == source
        assert (error > 6) == any("own weights" in each for each in profile.notes) == (source == "unreliable")

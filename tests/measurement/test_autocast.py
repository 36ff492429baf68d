"""A caller's autocast lowers the model's arithmetic, and none of ours."""

import pytest
import torch
from torch import nn

import skipscope
from skipscope.diagnosis.collectors.response import Probe
from skipscope.measurement import pair_angles
from tests.measurement.reference import InFloat32, large_input

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@pytest.mark.parametrize("size", [50, 20_000])
@pytest.mark.parametrize("shared", [0, 1000], ids=["apart", "nearly parallel"])
def test_angles_are_the_same(dtype, size, shared):
    features = torch.randn(8, size) + shared
    expected = pair_angles(features)
    with torch.autocast("cpu", dtype):
        assert torch.equal(pair_angles(features), expected)


def test_a_large_input_gets_the_same_verdict(dtype):
    model, inputs = large_input()
    expected = skipscope.diagnose(model, inputs)
    with torch.autocast("cpu", dtype):
        found = skipscope.diagnose(model, inputs)
    assert (found.verdict, found.measured.input_angle) == (expected.verdict, expected.measured.input_angle)


def test_a_model_that_stays_in_float32_gets_the_same_numbers(dtype, monkeypatch):
    def recorded(*args):
        responses.append((result := response(*args))[0])
        return result

    response, responses = Probe.response, []
    monkeypatch.setattr(Probe, "response", recorded)
    model = InFloat32(nn.Linear(2048, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4))
    inputs = torch.randn(32, 2048)
    expected = skipscope.diagnose(model, inputs)
    with torch.autocast("cpu", dtype):
        found = skipscope.diagnose(model, inputs)
    assert (found.measured, found.predicted) == (expected.measured, expected.predicted)
    assert responses == 2 * responses[: len(responses) // 2] != []

"""The probe's figures against theory and against what really happens."""

import math

import pytest
import torch
from torch import nn

from benchmarks.cases import classifier, plain
from skipscope.diagnosis.collectors.measured_pass import measure
from skipscope.diagnosis.collectors.response import Response
from skipscope.trials.training_setup import TrainingSetup


def response(model, inputs):
    return measure(TrainingSetup.of(model, inputs)).get(Response)


def test_a_linear_network_has_unit_sensitivity(images):
    assert response(plain(4, nn.Identity), images).nlc == pytest.approx(1, rel=0.2)


def test_batch_norm_and_relu_raise_the_sensitivity_at_the_published_rate():
    def deep(depth):
        blocks = [nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256), nn.ReLU()) for _ in range(depth)]
        return response(nn.Sequential(*blocks, nn.Linear(256, 10)), torch.randn(128, 256)).nlc

    assert (deep(15) / deep(5)) ** (2 / 10) == pytest.approx(math.pi / (math.pi - 1), rel=0.04)


def test_the_share_of_signal_after_dropout_is_the_share_kept():
    model = classifier(nn.Dropout(0.25))
    assert response(model, torch.randn(256, 784)).signal_fraction == pytest.approx(0.75, abs=0.03)


def test_a_write_in_place_changes_nothing():
    tokens = torch.randn(16, 5, 8)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
    expected = response(model, tokens)
    model[1].inplace = model[3].inplace = True
    assert expected.nlc is not None
    assert response(model, tokens) == expected

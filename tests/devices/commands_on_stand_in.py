"""Tests of other folders that use the default device, with an accelerator present."""

import pytest
import torch
import torchvision  # noqa: F401  its operators are offered below
from torch import nn

import skipscope
from tests.capture import test_models
from tests.detection import test_commands as detection
from tests.detection.conftest import make_shapes, shapes  # noqa: F401
from tests.devices import stand_in
from tests.training.conftest import blobs, own_cache, undrawn  # noqa: F401
from tests.training.test_initial_diagnosis import test_the_trial_does_not_change_the_run  # noqa: F401
from tests.training.test_later_tables import (  # noqa: F401
    run,
    save,
    test_any_few_rows_in_any_order_of_columns_are_read_as_in_training,
)
from tests.training.test_shape_inference import (  # noqa: F401
    nets,
    test_diagnose_adds_one_pass_to_those_of_the_library,
)

stand_in.offer("torchvision")


@pytest.fixture(autouse=True)
def working_device():
    stand_in.calls.clear()
    yield
    has_failed = stand_in.has_failed()
    stand_in.reset()
    assert stand_in.calls and not has_failed


def test_a_detectors_predictions_are_its_own(shapes, tmp_path):  # noqa: F811
    detection.test_predictions_are_the_models_own(detection.SAMPLE, shapes, tmp_path)


@pytest.mark.parametrize("flags", ["--train", "--steps 2 --batch-size 2"])
def test_a_detector_is_diagnosed(shapes, flags):  # noqa: F811
    detection.skipscope("diagnose", detection.SAMPLE, "--data", shapes, "--no-predict", *flags.split())


@pytest.mark.parametrize("device", ["cpu", stand_in.DEVICE])
def test_a_wrapper_for_several_devices_is_bypassed(device):
    model, inputs = nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 2)), torch.randn(5, 6)
    inner = nn.DataParallel(model[0])
    assert inner.device_ids == [0]
    wrapped = nn.Sequential(inner, *model[1:]).to(device)
    assert test_models.rows(wrapped, inputs) == test_models.rows(model, inputs)


class ShortContext(nn.Module):
    """The first guess at its input has more tokens than it has positions."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions, self.head = nn.Embedding(9, 4), nn.Embedding(4, 4), nn.Linear(4, 2)

    def forward(self, ids):
        positions = torch.arange(ids.shape[1], device=ids.device)
        return self.head((self.tokens(ids) + self.positions(positions)).mean(1))


def test_a_guessed_input_that_is_out_of_range_leaves_the_device_working():
    assert skipscope.models.replace_head(ShortContext().to(stand_in.DEVICE), 3) == "head"

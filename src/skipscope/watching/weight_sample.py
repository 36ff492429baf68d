"""A few entries of a few weights, which are cheap enough to copy every few steps; and a small model's all."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from skipscope.measurement.sampler import evenly
from skipscope.watching import budget
from skipscope.watching.device_buffer import DeviceBuffer, Reading, is_readable, own_numbers, spread_entries

Array = NDArray[np.float64]
Readings = list[Reading | None]

STRIDE = 10
"""The number of steps from one measured step to the next."""
_TENSORS, _RUNS = 12, 32


class StepSizes(NamedTuple):
    """Each array has an entry for each sampled tensor."""

    gradient: Array
    """Its root mean square, before any clipping."""
    update: Array
    """Relative to the weights."""


class WeightSample:
    def __init__(self, optimizers: Sequence[Optimizer], buffer: DeviceBuffer) -> None:
        weights = [each for each in trained_by(optimizers) if own_numbers(each) is not None]
        self.weights = evenly([each for each in weights if each.ndim > 1] or weights, _TENSORS)
        self.first = weights[0] if weights else None
        """A NaN from any later layer flows back to it."""
        self._buffer = buffer
        self._before: Readings | None = None
        self._gradients: Readings = []

    def arm(self) -> None:
        """Have the coming step measured."""
        self._before, self._gradients = self._read(self.weights), [None] * len(self.weights)

    def after_backward(self) -> None:
        if self._before is not None:
            self._gradients = self._read([each.grad for each in self.weights])

    def after_step(self) -> "partial[StepSizes] | None":
        """Call the result with any GradScaler's factor, once the buffer has been fetched."""
        before, self._before = self._before, None
        return partial(_sizes, before, self._read(self.weights), self._gradients) if before else None

    def _read(self, tensors: Sequence[Tensor | None]) -> Readings:
        found = map(own_numbers, tensors)
        return [None if each is None else self._buffer.put(spread_entries(each, _RUNS)) for each in found]


class WeightCopy:
    """All weights of a small model, on their own device. They are fetched only if something needs them."""

    def __init__(self) -> None:
        self._buffer: DeviceBuffer | None = None
        self._readings: dict[int, Reading] = {}

    def take(self, weights: Sequence[Tensor]) -> None:
        if self._buffer is None:
            size = sum(each.nbytes + 16 for each in weights) if all(map(is_readable, weights)) else 0
            self._buffer = DeviceBuffer(size if size <= budget.WEIGHTS else 0)
        self._buffer.clear()
        is_possible = self._buffer.capacity and all(map(is_readable, weights))
        self._readings = {id(each): self._buffer.put(each) for each in weights} if is_possible else {}

    def fetch(self) -> dict[int, Tensor]:
        """By their ids."""
        if self._buffer:
            self._buffer.fetch()
        return {key: each.tensor.clone() for key, each in self._readings.items()}


def trained_by(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [each for group in groups for each in group["params"] if each.requires_grad]


def gradient_sum(weight: Tensor) -> Tensor | None:
    gradient = own_numbers(weight.grad)
    return (
        None
        if gradient is None
        else gradient.sum(dtype=torch.float32 if gradient.dtype == torch.float16 else None)
    )


@np.errstate(all="ignore")
def _sizes(before: Readings, after: Readings, gradients: Readings, scale: float) -> StepSizes:
    first, last, gradient = ([_numbers(each) for each in readings] for readings in (before, after, gradients))
    size = np.array(list(map(_rms, first)))
    change = np.array(
        [_rms(now - then) if now.shape == then.shape else 0 for now, then in zip(last, first, strict=True)]
    )
    return StepSizes(np.array(list(map(_rms, gradient))) / scale, change / np.where(size > 0, size, np.inf))


def _numbers(reading: Reading | None) -> Array:
    return np.zeros(1) if reading is None else reading.tensor.double().numpy().ravel()


def _rms(numbers: Array) -> float:
    return float(np.sqrt(numbers @ numbers / len(numbers)))

"""A few entries of a few weights, which are cheap enough to copy every few steps; and a small model's all."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from skipscope._utils._torch import local_part
from skipscope.measurement.sampler import evenly
from skipscope.replay import budget
from skipscope.replay.device_buffer import (
    ALIGNMENT,
    RUN,
    DeviceBuffer,
    Reading,
    is_plain,
    is_readable,
    own_numbers,
    spread_entries,
)
from skipscope.trials.step_sizes import MeasuredStep

Array = NDArray[np.float64]

_TENSORS, _RUNS = 12, 32


class StepSizes(NamedTuple):
    """Each array has an entry for each sampled tensor."""

    names: Sequence[str]
    size: Array
    """Its root mean square."""
    gradient: Array
    """That of its gradient, before any clipping."""
    update: Array
    """Relative to the weights."""
    lack_gradients: bool
    """None of them had a gradient, although all asked for one."""
    norm: float | None = None
    """That of the gradients of all weights, if it was taken."""

    def summary(self, rates: Sequence[float]) -> MeasuredStep:
        columns = (each.tolist() for each in (self.size, self.gradient, self.update))
        return MeasuredStep.of(rates, zip(*columns, strict=True))


class _Entries(NamedTuple):
    rows: list[int]
    """The places, among the sampled tensors, of those that could be read."""
    reading: Reading | None

    def array(self, count: int) -> Array:
        numbers = np.zeros((count, _RUNS * RUN))
        if self.reading:
            numbers[self.rows] = self.reading.array.reshape(len(self.rows), -1)
        return numbers


class WeightSample:
    def __init__(
        self, optimizers: Sequence[Optimizer], names: Mapping[int, str], buffer: DeviceBuffer
    ) -> None:
        weights = [each for each in trained_by(optimizers) if own_numbers(each) is not None]
        weights = [each for each in weights if each.device == weights[0].device]
        self._all = weights if len(weights) == len(trained_by(optimizers)) else []
        self.weights = evenly([each for each in weights if each.ndim > 1] or weights, _TENSORS)
        self._names = [names.get(id(each), f"weight {index}") for index, each in enumerate(self.weights)]
        self.first = weights[0] if weights else None
        """A NaN from any later layer flows back to it."""
        self.is_armed = False
        self._buffer = buffer
        self._before = self._gradients = _Entries([], None)
        self._takes_norm = False
        self._norm: Reading | None = None

    def arm(self, *, takes_norm: bool) -> None:
        """Have the coming step measured."""
        self._takes_norm, self._norm = takes_norm, None
        self.is_armed, self._before, self._gradients = True, self._read(self.weights), _Entries([], None)

    def after_backward(self) -> None:
        self._gradients = self._read([each.grad for each in self.weights])
        gradients = [each.grad for each in self._all if each.grad is not None] if self._takes_norm else []
        if gradients and all(is_readable(each) and each.dtype != torch.float16 for each in gradients):
            self._norm = self._buffer.put(nn.utils.get_total_norm(gradients))

    def after_step(self) -> Callable[[float], StepSizes]:
        """Call the result with any GradScaler's factor, once the buffer has been fetched."""
        self.is_armed = False
        are_trained = all(each.requires_grad for each in self.weights)
        return partial(
            _sizes,
            self._names,
            are_trained,
            self._before,
            self._read(self.weights),
            self._gradients,
            self._norm,
        )

    def _read(self, tensors: Sequence[Tensor | None]) -> _Entries:
        found = {row: own for row, each in enumerate(tensors) if (own := own_numbers(each)) is not None}
        with torch.no_grad():
            runs = [spread_entries(each, _RUNS) for each in found.values()]
            return _Entries(list(found), self._buffer.put(torch.stack(runs)) if runs else None)


class WeightCopy:
    """All weights of a small model, on their own device. They are fetched only if something needs them."""

    def __init__(self) -> None:
        self._buffer: DeviceBuffer | None = None
        self._readings: dict[int, Reading] = {}

    def take(self, weights: Sequence[Tensor]) -> None:
        if self._buffer is None:
            size = sum(each.numel() * each.element_size() + ALIGNMENT for each in weights)
            self._buffer = DeviceBuffer(size)
        self._buffer.clear()
        self._readings = put_weights(weights, self._buffer)

    def fetch(self) -> dict[int, Tensor]:
        """By their ids."""
        if self._buffer:
            self._buffer.fetch()
        return {key: each.tensor for key, each in self._readings.items()}


def put_weights(weights: Sequence[Tensor], buffer: DeviceBuffer) -> dict[int, Reading]:
    """By their ids. Empty unless all are whole, and within the budget."""
    if not all(map(is_readable, weights)) or sum(each.nbytes for each in weights) > budget.WEIGHTS:
        return {}
    return {id(each): buffer.put(each) for each in weights}


def trained_by(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [each for group in groups for each in group["params"] if each.requires_grad]


def put_gradient_sum(weight: Tensor, buffer: DeviceBuffer) -> list[Reading]:
    """Empty where it has no gradient that can be read."""
    if (gradient := weight.grad) is None or not is_plain(gradient := local_part(gradient)):
        return []
    return [buffer.put_sum(gradient)]


@np.errstate(all="ignore")
def _sizes(
    names: Sequence[str],
    are_trained: bool,
    before: _Entries,
    after: _Entries,
    gradients: _Entries,
    norm: Reading | None,
    scale: float,
) -> StepSizes:
    count = len(names)
    first = before.array(count)
    size = _rms(first)
    update = _rms(after.array(count) - first) / np.where(size > 0, size, np.inf)
    return StepSizes(
        names,
        size,
        _rms(gradients.array(count)) / scale,
        update,
        are_trained and not gradients.rows and not update.any(),
        None if norm is None else float(norm) / scale,
    )


def _rms(rows: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])


def weights_of(optimizer: Optimizer) -> frozenset[int]:
    """Their ids."""
    return frozenset(id(each) for group in optimizer.param_groups for each in group["params"])

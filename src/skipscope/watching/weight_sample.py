"""A few entries of a few weights, which are cheap enough to read every few steps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from skipscope.measurement.sampler import evenly

Array = NDArray[np.float64]

STRIDE = 10
"""The number of steps from one measured step to the next."""
_TENSORS, _RUNS, _RUN = 12, 32, 16
"""So many tensors are read, each in so many runs of neighbouring entries."""


class StepSizes(NamedTuple):
    """Each array has an entry for each sampled tensor."""

    gradient: Array
    """Its root mean square, before any clipping."""
    update: Array
    """Relative to the weights."""


class WeightSample:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        weights = [each for each in trained_by(optimizers) if is_plain(each) and each.numel()]
        self.weights = evenly([each for each in weights if each.ndim > 1] or weights, _TENSORS)
        generator = torch.Generator().manual_seed(0)
        self._places = [_places(each, generator) for each in self.weights]
        self._first = weights[:1]
        self._before: Array | None = None
        self._gradient = np.zeros(len(self.weights))

    @property
    def is_gradient_finite(self) -> bool:
        """That of the first weight, to which a NaN from any later layer flows back."""
        return all(
            each.grad is None or not is_plain(each.grad) or math.isfinite(each.grad.sum(dtype=torch.float32))
            for each in self._first
        )

    def arm(self) -> None:
        """Have the coming step measured."""
        self._before = self._read(self.weights)

    def after_backward(self, scale: float) -> None:
        if self._before is not None:
            self._gradient = _rms(self._read([each.grad for each in self.weights])) / scale

    @np.errstate(all="ignore")
    def after_step(self) -> StepSizes | None:
        before, self._before = self._before, None
        if before is None:
            return None
        size = _rms(before)
        return StepSizes(
            self._gradient, _rms(self._read(self.weights) - before) / np.where(size > 0, size, np.inf)
        )

    @torch.no_grad()
    def _read(self, tensors: Sequence[Tensor | None]) -> Array:
        numbers = np.zeros((len(tensors), _RUNS * _RUN))
        rows = {row: each for row, each in enumerate(tensors) if each is not None and is_plain(each)}
        if taken := [each.take(self._places[row].to(each.device)) for row, each in rows.items()]:
            numbers[list(rows)] = (
                torch.stack([each.to(taken[0].device) for each in taken]).float().cpu().numpy()
            )
        return numbers


def trained_by(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [each for group in groups for each in group["params"] if each.requires_grad]


def is_plain(tensor: Tensor) -> bool:
    """False for a shard, whose operators may wait for other processes."""
    has_own_operators = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not has_own_operators and tensor.layout == torch.strided and tensor.is_floating_point()


def _places(weight: Tensor, generator: torch.Generator) -> Tensor:
    starts = torch.randint(weight.numel(), (_RUNS, 1), generator=generator, device="cpu")
    return ((starts + torch.arange(_RUN, device="cpu")).flatten() % weight.numel()).to(weight.device)


def _rms(rows: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])

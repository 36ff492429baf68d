"""A few entries of a few weights, which are cheap enough to read at every step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from skipscope.measurement.sampler import evenly

Array = NDArray[np.float64]

_TENSORS, _RUNS, _RUN = 12, 32, 16
"""So many tensors are read, each in so many runs of neighbouring entries."""


class StepSizes(NamedTuple):
    """Each array has an entry for each sampled tensor."""

    gradient: Array
    """Its root mean square, before any clipping."""
    update: Array
    """Relative to the weights."""
    weight: Array
    reversal: Array
    """Minus the cosine between this gradient and the last."""


class WeightSample:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        weights = [each for each in trained_by(optimizers) if is_plain(each) and each.numel()]
        self.weights = evenly([each for each in weights if each.ndim > 1] or weights, _TENSORS)
        generator = torch.Generator().manual_seed(0)
        self._places = [_places(each, generator) for each in self.weights]
        self._last_weights = self._read(self.weights)
        self._last_gradient = self._gradient = np.zeros_like(self._last_weights)

    def read_gradient(self, scale: float) -> bool:
        """Call it after a backward pass. Returns whether the gradient is finite."""
        self._gradient = self._read([each.grad for each in self.weights]) / scale
        return bool(np.isfinite(self._gradient).all())

    @np.errstate(all="ignore")
    def read_step(self) -> StepSizes:
        """Call it after an optimiser's step."""
        weights, gradient, last = self._read(self.weights), self._gradient, self._last_gradient
        size, before = _rms(gradient), _rms(self._last_weights)
        update = _rms(weights - self._last_weights) / np.where(before > 0, before, np.inf)
        reversal = -(gradient * last).mean(1) / np.maximum(size * _rms(last), 1e-300)
        self._last_weights, self._last_gradient = weights, gradient
        return StepSizes(size, update, before, reversal)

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

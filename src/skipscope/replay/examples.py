"""A few entries of each example in a batch: enough to know it again, and to tell how it was prepared."""

import inspect
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from skipscope.capture.modules import unwrapped
from skipscope.capture.outputs import tensors_in
from skipscope.replay.device_buffer import DeviceBuffer, Reading, is_plain

_NUMBERS, _TOKENS, _MOST_BYTES = 64, 256, 2**17
"""The entries that are kept of an example of either kind, and the size of what is kept of a batch."""
_FACTORS = np.random.default_rng(0).integers(2**64, size=_TOKENS, dtype=np.uint64) | np.uint64(1)


class Examples(NamedTuple):
    reading: Reading
    kept: int
    """Their number."""
    shape: torch.Size
    """That of the whole batch."""
    is_discrete: bool

    @property
    def array(self) -> NDArray[np.float32]:
        """[examples, entries], once the buffer has been fetched."""
        return self.reading.array.astype(np.float32, copy=False).reshape(self.kept, -1)

    @property
    def colours(self) -> NDArray[np.intp] | None:
        """For images with three channels, that of each entry."""
        if len(self.shape) != 4 or self.shape[1] != 3:
            return None
        size = math.prod(self.shape[1:])
        return np.arange(0, size, _stride(size)) // (size // 3)


def put_examples(tensor: Tensor | None, buffer: DeviceBuffer) -> Examples | None:
    """They lie along its first axis. The entries that are kept do not depend on how an example is shaped."""
    if tensor is None or not (is_plain(tensor) and tensor.ndim and tensor.numel()) or tensor.is_complex():
        return None
    shape, is_discrete = tensor.shape, not tensor.is_floating_point()
    size = tensor.numel() // shape[0]
    stride = 1 if is_discrete else _stride(size)
    entries = min(-(-size // stride), _TOKENS)
    kept = min(shape[0], _MOST_BYTES // (entries * tensor.itemsize))
    if (kept, entries) != (shape[0], size):
        tensor = tensor.detach() if tensor.requires_grad else tensor
        tensor = tensor if tensor.is_contiguous() else tensor[:kept].contiguous()
        tensor = tensor.as_strided((kept, entries), (size, stride))
    return Examples(buffer.put(tensor), kept, shape, is_discrete)


def _stride(size: int) -> int:
    return -(-size // _NUMBERS) | 1  # an odd one seldom keeps to the same columns


def keys_of(array: NDArray[np.float32]) -> NDArray[np.uint64]:
    """A hash of each row, which zeros at its end do not change."""
    return array.view(np.uint32).astype(np.uint64) @ _FACTORS[: array.shape[1]]


def main_input(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """The first argument of its `forward`, or the first tensor in that."""
    first = (
        args[0]
        if args
        else kwargs.get(_first_parameter(inspect.getattr_static(unwrapped(module), "forward")), kwargs)
    )
    return first if type(first) is Tensor else next((each for _, each in tensors_in(first)), None)


@lru_cache(maxsize=64)
def _first_parameter(forward: object) -> str:
    return "".join(list(inspect.signature(forward).parameters)[1:2]) if inspect.isfunction(forward) else ""

"""Gathers numbers in a fixed buffer on their device, and brings them to the host together."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skipscope._utils._torch import local_part

ALIGNMENT, _MOST_VIEWS = 16, 2048
_STRIDED, _SCALAR = torch.strided, torch.Size()
_IN_NUMPY = {torch.float32: np.float32, torch.int64: np.int64}
RUN = 16
"""The number of neighbouring entries in a run of a sample."""


class Reading:
    """A tensor's numbers as they were at one moment. They are known once their buffer has been fetched."""

    __slots__ = ("_block", "_place")

    def __init__(self, place: tuple[int, torch.Size, torch.dtype], block: list[Any]) -> None:
        self._place, self._block = place, block

    @property
    def tensor(self) -> Tensor:
        """On the host. It shares its memory with all that was fetched with it."""
        return _view(self._block[0], *self._place)

    @property
    def array(self) -> NDArray[Any]:
        """Its entries in one row. This costs less than `tensor`."""
        start, shape, dtype = self._place
        if dtype not in _IN_NUMPY:
            return self.tensor.double().numpy().ravel()
        if len(self._block) == 1:
            self._block.append(self._block[0].numpy())
        return np.frombuffer(self._block[1], _IN_NUMPY[dtype], shape.numel(), start)

    def __float__(self) -> float:
        return float(self.array[0])


class _Memory:
    """The buffer of one device."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.bytes = torch.empty(capacity, dtype=torch.uint8, device=device)
        self.used, self.block = 0, list[Any]()
        self.views: dict[tuple[int, torch.Size, torch.dtype], Tensor] = {}
        """Each stretch of steps fills the same places, and making a view costs more than filling it."""

    def transfer(self) -> None:
        if self.used:
            self.block.append(self.bytes[: self.used].to("cpu", copy=True))
            self.clear()

    def clear(self) -> None:
        self.used, self.block = 0, []


class DeviceBuffer:
    """Putting a tensor in makes the host wait for nothing, unless the buffer is full."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        """In bytes. The second counts all devices, since the last read."""
        self._memories: dict[torch.device, _Memory] = {}
        self._waiting: deque[Callable[[], object]] = deque()

    def put(self, tensor: Tensor) -> Reading:
        if not 0 < tensor.nbytes <= self.capacity:
            whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
            return Reading((0, tensor.shape, tensor.dtype), [whole.view(-1).view(torch.uint8)])
        view, reading = self._reserve(tensor.device, tensor.shape, tensor.dtype, tensor.nbytes)
        view.copy_(tensor.detach() if tensor.requires_grad else tensor)
        return reading

    def put_sum(self, tensor: Tensor, *, by_example: bool = False) -> Reading:
        """It is finite if all the entries are. The sum of float16 numbers is taken in float32."""
        dtype = torch.float32 if tensor.dtype is torch.float16 else tensor.dtype
        shape, axes = (tensor.shape[:1], tuple(range(1, tensor.ndim))) if by_example else (_SCALAR, ())
        view, reading = self._reserve(tensor.device, shape, dtype, shape.numel() * dtype.itemsize)
        torch.sum(tensor.detach() if tensor.requires_grad else tensor, axes, dtype=dtype, out=view)
        return reading

    def _reserve(
        self, device: torch.device, shape: torch.Size, dtype: torch.dtype, size: int
    ) -> tuple[Tensor, Reading]:
        if (memory := self._memories.get(device)) is None:
            memory = self._memories[device] = _Memory(self.capacity, device)
        if memory.used + size > self.capacity:
            memory.transfer()
        place = memory.used, shape, dtype
        if (view := memory.views.get(place)) is None:
            if len(memory.views) == _MOST_VIEWS:
                memory.views.clear()
            with torch.inference_mode(False):  # an evaluation's view serves later steps too
                view = memory.views[place] = _view(memory.bytes, *place)
        size += -size % ALIGNMENT
        memory.used += size
        self.used += size
        return view, Reading(place, memory.block)

    def then(self, work: Callable[[], object]) -> None:
        """Have some work done after the next fetch, in the order in which it was asked for."""
        self._waiting.append(work)

    def fetch(self) -> None:
        self.transfer()
        while self._waiting:
            self._waiting.popleft()()

    def transfer(self) -> None:
        """One read of each device that has anything. The work that waits is not done."""
        self.used = 0
        for memory in self._memories.values():
            memory.transfer()

    def clear(self) -> None:
        """Drop what has not been fetched."""
        self.used = 0
        for memory in self._memories.values():
            memory.clear()


def _view(memory: Tensor, start: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return memory[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)


def is_plain(tensor: Tensor) -> bool:
    """False for a tensor whose operators are its own, as a shard's are, or that has no ordinary memory."""
    kind = type(tensor)
    has_own_operators = kind is not Tensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (has_own_operators or tensor.layout is not _STRIDED or tensor.is_meta or tensor.is_nested)


def is_readable(tensor: Tensor) -> bool:
    """For a tensor that no operation has just used. Sharding frees the memory of some between their uses."""
    return (
        is_plain(tensor)
        and not tensor.is_quantized
        and tensor.untyped_storage().nbytes() >= bool(tensor.numel())
    )


def own_numbers(weight: Tensor | None) -> Tensor | None:
    """The part of a weight or a gradient that this process holds, if that can be read."""
    local = None if weight is None else local_part(weight)
    return (
        local
        if local is not None and local.is_floating_point() and is_readable(local) and local.numel()
        else None
    )


def spread_entries(tensor: Tensor, runs: int) -> Tensor:
    """A view of so many short runs of entries, spread over the tensor. In a small one they overlap."""
    if (count := tensor.numel()) < RUN + runs:
        return tensor.as_strided((runs, RUN), (int(count >= runs), int(RUN <= count < runs)))
    stride = ((count - RUN) // runs - 1) | 1  # an odd one seldom keeps to the same columns
    return tensor.as_strided((runs, RUN), (stride, 1))

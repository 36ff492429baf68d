"""Gathers numbers in a fixed buffer on their device, and brings them to the host together."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from skipscope._torch import local_part

_ALIGNMENT, _MOST_VIEWS = 16, 2048
_RUN = 16


class Reading:
    """A tensor's numbers as they were at one moment. They are known once their buffer has been fetched."""

    __slots__ = ("_block", "_place")

    def __init__(self, place: tuple[int, torch.Size, torch.dtype], block: list[Tensor]) -> None:
        self._place, self._block = place, block

    @property
    def tensor(self) -> Tensor:
        """On the host. It shares its memory with all that was fetched with it."""
        return _view(self._block[0], *self._place)

    def __float__(self) -> float:
        return float(self.tensor)


class _Memory:
    """The buffer of one device."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.bytes = torch.empty(capacity, dtype=torch.uint8, device=device)
        self.used, self.block = 0, list[Tensor]()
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
        self.capacity = capacity
        self._memories: dict[torch.device, _Memory] = {}
        self._waiting: deque[Callable[[], object]] = deque()

    def has_room(self, tensor: Tensor) -> bool:
        memory = self._memories.get(tensor.device)
        return (memory.used if memory else 0) + tensor.nbytes <= self.capacity

    def put(self, tensor: Tensor) -> Reading:
        device, size = tensor.device, tensor.nbytes
        if tensor.requires_grad:
            tensor = tensor.detach()
        if not 0 < size <= self.capacity:
            whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
            return Reading((0, tensor.shape, tensor.dtype), [whole.view(-1).view(torch.uint8)])
        if (memory := self._memories.get(device)) is None:
            memory = self._memories[device] = _Memory(self.capacity, device)
        if memory.used + size > self.capacity:
            memory.transfer()
        place = memory.used, tensor.shape, tensor.dtype
        if (view := memory.views.get(place)) is None:
            if len(memory.views) == _MOST_VIEWS:
                memory.views.clear()
            view = memory.views[place] = _view(memory.bytes, *place)
        view.copy_(tensor)
        memory.used += size + -size % _ALIGNMENT
        return Reading(place, memory.block)

    def then(self, work: Callable[[], object]) -> None:
        """Have some work done after the next fetch, in the order in which it was asked for."""
        self._waiting.append(work)

    def fetch(self) -> None:
        self.transfer()
        while self._waiting:
            self._waiting.popleft()()

    def transfer(self) -> None:
        """One read of each device that has anything. The work that waits is not done."""
        for memory in self._memories.values():
            memory.transfer()

    def clear(self) -> None:
        """Drop what has not been fetched."""
        for memory in self._memories.values():
            memory.clear()


def _view(memory: Tensor, start: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return memory[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)


def is_readable(tensor: Tensor) -> bool:
    """False for a tensor whose operators are its own, as a shard's are, or whose memory has been freed."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.layout != torch.strided:
        return False
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return False
    return not tensor.numel() or tensor.untyped_storage().nbytes() > 0


def own_numbers(weight: Tensor | None) -> Tensor | None:
    """The part of a weight or a gradient that this process holds, if that can be read."""
    local = None if weight is None else local_part(weight)
    return (
        local
        if local is not None and local.is_floating_point() and is_readable(local) and local.numel()
        else None
    )


def spread_entries(tensor: Tensor, runs: int) -> Tensor:
    """A view of so many short runs of entries, spread over the tensor's memory."""
    if (count := tensor.numel()) <= runs * _RUN:
        return tensor
    stride = ((count - _RUN) // runs - 1) | 1  # an odd one seldom keeps to the same columns
    return tensor.detach().as_strided((runs, _RUN), (stride, 1))

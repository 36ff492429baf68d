"""Tensors on the device, which are views of the host's memory, and the bytes that they take."""

import math
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import Tensor

from tests.devices.stand_in.backend import CPU, DEVICE

CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_bytes = SimpleNamespace(live=0, peak=0, cap=math.inf)
_refused_types = set()


def live_memory():
    return _bytes.live


def peak_memory():
    return _bytes.peak


def reset_peak_memory():
    _bytes.peak = _bytes.live


@contextmanager
def memory_cap(size):
    """The device has `size` bytes in all, including those that are live already."""
    previous, _bytes.cap = _bytes.cap, size
    try:
        yield
    finally:
        _bytes.cap = previous


@contextmanager
def without_float64():
    _refused_types.add(torch.float64)
    try:
        yield
    finally:
        _refused_types.clear()


def is_on_device(item):
    return isinstance(item, Tensor) and item.device == DEVICE


def as_device_tensor(tensor, target=None):
    if tensor.dtype in _refused_types:
        raise TypeError(f"Cannot convert a tensor to {tensor.dtype}, which the device does not support.")
    if not tensor.untyped_storage().nbytes():
        tensor = torch.empty(1, dtype=tensor.dtype, device=CPU).as_strided(tensor.shape, tensor.stride())
    elif not hasattr(tensor.untyped_storage(), "owner"):
        _allocate(tensor.untyped_storage())
    target = torch._C._acc.create_empty_tensor((0,), tensor.dtype) if target is None else target
    return _share_memory(tensor, target, DEVICE)


def as_cpu_tensor(tensor):
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    return _share_memory(tensor, torch.empty(0, dtype=tensor.dtype, device=CPU), CPU)


def _share_memory(tensor, target, device):
    """Make `target`, which is on `device`, a view of the same memory as `tensor`."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), device, owner.nbytes())
    storage.owner = owner
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNELS, target, storage, *place)
    return target


def _allocate(storage):
    size = storage.nbytes()
    if _bytes.live + size > _bytes.cap:
        raise torch.OutOfMemoryError(f"sim out of memory. Tried to allocate {size} bytes.")
    _bytes.live += size
    _bytes.peak = max(_bytes.peak, _bytes.live)
    weakref.finalize(storage, _free, size)


def _free(size):
    _bytes.live -= size

"""The processes that train one model together, and this one's device."""

import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from skipscope.errors import InputError, SkipscopeError

_group_numbers = itertools.count()


@dataclass(frozen=True)
class Processes:
    """Every process must make the same calls in the same order. For one process they do nothing."""

    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def parallel(self, module: nn.Module) -> nn.Module:
        """The module with the main process's weights, and with gradients averaged over all processes."""
        return DistributedDataParallel(module, find_unused_parameters=True) if self.count > 1 else module

    def mean(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor / self.count

    def broadcast(self, tensors: Iterator[Tensor]) -> None:
        """Overwrite the tensors with the main process's."""
        if self.count > 1:
            for tensor in tensors:
                dist.broadcast(tensor, 0)

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    @contextmanager
    def barrier(self) -> Iterator[None]:
        """Wait until all have left the block. If one raises an error of ours in it, all raise that error."""
        try:
            yield
        except SkipscopeError as error:
            self.gather(error)
            raise
        if errors := [error for error in self.gather(None) if error]:
            raise errors[0]


@contextmanager
def join_processes(device: torch.device) -> Iterator[Processes]:
    """Use the user's process group. Without one, start a group for the block if a launcher asks for it.

    Where `device` is only a kind of accelerator, each of a launcher's processes takes one of its own.
    """
    with ExitStack() as stack:
        if device.type != "cpu":
            current, index = torch.accelerator.current_device_index(), device.index
            if index is None:
                index = int(os.environ.get("LOCAL_RANK", current)) % torch.accelerator.device_count()
            device = torch.device(device.type, index)
            if index != current:
                torch.accelerator.set_device_index(index)
                stack.callback(torch.accelerator.set_device_index, current)
        if os.environ.get("WORLD_SIZE", "1") != "1" and not _in_group():
            _start_group(device)
            stack.callback(dist.destroy_process_group)
        yield Processes(device, dist.get_rank(), dist.get_world_size()) if _in_group() else Processes(device)


def _in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _start_group(device: torch.device) -> None:
    try:
        store, rank, count = _rendezvous()
        # The launcher's store outlives a group, so a later group must not find this one's addresses there.
        store = dist.PrefixStore(f"skipscope-{next(_group_numbers)}", store)
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, store=store, rank=rank, world_size=count)
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but the other processes cannot be joined: {error}. "
            "Launch them with torchrun, or unset WORLD_SIZE."
        ) from error


@cache
def _rendezvous() -> tuple[Any, int, int]:
    """Kept for the life of the process, since the first process may be serving the store to the others."""
    return next(dist.rendezvous("env://"))

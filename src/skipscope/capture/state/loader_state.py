"""The state of a user's DataLoader: its samplers, its data set, its transforms and their variables."""

import io
import mmap
import multiprocessing
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, IterableDataset

from skipscope._utils import _torch
from skipscope._utils.user_code import is_users_class
from skipscope.capture.state.snapshot import (
    CHANNELS,
    LARGEST_CONTAINER,
    SIGNALS,
    WORKERS,
    Refusal,
    Snapshot,
    holds,
)
from skipscope.capture.state.variables import UserCode, Variable, is_plain_class
from skipscope.errors import InputError

_FILES = io.IOBase, mmap.mmap
_FEW_ITEMS, _MOST_OBJECTS = 64, 20_000
"""A container of more than a few items is looked into only until so many objects have been saved."""
_COPIED_ON_DEVICE = 2**20
_COPIED_OF_STREAM = 2**30
"""A stream may shuffle its data in place. It is opened only once."""
_WRAPPED_LOADER_NAMES = "_dataloader", "base_dataloader"
"""Where Fabric and Accelerate keep the loader that they wrap."""


def unwrapped_loader(inputs: Any) -> Any:
    """A framework's wrapper would count our reading as an epoch, and may wait for the other processes."""
    for name in _WRAPPED_LOADER_NAMES:
        if isinstance(inner := getattr(inputs, "__dict__", {}).get(name), DataLoader):
            return unwrapped_loader(inner)
    return inputs


class LoaderState(Snapshot):
    """Refuses a stream that is fed from outside."""

    not_saved = (Optimizer, Synchronized, *_FILES, *SIGNALS)
    concurrent = (*CHANNELS, *WORKERS)

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._has_workers, self._context = loader.num_workers > 0, loader.multiprocessing_context
        self._deferred, self._rewound = deque[Any](), set[int]()
        if self._is_stream:
            self.copied_bytes = _COPIED_OF_STREAM
        super().__init__([loader])
        self._has_order = self._is_stream or any(
            isinstance(each, Iterable) and is_users_class(type(each)) for each in self.seen.values()
        )
        code, done = UserCode(), 0
        while done < len(self.seen):
            while self._deferred and len(self.seen) < _MOST_OBJECTS:
                self.add(self._deferred.popleft())
            parts, done = list(self.seen.values())[done:], len(self.seen)
            self.add(filter(self._may_steer, code.variables_of(parts)))
        for each in self._unsaved:
            if self._is_stream and _feeds_stream(each):
                raise InputError(self._refusal(each))
            self._save_position(each)
        for each in self._affordable(list(filter(_is_own_data, self.tensors))):
            self._on_exit(_undo_writes, each, each.clone())

    def _may_steer(self, variable: Variable) -> bool:
        """A stream or a sampler may use up any list or dict. Elsewhere, a global one holds records."""
        holds_records = variable.is_tally or isinstance(variable.read(), list | dict)
        return self._has_order or variable.is_attribute or not holds_records

    def _to_look_into(self, items: Any, count: int) -> Any:
        if count <= _FEW_ITEMS or (isinstance(items, list) and isinstance(items[-1], Dataset | Iterator)):
            return items
        if count <= LARGEST_CONTAINER:
            self._deferred.append(items)
        return ()

    def _is_shared(self, item: Any) -> bool:
        is_model = isinstance(item, nn.Module) and any(each.requires_grad for each in item.parameters())
        return is_model or is_plain_class(type(item)) or super()._is_shared(item)

    def _save_position(self, file: Any) -> None:
        """Not that of a log, which is at its end. Forked workers would move it behind Python's buffer."""
        if not issubclass(type(file), _FILES) or self._has_workers:
            return
        with suppress(OSError, ValueError):  # it is closed, cannot seek, or is text that a loop is reading
            position = file.tell()
            if _is_read_only(file) or file.read(1):
                file.seek(position)
                self._on_exit(file.seek, position)
                self._rewound.add(id(file))

    def _substitute(self, item: Any) -> Any:
        if isinstance(item, Synchronized):  # the user's own workers may be counting with it
            context = self._context or multiprocessing
            return context.Value(type(item.get_obj()), item.value)
        if isinstance(item, _FILES):
            is_used_up = self._is_stream and _is_read_only(item) and id(item) not in self._rewound
            return Refusal(self._refusal(item)) if is_used_up else item
        found = super()._substitute(item)
        return Refusal(self._refusal(item)) if self._is_stream and isinstance(found, Refusal) else found

    def _substitutes(self) -> Iterator[dict[int, Any]]:
        """A loader that keeps its iterator, as with persistent workers, gets another."""
        loaders = [each for each in self.seen.values() if isinstance(each, DataLoader)]
        wrappers = {id(each): inner for each in loaders if (inner := unwrapped_loader(each)) is not each}
        kept = [
            (loader, name)
            for loader in loaders
            for name, held in vars(loader).items()
            if isinstance(held, _torch.LoaderIterator)
        ]
        yield wrappers
        yield from super()._substitutes()
        for loader, name in kept:
            vars(loader)[name] = _torch.new_iterator(loader)

    def _refusal(self, item: Any) -> str:
        return (
            f"The DataLoader is fed by a stream that cannot start again ({type(item).__name__}), so "
            "reading it would use up batches, and none was read. Pass a DataLoader of a list of batches, or "
            "of an IterableDataset that opens its source in __iter__. Or use skipscope.watch, which reads no "
            "batch itself."
        )


def _is_own_data(tensor: Tensor) -> bool:
    """Other processes may be filling shared memory, and an accelerator has no room for a large copy."""
    if tensor.layout != torch.strided or tensor.requires_grad or tensor.is_meta:
        return False
    return not tensor.is_shared() if tensor.is_cpu else tensor.nbytes <= _COPIED_ON_DEVICE


def _is_read_only(file: Any) -> bool:
    return not file.closed and (isinstance(file, mmap.mmap) or not file.writable())


def _feeds_stream(shared: Any) -> bool:
    """Whether it is a queue or a socket, or a part of a stream that another thread or process works on."""
    if isinstance(shared, IterableDataset):
        return holds(shared, (*CHANNELS, *WORKERS))
    is_own = is_users_class(type(shared)) and isinstance(shared, Iterable)
    return holds(shared, CHANNELS) if is_own else isinstance(shared, CHANNELS)


def _undo_writes(tensor: Tensor, saved: Tensor) -> None:
    if not (torch.equal(tensor, saved) or torch.allclose(tensor, saved, 0, 0, equal_nan=True)):
        tensor.copy_(saved)

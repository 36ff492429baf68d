"""Reads a user's DataLoader, so that it then gives the batches that it would have given anyway."""

import io
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from skipscope import _torch
from skipscope.capture.snapshot import CHANNELS, Refusal, Snapshot, smallest
from skipscope.capture.variables import is_users_class, variables_of
from skipscope.errors import InputError, wrap_user_errors
from skipscope.global_state import fork_rng, on_callers_device

LABEL_KEYS = "labels", "label"

_WRAPPED_LOADER_NAMES = "_dataloader", "base_dataloader"
"""Where Fabric and Accelerate keep the loader that they wrap."""


def unwrapped_loader(inputs: Any) -> Any:
    """A framework's wrapper would count our reading as an epoch, and may wait for the other processes."""
    for name in _WRAPPED_LOADER_NAMES:
        if isinstance(inner := getattr(inputs, "__dict__", {}).get(name), DataLoader):
            return unwrapped_loader(inner)
    return inputs


class _LoaderState(Snapshot):
    """That of the loader, its samplers, its data set and its transforms."""

    not_saved = (Optimizer,)
    largest_container = 256

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__([loader])
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        parts = list(self.seen.values())
        # Any variable may hold a sampler's or a stream's position. Elsewhere, plain ones hold statistics.
        self.add(variables_of(each for each in parts if self._is_stream or isinstance(each, Iterable)))
        self.add(each for each in variables_of(parts) if not isinstance(each.read(), Number | list | dict))
        for each in self._unsaved if self._is_stream else ():
            if _feeds_stream(each):
                raise InputError(self._refusal(each))
        data = [each for each in self.tensors if each.layout == torch.strided and not each.requires_grad]
        for each in smallest(data):
            self._on_exit(_undo_writes, each, _torch.version(each), each.clone())

    def _is_shared(self, item: Any) -> bool:
        is_model = isinstance(item, nn.Module) and any(each.requires_grad for each in item.parameters())
        return is_model or super()._is_shared(item)

    def _substitute(self, item: Any) -> Any:
        if isinstance(item, io.IOBase) and self._is_stream and not item.closed and not item.writable():
            return Refusal(self._refusal(item))
        return super()._substitute(item)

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


def _feeds_stream(shared: Any) -> bool:
    """Whether it is a queue or a socket, or a part of a stream that another thread or process works on."""
    if isinstance(shared, IterableDataset):
        return True
    held = (shared, *getattr(shared, "__dict__", {}).values()) if is_users_class(type(shared)) else [shared]
    return any(issubclass(type(each), CHANNELS) for each in held)


def _undo_writes(tensor: Tensor, version: int, saved: Tensor) -> None:
    if _torch.version(tensor) != version:
        tensor.copy_(saved)


def items(
    loader: DataLoader[Any], order: Callable[[DataLoader[Any]], Iterator[Any]] = iter
) -> Generator[Any, None, None]:
    """One epoch. Read it under `fork_rng`, and close it."""
    loader = unwrapped_loader(loader)
    advice = "Check that iterating over it runs."
    with ExitStack() as stack, wrap_user_errors("The DataLoader failed", advice, raises=InputError):
        with _as_the_caller():
            stack.enter_context(_LoaderState(loader))
            epoch = order(loader)
        if isinstance(epoch, Generator):  # so that its clean-up runs before the state is restored
            stack.callback(epoch.close)
        while True:
            with _as_the_caller():
                taken = list(islice(epoch, 1))
            if not taken:
                return
            yield taken.pop()


def spread_out(loader: DataLoader[Any], count: int, start: int) -> Iterator[Any]:
    """Evenly spaced batches of a data set with indices. The others are not loaded."""
    if isinstance(loader.dataset, IterableDataset) or type(loader).__iter__ is not DataLoader.__iter__:
        return iter(())
    is_batched = loader.batch_sampler is not None
    sampler: Any = loader.batch_sampler if is_batched else loader.sampler
    later = list(islice(sampler, start, start + len(loader.dataset)))  # type: ignore[arg-type]
    chosen = later[::-1][:: len(later) // count or 1][:count]
    options: dict[str, Any] = (
        {"batch_sampler": chosen} if is_batched else {"sampler": chosen, "batch_size": None}
    )
    return iter(DataLoader(loader.dataset, collate_fn=loader.collate_fn, **options))


@contextmanager
def _as_the_caller() -> Iterator[None]:
    """The caller's default device must not reach the code that reads an item, nor our modes the workers."""
    with on_callers_device(), _torch.without_dispatch_modes():
        yield


def first_item(loader: DataLoader[Any]) -> Any:
    with fork_rng(), closing(items(loader)) as epoch:
        item = next(epoch, None)
    if item is None:
        raise InputError("The DataLoader yields no batch. Check its data set, batch size and drop_last.")
    return item


def split_item(item: Any) -> tuple[Any, Any]:
    """The inputs and the labels, which come last or under one of `LABEL_KEYS`."""
    if isinstance(item, Mapping):
        labels = next((item[key] for key in LABEL_KEYS if key in item), None)
        return {key: value for key, value in item.items() if key not in LABEL_KEYS}, labels
    if not isinstance(item, (list, tuple)):
        return item, None
    *arguments, last = item
    if not arguments or (type(last) in (list, tuple) and any(isinstance(each, Mapping) for each in last)):
        return tuple(item), None  # a detector takes its targets as an argument
    keywords = len(arguments) == 1 and isinstance(arguments[0], Mapping)
    return arguments[0] if keywords else tuple(arguments), last

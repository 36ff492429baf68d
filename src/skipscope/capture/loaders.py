"""Reads a user's DataLoader, so that it then gives the batches that it would have given anyway."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from skipscope._utils import _torch
from skipscope._utils.global_state import fork_rng, on_callers_device
from skipscope.capture.state.loader_state import LoaderState, unwrapped_loader
from skipscope.errors import InputError, wrap_user_errors

LABEL_KEYS = "labels", "label"

_STREAMED, _STREAMED_BYTES = 60, 2**28
_LONGEST_EPOCH = 10**5
"""In batches. A sampler may have no end."""

Items = Generator[Any, None, None]


class Loader:
    """Each reading starts from the same state. Read under `fork_rng`, and close the generator."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = unwrapped_loader(loader)
        self._state: LoaderState | None = None
        self._streamed: list[Any] | None = None
        self.is_cut = False
        """Whether `epoch` gives only the start of a stream."""

    @property
    def batches_per_epoch(self) -> int:
        return len(self._loader)

    def whole_epoch(self) -> Items:
        return self._read(iter)

    def epoch(self) -> Items:
        """A stream may be slow to open, so only its first items are taken, and only once."""
        if not isinstance(self._loader.dataset, IterableDataset):
            return self.whole_epoch()
        if self._streamed is None:
            self._streamed, size = [], 0
            with fork_rng(), closing(self.whole_epoch()) as stream:
                for item in stream:
                    self._streamed.append(item)
                    size += sum(each.nbytes for each in _torch.tree_leaves(item) if isinstance(each, Tensor))
                    if len(self._streamed) == _STREAMED or size > _STREAMED_BYTES:
                        self.is_cut = True
                        break
        return (each for each in self._streamed)

    def spread_out(self, count: int, start: int) -> Items:
        """Evenly spaced batches, from batch `start` on. The others are not loaded, so a stream has none."""
        loader = self._loader
        if not isinstance(loader.dataset, IterableDataset) and type(loader).__iter__ is DataLoader.__iter__:
            yield from self._read(partial(_spread_out, count=count, start=start))

    def _read(self, order: Callable[[DataLoader[Any]], Iterator[Any]]) -> Items:
        advice = "Check that iterating over it runs."
        with ExitStack() as stack, wrap_user_errors("The DataLoader failed", advice, raises=InputError):
            with _as_the_caller():
                state = self._state or LoaderState(self._loader)
                self._state = None  # a reading inside this one needs a state of its own
                stack.callback(setattr, self, "_state", state)
                stack.enter_context(state)
                epoch = order(self._loader)
            if isinstance(epoch, Generator):  # so that its clean-up runs before the state is restored
                stack.callback(epoch.close)
            while True:
                with _as_the_caller():
                    taken = list(islice(epoch, 1))
                if not taken:
                    return
                yield taken.pop()


def _spread_out(loader: DataLoader[Any], count: int, start: int) -> Iterator[Any]:
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    later = list(islice(getattr(loader, name), start, _LONGEST_EPOCH))
    vars(loader)[name] = later[::-1][:: len(later) // count or 1][:count]
    return _torch.new_iterator(loader)


@contextmanager
def _as_the_caller() -> Iterator[None]:
    """The caller's default device must not reach the code that reads an item, nor our modes the workers."""
    with on_callers_device(), _torch.without_dispatch_modes():
        yield


def first_item(loader: DataLoader[Any] | Items) -> Any:
    items = Loader(loader).whole_epoch() if isinstance(loader, DataLoader) else loader
    with fork_rng(), closing(items) as epoch:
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

"""Saves all the state that can be reached from some objects, and puts it back.

The walk follows references, and knows nothing of what an attribute is for. A flag and the hook that it
guards are both entries in some dict, so they are restored together. Objects keep their identity, because
hooks, losses and optimisers refer to the model itself and would not follow a copy of it.
"""

import asyncio
import copy
import gc
import io
import logging
import multiprocessing.connection
import multiprocessing.queues
import queue
import random
import socket
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial, singledispatchmethod
from itertools import accumulate
from operator import is_
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from skipscope._torch import LoaderIterator
from skipscope.capture.variables import CACHED_FUNCTION, Variable
from skipscope.errors import InputError

COPIED_BYTES = 2**26
"""The smallest arrays are copied, up to this total. The rest are taken for data that is only read."""

_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_CONTAINERS = (OrderedDict, dict, list, set, deque, bytearray)
_NEVER_SAVED = (type, ModuleType, logging.Filterer, io.IOBase, LoaderIterator)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_PART_OF_A_PASS = (nn.Module, Tensor, FunctionType, Iterator, *GENERATORS, bool, type(None))
"""A flag may guard a part of the model."""
CHANNELS = (
    *(queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue),
    *(multiprocessing.connection.Connection, socket.socket),
)
_CONCURRENT = (*CHANNELS, threading.Thread, threading.Condition, threading.Event, asyncio.AbstractEventLoop)


class Refusal:
    """Takes the place of something that would be used up, so that only a real use of it is refused."""

    def __init__(self, message: str) -> None:
        self.message = message

    def _refuse(self, *_: Any) -> NoReturn:
        raise InputError(self.message)

    __iter__ = __next__ = __enter__ = __reduce_ex__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()


class Snapshot:
    """Each time that it is left, it restores the Python objects. It lists their tensors and modules."""

    not_saved: tuple[type, ...] = (Dataset, DataLoader)
    largest_container = 4096
    """One with more items is taken for data, such as a vocabulary, and its items are not looked into."""

    def __init__(self, roots: Iterable[Any], skipped: Container[int] = ()) -> None:
        """The objects whose ids are `skipped` are left to another snapshot."""
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.seen: dict[int, Any] = {}
        self.has_changed = False
        """Whether the last block changed a container, in more than its flags."""
        self._undo: list[Callable[[], Any]] = []
        self._containers: list[tuple[Any, list[Any]]] = []
        self._empty: list[Any] = []
        self._variables: list[tuple[Variable, Any]] = []
        self._classes: list[tuple[Any, type]] = []
        self._arrays: list[np.ndarray] = []
        self._unsaved: list[Any] = []
        self._skipped = skipped
        self.add(roots)

    def add(self, roots: Iterable[Any]) -> None:
        pending, save, seen, skipped = list(roots), self._save, self.seen, self._skipped
        while pending:
            item = pending.pop()
            if type(item) in _IMMUTABLE or id(item) in seen or id(item) in skipped:
                continue
            seen[id(item)] = item
            if type(item) in _CONTAINERS:
                if item:
                    pending += self._save_container(item)
                else:  # as are most of the tables that a module holds
                    self._empty.append(item)
            elif self._is_shared(item):
                self._unsaved.append(item)
            else:
                pending += self._save_attributes(item)
                pending += save(item)
        for array in smallest(self._arrays):
            self._on_exit(np.copyto, array, array.copy())
        self._arrays.clear()

    def _is_shared(self, item: Any) -> bool:
        """Whether an object serves more than the roots."""
        if isinstance(item, nn.Module):
            return False
        return issubclass(type(item), (*_NEVER_SAVED, *self.not_saved)) or _is_concurrent(item)

    def __enter__(self) -> Self:
        """Whoever holds something that cannot be put back is given a substitute for it."""
        with ExitStack() as on_error:
            on_error.callback(self.restore)
            for substitutes in self._substitutes():
                for container, _ in self._containers if substitutes else ():
                    _refill(container, [substitutes.get(id(item), item) for item in _items(container)])
                for variable, value in self._variables:
                    if id(value) in substitutes:
                        variable.write(substitutes[id(value)])
            on_error.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def restore(self) -> None:
        with ExitStack() as stack:  # which goes on after an error
            for undo in (*self._undo, self._restore_objects):
                stack.callback(undo)

    def _substitutes(self) -> Iterator[dict[int, Any]]:
        """By the ids of the originals. Each table is put in place before the next is made."""
        found = {id(each): new for each in self._unsaved if (new := self._substitute(each)) is not each}
        for items in reversed(self.seen.values()) if found else ():
            if type(items) is tuple and not found.keys().isdisjoint(map(id, items)):
                found[id(items)] = tuple(found.get(id(each), each) for each in items)
        yield found

    def _substitute(self, item: Any) -> Any:
        """An iterator cannot be rewound, so a copy is used. A generator or a loader's iterator has none."""
        if not isinstance(item, Iterator) or isinstance(item, io.IOBase):
            return item
        if not self._is_shared(item):
            with suppress(Exception):
                return copy.deepcopy(item, {key: each for key, each in self.seen.items() if each is not item})
        return Refusal(self._refusal(item))

    def _refusal(self, item: Any) -> str:
        return (
            f"Each pass would take an item from a {type(item).__name__} that cannot be rewound, so none was "
            "run. Pass the model an iterator of its own for this call, such as iter(a_list), or use "
            "skipscope.watch, which runs no pass of the model."
        )

    def _on_exit(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._undo.append(partial(function, *arguments))

    def _restore_objects(self) -> None:
        self.has_changed = any(self._empty)
        for container in filter(None, self._empty):
            container.clear()
        for container, items in self._containers:
            self.has_changed |= _refill(container, items)
        for variable, value in self._variables:
            variable.write(value)
        for item, kind in self._classes:
            if type(item) is not kind:  # registering a parametrisation changes a module's class
                object.__setattr__(item, "__class__", kind)

    def _save_attributes(self, item: Any) -> list[Any]:
        held = []
        if type(item).__dictoffset__:
            held.append(object.__getattribute__(item, "__dict__"))
            self._classes.append((item, type(item)))
        for kind in type(item).__mro__:
            slots = vars(kind).values() if "__slots__" in vars(kind) else ()
            held += [Variable.descriptor(each, item) for each in slots if type(each) is MemberDescriptorType]
        return held

    @singledispatchmethod
    def _save(self, item: Any) -> Iterable[Any]:
        """Save what an object holds apart from its attributes, and return the objects that it refers to."""
        if isinstance(item, Iterator) and not type(item).__dictoffset__:
            self._unsaved.append(item)
        return ()

    @_save.register
    def _save_container(self, container: dict | list | set | deque | bytearray) -> list[Any]:
        items = _items(container)
        self._containers.append((container, items))
        is_data = len(container) > self.largest_container and not isinstance(items[-1], Dataset | Iterator)
        return [] if is_data else items

    @_save.register
    def _(self, variable: Variable) -> Iterable[Any]:
        self._variables.append((variable, value := variable.read()))
        return [value]

    @_save.register(CACHED_FUNCTION)
    def _(self, function: Any) -> Iterable[Any]:
        """A cache cannot be asked to forget one call, but the garbage collector knows its table."""
        tables = [each for each in gc.get_referents(function) if type(each) is dict]
        for table in [each for each in tables if each is not vars(function)][-1:]:
            self._on_exit(_keep_only, table, set(table))
        return ()

    @_save.register
    def _(self, items: tuple | frozenset) -> Iterable[Any]:
        return items if len(items) <= self.largest_container else ()

    @_save.register
    def _(self, local: threading.local) -> Iterable[Any]:
        return [vars(local)]

    @_save.register
    def _(self, function: FunctionType) -> Iterable[Any]:
        """Counters and lists in a closure are how users watch a model, and keep what they collect."""
        cells = [Variable.descriptor(CellType.cell_contents, each) for each in function.__closure__ or ()]
        return [each for each in cells if isinstance(each.read(), _PART_OF_A_PASS)]

    @_save.register
    def _(self, method: MethodType | BuiltinMethodType) -> Iterable[Any]:
        return method.__self__, getattr(method, "__func__", None)

    @_save.register
    def _(self, call: partial) -> Iterable[Any]:
        return call.func, call.args, call.keywords

    @_save.register
    def _(self, module: nn.Module) -> Iterable[Any]:
        self.modules.append(module)
        if not isinstance(module, torch.jit.ScriptModule):  # which hides its mode and its tensors
            return ()
        self._on_exit(setattr, module, "training", module.training)
        return *module.parameters(recurse=False), *module.buffers(recurse=False)

    @_save.register
    def _(self, tensor: Tensor) -> Iterable[Any]:
        self.tensors.append(tensor)
        return ()

    @_save.register
    def _(self, array: np.ndarray) -> Iterable[Any]:
        if array.flags.writeable and not isinstance(array, np.memmap):
            self._arrays.append(array)
        return array.flat if array.dtype == object and array.size <= self.largest_container else ()

    @_save.register
    def _(self, generator: torch.Generator | np.random.RandomState) -> Iterable[Any]:
        restore: Callable[[Any], Any] = generator.set_state
        self._on_exit(restore, generator.get_state())
        return ()

    @_save.register
    def _(self, generator: np.random.Generator) -> Iterable[Any]:
        self._on_exit(setattr, generator.bit_generator, "state", generator.bit_generator.state)
        return ()

    @_save.register
    def _(self, generator: random.Random) -> Iterable[Any]:
        self._on_exit(random.Random.setstate, generator, random.Random.getstate(generator))
        return ()


def _is_concurrent(item: Any) -> bool:
    """Whether it is or holds a thread, a queue or a socket, and so serves other threads or processes."""
    held = object.__getattribute__(item, "__dict__").values() if type(item).__dictoffset__ else ()
    return any(issubclass(type(each), _CONCURRENT) for each in (item, *held))


def smallest(arrays: list[Any]) -> list[Any]:
    """As many arrays or tensors as `COPIED_BYTES` allows."""
    ordered = sorted(arrays, key=lambda each: each.nbytes)
    totals = accumulate(each.nbytes for each in ordered)
    return [each for each, total in zip(ordered, totals, strict=True) if total <= COPIED_BYTES]


def _keep_only(table: dict[Any, Any], keys: set[Any]) -> None:
    for key in table.keys() - keys:
        del table[key]


def _items(container: Any) -> list[Any]:
    """A container's contents. A dict's are its keys and then its values."""
    if type(container) is dict:  # by far the commonest
        return [*container, *container.values()]
    if isinstance(container, dict):
        kind = _builtin_class(container)
        return [*kind.keys(container), *kind.values(container)]
    return list(_builtin_class(container).__iter__(container))


def _refill(container: Any, items: list[Any]) -> bool:
    """Give a container these contents, unless it has them. Returns whether more than flags differed."""
    current = _items(container)
    if len(current) == len(items) and all(map(is_, current, items)):
        return False
    kind = _builtin_class(container)
    kind.clear(container)
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            kind.__setitem__(container, key, value)
    else:
        (kind.update if kind is set else kind.extend)(container, items)
    return len(current) != len(items) or any(
        now is not before and type(before) is not bool for now, before in zip(current, items, strict=True)
    )


def _builtin_class(container: Any) -> Any:
    """A subclass may forbid writes or redefine them, as `Counter.update` does."""
    return next(kind for kind in _CONTAINERS if isinstance(container, kind))

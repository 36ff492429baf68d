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
from collections import deque
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial, singledispatchmethod
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from skipscope._utils._torch import LoaderIterator
from skipscope._utils.user_code import is_users_class
from skipscope.capture.containers import CONTAINERS, contents, refill
from skipscope.capture.state.variables import CACHED_FUNCTION, Variable
from skipscope.errors import InputError

LARGEST_CONTAINER = 4096
"""One with more items is taken for data, such as a vocabulary, and its items are not looked into."""

_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_NEVER_SAVED = (type, ModuleType, logging.Filterer, io.IOBase, LoaderIterator)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_PART_OF_A_PASS = (nn.Module, Tensor, FunctionType, Iterator, *GENERATORS, bool, type(None))
"""A flag may guard a part of the model."""
CHANNELS = (
    *(queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue),
    *(multiprocessing.connection.Connection, socket.socket),
)
WORKERS, SIGNALS = (threading.Thread, asyncio.AbstractEventLoop), (threading.Condition, threading.Event)


class Refusal:
    """Takes the place of something that would be used up, so that only a real use of it is refused."""

    def __init__(self, message: str, original: Any = None) -> None:
        """The methods of any `original` can still be called, such as those of a database's cursor."""
        self._message, self._original = message, lambda: original

    def _refuse(self, *_: Any) -> NoReturn:
        raise InputError(self._message)

    __iter__ = __next__ = __enter__ = __reduce_ex__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._refuse() if self._original() is None else getattr(self._original(), name)


class Snapshot:
    """Each time that it is left, it restores the Python objects. It lists their tensors and modules."""

    not_saved: tuple[type, ...] = (Dataset, DataLoader)
    concurrent: tuple[type, ...] = (*CHANNELS, *WORKERS, *SIGNALS)
    """An object that holds one of these serves other threads or processes too."""
    copied_bytes = 2**26
    """The smallest arrays are copied, up to this total. The rest are taken for data that is only read."""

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
        self._substituted: list[tuple[Variable, Any]] = []
        self._skipped = skipped
        self.add(roots)

    def add(self, roots: Iterable[Any]) -> None:
        pending, save, seen, skipped = list(roots), self._save, self.seen, self._skipped
        while pending:
            item = pending.pop()
            if type(item) in _IMMUTABLE or id(item) in seen or id(item) in skipped:
                continue
            seen[id(item)] = item
            if type(item) in CONTAINERS:
                if item:
                    pending += self._save_container(item)
                else:  # as are most of the tables that a module holds
                    self._empty.append(item)
            elif self._is_shared(item):
                self._unsaved.append(item)
            else:
                pending += self._save_attributes(item)
                pending += save(item)
        for array in self._affordable(self._arrays):
            self._on_exit(_undo_writes, array, array.copy())
        self._arrays.clear()

    def _affordable(self, arrays: list[Any]) -> Iterator[Any]:
        for each in sorted(arrays, key=lambda each: each.nbytes):
            if each.nbytes <= self.copied_bytes:
                self.copied_bytes -= each.nbytes
                yield each

    def _is_shared(self, item: Any) -> bool:
        """Whether an object serves more than the roots, or is an iterator whose position is out of sight."""
        if isinstance(item, nn.Module):
            return False
        if issubclass(type(item), Iterator) and not (is_users_class(type(item)) or isinstance(item, Dataset)):
            return True
        return issubclass(type(item), (*_NEVER_SAVED, *self.not_saved)) or holds(item, self.concurrent)

    def __enter__(self) -> Self:
        """Whoever holds something that cannot be put back is given a substitute for it."""
        with ExitStack() as on_error:
            on_error.callback(self.restore)
            for substitutes in self._substitutes():
                for container, _ in self._containers if substitutes else ():
                    refill(container, [substitutes.get(id(item), item) for item in contents(container)])
                for variable, value in self._variables:
                    if id(value) in substitutes:
                        self._substituted.append((variable, value))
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
        if not (isinstance(item, LoaderIterator) or holds(item, self.concurrent)):
            with suppress(Exception):
                return copy.deepcopy(item, {key: each for key, each in self.seen.items() if each is not item})
        return Refusal(self._refusal(item), None if isinstance(item, Generator) else item)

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
            self.has_changed |= refill(container, items)
        for variable, value in [
            *self._substituted,
            *(each for each in self._variables if each[0].is_assigned),
        ]:
            variable.write(value)
        self._substituted.clear()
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
        return ()

    @_save.register
    def _save_container(self, container: dict | list | set | deque | bytearray) -> list[Any]:
        items = contents(container)
        self._containers.append((container, items))
        return self._to_look_into(items, len(container))

    def _to_look_into(self, items: Any, count: int) -> Any:
        return items if count <= LARGEST_CONTAINER else ()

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
        return self._to_look_into(items, len(items))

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
        return self._to_look_into(array.flat, array.size) if array.dtype == object else ()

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


def holds(item: Any, kinds: tuple[type, ...]) -> bool:
    """Whether it or one of its attributes is of these kinds."""
    held = object.__getattribute__(item, "__dict__").values() if type(item).__dictoffset__ else ()
    return any(issubclass(type(each), kinds) for each in (item, *held))


def _undo_writes(array: np.ndarray, saved: np.ndarray) -> None:
    """One that is unchanged is not written to, since its memory may be mapped from a file."""
    if array.tobytes() != saved.tobytes():
        np.copyto(array, saved)


def _keep_only(table: dict[Any, Any], keys: set[Any]) -> None:
    for key in table.keys() - keys:
        del table[key]

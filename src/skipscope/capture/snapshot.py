"""Saves all the state that can be reached from some objects, and puts it back.

The walk follows references, and knows nothing of what an attribute is for. A flag and the hook that it
guards are both entries in some dict, so they are restored together. Objects keep their identity, because
hooks, losses and optimisers refer to the model itself and would not follow a copy of it.
"""

import copy
import io
import logging
import queue
import random
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial, singledispatchmethod
from operator import is_
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

LARGEST_ARRAY = 2**26
"""The bytes above which a NumPy array is taken for data that the model only reads, and is not copied."""
LARGEST_CONTAINER = 4096
"""A container of more items is taken for data, such as a vocabulary, and its items are not looked into."""

_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_CONTAINERS = (OrderedDict, dict, list, set, deque, bytearray)
_NOT_THE_MODELS = (type, ModuleType, logging.Filterer, io.IOBase, Dataset, DataLoader)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_PART_OF_A_PASS = (nn.Module, Tensor, FunctionType, *GENERATORS)
_THREADING = (threading.Thread, threading.Condition, threading.Event, queue.Queue, queue.SimpleQueue)
_MISSING = object()


class Snapshot:
    """Each time that it is left, it restores the Python objects. It lists the tensors among them."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._undo: list[Callable[[], Any]] = []
        self.tensors: list[Tensor] = []
        self._containers: list[tuple[Any, list[Any]]] = []
        self._empty: list[Any] = []
        self._classes: list[tuple[Any, type]] = []
        self._iterators: list[Iterator[Any]] = []
        self._seen: dict[int, Any] = {}
        pending, save = list(roots), self._save
        while pending:
            item = pending.pop()
            if type(item) in _IMMUTABLE or id(item) in self._seen:
                continue
            self._seen[id(item)] = item
            if type(item) in _CONTAINERS:
                if item:
                    pending += self._save_container(item)
                else:  # as are most of the tables that a module holds
                    self._empty.append(item)
            elif isinstance(item, nn.Module) or not _is_shared(item):
                pending += self._save_attributes(item)
                pending += save(item)
        self._on_exit(self._restore)

    def __enter__(self) -> "Snapshot":
        """An iterator cannot be rewound, so its holders are given a copy to use."""
        copies = {}
        for iterator in self._iterators:
            kept = {key: item for key, item in self._seen.items() if item is not iterator}
            # Generator functions and a DataLoader's iterators cannot be copied.
            with suppress(TypeError, NotImplementedError, RuntimeError):
                copies[id(iterator)] = copy.deepcopy(iterator, kept)
        for container, items in self._containers if copies else ():
            _refill(container, [copies.get(id(item), item) for item in items])
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as stack:  # which goes on after an error
            for undo in self._undo:
                stack.callback(undo)

    def _on_exit(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._undo.append(partial(function, *arguments))

    def _restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for container, items in self._containers:
            _refill(container, items)
        for item, kind in self._classes:
            if type(item) is not kind:  # registering a parametrisation changes a module's class
                object.__setattr__(item, "__class__", kind)

    def _save_attributes(self, item: Any) -> list[Any]:
        held = []
        if type(item).__dictoffset__:
            held.append(object.__getattribute__(item, "__dict__"))
            self._classes.append((item, type(item)))
        for kind in type(item).__mro__:
            for slot in vars(kind).values() if "__slots__" in vars(kind) else ():
                if isinstance(slot, MemberDescriptorType):
                    held.append(_read_slot(item, slot))
                    self._on_exit(_write_slot, item, slot, held[-1])
        return held

    @singledispatchmethod
    def _save(self, item: Any) -> Iterable[Any]:
        """Save what an object holds apart from its attributes, and return the objects that it refers to."""
        if isinstance(item, Iterator) and not type(item).__dictoffset__:
            self._iterators.append(item)
        return ()

    @_save.register
    def _save_container(self, container: dict | list | set | deque | bytearray) -> list[Any]:
        items = _items(container)
        self._containers.append((container, items))
        return items if len(container) <= LARGEST_CONTAINER else []

    @_save.register
    def _(self, items: tuple | frozenset) -> Iterable[Any]:
        return items if len(items) <= LARGEST_CONTAINER else ()

    @_save.register
    def _(self, local: threading.local) -> Iterable[Any]:
        return [vars(local)]

    @_save.register
    def _(self, function: FunctionType) -> Iterable[Any]:
        """Counters and lists in a closure are how users watch a model, and keep what they collect."""
        cells = [cell for cell in function.__closure__ or () if cell != CellType()]
        for cell in cells:
            if isinstance(cell.cell_contents, bool | None):  # a flag, which may guard a part of the model
                self._on_exit(setattr, cell, "cell_contents", cell.cell_contents)
        return [cell.cell_contents for cell in cells if isinstance(cell.cell_contents, _PART_OF_A_PASS)]

    @_save.register
    def _(self, method: MethodType | BuiltinMethodType) -> Iterable[Any]:
        return method.__self__, getattr(method, "__func__", None)

    @_save.register
    def _(self, call: partial) -> Iterable[Any]:
        return call.func, call.args, call.keywords

    @_save.register
    def _(self, module: nn.Module) -> Iterable[Any]:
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
        if array.flags.writeable and array.nbytes <= LARGEST_ARRAY and not isinstance(array, np.memmap):
            self._on_exit(np.copyto, array, array.copy())
        return array.flat if array.dtype == object and array.size <= LARGEST_CONTAINER else ()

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


def _is_shared(item: Any) -> bool:
    """Whether an object serves more than the model. One with a thread or a queue serves other threads."""
    if issubclass(type(item), _NOT_THE_MODELS):
        return True
    held = object.__getattribute__(item, "__dict__").values() if type(item).__dictoffset__ else ()
    return any(issubclass(type(each), _THREADING) for each in held)


def _items(container: Any) -> list[Any]:
    """A container's contents. A dict's are its keys and then its values."""
    if type(container) is dict:  # by far the commonest
        return [*container, *container.values()]
    if isinstance(container, dict):
        kind = _builtin_class(container)
        return [*kind.keys(container), *kind.values(container)]
    return list(_builtin_class(container).__iter__(container))


def _refill(container: Any, items: list[Any]) -> None:
    """Give a container these contents. One that already has them is not written to."""
    current = _items(container)
    if len(current) == len(items) and all(map(is_, current, items)):
        return
    kind = _builtin_class(container)
    kind.clear(container)
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            kind.__setitem__(container, key, value)
    else:
        (kind.update if kind is set else kind.extend)(container, items)


def _builtin_class(container: Any) -> Any:
    """A subclass may forbid writes or redefine them, as `Counter.update` does."""
    return next(kind for kind in _CONTAINERS if isinstance(container, kind))


def _read_slot(item: Any, slot: MemberDescriptorType) -> Any:
    try:
        return slot.__get__(item)
    except AttributeError:
        return _MISSING


def _write_slot(item: Any, slot: MemberDescriptorType, value: Any) -> None:
    if _read_slot(item, slot) is value:
        return
    if value is _MISSING:
        slot.__delete__(item)
    else:
        slot.__set__(item, value)

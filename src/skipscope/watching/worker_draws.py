"""Has each forked worker of a `DataLoader` tell which random numbers its first batch has drawn.

A worker only reads its generators, and writes a hash into memory that it shares with the loader's process.
"""

import mmap
import os
import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from skipscope._utils._torch import batch_fetching
from skipscope._utils.wrapping import wrapped

_GENERATORS = "PyTorch's generator", "NumPy's generator", "Python's generator", "a generator of its own"
_OWN_KINDS = np.random.Generator, np.random.RandomState, random.Random, torch.Generator
_MOST_OBJECTS, _MOST_ITEMS = 200, 32


class WorkerDraws:
    def __init__(self, workers: int) -> None:
        memory = mmap.mmap(-1, 4 * workers * len(_GENERATORS))
        self._hashes = np.frombuffer(memory, np.uint32).reshape(workers, -1)
        self._process, self._is_first = os.getpid(), True

    def installed(self) -> AbstractContextManager[Any]:
        """While the workers are forked, which keep the wrapper."""
        return wrapped(*batch_fetching(), self._wrap)

    def read(self) -> tuple[dict[str, int], ...]:
        return tuple(
            {name: each for name, each in zip(_GENERATORS, row, strict=True) if each}
            for row in self._hashes.tolist()
        )

    def _wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def fetch(*args: Any) -> Any:
            if not self._is_first or os.getpid() == self._process or (worker := get_worker_info()) is None:
                return original(*args)
            self._is_first, before = False, None
            with suppress(Exception):
                before = _states(own := list(_own_generators(worker.dataset)))
            batch = original(*args)
            with suppress(Exception):
                pairs = zip(before or (), _states(own), strict=True)
                self._hashes[worker.id] = [zlib.crc32(old + new) if old != new else 0 for old, new in pairs]
            return batch

        return fetch


def _states(own: list[Any]) -> list[bytes]:
    shared = torch.default_generator, np.random, random
    return [*map(_state, shared), b"".join(map(_state, own))]


def _state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state).encode()
    return repr(generator.getstate() if hasattr(generator, "getstate") else generator.get_state()).encode()


def _own_generators(dataset: object) -> Iterator[Any]:
    """Among its attributes, those of its transforms, and so on."""
    found = [dataset]
    for each in islice(found, _MOST_OBJECTS):
        if type(each) in _OWN_KINDS:
            yield each
        elif type(each) in (list, tuple):
            found += each if len(each) <= _MOST_ITEMS else ()  # type: ignore[arg-type]
        elif type(each).__module__ != "builtins":
            with suppress(AttributeError):
                found += islice(object.__getattribute__(each, "__dict__").values(), _MOST_ITEMS)

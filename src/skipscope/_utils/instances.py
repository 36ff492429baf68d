"""Finds the live objects of a class."""

import gc
from collections.abc import Iterator
from itertools import chain, compress, repeat, starmap, tee
from typing import TypeVar

from skipscope._utils.global_state import paused_gc

Kind = TypeVar("Kind")
_TEE_BUFFER = 128
"""`tee` keeps fewer than so many of its last items."""


def instances_of(base: type[Kind]) -> list[Kind]:
    """No Python code may run while the list of all objects exists.

    That list also holds the tuples that other threads are still building, and such a thread would fail if it
    got its turn. So the list is made, filtered and freed by iterators of C, within one call.
    """
    kinds = set(map(id, subclasses_of(base)))
    objects, twins = tee(chain(chain.from_iterable(starmap(gc.get_objects, [()])), repeat(None, _TEE_BUFFER)))
    with paused_gc():  # a collection would call finalisers
        return list(compress(objects, map(kinds.__contains__, map(id, map(type, twins)))))


def subclasses_of(base: type) -> Iterator[type]:
    """With itself."""
    children: list[type] = type.__subclasses__(base)
    yield base
    for each in children:
        yield from subclasses_of(each)

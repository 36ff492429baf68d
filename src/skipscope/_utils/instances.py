"""Finds the live objects of a class."""

import gc
from collections.abc import Iterator
from itertools import chain, compress, starmap
from typing import Any, TypeVar

from skipscope._utils.global_state import paused_gc

Kind = TypeVar("Kind")


def instances_of(base: type[Kind]) -> list[Kind]:
    """No Python code may run while the list of all objects exists.

    That list also holds the tuples that other threads are still building, and such a thread would fail if it
    got its turn. So the list is filled, filtered and cleared by lazy iterators of C, within one call.
    """
    kinds, objects = set(map(id, subclasses_of(base))), list[Any]()
    filling: Iterator[Kind] = filter(None, map(objects.extend, starmap(gc.get_objects, [()])))
    found = compress(objects, map(kinds.__contains__, map(id, map(type, objects))))
    clearing: Iterator[Kind] = filter(None, starmap(objects.clear, [()]))
    with paused_gc():  # a collection would call finalisers
        return list(chain(filling, found, clearing))


def subclasses_of(base: type) -> Iterator[type]:
    """With itself."""
    children: list[type] = type.__subclasses__(base)
    yield base
    for each in children:
        yield from subclasses_of(each)

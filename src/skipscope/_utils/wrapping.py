"""Puts a wrapper round another library's function. It imports little, since child processes load it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any


@contextmanager
def wrapped(owner: Any, name: str, wrap: Callable[[Any], Callable[..., Any]]) -> Iterator[Callable[..., Any]]:
    """Gives the wrapper. If someone has since wrapped that, it stays, and must only pass calls on."""
    original = getattr(owner, name)
    wrapper = wraps(original)(wrap(original))
    setattr(owner, name, wrapper)
    try:
        yield wrapper
    finally:
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)

"""Reads and refills Python's containers, past any methods of a subclass."""

from collections import OrderedDict, deque
from operator import is_
from typing import Any

CONTAINERS = (OrderedDict, dict, list, set, deque, bytearray)


def contents(container: Any) -> list[Any]:
    """A container's contents. A dict's are its keys and then its values."""
    if type(container) is dict:  # by far the commonest
        return [*container, *container.values()]
    if isinstance(container, dict):
        kind = _builtin_class(container)
        return [*kind.keys(container), *kind.values(container)]
    return list(_builtin_class(container).__iter__(container))


def refill(container: Any, items: list[Any]) -> bool:
    """Give a container these contents, unless it has them. Returns whether more than flags differed."""
    current = contents(container)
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
    return next(kind for kind in CONTAINERS if isinstance(container, kind))

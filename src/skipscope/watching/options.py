"""What a watch was asked to do, in a form that other threads and processes can be given."""

from typing import Any, NamedTuple

_IN_SPAWNED = """
try:
    from skipscope.watching.children import follow_spawned
    follow_spawned(*options)
except Exception:
    pass
"""
"""A child that cannot import skipscope must run as it would unwatched."""


class Options(NamedTuple):
    steps: int | None
    every: int
    ignored: tuple[str, ...]
    folder: str = ""
    """Where a child leaves its summary."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned child inherits nothing but its `Process`, which `multiprocessing` sends to it."""
        return exec, (_IN_SPAWNED, {"options": tuple(self)})

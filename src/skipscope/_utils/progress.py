"""How long work reports its progress. The library calls back; only the command line draws."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with what is being done, the steps done so far, and the steps in all."""


def silent(task: str, done: int, total: int) -> None:
    """Report nothing."""

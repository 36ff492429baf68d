"""Carries a watch into the processes that `multiprocessing` starts.

A child loads the watcher only once it builds an optimiser or passes backward, so this module imports little.
"""

import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

from skipscope._utils.imports import SeparateImports, after_import
from skipscope._utils.wrapping import wrapped
from skipscope.watching.options import Options

if TYPE_CHECKING:
    from skipscope.watching.side_watch import ChildWatch

Function = Callable[..., Any]

_ATTRIBUTE = "_skipscope_options"


@contextmanager
def following_children(options: Callable[[], Options | None]) -> Iterator[None]:
    """`options` is called for each new process that is no worker of a `DataLoader`."""

    def wrap_start(original: Function) -> Function:
        def start(process: BaseProcess) -> None:
            held = vars(process)
            is_loader = str(getattr(held.get("_target"), "__module__", "")).startswith("torch.utils.data.")
            if not is_loader and (given := options()):
                held.setdefault(_ATTRIBUTE, []).append(given)
            try:
                original(process)
            finally:
                held.pop(_ATTRIBUTE, None)

        return start

    with wrapped(BaseProcess, "start", wrap_start), wrapped(BaseProcess, "_bootstrap", partial(_run, [])):
        yield


def follow_spawned(*options: Any) -> None:
    """For the rest of the process's life."""
    _FOR_LIFE.enter_context(wrapped(BaseProcess, "_bootstrap", partial(_run, [Options(*options)])))


_FOR_LIFE = ExitStack()


def _run(sent: list[Options], original: Function) -> Function:
    def bootstrap(process: BaseProcess, *args: Any, **kwargs: Any) -> Any:
        """It is all that a child does, and returns the exit status."""
        inherited = vars(process).pop(_ATTRIBUTE, ())
        children = [_Child(each) for each in (*sent, *inherited) if each]
        sent.clear()
        status = original(process, *args, **kwargs)
        for each in children:
            each.end(is_whole_run=not status)
        return status

    return bootstrap


class _Child:
    """No fault of ours reaches the child's code."""

    def __init__(self, options: Options) -> None:
        self._options, self._process, self._waiting = options, os.getpid(), ExitStack()
        self._watch: ChildWatch | None = None
        self._has_begun = False
        with suppress(Exception):
            _FOR_LIFE.enter_context(following_children(lambda: options if self._is_here else None))
            _FOR_LIFE.enter_context(wrapped(Connection, "send_bytes", self._before_sending))
            after_import("torch", self._wait)

    @property
    def _is_here(self) -> bool:
        """False in a fork of the child."""
        return self._process == os.getpid()

    def end(self, *, is_whole_run: bool) -> None:
        if self._watch and self._is_here:
            with suppress(Exception):
                self._watch.end(is_whole_run=is_whole_run)

    def _wait(self) -> None:
        torch = sys.modules["torch"]
        with suppress(Exception):
            for place in (
                (torch.optim.Optimizer, "__init__"),
                (torch.autograd, "backward"),
                (torch.autograd, "grad"),
            ):
                self._waiting.enter_context(wrapped(*place, partial(self._begin_at, *place)))

    def _begin_at(self, owner: Any, name: str, original: Function) -> Function:
        def begin(*args: Any, **kwargs: Any) -> Any:
            if sys.modules["torch"].compiler.is_dynamo_compiling() or self._has_begun or not self._is_here:
                return original(*args, **kwargs)
            self._has_begun = True
            self._waiting.close()
            is_outermost = getattr(owner, name) is original
            with suppress(Exception):
                self._watch = _started(self._options)
            return (getattr(owner, name) if is_outermost else original)(*args, **kwargs)

        return begin

    def _before_sending(self, original: Function) -> Function:
        def send_bytes(*args: Any, **kwargs: Any) -> Any:
            """A pool kills its workers once it has their results."""
            if self._watch and self._is_here:
                with suppress(Exception):
                    self._watch.catch_up()
            return original(*args, **kwargs)

        return send_bytes


def _started(options: Options) -> "ChildWatch":
    """An import may draw a random number, and the project may have a file with a library's name."""
    imports, state = None, random.getstate()
    if "skipscope.watching.side_watch" not in sys.modules:
        imports = SeparateImports()
        imports.install(forget=())
    try:
        with imports.own() if imports else nullcontext():
            from skipscope.watching.side_watch import ChildWatch

            return ChildWatch(options)
    finally:
        if imports:
            random.setstate(state)

"""The ways in which a process ends without returning from its script."""

import atexit
import gc
import io
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from os import _exit
from typing import Any, NoReturn

GRACE_SECONDS = 10.0
"""How long a stopped script's threads and child processes may keep the process alive."""


def intercept_exits(on_exit: Callable[[int], int], on_exec: Callable[[], None]) -> None:
    """Act before `os._exit` and `os.exec*`, but not in forked children. `on_exit` returns the status."""
    process = os.getpid()

    @wraps(_exit)
    def exit_with_report(status: int) -> NoReturn:
        try:
            if os.getpid() == process:
                status = on_exit(status)
        finally:
            _exit(status)

    def with_report(execute: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
        @wraps(execute)
        def execute_with_report(path: Any, *args: Any, **kwargs: Any) -> NoReturn:
            # `execvp` tries each folder of PATH in turn.
            if os.getpid() == process and (isinstance(path, int) or os.access(path, os.X_OK)):
                on_exec()
            execute(path, *args, **kwargs)

        return execute_with_report

    os._exit, os.execv, os.execve = exit_with_report, with_report(os.execv), with_report(os.execve)


def force_exit(status: int) -> NoReturn:
    """End a script that no exception can end. Its exit handlers run, and its open files are flushed."""
    try:
        _terminate_children()
        atexit._run_exitfuncs()
        for each in gc.get_objects():
            if issubclass(type(each), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
                with suppress(Exception):
                    each.flush()
    finally:
        _exit(status)


def exit_soon(status: int) -> None:
    """Python waits for threads and children, which may be waiting for the loop that was stopped."""

    def end() -> None:
        _terminate_children()
        if any(not each.daemon and each is not threading.main_thread() for each in threading.enumerate()):
            force_exit(status)

    timer = threading.Timer(GRACE_SECONDS, end)
    timer.daemon = True
    timer.start()


def _terminate_children() -> None:
    """Those that are daemons are left to the exit handler of `multiprocessing`."""
    if multiprocessing := sys.modules.get("multiprocessing"):
        for child in multiprocessing.active_children():
            if not child.daemon:
                child.terminate()

"""A last action before SIGTERM's default one, which a script cannot see."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from signal import SIG_DFL, SIGTERM
from typing import Any


class BeforeSigterm:
    """A handler that stands in for the default action, and for no handler of the script's.

    `signal.signal` and `signal.getsignal` report it as SIG_DFL. Otherwise a script that installs a handler
    only if there is none, or that chains to the earlier one, would act differently.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._set, self._get = signal.signal, signal.getsignal
        self._is_enabled = self._is_postponed = self._is_pending = False
        self._forking = threading.local()

    def install(self) -> None:
        """Call it before the script can import the two functions. The handler waits for `enable`."""
        signal.signal, signal.getsignal = self._set_for_script, self._get_for_script
        if hasattr(os, "register_at_fork"):  # Windows cannot fork
            os.register_at_fork(
                before=self._block, after_in_parent=self._unblock, after_in_child=self._reset_child
            )

    def enable(self, is_enabled: bool) -> None:
        if is_enabled != self._is_enabled and threading.current_thread() is threading.main_thread():
            self._is_enabled = is_enabled
            if self._get(SIGTERM) is (SIG_DFL if is_enabled else self):
                self._set(SIGTERM, self if is_enabled else SIG_DFL)

    @contextmanager
    def postponed(self) -> Iterator[None]:
        """For work that the action must not interrupt."""
        was_postponed, self._is_postponed = self._is_postponed, True
        try:
            yield
        finally:
            self._is_postponed = was_postponed
            if self._is_pending and not was_postponed:
                self._is_pending = False
                signal.raise_signal(SIGTERM)

    def __call__(self, *_: object) -> None:
        if self._is_postponed:
            self._is_pending = True
            return
        self._is_postponed = True
        try:
            self._action()
        finally:
            self._set(SIGTERM, SIG_DFL)
            os.kill(os.getpid(), SIGTERM)

    def _set_for_script(self, signalnum: int, handler: Any) -> Any:
        stands_in = self._is_enabled and signalnum == SIGTERM and handler == SIG_DFL
        earlier = self._set(signalnum, self if stands_in else handler)
        return SIG_DFL if earlier is self else earlier

    def _get_for_script(self, signalnum: int) -> Any:
        handler = self._get(signalnum)
        return SIG_DFL if handler is self else handler

    def _is_in_place(self) -> bool:
        return self._get(SIGTERM) is self

    def _block(self) -> None:
        """Python forgets a signal that reaches a handler in a child's first moments."""
        self._forking.blocks = self._is_in_place() and (
            SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])
        )

    def _unblock(self) -> None:
        if self._forking.blocks:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])

    def _reset_child(self) -> None:
        self._is_enabled = False
        if self._is_in_place():
            self._set(SIGTERM, SIG_DFL)
        self._unblock()

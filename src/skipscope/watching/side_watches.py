"""Gathers the summaries of other threads and of child processes, and tells their findings.

The watch's own thread may only be waiting for them, so a thread of ours looks for news.
"""

import json
import os
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from skipscope.watching.announcer import Announcer
from skipscope.watching.interception import Interception
from skipscope.watching.options import Options
from skipscope.watching.side_watch import News, SideWatch
from skipscope.watching.summary import Summary

_SECONDS, _GRACE_SECONDS = 0.5, 10.0
"""Between two looks for news, and for the others to take their steps once one has."""

_LOCK = threading.RLock()
"""A process is not forked while our thread holds it, since that may be halfway through an import."""


def side_lock() -> AbstractContextManager[Any]:
    """For work that our thread may do too."""
    return _LOCK


def _renew_lock() -> None:
    global _LOCK
    _LOCK = threading.RLock()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(
        before=lambda: _LOCK.acquire(), after_in_parent=lambda: _LOCK.release(), after_in_child=_renew_lock
    )


class SideWatches:
    def __init__(
        self, options: Options, announcer: Announcer, on_news: Callable[[], None], on_stop: Callable[[], None]
    ) -> None:
        """Our thread calls `on_stop` once they have taken the steps that were asked for."""
        self._options, self._announcer, self._on_news, self._on_stop = options, announcer, on_news, on_stop
        self._process, self._closed = os.getpid(), threading.Event()
        self._news: dict[str, News] = {}
        """By names that sort in the order in which they began."""
        self._over = Summary()
        self._threads: list[SideWatch] = []
        self._told: dict[str, set[tuple[int, str, str]]] = {}
        self._read: dict[str, tuple[int, int]] = {}
        self._relay: threading.Thread | None = None
        self._remove_folder: Callable[[], object] = lambda: None
        self._stop_time: float | None = None

    def follow_thread(self) -> Interception | None:
        if self._closed.is_set():
            return None
        watch = SideWatch(
            self._options, partial(self._news.__setitem__, f"{time.time_ns()}-{threading.get_ident()}")
        )
        self._threads.append(watch)
        self._start_relay()
        return watch.loop.interception

    def options_of_child(self) -> Options | None:
        if self._closed.is_set() or os.getpid() != self._process:
            return None
        with _LOCK, suppress(OSError):
            if not self._options.folder:
                self._options = self._options._replace(folder=tempfile.mkdtemp(prefix="skipscope-"))
                self._remove_folder = weakref.finalize(self, _remove, self._options.folder, self._process)
            self._start_relay()
        return self._options if self._options.folder else None

    def summary(self) -> Summary:
        if self._relay is None:
            return self._over
        with _LOCK:
            self._gather()
            return Summary.of([self._over, *(each.summary for _, each in sorted(self._news.copy().items()))])

    def close(self, *, runs_checks: bool) -> None:
        """Threads that still train are judged as far as they have come, and children by their latest news."""
        self._closed.set()
        with _LOCK:
            for each in self._threads:
                each.loop.interception.stop()
                if runs_checks:
                    each.end(is_whole_run=not each.thread.is_alive())
            self._threads = []
            self._gather()
            self._options = self._options._replace(folder="")
            self._remove_folder()

    def _start_relay(self) -> None:
        with _LOCK, suppress(RuntimeError):  # no more threads can be started, so the news comes at the end
            if self._relay is None:
                self._relay = threading.Thread(target=self._look_for_news, name="skipscope", daemon=True)
                self._relay.start()

    def _look_for_news(self) -> None:
        while not self._closed.wait(_SECONDS):
            with _LOCK, suppress(Exception):
                if not self._closed.is_set() and self._gather():
                    self._on_news()
            if self._stop_time is not None:
                are_running = any(each.is_running for each in self._news.copy().values())
                if not are_running or time.monotonic() > self._stop_time:
                    self._on_stop()

    def _gather(self) -> bool:
        """Whether any has begun to train."""
        for each in [each for each in self._threads if not each.thread.is_alive()]:
            self._threads.remove(each)
            each.end(is_whole_run=True)
        if self._options.folder:
            self._read_files(Path(self._options.folder))
        news = sorted(self._news.copy().items())
        self._announcer.other_models = len(self._over.models) + sum(
            len(each.summary.models) for _, each in news
        )
        for name, latest in news:
            self._tell(name, latest.summary)
            if latest.has_stopped and self._stop_time is None:
                self._stop_time = time.monotonic() + _GRACE_SECONDS
        for name, _ in takewhile(lambda pair: not pair[1].is_running, news):
            self._over = Summary.of([self._over, self._news.pop(name).summary])
            del self._told[name]
        return bool(self._news or self._over.models)

    def _read_files(self, folder: Path) -> None:
        for file in folder.glob("*.json"):
            with suppress(OSError, ValueError):
                status = file.stat()
                if self._read.get(file.name) != (version := (status.st_ino, status.st_mtime_ns)):
                    news = self._news[file.name] = _reader()(json.loads(file.read_bytes()))
                    self._read[file.name] = version
                    if not news.is_running:
                        file.unlink()

    def _tell(self, name: str, summary: Summary) -> None:
        found = {(-1, "", each.code): each for each in summary.findings} | {
            (index, model.name, each.code): each
            for index, model in enumerate(summary.models)
            for each in model.findings
        }
        earlier, self._told[name] = self._told.get(name, set()), set(found)
        for index, model, code in earlier - found.keys():
            self._announcer.withdrawn(
                code, model, max(summary.models[index].steps - 1, 0) if summary.models else 0
            )
        for key, finding in found.items():
            if key not in earlier:
                self._announcer.found(finding, key[1])


@cache
def _reader() -> Callable[[Any], News]:
    from pydantic import TypeAdapter

    return TypeAdapter(News).validate_python


def _remove(folder: str, process: int) -> None:
    if os.getpid() == process:
        shutil.rmtree(folder, ignore_errors=True)

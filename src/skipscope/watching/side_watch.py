"""The watch of another thread or of a child process. It only publishes summaries."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import current_thread

from skipscope.diagnosis.collectors.trial import FIRST_TRIAL
from skipscope.results.serialization import strict_json
from skipscope.watching.announcer import Announcer
from skipscope.watching.interception import Interception
from skipscope.watching.loop import Loop
from skipscope.watching.options import Options
from skipscope.watching.patches import Patches
from skipscope.watching.summary import Summary

_LEAST_SECONDS, _PATIENCE = 2.0, 1000
"""It publishes after so many seconds, or so many times as long as that took."""
_CATCH_UP_SHARE, _LONGEST_WAIT = 0.02, 20.0


@dataclass(frozen=True)
class News:
    summary: Summary
    is_running: bool
    has_stopped: bool
    """It has taken the steps that were asked for."""


class SideWatch:
    def __init__(self, options: Options, publish: Callable[[News], object]) -> None:
        """Make it in the thread that it is to follow."""
        announcer = Announcer(self._make_due, is_silent=True)
        self.loop = Loop(options.every, options.ignored, self._stepped, lambda *_: None, announcer)
        self.thread, self._steps, self._publish = current_thread(), options.steps, publish
        self._due = self._next_catch_up = 0.0
        self._is_behind = self._has_ended = False
        self.loop.interception.start()

    def catch_up(self) -> None:
        """Between two events of its own thread, and seldom unless a run has ended."""
        began, loop = time.monotonic(), self.loop
        is_due = began >= self._next_catch_up or any(each.is_abandoned for each in loop.runs.active)
        if self._is_behind and is_due and loop.interception.tell_now("catch_up"):
            self._tell()
            self._is_behind = False
            self._next_catch_up = began + min((time.monotonic() - began) / _CATCH_UP_SHARE, _LEAST_SECONDS)

    def end(self, *, is_whole_run: bool) -> None:
        """From any thread. If its own stays busy, what it has published stands."""
        interception, deadline = self.loop.interception, time.monotonic() + _LONGEST_WAIT
        interception.stop()
        while interception.is_busy and self.thread.is_alive() and self.thread is not current_thread():
            if time.monotonic() > deadline:
                return
            time.sleep(0.01)
        self._conclude(is_whole_run=is_whole_run, has_stopped=False)
        self.loop.release()

    def _conclude(self, *, is_whole_run: bool, has_stopped: bool) -> None:
        if not self._has_ended:
            self._has_ended = True
            self.loop.interception.stop()
            self.loop.stop()
            try:
                self.loop.finish(is_whole_run=is_whole_run)
            except Exception as fault:
                self.loop.failed(fault)
            self._publish(News(self.loop.summary(), False, has_stopped))

    def _stepped(self, steps: int) -> None:
        self._is_behind = True
        if self._steps is not None and steps >= self._steps:
            self._conclude(is_whole_run=False, has_stopped=True)
        elif steps == FIRST_TRIAL or time.monotonic() >= self._due:
            self._tell()

    def _make_due(self, _: object) -> None:
        self._due = 0.0

    def _tell(self) -> None:
        began = time.monotonic()
        if not self._has_ended:
            self._publish(News(self.loop.summary(), True, False))
        self._due = time.monotonic() + max(_LEAST_SECONDS, _PATIENCE * (time.monotonic() - began))


class ChildWatch:
    """It publishes in files, so that it never waits for its parent."""

    def __init__(self, options: Options) -> None:
        self._options, self._watches, self._patches = options, list[SideWatch](), ExitStack()
        self._patches.enter_context(Patches(self._follow_thread(), self._follow_thread).installed())

    def catch_up(self) -> None:
        for each in self._watches:
            each.catch_up()

    def end(self, *, is_whole_run: bool) -> None:
        self._patches.close()
        for each in self._watches:
            each.end(is_whole_run=is_whole_run)

    def _follow_thread(self) -> Interception:
        file = Path(self._options.folder, f"{time.time_ns()}-{os.getpid()}-{len(self._watches)}.json")
        self._watches.append(watch := SideWatch(self._options, partial(_write, file)))
        return watch.loop.interception


def _write(file: Path, news: News) -> None:
    with suppress(OSError):  # the parent's watch has ended, say
        draft = file.with_suffix(".draft")
        draft.write_text(strict_json(news))
        draft.replace(file)

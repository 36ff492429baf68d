"""The watch of `skipscope watch`, which owns its process. Importing this module imports torch."""

import threading
from collections.abc import Callable
from dataclasses import replace
from traceback import walk_stack
from typing import Any, NoReturn

from torch.optim.optimizer import register_optimizer_step_pre_hook

from skipscope.cli.sigterm import BeforeSigterm
from skipscope.results import WatchReport
from skipscope.watching.outputs import is_first_process
from skipscope.watching.watcher import Watch


class ScriptWatch(Watch):
    def __init__(
        self,
        *,
        sigterm: BeforeSigterm | None,
        on_ignored_stop: Callable[[], NoReturn],
        on_stop_elsewhere: Callable[[], NoReturn],
        **options: Any,
    ) -> None:
        """`on_ignored_stop` is called if the script catches the stop after `steps`, and trains on."""
        super().__init__(**options)
        self._sigterm, self._on_ignored_stop = sigterm, on_ignored_stop
        self._on_stop_elsewhere, self._has_stopped_others = on_stop_elsewhere, False
        self._thread = threading.get_ident()
        if sigterm:
            sigterm.enable(is_first_process())

    @property
    def has_stopped(self) -> bool:
        return self._has_stopped

    @property
    def has_checked(self) -> bool:
        return self._summary().has_checked

    @property
    def has_written(self) -> bool:
        return self._outputs.is_up_to_date

    @property
    def final_report(self) -> WatchReport:
        return replace(self.report, running=False)

    def is_stopped_by(self, error: BaseException | None) -> bool:
        return self._is_own_stop(error) or self._has_stopped_others

    def can_run_checks(self) -> bool:
        """False in another thread, and in a signal handler that has interrupted the watcher or a pass."""
        callers = (frame.f_globals.get("__name__") or "" for frame, _ in walk_stack(None))
        is_interrupting = any(
            each.startswith(("skipscope.watching.", "skipscope.replay.")) for each in callers
        )
        return threading.get_ident() == self._thread and not is_interrupting

    def write_as_ended(self) -> None:
        """It runs no checks."""
        self._others.close(runs_checks=False)
        self._outputs.write(lambda: self.final_report, is_last=True)

    def _write(self, *, is_last: bool = False) -> None:
        if self._sigterm is None:
            super()._write(is_last=is_last)
            return
        with self._sigterm.postponed():
            super()._write(is_last=is_last)
        self._sigterm.enable(is_first_process() and not is_last)

    def _stop(self) -> NoReturn:
        if self._has_stopped:
            self._on_ignored_stop()
        self._hooks.enter_context(register_optimizer_step_pre_hook(self._before_extra_step))
        super()._stop()

    def _others_stopped(self) -> None:
        if self._running and not self._loop.runs:
            self._has_stopped = self._has_stopped_others = True
            self._on_stop_elsewhere()

    def _before_extra_step(self, *_: object) -> None:
        if self.can_run_checks():
            self._on_ignored_stop()

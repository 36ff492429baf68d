"""Runs a script under a watch, and gives the report and the exit status however the script ends."""

import logging
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from skipscope._utils.imports import SeparateImports, after_import, standard_modules_forgotten
from skipscope.cli.console import ERROR, PIPE_CLOSED, hand_over_streams, is_main_process, note_to, say
from skipscope.cli.exits import exit_soon, force_exit, intercept_exits
from skipscope.cli.options import CheckFlags
from skipscope.cli.scripts import INTERRUPTED, MissingModule, Script, exit_status
from skipscope.cli.sigterm import BeforeSigterm
from skipscope.errors import SkipscopeError, error_text

if TYPE_CHECKING:
    from skipscope.cli.script_watch import ScriptWatch


class WatchedProcess:
    """The process becomes the script's, so nothing that is set up here is undone."""

    def __init__(
        self, script: Script, *, out: Path | None, checks: CheckFlags, json: bool, **options: Any
    ) -> None:
        """`options` are the other arguments of `Watch`."""
        self._script, self._out, self._checks, self._json = script, out, checks, json
        self._options = {**options, "out": out and out.absolute(), "callback": None, "ignore": checks.ignored}
        self._process = os.getpid()
        self._results, self._notes = hand_over_streams(keep_stdout=json)
        self._imports = SeparateImports()
        self._sigterm = BeforeSigterm(self._write_as_ended) if out else None
        self._watch: ScriptWatch | None = None
        self._status: int | None = None
        """The command's own exit status, from the moment that it begins to report."""

    def run(self) -> int:
        """Returns the exit status."""
        self._script.take_over()
        # Importing Rich draws a random number, and a script that has set its seed by then expects the draw.
        self._imports.install(forget={"rich"})
        self._take_over_log()
        intercept_exits(self._before_exit, self._before_exec)
        if self._sigterm:
            self._sigterm.install()
        # The watch waits for torch, since a script may first set the number of its threads, say.
        after_import("torch", self._start)
        error = None
        try:
            self._script.run()
        except MissingModule as missing:
            self._status = self._fail(str(missing))
            return self._status
        except BaseException as raised:
            error = raised
        if os.getpid() != self._process:
            return exit_status(error)
        is_our_stop = self._watch is not None and self._watch.is_stopped_by(error)
        status = self._conclude(0 if is_our_stop else exit_status(error), error)
        if self._watch and self._watch.has_stopped:
            exit_soon(status)
        return status

    def _start(self) -> None:
        if os.getpid() != self._process or self._status is not None:
            return
        with self._imports.own(), standard_modules_forgotten():
            from skipscope.cli.script_watch import ScriptWatch

            watch = ScriptWatch(
                sigterm=self._sigterm,
                on_ignored_stop=self._force_stop,
                on_stop_elsewhere=self._stop_others,
                **self._options,
            )
            self._watch = watch.__enter__()

    def _take_over_log(self) -> None:
        """A handler would not do: a script's logging configuration can remove it, or disable its logger."""

        def handle(record: logging.LogRecord) -> None:
            if is_main_process():
                self._note(record.getMessage(), label="skipscope")

        log = logging.getLogger("skipscope.watch")
        vars(log).update(isEnabledFor=lambda level: level >= logging.WARNING, handle=handle)

    def _write_as_ended(self) -> None:
        if self._watch:
            self._watch.write_as_ended()

    def _before_exit(self, status: int) -> int:
        return self._conclude(status, SystemExit(status))

    def _before_exec(self) -> None:
        self._note(
            "The script replaces itself with another program, which is not watched.", label="skipscope"
        )
        status = self._conclude(0, SystemExit(0)) if self._watch or self._checks.check else 0
        if (self._checks.check and status) or (self._watch and self._watch.has_stopped):
            os._exit(status)

    def _force_stop(self) -> NoReturn:
        self._note("The script caught the stop of --steps and trained on, so it is ended.", label="skipscope")
        force_exit(self._conclude(0, None, is_between_steps=True))

    def _stop_others(self) -> NoReturn:
        """The steps were taken in other threads or processes, which the script may wait for."""
        force_exit(self._conclude(0, None))

    def _conclude(self, status: int, error: BaseException | None, *, is_between_steps: bool = False) -> int:
        """End the watch and report, once. Returns the script's `status` if it is a failure, or else ours."""
        if self._watch and self._watch.has_stopped and not isinstance(error, KeyboardInterrupt):
            status = 0  # the script takes our stop for a failure
        has_failed = status % 256 != 0
        if self._status is None:
            self._status = ERROR if self._checks.check else 0  # in case another thread exits meanwhile
            try:
                self._end_watch(error, is_between_steps)
                self._status = self._report(has_failed)
            except KeyboardInterrupt:
                self._note("Interrupted.")
                self._status = INTERRUPTED
            except BrokenPipeError:
                self._status = PIPE_CLOSED
            except Exception as fault:
                is_expected = isinstance(fault, SkipscopeError)
                self._status = self._fail(str(fault) if is_expected else f"Unexpected {error_text(fault)}.")
        return status if has_failed else self._status

    def _end_watch(self, error: BaseException | None, is_between_steps: bool) -> None:
        if self._watch and (is_between_steps or self._watch.can_run_checks()):
            self._watch.__exit__(type(error) if error else None, error, None)
        else:
            self._write_as_ended()

    def _report(self, has_failed: bool) -> int:
        """Returns the command's own exit status."""
        if self._watch is None:
            nothing = f"{self._script.name} never imported torch, so there was nothing to watch."
            return ERROR if has_failed else self._fail(nothing)
        report = self._watch.final_report
        if is_main_process():
            for stream in (sys.stdout, sys.stderr):  # the script's last words come first
                with suppress(Exception):
                    stream.flush()
            with self._imports.own():
                if self._json:
                    say(report.to_json(), file=self._results)
                else:
                    self._note("", report.summary(full=True))
            if self._out and self._watch.has_written:
                self._note(f"Wrote {self._out / 'watch.html'}")
        if self._checks.check and report.verdict is None and not self._watch.has_checked:
            return ERROR if has_failed else self._fail("The set-up was not checked, so --check cannot pass.")
        return self._checks.status(report.verdict)

    def _fail(self, message: str) -> int:
        self._note(message, label="Error")
        return ERROR

    def _note(self, *messages: str, label: str = "") -> None:
        with suppress(OSError, ValueError):
            note_to(self._notes, *messages, label=label)

"""The entry point: `watch`."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from numbers import Integral
from types import TracebackType
from typing import NoReturn, Self

from skipscope._utils.files import expand_user
from skipscope.codes import known_codes
from skipscope.errors import InputError
from skipscope.results import WatchReport
from skipscope.results.records import Finding, Sample, Verdict
from skipscope.watching.announcer import Announcer
from skipscope.watching.children import following_children
from skipscope.watching.loop import Loop
from skipscope.watching.model_run import ModelRun
from skipscope.watching.options import Options
from skipscope.watching.outputs import Callback, Outputs
from skipscope.watching.patches import Patches
from skipscope.watching.side_watches import SideWatches
from skipscope.watching.summary import Summary


class _EnoughSteps(BaseException):
    """Ends the user's loop. Like KeyboardInterrupt, it passes through `except Exception`."""


def watch(
    *,
    steps: int | None = None,
    out: str | os.PathLike[str] | None = None,
    every: int = 100,
    callback: Callback | None = None,
    ignore: Iterable[str] = (),
) -> "Watch":
    """Watch whatever training runs in a `with` block, and say what is wrong with it as it goes.

        with skipscope.watch() as run:
            train()
        print(run.verdict, run.findings)

    The training computes exactly what it would unwatched. Findings go to the logger "skipscope.watch".

    Args:
        steps: Leave the block once an optimiser has taken so many steps. Another thread or a child process
            is only no longer watched then.
        out: A folder for watch.html, watch.json and TensorBoard's events, which are kept up to date.
            An earlier watch's files there get a number, as in watch-1.html.
        every: The number of steps between two samples of the layers.
        callback: Is given a dictionary at each sample and each finding, as `wandb.log` takes it.
            If it has a parameter `commit`, that is set to False, so the script's steps stay its own.
        ignore: The codes of findings that are neither reported nor counted in the verdict.
    """
    for name, number in (("steps", 1 if steps is None else steps), ("every", every)):
        if isinstance(number, bool) or not isinstance(number, Integral) or int(number) < 1:
            raise InputError(f"{name} is a whole number from 1 up, not {number!r}.")
    if callback is not None and not callable(callback):
        raise InputError(
            f"callback is a function that takes a dictionary, such as wandb.log, not {callback!r}."
        )
    return Watch(steps, out, every, callback, ignore)


class Watch:
    """A watch in progress, or one that has ended. `watch` makes it."""

    def __init__(
        self,
        steps: int | None,
        out: str | os.PathLike[str] | None,
        every: int,
        callback: Callback | None,
        ignore: Iterable[str],
    ) -> None:
        self._steps, self._running, self._was_entered, self._has_stopped = steps, False, False, False
        options, announcer = Options(steps, every, tuple(known_codes(ignore))), Announcer(self._found)
        self._loop = Loop(every, options.ignored, self._stepped, self._sampled, announcer)
        self._others = SideWatches(options, announcer, self._write_news, self._others_stopped)
        folder = None if out is None else expand_user(out).absolute()
        self._outputs = Outputs(folder, callback, self._loop.log.fault)
        self._hooks = ExitStack()

    @property
    def findings(self) -> tuple[Finding, ...]:
        """So far. The worst come first and, among equals, causes before their effects."""
        return self.report.findings

    @property
    def verdict(self) -> Verdict | None:
        """None while nothing has been found, but not every model has been checked and seen to learn."""
        return self.report.verdict

    @property
    def report(self) -> WatchReport:
        """All that has been seen so far, as a result that prints, plots and saves."""
        return self._summary().report(running=self._running)

    def _summary(self) -> Summary:
        return Summary.of([self._loop.summary(), self._others.summary()])

    def __repr__(self) -> str:
        return self.report.summary()

    def __enter__(self) -> Self:
        if self._was_entered:
            raise InputError("A watch serves one block. Call skipscope.watch() again for another.")
        self._was_entered = self._running = True
        self._process = os.getpid()
        self._hooks.enter_context(Patches(self._loop.interception, self._others.follow_thread).installed())
        self._hooks.enter_context(following_children(self._others.options_of_child))
        self._hooks.callback(self._loop.stop)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        self._hooks.close()
        self._running = False
        if os.getpid() != self._process:  # a forked child leaves the block too
            return False
        ended_well = error is None or (isinstance(error, SystemExit) and not error.code)
        try:
            self._others.close(runs_checks=not isinstance(error, KeyboardInterrupt))
            if not isinstance(error, KeyboardInterrupt):
                self._loop.finish(is_whole_run=ended_well and not self._has_stopped)
            if ended_well and not self._has_stopped and not self._summary().models:
                self._loop.log.observe("loop", self._loop.surroundings.untrained, 0)
        except Exception as fault:
            self._loop.failed(fault)
        finally:
            self._loop.release()
        self._write(is_last=True)
        return self._is_own_stop(error)

    def _stepped(self, steps: int) -> None:
        if self._outputs.is_due:
            self._write()
        if self._running and self._steps is not None and steps >= self._steps:
            self._stop()

    def _sampled(self, run: ModelRun, step: int, samples: list[Sample]) -> None:
        index = self._loop.runs.numbers[run]
        self._outputs.log(f"model_{index}" if index else "", step, run.history.last_loss, samples)

    def _found(self, finding: Finding) -> None:
        self._outputs.found(finding)

    def _write(self, *, is_last: bool = False) -> None:
        self._outputs.write(lambda: self.report, is_last=is_last)

    def _write_news(self) -> None:
        """From another thread. If the watch's own changes its runs as they are read, the news waits."""
        if self._outputs.is_due:
            with suppress(Exception):
                report = self.report
                self._outputs.write(lambda: report)

    def _others_stopped(self) -> None:
        """Another thread cannot end the block, so their training goes on unwatched."""

    def _stop(self) -> NoReturn:
        self._has_stopped = True
        raise _EnoughSteps(self)

    def _is_own_stop(self, error: BaseException | None) -> bool:
        return isinstance(error, _EnoughSteps) and error.args[0] is self

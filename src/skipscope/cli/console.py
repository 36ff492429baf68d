"""Results go to standard output; progress, notes and errors go to standard error."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from contextvars import ContextVar
from datetime import timedelta
from io import StringIO
from typing import Any, TextIO

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from skipscope._utils.progress import Progress, silent
from skipscope.errors import OutputError
from skipscope.report.format import printable

ERROR = 2
PIPE_CLOSED = 141

LOG_EVERY = 10.0
"""Seconds between progress lines, where standard error is not a terminal."""

IN_ASCII = str.maketrans("▁▂▃▄▅▆▇█→≈↻…×−", ".:-=+*%#>~^~x-") | {ord("°"): "d"}

_reserved: ContextVar[TextIO | None] = ContextVar("results", default=None)


@contextmanager
def reserved_stdout() -> Iterator[None]:
    """Keep the standard output for results, for the rest of the process's life.

    Child processes and C code write to descriptor 1 whatever `sys.stdout` is, so it becomes standard error.
    """
    if sys.stdout is not sys.__stdout__ or sys.stdout is None or sys.stderr is None:
        yield
        return
    results = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace")  # noqa: PTH123, SIM115
    os.dup2(2, 1)
    _reserved.set(results)
    sys.stdout = results
    try:
        yield
    finally:
        if sys.stdout is results:  # or else a script owns it
            sys.stdout = sys.__stdout__
        with suppress(OSError):  # a failure to write has been reported
            results.close()


def hand_over_streams(*, keep_stdout: bool) -> tuple[TextIO, TextIO]:
    """Inside `reserved_stdout`, give the standard streams to a script, which may replace or close them.

    Returns streams for our own results and notes. With `keep_stdout`, the script prints to standard error.
    """
    results, notes, reserved = sys.stdout or StringIO(), sys.stderr or StringIO(), _reserved.get()
    if reserved and results is reserved:
        if not keep_stdout:
            os.dup2(reserved.fileno(), 1)
        sys.stdout = sys.__stdout__
    elif keep_stdout:
        sys.stdout = sys.stderr
    if sys.__stderr__ and notes is sys.__stderr__:
        notes = os.fdopen(os.dup(2), "w", encoding=notes.encoding, errors="backslashreplace", closefd=False)
    return results, notes


def say(result: object, *, file: TextIO | None = None) -> None:
    """Print a result, a Rich table or a string. A string is never read as markup, and is not wrapped."""
    if isinstance(result, str):
        _print(printable(result), file)
        return
    console = Console(file=file, markup=False, emoji=False, highlight=False)
    with console.capture() as drawn:
        console.print(result)
    _print("\n".join(line.rstrip() for line in drawn.get().splitlines()), file)


def _print(text: str, file: TextIO | None = None) -> None:
    file = file or sys.stdout
    unicode = (file.encoding or "utf").lower().startswith("utf")
    try:
        print(text if unicode else text.translate(IN_ASCII), file=file, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        discard_output(file)
        raise OutputError(f"Cannot write the standard output: {error.strerror}. Send it elsewhere.") from None


def discard_output(file: TextIO | None = None) -> None:
    """Python flushes standard output again as it exits, and would report a failure to write once more."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), (file or sys.stdout).fileno())


def say_json(document: dict[str, Any]) -> None:
    """Print one object as strict JSON."""
    from skipscope.results.serialization import strict_json

    _print(strict_json(document))


def note(*messages: str, label: str = "") -> None:
    """Tell the user things that are not the result, each on its own line."""
    for message in messages:
        line = Text.assemble((f"{label}: " if label else "", "bold red"), printable(message))
        Console(stderr=True).print(line, soft_wrap=True)


def note_to(file: TextIO, *messages: str, label: str = "") -> None:
    """As `note`, but beside a script. At a closed pipe, Rich would discard the script's output and exit."""
    lead = f"{label}: " if label else ""
    if lead and file.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM", "dumb") != "dumb":
        lead = f"\x1b[1;31m{lead}\x1b[0m"
    for message in messages:
        print(lead + printable(message), file=file, flush=True)


def is_main_process() -> bool:
    """Of the processes that a launcher starts, only the first reports."""
    from skipscope.watching.outputs import is_first_process  # it imports NumPy

    return is_first_process()


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Yield a callback that draws a bar on a terminal, and otherwise logs a line now and then.

    Whatever a user's code prints inside the block goes to standard error, so that `--json` stays valid.
    """
    console = Console(stderr=True)
    with redirect_stdout(sys.stderr):
        if not is_main_process():
            yield silent
        elif console.is_interactive:
            with _live_bar(console) as progress:
                yield progress
        else:
            yield progress_log()


def with_prefix(part: str, progress: Progress) -> Progress:
    """Report the tasks of one part of the work under that part's name."""
    return lambda task, done, total: progress(f"{part}: {task}", done, total)


@contextmanager
def _live_bar(console: Console) -> Iterator[Progress]:
    display = bars.Progress(
        bars.SpinnerColumn("line"),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=5,
    )
    bar = display.add_task("Starting", total=None)

    def progress(task: str, done: int, total: int) -> None:
        nonlocal bar
        shown = display.tasks[0]
        if done < shown.completed or (total or None) != shown.total:
            display.remove_task(bar)
            bar = display.add_task("", total=total or None)
        display.update(bar, description=printable(task), completed=done)

    with display:
        yield progress


def progress_log(clock: Callable[[], float] = time.monotonic) -> Progress:
    """Log a line now and then. The time left comes from the rate since the count last began."""
    logged = began = clock()
    first = latest = size = 0

    def progress(task: str, done: int, total: int) -> None:
        nonlocal logged, began, first, latest, size
        now = clock()
        if done < latest or total != size:
            began, first, size = now, done, total
        latest = done
        if now - logged < LOG_EVERY:
            return
        logged = now
        count = f": {done:,} of {total:,}" if total else ""
        if first < done < total:
            count += f", {timedelta(seconds=round((now - began) * (total - done) / (done - first)))} left"
        note(task + count)

    return progress

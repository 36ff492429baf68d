"""`skipscope watch`."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from skipscope.cli import options as opt
from skipscope.cli.console import is_main_process, note, say, shared_stdout
from skipscope.cli.outputs import check_writable
from skipscope.cli.scripts import after_import, run_script
from skipscope.errors import InputError
from skipscope.files import expand_user

if TYPE_CHECKING:
    from skipscope.watching.watcher import Watch

SETTINGS = {"allow_interspersed_args": False}
"""Whatever follows the script's name is the script's."""


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if is_main_process():
            note(record.getMessage(), label="skipscope")


def watch(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT.py", help="The training script.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="Its own arguments.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Stop the script after so many optimiser steps.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep a page, JSON and TensorBoard's events up to date here."),
    ] = None,
    every: Annotated[
        int, typer.Option(min=1, help="The number of steps between two samples of the layers.")
    ] = 100,
    check: opt.Check = False,
    json: opt.Json = False,
) -> None:
    """Run a training script as it is, and tell what is wrong with it as it goes.

    Findings and the summary go to standard error, and the script keeps its output and its exit status. With
    --json, the script's output goes to standard error too.
    """
    script = expand_user(script)
    if not script.is_file():
        raise InputError(
            f"There is no file {script}. Name a Python script, and put skipscope's flags before it."
        )
    check_writable(out and out / "watch.html")
    log = logging.getLogger("skipscope.watch")
    log.addHandler(_Notes(logging.WARNING))
    log.propagate = False
    run: Watch | None = None

    def start() -> None:
        nonlocal run
        from skipscope.watching.watcher import watch

        run = hooks.enter_context(watch(steps=steps, out=out, every=every))

    hooks = ExitStack()
    # The watch waits for torch, since a script may first set the number of its threads, say.
    with shared_stdout(enabled=not json), after_import("torch", start):
        status = run_script(script, arguments or [], around=hooks)
    if run is None:
        raise (
            typer.Exit(status)
            if status
            else InputError(f"{script} never imported torch, so there was nothing to watch.")
        )
    if is_main_process():
        say(run.report.to_json()) if json else note("", run.report.summary(full=True))
        if out:
            note(f"Wrote {out / 'watch.html'}")
    if check and not status and run.verdict is None:
        raise InputError("The set-up was not checked, so --check cannot pass.")
    raise typer.Exit(status or int(check and run.verdict == "failing"))

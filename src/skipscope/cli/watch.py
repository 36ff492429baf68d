"""`skipscope watch`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from skipscope._utils.files import expand_user
from skipscope.cli import options as opt
from skipscope.cli.outputs import check_writable
from skipscope.cli.scripts import Script
from skipscope.cli.watched_process import WatchedProcess
from skipscope.errors import InputError

SETTINGS = {"allow_interspersed_args": False}
"""Whatever follows the script's name is the script's."""


@opt.with_flag_groups
def watch(
    script: Annotated[
        str, typer.Argument(metavar="SCRIPT.py", help="The training script or, after -m, its module.")
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="Its own arguments.")
    ] = None,
    module: Annotated[
        bool, typer.Option("-m", help="Run a module, as python -m does: -m pkg.train [ARGS]...")
    ] = False,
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
    *,
    checks: opt.CheckFlags,
    json: opt.Json = False,
) -> None:
    """Run a training script as it is, and tell what is wrong with it as it goes.

    Findings and the summary go to standard error, and the script keeps its output and its exit status. With
    --json, the script's output goes to standard error too.
    """
    if not module:
        script = str(expand_user(script)) if script.startswith("~") else script
        if not os.path.isfile(script):
            raise InputError(
                f"There is no file {script}. Name a Python script, or a module after -m, and put "
                "skipscope's flags before it."
            )
    out = out and expand_user(out)
    # The check of a file that exists imports torch, which must be left to the script.
    if out and not (os.path.isfile(out / "watch.html") and os.access(out, os.W_OK)):
        check_writable(out / "watch.html")
    process = WatchedProcess(
        Script(script, arguments or [], module), out=out, checks=checks, json=json, steps=steps, every=every
    )
    raise typer.Exit(process.run())

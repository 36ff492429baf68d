"""`skipscope predict`."""

from typing import Annotated

import typer

from skipscope.cli import options as opt
from skipscope.cli.analysis import LoadFlags, ReportFlags
from skipscope.cli.console import progress_bar
from skipscope.errors import InputError


@opt.with_flag_groups
def predict(
    model: opt.Model,
    *,
    weights: opt.Weights = None,
    no_weights: Annotated[
        bool,
        typer.Option("--no-weights", help="Never allocate the weights: for a model too large for memory."),
    ] = False,
    flags: LoadFlags,
    memory: opt.Memory = None,
    report: ReportFlags,
) -> None:
    """Predict angles and scales from theory alone, with no verdict."""
    if no_weights and weights:
        raise InputError("--weights loads weights, and --no-weights does without them. Give one of the two.")
    budget = opt.parse_memory(memory)
    with progress_bar() as progress:
        pair = flags.load(model, weights=weights, allocate=not no_weights, progress=progress)
        profile = pair.predict(memory=budget, progress=progress)
    report.show(profile)

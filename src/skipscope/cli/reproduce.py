"""`skipscope reproduce`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from skipscope._utils.files import expand_user
from skipscope.cli import options as opt
from skipscope.cli.console import note, progress_bar, say, say_json
from skipscope.errors import InputError
from skipscope.experiments import NAMES


def reproduce(
    experiment: Annotated[str, typer.Argument(metavar="EXPERIMENT", help=f"One of {', '.join(NAMES)}.")],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder for the figure, the JSON and the page.")
    ],
    quick: Annotated[
        bool, typer.Option("--quick", help="A small run on bundled data, in under a minute.")
    ] = False,
    paper: Annotated[
        bool, typer.Option("--paper", help="A run of the paper's size. It can take days.")
    ] = False,
    data: opt.OptionalData = None,
    device: opt.Device = "auto",
    json: opt.Json = False,
) -> None:
    """Rerun an experiment from the papers, and set its claims beside the results.

    After an interruption, the same command resumes.
    """
    if quick and paper:
        raise InputError(
            "--quick and --paper are two sizes of run. Choose one, or neither for the usual size."
        )
    with progress_bar() as progress:
        from skipscope.experiments import reproduction

        size: reproduction.Size = "quick" if quick else "paper" if paper else "full"
        result = reproduction.reproduce(
            experiment, expand_user(out), size=size, data=data, device=device, progress=progress
        )
    if json:
        say_json(result.document)
    else:
        table = Table("Claim", "Measured", "Result", box=None, pad_edge=False, leading=1)
        for claim in result.outcome.claims:
            table.add_row(claim.published, claim.measured, claim.status)
        say(f"{result.document['title']}\n")
        say(table)
    note(*result.document["notes"])
    note(f"Wrote {result.page}, with the figure and the numbers beside it.")

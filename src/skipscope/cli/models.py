"""`skipscope models`."""

from dataclasses import asdict
from typing import Annotated

import typer
from rich.table import Column, Table

from skipscope.cli import options as opt
from skipscope.cli.console import progress_bar, say, say_json
from skipscope.report.format import abbreviated


def models(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME", help="Only these, such as highway-37.", show_default=False),
    ] = None,
    json: opt.Json = False,
) -> None:
    """List the built-in networks, with their depth, parameters and multiply-adds."""
    with progress_bar():
        from skipscope.models import catalogue, describe
        from skipscope.models.registry import FAMILIES

        entries = [describe(name) for name in names] if names else catalogue()
    if json:
        say_json({"models": [asdict(entry) for entry in entries]})
        return
    counts = [
        Column(title, justify="right", overflow="fold") for title in ("depth", "parameters", "multiply-adds")
    ]
    table = Table(
        Column("name", overflow="fold"), *counts, Column("input", overflow="fold"), box=None, pad_edge=False
    )
    for entry in entries:
        work = "" if entry.multiply_adds is None else abbreviated(entry.multiply_adds)
        shape = "x".join(map(str, entry.input_shape or ()))
        table.add_row(entry.name, f"{entry.depth:,}", f"{entry.parameters:,}", work, shape)
    say(table)
    if not names:
        say("\nOther depths work too, such as mlp-37 or cifar-resnet26.")
        shown = {entry.name for entry in entries}
        if others := [name for family in FAMILIES for name in family.listed if name not in shown]:
            say(f"These need torchvision: {', '.join(others)}.")

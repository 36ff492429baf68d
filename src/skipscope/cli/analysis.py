"""The flags that diagnose, compare, predict and repair share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from skipscope.cli import options as opt
from skipscope.cli.outputs import check_writable, checked, print_and_save
from skipscope.report.results import SUFFIXES, Result

if TYPE_CHECKING:
    from skipscope.loading.batch import ModelAndBatch


@dataclass
class LoadFlags:
    option: opt.ModelOptions = None
    training: Annotated[
        bool | None,
        typer.Option(
            "--train/--eval",
            help="The mode of BatchNorm and dropout. By default train, or eval for loaded weights.",
            show_default=False,
        ),
    ] = None
    data: opt.OptionalData = None
    input_shape: opt.InputShape = None
    batch_size: opt.BatchSize = 32
    seed: opt.Seed = 0

    def __post_init__(self) -> None:
        self.options, self.shape = opt.parse_options(self.option), opt.parse_shape(self.input_shape)

    def load(self, model: str, **keywords: Any) -> "ModelAndBatch":
        from skipscope.global_state import reseed
        from skipscope.loading.batch import load_with_batch

        reseed(self.seed)
        return load_with_batch(
            model,
            options=self.options,
            batch_size=self.batch_size,
            input_shape=self.shape,
            seed=self.seed,
            training=self.training,
            **({"data": self.data} | keywords),
        )


@dataclass
class ReportFlags:
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the full report as one offline page.")
    ] = None
    save: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Write a .html, .json, .txt, .png, .svg or .pdf file. Repeatable.",
            callback=checked(*SUFFIXES),
        ),
    ] = None
    json: opt.Json = False
    full: Annotated[
        bool, typer.Option("--full", help="Print every finding and note, however many lines it takes.")
    ] = False

    def __post_init__(self) -> None:
        check_writable(self.html)

    def show(self, result: Result) -> None:
        print_and_save(result, json=self.json, full=self.full, html=self.html, save=self.save)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each field of its dataclass arguments, which Typer cannot do itself."""
    parameters = inspect.signature(command).parameters
    groups = {name: each.annotation for name, each in parameters.items() if is_dataclass(each.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @wraps(command)
    def grouped(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = group(**{member: flags.pop(member) for member in members[name]})
        command(**flags)

    flat = [
        flag.replace(kind=flag.KEYWORD_ONLY)
        for name, each in parameters.items()
        for flag in members.get(name, {name: each}).values()
    ]
    grouped.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    grouped.__annotations__ = {flag.name: flag.annotation for flag in flat}
    return grouped

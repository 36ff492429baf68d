"""The flags that diagnose, compare, predict and repair share."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from skipscope.cli import options as opt
from skipscope.cli.outputs import check_writable, output_check, print_and_save
from skipscope.report.results import SUFFIXES, Result

if TYPE_CHECKING:
    from skipscope.loading.model_and_batch import ModelAndBatch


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
        from skipscope.loading.model_and_batch import load_with_batch

        reseed(self.seed)
        keywords.setdefault("data", self.data)
        return load_with_batch(
            model,
            options=self.options,
            batch_size=self.batch_size,
            input_shape=self.shape,
            seed=self.seed,
            training=self.training,
            **keywords,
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
            callback=output_check(*SUFFIXES),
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

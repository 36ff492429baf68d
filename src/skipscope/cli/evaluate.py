"""`skipscope evaluate`."""

from enum import StrEnum
from typing import Annotated

import typer

import skipscope
from skipscope.cli import options as opt
from skipscope.cli.console import note, progress_bar
from skipscope.cli.outputs import print_and_save_scores


class SplitName(StrEnum):
    TEST = "test"
    TRAIN = "train"
    ALL = "all"


Split = Annotated[
    SplitName | None,
    typer.Option(help="By default the test split, else what the run held out, else all."),
]


def evaluate(
    model: opt.Model,
    data: opt.Data,
    weights: opt.Weights = None,
    option: opt.ModelOptions = None,
    split: Split = None,
    label: opt.Label = None,
    batch_size: Annotated[int | None, opt.BATCH_SIZE] = None,
    device: opt.Device = "auto",
    save: opt.SaveScores = None,
    json: opt.Json = False,
) -> None:
    """Measure top-1 and top-5 accuracy.

    The plot of --save is the confusion matrix.
    """
    with progress_bar() as progress:
        result = skipscope.evaluate(
            model,
            data,
            weights=weights,
            options=opt.parse_options(option),
            split=split.value if split else None,
            label=label,
            batch_size=batch_size,
            device=device,
            progress=progress,
        )
    note(*result.notes)
    document = {
        name: getattr(result, name) for name in ("top1", "top5", "loss", "examples", "split", "notes")
    }
    which = f"all {result.examples:,}" if result.split == "all" else f"{result.examples:,} {result.split}"
    summary = f"Top-1 {result.top1:.2%}, top-5 {result.top5:.2%}, loss {result.loss:.3f}, on {which} examples"
    print_and_save_scores(document, [summary], result.plot, json=json, save=save)

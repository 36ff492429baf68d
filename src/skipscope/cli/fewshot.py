"""`skipscope fewshot`."""

from enum import StrEnum
from typing import Annotated

import typer

import skipscope
from skipscope.cli import options as opt
from skipscope.cli.console import note, progress_bar
from skipscope.cli.outputs import print_and_save_scores

FAMILIES = ["mlp-3", "mlp-20", "highway-20", "residual-20", "residual-bn-20"]


class Kind(StrEnum):
    NNGP = "nngp"
    NTK = "ntk"


def fewshot(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL", help=f"{opt.MODEL_FORMS} By default {', '.join(FAMILIES)}."),
    ] = None,
    data: opt.Data = "digits",
    labels_per_class: Annotated[
        list[int] | None,
        typer.Option(min=1, metavar="K", help="Labelled inputs of each class; 10 by default. Repeatable."),
    ] = None,
    draws: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="Labelled sets to sample.")] = 5,
    kind: Annotated[
        Kind, typer.Option(case_sensitive=False, help="Which kernel to classify with.")
    ] = Kind.NNGP,
    test_size: Annotated[int, typer.Option(min=1, metavar="N", help="The most test inputs to score.")] = 1000,
    option: opt.ModelOptions = None,
    input_shape: opt.InputShape = None,
    seed: opt.Seed = 0,
    memory: opt.Memory = None,
    device: opt.Device = "auto",
    save: opt.SaveScores = None,
    json: opt.Json = False,
) -> None:
    """Compare architectures at a few labels a class, without training them.

    Each classifies with its infinite-width kernel, beside logistic regression and an RBF SVM.
    """
    options, shape, budget = opt.parse_options(option), opt.parse_shape(input_shape), opt.parse_memory(memory)
    with progress_bar() as progress:
        from skipscope.data import load_data
        from skipscope.data.sets import refuse_regression
        from skipscope.kernels.fewshot import compare_kernels
        from skipscope.kernels.tile_plan import MEMORY

        source = load_data(data, progress=progress)
        refuse_regression(source)
        note(*source.notes)
        loaded = {
            name: skipscope.load_model(
                name,
                options=options,
                input_shape=shape or source.shape,
                num_classes=len(source.classes) or None,
                seed=seed,
            )
            for name in models or FAMILIES
        }
        result = compare_kernels(
            loaded,
            source,
            labels_per_class=labels_per_class or [10],
            draws=draws,
            kind=kind.value,
            test_size=test_size,
            seed=seed,
            memory=budget or MEMORY,
            device=device,
            progress=progress,
        )
    title = f"{result.kind.upper()} kernels on {result.data}\n{result.caption}\n"
    print_and_save_scores(result.to_dict(), [title, result.table()], result.plot, json=json, save=save)

"""`skipscope predict`."""

from typing import Annotated

import typer

from skipscope.cli import options as opt
from skipscope.cli.console import progress_bar
from skipscope.cli.outputs import check_outputs, print_and_save
from skipscope.errors import InputError
from skipscope.loading.batch import Subject


def predict(
    model: opt.Model,
    weights: opt.Weights = None,
    no_weights: Annotated[
        bool,
        typer.Option("--no-weights", help="Never allocate the weights: for a model too large for memory."),
    ] = False,
    option: opt.ModelOptions = None,
    training: opt.Mode = None,
    data: opt.OptionalData = None,
    input_shape: opt.InputShape = None,
    batch_size: opt.BatchSize = 32,
    seed: opt.Seed = 0,
    memory: opt.Memory = None,
    html: opt.Html = None,
    save: opt.Save = None,
    json: opt.Json = False,
    full: opt.Full = False,
) -> None:
    """Predict angles and scales from theory alone, with no verdict."""
    if no_weights and weights:
        raise InputError("--weights loads weights, and --no-weights does without them. Give one of the two.")
    check_outputs(html, save)
    budget = opt.parse_memory(memory)
    with progress_bar() as progress:
        subject = Subject.load(
            model,
            weights=weights,
            allocate=not no_weights,
            options=opt.parse_options(option),
            data=data,
            batch_size=batch_size,
            input_shape=opt.parse_shape(input_shape),
            seed=seed,
            training=training,
            progress=progress,
        )
        profile = subject.predict(memory=budget, progress=progress)
    print_and_save(profile, json=json, full=full, html=html, save=save)

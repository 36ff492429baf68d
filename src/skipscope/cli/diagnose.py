"""`skipscope diagnose`."""

import typer

from skipscope.cli import options as opt
from skipscope.cli.console import progress_bar
from skipscope.cli.outputs import check_outputs, print_and_save
from skipscope.loading.batch import Subject


def diagnose(
    model: opt.Model,
    weights: opt.Weights = None,
    option: opt.ModelOptions = None,
    training: opt.Mode = None,
    data: opt.OptionalData = None,
    input_shape: opt.InputShape = None,
    batch_size: opt.BatchSize = 32,
    seed: opt.Seed = 0,
    seeds: opt.Seeds = None,
    memory: opt.Memory = None,
    html: opt.Html = None,
    save: opt.Save = None,
    json: opt.Json = False,
    full: opt.Full = False,
    check: opt.Check = False,
) -> None:
    """Tell whether a network will train, and where and why not.

    Without --data, stand-ins take the place of your inputs, and the report says so.
    """
    check_outputs(html, save)
    budget = opt.parse_memory(memory)
    with progress_bar() as progress:
        subject = Subject.load(
            model,
            weights=weights,
            options=opt.parse_options(option),
            data=data,
            batch_size=batch_size,
            input_shape=opt.parse_shape(input_shape),
            seed=seed,
            training=training,
            progress=progress,
        )
        diagnosis = subject.diagnose(seeds=seeds, memory=budget, progress=progress)
    print_and_save(diagnosis, json=json, full=full, html=html, save=save)
    if check and diagnosis.verdict == "failing":
        raise typer.Exit(1)

"""`skipscope compare`."""

from typing import Annotated

import typer

from skipscope.cli import options as opt
from skipscope.cli.console import progress_bar, within
from skipscope.cli.outputs import check_outputs, print_and_save
from skipscope.errors import SkipscopeError
from skipscope.loading.batch import Subject
from skipscope.report import Comparison


def compare(
    models: Annotated[list[str], typer.Argument(metavar="MODEL", help=opt.MODEL_FORMS, show_default=False)],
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
    """Diagnose several networks, and show them side by side.

    Every option applies to every model.
    """
    check_outputs(html, save)
    options, shape, budget = opt.parse_options(option), opt.parse_shape(input_shape), opt.parse_memory(memory)
    diagnoses = []
    with progress_bar() as progress:
        from skipscope.data import load_data
        from skipscope.data.readers import find_table

        # Each run reads a table by its own columns. Other data is read once.
        source = load_data(data, progress=progress) if data and not find_table(data, None) else data
        for done, model in enumerate(models):
            step = within(f"{model} ({done + 1} of {len(models)})", progress)
            try:
                diagnoses.append(
                    Subject.load(
                        model,
                        options=options,
                        data=source,
                        batch_size=batch_size,
                        input_shape=shape,
                        seed=seed,
                        training=training,
                        progress=step,
                    ).diagnose(seeds=seeds, memory=budget, progress=step)
                )
            except SkipscopeError as error:
                if model in str(error):
                    raise
                raise SkipscopeError(f"{model}: {error}") from error
    print_and_save(Comparison(diagnoses=tuple(diagnoses)), json=json, full=full, html=html, save=save)
    if check and any(diagnosis.verdict == "failing" for diagnosis in diagnoses):
        raise typer.Exit(1)

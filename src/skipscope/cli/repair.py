"""`skipscope repair`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from skipscope.cli import options as opt
from skipscope.cli.console import note, progress_bar
from skipscope.cli.outputs import check_outputs, check_writable, print_and_save
from skipscope.errors import InputError
from skipscope.loading.batch import Subject


def repair(
    model: opt.Model,
    out: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help="Write the weights to this .safetensors file."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the changes, and write no weights.")
    ] = False,
    overwrite_trained: Annotated[
        bool, typer.Option("--overwrite-trained", help="Also replace weights that look trained.")
    ] = False,
    weights: opt.Weights = None,
    option: opt.ModelOptions = None,
    training: opt.Mode = None,
    data: opt.OptionalData = None,
    input_shape: opt.InputShape = None,
    batch_size: opt.BatchSize = 64,
    seed: opt.Seed = 0,
    html: opt.Html = None,
    save: opt.Save = None,
    json: opt.Json = False,
    full: opt.Full = False,
    check: opt.Check = False,
) -> None:
    """Write initial weights with which a failing network trains.

    Scales are set on one batch, so name the data that you will train on with --data. Load the result with
    --weights, or with safetensors.torch.load_file and load_state_dict.
    """
    from skipscope import repairing
    from skipscope.runs.tensor_files import write_tensors

    if out is None and not dry_run:
        raise InputError("Name a file for the weights with --out FILE.safetensors, or pass --dry-run.")
    if out and out.suffix.lower() != ".safetensors":
        raise InputError(
            f"The weights are written as safetensors. Use --out {out.stem or 'FILE'}.safetensors."
        )
    check_writable(out)
    check_outputs(html, save)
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
        result = repairing.repair(
            subject.model,
            subject.inputs,
            labels=subject.labels,
            seed=seed,
            dry_run=dry_run,
            overwrite_trained=overwrite_trained,
            progress=progress,
        )
    result = replace(result, before=subject.label(result.before), after=subject.label(result.after))
    failing = result.after.verdict == "failing"
    if out and not dry_run:
        if failing:
            note(f"The network still fails, so {out} was not written.")
        else:
            write_tensors(out, subject.model.state_dict(), {"format": "pt"})
            note(f"Wrote {out}")
    print_and_save(result, json=json, full=full, html=html, save=save)
    if check and failing:
        raise typer.Exit(1)

"""`skipscope repair`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from skipscope.cli import options as opt
from skipscope.cli.analysis import LoadFlags, ReportFlags, TrialFlags
from skipscope.cli.console import note, progress_bar
from skipscope.cli.outputs import check_writable
from skipscope.errors import InputError
from skipscope.report.phrases import subject


@dataclass
class RepairFlags(LoadFlags):
    batch_size: opt.BatchSize = 64


@opt.with_flag_groups
def repair(
    model: opt.Model,
    *,
    out: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help="Write the weights to this .safetensors file."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the changes, and write no weights.")
    ] = False,
    overwrite_trained: Annotated[
        bool, typer.Option("--overwrite-trained", help="Also replace weights that are, or may be, trained.")
    ] = False,
    weights: opt.Weights = None,
    flags: RepairFlags,
    trial: TrialFlags,
    report: ReportFlags,
    checks: opt.CheckFlags,
) -> None:
    """Write initial weights with which a failing network trains.

    Scales are set on one batch, so name the data that you will train on with --data. Load the result with
    --weights, or with safetensors.torch.load_file and load_state_dict. With --optimizer or --lr, a few
    steps of training confirm the weights, and the report advises another rate if yours does not suit them.
    """
    from skipscope.runs.tensor_files import write_tensors

    if out is None and not dry_run:
        raise InputError("Name a file for the weights with --out FILE.safetensors, or pass --dry-run.")
    if out and out.suffix.lower() != ".safetensors":
        raise InputError(
            f"The weights are written as safetensors. Use --out {out.stem or 'FILE'}.safetensors."
        )
    check_writable(out)
    with progress_bar() as progress:
        pair, keywords = trial.prepare(
            flags.load(model, weights=weights, for_trial=trial.wanted, progress=progress)
        )
        result = pair.repair(
            ignore=checks.ignored,
            seed=flags.seed,
            dry_run=dry_run,
            overwrite_trained=overwrite_trained,
            progress=progress,
            **keywords,
        )
    failing = result.after.verdict == "failing"
    if out and not dry_run:
        if failing and not result.lr:  # with another rate, these weights do train
            note(f"The {subject(result.after)} still fails, so {out} was not written.")
        else:
            write_tensors(out, pair.loaded.model.state_dict(), {"format": "pt"})
            note(f"Wrote {out}")
    report.show(result)
    raise typer.Exit(checks.status(result.after.verdict))

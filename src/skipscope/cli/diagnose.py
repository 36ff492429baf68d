"""`skipscope diagnose`."""

import typer

from skipscope.cli import options as opt
from skipscope.cli.analysis import LoadFlags, ReportFlags, TrialFlags
from skipscope.cli.console import progress_bar


@opt.with_flag_groups
def diagnose(
    model: opt.Model,
    *,
    weights: opt.Weights = None,
    flags: LoadFlags,
    trial: TrialFlags,
    no_predict: opt.NoPredict = False,
    seeds: opt.Seeds = None,
    memory: opt.Memory = None,
    report: ReportFlags,
    check: opt.Check = False,
) -> None:
    """Tell whether a network will train, and where and why not.

    Without --data, synthetic inputs take the place of your inputs, and the report says so. With
    --optimizer or --lr, a few steps of training on --data check the set-up as well.
    """
    budget = opt.parse_memory(memory)
    with progress_bar() as progress:
        pair, keywords = trial.prepare(
            flags.load(model, weights=weights, for_trial=trial.wanted, progress=progress)
        )
        diagnosis = pair.diagnose(
            seeds=seeds, memory=budget, predict=not no_predict, progress=progress, **keywords
        )
    report.show(diagnosis)
    if check and diagnosis.verdict == "failing":
        raise typer.Exit(1)

"""`skipscope diagnose`."""

import typer

from skipscope.cli import options as opt
from skipscope.cli.analysis import LoadFlags, ReportFlags, TrialFlags, refuse_without_weights
from skipscope.cli.console import progress_bar


@opt.with_flag_groups
def diagnose(
    model: opt.Model,
    *,
    weights: opt.Weights = None,
    no_weights: opt.NoWeights = False,
    flags: LoadFlags,
    trial: TrialFlags,
    no_predict: opt.NoPredict = False,
    seeds: opt.Seeds = None,
    memory: opt.Memory = None,
    report: ReportFlags,
    checks: opt.CheckFlags,
) -> None:
    """Tell whether a network will train, and where and why not.

    Without --data, synthetic inputs take the place of your inputs, and the report says so. With
    --optimizer or --lr, a few steps of training on --data check the set-up as well. With
    --no-weights, theory alone predicts the verdict.
    """
    if no_weights:
        of_trial = {"--optimizer": trial.optimizer, "--lr": trial.lr, "--steps": trial.steps}
        refuse_without_weights(
            {"--weights": weights, **of_trial, "--no-predict": no_predict, "--seeds": seeds}
        )
    budget = opt.parse_memory(memory)
    with progress_bar() as progress:
        pair = flags.load(
            model, weights=weights, allocate=not no_weights, for_trial=trial.wanted, progress=progress
        )
        if no_weights:
            diagnosis = pair.diagnose_without_weights(memory=budget, ignore=checks.ignored, progress=progress)
        else:
            pair, keywords = trial.prepare(pair)
            diagnosis = pair.diagnose(
                seeds=seeds,
                memory=budget,
                predict=not no_predict,
                ignore=checks.ignored,
                progress=progress,
                **keywords,
            )
    report.show(diagnosis)
    raise typer.Exit(checks.status(diagnosis.verdict))

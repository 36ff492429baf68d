"""`skipscope find-lr`."""

from typing import Annotated

import typer

from skipscope.cli import options as opt
from skipscope.cli.analysis import LoadFlags, ReportFlags, trial_keywords
from skipscope.cli.console import progress_bar


@opt.with_flag_groups
def find_lr(
    model: opt.Model,
    *,
    optimizer: Annotated[str, typer.Option(metavar="NAME", help="adamw, adam, sgd or muon.")] = "adamw",
    steps: opt.PlannedSteps = None,
    weights: opt.Weights = None,
    flags: LoadFlags,
    report: ReportFlags,
    check: Annotated[bool, typer.Option("--check", help="Exit with status 1 if no rate is advised.")] = False,
) -> None:
    """Advise a learning rate and a warm-up.

    It trains on --data for under 200 steps, and changes no file. The best rate depends on the size of a
    batch, so give the --batch-size that you will train with.

    Try: skipscope find-lr highway-20 --data digits --steps 400
    """
    from skipscope.runs.recipe import make_recipe
    from skipscope.training.optimizers import led_by_recipe_rate

    make_recipe({"optimizer": optimizer})  # refuses another name before the model is loaded
    with progress_bar() as progress:
        pair = flags.load(model, weights=weights, for_trial=True, progress=progress)
        _, keywords = trial_keywords(pair, {"optimizer": optimizer}, steps)
        keywords["optimizer"] = led_by_recipe_rate(keywords["optimizer"])
        result = pair.find_lr(progress=progress, **keywords)
    report.show(result)
    if check and result.lr is None:
        raise typer.Exit(1)

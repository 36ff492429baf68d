"""`skipscope compare`."""

from typing import Annotated

import typer

from skipscope.cli import options as opt
from skipscope.cli.analysis import LoadFlags, ReportFlags
from skipscope.cli.console import progress_bar, with_prefix
from skipscope.errors import SkipscopeError
from skipscope.results import Comparison


@opt.with_flag_groups
def compare(
    models: Annotated[list[str], typer.Argument(metavar="MODEL", help=opt.MODEL_FORMS, show_default=False)],
    *,
    flags: LoadFlags,
    no_predict: opt.NoPredict = False,
    seeds: opt.Seeds = None,
    memory: opt.Memory = None,
    report: ReportFlags,
    checks: opt.CheckFlags,
) -> None:
    """Diagnose several networks, and show them side by side.

    Every option applies to every model.
    """
    budget, diagnoses = opt.parse_memory(memory), []
    with progress_bar() as progress:
        from skipscope.loading.dataset import shared_data

        data = shared_data(flags.data, progress)
        for done, model in enumerate(models):
            step = with_prefix(f"{model} ({done + 1} of {len(models)})", progress)
            try:
                pair = flags.load(model, data=data, progress=step)
                diagnoses.append(
                    pair.diagnose(
                        seeds=seeds,
                        memory=budget,
                        predict=not no_predict,
                        ignore=checks.ignored,
                        progress=step,
                    )
                )
            except SkipscopeError as error:
                if model in str(error):
                    raise
                raise SkipscopeError(f"{model}: {error}") from error
    report.show(Comparison(diagnoses=tuple(diagnoses)))
    raise typer.Exit(checks.status(*(each.verdict for each in diagnoses)))

"""`skipscope predict`."""

from skipscope.cli import options as opt
from skipscope.cli.analysis import LoadFlags, ReportFlags, refuse_without_weights
from skipscope.cli.console import progress_bar


@opt.with_flag_groups
def predict(
    model: opt.Model,
    *,
    weights: opt.Weights = None,
    no_weights: opt.NoWeights = False,
    flags: LoadFlags,
    memory: opt.Memory = None,
    report: ReportFlags,
) -> None:
    """Predict angles and scales from theory alone, with no verdict."""
    if no_weights:
        refuse_without_weights({"--weights": weights})
    budget = opt.parse_memory(memory)
    with progress_bar() as progress:
        pair = flags.load(model, weights=weights, allocate=not no_weights, progress=progress)
        profile = pair.predict(memory=budget, progress=progress)
    report.show(profile)

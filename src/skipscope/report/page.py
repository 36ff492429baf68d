"""Results as HTML. A page has no script and loads nothing: its figures and styles are inside it."""

from functools import cache

import jinja2

from skipscope.report import curves, plots, table, trial_plots
from skipscope.report.templating import new_environment
from skipscope.results.reports import LearningRate, Result

NOTEBOOK_ROWS = 400
"""A notebook shows the table up to this many rows. It would otherwise keep megabytes for each cell."""


def page(result: Result) -> str:
    return _render(result, notebook=False)


def notebook_view(result: Result) -> str:
    return _render(result, notebook=True)


def _render(result: Result, *, notebook: bool) -> str:
    is_rate = isinstance(result, LearningRate)
    body = "learning_rate.html.jinja" if is_rate else "report.html.jinja"
    analysis = result.diagnosis if isinstance(result, LearningRate) else result
    loaded = templates().get_template(body if notebook else "page.html.jinja")
    return loaded.render(
        result=result,
        body=body,
        kind="learning rate" if is_rate else type(result).__name__.lower(),
        networks=curves.networks(analysis) if analysis else [],
        tried=list(curves.tried(analysis).values()) if analysis else [],
        colours=plots.colours(analysis) if analysis else [],
        notebook=notebook,
        most_rows=NOTEBOOK_ROWS if notebook else float("inf"),
    )


@cache
def templates() -> jinja2.Environment:
    environment = new_environment()
    environment.globals.update(curves=curves, plots=plots, trial_plots=trial_plots, table=table)
    return environment

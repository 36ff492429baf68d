"""Results as HTML. A page has no script and loads nothing: its figures and styles are inside it."""

import base64
from functools import cache
from io import BytesIO

import jinja2
import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure

from skipscope.report import curves, format, phrases, plots, style, table, trial_plots
from skipscope.report.results import LearningRate, Result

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
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("skipscope.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable,
    )
    environment.globals.update(
        curves=curves, plots=plots, trial_plots=trial_plots, table=table, format=format, phrases=phrases
    )
    environment.filters["data_uri"] = data_uri
    return environment


def _printable(value: object) -> object:
    return format.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def data_uri(plot: Figure) -> str:
    """The figure as a data URI. Its text stays text, so the browser draws names in any script."""
    image = BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "skipscope"}), style.any_script():
        plot.savefig(image, format="svg", dpi=160, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()

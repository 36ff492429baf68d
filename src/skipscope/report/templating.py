"""The settings that all templates share. Whatever they are given is escaped."""

from typing import TYPE_CHECKING

import jinja2
from markupsafe import Markup

from skipscope.report import format, phrases

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("skipscope.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable,
    )
    environment.globals.update(format=format, phrases=phrases)
    environment.filters["data_uri"] = _data_uri
    return environment


def _data_uri(plot: "Figure") -> str:
    from skipscope.report.style import data_uri  # matplotlib is slow to import

    return data_uri(plot)


def _printable(value: object) -> object:
    return format.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value

"""A watched run as a page. It is drawn without matplotlib, which would take longer than many steps do."""

import base64
from functools import cache
from io import BytesIO

import jinja2
import numpy as np
from PIL import Image

from skipscope.report import watched_models
from skipscope.report.charts import charts, step_ticks
from skipscope.report.heat_maps import HeatMap, heat_maps
from skipscope.report.templating import new_environment
from skipscope.results.reports import WatchReport

_VIRIDIS = np.array([(68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37)])
_NO_SAMPLE = 228
_PIXELS = 400
"""The width of a heat map, whose columns need not be evenly spaced."""


def page(report: WatchReport, *, notebook: bool) -> str:
    return _template().render(report=report, notebook=notebook)


@cache
def _template() -> jinja2.Template:
    environment = new_environment()
    environment.globals.update(charts=charts, heat_maps=heat_maps, image=_image, step_ticks=step_ticks)
    environment.globals.update(watched_models=watched_models)
    return environment.get_template("watch.html.jinja")


def _image(heat_map: HeatMap, steps: int) -> str:
    """As a data URI. Each sample is shown until the next."""
    columns = np.searchsorted(heat_map.steps, (np.arange(_PIXELS) + 0.5) / _PIXELS * steps, side="right") - 1
    shades = heat_map.shades[:, columns.clip(0)]
    channels = [np.interp(shades, np.linspace(0, 1, len(_VIRIDIS)), each) for each in _VIRIDIS.T]
    file = BytesIO()
    Image.fromarray(np.nan_to_num(np.stack(channels, -1), nan=_NO_SAMPLE).astype(np.uint8)).save(file, "png")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()

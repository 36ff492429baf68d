"""A watched run as a page. It is drawn without matplotlib, which would take longer than many steps do."""

import base64
import math
from collections.abc import Iterator
from functools import cache
from io import BytesIO
from itertools import groupby
from typing import NamedTuple

import jinja2
import numpy as np
from PIL import Image

from skipscope.report import watched_models
from skipscope.report.format import number
from skipscope.report.heat_maps import HeatMap, heat_maps
from skipscope.report.templating import new_environment
from skipscope.results.reports import WatchedModel, WatchReport

_VIRIDIS = np.array([(68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37)])
_NO_SAMPLE = 228
_PIXELS = 400
"""The width of a heat map, whose columns need not be evenly spaced."""


def page(report: WatchReport, *, notebook: bool) -> str:
    return _template().render(report=report, notebook=notebook)


@cache
def _template() -> jinja2.Template:
    environment = new_environment()
    environment.globals.update(LossChart=LossChart, heat_maps=heat_maps, image=_image, step_ticks=_step_ticks)
    environment.globals.update(watched_models=watched_models)
    return environment.get_template("watch.html.jinja")


class Tick(NamedTuple):
    percent: float
    label: str


class LossChart:
    """Positions in percent of the chart, from its top left corner."""

    def __init__(self, model: WatchedModel) -> None:
        self.model = model
        shown = [each for _, *pair in model.losses for each in pair] + [model.constant_loss or math.nan]
        finite = [each for each in shown if math.isfinite(each)] or [0.0]
        low, high = min(finite), max(finite)
        self.is_logarithmic = low >= 0 and high > 20 * low and high > 0
        self._low = max(low, high / 1e12) if self.is_logarithmic else low
        self._high = high if high > low else low + 1

    def y(self, loss: float) -> float:
        low, high, loss = self._low, self._high, max(loss, self._low)
        height = (
            math.log(loss / low) / math.log(high / low)
            if self.is_logarithmic
            else (loss - low) / (high - low)
        )
        return round(96 - 92 * height, 2)

    def x(self, step: int) -> float:
        return round(100 * min(step / max(self.model.steps, 1), 1), 2)

    def lines(self, column: int) -> Iterator[str]:
        """Column 1 is the mean loss, and 2 the highest. A line breaks where it is not finite."""
        for is_finite, points in groupby(self.model.losses, lambda point: math.isfinite(point[column])):
            if is_finite:
                yield " ".join(f"{self.x(point[0])},{self.y(point[column])}" for point in points)

    @property
    def ticks(self) -> list[Tick]:
        if self.is_logarithmic:
            powers = range(math.ceil(math.log10(self._low)), math.floor(math.log10(self._high)) + 1)
            values = [10.0**power for power in powers[:: len(powers) // 6 + 1]]
        else:
            values = _round_values(self._low, self._high)
        return [
            Tick(self.y(each), f"{each:.4g}" if 1e-3 <= abs(each) < 1e4 else number(each)) for each in values
        ]


def _round_values(low: float, high: float) -> list[float]:
    power = 10 ** math.floor(math.log10((high - low) / 5))
    spacing = next(each * power for each in (1, 2, 5, 10) if (high - low) / (each * power) <= 6)
    return [index * spacing for index in range(math.ceil(low / spacing), math.floor(high / spacing) + 1)]


def _step_ticks(steps: int) -> list[Tick]:
    values = _round_values(0, max(steps, 1))
    return [
        Tick(round(100 * each / max(steps, 1), 2), f"{each:,.0f}") for each in values if each == int(each)
    ]


def _image(heat_map: HeatMap, steps: int) -> str:
    """As a data URI. Each sample is shown until the next."""
    columns = np.searchsorted(heat_map.steps, (np.arange(_PIXELS) + 0.5) / _PIXELS * steps, side="right") - 1
    shades = heat_map.shades[:, columns.clip(0)]
    channels = [np.interp(shades, np.linspace(0, 1, len(_VIRIDIS)), each) for each in _VIRIDIS.T]
    file = BytesIO()
    Image.fromarray(np.nan_to_num(np.stack(channels, -1), nan=_NO_SAMPLE).astype(np.uint8)).save(file, "png")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()

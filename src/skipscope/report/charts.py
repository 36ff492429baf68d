"""The curves of a watched run, and where their points and ticks lie in a chart."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from skipscope.report.format import number
from skipscope.results.reports import WatchedModel

_RATE = "Learning rate"


class Tick(NamedTuple):
    percent: float
    label: str


class Series(NamedTuple):
    label: str
    points: Sequence[tuple[int, float]]
    style: str = ""
    """Empty for a solid line, "dotted" for a level to compare with, and "pale" for an envelope."""


class Chart:
    """Positions are in percent of the chart, from its top left corner."""

    def __init__(self, title: str, series: Sequence[Series], steps: int) -> None:
        """A schedule of rates is always drawn on a linear scale, as it was designed."""
        self.title, self.series, self._steps = title, [each for each in series if each.points], steps
        values = [value for each in self.series for _, value in each.points if math.isfinite(value)] or [0.0]
        low, high = min(values), max(values)
        self.is_logarithmic = low > 0 and high > 20 * low and title != _RATE
        margin = 0.0 if high > low else abs(low) or 1.0
        self._low, self._high = max(low, high / 1e12) if self.is_logarithmic else low - margin, high + margin

    def y(self, value: float) -> float:
        low, high, value = self._low, self._high, max(value, self._low)
        height = (
            math.log(value / low) / math.log(high / low)
            if self.is_logarithmic
            else (value - low) / (high - low)
        )
        return round(96 - 92 * height, 2)

    def x(self, step: int) -> float:
        return round(100 * min(step / max(self._steps, 1), 1), 2)

    def lines(self, series: Series) -> Iterator[str]:
        """A line breaks where it is not finite. A lone point is given twice, which draws a dot."""
        for is_finite, group in groupby(series.points, lambda point: math.isfinite(point[1])):
            if is_finite:
                points = [f"{self.x(step)},{self.y(value)}" for step, value in group]
                yield " ".join(points if points[1:] else points * 2)

    @property
    def ticks(self) -> list[Tick]:
        if self.is_logarithmic:
            powers = range(math.ceil(math.log10(self._low)), math.floor(math.log10(self._high)) + 1)
            values = [10.0**power for power in powers[:: len(powers) // 6 + 1]]
        else:
            values = _round_values(self._low, self._high)
        return [
            Tick(self.y(each), f"{each:.4g}" if 1e-4 <= abs(each) < 1e4 else number(each)) for each in values
        ]


def charts(model: WatchedModel) -> list[Chart]:
    """The loss first. None is empty."""
    level = () if model.constant_loss is None else [(at, model.constant_loss) for at in (0, model.steps)]
    highest = [(step, loss) for step, _, loss in model.losses] if len(model.losses) < model.steps else ()
    series = {
        "Loss": [
            Series("training", [(step, mean) for step, mean, _ in model.losses]),
            Series("validation", model.validation_losses),
            Series("highest in each stretch of steps", highest, "pale"),
            Series("constant guess", level, "dotted"),
        ],
        "Terms of the loss": [Series(name, points) for name, points in model.loss_terms],
        _RATE: [Series("", model.rates)],
        "Gradient's norm": [Series("", model.gradient_norms)],
    }
    return [chart for title, each in series.items() if (chart := Chart(title, each, model.steps)).series]


def step_ticks(steps: int) -> list[Tick]:
    values = _round_values(0, max(steps, 1))
    return [
        Tick(round(100 * each / max(steps, 1), 2), f"{each:,.0f}") for each in values if each == int(each)
    ]


def _round_values(low: float, high: float) -> list[float]:
    power = 10 ** math.floor(math.log10((high - low) / 5))
    spacing = next(each * power for each in (1, 2, 5, 10) if (high - low) / (each * power) <= 6)
    return [index * spacing for index in range(math.ceil(low / spacing), math.floor(high / spacing) + 1)]

"""A watched run, or a monitor's samples, as a figure."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from skipscope.errors import InputError
from skipscope.report import style
from skipscope.report.charts import charts
from skipscope.report.format import shortened
from skipscope.report.heat_maps import HeatMap, heat_maps
from skipscope.results.records import Sample
from skipscope.results.reports import WatchReport

_MOST_NAMES = 10


def overview(report: WatchReport) -> Figure:
    if not (models := [each for each in report.models if each.losses]):
        raise InputError("No training step with a loss was seen, so there is nothing to plot.")
    model = max(models, key=lambda each: each.steps)
    curves = charts(model)
    plot, panels = _figure(model.samples, further=len(curves))
    for axes, chart in zip(panels, curves, strict=True):
        for series in (each for each in chart.series if each.style != "pale"):
            steps, values = np.array(series.points).T
            look: dict[str, Any] = (
                {"color": style.MUTED, "linestyle": ":"}
                if series.style
                else {"marker": "." * (len(steps) < 2)}
            )
            axes.plot(
                steps,
                np.where(np.isfinite(values), values, np.nan),
                label=style.literal(series.label),
                linewidth=1,
                **look,
            )
        for finding, colour in zip(
            model.findings if axes is panels[0] else (), style.COLOURS[2:], strict=False
        ):
            axes.axvline(finding.step or 0, color=colour, linestyle="--", label=finding.code)
        axes.set(title=chart.title, xlabel="Step", yscale="log" if chart.is_logarithmic else "linear")
        if axes.get_legend_handles_labels()[0]:
            axes.legend(frameon=False, fontsize=9)
    return plot


def heat_maps_figure(samples: Sequence[Sample]) -> Figure:
    return _figure(samples, further=0)[0]


def _figure(samples: Sequence[Sample], further: int) -> tuple[Figure, list[Axes]]:
    """With empty panels before the heat maps."""
    maps = heat_maps(samples)
    rows = max((further + len(maps) + 1) // 2, 1)
    plot, grid = style.figure(rows, 2, size=(12, 3 * rows))
    panels = list(grid.flat)
    for axes, heat_map in zip(panels[further:], maps, strict=False):
        _draw(axes, heat_map)
    for axes in panels[further + len(maps) :]:
        axes.remove()
    return plot, panels[:further]


def _draw(axes: Axes, heat_map: HeatMap) -> None:
    norm = (Normalize if heat_map.quantity.limits else LogNorm)(*heat_map.limits)
    values, count = heat_map.values.clip(*heat_map.limits), len(heat_map.layers)
    edges = [*heat_map.steps, heat_map.steps[-1] + (np.diff(heat_map.steps).tolist() or [1])[-1]]
    mesh = axes.pcolormesh(edges, np.arange(count + 1) - 0.5, values, norm=norm, rasterized=True)
    ticks = range(0, count, (count - 1) // _MOST_NAMES + 1)
    axes.set_yticks(ticks, [style.literal(shortened(heat_map.layers[tick], 26)) for tick in ticks])
    axes.set(title=heat_map.quantity.title, xlabel="Step", ylim=(count - 0.5, -0.5))
    axes.grid(False)
    axes.figure.colorbar(mesh, label="Degrees" if heat_map.quantity.field.endswith("angle") else "")

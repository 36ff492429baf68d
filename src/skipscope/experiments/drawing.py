"""The lines, bands and legends that the experiments' figures share."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from skipscope.report.style import FAMILY_COLOURS, FAMILY_LABELS, INK


def family_style(family: str) -> dict[str, Any]:
    return {"color": FAMILY_COLOURS[family], "label": FAMILY_LABELS[family]}


def band(axes: Axes, x: ArrayLike, runs: np.ndarray, *, geometric: bool = False, **line: Any) -> None:
    """The mean over the first axis of `runs`, in a band of one standard deviation."""
    values = np.log(runs.clip(1e-300)) if geometric else runs
    mean, std = values.mean(0), values.std(0, ddof=min(1, len(runs) - 1))
    curves = np.array([mean - std, mean, mean + std])
    low, middle, high = np.exp(curves) if geometric else curves
    line = {"linewidth": 2, "markersize": 4} | line
    (drawn,) = axes.plot(x, middle, **line)
    shade(axes, x, low, high, drawn.get_color())


def shade(axes: Axes, x: ArrayLike, low: np.ndarray, high: np.ndarray, colour: Any) -> None:
    axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)


def panel_legend(axes: Axes, *keys: dict[str, Any], **options: Any) -> None:
    """The labelled lines, and then `keys` to the kinds of line, in black."""
    handles = [*axes.get_legend_handles_labels()[0], *(Line2D([], [], color=INK, **key) for key in keys)]
    axes.legend(handles=handles, frameon=False, fontsize=9, **options)

"""Axes, marks and legends that the plots over depth and those of a trial share."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from skipscope.report import style
from skipscope.report.curves import Network
from skipscope.report.format import power_of_ten, shortened

SMALL_ANGLE = 0.1
"""In degrees. A single network's angle goes on a logarithmic axis if it falls under this."""

MOST_MARKERS = 30  # on one curve; more would hide the line


def degree_axis(axes: Axes, angles: np.ndarray | None = None) -> None:
    """Linear, unless some of `angles`, in degrees, are too small to see."""
    angles = np.array([]) if angles is None else angles
    if ((angles > 0) & (angles < SMALL_ANGLE)).any():
        axes.set_yscale("log")
        axes.set_ylim(max(angles[angles > 0].min() / 5, 1e-16), 180)
        axes.minorticks_off()
    else:
        axes.set_ylim(0, max(95, axes.get_ylim()[1]))
        axes.yaxis.set_major_locator(MaxNLocator(7, steps=[1.5, 3, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda angle, _: f"{angle:g}°".replace("e-0", "e-")))


def decade_axis(axes: Axes) -> None:
    """Logarithms on a linear axis, because predicted scales go past the range of a float."""
    low, high = axes.get_ylim()
    margin = max(0, 1.1 - (high - low) / 2)
    axes.set_ylim(low - margin, high + margin)
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda power, _: power_of_ten(round(power))))


def depth_axis(axes: Axes, title: str, drawn: Sequence[Network]) -> None:
    axes.set_xlim(0, max(len(network.ends) for network in drawn) * 1.01 + 0.05)
    if len(drawn) > 1:
        set_title(axes, title, "Depth, in layers or residual sums")
        whole_ticks(axes)
    else:
        set_title(axes, title, "Depth, by module name")
        rows = [drawn[0].profile[i] for i in drawn[0].ends]
        whole_ticks(axes, ["input", *(row.block or row.name for row in rows)])


def legend(axes: Axes, columns: int = 3) -> None:
    """The legend of one panel, under the whole figure, where it hides no curve."""
    handles, labels = axes.get_legend_handles_labels()
    if handles:
        columns = math.ceil(len(handles) / math.ceil(len(handles) / columns))
        axes.figure.legend(
            handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=9
        )


def set_title(axes: Axes, title: str, x_label: str) -> None:
    axes.set_title(title, loc="left", color=style.INK, fontsize=10.5, fontweight="bold")
    axes.set_xlabel(x_label, color=style.MUTED, fontsize=9)


def whole_ticks(axes: Axes, names: Sequence[str] = ()) -> None:
    """As many on the x axis as its width has room for, with any `names` in place of 0, 1, 2 and so on."""
    spec = axes.get_subplotspec()
    inches = axes.figure.bbox.width / axes.figure.dpi / (spec.get_gridspec().ncols if spec else 1)
    axes.xaxis.set_major_locator(MaxNLocator(round(inches * 0.7), integer=True, min_n_ticks=1))
    if labels := dict(enumerate(style.literal(shortened(name, 16)) for name in names)):
        axes.xaxis.set_major_formatter(FuncFormatter(lambda at, _: labels.get(round(at), "")))


def mark_off_scale(axes: Axes, x: np.ndarray, y: np.ndarray, colour: str) -> None:
    """A triangle at the edge for each infinite height, as zero and overflow have on a logarithmic axis."""
    for infinity, edge, sign in ((-np.inf, 0.02, "v"), (np.inf, 0.98, "^")):
        off = x[y == infinity]
        axes.plot(
            off, [edge] * len(off), sign, color=colour, markersize=3, transform=axes.get_xaxis_transform()
        )

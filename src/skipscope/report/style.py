"""One style for every figure, applied without pyplot and without changing rcParams.

Colours are Okabe and Ito's, which readers with any common colour blindness can tell apart.
"""

import base64
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure

from skipscope._utils.files import atomic
from skipscope.errors import InputError
from skipscope.report.format import printable

FAMILY_COLOURS = {"plain": "#D55E00", "highway": "#009E73", "residual": "#0072B2", "residual-bn": "#CC79A7"}
FAMILY_LABELS = {
    "plain": "Plain",
    "highway": "Highway",
    "residual": "Residual",
    "residual-bn": "Residual with BN",
}
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
INK, MUTED, FAINT, GRID = "#1F2933", "#616E7C", "#B8C2CC", "#E4E7EB"


class Plot(Figure):
    """A figure that shows in a notebook although pyplot does not know it."""

    def _repr_png_(self) -> bytes:
        image = BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def figure(
    rows: int = 1, columns: int = 1, *, size: tuple[float, float] | None = None, **subplots: Any
) -> tuple[Figure, Any]:
    """Like `pyplot.subplots`, in this style. `size` is in inches."""
    plot = Plot(figsize=size or (0.8 + 4.6 * columns, 0.6 + 3.0 * rows), layout="constrained")
    FigureCanvasAgg(plot)
    axes = plot.subplots(rows, columns, **subplots)
    for panel in np.ravel(axes):
        _style(panel)
    return plot, axes


def _style(axes: Axes) -> None:
    axes.set_prop_cycle(color=COLOURS)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(MUTED)
    axes.tick_params(which="both", color=MUTED, labelcolor=INK, labelsize=9)
    axes.grid(color=GRID, linewidth=0.7)
    axes.set_axisbelow(True)


def log_ticks(axes: Axes, values: Sequence[int]) -> None:
    """A logarithmic x axis that is marked at `values` alone."""
    axes.set_xscale("log")
    axes.set_xticks(values, [f"{value:,}" for value in values])
    axes.set_xticks([], minor=True)


def darker(colour: str) -> str:
    """For a thin line that must show over a broad one of the same colour."""
    red, green, blue = (0.55 * part for part in to_rgb(colour))
    return to_hex((red, green, blue))


def literal(text: str) -> str:
    """A user's text as a label: matplotlib reads `$` as mathematics, and hides labels that start with `_`."""
    escaped = printable(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


@contextmanager
def any_script() -> Iterator[None]:
    """Draw without a warning for each letter of a user's names that the font lacks."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def save_figure(plot: Figure, path: str | os.PathLike[str]) -> None:
    """Write atomically, in the format that the suffix names."""
    if Path(path).suffix.lower()[1:] not in plot.canvas.get_supported_filetypes():
        raise InputError(f"Cannot tell an image format from the name {path}. End it in .png, .svg or .pdf.")
    with atomic(path) as scratch, any_script():
        plot.savefig(scratch, dpi=150)


def data_uri(plot: Figure) -> str:
    """The figure as a data URI. Its text stays text, so the browser draws names in any script."""
    image = BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "skipscope"}), any_script():
        plot.savefig(image, format="svg", dpi=160, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()

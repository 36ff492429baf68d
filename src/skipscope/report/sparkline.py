"""Curves over depth, one line of text each."""

import numpy as np

from skipscope.report.curves import ANGLE, Network, Quantity

BARS = "▁▂▃▄▅▆▇█"
ZERO, NOT_FINITE = "_", "!"
LEAST_DECADES = 3
"""The bars span at least this many powers of ten, so that a steady scale looks steady."""


def sparkline(network: Network, quantity: Quantity, width: int) -> str:
    """Angles run from 0° to 90°. Scales are logarithmic, and run over the curve's own range."""
    values = network.values(quantity)[network.ends]
    finite = values[np.isfinite(values)]
    if quantity is ANGLE or not finite.size:
        middle, span = 45.0, 90.0
    else:
        middle, span = (finite.max() + finite.min()) / 2, max(np.ptp(finite), LEAST_DECADES)
        middle += span / len(BARS) / 2 if span == LEAST_DECADES else 0  # off the edge between two bars
    shown = values[np.linspace(0.5, len(values) - 0.5, width).round(6).astype(int)]
    return "".join(_bar(0.5 + (value - middle) / span) for value in shown)


def _bar(height: float) -> str:
    if np.isfinite(height):
        return BARS[int(np.clip(height * len(BARS), 0, len(BARS) - 1))]
    return ZERO if height < 0 else NOT_FINITE


def column(network: Network, position: int, width: int) -> int:
    """The column of a sparkline in which the row at `position` is drawn."""
    stage, last = np.searchsorted(network.ends, position), len(network.ends) - 1
    return round(stage / max(last, 1) * (width - 1))

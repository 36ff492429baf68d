"""Curves over depth or over a trial's steps, one line of text each."""

import numpy as np

from skipscope.report.curves import ANGLE, Network, Quantity
from skipscope.results.records import Trial

BARS = "▁▂▃▄▅▆▇█"
ZERO, NOT_FINITE = "_", "!"
LEAST_DECADES = 3
"""The bars span at least this many powers of ten, so that a steady scale looks steady."""


def sparkline(network: Network, quantity: Quantity, width: int) -> str:
    """Angles run from 0° to 90°. Scales are logarithmic, and run over the curve's own range."""
    values = network.values(quantity)[network.ends]
    return angle_bars(values, width) if quantity is ANGLE else decade_bars(values, width)


def angle_bars(degrees: np.ndarray, width: int) -> str:
    return _bars(degrees, 45, 90, width)


def decade_bars(logarithms: np.ndarray, width: int) -> str:
    finite = logarithms[np.isfinite(logarithms)]
    if not finite.size:
        return _bars(logarithms, 0, 1, width)
    middle, span = (finite.max() + finite.min()) / 2, max(np.ptp(finite), LEAST_DECADES)
    middle += span / len(BARS) / 2 if span == LEAST_DECADES else 0  # off the edge between two bars
    return _bars(logarithms, middle, span, width)


def loss_bars(trial: Trial, width: int) -> str:
    """From zero to a little over the first loss or the constant guess's, so that noise looks small."""
    start = [each for each in (trial.losses[0], *trial.constant_losses[:1]) if np.isfinite(each)]
    low = min([0.0, *filter(np.isfinite, trial.losses), *start])
    span = (max(start, default=0.0) - low) * len(BARS) / (len(BARS) - 1.5)
    return _bars(np.array(trial.losses), low + span / 2, span or 1.0, width)


def _bars(values: np.ndarray, middle: float, span: float, width: int) -> str:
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

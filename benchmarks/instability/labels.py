"""The one rule that labels a run, from its losses alone.

The *start* is the median of the first 5 losses. The *smoothed* loss is the median of the last 25, the *best*
is its lowest value so far, and the *gain* is the start less the best. A run has *begun well* once its gain is
a quarter of its start. From then on it is in an *excursion* wherever the median of the 9 losses around a step
has given back a quarter of the gain, or the loss is not finite. Excursions less than 20 steps apart are one.

A run *fails* if its last loss is not finite, or if its smoothed loss ends with over half of the gain given
back, in an excursion of at least 30 steps. The *onset* is the first step of that last excursion, counted from
0. It must be step 60 or later, and at least 20 steps after the run had begun well.

A run is *healthy* if it has no excursion, and its smoothed loss ends a third or more below its start with at
most a tenth of the gain given back. Any other run has neither label, and is to be left out.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

EARLIEST_ONSET, CALM, LASTING = 60, 20, 30


def running_median(values, before, after):
    """The median around each step, with the first and last values repeated beyond the ends."""
    padded = np.pad(values, (before, after), mode="edge")
    return np.median(sliding_window_view(padded, before + 1 + after), axis=1)


class Curve:
    """A run's losses, in the terms of the rule."""

    def __init__(self, losses):
        self.losses = np.where(np.isfinite(losses), losses, np.inf)
        self.start = np.median(self.losses[:5])
        self.smoothed = running_median(self.losses, 24, 0)
        self.best = np.minimum.accumulate(self.smoothed)
        self.gain = self.start - self.best
        self.begun_well = self.gain >= abs(self.start) / 4

    def ends_above(self, share):
        """Whether the smoothed loss ends with more than this share of the gain given back."""
        return self.smoothed[-1] > self.best[-1] + share * self.gain[-1]

    def excursions(self):
        """The first step of each excursion."""
        high = running_median(self.losses, 4, 4) > self.best + self.gain / 4
        steps = np.flatnonzero(high & self.begun_well | np.isinf(self.losses))
        return steps[np.diff(steps, prepend=-CALM) >= CALM].tolist()


def onset(losses):
    """The step from which the loss shows the failure of a run that began well, or None for any other run."""
    if len(losses) <= EARLIEST_ONSET:
        return None
    curve = Curve(losses)
    step = max(curve.excursions(), default=0)
    if step < EARLIEST_ONSET or not curve.begun_well[step - CALM]:
        return None
    stays_high = curve.ends_above(1 / 2) and len(losses) - step >= LASTING
    return step if stays_high or np.isinf(curve.losses[-1]) else None


def is_healthy(losses):
    """Whether a run ends near its best and far below its start, with no excursion on the way."""
    if len(losses) <= EARLIEST_ONSET:
        return False
    curve = Curve(losses)
    far_below = curve.smoothed[-1] <= curve.start - abs(curve.start) / 3
    return bool(far_below and not curve.ends_above(1 / 10) and not curve.excursions())

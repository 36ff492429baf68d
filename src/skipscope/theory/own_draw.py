"""Marks the approximate rows of a prediction that the model's own weights contradict.

The pass that records the operations shows those angles at little cost. No predicted number depends on them.
"""

from dataclasses import replace
from math import degrees

from torch import Tensor

from skipscope.capture import LazyTensor
from skipscope.graph import Graph, Value
from skipscope.report.format import in_sentence
from skipscope.results import Profile
from skipscope.results.records import Layer
from skipscope.theory.agreement import TOLERANCE
from skipscope.theory.row_statistics import mean_angle


class OwnDraw:
    """An observer of the pass."""

    def __init__(self) -> None:
        self._angles: dict[Value, float] = {}

    def __call__(self, value: Value, tensor: Tensor) -> None:
        if value.batch and tensor.numel() and not (isinstance(tensor, LazyTensor) or tensor.is_meta):
            self._angles[value] = mean_angle(tensor.detach().to_dense(), value)

    def marked(self, profile: Profile, graph: Graph) -> Profile:
        angles = {node.name: self._angles.get(node.outputs[0]) for node in graph.rows}
        if not (off := [row.name for row in profile if _contradicts(angles[row.name], row)]):
            return profile
        more = f" and {len(off) - 1} more" if off[1:] else ""
        note = (
            f"With the model's own weights, the angle at {in_sentence(off[0])}{more} lies outside the band, "
            f"and over {degrees(TOLERANCE):.0f}° from the prediction. Trust the measurement there."
        )
        rows = (replace(row, source="unreliable") if row.name in off else row for row in profile)
        return replace(profile, layers=tuple(rows), notes=(*profile.notes, note))


def _contradicts(angle: float | None, row: Layer) -> bool:
    if angle is None or row.source not in ("approximate", "resumed"):
        return False
    assert row.angle_low is not None and row.angle_high is not None
    return abs(angle - row.angle) > TOLERANCE and not row.angle_low <= angle <= row.angle_high

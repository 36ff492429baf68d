"""Compares predicted rows with measured ones as they are made, to find where the two part."""

from dataclasses import replace
from math import degrees, nan, radians

from skipscope.graph import Graph, Node
from skipscope.report.format import in_sentence
from skipscope.results import Profile
from skipscope.results.records import Layer
from skipscope.theory.context import Context

TOLERANCE = radians(6)
"""No predicted angle that is further from the measured one is given without a mark."""
_MARGIN = radians(10)
"""The theory fails at a row whose measured angle lies this far outside the band, which is a rough guide."""
_PARTED = 12
"""The theory is given up once it has failed on so many more rows than it has held on since."""
_MOST_NAMED = 3


class Agreement:
    """A few rows that are off, such as a narrow side branch, do not condemn the rows that follow."""

    def __init__(self, graph: Graph, context: Context, measured: Profile):
        self.graph, self.context, self.measured = graph, context, measured
        self._off: dict[str, Layer] = {}
        self._start: Layer | None = None
        self._excess = self._failures = 0
        """How many more rows have been off than not since `_start`; the same of those with no excuse."""

    def watch(self, node: Node, row: Layer) -> None:
        if row.source == "measured" or self.parted:
            return
        if abs(row.angle - self.measured[row.name].angle) > TOLERANCE:
            self._off[row.name], self._start = row, self._start or row
            self._excess += 1
            self._failures += not self._excuse(node, row)
        else:
            self._excess, self._failures = max(0, self._excess - 1), max(0, self._failures - 1)
            self._start = self._start if self._excess else None

    @property
    def parted(self) -> bool:
        return self._failures >= _PARTED

    def marked(self, profile: Profile) -> Profile:
        """The profile with its marks, and with a row for each measured one.

        Before `unreliable_from`, a row that is off gives way to the measured one. Rows that the theory did
        not reach hold NaN.
        """
        names, notes = [row.name for row in profile], list(profile.notes)
        end = names.index(profile.unreliable_from) if profile.unreliable_from else len(names)
        for_good = self._excess >= _PARTED or names[-1] in self._off
        if self._start and for_good and names.index(self._start.name) < end:
            end = names.index(self._start.name)
            notes.append(self._parting(self._start))
        if off := [name for name in names[:end] if name in self._off]:
            more = f" and {len(off) - _MOST_NAMED} more" if len(off) > _MOST_NAMED else ""
            notes.append(
                f"Theory is over {degrees(TOLERANCE):.0f}° from the measurement at "
                f"{', '.join(map(in_sentence, off[:_MOST_NAMED]))}{more}, but agrees again later. Such rows "
                "have no prediction."
            )
        rows = [
            self.measured_row(row.name) if row.source == "measured" or row.name in off else row
            for row in profile
        ]
        if skipped := [_without_numbers(row) for row in self.measured.layers[len(rows) :]]:
            notes.append(f"Theory stops before {in_sentence(skipped[0].name)}, and so predicts no gradients.")
        start = self.measured[end].name if end < len(self.measured) else None
        return replace(profile, layers=(*rows, *skipped), notes=tuple(notes), unreliable_from=start)

    def _parting(self, row: Layer) -> str:
        node = next(node for node in self.graph.rows if node.name == row.name)
        excuse = "" if self._failures else self._excuse(node, row)
        return (
            f"Theory parts from the measurement at {in_sentence(row.name)}, with an angle of "
            f"{degrees(row.angle):.0f}° for {degrees(self.measured[row.name].angle):.0f}°. {excuse}"
            "Trust the measurement from there on."
        )

    def measured_row(self, name: str) -> Layer:
        row = self.measured[name]
        return replace(
            _without_numbers(row), source="measured", angle=row.angle, rms=row.rms, grad_rms=row.grad_rms
        )

    def _excuse(self, node: Node, row: Layer) -> str:
        """Why a row that is off shows no failure of the theory. Empty if it does."""
        angle = self.measured[row.name].angle
        pairs, count = self.graph.pair_angles.get(node), self.context.inputs
        if pairs is not None and count < len(pairs) and node.outputs[0].batch:
            own = self.context.followed(self.context.followed(pairs).T)
            angle = float(own.sum() - own.trace()) / (count * (count - 1))
            if abs(row.angle - angle) <= TOLERANCE:
                return "The inputs that it follows are not typical there. "
        assert row.angle_low is not None and row.angle_high is not None
        if row.angle_low - _MARGIN <= angle <= row.angle_high + _MARGIN:
            return "At these widths, single seeds can differ as much. "
        return ""


def _without_numbers(row: Layer) -> Layer:
    return Layer(
        name=row.name,
        angle=nan,
        rms=nan,
        grad_rms=nan,
        op=row.op,
        block=row.block,
        shape=row.shape,
        trunk=row.trunk,
        source="approximate",
    )

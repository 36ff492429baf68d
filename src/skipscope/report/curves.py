"""Which rows make a curve over depth, and the values along it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from skipscope.graph.layers import WEIGHT_OPS
from skipscope.report.format import degrees, magnitude, verdict_name
from skipscope.results.records import Finding, Layer, Trial
from skipscope.results.reports import Comparison, Diagnosis, Profile, Repair, Result

INPUT_RESHAPES = ("identity", "flatten", "view", "reshape")
"""As the first row, one of these is still the input."""
FEW_STAGES = 4
"""With fewer stages than this, a curve goes through every row of the trunk."""
LONG_SKIP = 40
"""A skip over more rows than this, and over a quarter of the network, has its inside drawn."""


def stage_ends(layers: Sequence[Layer]) -> list[int]:
    """The positions of the rows that a curve goes through.

    A stage ends where the whole signal enters the next weight layer or branch. A curve through every row
    would zigzag between branch and trunk, and between a normalisation and the activation after it.
    """
    last = len(layers) - 1
    trunk = [i for i, layer in enumerate(layers) if layer.trunk or i == last]
    ends = [i for i in trunk if i == last or not layers[i + 1].trunk or layers[i + 1].op in WEIGHT_OPS]
    ends = [i for i in ends if i == last or i > 0 or layers[i].op not in INPUT_RESHAPES]
    ends += _last_block_end(layers)
    for start, stop in pairwise([-1, *trunk]):
        if stop - start > max(LONG_SKIP, len(layers) / 4):
            ends += _ends_inside(layers, range(start + 1, stop))
    return sorted(set(ends) if len(set(ends)) >= FEW_STAGES else {*ends, *trunk})


def _last_block_end(layers: Sequence[Layer]) -> list[int]:
    """The last residual block is followed by no branch, but belongs with the blocks before it."""
    block = next((layer.block for layer in reversed(layers) if not layer.trunk), "")
    return [i for i, layer in enumerate(layers) if block and layer.block == block and layer.trunk][-1:]


def _ends_inside(layers: Sequence[Layer], rows: range) -> list[int]:
    """Under a skip as long as a U-Net's no row is on the trunk, so sums or layers end the stages."""
    joins = [i for i in rows if layers[i].op in ("add", "cat")]
    return joins if len(joins) >= FEW_STAGES else [i for i in rows if layers[i + 1].op in WEIGHT_OPS]


def _log10(value: float, logarithm: float | None = None) -> float:
    if logarithm is not None:
        return logarithm
    return -math.inf if value == 0 else math.log10(abs(value))


@dataclass(frozen=True)
class Quantity:
    """One of the three things that are both measured and predicted."""

    name: str
    title: str
    of: Callable[[Layer], float]
    """Its height in a plot: degrees, or a logarithm to base ten."""
    text: Callable[[Layer], str]


def _scale(layer: Layer) -> float:
    return _log10(layer.rms, layer.log10_rms)


def _gradient(layer: Layer) -> float:
    return _log10(layer.grad_rms, layer.log10_grad_rms)


ANGLE = Quantity(
    "angle", "Angle between inputs", lambda row: math.degrees(row.angle), lambda row: degrees(row.angle)
)
SCALE = Quantity("scale", "Activation scale (rms)", _scale, lambda row: magnitude(_scale(row)))
GRADIENT = Quantity("gradient", "Gradient scale (rms)", _gradient, lambda row: magnitude(_gradient(row)))
QUANTITIES = (ANGLE, SCALE, GRADIENT)

MARKS = {"exact": "", "approximate": "≈", "resumed": "↻", "unreliable": "?"}


@dataclass(frozen=True)
class Network:
    """One network as it is drawn: its rows, what is predicted of each, and what was found."""

    label: str
    profile: Profile
    """The measurement where there is one, and otherwise the prediction."""
    prediction: Profile | None = None
    verdict: str | None = None
    """Its name, for a diagnosis."""
    findings: tuple[Finding, ...] = ()
    trials: tuple[Trial, ...] = ()
    """That of the user's own set-up, and then those of the remedies."""

    @classmethod
    def of(cls, result: Diagnosis | Profile, label: str = "") -> "Network":
        if isinstance(result, Profile):
            return cls(label or result.model, result, result if result.predicted else None)
        label = label or result.measured.model
        trials = tuple(each for each in (result.trial, *result.remedy_trials) if each and each.losses)
        return cls(
            label, result.measured, result.predicted, verdict_name(result.verdict), result.findings, trials
        )

    @cached_property
    def ends(self) -> list[int]:
        return stage_ends(self.profile.layers)

    @cached_property
    def depths(self) -> np.ndarray:
        """Each row's position on the depth axis. Stages end at whole numbers, and the input is at 0."""
        return np.interp(range(len(self.profile)), [-1, *self.ends], range(len(self.ends) + 1))

    @cached_property
    def positions(self) -> dict[str, int]:
        return {layer.name: i for i, layer in enumerate(self.profile)}

    @cached_property
    def predicted(self) -> list[Layer | None]:
        """The predicted row beside each row. A row that theory only copied from measurement has none."""
        rows = {row.name: row for row in self.prediction or () if row.source != "measured"}
        return [rows.get(layer.name) for layer in self.profile]

    @cached_property
    def end_of_theory(self) -> float:
        """The position from which the theory's assumptions do not hold."""
        start = self.prediction.unreliable_from if self.prediction else None
        return math.inf if start is None else self.positions.get(start, 0)

    @cached_property
    def reliability(self) -> list[str | None]:
        """For each row, the key in `MARKS` that says how far its prediction holds."""
        return [
            None if row is None else "unreliable" if i >= self.end_of_theory else row.source
            for i, row in enumerate(self.predicted)
        ]

    def reliability_of(self, quantity: Quantity, position: int) -> str | None:
        """A gradient comes back through all later rows, so it holds only as far as the last of them does."""
        if quantity is ANGLE or self.reliability[position] is None:
            return self.reliability[position]
        return self._least_reliability if quantity is GRADIENT else self._reliability_of_scales[position]

    @cached_property
    def _least_reliability(self) -> str:
        return max(filter(None, self._reliability_of_scales), key=list(MARKS).index)

    @cached_property
    def _reliability_of_scales(self) -> list[str | None]:
        """An unreliable angle says little of a scale."""
        marks = enumerate(self.reliability)
        return [
            "approximate" if mark == "unreliable" and i < self.end_of_theory else mark for i, mark in marks
        ]

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity != "note"]

    @property
    def located_faults(self) -> list[Finding]:
        """Those that lie at a row, and not in the loss, the data or the optimiser."""
        return [each for each in self.faults if each.subject == "network" and each.layer in self.positions]

    @property
    def first_fault(self) -> int | None:
        """The position of the row that the first of them names."""
        return self.positions[self.located_faults[0].layer] if self.located_faults else None

    @cached_property
    def updates(self) -> dict[str, float]:
        """For each layer, the largest relative change of its weights in the trial.

        Biases count only where nothing else was trained, since many start at zero.
        """
        changes = self.trials[0].updates if self.trials else {}
        weights = {name: size for name, size in changes.items() if "bias" not in name.rpartition(".")[2]}
        layers: dict[str, list[float]] = {}
        for name, size in (weights or changes).items():
            layers.setdefault(name.rpartition(".")[0] or name, []).append(size)
        return {name: float(np.max(sizes)) for name, sizes in layers.items()}

    @cached_property
    def trial_angles(self) -> np.ndarray:
        """`[rows, 2]`: the angle before and after the trial. NaN off the trunk and after an overflow."""
        angles = self.trials[0].angles if self.trials else {}
        return np.array([angles.get(row.name, (math.nan, math.nan)) for row in self.profile])

    @property
    def trial_ends(self) -> list[int]:
        """The ends of stages that the trial followed."""
        return [i for i in self.ends if self.trials and self.profile[i].name in self.trials[0].angles]

    @cached_property
    def first_overflow(self) -> int | None:
        return next((i for i, layer in enumerate(self.profile) if not layer.finite), None)

    def values(self, quantity: Quantity) -> np.ndarray:
        return np.array([quantity.of(layer) for layer in self.profile])

    @property
    def headline(self) -> list[tuple[str, Quantity, int]]:
        """The three figures that sum a network up, each at the end of its pass."""
        return [
            ("Output angle", ANGLE, -1),
            ("Output scale", SCALE, -1),
            ("First gradient", GRADIENT, self.ends[0]),
        ]

    @property
    def headline_reliability(self) -> list[str | None]:
        shown = [(quantity, at) for _, quantity, at in self.headline if self.predicted_text(quantity, at)]
        return [self.reliability_of(*each) for each in shown]

    def text(self, quantity: Quantity, position: int) -> str:
        if self.profile.predicted:
            return self.predicted_text(quantity, position) or "-"
        layer = self.profile[position]
        overflowed = self.first_overflow is not None and math.isnan(quantity.of(layer))
        return "overflow" if overflowed or not layer.finite else quantity.text(layer)

    def predicted_text(self, quantity: Quantity, position: int) -> str:
        row, reliability = self.predicted[position], self.reliability_of(quantity, position)
        if row is None or reliability is None or math.isnan(quantity.of(row)):
            return ""
        return MARKS[reliability] + quantity.text(row)


def tried(result: Result) -> dict[int, Network]:
    """Those of a result's networks that have a trial, by position."""
    found = {index: network for index, network in enumerate(networks(result)) if network.trials}
    if isinstance(result, Repair) and len(found) > 1:
        found[0] = replace(found[0], trials=found[0].trials[:1])  # its remedy is the repair itself
    return found


def networks(result: Result) -> list[Network]:
    """The networks that a result shows."""
    if isinstance(result, Comparison):
        numbered = enumerate(result.diagnoses, 1)
        return [Network.of(each, each.measured.model or f"Model {i}") for i, each in numbered]
    if isinstance(result, Repair):
        if not result.changes:
            return [Network.of(result.after, "Unchanged")]
        after = "After" if result.applied else "As planned"
        return [Network.of(result.before, "Before"), Network.of(result.after, after)]
    assert isinstance(result, Diagnosis | Profile)
    return [Network.of(result)]

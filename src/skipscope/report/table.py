"""The page's table of rows, grouped by block."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from skipscope.report.curves import ANGLE, QUANTITIES, Network, Quantity
from skipscope.report.format import degrees, number, percent
from skipscope.results.records import Layer

OPEN_UP_TO = 60
"""With more rows than this, blocks start folded unless a finding names one of their rows."""

KEY = {
    "approximate": "follows an approximate rule.",
    "resumed": "was resumed from measurement, after an operator with no rule.",
    "unreliable": "is unreliable, since the theory does not hold there, or seeds or the measurement differ.",
}

FIELDS: dict[str, tuple[str, str, Callable[[float | None], str]]] = {
    "angle_std": ("Spread", "The standard deviation of the angle over pairs of inputs", degrees),
    "angle_within": ("Within class", "The mean angle between inputs of one class", degrees),
    "angle_between": ("Between classes", "The mean angle between inputs of different classes", degrees),
    "token_angle": ("Between tokens", "The mean angle between the tokens of one sequence", degrees),
    "channel_mean": ("Channel mean", "The root mean square of the channels' means", number),
    "channel_var": ("Channel variance", "The mean of the channels' variances", number),
    "effective_rank": ("Effective rank", "How many directions the batch spreads over", number),
    "dead": ("Dead", "The fraction of channels that no input switches on", percent),
    "saturated": ("Saturated", "The fraction of values on an activation's flat ends", percent),
    "gate": ("Gate open", "The mean value of a gate", percent),
}


@dataclass(frozen=True)
class ReportColumn:
    title: str
    meaning: str
    cells: list[str]
    predicted: bool = False


@dataclass(frozen=True)
class RowGroup:
    """Consecutive rows of one block. Rows outside any block, and a block of one row, have no name."""

    name: str
    positions: list[int]
    severity: str
    open: bool


def columns(network: Network) -> list[ReportColumn]:
    """Each prediction beside its measurement, then the other fields. Empty columns are left out."""
    rows, found = network.profile.layers, []
    for quantity in QUANTITIES:
        if not network.profile.predicted:
            cells = [network.text(quantity, i) for i in range(len(rows))]
            found.append(ReportColumn(quantity.name.title(), quantity.title, cells))
        found.append(_predicted(network, quantity))
        if quantity is ANGLE:
            cells = [_at_real_width(row) for row in network.predicted]
            meaning = "The predicted median angle at the real widths, and the band that holds 90% of seeds"
            found.append(ReportColumn("At this width", meaning, cells, predicted=True))
    for field, (title, meaning, text) in FIELDS.items():
        cells = [text(getattr(row, field)) if row.finite else "" for row in rows]
        found.append(ReportColumn(title, meaning, cells, predicted=network.profile.predicted))
    return [column for column in found if any(column.cells)]


def _predicted(network: Network, quantity: Quantity) -> ReportColumn:
    cells = [network.predicted_text(quantity, i) for i in range(len(network.profile))]
    if any(cells) or network.profile.predicted:
        cells = [cell if row else "measured" for cell, row in zip(cells, network.predicted, strict=True)]
    meaning = f"{quantity.title}, predicted at infinite width"
    return ReportColumn(f"Predicted {quantity.name}", meaning, cells, predicted=True)


def _at_real_width(row: Layer | None) -> str:
    if row is None or row.finite_angle is None:
        return ""
    band = f" ({degrees(row.angle_low)} to {degrees(row.angle_high)})"
    return degrees(row.finite_angle) + ("" if row.angle_low is None else band)


def severities(network: Network) -> dict[int, str]:
    """The severity of the leading fault at each row that has one."""
    return {network.positions[fault.layer]: fault.severity for fault in reversed(network.located_faults)}


def blocks(network: Network) -> list[RowGroup]:
    rows, faulty, found = network.profile.layers, severities(network), []
    for name, group in groupby(range(len(rows)), key=lambda i: rows[i].block):
        positions = list(group)
        severity = max((faulty.get(i, "") for i in positions), key=["", "at_risk", "failing"].index)
        opened = bool(severity) or len(rows) <= OPEN_UP_TO
        found.append(RowGroup(name if len(positions) > 1 else "", positions, severity, opened))
    return found

"""What a check reports."""

from typing import Literal, NamedTuple

from skipscope.records import Layer

Severity = Literal["note", "at_risk", "failing"]
REPAIR = "skipscope.repair(model, inputs)"


class Fault(NamedTuple):
    """A check's finding, at the first layer that it concerns."""

    severity: Severity
    row: Layer
    message: str
    remedy: str

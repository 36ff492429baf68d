"""Results, drawn as text, plots and HTML."""

from skipscope.report.results import (
    Comparison,
    Diagnosis,
    LearningRate,
    Profile,
    Repair,
    SeedRisk,
    WatchReport,
)
from skipscope.report.serialization import load_report

__all__ = [
    "Comparison",
    "Diagnosis",
    "LearningRate",
    "Profile",
    "Repair",
    "SeedRisk",
    "WatchReport",
    "load_report",
]

"""What the analyses return."""

from skipscope.results.reports import (
    Comparison,
    Diagnosis,
    LearningRate,
    Profile,
    Repair,
    SeedRisk,
    WatchReport,
    load_report,
)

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

"""Findings and the verdict."""

from skipscope.diagnosis.diagnose import diagnose, examine
from skipscope.diagnosis.seed_risk import seed_risk

__all__ = ["diagnose", "examine", "seed_risk"]

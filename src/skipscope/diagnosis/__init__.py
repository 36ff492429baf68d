"""Findings, the verdict, and the repair that a new diagnosis confirms."""

from skipscope.diagnosis.diagnose import diagnose
from skipscope.diagnosis.find_lr import find_lr
from skipscope.diagnosis.repair import repair
from skipscope.diagnosis.seed_risk import seed_risk

__all__ = ["diagnose", "find_lr", "repair", "seed_risk"]

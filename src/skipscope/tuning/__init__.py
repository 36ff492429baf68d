"""Searches for better weights and rates, which diagnoses confirm."""

from skipscope.tuning.find_lr import find_lr
from skipscope.tuning.repair import repair
from skipscope.tuning.seed_risk import seed_risk

__all__ = ["find_lr", "repair", "seed_risk"]

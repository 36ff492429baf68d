"""Collectors find facts, rules find faults in them, and one judge gives the verdict."""

from skipscope.diagnosis.diagnose import diagnose

__all__ = ["diagnose"]

"""Plans, applies and confirms new weights for a network that would not train."""

from skipscope.repairing.repair import repair

__all__ = ["repair"]

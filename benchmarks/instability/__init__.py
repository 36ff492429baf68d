"""Runs that begin well and later fail, and healthy runs that resemble them, for scoring early warnings.

A run's label comes from its losses, by the rule in `labels`. Another CPU may give other curves, so compute
the labels after training. The `unseen` half is for scoring only: do not read it or tune on it.
"""

import importlib

from benchmarks.instability.labels import is_healthy, onset
from benchmarks.instability.training import History, Run

__all__ = ["HALVES", "History", "Run", "is_healthy", "onset", "runs"]

HALVES = ("tuning", "unseen")


def runs(half):
    """The half's runs by name."""
    if half not in HALVES:
        raise ValueError(f"There is no half {half!r}. Choose one of {', '.join(HALVES)}.")
    modules = ("tuning", "development") if half == "tuning" else (half,)
    found = {module: importlib.import_module(f"{__name__}.{module}").RUNS for module in modules}
    return {f"{module}.{name}": run for module, each in found.items() for name, run in each.items()}

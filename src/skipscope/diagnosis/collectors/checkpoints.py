"""The facts about what a script has loaded. `watching` collects them, and has each judged as it comes."""

from typing import NamedTuple

from skipscope.graph.nodes import Line


class PartialLoad(NamedTuple):
    """A load has left some parameters as they were, and the model is now in use."""

    line: Line | None
    given: int
    used: int
    """Both count the checkpoint's keys."""
    is_flat: bool
    """It holds only tensors, and no state of a whole model under one key."""
    missing: tuple[str, ...]
    """The parameters that no later load has filled either."""
    renamed: tuple[tuple[str, str], ...]
    """Some of those, each with an unused key of the same shape and nearly the same name."""


class ChangedSinceLoad(NamedTuple):
    """A sample of the weight matrices that were loaded, at the model's first use."""

    line: Line | None
    sampled: int
    unrelated: tuple[str, ...]
    """Those that no longer resemble what was loaded."""


class ResumedRate(NamedTuple):
    """The first rate that a scheduler has set since its optimiser's state was loaded."""

    line: Line | None
    saved: float
    now: float
    is_restarted: bool
    """At the first step the scheduler was at its beginning, which has another rate than the saved one."""
    by_formula: float | None
    """What the schedule should give now, where it has a closed form."""


class ReplacedOptimizer(NamedTuple):
    """State was loaded into one optimiser, but another, which has none, steps for the same weights."""

    loaded: Line | None
    built: Line | None

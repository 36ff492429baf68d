"""What an experiment finds: published claims, each beside what was measured."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import scipy.stats
from matplotlib.figure import Figure

Status = Literal["holds", "does not hold", "unclear", "not measured"]


@dataclass(frozen=True)
class Claim:
    published: str
    measured: str
    status: Status


@dataclass(frozen=True, kw_only=True)
class Outcome:
    figure: Figure
    claims: list[Claim]
    method: str
    """What was run, and where that falls short of the source."""


def comparison(published: str, larger: np.ndarray, smaller: np.ndarray, measured: str) -> Claim:
    """The claim that one figure exceeds another. `measured` is a format string for their two means."""
    return Claim(published, measured.format(larger.mean(), smaller.mean()), exceeds(larger, smaller))


def unclear_unless(converged: bool | np.bool_, claim: Claim) -> Claim:
    """A run that was cut short can bear a claim out, but cannot refute it."""
    return claim if converged or claim.status != "does not hold" else replace(claim, status="unclear")


def holds(condition: bool | np.bool_) -> Status:
    return "holds" if condition else "does not hold"


def exceeds(larger: np.ndarray, smaller: np.ndarray | float) -> Status:
    """Whether one figure exceeds another, by a one-sided t-test at 5% on their difference in each seed."""
    differences = np.asarray(larger - smaller)
    count = len(differences)
    margin = scipy.stats.t.ppf(0.95, count - 1) * differences.std(ddof=1) / np.sqrt(count)
    return holds(differences.mean() > 0) if abs(differences.mean()) > margin else "unclear"

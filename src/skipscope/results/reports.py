"""What the analyses return.

The renderers in `report` build on these classes and are slow to import, so they are looked up by name.
"""

import os
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar

from skipscope._utils.files import write_text
from skipscope.errors import InputError
from skipscope.results.records import Change, Finding, Layer, Sample, Trial, Verdict
from skipscope.results.schedule import warmup_then_decay
from skipscope.results.serialization import KINDS, dumps, read_result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

IMAGE_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
SUFFIXES = (".html", ".htm", ".json", ".txt", *IMAGE_SUFFIXES)


class MissingRow(InputError, KeyError):
    """No row of a profile has the name asked for."""

    def __str__(self) -> str:
        return self.args[0]


def report_suffix(path: str | os.PathLike[str], known: tuple[str, ...] = SUFFIXES) -> str:
    """The suffix of `path`, which must be that of a `known` format."""
    suffix = Path(path).suffix.lower()
    if suffix not in known:
        raise InputError(f"Cannot tell a format from the name {path}. End it in {', '.join(known)}.")
    return suffix


def _renderer(name: str) -> Any:
    return resolve_name(f"skipscope.report.{name}")


class Result:
    """What every result can do: print, show in a notebook, plot and save."""

    _kind: ClassVar[str]

    def __init_subclass__(cls, *, kind: str | None = None) -> None:
        """`kind` is its name in a stored report."""
        if kind:
            cls._kind, KINDS[kind] = kind, cls

    def summary(self, *, full: bool = False) -> str:
        """One screen of text, or with `full` as many lines as all the findings and notes take."""
        state = None if "rich.style" in sys.modules else random.getstate()  # importing it draws a number
        summary = _renderer("text:summary")
        if state:
            random.setstate(state)
        return summary(self, width=80, full=full).plain

    def plot(self) -> "Figure":
        """Angle, scale and gradient over depth, and any trial, as a matplotlib figure."""
        return _renderer("plots:overview")(self)

    def to_html(self) -> str:
        """The full report as one page that needs no network."""
        return _renderer("page:page")(self)

    def to_json(self) -> str:
        """Every field, as strict JSON that `load_report` reads back."""
        return dumps(self, self._kind)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the format that the suffix names: .html, .json, .txt, or .png, .svg, .pdf or .jpg."""
        suffix = report_suffix(path)
        if suffix in IMAGE_SUFFIXES:
            _renderer("style:save_figure")(self.plot(), path)
            return
        writers = {".json": self.to_json, ".txt": lambda: self.summary(full=True)}
        write_text(path, writers.get(suffix, self.to_html)() + "\n")

    def __repr__(self) -> str:
        return self.summary()

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        yield _renderer("text:summary")(self, width=options.max_width)

    def _repr_html_(self) -> str:
        return _renderer("page:notebook_view")(self)


@dataclass(frozen=True, kw_only=True, repr=False)
class Profile(Result, kind="profile"):
    """A row for each operation, in execution order. The last row is the model's output."""

    layers: tuple[Layer, ...]
    predicted: bool = False
    model: str = ""
    inputs: int = 0
    """How many inputs the batch held."""
    input_angle: float | None = None
    output: str = "output"
    """Which of the returned tensors was taken as the output, such as "output['logits']"."""
    loss: float | None = None
    notes: tuple[str, ...] = ()
    """What a reader must know to trust the rows: synthetic inputs, reduced work, operators with no rule."""
    unreliable_from: str | None = None
    """The first row at which the weights are not the independent draws that theory assumes or, in a
    diagnosis, from which theory parts from the measurement. Later rows may hold NaN."""

    def __post_init__(self) -> None:
        if not self.layers:
            raise InputError("A profile needs a row for the model's output")

    def __getitem__(self, key: str | int) -> Layer:
        """The row with this name, or at this position."""
        if not isinstance(key, str):
            return self.layers[key]
        if key not in self._by_name:
            nearest = ", ".join(map(repr, get_close_matches(key, self._by_name, cutoff=0)))
            raise MissingRow(f"No row is named {key!r}. The nearest names are {nearest}.")
        return self._by_name[key]

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    @cached_property
    def _by_name(self) -> dict[str, Layer]:
        return {layer.name: layer for layer in self.layers}


@dataclass(frozen=True, kw_only=True)
class SeedRisk:
    """How often a network fails when its weights are drawn afresh."""

    verdicts: tuple[Verdict | None, ...]
    """The verdict at each seed."""
    failing: float
    """The fraction of seeds that fail."""
    interval: tuple[float, float]
    """A 95% confidence interval for that fraction."""
    causes: dict[str, int] = field(default_factory=dict)
    """For each finding's code, the number of seeds that show it."""

    def __str__(self) -> str:
        low, high = self.interval
        causes = ", ".join(f"{code} in {seeds}" for code, seeds in self.causes.items())
        return (
            f"{self.verdicts.count('failing')} of {len(self.verdicts)} seeds fail "
            f"(95% interval {low:.0%} to {high:.0%}){': ' if causes else ''}{causes}."
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class Diagnosis(Result, kind="diagnosis"):
    """Whether a network will train, and where and why not."""

    verdict: Verdict | None
    """None if no fault was found, but the checks cannot tell that there is none. `unchecked` says why."""
    findings: tuple[Finding, ...]
    measured: Profile
    """For a model without weights, the predicted profile stands here too, with `predicted=True`."""
    predicted: Profile | None = None
    notes: tuple[str, ...] = ()
    seed_risk: SeedRisk | None = None
    trial: Trial | None = None
    """The short run of the user's optimiser, if one was given."""
    remedy_trials: tuple[Trial, ...] = ()
    """The same run with other rates or weights, which were tried if the set-up did not learn."""
    checked: tuple[str, ...] = ()
    """What was looked at, such as "the loss"."""
    unchecked: tuple[str, ...] = ()
    """A sentence for each thing that was not, with the way to have it checked."""

    def __getitem__(self, key: str | int) -> Layer:
        """The measured row with this name, or at this position."""
        return self.measured[key]

    def __contains__(self, name: object) -> bool:
        return name in self.measured


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison(Result, kind="comparison"):
    """Several networks side by side, each under the name in its `measured.model`."""

    diagnoses: tuple[Diagnosis, ...]

    def __post_init__(self) -> None:
        if not self.diagnoses:
            raise InputError("There is nothing to compare. Give one diagnosis or more.")


@dataclass(frozen=True, kw_only=True, repr=False)
class Repair(Result, kind="repair"):
    """What a repair changed, and the diagnoses on either side of it."""

    before: Diagnosis
    after: Diagnosis
    changes: tuple[Change, ...]
    applied: bool = True
    """False after a dry run, and where the weights were left as they were."""
    advice: tuple[str, ...] = ()
    """Why nothing was changed, or what new weights cannot fix."""
    lr: tuple[float, ...] | None = None
    """A rate for each parameter group, where the optimiser's own do not suit the weights that were kept."""


@dataclass(frozen=True, kw_only=True, repr=False)
class LearningRate(Result, kind="learning_rate"):
    """The advice for a run that warms up linearly to a peak rate, and then falls linearly to zero."""

    lr: float | None
    """The peak rate of the first parameter group that has a rate. None where no rate is advised."""
    low: float | None
    """With `high`, the range of peak rates that should do about as well."""
    high: float | None
    warmup: int
    """The number of steps before the peak."""
    steps: int
    """The length of the planned run."""
    group_lrs: tuple[float, ...]
    """The peak rate of each parameter group, in the ratios that the optimiser had."""
    reason: str
    range_test: tuple[tuple[float, float], ...] = ()
    """The rate and the loss at each step of a run in which the rate kept rising."""
    trials: tuple[Trial, ...] = ()
    """The short runs that were compared, from the lowest rate up."""
    diagnosis: Diagnosis | None = None
    """It is there if the set-up learns little or nothing at any rate."""
    model: str = ""
    notes: tuple[str, ...] = ()

    def schedule(self, step: int) -> float:
        """The fraction of the peak rate at a step, counted from 0, as `LambdaLR` takes it."""
        return warmup_then_decay(step, self.warmup, self.steps)

    def plot(self) -> "Figure":
        """The range test and the short runs, as a matplotlib figure."""
        return _renderer("rate_plots:overview")(self)


@dataclass(frozen=True, kw_only=True)
class WatchedModel:
    """The run of one model, or of several that are trained by one loss."""

    name: str
    """What the script calls it."""
    steps: int
    verdict: Verdict | None = None
    is_auxiliary: bool = False
    """It has no loss of its own, as an early stage of a pipeline, or no layers, as a learned temperature."""
    losses: tuple[tuple[int, float, float], ...]
    """For each stretch of steps: its first step, its mean loss and its highest."""
    validation_losses: tuple[tuple[int, float], ...] = ()
    """For each evaluation on held-out examples: the number of steps before it, and its mean loss."""
    loss_terms: tuple[tuple[str, tuple[tuple[int, float], ...]], ...] = ()
    """Each of the numbers that are added up to make the loss, with its value at some steps."""
    rates: tuple[tuple[int, float], ...] = ()
    """At some steps, the highest of the parameter groups' learning rates."""
    gradient_norms: tuple[tuple[int, float], ...] = ()
    """At some steps, the norm of all the gradients, before any clipping."""
    constant_loss: float | None = None
    """The loss of the best output that ignores the input."""
    objective: str | None = None
    """Its kind, such as "supervised" or "adversarial"."""
    is_progress_judged: bool = True
    """False where the loss's value does not show whether the run is getting better."""
    samples: tuple[Sample, ...] = ()
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True, kw_only=True, repr=False)
class WatchReport(Result, kind="watch"):
    """What has been seen of a training run."""

    verdict: Verdict | None
    """None while nothing has been found, but the set-up has not been checked."""
    findings: tuple[Finding, ...]
    models: tuple[WatchedModel, ...] = ()
    running: bool = False
    """The run had not ended when this was made."""
    checked: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    """A sentence for each thing that was not checked."""

    def plot(self) -> "Figure":
        """The losses, the rate, the gradient's norm and the heat maps, for the model with the most steps."""
        return _renderer("watch_plots:overview")(self)

    def to_html(self) -> str:
        """The full report as one page that needs no network."""
        return _renderer("watch_page:page")(self, notebook=False)

    def _repr_html_(self) -> str:
        return _renderer("watch_page:page")(self, notebook=True)


def load_report(
    path: str | os.PathLike[str],
) -> Profile | Diagnosis | Comparison | Repair | LearningRate | WatchReport:
    """Read what `.save("report.json")` or `--json` wrote."""
    return read_result(path)

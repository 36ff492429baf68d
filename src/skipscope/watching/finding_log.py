"""The findings about one model. Each cause is told once."""

import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal, get_args

from skipscope.diagnosis.collectors.loop import Recovery
from skipscope.diagnosis.coverage import what_was_ignored
from skipscope.diagnosis.facts import Facts
from skipscope.diagnosis.findings import finding_of
from skipscope.diagnosis.judge import (
    Judged,
    faults_in,
    in_a_run,
    is_mild_last_resort,
    regraded,
    stops_learning,
)
from skipscope.diagnosis.locator import Locator
from skipscope.errors import SkipscopeError, error_text, raise_if_from_signal
from skipscope.report.wording import worded_for
from skipscope.results.records import Finding, Severity
from skipscope.watching.announcer import Announcer

Source = Literal["loop", "start", "data", "run"]
"""From causes to effects: the loop's mistakes, the set-up's faults, the data's, and what came later."""
_LONGEST_FAULT = 400
"""Some errors of PyTorch fill pages."""


class FindingLog:
    def __init__(self, announcer: Announcer, ignored: Collection[str], model: str = "") -> None:
        self.ignored, self.locator = ignored, Locator(callers=())
        self._announcer, self.model = announcer, model
        self._found: dict[Source, dict[str, Finding]] = {source: {} for source in get_args(Source)}
        self.has_nan = False
        self._is_early = True
        """Many a sound run is slow at first. So a warning that names no cause is not yet told."""
        self._overruled: set[Severity] = set()
        """Those of the forecasts that the run has since outdated."""
        self._told: set[str] = set()
        self._warning: Judged | None = None
        """That of divergence, whose severity follows the run."""
        self._skipped: list[str] = []
        self._skipped_at_start: list[str] = []

    @property
    def findings(self) -> tuple[Finding, ...]:
        loop, start, data, later = map(self._reported, self._found)
        return in_a_run(loop, start, [*data, *later], self._overruled)

    def _reported(self, source: Source) -> list[Finding]:
        return [each for each in self._found[source].values() if each.code not in self.ignored]

    @property
    def unchecked(self) -> list[str]:
        codes = (code for found in self._found.values() for code in found)
        return [*self._skipped, *self._skipped_at_start, *what_was_ignored(codes, self.ignored)]

    def observe(self, source: Source, fact: object, step: int, *context: object) -> bool:
        """Have a new fact of the loop judged, if there is one. Returns whether it shows a fault."""
        found = [] if fact is None else list(faults_in(fact, *context))
        for judged in found:
            self.add(source, judged, Facts(*context), step)
        return bool(found)

    def add(self, source: Source, judged: Judged, facts: Facts, step: int) -> None:
        if judged.code not in self._found[source]:
            self._found[source][judged.code] = self._finding(judged, facts, step)
            self._tell()

    def warn(self, fact: object, step: int) -> bool:
        """As `observe`, for the signs of divergence. Only a run that began well can diverge."""
        judged = None if fact is None else next(faults_in(fact), None)
        if judged and self._warning is None and not self._has_early_fault:
            self._warning = judged
            self.add("run", judged, Facts(), step)
        return judged is not None

    def regrade(self, recovery: Callable[[], Recovery]) -> None:
        if self._warning and (now := regraded(self._warning, recovery())) is not self._warning:
            self._warning, found = now, self._found["run"]
            found[now.code] = self._finding(now, Facts(), found[now.code].step)

    def withdraw_warning(self, step: int, since: int = 0) -> None:
        """Something else has explained it, if it was given no earlier than at the step `since`."""
        if self._warning and (self._found["run"][self._warning.code].step or 0) >= since:
            code, self._warning = self._warning.code, None
            self._withdraw(self._found["run"].pop(code), step)

    def overrule_forecasts(self, step: int, *severities: Severity) -> None:
        """The run has learned after all, or the loop explains its start."""
        before = self.findings
        self._overruled.update(severities)
        standing = {each.code for each in self.findings}
        for each in (each for each in before if each.code not in standing):
            self._withdraw(each, step)

    @property
    def _has_early_fault(self) -> bool:
        early = in_a_run(self._reported("loop"), self._reported("start"), (), self._overruled)
        return any(map(stops_learning, early))

    def replace(self, source: Source, faults: Iterable[Judged], facts: Facts, step: int) -> None:
        """Those that were there keep their steps."""
        earlier = self._found[source]
        steps = {code: each.step for code, each in earlier.items()}
        self._found[source] = {
            each.code: self._finding(each, facts, steps.get(each.code, step)) for each in faults
        }
        for code in earlier.keys() - self._found[source].keys():
            self._withdraw(earlier[code], step)
        self._tell()

    def tell_all(self) -> None:
        """The run is past its first steps, or has ended."""
        self._is_early = False
        self._tell()

    def for_model(self, name: str) -> "FindingLog":
        return FindingLog(self._announcer, self.ignored, name)

    def begin_run(self, other: "FindingLog") -> None:
        """Take over what went wrong before any optimiser had stepped."""
        self._announcer.models += 1
        self.has_nan, other.has_nan = other.has_nan, False
        self._found["run"], other._found["run"] = other._found["run"], {}
        self._told, other._told = other._told, set()

    def skip(self, sentence: str) -> None:
        if sentence not in self._skipped:
            self._skipped.append(sentence)

    def replace_skipped(self, sentences: Iterable[str]) -> None:
        self._skipped_at_start = list(sentences)

    def fault(self, sentence: str, error: BaseException) -> None:
        """Record an error in the watcher itself."""
        sentence = textwrap.shorten(sentence, _LONGEST_FAULT)
        if sentence not in self._skipped:
            self._announcer.fault(sentence, error)
            self.skip(sentence)

    @contextmanager
    def guarded(self, failure: str) -> Iterator[None]:
        """One part's failure leaves the others running."""
        try:
            yield
        except Exception as error:
            raise_if_from_signal(error)
            self.fault(
                f"{failure}. {error if isinstance(error, SkipscopeError) else error_text(error) + '.'}", error
            )

    def _finding(self, judged: Judged, facts: Facts, step: int | None) -> Finding:
        with worded_for("watch"):
            return replace(finding_of(judged, facts, self.locator), step=step)

    def _withdraw(self, finding: Finding, step: int) -> None:
        if finding.code in self._told:
            self._told.remove(finding.code)
            self._announcer.withdrawn(finding.code, self.model, step)

    def _tell(self) -> None:
        for each in self.findings:
            if each.code not in self._told and not (self._is_early and is_mild_last_resort(each)):
                self._told.add(each.code)
                self._announcer.found(each, self.model)

"""The findings about one model. Each cause is told once."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal, get_args

from skipscope.diagnosis.fault import Severity
from skipscope.diagnosis.findings import MISTAKE_CODES, by_severity
from skipscope.errors import SkipscopeError, error_text, raise_if_from_signal
from skipscope.records import Finding
from skipscope.report.phrases import finding_heading

LOG = logging.getLogger("skipscope.watch")

Source = Literal["loop", "start", "run"]
"""From causes to effects: the loop's mistakes, the set-up's faults, and what went wrong later."""
_OVER = " The run has since recovered."


class FindingLog:
    def __init__(self, on_finding: Callable[[Finding], None]) -> None:
        self._on_finding = on_finding
        self._found: dict[Source, dict[str, Finding]] = {source: {} for source in get_args(Source)}
        self._told: dict[str, Finding] = {}
        self._skipped: list[str] = []
        self._skipped_at_start: list[str] = []

    @property
    def findings(self) -> tuple[Finding, ...]:
        """A mistake in the loop explains whatever was only forecast."""
        loop, start, run = self._found.values()
        kept = [each for each in start.values() if not loop or each.code in MISTAKE_CODES]
        unique: dict[str, Finding] = {}
        for each in (*loop.values(), *(run.get(each.code, each) for each in kept), *run.values()):
            unique.setdefault(each.code, each)
        return by_severity(unique.values())

    @property
    def unchecked(self) -> list[str]:
        return self._skipped + self._skipped_at_start

    @property
    def has_early_fault(self) -> bool:
        return any(
            each.severity != "note"
            for source in ("loop", "start")
            for each in self._found[source].values()
            if each.code != "eval_mismatch"
        )

    def grade(self, code: str, severity: Severity) -> None:
        """Give a finding about the run the severity that it has now. As a note, it is over."""
        if (finding := self._found["run"].get(code)) and finding.severity != severity:
            message = finding.message.removesuffix(_OVER) + (_OVER if severity == "note" else "")
            self._found["run"][code] = replace(finding, severity=severity, message=message)

    def add(self, source: Source, finding: Finding, step: int) -> None:
        if finding.code not in self._found[source]:
            self._found[source][finding.code] = replace(finding, step=step)
            self._tell()

    def replace(self, source: Source, findings: Iterable[Finding], step: int) -> None:
        """Those that were there keep their steps."""
        steps = {code: each.step for code, each in self._found[source].items()}
        self._found[source] = {each.code: replace(each, step=steps.get(each.code, step)) for each in findings}
        for code in steps.keys() - self._found[source].keys():
            if self._told.pop(code, None):
                LOG.warning(
                    "Step %s: the finding %s is withdrawn, now that more of the run is known.",
                    f"{step:,}",
                    code,
                    extra={"step": step},
                )
        self._tell()

    def withdraw(self, code: str, step: int) -> None:
        """A finding about the run, which another has since explained."""
        self.replace("run", [each for each in self._found["run"].values() if each.code != code], step)

    def take_over(self, other: "FindingLog") -> None:
        """What went wrong before any optimiser had stepped."""
        self._found["run"], self._told, other._found["run"], other._told = (
            other._found["run"],
            other._told,
            {},
            {},
        )

    def skip(self, sentence: str) -> None:
        if sentence not in self._skipped:
            self._skipped.append(sentence)

    def replace_skipped(self, sentences: Iterable[str]) -> None:
        self._skipped_at_start = list(sentences)

    def fault(self, sentence: str, error: BaseException) -> None:
        """Record an error in the watcher itself."""
        if sentence not in self._skipped:
            LOG.warning("%s The training goes on.", sentence)
            LOG.debug("It was raised here.", exc_info=error)
            self.skip(sentence)

    @contextmanager
    def guarded(self, failure: str) -> Iterator[None]:
        """One part's failure leaves the others running."""
        try:
            yield
        except Exception as error:
            raise_if_from_signal(error)
            is_ours = isinstance(error, SkipscopeError)
            cause = str(error).partition(". ")[0].rstrip(".") if is_ours else error_text(error)
            self.fault(f"{failure}. {cause}.", error)

    def _tell(self) -> None:
        for each in self.findings:
            if each.code not in self._told:
                self._told[each.code] = each
                level = logging.INFO if each.severity == "note" else logging.WARNING
                LOG.log(
                    level,
                    "%s (%s): %s Fix: %s",
                    finding_heading(each),
                    each.severity,
                    each.message,
                    each.remedy,
                    extra={"step": each.step},
                )
                self._on_finding(each)

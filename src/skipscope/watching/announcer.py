"""Tells the user of findings and faults as they come."""

import logging
from collections import Counter
from collections.abc import Callable

from skipscope.replay import LOG
from skipscope.report.format import printable
from skipscope.report.phrases import finding_heading, finding_text
from skipscope.results.records import Finding

_MOST_REPEATS = 3
"""The report has the later ones, as in a sweep whose trials share a fault."""


class Announcer:
    def __init__(self, on_finding: Callable[[Finding], None], *, is_silent: bool = False) -> None:
        self.models = self.other_models = 0
        """Those of its own thread, and of others. Once there are several, each line names its own."""
        self._on_finding, self._is_silent, self._told = on_finding, is_silent, Counter[str]()

    def found(self, finding: Finding, model: str) -> None:
        self._told[finding.code] += 1
        if self._told[finding.code] <= _MOST_REPEATS:
            level = logging.INFO if finding.severity == "note" else logging.WARNING
            text = f"{finding_heading(finding)} ({finding.severity}): {finding_text(finding)}"
            self._log(level, model, text, finding.step)
            self._on_finding(finding)

    def withdrawn(self, code: str, model: str, step: int) -> None:
        self._told[code] -= 1
        if self._told[code] < _MOST_REPEATS:
            text = f"Step {step:,}: the finding {code} is withdrawn, now that more of the run is known."
            self._log(logging.WARNING, model, text, step)

    def fault(self, sentence: str, error: BaseException) -> None:
        if not self._is_silent:
            LOG.warning("%s", printable(f"{sentence} The training goes on."))
        LOG.debug("It was raised here.", exc_info=error)

    def _log(self, level: int, model: str, text: str, step: int | None) -> None:
        """The names of models and layers, and the text of errors, may hold a terminal's escape codes."""
        if not self._is_silent:
            whose = f"{model}: " if model and self.models + self.other_models > 1 else ""
            LOG.log(level, "%s", printable(whose + text), extra={"step": step})

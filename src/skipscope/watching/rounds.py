"""Credits short runs with what later ones inherit from them, as in the rounds of federated learning."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from skipscope.diagnosis.judge import verdict_of
from skipscope.results.reports import WatchedModel
from skipscope.watching.finding_log import FindingLog
from skipscope.watching.model_run import ModelRun
from skipscope.watching.startup_check import LOOKS


class Rounds:
    """A run that is far ahead of a constant guess at its first step has its weights from earlier runs.

    Those are the runs of the same design that were not yet ahead at theirs. A run that is taken up in each
    round is credited once most of its design have learned, if its own loss has clearly fallen: its data may
    be nearly of one class.
    """

    def __init__(self) -> None:
        self._waiting = defaultdict[Hashable, dict[int, FindingLog]](dict)
        self._progress = defaultdict[Hashable, dict[int, bool]](dict)
        self._credited: dict[int, FindingLog] = {}

    def add(self, number: int, run: ModelRun) -> None:
        """Its start has been judged."""
        if run.has_rounds:
            self._progress[run.design][number] = run.progress.is_shown
            if run.progress.is_shown or run.progress.has_lost():
                self._waiting[run.design][number] = run.log
        if run.setup.found.starts_ahead or self._have_most_learned(run.design):
            for earlier, log in self._waiting.pop(run.design, {}).items():
                log.overrule_forecasts(run.steps - 1, "at_risk")
                self._credited[earlier] = log
        elif run.is_abandoned and run.steps < LOOKS[1] and not run.has_rounds:
            self._waiting[run.design][number] = run.log

    def _have_most_learned(self, design: Hashable) -> bool:
        progress = list(self._progress.get(design, {}).values())
        return sum(progress) > max(len(progress) / 2, 2)

    def revised(self, number: int, model: WatchedModel) -> WatchedModel:
        if (log := self._credited.get(number)) is None:
            return model
        return replace(model, findings=log.findings, verdict=verdict_of(log.findings, can_tell=True))

"""Listens for the states that a script loads, and has what becomes of them judged."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from skipscope.watching.finding_log import FindingLog
from skipscope.watching.loads import Loads
from skipscope.watching.model_run import ModelRun
from skipscope.watching.model_runs import ModelRuns
from skipscope.watching.resumes import Resumes


class Checkpoints:
    def __init__(self, runs: ModelRuns, log: FindingLog) -> None:
        """`log` takes the findings about a run that has not begun, which takes them over."""
        self._runs, self._log, self._loads, self._resumes = runs, log, Loads(), Resumes()

    def loaded(self, module: nn.Module, state: Any, keys: Any) -> None:
        with self._log.guarded("A load was not followed"):
            self._loads.loaded(module, state, keys, has_trained=bool(self._runs.steps))

    def optimizer_loaded(self, optimizer: Optimizer) -> None:
        with self._log.guarded("A load was not followed"):
            self._resumes.loaded(optimizer, has_stepped=optimizer in self._runs.owners)

    def before_call(self, module: nn.Module) -> None:
        if self._loads:
            with self._log.guarded("A load was not checked"):
                for fact in self._loads.called(module):
                    run = self._runs.of([module])
                    (run.log if run else self._log).observe("run", fact, run.steps if run else 0)

    def before_step(self, optimizer: Optimizer) -> None:
        if replaced := self._resumes.before_step(optimizer, self._runs.lines):
            run = self._runs.owners.get(optimizer)
            (run.log if run else self._log).observe("run", replaced, 0)

    def after_step(self, optimizer: Optimizer, run: ModelRun) -> None:
        if self._resumes.waiting:
            with run.log.guarded("The resumed schedule was not checked"):
                run.log.observe("run", self._resumes.after_step(optimizer), run.steps)

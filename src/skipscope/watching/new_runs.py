"""Finds the run of an optimiser at its first step."""

from collections.abc import Callable

from torch.optim import Optimizer

from skipscope.diagnosis.collectors.loop import OFTEN, EmptySteps
from skipscope.replay.backward_pass import BackwardPass
from skipscope.replay.pass_collector import PassCollector
from skipscope.results.records import Sample
from skipscope.watching.finding_log import FindingLog
from skipscope.watching.hand_updates import HandUpdate
from skipscope.watching.model_run import ModelRun
from skipscope.watching.model_runs import ModelRuns
from skipscope.watching.weight_sample import trained_by


class NewRuns:
    def __init__(
        self,
        runs: ModelRuns,
        log: FindingLog,
        every: int,
        on_samples: Callable[[ModelRun, int, list[Sample]], None],
    ) -> None:
        """`log` holds what belongs to no model."""
        self._runs, self._log, self._every, self._on_samples = runs, log, every, on_samples
        self._empty_steps = 0

    @property
    def steps_in_vain(self) -> bool:
        """Whether the loop keeps stepping, and no step has followed a backward pass."""
        return self._empty_steps >= OFTEN and not self._runs

    def assign(
        self, optimizer: Optimizer, passes: list[BackwardPass], collector: PassCollector
    ) -> ModelRun | None:
        """It starts a run, or joins that of an optimiser which has just used the same gradients."""
        weights = trained_by([optimizer])
        has_gradients = isinstance(optimizer, HandUpdate) or any(each.grad is not None for each in weights)
        if passes:
            run = self._new_run(optimizer, passes, collector)
        elif self._runs.latest and has_gradients:
            run = self._runs.latest
        else:
            self._count_empty_step(has_gradients=has_gradients)
            return None
        self._runs.assign(optimizer, run, self._runs.starts.pop(optimizer))
        if not (passes or run.steps > 1):
            run.log.model = collector.recorder.names.of_run(run.modules, trained_by(run.optimizers), None)
        return run

    def _count_empty_step(self, *, has_gradients: bool) -> None:
        self._empty_steps += 1
        if has_gradients and self._empty_steps >= OFTEN:
            self._log.skip("The gradients do not come from backward(), so the run was not followed.")
        elif self.steps_in_vain:
            self._log.observe("loop", EmptySteps(self._empty_steps), self._empty_steps - 1)

    def _new_run(
        self, optimizer: Optimizer, passes: list[BackwardPass], collector: PassCollector
    ) -> ModelRun:
        runs, recorder, first, weights = self._runs, collector.recorder, passes[0], trained_by([optimizer])
        collector.find_trained_models(first, weights, lambda each: runs.of([each]) is not None)
        called = [module for each in passes for module in each.modes]
        log = self._log.for_model(recorder.names.of_run(called, weights, runs.lines.get(optimizer)))
        log.begin_run(self._log)
        run = ModelRun(first, recorder, runs.trained_by_others, log, self._every, self._on_samples)
        recorder.run_began()
        runs.add(run)
        run.has_loss = any(each.has_loss for each in passes)
        if not (run.has_loss or first.recording):
            run.setup.release()
        for each in runs.active if runs[1:] else ():
            if not each.has_layers:  # beside a model, scalars are not fitted to the data
                each.setup.release()
        if not run.has_loss:
            log.skip(
                f"{log.model} has no loss of its own: its backward pass is given the gradient of its outputs."
            )
        return run

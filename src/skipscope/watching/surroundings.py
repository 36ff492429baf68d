"""Follows what a loop does around its steps: its loaders, evaluations, checkpoints and ranks.

A fault in any of this is reported once, and leaves the steps watched.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from skipscope._utils._torch import LoaderIterator
from skipscope.capture.modules import parameters_of, unwrapped
from skipscope.diagnosis.collectors.whole_run import NeverTrained
from skipscope.replay.backward_pass import BackwardPass
from skipscope.replay.device_buffer import DeviceBuffer
from skipscope.replay.pass_collector import PassCollector
from skipscope.watching.checkpoints import Checkpoints
from skipscope.watching.eval_calls import EvalCalls
from skipscope.watching.finding_log import FindingLog
from skipscope.watching.loaders import Loaders
from skipscope.watching.model_run import ModelRun
from skipscope.watching.model_runs import ModelRuns
from skipscope.watching.other_copies import OtherCopies
from skipscope.watching.ranks import Ranks
from skipscope.watching.weight_sample import trained_by

_UNFOLLOWED = "The data and the evaluations were not all followed"
_MANY_CALLS = 32
"""A model that is called so often is in use, and not only being tried out."""


class Surroundings:
    def __init__(
        self,
        runs: ModelRuns,
        log: FindingLog,
        collector: PassCollector,
        buffer: DeviceBuffer,
        listens: Callable[[], bool],
    ) -> None:
        self.loaders, self.checkpoints = Loaders(), Checkpoints(runs, log)
        self.untrained: NeverTrained | None = None
        """Until there is any sign of training, or of loaded weights that need none."""
        self._evaluations = EvalCalls(runs, self.loaders, collector, buffer, listens)
        self._copies, self._ranks = OtherCopies(runs, buffer), Ranks()
        self._runs, self._guarded, self._calls, self._may_be_untrained = runs, log.guarded, 0, True

    def asked_for_batch(self) -> None:
        self._evaluations.close()

    def began_epoch(self, loader: DataLoader[Any], iterator: LoaderIterator, draws: Any) -> None:
        with self._guarded(_UNFOLLOWED):
            self.loaders.began(loader, iterator, draws)

    def got_batch(self, iterator: LoaderIterator, batch: Any) -> None:
        with self._guarded(_UNFOLLOWED):
            self.loaders.gave(iterator, batch)

    def loaded(self, module: nn.Module, state: Any, keys: Any) -> None:
        self._rule_out_untrained()
        self._copies.loaded(module)
        self.checkpoints.loaded(module, state, keys)

    def saved(self, module: nn.Module) -> None:
        with self._guarded("A checkpoint was not followed"):
            self._copies.saved(module)
            if (run := self._runs.latest) and run.trains_module(module):
                run.data.saved(run.steps)

    def before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.checkpoints.before_call(module)
        if self._may_be_untrained and module.training:
            self._count_call(module)
        if module.training and torch.is_grad_enabled():
            self._evaluations.close()
            self._ranks.called()
        elif self._runs:
            with self._guarded(_UNFOLLOWED):
                self._evaluations.before_call(module, args, kwargs)
                self._copies.called(module, args, kwargs)

    def _count_call(self, module: nn.Module) -> None:
        self._calls += 1
        if self.untrained:
            self.untrained = self.untrained._replace(calls=self._calls)
        elif _MANY_CALLS <= self._calls < _MANY_CALLS + 8:
            line = self._runs.line_of_holder(parameters_of(module))
            self.untrained = NeverTrained(line, self._calls) if line else None

    def _rule_out_untrained(self) -> None:
        self.untrained, self._may_be_untrained = None, False

    def after_call(self, result: Any) -> None:
        if self._evaluations.is_in_call:
            with self._guarded(_UNFOLLOWED):
                self._evaluations.after_call(result)

    def before_backward(self, *, is_for_inputs: bool) -> None:
        self._rule_out_untrained()
        self._evaluations.before_backward(is_for_inputs=is_for_inputs)

    def before_step(self, optimizer: Optimizer, passes: Sequence[BackwardPass]) -> None:
        self._rule_out_untrained()
        self.checkpoints.before_step(optimizer)
        if not self._runs.steps and passes and passes[0].modes:
            with self._guarded("The first weights were not read"):
                self._copies.before_first_step(unwrapped(next(iter(passes[0].modes))))
                self._ranks.before_first_step(trained_by([optimizer]))

    def end_evaluation(self) -> None:
        """Before a step is counted, and at the end."""
        self._evaluations.end_round()

    def stepped(self, run: ModelRun) -> None:
        if run.steps == 1:
            self._evaluations.run_began()
        with self._guarded(_UNFOLLOWED):
            self.loaders.stepped(run)
            self._copies.stepped(run)
        self._ranks.stepped(run)

    def judge_whole_run(self) -> None:
        """Once the buffer has been fetched."""
        with self._guarded(_UNFOLLOWED):
            self._copies.judge()
            self._ranks.judge()

"""Runs a model's checks that need its recorded passes, and logs what they find.

Those are the looks at its start, the check of eval mode, and the tracing of a NaN.
"""

from collections.abc import Callable, Container, Sequence
from functools import partial

from torch import Tensor

from skipscope._utils.global_state import isolated
from skipscope.diagnosis.collectors.batches import Flaw
from skipscope.diagnosis.collectors.network import Network
from skipscope.errors import error_text
from skipscope.graph import Value
from skipscope.replay.backward_pass import BackwardPass
from skipscope.replay.device_buffer import DeviceBuffer
from skipscope.replay.recording import Recording
from skipscope.replay.replica_setup import ReplicaSetup
from skipscope.trials.training_setup import BatchId
from skipscope.watching import non_finite
from skipscope.watching.eval_check import eval_fault
from skipscope.watching.finding_log import FindingLog
from skipscope.watching.objectives import RunObjective
from skipscope.watching.startup_check import LOOKS, Outcome, Present, StartupCheck
from skipscope.watching.weight_sample import WeightCopy, put_weights

Look = Callable[..., None]


class SetupJudge:
    def __init__(self, buffer: DeviceBuffer, log: FindingLog, others: Callable[[], Container[int]]) -> None:
        """`others` gives the ids of the weights that other runs train."""
        self.start: StartupCheck | None = StartupCheck(log.ignored)
        """Until its answer can no longer change."""
        self.found, self._has_checked_eval_mode = Outcome(), False
        self.objective = RunObjective()
        self.borrow_weights: Callable[[], dict[Value, Tensor]] = dict
        self.why_unrecorded: Callable[[], Exception | None] = lambda: None
        self._buffer, self._log, self._others = buffer, log, others
        self._examined: StartupCheck | None = None
        """Its replica is kept, to trace a NaN and to check eval mode."""
        self._evaluation: tuple[Recording, int] | None = None
        self._sound_weights = WeightCopy()

    @property
    def checked(self) -> tuple[str, ...]:
        return self.found.checked + ("eval mode",) * self._has_checked_eval_mode

    @property
    def _needs_weights(self) -> bool:
        start = self.start or self._examined
        return start is not None and not (start.copy and start.copy.obstacle)

    def release(self) -> None:
        """Let go of the user's weights, and of their copies."""
        self.start = self._examined = self._evaluation = None
        self.borrow_weights, self._sound_weights = dict, WeightCopy()

    def copy_weights(self, weights: Sequence[Tensor]) -> None:
        """Call it when all steps so far are known to be finite."""
        if self._needs_weights:
            self._sound_weights.take(weights)

    def prepare_look(self, steps: int) -> Look | None:
        """If one is due after so many steps. Call the result once those have been fetched and added."""
        return self._prepare_look() if self.start and steps in LOOKS else None

    def _prepare_look(self) -> Look:
        assert self.start
        changes = [each.changes() for each in self.start.optimizers]
        trained = [each for one in self.start.optimizers for each in one.weights if each.requires_grad]
        weights = put_weights(trained if self._needs_weights else [], self._buffer)

        def look(
            *, ended: bool = False, is_whole_run: bool = False, broken: BackwardPass | None = None
        ) -> None:
            if (start := self.start) and start.is_due(ended=ended):
                with self._log.guarded("The checks of the set-up could not run"):
                    present = Present(
                        {key: pair for read in changes for key, pair in read().items()},
                        {key: each.tensor for key, each in weights.items()},
                        self.borrow_weights(),
                        self._others(),
                        self.objective.kind,
                        is_whole_run,
                        broken,
                    )
                    isolated(
                        partial(start.examine, present), (each.device for each in present.borrowed.values())
                    )
                    self._note(start)
            if start and (start.is_settled or ended):
                self._settle()
            elif start and start.steps >= LOOKS[1]:
                self._log.tell_all()

        return look

    def _settle(self) -> None:
        if self.start:
            self.start.optimizers, self.start = [], None
            self._log.tell_all()

    def finish(self, *, is_whole_run: bool = False, broken: BackwardPass | None = None) -> None:
        """Look at the start for the last time. All steps must have been judged."""
        if self.start:
            look = self._prepare_look()
            self._buffer.transfer()
            look(ended=True, is_whole_run=is_whole_run, broken=broken)

    def _note(self, start: StartupCheck) -> None:
        if start.examined is not None:
            self._examined = start
            self.found = start.outcome
            self._log.replace("start", start.faults, start.examined.judge.facts, start.steps - 1)
            self._log.replace_skipped(start.unchecked)
            self._check_eval_mode()
        elif error := self.why_unrecorded():
            self._log.fault(f"No pass of the model could be recorded. {error_text(error)}.", error)
        else:
            self._log.skip(
                "No pass of the model was seen. It may run inside a custom autograd function, or was "
                "compiled earlier."
            )

    def evaluated(self, recording: Recording, step: int) -> None:
        """The user has run a pass in eval mode, after this step."""
        self._evaluation = recording, step
        self._check_eval_mode()

    def _check_eval_mode(self) -> None:
        start = self._examined
        if not (start and self._evaluation and start.copy and start.examined):
            return
        (recording, step), self._evaluation = self._evaluation, None
        with self._log.guarded("Eval mode was not checked"):
            facts = start.examined.judge.facts
            fault, is_whole = isolated(partial(eval_fault, start.copy, facts, recording.cut(())))
            self._has_checked_eval_mode |= is_whole
            if fault:
                self._log.add("run", fault, facts, step)

    def broke(self, broken: BackwardPass, batch: BatchId, present: Sequence[Tensor] | None) -> None:
        """The loss or the gradient of a pass is not finite. The start may hold the cause.

        `present` are the weights, unless an optimiser has spoiled them since.
        """
        if present is not None:
            self.copy_weights(present)
        start, weights, others = self.start or self._examined, self._sound_weights.fetch(), self._others()

        def explain() -> tuple[object, Network | None]:
            if broken.recording:
                return non_finite.explain(
                    broken, batch, ReplicaSetup([broken.recording], (), others), weights
                )
            return non_finite.explain(broken, batch, start.replica_setup(others) if start else None, weights)

        cause, network = isolated(explain)
        if self.start and present is not None:
            is_cause_open = not isinstance(cause, Flaw)
            if is_cause_open:
                self.start.add_broken_step(broken.loss)
            self.finish(broken=broken if is_cause_open else None)
        self._settle()
        self._log.observe("run", cause, batch.step or 0, network)

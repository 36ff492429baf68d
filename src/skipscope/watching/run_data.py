"""Has a run's data and its evaluations judged, each time that more is known of them."""

from collections import deque
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

from skipscope.diagnosis.facts import Facts
from skipscope.diagnosis.judge import faults_in
from skipscope.graph import Graph, ops
from skipscope.graph.nodes import LOSS
from skipscope.replay.backward_pass import BackwardPass
from skipscope.replay.device_buffer import DeviceBuffer
from skipscope.watching.evaluations import EvaluationLog
from skipscope.watching.finding_log import FindingLog
from skipscope.watching.run_progress import RunProgress
from skipscope.watching.startup_check import LOOKS

_MOST_SOURCES, _MOST_SAVES, _SELDOM = 64, 1024, 17
_SPACING = 1 / 50
"""A set's next evaluation is followed once the run is longer by this fraction."""


class LossForm(NamedTuple):
    """What an evaluation has to compute for its loss to be the training's."""

    operators: frozenset[str] = frozenset()
    is_in_model: bool = False
    classes: int = 0
    """The number of logits of an example, if the loss is one cross-entropy on those."""

    @classmethod
    def of(cls, graph: Graph) -> "LossForm":
        losses = [each for each in graph.recorded or graph.nodes if ops.is_loss(each.op) and each.inputs]
        if not losses:
            return cls(frozenset({"sub"}))
        op, shape, classes = losses[0].op, losses[0].inputs[0].shape, 0
        if len(losses) == 1 and op in ops.CLASS_LOSSES and len(shape) == 2:
            classes = shape[1]
        elif len(losses) == 1 and op == "binary_cross_entropy_with_logits" and shape[1:] in ((), (1,)):
            classes = 1
        return cls(frozenset(each.op for each in losses), losses[0].module != LOSS, classes)


class RunData:
    def __init__(self, buffer: DeviceBuffer, findings: FindingLog, progress: RunProgress) -> None:
        self.log, self.loss_form = EvaluationLog(), LossForm()
        self._buffer, self._findings, self._progress = buffer, findings, progress
        self.epochs = 0
        """Those that its loader has completed."""
        self._followed: dict[Hashable, int] = {}
        self._saved_steps = deque[int](maxlen=_MOST_SAVES)

    @property
    def checked(self) -> tuple[str, ...]:
        return ("the validation",) if self._progress.setup.checked and self.log.validation else ()

    def wants_examples(self, steps: int) -> bool:
        """Those of the coming step. Once more would add little, only some steps are sampled."""
        if not self._progress.setup.objective.kind.must_beat_constant:
            return False
        return steps < LOOKS[1] or steps % _SELDOM == 0 or not (self.epochs > 1 or self.log.knows_examples)

    def is_due(self, source: Hashable, steps: int) -> bool:
        """Whether to follow an evaluation that begins now."""
        if steps < self._followed.get(source, 0) * (1 + _SPACING):
            return False
        self._followed = dict([*self._followed.items(), (source, steps)][-_MOST_SOURCES:])
        return True

    def restart(self) -> None:
        """For another fold, whose held-out examples the last one has trained on."""
        self.log.restart()

    def saved(self, steps: int) -> None:
        if not self._saved_steps or self._saved_steps[-1] != steps:
            self._saved_steps.append(steps)

    def end_round(self) -> None:
        self._buffer.then(partial(self.judge, ends_round=True))

    def trained(self, passes: Sequence[BackwardPass], steps: int) -> None:
        self.log.steps = steps
        if passes[0].examples:
            with self._findings.guarded("The data were not followed"):
                self.log.trained(passes)
        if steps in LOOKS[1:]:
            self.judge()

    def judge(self, *, ends_round: bool = False, is_final: bool = False) -> None:
        progress = self._progress
        with self._findings.guarded("The evaluations were not checked"):
            if ends_round:
                self.log.end_round(progress.divergence.loss.smoothed)
            if progress.setup.objective.kind.must_beat_constant and not self._findings.has_nan:
                losses = [(step, mean) for step, mean, _ in progress.history.losses]
                facts = self.log.facts(
                    losses, frozenset(self._saved_steps), learns=progress.is_shown, is_final=is_final
                )
                self._findings.replace("data", faults_in(facts), Facts(), facts.training.steps - 1)

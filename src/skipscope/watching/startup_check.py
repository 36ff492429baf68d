"""The checks of `diagnose`, on a run's first weights and batches. The run itself is the trial."""

import math
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median_low
from typing import NamedTuple, TypeVar

from torch import Tensor

from skipscope.diagnosis.collectors.forecast import any_fall_is_progress
from skipscope.diagnosis.collectors.leak import SeenTargets
from skipscope.diagnosis.collectors.loop import Clipping
from skipscope.diagnosis.collectors.measured_pass import measure
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.packing import PackedMixing
from skipscope.diagnosis.collectors.remedies import Remedies
from skipscope.diagnosis.collectors.trial import FIRST_TRIAL
from skipscope.diagnosis.coverage import has_checked_loss, has_checked_optimizer
from skipscope.diagnosis.examine import Examination
from skipscope.diagnosis.judge import Judged, is_final
from skipscope.graph import Value
from skipscope.replay import LOG, budget
from skipscope.replay.backward_pass import BackwardPass
from skipscope.replay.layer_probe import LayerProbe
from skipscope.replay.recording import Recording
from skipscope.replay.replica_setup import ReplicaSetup
from skipscope.report.phrases import listed
from skipscope.report.wording import worded_for
from skipscope.trials.loss_curve import FAINT_IMPROVEMENT, LossCurve, has_fallen
from skipscope.trials.loss_graph import LossGraph
from skipscope.trials.objective_kind import ObjectiveKind
from skipscope.trials.step_sizes import MeasuredStep
from skipscope.trials.training_setup import TrainingSetup
from skipscope.watching.live_facts import entropy_of_classes, live_facts, live_frozen_rows
from skipscope.watching.optimizer_start import Changes, OptimizerStart
from skipscope.watching.run_as_trial import RunAsTrial
from skipscope.watching.token_leak import packed_mixing, token_leak

Fact = TypeVar("Fact")

LOOKS = tuple(FIRST_TRIAL * 4**power for power in range(4))
"""After these steps, a run that has not yet clearly learned is judged again."""
_DOUBT = 0.1
"""A gain that puts an earlier finding in doubt."""


@dataclass
class Present:
    """What is known of the user's weights at a look."""

    changes: Changes
    weights: Mapping[int, Tensor]
    """Whole, by their ids. Empty where they are sharded, or too large to copy."""
    borrowed: Mapping[Value, Tensor]
    """The user's own, which must only be read."""
    others: Container[int]
    """The ids of the weights that other runs train."""
    kind: ObjectiveKind
    is_whole_run: bool = False
    broken: BackwardPass | None = None
    """The latest pass, if its loss or gradient was not finite."""


class Outcome(NamedTuple):
    """What a run needs to know of its latest look, beside the findings."""

    checked: tuple[str, ...] = ()
    constant_loss: float | None = None
    has_checked_loss: bool = False
    has_checked_optimizer: bool = False
    learns: bool = False
    """The trial says so."""
    any_fall_is_progress: bool = False
    starts_ahead: bool = False
    """Its first weights clearly beat a constant guess."""
    doubts: tuple[str, ...] = ()
    """Why the trial could not tell. That no longer holds once the run has progressed."""


class StartupCheck:
    """Keeps what the checks need, until their answer can no longer change. Call `examine` in isolation."""

    def __init__(self, ignored: Collection[str]) -> None:
        self.optimizers: list[OptimizerStart] = []
        self.measured: list[MeasuredStep] = []
        self.examined: Examination | None = None
        self.is_settled = False
        self.copy: ReplicaSetup | None = None
        self.clipping: Clipping | None = None
        self.first_rows: LayerProbe | None = None
        """What was measured in the first pass."""
        self._losses: list[float] = []
        self._rates: list[tuple[float, ...]] = []
        self._recorded: list[tuple[int, BackwardPass]] = []
        self._passes: list[int] = []
        self._bytes = self._operations = self._looked_at = 0
        self._has_penalty = self._knows_later_weights = False
        self._curve: LossCurve | None = None
        self._seen_targets: SeenTargets | None = None
        self._packed_mixing: PackedMixing | None = None
        self._with_new_weights: float | None = None
        self._ignored = ignored

    @property
    def steps(self) -> int:
        return len(self._losses)

    @property
    def collects(self) -> bool:
        has_room = self._bytes < budget.FIRST_BATCHES and self._operations < budget.RECORDED_OPERATIONS
        return len(self._losses) < FIRST_TRIAL and has_room

    def add(self, passes: Sequence[BackwardPass], rates: tuple[float, ...]) -> None:
        for each in passes:
            if self.collects and each.recording:
                self._recorded.append((len(self._losses), each.for_the_record()))
                self._bytes += each.recording.bytes
                is_first = len(self._recorded) == 1  # its record may hold an evaluation before the loop
                self._operations += len(each.recording.whole.nodes) if is_first else each.operations
        self._losses.append(sum(each.loss for each in passes))
        self._rates.append(rates)
        self._passes.append(len(passes))

    def add_broken_step(self, loss: float) -> None:
        """One that will not be taken with sound weights. It has the rates of the step before it."""
        self.add([BackwardPass(losses=[loss])], self._rates[-1])

    def replica_setup(self, others: Container[int]) -> ReplicaSetup | None:
        recordings = [each.recording for _, each in self._recorded if each.recording]
        return self.copy or (ReplicaSetup(recordings, (), others) if recordings else None)

    def is_due(self, *, ended: bool) -> bool:
        """Whether a look at the run could now tell something new. If none ever will, it is settled."""
        steps = len(self._losses)
        if steps == self._looked_at or not (ended or steps in LOOKS):
            return False
        if self.examined is None or self._curve is None:
            return True
        assert self.examined.trial
        self._curve.constants += [fmean(self._curve.constants)] * (steps - len(self._curve.constants))
        if self.examined.verdict in ("at_risk", "failing"):
            self.is_settled = steps >= LOOKS[-1]
            improvement, since = self._curve.relative_improvement(), self._losses[2 * self._looked_at // 3 :]
            return improvement > _DOUBT or (improvement > -_DOUBT and has_fallen(since))
        looked_well = self.examined.trial.learns and self._curve.relative_improvement() > FAINT_IMPROVEMENT
        # A penalty on the weights falls with them, and the constant guess's loss too.
        self.is_settled = self._curve.is_clear and (looked_well or not self._has_penalty)
        return not self.is_settled and (ended or steps == LOOKS[-1] or not looked_well)

    @worded_for("watch")
    def examine(self, present: Present) -> None:
        self.is_settled, self._looked_at, self._curve = True, len(self._losses), None
        if not self._recorded:
            return
        recorded: list[tuple[int | None, BackwardPass]] = [*self._recorded]
        if present.broken and present.broken.recording:
            recorded.append((None, present.broken))
        passes = {each.recording: (step, each) for step, each in recorded if each.recording}
        own = {id(weight) for each in self.optimizers for weight in each.weights}
        self.copy = self.examined = None
        copy = ReplicaSetup(list(passes), own, present.others, median_low(self._passes))
        first = passes[copy.first.recording][1]
        trial = self._trial(copy, present, passes)
        self._knows_later_weights = bool(trial.later) or not copy.weights.keys() & own
        if copy.obstacle is None:
            try:
                self._examine_replica(copy, trial, first)
            except Exception as error:  # the model decides in Python what to compute, say
                LOG.debug("The replica could not be probed.", exc_info=error)
                copy.obstacle = "its recorded pass does not run again as it ran"
        if copy.obstacle:
            assert self.first_rows
            trial = replace(trial, later={}, curve=None, entropy=entropy_of_classes(copy, first.loss))
            facts = live_facts(copy, self._setup(copy, trial), self.first_rows, first.loss, first.scale)
            borrowed = copy.first, present.borrowed
            self._seen_targets = self._seen_targets or _attempt(token_leak, *borrowed)
            self._packed_mixing = self._packed_mixing or _attempt(packed_mixing, *borrowed)
            rows = _attempt(live_frozen_rows, facts, *borrowed)
            facts.add(self._seen_targets, self._packed_mixing, rows, self.clipping)
            self.examined = trial.examine(facts, self._ignored)
        assert self.examined
        self.copy, self._curve, self._has_penalty = copy, trial.curve, trial.has_penalty
        if (cure := self.examined.remedies.cure) and cure.trial.new_weights and cure.learns:
            self._with_new_weights = cure.relative_improvement
        is_mistaken = any(map(is_final, self.examined.faults))
        verdict, curve = self.examined.verdict, trial.curve
        is_clear = curve.is_clear and verdict == "healthy" if curve else verdict in ("healthy", None)
        self.is_settled = is_mistaken or is_clear or bool(present.broken) or len(self._losses) >= LOOKS[-1]

    def _examine_replica(self, copy: ReplicaSetup, trial: RunAsTrial, first: BackwardPass) -> None:
        factor, setup = copy.factor, self._setup(copy, trial)
        facts = measure(setup)
        if copy.first.loss and not copy.agrees_with(first.loss, loss := facts[Network].profile.loss):
            raise ValueError(f"Its loss is {loss}, and was {first.loss}.")
        facts = facts if copy.factor == factor else measure(setup)
        facts.add(self.clipping)
        self.examined = trial.examine(facts, self._ignored)

    def _trial(
        self,
        copy: ReplicaSetup,
        present: Present,
        passes: Mapping[Recording, tuple[int | None, BackwardPass]],
    ) -> RunAsTrial:
        losses = {(step, each.structure) for each, (step, _) in passes.items() if step is not None}
        names = {id(each): name for name, each in copy.replica.model.named_parameters()}
        return RunAsTrial(
            self.optimizers,
            self._losses,
            self._rates,
            has_one_loss=present.kind.must_fall and len(losses) == len({step for step, _ in losses}),
            finite=present.broken is None,
            is_whole_run=present.is_whole_run,
            kind=present.kind,
            batches=[
                (passes[each.recording][0], batch)
                for each, batch in zip(copy.passes, copy.batches, strict=True)
            ],
            changes=[(names.get(id(copy.weights.get(key))), *pair) for key, pair in present.changes.items()],
            later=copy.with_numbers(present.weights),
            measured=self.measured,
            with_new_weights=self._with_new_weights,
        )

    def _setup(self, copy: ReplicaSetup, trial: RunAsTrial) -> TrainingSetup:
        setup = replace(copy.setup(), known_kind=trial.kind, has_unseen_passes=self._recorded[0][1].is_repeat)
        if setup.loss is None:
            return setup
        in_model = {key for call in copy.first.recording.whole.calls for key in call.weights}
        optimizers = tuple(each.copy(copy.weights, in_model) for each in self.optimizers)
        holds_masters = any(each.used - copy.weights.keys() - in_model for each in self.optimizers)
        if holds_masters:  # it trains the model through flattened or wider copies of its weights
            held = {
                id(each)
                for optimizer in optimizers
                for group in optimizer.param_groups
                for each in group["params"]
            }
            optimizers[0].param_groups[0]["params"] += [
                each for each in copy.weights.values() if id(each) not in held
            ]
        can_step = copy.affords_trials and all(each.can_be_copied for each in self.optimizers)
        return trial.with_schedule(replace(setup, optimizers=optimizers, can_step=can_step))

    @property
    def faults(self) -> list[Judged]:
        """With the ignored ones."""
        found = self.examined.judge.found if self.examined else ()
        is_finite = math.isfinite(self._losses[-1])  # otherwise that is why it has not learned
        return [each for each in found if is_finite or each.code != "not_learning"]

    @property
    @worded_for("watch")
    def outcome(self) -> Outcome:
        """Where the loss could be run, a constant guess tells whether it measures progress."""
        assert self.examined and self.copy
        judge, trial = self.examined.judge, self.examined.trial
        return Outcome(
            self.examined.checked,
            fmean(self._curve.constants) if self._curve else None,
            has_checked_loss=has_checked_loss(judge),
            has_checked_optimizer=has_checked_optimizer(judge),
            learns=trial is not None and trial.learns,
            any_fall_is_progress=any_fall_is_progress(judge.facts) or has_checked_loss(judge),
            starts_ahead=self._curve is not None and self._curve.starts_ahead,
            doubts=self.examined.doubts,
        )

    @property
    def unchecked(self) -> list[str]:
        assert self.examined and self.copy
        copy, facts, sentences = self.copy, self.examined.judge.facts, list(self.examined.unchecked)
        if copy.obstacle:
            missing = {
                "the form of the loss": facts.get(LossGraph) is None,
                "leaks from the targets": self._seen_targets is None,
                "the mixing of examples": True,
                "the statistics of eval mode": True,
                "the milder faults of depth": True,
            }
            sentences.append(
                f"No copy of the model was probed, since {copy.obstacle}. skipscope.diagnose checks what was "
                f"left out: {listed([name for name, is_missing in missing.items() if is_missing])}."
            )
        elif facts.get(Remedies) and not facts[Remedies].results:
            sentences.append(
                "No remedy was tried, since the optimiser is not one of PyTorch's own, or the model is too "
                "large for the watch's budget."
            )
        if not (copy.obstacle or self._knows_later_weights):
            sentences.append(
                "Only the first weights were probed, since no process holds the later ones whole."
            )
        if not copy.first.loss:
            sentences.append(
                "The loss and the optimiser were not checked, since the operations from the model's "
                "output to the loss could not be run again."
            )
        return sentences


def _attempt(probe: Callable[..., Fact | None], *arguments: object) -> Fact | None:
    try:
        return probe(*arguments)
    except Exception as error:  # the device may be out of memory, say
        LOG.debug("A probe of the model's own weights failed.", exc_info=error)
        return None

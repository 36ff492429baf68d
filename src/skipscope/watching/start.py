"""The checks of `diagnose`, on a run's first weights and batches. The run itself is the trial."""

import re
from collections import OrderedDict
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean, median_low

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from skipscope._torch import tree_map_only
from skipscope.capture import Batch, preserved
from skipscope.diagnosis.diagnose import examine
from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.findings import MISTAKE_CODES
from skipscope.diagnosis.forecast import LossCurve
from skipscope.diagnosis.trace import Trace
from skipscope.diagnosis.training_setup import DEFAULT_STEPS, Schedule, TrainingSetup, rates_of
from skipscope.diagnosis.training_steps import TrainingSteps
from skipscope.diagnosis.trial import BUDGET, FIRST_TRIAL, STAGE, trace_of, updates_by_group
from skipscope.errors import SkipscopeError
from skipscope.records import Finding
from skipscope.report import Diagnosis
from skipscope.watching.backward_pass import BackwardPass
from skipscope.watching.ledger import LOG
from skipscope.watching.module_names import ModuleNames
from skipscope.watching.recording import Recording
from skipscope.watching.replay import Replay
from skipscope.watching.side_passes import unnoticed
from skipscope.watching.weight_sample import is_plain

_LOOKS = tuple(FIRST_TRIAL * 4**power for power in range(4))
"""After these steps, a run that has not yet clearly learned is judged again."""
_MOST_BYTES = 2**28
_MOST_ODDS = 3.0
"""A long run's failure is so certain that any short trial of a remedy would look better."""
_DOUBT = 0.1
"""A gain that puts an earlier finding in doubt."""
_OWN_WORDS = {
    r" (in|of) the trial": "",
    r", or pass steps= if the run is much longer": ", unless the run is much longer",
    r", and pass it as scheduler= to have it checked": "",
}
"""A diagnosis speaks of its trial and its arguments."""
_ONLY_IN_DIAGNOSE = ("Pass these", "The training loop itself")


class InitialOptimizer:
    """An optimiser and its weights, as they were before its first step."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.copy = _detached_copy(optimizer)
        self.weights = {
            weight: weight.detach().to("cpu", copy=True)
            for group in optimizer.param_groups
            for weight in group["params"]
            if weight.requires_grad and is_plain(weight)
        }
        self.unit_updates: tuple[float, ...] | None = None
        """For each group, the size of its first step at a rate of 1."""

    def stepped(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups[: len(self.copy.param_groups)]
        if self.unit_updates is None and any(rates := rates_of([optimizer])):
            self.unit_updates = updates_by_group(
                self.changes(), groups, [float(bool(each)) for each in rates[: len(groups)]]
            )

    def changes(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((now, before.to(now)) for now, before in self.weights.items())


def _detached_copy(optimizer: Optimizer) -> Optimizer:
    """With its own state and rates, and without what hooks, schedulers and scalers have attached to it."""
    copy = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name not in ("step", "grad_scale", "found_inf"):
            vars(copy)[name] = OrderedDict() if name.endswith("_hooks") else value
    copy.param_groups = [
        {key: list(value) if key == "params" else _cloned(value) for key, value in group.items()}
        for group in optimizer.param_groups
    ]
    copy.state = optimizer.state.copy()
    copy.state.update({weight: _cloned(state) for weight, state in optimizer.state.items()})
    return copy


def _cloned(tree: object) -> object:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), tree)


class Start:
    """Keeps what the checks need, until their answer can no longer change."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.optimizers: list[InitialOptimizer] = []
        self.diagnosis: Diagnosis | None = None
        self.constant_loss: float | None = None
        self.is_settled = False
        self._buffers = {each: each.detach().clone() for module in modules for each in module.buffers()}
        self._modes = {each: each.training for module in modules for each in module.modules()}
        self._losses: list[float] = []
        self._rates: list[tuple[float, ...]] = []
        self._recordings: list[tuple[int, Recording]] = []
        self._passes: list[int] = []
        self._bytes, self._looked_at, self._has_penalty = 0, 0, False
        self._curve: LossCurve | None = None

    @property
    def steps(self) -> int:
        return len(self._losses)

    @property
    def collects(self) -> bool:
        return len(self._losses) < FIRST_TRIAL and self._bytes < _MOST_BYTES

    def add(self, passes: Sequence[BackwardPass], rates: tuple[float, ...]) -> None:
        for recording in (each.recording for each in passes) if self.collects else ():
            if recording:
                self._recordings.append((len(self._losses), recording))
                self._bytes += recording.bytes
        self._losses.append(sum(each.loss for each in passes))
        self._rates.append(rates)
        self._passes.append(len(passes))

    def is_due(self, *, ended: bool) -> bool:
        """Whether a look at the run could now tell something new. If none ever will, it is settled."""
        steps = len(self._losses)
        if steps == self._looked_at or not (ended or steps in _LOOKS):
            return False
        if self.diagnosis is None:
            return True
        assert self._curve and self.diagnosis.trial
        self._curve.constants += [fmean(self._curve.constants)] * (steps - len(self._curve.constants))
        if self.diagnosis.verdict != "healthy":
            self.is_settled = steps >= _LOOKS[-1]
            return self._curve.gain() > _DOUBT
        looked_well = self.diagnosis.trial.verdict == "healthy"
        # A penalty on the weights falls with them, and the constant guess's loss too.
        self.is_settled = self._curve.is_clear and (looked_well or not self._has_penalty)
        return not self.is_settled and (ended or steps == _LOOKS[-1] or not looked_well)

    def examine(
        self,
        others: Container[int],
        names: ModuleNames,
        *,
        is_whole_run: bool,
        alternates: bool,
        broken: Recording | None,
    ) -> None:
        """`broken` is the latest pass, if its loss or gradient was not finite."""
        self.is_settled, self._looked_at, self._curve = True, len(self._losses), None
        recordings = [each for _, each in self._recordings]
        if not recordings:
            return
        replay = Replay([*recordings, *filter(None, [broken])], others, names, median_low(self._passes))
        steps_of = {id(each): step for step, each in self._recordings}
        batches = [
            (steps_of.get(id(each)), batch)
            for each, batch in zip(replay.recordings, replay.batches, strict=True)
        ]
        has_one_loss = not alternates and len(replay.recordings) >= len(recordings)
        live = _LiveRun(
            self, batches, has_one_loss=has_one_loss, finite=broken is None, is_whole_run=is_whole_run
        )
        autocast = (
            replay.autocast if replay.autocast == torch.bfloat16 else None
        )  # float16 needs a GradScaler
        with unnoticed(replay.model, autocast), self._as_at_first(replay.model, others) as later:
            try:
                self.diagnosis = live.diagnose(replay.setup(), later)
            except SkipscopeError as error:
                if not recordings[0].has_loss:
                    raise
                LOG.debug("The loss could not be run again.", exc_info=error)
                self.diagnosis = live.diagnose(replay.setup(with_loss=False), later)
        self._curve, self._has_penalty = live.curve, live.has_penalty
        self.constant_loss = fmean(live.curve.constants) if live.curve else None
        is_mistaken = any(each.code in MISTAKE_CODES and each.severity != "note" for each in self.findings)
        is_clear = live.curve is None or (live.curve.is_clear and self.diagnosis.verdict == "healthy")
        self.is_settled = is_mistaken or is_clear or broken is not None or len(self._losses) >= _LOOKS[-1]

    @property
    def findings(self) -> list[Finding]:
        found = self.diagnosis.findings if self.diagnosis else ()
        return [
            replace(each, message=_reworded(each.message), remedy=_reworded(each.remedy)) for each in found
        ]

    @property
    def unchecked(self) -> list[str]:
        assert self.diagnosis
        sentences = [each for each in self.diagnosis.unchecked if not each.startswith(_ONLY_IN_DIAGNOSE)]
        if "the loss" not in self.diagnosis.checked and "the optimiser" not in self.diagnosis.checked:
            sentences.append(
                "The loss and the optimiser were not checked, since the operations from the model's "
                "output to the loss could not be run again."
            )
        return [each.replace("The trial", "The first steps") for each in sentences]

    @contextmanager
    def _as_at_first(self, model: nn.Module, others: Container[int]) -> Iterator[dict[Tensor, Tensor]]:
        """Point the weights at copies of their first numbers. Yields the present ones, untouched."""
        first = self._buffers | {
            key: value for each in self.optimizers for key, value in each.weights.items()
        }
        later = {tensor: tensor.data for tensor, numbers in first.items() if tensor.shape == numbers.shape}
        with preserved(model, list(later), changing=later):
            for tensor in later:
                tensor.data = first[tensor].to(tensor, copy=True)
            for module in model.modules():
                module.training = self._modes.get(module, module.training)
            for weight in model.parameters():
                weight.requires_grad &= id(weight) not in others
            yield later


class _LiveRun:
    """Makes a trial's trace from the steps that the user's loop has taken."""

    def __init__(
        self,
        start: Start,
        batches: list[tuple[int | None, Batch]],
        *,
        has_one_loss: bool,
        finite: bool,
        is_whole_run: bool,
    ) -> None:
        self.optimizers, self.losses, self.batches = start.optimizers, start._losses, batches
        self.has_one_loss, self.finite = has_one_loss, finite
        self.curve: LossCurve | None = None
        self.has_penalty = False
        self.gradients = {weight: weight.grad for each in self.optimizers for weight in each.weights}
        self.is_whole_run = is_whole_run and len(self.losses) > BUDGET
        self.steps = len(self.losses) if self.is_whole_run else max(DEFAULT_STEPS, 4 * len(self.losses))
        groups = [group for each in self.optimizers for group in each.copy.param_groups]
        first = rates_of(each.copy for each in self.optimizers)
        rates = [(*each, *first[len(each) :])[: len(groups)] for each in start._rates]
        self.schedule = Schedule.of(rates, self.steps)
        planned = sum(float(group.get("initial_lr", 0)) for group in groups)
        is_highest = sum(rates[-1]) == sum(self.schedule.peaks)
        self.warms_up = is_highest and (self.schedule.warmup > len(rates) / 2 or planned > sum(rates[-1]))
        if self.warms_up:
            self.schedule = self.schedule._replace(steps=self.steps)

    def diagnose(self, setup: TrainingSetup, later: dict[Tensor, Tensor]) -> Diagnosis:
        if setup.loss is None:
            return examine(setup).diagnosis
        optimizers = tuple(each.copy for each in self.optimizers)
        setup = replace(
            setup,
            optimizers=optimizers,
            steps=self.steps if self.is_whole_run else None,
            known_schedule=self.schedule,
        )
        if len(self.losses) < STAGE and self.finite and self.has_one_loss and not self.warms_up:
            return examine(setup).diagnosis
        trial = lambda evidence: self._trace(evidence, later)  # noqa: E731
        return examine(setup, budget=len(self.losses) + BUDGET - FIRST_TRIAL, trial=trial).diagnosis

    def _trace(self, start: Evidence, later: dict[Tensor, Tensor]) -> Trace:
        setup, guess = start.setup, start.constant_guess if self.has_one_loss else None
        _ = start.risk, start.trained  # while the weights are the first
        with preserved(setup.model, list(later), changing=later):
            for tensor, numbers in later.items():
                tensor.data, tensor.grad = numbers, self.gradients.get(tensor)
            if guess and guess.room:
                known = {step: guess.loss(batch) for step, batch in self.batches if step is not None}
                usual = fmean(known.values())
                self.has_penalty = any(value.parameter for value in guess.losses.values)
                constants = [known.get(step, usual) for step in range(len(self.losses))]
                self.curve = LossCurve(guess.room, self.losses, constants)
            units = [
                size
                for each in self.optimizers
                for size in each.unit_updates or [0.0] * len(each.copy.param_groups)
            ]
            updates = tuple(size * rate for size, rate in zip(units, self.schedule.peaks, strict=True))
            trace = trace_of(start, _TakenSteps(self, start), self.curve, updates, new_weights=False)
        if len(self.losses) > BUDGET and self.finite and trace.score:
            trace = replace(trace, score=min(trace.score, _MOST_ODDS))
        if self.warms_up and self.finite and not self.is_whole_run and trace.verdict != "healthy":
            return replace(trace, trial=replace(trace.trial, verdict=None))
        return trace


class _TakenSteps(TrainingSteps):
    def __init__(self, run: _LiveRun, start: Evidence) -> None:
        super().__init__(start.setup, start.graph, start.loss, run.schedule.peaks, iter(()))
        self.losses, self.finite, self._optimizers = run.losses, run.finite, run.optimizers
        self.batch = run.batches[-1][1]
        self._used = {id(value.tensor) for node in start.graph.recorded for value in node.inputs}

    def changes(self) -> Iterator[tuple[Tensor, Tensor]]:
        return (pair for each in self._optimizers for pair in each.changes() if id(pair[0]) in self._used)


def _reworded(text: str) -> str:
    for pattern, words in _OWN_WORDS.items():
        text = re.sub(pattern, words, text)
    return text

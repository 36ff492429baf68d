"""The checks of `diagnose`, on a run's first weights and batches. The run itself is the trial."""

import re
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean, median_low

from torch import Tensor, nn

from skipscope.capture import preserved
from skipscope.diagnosis.findings import MISTAKE_CODES
from skipscope.diagnosis.forecast import FAINT_GAIN, LossCurve
from skipscope.diagnosis.trial import FIRST_TRIAL
from skipscope.errors import SkipscopeError
from skipscope.records import Finding
from skipscope.report import Diagnosis
from skipscope.watching.backward_pass import BackwardPass
from skipscope.watching.initial_optimizer import InitialOptimizer
from skipscope.watching.ledger import LOG
from skipscope.watching.live_trial import LiveTrial
from skipscope.watching.module_names import ModuleNames
from skipscope.watching.recording import Recording
from skipscope.watching.replay import Replay
from skipscope.watching.side_passes import unnoticed

_LOOKS = tuple(FIRST_TRIAL * 4**power for power in range(4))
"""After these steps, a run that has not yet clearly learned is judged again."""
_MOST_BYTES = 2**28
_DOUBT = 0.1
"""A gain that puts an earlier finding in doubt."""
_OWN_WORDS = {
    r" (in|of) the trial": "",
    r", or pass steps= if the run is much longer": ", unless the run is much longer",
    r", and pass it as scheduler= to have it checked": "",
}
"""A diagnosis speaks of its trial and its arguments."""
_ONLY_IN_DIAGNOSE = ("Pass these", "The training loop itself")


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
        looked_well = self.diagnosis.trial.verdict == "healthy" and self._curve.gain() > FAINT_GAIN
        # A penalty on the weights falls with them, and the constant guess's loss too.
        self.is_settled = self._curve.is_clear and (looked_well or not self._has_penalty)
        return not self.is_settled and (ended or steps == _LOOKS[-1] or not looked_well)

    def examine(
        self,
        others: Container[int],
        names: ModuleNames,
        *,
        is_whole_run: bool,
        measures_progress: bool,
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
        losses = {(step, each.whole.structure) for step, each in self._recordings}
        has_one_loss = measures_progress and len(losses) == len({step for step, _ in losses})
        live = LiveTrial(
            self.optimizers,
            self._losses,
            self._rates,
            batches,
            has_one_loss=has_one_loss,
            finite=broken is None,
            is_whole_run=is_whole_run,
        )
        # Without the loop's GradScaler, float16 would lose the gradients.
        with unnoticed(replay, in_float16=False), self._as_at_first(replay.model, others) as later:
            try:
                self.diagnosis = live.diagnose(replay.setup(), later)
            except SkipscopeError as error:
                if not replay.recordings[0].has_loss:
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


def _reworded(text: str) -> str:
    for pattern, words in _OWN_WORDS.items():
        text = re.sub(pattern, words, text)
    return text

"""Notices that a script ends by using a copy of its model, and how much of the training that copy has."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

from skipscope.capture.modules import parameters_of
from skipscope.capture.source import running_line
from skipscope.diagnosis.collectors.loop import OFTEN
from skipscope.diagnosis.collectors.whole_run import UsedCopy
from skipscope.graph.nodes import Line
from skipscope.measurement.sampler import evenly
from skipscope.replay.device_buffer import DeviceBuffer, Reading, is_readable, spread_entries
from skipscope.replay.examples import Examples, keys_of, main_input, put_examples
from skipscope.watching.model_run import ModelRun
from skipscope.watching.model_runs import ModelRuns

_MATRICES, _RUNS = 4, 16


@dataclass
class _Use:
    module: int
    line: Line | None
    weights: list[Reading]
    inputs: Examples | None


@dataclass
class _SinceLastStep:
    """Each is by whether the use was a save."""

    copies: dict[bool, _Use] = field(default_factory=dict)
    trained: set[bool] = field(default_factory=set)


class OtherCopies:
    """It follows a script that trains one model of its design. Several may be parts of an average."""

    def __init__(self, runs: ModelRuns, buffer: DeviceBuffer) -> None:
        self._runs, self._buffer, self._uses = runs, buffer, _SinceLastStep()
        self._run: ModelRun | None = None
        self._places: list[int] = []
        self._first: list[Reading] = []
        self._latest: list[Reading] = []
        self._kinds = weakref.WeakKeyDictionary[nn.Module, str]()
        self._is_reloaded = False

    def before_first_step(self, model: nn.Module) -> None:
        weights = list(parameters_of(model))
        places = [at for at, each in enumerate(weights) if each.ndim > 1 and each.requires_grad]
        self._places = evenly(places, _MATRICES)
        self._first = self._read(model)

    def stepped(self, run: ModelRun) -> None:
        if self._uses.copies or self._uses.trained:
            self._uses = _SinceLastStep()
        if self._run is None:
            self._run = run
            self._places = self._places if len(run.modules) == 1 else []
        elif run is not self._run and run.shapes == self._run.shapes:
            self._places = []
        elif run is self._run and self._places and run.has_modules and _is_sampled(run.steps):
            self._latest = self._read(run.modules[0])  # the script may let go of it before it uses the copy

    def _read(self, module: nn.Module) -> list[Reading]:
        weights: Sequence[Tensor] = list(parameters_of(module))
        chosen = [weights[each] for each in self._places if each < len(weights)]
        if not all(is_readable(each) and each.is_floating_point() for each in chosen):
            return []
        return [self._buffer.put(spread_entries(each.detach().contiguous(), _RUNS)) for each in chosen]

    def loaded(self, module: nn.Module) -> None:
        """The trained model may then be a scratch copy, and the other the real one."""
        self._is_reloaded |= bool(self._run and self._run.trains_module(module))

    def called(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Without gradients, or in eval mode."""
        if self._is_new_use(module, is_saved=False):
            self._note(module, put_examples(main_input(module, args, kwargs), self._buffer), is_saved=False)

    def saved(self, module: nn.Module) -> None:
        if self._is_new_use(module, is_saved=True):
            self._note(module, None, is_saved=True)

    def _is_new_use(self, module: nn.Module, *, is_saved: bool) -> bool:
        """A copy that is used in the first steps is a teacher, or an average that is being updated."""
        if not (self._places and (run := self._run)):
            return False
        if (kind := self._kinds.get(module)) is None:
            is_alike = tuple(each.shape for each in parameters_of(module)) == run.shapes
            is_copy = is_alike and (is_saved or run.steps >= OFTEN)
            kind = self._kinds[module] = (
                "trained" if run.trains_module(module) else "copy" if is_copy else "other"
            )
        if kind == "trained":
            self._uses.trained.add(is_saved)
            self._uses.copies.pop(is_saved, None)
        known = self._uses.copies.get(is_saved)
        return kind == "copy" and not (known and known.module == id(module))

    def _note(self, module: nn.Module, inputs: Examples | None, *, is_saved: bool) -> None:
        if not (is_saved and is_saved in self._uses.trained):
            self._uses.copies[is_saved] = _Use(id(module), running_line(), self._read(module), inputs)

    def judge(self) -> None:
        """At the end of a whole run, once the buffer has been fetched."""
        run = self._run
        if not (run and self._places and self._first and self._latest and not self._is_reloaded):
            return
        for is_saved, use in sorted(self._uses.copies.items()):
            evaluated = run.data.log.latest_keys
            is_compared = use.inputs and not evaluated.isdisjoint(keys_of(use.inputs.array).tolist())
            was_validated = run.data.log.validation is not None
            if use.weights and not is_compared and (was_validated or is_saved not in self._uses.trained):
                first, latest, own = (_joined(each) for each in (self._first, self._latest, use.weights))
                with np.errstate(all="ignore"):
                    moved = (own - first) @ (latest - first) / np.square(latest - first).sum()
                    likeness = own @ latest / np.linalg.norm(own) / np.linalg.norm(latest)
                fact = UsedCopy(use.line, is_saved, float(moved), float(likeness), was_validated)
                run.log.observe("run", fact, run.steps - 1)


def _is_sampled(steps: int) -> bool:
    """Eight times each time that the run doubles in length."""
    return steps >= 2 * OFTEN and steps % 2 ** max(steps.bit_length() - 4, 0) == 0


def _joined(readings: Sequence[Reading]) -> np.ndarray[Any, Any]:
    return np.concatenate([each.array for each in readings]).astype(float)

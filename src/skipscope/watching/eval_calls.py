"""Tells a model's evaluations from its training, and takes from each batch what a log of them needs."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn

from skipscope.capture.modules import unwrapped
from skipscope.capture.outputs import tensors_in
from skipscope.capture.source import running_line
from skipscope.replay.comparison import Comparison
from skipscope.replay.device_buffer import DeviceBuffer, Reading, is_plain
from skipscope.replay.examples import Examples, keys_of, main_input, put_examples
from skipscope.replay.pass_collector import PassCollector
from skipscope.watching.evaluations import EvalBatch, Source
from skipscope.watching.loaders import Loaders
from skipscope.watching.model_run import ModelRun
from skipscope.watching.model_runs import ModelRuns

_MOST_BATCHES, _SAMPLED_BATCHES = 1000, 64
"""Of one set in one evaluation: those whose loss is followed, and those whose examples are too."""
_PATIENCE = 8
"""After so many calls from one place whose outputs met no target, the model is only predicting there."""
_MOST_PLACES, _LOGIT_BYTES, _FRAMES = 16, 2**16, 16


@dataclass
class _Open:
    """A batch whose outputs may yet be compared with targets."""

    run: ModelRun
    place: _Place
    batch: EvalBatch
    comparison: Comparison
    given: tuple[Examples | None, Examples | None] = (None, None)
    """The inputs and the targets that a loader has last given. They may be those of a later batch."""


@dataclass
class _Place:
    source: Source
    is_due: bool
    batches: int = 0
    compared: int = 0

    @property
    def is_followed(self) -> bool:
        patience = _SAMPLED_BATCHES if self.source.is_loader else _PATIENCE
        return self.is_due and self.batches < (_MOST_BATCHES if self.compared else patience)


class EvalCalls:
    """An evaluation is a call of a trained model without gradients, or in another mode than it trains in."""

    def __init__(
        self,
        runs: ModelRuns,
        loaders: Loaders,
        collector: PassCollector,
        buffer: DeviceBuffer,
        listens: Callable[[], bool],
    ) -> None:
        self._runs, self._loaders, self._collector = runs, loaders, collector
        self._buffer, self._listens = buffer, listens
        self._open: _Open | None = None
        self._places: dict[Hashable, _Place] = {}
        self._evaluated: set[ModelRun] = set()
        self._owners = weakref.WeakKeyDictionary[nn.Module, int]()
        self._is_attack = self.is_in_call = False

    def before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """One without gradients, or in eval mode. A batch may go through several modules."""
        run = self._evaluated_run(module)
        if self._open and (
            run is None or (run is self._open.run and unwrapped(module) is not run.modules[0])
        ):
            self.is_in_call = run is not None
            return
        self.close()
        if run and not self._is_attack:
            self._begin(run, main_input(module, args, kwargs))

    def _evaluated_run(self, module: nn.Module) -> ModelRun | None:
        if (number := self._owners.get(module)) is None:
            run = self._runs.of([module])
            number = self._owners[module] = self._runs.numbers[run] if run else -1
        if (run := self._runs.numbered(number)) is None or not run.has_modules:
            return None
        is_training = torch.is_grad_enabled() and run.trains_in_eval_mode
        return run if run.objective.kind.must_beat_constant and not is_training else None

    def _begin(self, run: ModelRun, inputs: Tensor | None) -> None:
        key, source, given = self._loaders.evaluated() or _by_stack()
        if (place := self._places.get((run, key))) is None:
            if len(self._places) == _MOST_PLACES:
                return
            number = sum(each.source.key == source.key for each in self._places.values())
            is_due = run.data.is_due((source.key, number), run.steps)
            source = source._replace(line=source.line or (running_line() if is_due else None), number=number)
            place = self._places[run, key] = _Place(source, is_due)
        if not (place.is_followed and inputs is not None and is_plain(inputs)):
            return
        examples = put_examples(inputs, self._buffer) if place.batches < _SAMPLED_BATCHES else None
        batch = EvalBatch(place.source, len(inputs) if inputs.ndim else 1, examples)
        comparison = Comparison(run.data.loss_form.operators, self._buffer, self._listens)
        self._open, self.is_in_call = _Open(run, place, batch, comparison), True
        place.batches += 1
        if examples and len(given) == 2:
            self._open.given = put_examples(given[0], self._buffer), put_examples(given[1], self._buffer)
        self._evaluated.add(run)

    def after_call(self, result: Any) -> None:
        self.is_in_call = False
        if (current := self._open) is None:
            return
        form, batch = current.run.data.loss_form, current.batch
        outputs = [each for _, each in tensors_in(result) if is_plain(each) and each.is_floating_point()]
        current.comparison.predicted(outputs)
        if form.is_in_model and (scalars := [each for each in outputs if not each.ndim]):
            batch = batch._replace(loss=(self._buffer.put(scalars[0]), 1))
        shapes = [(batch.size, form.classes), *[(batch.size,)] * (form.classes == 1)]
        logits = next((each for each in outputs if each.shape in shapes), None)
        if batch.inputs and logits is not None:
            batch = batch._replace(logits=self._put_logits(logits.detach().reshape(batch.size, -1)))
        current.batch, self._collector.comparison = batch, current.comparison

    def _put_logits(self, logits: Tensor) -> Reading:
        return self._buffer.put(logits[: max(_LOGIT_BYTES * len(logits) // logits.nbytes, 1)])

    def close(self) -> None:
        """The loop has gone on to another batch."""
        if current := self._drop():
            found, batch = current.comparison, current.batch
            batch = batch._replace(
                loss=found.loss or batch.loss, targets=found.targets if batch.inputs else None
            )
            current.place.compared += bool(batch.loss or found.targets)
            self._buffer.then(partial(_add, current.run, batch, current.given))

    def _drop(self) -> _Open | None:
        current, self._open = self._open, None
        if current:
            self._collector.comparison = None
            self._collector.update_modes()
        return current

    def before_backward(self, *, is_for_inputs: bool) -> None:
        """A batch with gradients was no evaluation. After an attack on one, none is until the next step."""
        if self._open:
            self._drop()
            self._is_attack |= is_for_inputs

    def run_began(self) -> None:
        self._owners.clear()

    def end_round(self) -> None:
        """At a step, and at the end."""
        self._is_attack = False
        if self._places:
            self.close()
            for run in self._evaluated:
                run.data.end_round()
            self._places, self._evaluated = {}, set()


def _by_stack() -> tuple[object, Source, list[Tensor]]:
    """Batches that come from no loader belong together if the same calls have led to them."""
    frames = islice(walk_stack(sys._getframe()), _FRAMES)
    key = hash(tuple((id(each.f_code), number) for each, number in frames))
    return key, Source(key, None, is_loader=False, is_trained_on=False), []


def _add(run: ModelRun, batch: EvalBatch, given: tuple[Examples | None, Examples | None]) -> None:
    """The targets that came with the inputs stand in for those that no operation of PyTorch has read."""
    inputs, targets = given
    lacks_targets = not (batch.targets and batch.targets.shape[0] == batch.size)
    if lacks_targets and inputs and batch.inputs and inputs.kept == batch.inputs.kept:
        is_same = (keys_of(inputs.array) == keys_of(batch.inputs.array)).all()
        batch = batch._replace(targets=targets) if is_same else batch
    with run.log.guarded("An evaluation was not followed"):
        run.data.log.add(batch)

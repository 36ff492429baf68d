"""Decides which of the user's passes are recorded, and what is copied and measured in each."""

import weakref
from collections.abc import Callable, Container, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from torch import Tensor, nn

from skipscope._utils._torch import tensor_tables
from skipscope.capture.compiled import CompiledGraph
from skipscope.capture.modules import joined, members, parameters_of, unwrapped
from skipscope.capture.passive import PassiveRecorder
from skipscope.capture.passive_tracker import ModelCall
from skipscope.graph import Node, Value
from skipscope.replay import LOG, budget
from skipscope.replay.copies import Copies, EvalCopies
from skipscope.replay.device_buffer import DeviceBuffer, Reading, is_readable
from skipscope.replay.layer_probe import LayerProbe
from skipscope.replay.module_names import ModuleNames
from skipscope.replay.origins import Origins
from skipscope.replay.recording import Recording
from skipscope.replay.weight_holders import WeightHolders

_MOST_NEW_MODELS, _MOST_FAULTS = 1024, 3
"""Both count from the start of the latest run."""
_MOST_WITHOUT_STEP = 5 * budget.LONGEST_PASS
"""After so many operations without an optimiser's step, the code is taken for no training."""


class _Probes:
    """Shows a pass to its copies and to the probes of its layers."""

    def __init__(self, copies: Copies | None, origins: Origins) -> None:
        self.copies, self.layers, self._origins = copies, list[LayerProbe](), origins

    def keep(self, value: Value, tensor: Tensor) -> None:
        if self.copies:
            self.copies.keep(value, tensor)
            if value.node is None and value.varies:
                value.origins = self._origins.of(tensor)

    def signal(self, value: Value, tensor: Tensor) -> None:
        for each in self.layers:
            each.signal(value, tensor)

    def operation(self, node: Node, args: Any, kwargs: Any, result: Tensor) -> None:
        for each in self.layers:
            each.operation(node, args, kwargs, result)
        if self.copies:
            self.copies.operation(node, args, kwargs, result)


class Evaluation(NamedTuple):
    """A request for the record of a model's next pass in eval mode."""

    known: Container[str]
    """The names of the tensors that need no copy."""
    deliver: Callable[[Recording], None]


class PassRecorder:
    def __init__(
        self, buffer: DeviceBuffer, listens: Callable[[], bool], is_trained: Callable[[nn.Module], bool]
    ) -> None:
        self.has_runs = False
        self.keeps_passes = True
        """Whether the passes are wanted whole, with copies of their data."""
        self.samples: list[LayerProbe] = []
        """These are shown the coming passes."""
        self.evaluations = weakref.WeakKeyDictionary[nn.Module, Evaluation]()
        self.first_rows = LayerProbe(buffer)
        """Measures each model's first pass."""
        self.names, self.holders, self.origins = ModuleNames(), WeightHolders(), Origins(listens)
        self.error: Exception | None = None
        """The latest that has ended a record."""
        self.recorder: PassiveRecorder | None = None
        """That of the pass in progress, if it is being recorded."""
        self.buffer, self._listens, self._is_trained = buffer, listens, is_trained
        self._paths, self._numbers = weakref.WeakKeyDictionary[nn.Module, str](), count()
        self._keeping: PassiveRecorder | None = None
        """It outlasts a pass, since a later loss may use an earlier pass's results."""
        self._interrupted: tuple[PassiveRecorder | None, Evaluation] | None = None
        self._calls: list[ModelCall] = []
        self._latest: Callable[[], nn.Module | None] = lambda: None
        self._new_models = self._faults = self._without_step = self._copied_without_step = 0
        self._graph_results: list[Value | None] | None = None
        self._first_weights: dict[int, Reading] = {}

    def was_called(self, module: nn.Module) -> bool:
        return module in self._paths

    def missed_call(self, model: nn.Module) -> None:
        """Its weights are still the first, and will stand in those of the first pass that is recorded."""
        weights = [each for each in parameters_of(model) if id(each) not in self._first_weights]
        if all(map(is_readable, weights)) and sum(each.nbytes for each in weights) <= budget.WEIGHTS:
            self._first_weights.update({id(each): self.buffer.put(each) for each in weights})
        self.keeps_passes = True

    def restart(self) -> None:
        """Between two passes, have the weights copied again."""
        self.first_rows.close()
        self._keeping, self.keeps_passes, self.first_rows = None, True, LayerProbe(self.buffer)
        self._first_weights.clear()

    def split_at_leaves(self) -> bool:
        """The loop cuts its graph into stages. Returns whether that is news, which spoils earlier records."""
        if self._keeping is None or self._keeping.tracker.splits_at_leaves:
            return False
        self._keeping.tracker.splits_at_leaves = True
        if copies := _probes_of(self._keeping).copies:
            copies.has_earlier_weights = True
        return True

    def run_began(self) -> None:
        self.has_runs = True
        self._new_models = self._faults = self.holders.searches = 0

    def begin_call(self, module: nn.Module, args: Any, kwargs: Any, *, with_gradients: bool) -> bool:
        """Whether it is recorded."""
        if not module.training and (asked := self.evaluations.pop(unwrapped(module), None)):
            self._interrupted, self.recorder = (self.recorder, asked), self._eval_recorder(asked)
        elif not with_gradients:
            if not (self.recorder and self.recorder.guarded(self.recorder.reads_signal, args)):
                return False
        elif not self._prepare(module):
            return False
        recorder, path = self.recorder, self._path(module)
        assert recorder
        probes = _probes_of(recorder)
        if probes.copies:
            probes.copies.is_thorough = not (self._interrupted or self._is_trained(module))
            recorder.guarded(probes.copies.begin_model, path, module)
        if not self._interrupted:
            probes.layers = [
                *self.samples,
                *[self.first_rows] * bool(probes.copies and probes.copies.is_thorough),
            ]
        recorder.guarded(recorder.begin_model, module, path, args, kwargs)
        return True

    def end_call(self, args: Any, result: Any) -> None:
        recorder = self.recorder
        assert recorder
        call = recorder.guarded(recorder.end_model, args, result)
        if copies := _probes_of(recorder).copies:
            copies.end_model()
        if self._interrupted:
            (self.recorder, asked), self._interrupted = self._interrupted, None
            if call and (record := self._record(recorder, None, [call])):
                self.buffer.then(lambda: (recording := record()) and asked.deliver(recording))
        elif call:
            self._calls.append(call)

    def end_pass(
        self, loss: Tensor | None, gradient: Tensor | None = None
    ) -> tuple[Callable[[], Recording | None] | None, int]:
        """What makes its recording once the buffer has been fetched, and the number of its operations."""
        recorder, self.recorder, calls, self._calls = self.recorder, None, self._calls, []
        if recorder is None and self._keeping and loss is not None and self._keeping.tracker.knows(loss):
            recorder = self._keeping  # it was made before the last backward pass
        if recorder is None:
            return None, 0
        operations, recorder.operations = recorder.operations, 0
        self._without_step += operations
        record = None
        if recorder is self._keeping:
            value = None if loss is None else recorder.guarded(recorder.value_of, loss)
            if value and gradient is not None and gradient < 0:
                value = recorder.guarded(recorder.negated, value)
            record = self._record(recorder, value, calls)
            recorder.guarded(recorder.end_pass)
            if copies := _probes_of(recorder).copies:
                self._copied_without_step += copies.end_pass()
        if recorder.error:
            LOG.debug("A pass could not be recorded.", exc_info=recorder.error)
            self.error, self._faults, self._keeping = (
                recorder.error.with_traceback(None),
                self._faults + 1,
                None,
            )
        return record, operations

    def resume(self) -> bool:
        """Between two passes, for a loss of what a model has returned in the first. False if none is kept."""
        if self.recorder is None and self._keeping:
            self.recorder, self._keeping.is_between_passes = self._keeping, True
        return self.recorder is not None

    def end_step(self, *, keeps_passes: bool) -> None:
        self.keeps_passes, self._without_step, self._copied_without_step = keeps_passes, 0, 0
        if not keeps_passes and self._keeping:
            self._keeping, self.first_rows = None, LayerProbe(self.buffer)
        if not keeps_passes and self._first_weights:
            self._first_weights.clear()

    def begin_graph(self, graph: CompiledGraph, args: Sequence[Any]) -> None:
        """A compiled graph is about to run."""
        recorder, self._graph_results = self.recorder, None
        if recorder is None or not recorder.is_wanted:
            return
        if recorder.tracker.model:
            recorder.tracker.model.is_compiled = True
        try:
            self._graph_results = graph.record(recorder, args)
        except Exception as error:  # its results then come from operations that were not seen
            LOG.debug("A compiled graph could not be recorded.", exc_info=error)

    def end_graph(self, args: Sequence[Any], results: Sequence[Any]) -> None:
        if self.recorder and self.recorder.is_wanted:
            self.recorder.guarded(self.recorder.note_results, args, results, self._graph_results)

    def _prepare(self, module: nn.Module) -> bool:
        """Choose the recorder for a call with gradients."""
        if module is self._latest() and not (self.keeps_passes or self.samples or self.recorder):
            return False
        self._latest = weakref.ref(module)
        if module not in self._paths and self._new_models < _MOST_NEW_MODELS:
            self._new_models += 1
            self.keeps_passes |= any(each.requires_grad for each in parameters_of(module))
            self._path(module)
            self.names.note_call(module)
            self.holders.note(module)
        if self.recorder and self.recorder.operations > budget.LONGEST_PASS:  # no backward pass may follow
            self.end_pass(None)
            self._keeping = None
        is_in_vain = (
            self._without_step > _MOST_WITHOUT_STEP or self._copied_without_step > budget.FIRST_BATCHES * 3
        )
        if self._faults >= _MOST_FAULTS or is_in_vain:
            self.recorder = None
        elif self.keeps_passes:
            self._keeping = self._keeping or self._new_recorder(Copies(self.buffer, self._first_weights))
            self.recorder = self._keeping
        elif self.samples and self.recorder is None:
            self.recorder = self._new_recorder(None)
        return self.recorder is not None

    def _new_recorder(self, copies: Copies | None) -> PassiveRecorder:
        probes, longest = _Probes(copies, self.origins), 2 * budget.LONGEST_PASS
        return PassiveRecorder(probes, self._listens, longest, is_for_replay=copies is not None)

    def _eval_recorder(self, asked: Evaluation) -> PassiveRecorder:
        recorder = self._new_recorder(copies := EvalCopies(self.buffer, asked.known))
        copies.names = recorder.tracker.names
        return recorder

    def _path(self, module: nn.Module) -> str:
        if module not in self._paths:
            inner = unwrapped(module)
            self._paths[module] = self._paths.setdefault(inner, f"#{next(self._numbers)}")
        return self._paths[module]

    def _record(
        self, recorder: PassiveRecorder, loss: Value | None, calls: list[ModelCall]
    ) -> Callable[[], Recording | None] | None:
        if recorder.error:
            return None
        return partial(self._recording, recorder, loss, calls)

    def _recording(
        self, recorder: PassiveRecorder, loss: Value | None, calls: list[ModelCall]
    ) -> Recording | None:
        """Sharded weights are told apart by their names, since other tensors stand for them in a pass."""
        tracker = recorder.tracker
        weights = {id(weight): value for value, weight in tracker.loose_weights.items()}
        if (recording := Recording.of(loss, calls, tracker.names, weights)) is None:
            return None
        models = {call.path: model for call in recording.whole.calls if (model := call.module()) is not None}
        for path, model in models.items():
            for member in members(model):
                for name, tensor in (
                    each for table in tensor_tables(member.module) for each in table.items()
                ):
                    own = joined(joined(path, member.path).rstrip("."), name)
                    first = None if tensor is None else tracker.name_of(tensor) or own
                    if first and (value := tracker.named(first)):
                        weights[id(tensor)] = value
                        recording.renamed |= {} if first.partition(".")[0] in models else {first: own}
        if recording.renamed:
            recording.names = {
                value: recording.renamed.get(name, name) for value, name in tracker.names.items()
            }
        copies = _probes_of(recorder).copies
        recording.has_earlier_weights = copies is not None and copies.has_earlier_weights
        recording.titles = self.names.titles(models)
        return recording


def _probes_of(recorder: PassiveRecorder) -> _Probes:
    assert isinstance(recorder.tracker.probe, _Probes)
    return recorder.tracker.probe

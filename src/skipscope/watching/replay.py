"""Recorded passes as the model, the batches and the loss that a diagnosis takes."""

from collections.abc import Container, Sequence
from dataclasses import replace
from statistics import mode
from typing import Any

import torch
from torch import Tensor, nn

from skipscope._torch import tree_leaves
from skipscope.capture import Batch
from skipscope.capture.batch_reader import BatchReader
from skipscope.capture.loaders import LABEL_KEYS
from skipscope.capture.modules import device_of, unwrapped
from skipscope.capture.outputs import tensors_in
from skipscope.diagnosis.training_setup import TrainingSetup
from skipscope.graph import Value
from skipscope.watching.module_names import ModuleNames
from skipscope.watching.recording import Program, Recording, arguments_of, module_of, shapes_of
from skipscope.watching.tape import context_of


class Models(nn.Module):
    """Several calls of modules, and the operations between them, as one module."""

    def __init__(self, programs: list[Program], names: ModuleNames) -> None:
        super().__init__()
        modules = list(dict.fromkeys(unwrapped(module_of(node)) for node in programs[0].calls))
        for module, path in zip(modules, names.of(modules), strict=True):
            name = path.replace(".", "/")
            self.add_module(f"{name}#{len(list(self.children()))}" if hasattr(self, name) else name, module)
        held = set(map(id, self.parameters()))
        loose = {
            id(each.tensor): each.tensor
            for each in programs[0].inputs
            if isinstance(each.tensor, nn.Parameter)
        }
        self.other_weights = nn.ParameterList(each for key, each in loose.items() if key not in held)
        self.generators = programs[0].generators  # which `preserved` finds here, and rewinds
        by_shapes = {shapes_of(each.data): each for each in reversed(programs)}
        # Held in a closure, where `preserved` does not look for state to save.
        self._program = lambda data: by_shapes.get(shapes_of(data), programs[0])

    def forward(self, *data: Tensor) -> Tensor | tuple[Tensor, ...]:
        program = self._program(data)
        results = program.run(dict(zip(program.data, data, strict=True)), _device(self))
        return results[0] if len(results) == 1 else tuple(results)


class Replay:
    """Made of the recordings that took the commonest path."""

    def __init__(
        self,
        recordings: Sequence[Recording],
        others: Container[int],
        names: ModuleNames,
        weight: int = 1,
    ) -> None:
        """`others` are the ids of weights that other optimisers train. The loss is multiplied by `weight`."""
        structures = [each.whole.structure for each in recordings]
        commonest = mode(structures)
        self.recordings = [each for each, own in zip(recordings, structures, strict=True) if own == commonest]
        cuts = [each.cut(others) for each in self.recordings]
        first, self._weight = cuts[0][0], weight
        self._is_one_call = len(first.nodes) == 1
        self.model = (
            unwrapped(module_of(first.nodes[0]))
            if self._is_one_call
            else Models([each for each, _ in cuts], names)
        )
        self.autocast = context_of(first.calls[0]).autocast
        losses = [(model, loss) for model, loss in cuts if loss]
        self._targets = _target_positions([loss for _, loss in losses], first)
        self._losses = {
            shapes_of(model.results[:1] + self._targets_of(loss)): (model.results, loss)
            for model, loss in reversed(losses)
        }
        self._first_loss = (first.results, losses[0][1]) if losses else None
        self.generators = self.recordings[0].whole.generators
        in_model = set(self.model.modules())
        in_loss = (unwrapped(module_of(node)) for _, loss in losses[:1] for node in loss.calls)
        self.loss_modules = [each for each in dict.fromkeys(in_loss) if each not in in_model]
        self.batches = [self._batch(*each) for each in cuts]

    @property
    def name(self) -> str:
        if self._is_one_call:
            return type(self.model).__name__
        return " and ".join(name for name, _ in self.model.named_children() if name != "other_weights")

    def setup(self, *, with_loss: bool = True) -> TrainingSetup:
        loss = (lambda *pair: self._loss(*pair)) if with_loss and self._first_loss else None
        batches = (
            self.batches if loss else [replace(each, labels=None, targets=None) for each in self.batches]
        )
        first = batches[0]
        if first.non_finite():  # which `bad_data` will report
            first = first.map(lambda tensor: tensor.nan_to_num(0, 0, 0))
        return TrainingSetup(self.model, first, BatchReader(self.model, loss, None), batches, loss)

    def _loss(self, output: Any, targets: Any) -> Tensor:
        assert self._first_loss
        outputs = [tensor for _, tensor in tensors_in(output)]
        given = tree_leaves(targets) if self._targets else []
        results, program = self._losses.get(shapes_of(outputs[:1] + given), self._first_loss)
        known = dict(zip(results, outputs, strict=False)) | dict(
            zip(self._targets_of(program), given, strict=True)
        )
        (loss,) = program.run(known, _device(self.model))
        return loss if self._weight == 1 else loss * self._weight

    def _targets_of(self, loss: Program) -> list[Value]:
        data = loss.data
        return [data[position] for position in self._targets]

    def _batch(self, model: Program, loss: Program | None) -> Batch:
        if self._is_one_call:
            args, kwargs = arguments_of(model.nodes[0], {})
        else:
            args, kwargs = tuple(value.tensor for value in model.data), {}
        targets = tuple(value.tensor for value in self._targets_of(loss)) if loss else ()
        if loss and not targets and not any(value.shape for value in loss.inputs):  # the model's own loss
            given = [kwargs[key] for key in LABEL_KEYS if key in kwargs] or args[1:]
            targets = tuple(each for each in given if isinstance(each, Tensor))[-1:]
        batch = Batch(args, kwargs, targets=targets[0] if len(targets) == 1 else targets or None)
        if len(targets) == 1 and batch.tensors and batch.count in batch.targets.shape[:2]:
            return replace(batch, labels=batch.targets)
        return batch


def _target_positions(losses: list[Program], model: Program) -> list[int]:
    """Those of a loss's data that belong to a batch. The others are constants, such as class weights."""
    count = next((value.shape[0] for value in model.data if value.shape), None)
    columns = zip(*(each.data for each in losses), strict=True)
    return [
        position
        for position, (first, *later) in enumerate(columns)
        if first.shape and (count in first.shape[:2] or not all(_is_same(first, each) for each in later))
    ]


def _is_same(first: Value, second: Value) -> bool:
    assert first.tensor is not None and second.tensor is not None
    return torch.equal(first.tensor.to_dense(), second.tensor.to_dense())


def _device(model: nn.Module) -> torch.device:
    return device_of(model) or torch.device("cpu")

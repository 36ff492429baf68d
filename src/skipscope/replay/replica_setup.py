"""Makes a training set-up of a run's recorded passes: a replica, its batches, its loss and its optimisers."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import mode
from typing import Any

import torch
from torch import Tensor

from skipscope._utils._torch import tree_leaves
from skipscope.capture import Batch
from skipscope.capture.batch_reader import BatchReader
from skipscope.capture.outputs import scored_by
from skipscope.graph import Value
from skipscope.graph.nodes import ancestors
from skipscope.replay import budget
from skipscope.replay.program import Program, size_of
from skipscope.replay.recording import Parts, Recording
from skipscope.replay.replay import Replay
from skipscope.replay.replica import Replica, bind
from skipscope.report.wording import place
from skipscope.trials.loss_graph import is_prediction
from skipscope.trials.training_setup import TrainingSetup

_FEWEST_EXAMPLES = 16
"""A batch is not made smaller than this."""
_COPIES_IN_PROBES, _COPIES_IN_TRIALS, _SIGNAL_COPIES = 5, 11, 3
"""How many times over the checks hold the weights, and a pass's signals."""
_TOO_LARGE = "the model is too large for the watch's budget"


class ReplicaSetup:
    """Made of the recordings that took the commonest path. Use it in isolation."""

    def __init__(
        self, recordings: Sequence[Recording], own: Container[int], others: Container[int], factor: float = 1
    ) -> None:
        """The loss is multiplied by `factor`.

        `own` and `others` are the ids of the weights that this run's optimisers train, and that others do.
        """
        commonest = mode(each.structure for each in recordings)
        passes = [each.cut(others) for each in recordings if each.structure == commonest]
        self.first, self.factor = passes[0], factor
        kept = [each for each in passes if _examples_kept(each) or each is self.first]
        self.passes = [each for each in kept if len(each.sources) == len(self.first.sources)]
        weights = self.first.recording.weights
        trained = {value for key, value in weights.items() if key in own}
        self.replica = Replica(self.passes, trained.__contains__)
        theirs = {value for key, value in weights.items() if key in others}
        for value in theirs.intersection(self.first.model.constants, self.replica.tensors):
            self.replica.tensors[value].requires_grad_(False)
        self._is_shared = not theirs.isdisjoint(self.first.recording.whole.constants)
        """Another run trains some of its weights, and may have changed them since they were copied."""
        self.examples, self.obstacle = self._size()
        self._targets = _target_positions([each.loss for each in self.passes if each.loss], self.first.count)
        self.batches = [self.batch(index) for index in range(len(self.passes))]

    @property
    def is_reduced(self) -> bool:
        return self.examples < self.first.count

    @property
    def affords_trials(self) -> bool:
        return (
            self.obstacle is None and self._affordable(_COPIES_IN_TRIALS, budget.TRIAL_FLOPS) >= self.examples
        )

    def _size(self) -> tuple[int, str | None]:
        """The number of examples that the replica is run on, and why it cannot be run if it cannot."""
        first, kept = self.first, _examples_kept(self.first)
        whole = first.recording.whole
        if node := first.model.hidden_node or whole.hidden_node:
            where = place(replace(node, module=first.path(node.module) or ""))
            return kept, f"an operation {where} is hidden from the watch, or is not one of PyTorch's own"
        constants = (*first.model.constants, *whole.constants)
        if not kept or any(each.tensor is None or each.tensor.shape != each.shape for each in constants):
            return kept, _TOO_LARGE
        if first.count < 2 or not first.sources or first.sources[0].batch is None:
            return kept, "its inputs are no batch of two or more examples"
        examples = min(kept, self._affordable(_COPIES_IN_PROBES, budget.PROBED_FLOPS))
        if examples < min(first.count, _FEWEST_EXAMPLES) or len(first.nodes) > budget.PROBED_OPERATIONS:
            return kept, _TOO_LARGE
        return examples, None

    def _affordable(self, copies: int, flops: float) -> int:
        whole = self.first.recording.whole
        room = budget.PROBES - copies * sum(map(size_of, whole.constants))
        signals = _SIGNAL_COPIES * (whole.bytes + sum(map(size_of, whole.data)))
        return int(self.first.count * min(room / (signals or 1), flops / (whole.flops or 1), 2))

    def setup(self) -> TrainingSetup:
        loss = (lambda *pair: self._loss(*pair)) if self.first.loss else None
        model, first = self.replica.model, self.batches[0]
        if first.non_finite():  # which `bad_data` will report
            first = first.map(lambda tensor: tensor.nan_to_num(0, 0, 0))
        return TrainingSetup(
            model,
            first,
            BatchReader(model, loss, None),
            self.batches,
            loss,
            has_eval_mode=self.replica.has_evaluation,
        )

    def _loss(self, output: Any, targets: Any) -> Tensor:
        parts = self.passes[self.replica.latest]
        assert parts.loss
        replay = Replay({}, self.replica.tensors)
        bind(replay, parts.model.results, tree_leaves(output))
        bind(replay, self.targets_of(parts), tree_leaves(targets) if self._targets else [])
        (loss,) = replay.run(parts.loss)
        return loss if self.factor == 1 else loss * self.factor

    def targets_of(self, parts: Parts) -> list[Value]:
        return [parts.loss.data[position] for position in self._targets] if parts.loss else []

    def batch(self, index: int, given: Mapping[Value, Tensor] | None = None) -> Batch:
        """That of a pass, or the `given` tensors in its place."""
        parts = self.passes[index]

        def numbers(value: Value) -> Tensor:
            tensor = given.get(value, value.tensor) if given else value.tensor
            if tensor is None:
                tensor = torch.zeros((), dtype=value.dtype).expand(value.shape)
            if given or not value.batch or not (self.is_reduced and self.examples):
                return tensor
            return tensor.narrow(value.batch.axis, 0, min(self.examples, tensor.shape[value.batch.axis]))

        targets = tuple(map(numbers, self.targets_of(parts) or _labels_among_inputs(parts)))
        batch = Batch((*map(numbers, parts.sources), index), {})
        batch = replace(batch, targets=targets[0] if len(targets) == 1 else targets or None)
        is_dense = len(targets) == 1 and targets[0].layout == torch.strided
        if is_dense and batch.tensors and batch.count in batch.targets.shape[:2]:
            return replace(batch, labels=batch.targets)
        return batch

    def agrees_with(self, recorded: float, replayed: float | None) -> bool:
        """Whether the replica gave the first pass's loss. On fewer examples, a sum is first scaled up."""
        has_other_weights = self._is_shared or self.first.recording.has_earlier_weights
        if replayed is None or not math.isfinite(recorded) or has_other_weights:
            return True
        recorded *= self.factor
        if self.is_reduced and recorded * replayed > 0:
            share = self.examples / self.first.count
            if replayed / recorded < math.sqrt(share):
                self.factor, replayed = self.factor / share, replayed / share
        if self.first.recording.whole.is_random:
            return math.isfinite(replayed)
        return math.isclose(recorded, replayed, rel_tol=0.6 if self.is_reduced else 0.1, abs_tol=1e-2)

    def with_numbers(self, weights: Mapping[int, Tensor]) -> dict[Tensor, Tensor]:
        """For each copy of one of these weights, the numbers that are given for it. Shards are of no use."""
        pairs = [(self.weights[key], numbers) for key, numbers in weights.items() if key in self.weights]
        is_whole = all(own.shape == numbers.shape for own, numbers in pairs)
        return {own: numbers.to(own, copy=True) for own, numbers in pairs} if is_whole else {}

    @cached_property
    def weights(self) -> dict[int, Tensor]:
        """By the id of each of the user's weights, its copy."""
        found = (
            (key, self.replica.tensors.get(value)) for key, value in self.first.recording.weights.items()
        )
        return {key: tensor for key, tensor in found if tensor is not None}


def _examples_kept(parts: Parts) -> int:
    """How many examples all of a pass's data were copied for. 0 if some are missing."""
    counts = [parts.count]
    for value in (*parts.model.data, *(parts.loss.data if parts.loss else ())):
        if value.tensor is None:
            return 0
        if value.batch:
            counts.append(value.tensor.shape[value.batch.axis])
    return min(counts)


def _labels_among_inputs(parts: Parts) -> list[Value]:
    """Those of a model that returns its own loss: the input that the loss reads, beside the predictions."""
    if not parts.loss:
        return []
    behind = ancestors(parts.loss.results, is_prediction)
    if not all(not each.shape for each in parts.loss.inputs):
        return []
    features = ancestors([scored_by(parts.loss.results[0])])
    read = [each for each in parts.sources if each in behind and each.shape]
    return sorted(read, key=features.__contains__)[:1]


def _target_positions(losses: list[Program], count: int) -> list[int]:
    """Those of a loss's data that belong to a batch. The others are constants, such as class weights."""
    columns = zip(*(each.data for each in losses), strict=False)
    return [
        position
        for position, (first, *later) in enumerate(columns)
        if first.shape and (count in first.shape[:2] or not all(_is_same(first, each) for each in later))
    ]


def _is_same(first: Value, second: Value) -> bool:
    if first.tensor is None or second.tensor is None:
        return False
    return torch.equal(first.tensor.to_dense(), second.tensor.to_dense())

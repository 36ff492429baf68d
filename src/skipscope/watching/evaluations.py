"""Compares what a run is evaluated on with what it trains on, and follows the loss of its evaluations.

All of this runs once the numbers have been fetched from the device.
"""

import math
import zlib
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from skipscope.diagnosis.collectors.whole_run import Classes, EvaluatedSet, Evaluations, TrainingData
from skipscope.graph.nodes import Line
from skipscope.replay.backward_pass import BackwardPass
from skipscope.replay.device_buffer import Reading
from skipscope.replay.examples import Examples, keys_of
from skipscope.watching.data_summary import DataSummary

_MOST_SETS, _FIRST_BATCHES, _FEWEST_REPEATS = 8, 8, 100
_MOST_EXAMPLES, _MOST_CLASSES, _ALL = 2**18, 2**15, 0.995


class Source(NamedTuple):
    """Where the batches of an evaluation come from."""

    key: Hashable
    """The same in each evaluation."""
    line: Line | None
    is_loader: bool
    is_trained_on: bool
    number: int = 0
    """Of those with the same key, how many come before it in an evaluation."""


class EvalBatch(NamedTuple):
    source: Source
    size: int
    inputs: Examples | None = None
    targets: Examples | None = None
    logits: Reading | None = None
    """[examples, classes], of the first examples."""
    loss: tuple[Reading, float] | None = None


class _Round:
    """One evaluation of one set."""

    def __init__(self, source: Source) -> None:
        self.source, self.data, self.has_targets = source, DataSummary(), False
        self.confusion = Counter[tuple[int, int]]()
        self.examples, self._losses = 0, list[tuple[float, int]]()

    def add(self, batch: EvalBatch) -> None:
        loss = float(batch.loss[0]) / batch.loss[1] if batch.loss else None
        if batch.inputs:
            self.data.add(batch.inputs, batch.targets)
        if batch.logits and batch.targets and batch.targets.shape.numel() == batch.size:
            own = self._classify(batch.logits.tensor.float(), torch.tensor(batch.targets.array[:, 0]))
            loss = own if loss is None else loss
        self.examples += batch.size
        self.has_targets |= bool(batch.targets or batch.loss)
        self._losses += [] if loss is None else [(loss, batch.size)]

    def _classify(self, logits: torch.Tensor, labels: torch.Tensor) -> float | None:
        """Returns the cross-entropy, for a script that only counts the right answers."""
        logits, labels = logits[: len(labels)], labels[: len(logits)]
        logits = F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
        is_class = (labels == labels.round()) & (labels >= 0) & (labels < logits.shape[1])
        if not is_class.all():
            return None
        self.confusion.update(zip(labels.long().tolist(), logits.argmax(1).tolist(), strict=True))
        return float(F.cross_entropy(logits, labels.long()))

    @property
    def loss(self) -> float | None:
        total = sum(count for _, count in self._losses)
        return sum(loss * count for loss, count in self._losses) / total if total else None


class EvaluationLog:
    def __init__(self) -> None:
        self.latest_keys: set[int] = set()
        """Those of the examples in the latest evaluation."""
        self._training, self.steps, self._repeated = DataSummary(), 0, 0.0
        self._repeats = self._relabelled = 0
        self._label_counts, self._last_steps = Counter[float](), dict[float, int]()
        self._rounds: dict[Hashable, _Round] = {}
        self._sets: dict[Hashable, EvaluatedSet] = {}
        self._lowest_keys: dict[Hashable, int] = {}
        self._first_batches: list[int] = []
        self._has_held_out = False

    def restart(self) -> None:
        self._training, self._repeated, self._sets = DataSummary(), 0.0, {}

    @property
    def knows_examples(self) -> bool:
        """Whether the training's have begun to repeat, or are too many to wait for that."""
        return self._repeated > _ALL or self._training.examples > _MOST_EXAMPLES

    def trained(self, passes: Sequence[BackwardPass]) -> None:
        for each in passes:
            if each.examples:
                distinct = len(self._training.targets)
                if len(self._first_batches) < _FIRST_BATCHES:
                    self._first_batches.append(zlib.crc32(each.examples.array.tobytes()))
                repeats = self._training.add(each.examples, each.labels)
                if followed := len(repeats) + max(len(self._training.targets) - distinct, 0):
                    weight = min(followed / _FEWEST_REPEATS, 1)
                    self._repeated += weight * (len(repeats) / followed - self._repeated)
                self._add_labels(each, repeats)

    @property
    def first_batches(self) -> int | None:
        """A hash of them. None if some are alike, as made-up batches are."""
        batches = self._first_batches
        return hash(tuple(batches)) if len(set(batches)) == _FIRST_BATCHES else None

    def _add_labels(self, current: BackwardPass, repeats: list[tuple[float | None, float | None]]) -> None:
        """With a second input, the first may rightly have several targets."""
        labels = current.labels
        if (
            labels
            and labels.is_discrete
            and labels.shape.numel() == labels.kept
            and len(self._last_steps) < _MOST_CLASSES
        ):
            self._label_counts.update(classes := labels.reading.array.tolist())
            self._last_steps.update(dict.fromkeys(classes, self.steps))
        if current.has_one_input and repeats and repeats[0][1] is not None:
            self._repeats += len(repeats)
            self._relabelled += sum(old != new for old, new in repeats)

    def add(self, batch: EvalBatch) -> None:
        """One line may evaluate first the training examples and then others."""
        inputs = None if batch.source.is_loader else batch.inputs
        seen = self._training.share_of(keys_of(inputs.array).tolist()) if inputs else None
        key = batch.source.key, batch.source.number, seen == 1
        if key in self._rounds or len(self._rounds) < _MOST_SETS:
            self._rounds.setdefault(key, _Round(batch.source)).add(batch)

    def end_round(self, training_loss: float) -> None:
        rounds, self._rounds = self._rounds, {}
        self.latest_keys = {key for each in rounds.values() for key in each.data.targets}
        for key, latest in rounds.items():
            earlier, classes = self._sets.pop(key, None), self._classes(latest.confusion)
            losses, accuracies = (earlier.losses, earlier.accuracies) if earlier else ((), ())
            seen = self._training.share_of(list(latest.data.targets)) or 0.0
            lowest = min(latest.data.targets, default=0)
            is_fixed = earlier is None or (
                earlier.is_fixed
                and (self._lowest_keys[key] == lowest or latest.examples > latest.data.examples)
            )
            self._lowest_keys[key], self._sets[key] = (
                lowest,
                EvaluatedSet(
                    latest.source.line,
                    latest.data.profile()._replace(examples=latest.examples),
                    1.0 if latest.source.is_trained_on else seen,
                    has_own_loader=latest.source.is_loader and not latest.source.is_trained_on,
                    has_targets=latest.has_targets,
                    is_fixed=is_fixed,
                    training_loss=training_loss,
                    losses=losses if latest.loss is None else (*losses, (self.steps, latest.loss)),
                    accuracies=(*accuracies, classes.accuracy) if classes else accuracies,
                    classes=classes,
                ),
            )
            self._has_held_out |= self._sets[key].seen < 1 / 2
        self._sets = dict(list(self._sets.items())[-_MOST_SETS:])
        self._lowest_keys = {key: self._lowest_keys[key] for key in self._sets}

    def _classes(self, confusion: Counter[tuple[int, int]]) -> Classes | None:
        """Labels are matched with classes one to one, from the commonest pair down."""
        if not (total := confusion.total()):
            return None
        matches, labels, right = dict[int, int](), Counter[int](), 0
        for (label, predicted), count in confusion.most_common():
            labels[label] += count
            if label not in matches and predicted not in matches.values():
                matches[label], right = predicted, right + count
        moved = tuple(sorted((label, each) for label, each in matches.items() if label != each))
        recent = {each for each, step in self._last_steps.items() if step >= self.steps / 2}
        return Classes(
            sum(count for (label, each), count in confusion.items() if label == each) / total,
            max(labels.values()) / total,
            right / total,
            moved,
            are_trained=recent.issuperset(np.ravel(moved).tolist()),
        )

    @property
    def validation(self) -> EvaluatedSet | None:
        """The held-out set that is evaluated most often. Of two, one may be the training set unaugmented."""
        held_out = (each for each in self._sets.values() if each.seen < 1 / 2 and each.losses)
        return max(held_out, key=lambda each: (len(each.losses), each.losses[-1][1]), default=None)

    def facts(
        self, losses: Sequence[tuple[int, float]], saved: frozenset[int], *, learns: bool, is_final: bool
    ) -> Evaluations:
        counts = self._label_counts
        by_chance = 1 - sum((each / counts.total()) ** 2 for each in counts.values())
        expected = self._repeats * by_chance if self._repeats >= _FEWEST_REPEATS else 0
        relabelled = self._relabelled / expected if expected and math.isfinite(expected) else None
        training = TrainingData(
            self._training.profile(), self.steps, self._repeated, relabelled, tuple(losses), learns
        )
        return Evaluations(
            training, tuple(self._sets.values()), self.validation, self._has_held_out, saved, is_final
        )

"""A running summary of examples and their targets, in a space that does not grow with their number."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skipscope.diagnosis.collectors.whole_run import DataProfile, Moments
from skipscope.replay.examples import Examples, keys_of

Array = NDArray[np.float32]

_MOST_KEYS = 2**14
_FIRST_BATCHES, _EVERY = 32, 16
"""The moments are those of the first batches, and of one in so many of the later ones."""
_NEIGHBOURS, _FEWEST_NEIGHBOURS = 256, 100
_FEWEST_VALUES = 8
"""Examples with fewer different numbers may be equal by chance."""


class _Sums:
    def __init__(self) -> None:
        self._count, self._sum, self._squares, self._low, self._high = 0, 0.0, 0.0, math.inf, -math.inf

    def add(self, array: NDArray[np.floating]) -> None:
        if (numbers := array[np.isfinite(array)].astype(float)).size:
            self._count, self._sum = self._count + numbers.size, self._sum + numbers.sum()
            self._squares += numbers @ numbers
            self._low, self._high = min(self._low, numbers.min()), max(self._high, numbers.max())

    @property
    def moments(self) -> Moments | None:
        if not self._count:
            return None
        mean = self._sum / self._count
        std = math.sqrt(max(self._squares / self._count - mean**2, 0))
        return Moments(*map(float, (mean, std, self._low, self._high)))

    @property
    def mean_and_error(self) -> tuple[float, float] | None:
        return (moments.mean, moments.std / math.sqrt(self._count)) if (moments := self.moments) else None


class DataSummary:
    def __init__(self) -> None:
        self.examples = self._batches = 0
        self.targets: dict[int, float | None] = {}
        """By the key of each example that is followed, its latest target if that is one number."""
        self._share = 1.0
        """Of all keys, the lowest are followed. So two summaries follow the same examples."""
        self._inputs, self._target_sums, self._colours = _Sums(), _Sums(), [_Sums() for _ in range(3)]
        self._is_whole, self._values, self._has_twins = True, list[int](), False
        self._labelled: dict[int, tuple[Array, float]] = {}
        self._has_classes, self._agreement = False, (0, 0.0)

    def add(self, inputs: Examples, targets: Examples | None) -> list[tuple[float | None, float | None]]:
        """Returns the earlier and the new target of each followed example that it has had before."""
        keys = keys_of(array := inputs.array).tolist()
        has_labels = targets is not None and targets.shape.numel() == targets.shape[0] == inputs.shape[0]
        labels: list[Any] = targets.array[:, 0].tolist() if targets and has_labels else [None] * len(keys)
        self.examples, self._batches = self.examples + inputs.shape[0], self._batches + 1
        self._is_whole &= inputs.kept == inputs.shape[0]
        if self._batches <= _FIRST_BATCHES or self._batches % _EVERY == 0:
            self._add_moments(inputs, array, targets)
            self._has_twins |= inputs.is_discrete and len(set(keys)) < len(keys)
        if targets and has_labels and len(self._labelled) < _NEIGHBOURS and not inputs.is_discrete:
            self._has_classes, room = targets.is_discrete, _NEIGHBOURS - len(self._labelled)
            self._labelled.update(zip(keys, zip(array[:room].copy(), labels, strict=False), strict=False))
        known, limit = self.targets, self._share * 2**64
        new = {key: label for key, label in zip(keys, labels, strict=False) if key < limit}
        repeats = [(known[key], label) for key, label in new.items() if key in known]
        known.update(new)
        if len(known) > _MOST_KEYS:
            self._share /= 2
            self.targets = {key: label for key, label in known.items() if key < limit / 2}
        return repeats

    def _add_moments(self, inputs: Examples, array: Array, targets: Examples | None) -> None:
        if len(self._values) < _FIRST_BATCHES:
            self._values.append(len(np.unique(array[0])))
        if not inputs.is_discrete:
            self._inputs.add(array)
        if targets and not targets.is_discrete:
            self._target_sums.add(targets.array)
        if (colours := inputs.colours) is not None and np.isfinite(array).all():
            means = np.stack([array[:, colours == each].mean(1, dtype=float) for each in range(3)])
            for sums, own in zip(self._colours, means - means.mean(0), strict=True):
                sums.add(own)

    @property
    def distinct(self) -> float:
        return len(self.targets) / self._share

    def share_of(self, keys: list[int]) -> float | None:
        """Of those that it would follow, the share that it has had. None if there are none."""
        followed = [key in self.targets for key in keys if key < self._share * 2**64]
        return sum(followed) / len(followed) if followed else None

    def profile(self) -> DataProfile:
        is_varied = sum(self._values) >= _FEWEST_VALUES * len(self._values) and not self._has_twins
        return DataProfile(
            self.examples,
            self.distinct,
            self._inputs.moments,
            self._target_sums.moments,
            tuple(filter(None, (each.mean_and_error for each in self._colours))),
            are_identifiable=self._is_whole and is_varied,
            neighbour_agreement=self._neighbour_agreement(),
        )

    @np.errstate(all="ignore")
    def _neighbour_agreement(self) -> float | None:
        rows = list(self._labelled.values())
        if len(rows) < _FEWEST_NEIGHBOURS or len({len(row) for row, _ in rows}) > 1:
            return None
        if self._agreement[0] != len(rows):
            inputs, labels = (np.array(each, dtype=float) for each in zip(*rows, strict=True))
            inputs = (inputs - inputs.mean(0)) / (inputs.std(0) + inputs.std(0).mean() / 10)
            distances = np.square(inputs).sum(1) - 2 * inputs @ inputs.T
            np.fill_diagonal(distances, np.inf)
            errors = labels[:, None] != labels if self._has_classes else np.square(labels[:, None] - labels)
            nearest = errors[np.arange(len(rows)), distances.argmin(1)]
            self._agreement = len(rows), float(1 - nearest.mean() / errors.mean())
        return self._agreement[1] if math.isfinite(self._agreement[1]) else None

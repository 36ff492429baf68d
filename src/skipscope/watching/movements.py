"""Which quantity of which layer first left the value that it had while the loss was at its best."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skipscope.diagnosis.collectors.loop import Movement
from skipscope.report.format import degrees, number, percent, share
from skipscope.results.records import Sample
from skipscope.watching.weight_sample import Array, StepSizes

_FAST, _SLOW = 0.5, 0.2
_DOUBLED = math.log(2)


class _Sampled(NamedTuple):
    name: str
    text: Callable[[float], str]
    distance: Callable[[float, float], float]
    """From the usual value to the present one, in the harmful direction. From 1 on, it has moved."""


def _doublings(before: float, after: float) -> float:
    return math.log2(after / before) if before > 0 and after > 0 else 0.0


_SAMPLED = {
    "attention_logit": _Sampled(
        "largest attention logit", number, lambda before, after: _doublings(before, after) / 4
    ),
    "rms": _Sampled("scale", number, lambda before, after: abs(_doublings(before, after))),
    "dead": _Sampled("share of dead units", percent, lambda before, after: (after - before) / 0.2),
    "gate": _Sampled("mean gate", percent, lambda before, after: abs(after - before) / 0.3),
    "angle": _Sampled("angle between inputs", degrees, lambda before, after: _doublings(after, before)),
    "token_angle": _Sampled("angle between tokens", degrees, lambda before, after: _doublings(after, before)),
}


@dataclass
class _Series:
    """The gradients' sizes and then the updates', as smoothed logarithms."""

    names: Sequence[str]
    fast: Array
    usual: Array
    since: Array
    """The step at which each began its present excursion, or infinity."""


class Movements:
    def __init__(self) -> None:
        self._series: _Series | None = None
        self._usual: dict[tuple[str, str], float] = {}
        self._moved: dict[tuple[str, str], Movement] = {}

    def add_step(self, step: int, sizes: StepSizes, *, is_calm: bool) -> None:
        names = sizes.names
        logs = np.log(np.nan_to_num(np.concatenate([sizes.gradient, sizes.update])) + 1e-30)
        series = self._series
        if series is None or series.names is not names:
            series = self._series = _Series(names, logs, logs.copy(), np.full(len(logs), np.inf))
        series.fast += _FAST * (logs - series.fast)
        if is_calm:
            series.usual += max(_SLOW, 20 / (step + 20)) * (series.fast - series.usual)
        series.since = np.where(series.fast > series.usual + _DOUBLED, np.minimum(series.since, step), np.inf)

    def add_samples(self, samples: Sequence[Sample], *, is_calm: bool) -> None:
        for sample in samples:
            for field, (name, text, distance) in _SAMPLED.items():
                if (value := getattr(sample, field)) is None:
                    continue
                key = sample.layer, field
                usual, earlier = self._usual.get(key, value), self._moved.pop(key, None)
                if (size := distance(usual, value)) >= 1:
                    begun = earlier or Movement(sample.step, size, sample.layer, name, text(usual), "")
                    self._moved[key] = begun._replace(size=size, after=text(value))
                # Attention logits grow for a long time while the loss is still calm.
                if key not in self._usual or (is_calm and field != "attention_logit"):
                    self._usual[key] = value

    def first(self) -> Movement | None:
        """Of those that began together, the largest."""
        found = list(self._moved.values())
        if series := self._series:
            for index in np.flatnonzero(np.isfinite(series.since)):
                is_update, place = divmod(int(index), len(series.names))
                name, text = ("update", share) if is_update else ("gradient", number)
                before, after = series.usual[index], series.fast[index]
                sizes = text(math.exp(before)), text(math.exp(after))
                found.append(
                    Movement(
                        int(series.since[index]),
                        (after - before) / _DOUBLED,
                        series.names[place],
                        name,
                        *sizes,
                    )
                )
        return min(found, key=lambda each: (each.step, -each.size), default=None)

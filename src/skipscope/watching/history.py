"""A run's losses, samples and other curves, in a space that does not grow with its length."""

import math

from skipscope.results.records import Sample

_STRETCHES, _COLUMNS, _POINTS, _MOST_TERMS = 600, 100, 200, 8


class Curve:
    """The values of a quantity at some steps, with the latest."""

    def __init__(self) -> None:
        self._points, self._latest, self._spacing = list[tuple[int, float]](), list[tuple[int, float]](), 1

    def add(self, step: int, value: float) -> None:
        self._latest = [(step, value)]
        if not self._points or step >= self._points[-1][0] + self._spacing:
            self._points, self._latest = self._points + self._latest, []
            if len(self._points) == _POINTS:
                self._points, self._spacing = self._points[::2], 2 * step // _POINTS + 1

    @property
    def points(self) -> tuple[tuple[int, float], ...]:
        return *self._points, *self._latest


class History:
    """Whenever a list is full, it is thinned to half, and is filled half as fast from then on."""

    def __init__(self) -> None:
        self._stretches: list[list[float]] = []
        """The sum of the losses, their number and the highest."""
        self._length, self.last_loss = 1, math.nan
        self._columns: list[list[Sample]] = []
        self._offered, self._stride = 0, 1
        self._latest: list[Sample] = []
        self.rates, self.gradient_norms, self.terms = Curve(), Curve(), dict[str, Curve]()

    def add_loss(self, loss: float) -> None:
        self.last_loss = loss
        if len(self._stretches) == _STRETCHES and self._stretches[-1][1] == self._length:
            self._stretches = list(map(_joined, self._stretches[::2], self._stretches[1::2]))
            self._length *= 2
        is_open = self._stretches and self._stretches[-1][1] < self._length
        new = [loss, 1, loss]
        self._stretches.append(_joined(self._stretches.pop(), new) if is_open else new)

    def add_terms(self, step: int, terms: dict[str, float]) -> None:
        for name, value in terms.items():
            if name in self.terms or len(self.terms) < _MOST_TERMS:
                self.terms.setdefault(name, Curve()).add(step, value)

    def add_samples(self, samples: list[Sample]) -> None:
        if len(self._columns) == _COLUMNS and self._offered % self._stride == 0:
            self._columns, self._stride = self._columns[::2], 2 * self._stride
        if self._offered % self._stride == 0:
            self._columns.append(samples)
        self._offered, self._latest = self._offered + 1, samples

    @property
    def losses(self) -> tuple[tuple[int, float, float], ...]:
        return tuple(
            (index * self._length, total / count, highest)
            for index, (total, count, highest) in enumerate(self._stretches)
        )

    @property
    def samples(self) -> tuple[Sample, ...]:
        """With the latest, whether or not it is due to be kept."""
        columns = [each for each in self._columns if each is not self._latest] + [self._latest]
        return tuple(sample for column in columns for sample in column)


def _joined(first: list[float], second: list[float]) -> list[float]:
    total = first[0] + second[0]
    return [total, first[1] + second[1], total if math.isnan(total) else max(first[2], second[2])]

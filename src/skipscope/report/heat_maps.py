"""A run's samples as grids of layer against step, and as named numbers."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from skipscope.report.format import number, percent, share
from skipscope.results.records import Sample


class Quantity(NamedTuple):
    field: str
    title: str
    meaning: str
    limits: tuple[float, float] | None = None
    """Without them, colours follow the logarithm, over the range that occurs."""

    def of(self, sample: Sample) -> float | None:
        """Angles are in degrees."""
        value = getattr(sample, self.field)
        return math.degrees(value) if value is not None and self.field.endswith("angle") else value

    def text(self, value: float) -> str:
        if self.field.endswith("angle"):
            return f"{value:.0f}°"
        return percent(value) if self.limits else share(value) if self.field == "update" else number(value)


QUANTITIES = (
    Quantity("angle", "Angle between inputs", "Near 0°, the layer can no longer tell inputs apart.", (0, 90)),
    Quantity(
        "token_angle", "Angle between tokens", "Near 0°, the tokens of a sequence have become alike.", (0, 90)
    ),
    Quantity("rms", "Scale", "The root mean square of the layer's output."),
    Quantity("dead", "Dead units", "The channels that no sampled input switches on.", (0, 1)),
    Quantity("gate", "Gates", "The mean of a gate, from closed at 0% to open at 100%.", (0, 1)),
    Quantity(
        "attention_logit", "Largest attention logit", "In the thousands, attention looks at one token only."
    ),
    Quantity("update", "Update", "The size of one step, relative to the weights."),
)


class HeatMap(NamedTuple):
    quantity: Quantity
    layers: list[str]
    steps: list[int]
    values: NDArray[np.float64]
    """(layers, steps), with NaN where there is no sample."""

    @property
    def limits(self) -> tuple[float, float]:
        """On a logarithmic scale, at least a decade, so that noise does not look like change."""
        if self.quantity.limits:
            return self.quantity.limits
        shown = self.values[np.isfinite(self.values) & (self.values > 0)]
        high = float(shown.max()) if len(shown) else 1.0
        return max(min(float(shown.min(initial=high)), high / 10), high / 1e8), high

    @property
    def shades(self) -> NDArray[np.float64]:
        """From 0 to 1."""
        low, high = self.limits
        values = self.values.clip(low, high)
        return (
            (values - low) / (high - low)
            if self.quantity.limits
            else np.log(values / low) / math.log(high / low)
        )


def heat_maps(samples: Sequence[Sample]) -> list[HeatMap]:
    """One for each quantity that was sampled."""
    steps = {step: column for column, step in enumerate(dict.fromkeys(each.step for each in samples))}
    maps = []
    for quantity in QUANTITIES:
        cells = [(each, value) for each in samples if (value := quantity.of(each)) is not None]
        layers = {name: row for row, name in enumerate(dict.fromkeys(each.layer for each, _ in cells))}
        values = np.full((len(layers), len(steps)), np.nan)
        for each, value in cells:
            values[layers[each.layer], steps[each.step]] = value
        if not np.isnan(values).all():
            maps.append(HeatMap(quantity, list(layers), list(steps), values))
    return maps


def scalars(samples: Sequence[Sample]) -> Iterator[tuple[str, float]]:
    """Each number of one step's samples, under a tag such as "angle/blocks.3"."""
    for sample in samples:
        for quantity in QUANTITIES:
            if (value := quantity.of(sample)) is not None:
                yield f"{quantity.field}/{sample.layer}", value


def log_samples(writer: Any, samples: Sequence[Sample]) -> None:
    for tag, value in scalars(samples):
        writer.add_scalar(tag, value, samples[0].step)

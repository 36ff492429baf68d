"""Follows each layer's signal, and the separation of the classes, while a model trains."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from skipscope.capture import Batch
from skipscope.errors import InputError
from skipscope.measurement.sampler import Sampler
from skipscope.report.heat_maps import log_samples
from skipscope.results.records import Sample, Separation
from skipscope.training.csv_files import write_csv

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Monitor:
    """Samples the layers on a fixed batch, and leaves the training exactly as it would be.

        monitor = skipscope.Monitor(model, inputs, labels)   # before the loop
        monitor.step()                                       # after each optimiser step

    Args:
        model: The module being trained. BatchNorm and dropout follow its own mode.
        inputs: A fixed batch, on the model's device, in any form that `measure` takes.
        labels: A class for each input, which adds the angles within and between classes. A DataLoader
            brings its own.
        every: Measure before the first step, and after every so many.
        layers: Row names, or how many rows to pick evenly from those that all of the signal passes.
        writer: A TensorBoard `SummaryWriter`, which is given angles in degrees.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Any,
        labels: Any = None,
        *,
        every: int = 100,
        layers: int | Sequence[str] = 64,
        writer: Any = None,
    ) -> None:
        if every < 1 or not layers or (isinstance(layers, int) and layers < 1):
            raise InputError("A monitor needs `every` and `layers` of at least 1.")
        batch = Batch.of(inputs, labels)
        if labels is not None and not separable(batch.labels):
            raise InputError(
                "Labels must give one class for each input, with two classes or more and two inputs of one "
                "class. Pass a larger batch, or no labels."
            )
        self._sampler, self._every, self._writer = Sampler(model, batch, layers), every, writer
        self._steps = 0
        self.samples: list[Sample] = []
        self.angles: list[Separation] = []
        self._measure()

    def step(self) -> None:
        """Count one optimiser step, and measure if it is time to."""
        self._steps += 1
        if self._steps % self._every == 0:
            self._measure()

    def plot(self) -> "Figure":
        """The classes' angles by layer and their gap by step or, without labels, heat maps of the samples."""
        from skipscope.report.watch_plots import heat_maps_figure
        from skipscope.training.plots import separation_plot

        return separation_plot(self.angles) if self.angles else heat_maps_figure(self.samples)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the angles, or without labels the samples, as .csv, or their plot as .png, .svg or .pdf."""
        from skipscope.report.style import save_figure

        if Path(path).suffix.lower() == ".csv":
            write_csv(Path(path), [asdict(row) for row in self.angles or self.samples])
        else:
            save_figure(self.plot(), path)

    def _measure(self) -> None:
        samples, angles = self._sampler.measure(self._steps)
        self.samples += samples
        self.angles += angles
        if self._writer is not None:
            log_samples(self._writer, samples)
            log_angles(self._writer, angles)


def separable(labels: Tensor | None) -> bool:
    """Whether there is a pair within a class, and a pair between two."""
    return labels is not None and labels.ndim == 1 and 1 < len(labels.unique()) < len(labels)


def log_angles(writer: Any, rows: Sequence[Separation]) -> None:
    for row in rows:
        writer.add_scalar(f"angle_within/{row.layer}", math.degrees(row.within), row.step)
        writer.add_scalar(f"angle_between/{row.layer}", math.degrees(row.between), row.step)

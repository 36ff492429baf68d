"""Watches the classes separate, layer by layer, while a model trains."""

import math
import os
from collections.abc import Hashable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from skipscope.capture import Batch, preserved, record
from skipscope.errors import InputError
from skipscope.graph import Node, Value
from skipscope.measurement import class_angles
from skipscope.runs.checkpoint import Separation
from skipscope.training.csv_files import write_csv

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Monitor:
    """Records the angles within and between classes, and leaves the training exactly as it would be.

        monitor = skipscope.Monitor(model, inputs, labels)   # before the loop
        monitor.step()                                       # after each optimiser step

    Args:
        model: The module being trained. BatchNorm and dropout follow its own mode.
        inputs: A fixed batch, on the model's device, in any form that `measure` takes.
        labels: A class for each input. A DataLoader brings its own.
        every: Measure before the first step, and after every so many.
        layers: Row names, or how many rows to pick evenly from those that all of the signal passes.
        writer: A TensorBoard `SummaryWriter`, which is given the angles in degrees.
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
        self._model, self._batch = model, Batch.of(inputs, labels)
        self._every, self._layers, self._writer = every, layers, writer
        self._steps = 0
        self.angles: list[Separation] = []
        self._measure()

    def step(self) -> None:
        """Count one optimiser step, and measure if it is time to."""
        self._steps += 1
        if self._steps % self._every == 0:
            self._measure()

    def plot(self) -> "Figure":
        """The angles by layer, and their gap by layer and step."""
        from skipscope.training.plots import separation_plot

        return separation_plot(self.angles)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the angles as .csv, or their plot as .png, .svg or .pdf."""
        from skipscope.report.style import save_figure

        if Path(path).suffix.lower() == ".csv":
            write_csv(Path(path), [asdict(row) for row in self.angles])
        else:
            save_figure(self.plot(), path)

    def _measure(self) -> None:
        rows = separation(self._model, self._batch, self._steps, self._layers)
        self.angles += rows
        if self._writer is not None:
            log_angles(self._writer, rows)


def separable(labels: Tensor | None) -> bool:
    """Whether there is a pair within a class, and a pair between two."""
    return labels is not None and labels.ndim == 1 and 1 < len(labels.unique()) < len(labels)


def separation(
    model: nn.Module, batch: Batch, step: int, layers: int | Sequence[str] = 64
) -> list[Separation]:
    """Two angles for each chosen row. One forward pass finds the rows, and a second measures them."""
    labels = batch.labels
    if labels is None or not separable(labels):
        raise InputError(
            "A monitor needs one label for each input, with two classes or more and two inputs of one class. "
            "Pass a larger labelled batch."
        )
    names = {row.key: row.name or "" for row in _chosen_rows(model, batch, layers)}
    found: dict[Hashable, Separation] = {}

    def observe(value: Value, tensor: Tensor) -> None:
        if value.node and value.batch and (key := value.node.key) in names:
            signal = value.batch.split(tensor.detach())
            with torch.autocast(signal.device.type, enabled=False):
                finite = signal.numel() and signal.isfinite().all()
                angles: Any = class_angles(signal, labels) if finite else (math.nan, math.nan)
            found[key] = Separation(step=step, layer=names[key], within=angles[0], between=angles[1])

    with preserved(model, batch.objects), torch.no_grad():
        record(model, batch, observer=observe)
    return [found[key] for key in names if key in found]


def _chosen_rows(model: nn.Module, batch: Batch, layers: int | Sequence[str]) -> list[Node]:
    with preserved(model, batch.objects), torch.no_grad():
        rows = [row for row in record(model, batch).rows if row.outputs[0].batch]
    if isinstance(layers, int):
        trunk = [row for row in rows if row.trunk] or rows
        picks = (
            torch.linspace(len(trunk) - 1, 0, min(layers, len(trunk)), device="cpu").round().long().flip(0)
        )
        return [trunk[index] for index in picks]
    names = {layers} if isinstance(layers, str) else set(layers)
    if missing := names - {row.name for row in rows}:
        raise InputError(f"The model has no row {min(missing)!r}. skipscope.measure lists the rows.")
    return [row for row in rows if row.name in names]


def log_angles(writer: Any, rows: Sequence[Separation]) -> None:
    for row in rows:
        writer.add_scalar(f"angle_within/{row.layer}", math.degrees(row.within), row.step)
        writer.add_scalar(f"angle_between/{row.layer}", math.degrees(row.between), row.step)

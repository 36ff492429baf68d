"""A trained model's accuracy on a data set."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from skipscope._utils.devices import Device, resolve_device
from skipscope._utils.global_state import fork_rng, on_cpu
from skipscope._utils.progress import Progress, silent
from skipscope.data import Data
from skipscope.data.image_scan import range_notes
from skipscope.data.sets import match_classes, with_notes, with_numbered_classes
from skipscope.data.splits import Split, pixel_range_of
from skipscope.errors import InputError, ModelError, wrap_user_errors
from skipscope.loading import dataset
from skipscope.loading.dataset import DataSource
from skipscope.loading.model import ModelSource, as_loaded
from skipscope.models.building import Loaded
from skipscope.models.names import names_code
from skipscope.runs.manifest import Manifest
from skipscope.training.classification_task import Predictions, predict_batches
from skipscope.training.devices import on_device
from skipscope.training.logits import LogitReader
from skipscope.training.model_and_data import hold_out, preprocessing_for
from skipscope.training.result import Run, trained_model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SplitName = Literal["test", "train", "all"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Evaluation:
    """Accuracies are fractions. Labels and predictions index `classes`."""

    top1: float
    top5: float
    loss: float
    examples: int
    split: SplitName
    classes: tuple[str, ...] = field(repr=False)
    labels: Tensor = field(repr=False)
    predictions: Tensor = field(repr=False)
    notes: tuple[str, ...] = ()

    @property
    def confusion(self) -> Tensor:
        """Counts, with a row for each true class and a column for each predicted one."""
        size = len(self.classes)
        return torch.bincount(self.labels * size + self.predictions, minlength=size**2).view(size, size)

    def plot(self) -> "Figure":
        """The confusion matrix."""
        from skipscope.training.plots import confusion_plot

        return confusion_plot(self.labels.numpy(), self.predictions.numpy(), self.classes)


@on_cpu()
def evaluate(
    model: ModelSource | Run,
    data: DataSource,
    *,
    weights: str | Path | None = None,
    options: Mapping[str, Any] | None = None,
    split: SplitName | None = None,
    label: str | None = None,
    batch_size: int | None = None,
    device: Device = "auto",
    progress: Progress = silent,
) -> Evaluation:
    """Top-1 and top-5 accuracy, in eval mode and without augmentation or mixed precision.

    Args:
        model: A name or run folder as for `load_model`, what that or `train` returns, or any module.
        data: A data set's name or path, a pair `(inputs, labels)` of arrays, a Dataset or a DataLoader.
        weights: Weights for a named model.
        options: Keyword arguments for a named model's factory.
        split: By default the test split, else what the run held out of this data, else all of it.
        label: The column of a table that holds the classes.
        batch_size: By default it follows the size of an input.
        device: Such as "cpu" or "cuda:1". By default the model's accelerator, or else any, or else the CPU.
    """
    if (batch_size is not None and batch_size < 1) or split not in (None, "test", "train", "all"):
        raise InputError("Choose a batch size of at least 1, and the split test, train or all.")
    resolve_device(device)  # before anything slow
    record = model.manifest if isinstance(model, Run) else dataset.training_record(model, weights)
    source, prepared = dataset.as_data(data, label, progress, record), dataset.is_prepared(data)
    if isinstance(record, Manifest) and dataset.is_training_data(record, source):
        source, _ = hold_out(source, record.recipe, record.held_out)
    progress("Loading the model", 0, 0)
    loaded = _load(trained_model(model), source, prepared, weights, options)
    preprocessing = preprocessing_for(loaded, source, prepared)
    if loaded.classes:
        source = match_classes(source, loaded.classes, loaded.class_ids)
    else:
        source = _match_outputs(source, loaded.inferred.outputs, prepared)

    name = split or ("test" if source.test else "all")
    device = resolve_device(device, loaded.model)
    if batch_size is None:  # a CPU is fastest while the activations stay in its cache
        batch_size = (
            min(256, max(8, 2**19 // math.prod(preprocessing.shape))) if device.type == "cpu" else 128
        )
    parts, logits = [], LogitReader(len(source.classes))
    with (
        fork_rng(),
        on_device(loaded.model, device),
        torch.no_grad(),
        wrap_user_errors("The model cannot run on this data", batch_size=batch_size),
    ):
        for examples in _splits(source, name):
            batches = torch.arange(len(examples)).split(batch_size)
            found = predict_batches(loaded.model.eval(), examples, batches, preprocessing, logits, device)
            for done, part in enumerate(found, 1):
                parts.append(part)
                progress("Evaluating", done, len(batches))
    result = Predictions.join(parts)
    predictions = result.top[:, 0]
    unnamed = range(len(source.classes), int(predictions.max()) + 1)
    return Evaluation(
        **result.metrics(),
        examples=len(predictions),
        split=name,
        classes=(*source.classes, *(f"output {index}" for index in unnamed)),
        labels=result.labels,
        predictions=predictions,
        notes=(
            *source.notes,
            *range_notes(preprocessing, pixel_range_of(source.train)),
            *model_notes(loaded),
        ),
    )


def model_notes(model: Loaded) -> tuple[str, ...]:
    """A user's own module or factory may bring trained weights, so only other models are called untrained."""
    if model.pretrained or not model.name or names_code(model.name):
        return model.notes
    return (
        *model.notes,
        f"{model.name} is untrained, so its answers are random. Give it --weights, or name a run folder.",
    )


def _match_outputs(data: Data, outputs: int | None, prepared: bool) -> Data:
    """For a model that does not name its classes. Labels 3 and 7 mean outputs 3 and 7, if it has them."""
    if outputs is None:
        return with_numbered_classes(data) if prepared else data
    numbers = tuple(map(str, range(max(outputs, 2))))  # one log-odds serves two classes
    if len(numbers) <= len(data.classes):
        return data
    if set(data.classes) <= set(numbers):
        return match_classes(data, numbers)
    mismatch = (
        f"The model has {outputs:,} outputs without names, and {data.name} has {len(data.classes):,} classes."
    )
    if prepared:
        raise InputError(f"{mismatch} Give each label as the number of its output, from 0.")
    return with_notes(data, f"{mismatch} They are taken as its first outputs, in sorted order.")


def _load(
    model: ModelSource,
    data: Data,
    prepared: bool,
    weights: str | Path | None,
    options: Mapping[str, Any] | None,
) -> Loaded:
    load = partial(as_loaded, model, weights, options, input_shape=data.shape)
    if prepared and (numbered := len(with_numbered_classes(data).classes)) > len(data.classes):
        with suppress(ModelError):  # the weights may have an output for each number, or for each class
            return load(num_classes=numbered)
    return load(num_classes=len(data.classes))


def _splits(data: Data, split: SplitName) -> list[Split]:
    if split == "test" and not data.test:
        raise InputError("The data has no test split. Choose the split all.")
    return [
        part for name, part in (("train", data.train), ("test", data.test)) if part and split in (name, "all")
    ]

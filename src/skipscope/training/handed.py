"""Data that is handed over in Python: a pair of arrays, a Dataset or a DataLoader."""

from collections.abc import Sized
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from skipscope.data import Data, Tensors
from skipscope.data.splits import Items
from skipscope.errors import InputError
from skipscope.progress import Progress
from skipscope.training.randomness import forked, reseed
from skipscope.training.scoring import ONE_CLASS

MOST_CLASSES = 1_000_000


def from_arrays(inputs: Any, labels: Any) -> Data:
    if isinstance(inputs, Dataset | DataLoader):
        raise InputError(
            "A pair is read as arrays of inputs and labels. Pass one Dataset or DataLoader to train, and "
            "the other to evaluate."
        )
    x, y = _tensor(inputs), _tensor(labels)
    if x.ndim < 2 or not len(x) or y.shape[:1] != x.shape[:1]:
        raise InputError(
            f"Expected a row of inputs for each label, got shapes {tuple(x.shape)} and {tuple(y.shape)}."
        )
    _require_one(y[0])
    classes = _numbered(y)
    if x.is_floating_point():
        x = x.float()
        if not x.isfinite().all():
            raise InputError("The inputs hold NaN or infinity. Fill in or drop those rows.")
    return Data(name="arrays", train=Tensors(x, y.long().flatten()), classes=classes)


def from_dataset(source: Dataset[Any] | DataLoader[Any], progress: Progress) -> Data:
    """Only the labels are kept, so the data set's transforms run afresh in each epoch."""
    dataset = _behind(source) if isinstance(source, DataLoader) else source
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or not len(dataset):
        raise InputError("The Dataset must have a length above zero, and give its examples by index.")
    labels, shape = [], None
    with forked():
        reseed(0)
        for index in range(len(dataset)):
            progress("Reading the labels", index, len(dataset))
            x, y = _example(dataset, index)
            shape = shape or tuple(x.shape)
            if x.shape != shape:
                raise InputError(
                    f"Example {index} has shape {tuple(x.shape)}, and the first has {shape}. "
                    "Resize or pad them to one shape in the Dataset."
                )
            labels.append(y.item())
    numbers = torch.tensor(labels)
    classes, names = _numbered(numbers), getattr(dataset, "classes", None)  # torchvision's convention
    if isinstance(names, list | tuple) and len(names) >= len(classes):
        classes = tuple(map(str, names))
    items = Items(dataset, torch.arange(len(dataset)), numbers.long(), shape or ())
    return Data(name="the Dataset", train=items, classes=classes)


def _behind(loader: DataLoader[Any]) -> Dataset[Any]:
    """The trainer makes its own batches, so it cannot honour a loader that picks or collates its own way."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    plain = type(sampler) in (SequentialSampler, RandomSampler)
    whole = plain and len(cast(Sized, sampler)) == len(cast(Sized, loader.dataset))
    if not whole or loader.collate_fn is not default_collate:
        raise InputError(
            "This DataLoader has a sampler or a collate_fn of its own, and skipscope makes the batches "
            "itself. Pass a Dataset of the examples to use, such as a torch.utils.data.Subset."
        )
    return loader.dataset


def _example(dataset: Dataset[Any], index: int) -> tuple[Tensor, Tensor]:
    match dataset[index]:
        case (Tensor() | np.ndarray() as inputs, label) if inputs.ndim:
            _require_one(target := _tensor(label))
            return _tensor(inputs), target
    raise InputError(
        f"Example {index} of the Dataset is not a pair of a tensor and one class number. "
        "For images, give it a transform such as ToTensor()."
    )


def _require_one(label: Tensor) -> None:
    if label.numel() != 1:
        raise InputError(f"A label has shape {tuple(label.shape)}, and is not one class number. {ONE_CLASS}")


def _tensor(array: Any) -> Tensor:
    try:
        return array.detach().cpu() if isinstance(array, Tensor) else torch.tensor(np.asarray(array))
    except (TypeError, ValueError) as error:
        raise InputError(f"Inputs and labels must be arrays of numbers: {error}") from error


def _numbered(labels: Tensor) -> tuple[str, ...]:
    if (labels != labels.long()).any() or labels.min() < 0 or labels.max() >= MOST_CLASSES:
        raise InputError("Labels must be class numbers from 0. Encode them, as with sklearn's LabelEncoder.")
    return tuple(map(str, range(int(labels.max()) + 1)))

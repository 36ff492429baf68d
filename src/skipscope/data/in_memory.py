"""Data that is passed in Python: a pair of arrays, a Dataset or a DataLoader."""

from collections.abc import Sized
from dataclasses import replace
from pathlib import Path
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

from skipscope._utils.global_state import fork_rng
from skipscope._utils.progress import Progress
from skipscope.data.arrays import from_arrays
from skipscope.data.sets import OWN_LOOP, Data, require_labels
from skipscope.data.splits import DatasetSplit
from skipscope.errors import InputError


def from_pair(inputs: Any, labels: Any) -> Data:
    """The inputs stay as they are, and the labels are read as those of a .npz file."""
    if isinstance(inputs, Dataset | DataLoader):
        raise InputError(
            "A pair is read as arrays of inputs and labels. Pass one Dataset or DataLoader to train, and "
            "the other to evaluate."
        )
    x, y = _tensor(inputs), _array(labels)
    if x.ndim < 2 or not len(x) or y.shape[:1] != x.shape[:1]:
        raise InputError(
            f"Expected a row of inputs for each label, got shapes {tuple(x.shape)} and {tuple(y.shape)}."
        )
    if x.is_floating_point():
        x = x.float()
        if not x.isfinite().all():
            raise InputError("The inputs hold NaN or infinity. Fill in or drop those rows.")
    return from_arrays(Path("arrays"), (x, y.reshape(-1) if y.size == len(y) else y))


def from_dataset(source: Dataset[Any] | DataLoader[Any], progress: Progress) -> Data:
    """Only the labels are kept, so the data set's transforms run afresh in each epoch."""
    dataset = _dataset_of(source) if isinstance(source, DataLoader) else source
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or not len(dataset):
        raise InputError("The Dataset must have a length above zero, and give its examples by index.")
    labels, shape = [], None
    with fork_rng(0):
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
    names = getattr(dataset, "classes", None)  # torchvision's convention
    names = list(map(str, names)) if isinstance(names, list | tuple) else None
    indices = torch.arange(len(dataset))
    data = from_arrays(Path("the Dataset"), (indices, np.array(labels, object)), names=names)
    return replace(data, train=DatasetSplit(dataset, indices, require_labels(data, data.train), shape or ()))


def _dataset_of(loader: DataLoader[Any]) -> Dataset[Any]:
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


def _example(dataset: Dataset[Any], index: int) -> tuple[Tensor, np.ndarray]:
    match dataset[index]:
        case (Tensor() | np.ndarray() as inputs, label) if inputs.ndim:
            if (target := _array(label)).size != 1:
                raise InputError(f"A label has shape {target.shape}, and is not one class number. {OWN_LOOP}")
            return _tensor(inputs), target
    raise InputError(
        f"Example {index} of the Dataset is not a pair of a tensor and one class number. "
        "For images, give it a transform such as ToTensor()."
    )


def _tensor(array: Any) -> Tensor:
    try:
        return array.detach().cpu() if isinstance(array, Tensor) else torch.tensor(np.asarray(array))
    except (TypeError, ValueError) as error:
        raise InputError(f"Inputs must be arrays of numbers: {error}") from error


def _array(labels: Any) -> np.ndarray:
    if isinstance(labels, Tensor):
        labels = labels.detach().cpu()
        return (labels.double() if labels.is_floating_point() else labels).numpy()
    try:
        return np.asarray(labels)
    except (TypeError, ValueError) as error:
        raise InputError(f"Labels must be an array of numbers or names: {error}") from error

"""A small standardised batch for analysing a model, from its data or from synthetic inputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from skipscope._utils.global_state import on_cpu
from skipscope.data.builtin import digits, photos
from skipscope.data.image_scan import range_notes
from skipscope.data.images import image_shape
from skipscope.data.preparing import fit_preprocessing, prepare, take
from skipscope.data.preprocessing import Preprocessing
from skipscope.data.sets import Data
from skipscope.data.splits import Split, pixel_range_of
from skipscope.errors import InputError

MAX_VALUES = 2**30  # 4 GiB of float32
SEQUENCE_LENGTH = 16
MIN_IMAGE_SIDE = 8  # that of the digits; smaller inputs are not treated as images

Reader = Callable[[Tensor], Tensor]
"""From the indices of training examples to a model's inputs."""


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    inputs: Tensor = field(repr=False)
    labels: Tensor | None = field(default=None, repr=False)
    notes: tuple[str, ...] = ()
    """Says whenever the inputs are synthetic, or were changed to fit."""
    loader: DataLoader[Any] | None = field(default=None, repr=False)
    """This batch and then the other examples, shuffled, in batches of its size that are prepared in the same
    way when they are read. None for synthetic inputs."""


class _LazyBatches(Dataset[Any]):
    def __init__(self, read: Callable[[Any], Any], parts: Sequence[Any] | Tensor) -> None:
        self.read, self.parts = read, parts

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, index: int) -> Any:
        return self.read(self.parts[index])


def lazy_loader(read: Callable[[Any], Any], parts: Sequence[Any] | Tensor) -> DataLoader[Any]:
    """Yields `read(part)` for each part."""
    return DataLoader(_LazyBatches(read, parts), batch_size=None)


@on_cpu()
def sample_batch(
    data: Data | None = None,
    *,
    shape: tuple[int, ...] | None = None,
    vocabulary: int | None = None,
    preprocessing: Preprocessing | None = None,
    outputs: int | None = None,
    size: int = 32,
    seed: int = 0,
) -> Sample:
    """Draw `size` training examples, spread over the classes, in the form that a model takes.

    Args:
        data: Without it, the inputs are synthetic: bundled digits or photos, random numbers or token ids.
        shape: The shape of one of the model's inputs.
        vocabulary: The number of token ids, for a model that takes them.
        preprocessing: That of a pretrained model. Otherwise the data's own statistics standardise it.
        outputs: The number of scores that the model gives. Labels are left out if they do not suit it.
    """
    shape = tuple(shape) if shape else preprocessing.shape if preprocessing else None
    if size < 1 or min(shape or (1,)) < 1 or size * math.prod(shape or ()) > MAX_VALUES:
        raise InputError(
            f"Cannot draw {size:,} inputs{f' of shape {shape}' if shape else ''}. "
            f"Choose positive sizes, with at most {MAX_VALUES:,} values in all."
        )
    generator = torch.Generator().manual_seed(seed % 2**64)
    if data is None:
        return _synthetic_sample(shape, vocabulary, preprocessing, outputs, size, generator)

    if preprocessing and preprocessing.table and data.table:
        from skipscope.data.tables.reader import apply_schema  # pandas is slow to import

        data = apply_schema(data, preprocessing.table)
    notes = [*data.notes, *range_notes(preprocessing, pixel_range_of(data.train))]
    if vocabulary is not None:
        read: Reader = partial(_token_ids, data, vocabulary)
    else:
        read = _reader(data, shape, preprocessing)
        if shape and math.prod(shape) != math.prod(data.shape):
            notes.append(f"The examples of {data.name} were resized from {data.shape} to {shape}.")
    labels = data.train.labels
    if labels is not None and outputs is not None and max(outputs, 2) < len(data.classes):
        notes.append(f"Labels are left out: there are {len(data.classes)} classes, and {outputs} outputs.")
        labels = None

    batch = partial(_batch, read, labels)
    chosen = _stratified_indices(data.train, size, generator)
    order = torch.randperm(len(data.train), generator=generator)
    order = torch.cat([chosen, order[~torch.isin(order, chosen)]])
    parts = order[: len(order) - len(order) % len(chosen)].view(-1, len(chosen))
    return Sample(*batch(chosen), tuple(notes), lazy_loader(batch, parts))


def _synthetic_sample(
    shape: tuple[int, ...] | None,
    vocabulary: int | None,
    preprocessing: Preprocessing | None,
    outputs: int | None,
    size: int,
    generator: torch.Generator,
) -> Sample:
    def note(what: str) -> tuple[str]:
        return (f"These are synthetic inputs: {what}. Pass --data to use your own.",)

    if vocabulary is not None:
        ids = torch.randint(vocabulary, (size, *(shape or (SEQUENCE_LENGTH,))), generator=generator)
        return Sample(ids, None, note("made-up token ids"))
    image = image_shape(shape) if shape and len(shape) != 2 else None
    image = image if image and image[1] >= MIN_IMAGE_SIDE else None
    if image and image[0] == 3:
        inputs, _ = _prepared_sample(photos(max(64, size)), shape, preprocessing, size, generator)
        return Sample(inputs, None, note("crops of scikit-learn's two sample photos"))
    if shape and len(shape) > 1 and not image:
        return Sample(torch.randn(size, *shape, generator=generator), None, note("made-up Gaussian noise"))

    data = digits()
    if shape and not image:
        # No square image has this many pixels. A random projection roughly keeps the digits' angles.
        flat, chosen = _prepared_sample(data, (64,), None, size, generator)
        inputs = F.linear(flat, torch.randn(shape[0], 64, generator=generator) / 8)
        how = f", projected at random to {shape[0]:,} features"
    else:
        inputs, chosen = _prepared_sample(data, shape, preprocessing, size, generator)
        how = f", resized to {image[1]}×{image[2]}" if image and image != data.shape else ""
    labels = data.train.labels[chosen] if data.train.labels is not None and outputs == 10 else None
    return Sample(inputs, labels, note(f"scikit-learn's 8×8 digits{how}"))


def _prepared_sample(
    data: Data,
    shape: tuple[int, ...] | None,
    preprocessing: Preprocessing | None,
    size: int,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor]:
    chosen = _stratified_indices(data.train, size, generator)
    return _reader(data, shape, preprocessing)(chosen), chosen


def _reader(data: Data, shape: tuple[int, ...] | None, preprocessing: Preprocessing | None) -> Reader:
    if preprocessing is None:
        preprocessing = fit_preprocessing(data, shape)
    elif shape:
        preprocessing = replace(preprocessing, shape=shape)
    return partial(_prepared, data.train.fitted(preprocessing), preprocessing)


def _prepared(split: Split, preprocessing: Preprocessing, indices: Tensor) -> Tensor:
    return prepare(take(split, indices), preprocessing)


def _batch(read: Reader, labels: Tensor | None, indices: Tensor) -> tuple[Tensor, Tensor | None]:
    return read(indices), None if labels is None else labels[indices]


def _stratified_indices(split: Split, size: int, generator: torch.Generator) -> Tensor:
    """Random examples, taken from each class in turn and two at a time, so that classes have pairs."""
    order = torch.randperm(len(split), generator=generator)
    if split.labels is None:
        return order[:size]
    labels = split.labels[order]
    classes = int(labels.max()) + 1
    by_class = labels.argsort(stable=True)
    rank = torch.empty_like(order)
    rank[by_class] = torch.arange(len(order)) - torch.searchsorted(labels[by_class], labels[by_class])
    turn = rank // (2 if size >= 4 else 1) * classes + torch.randperm(classes, generator=generator)[labels]
    return order[turn.argsort(stable=True)[:size].sort().values]


def _token_ids(data: Data, vocabulary: int, indices: Tensor) -> Tensor:
    values = take(data.train, indices)
    ids = values.long()
    if ids.ndim != 2 or (ids != values).any() or ids.min() < 0 or ids.max() >= vocabulary:
        raise InputError(
            f"The model takes token ids from 0 to {vocabulary - 1:,}, which {data.name} does not hold. "
            "Save your ids as an integer array of shape (examples, length) in a .npy file."
        )
    return ids

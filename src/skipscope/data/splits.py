"""The examples of one split: in memory, in image files, or in a user's Dataset."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import Dataset

from skipscope.data.images import read_image
from skipscope.data.preprocessing import PixelRange, Preprocessing

UNLABELLED = -1


@dataclass(frozen=True, eq=False)
class Tensors(Dataset[tuple[Tensor, int]]):
    """Examples in memory: uint8 images (N, C, H, W), float32 features, or int64 token ids."""

    inputs: Tensor = field(repr=False)
    labels: Tensor | None = field(default=None, repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.inputs.shape[1:])

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.inputs[index], UNLABELLED if self.labels is None else int(self.labels[index])

    def subset(self, indices: Tensor) -> "Tensors":
        return Tensors(self.inputs[indices], None if self.labels is None else self.labels[indices])

    def fitted(self, preprocessing: Preprocessing, *, augment: bool = False) -> Self:
        """Itself: examples in memory are resized and augmented a whole batch at a time."""
        return self


@dataclass(frozen=True, eq=False)
class ImageFiles(Dataset[tuple[Tensor, int]]):
    """Images that are read from disk when asked for, as uint8 (C, H, W)."""

    paths: tuple[Path, ...] = field(repr=False)
    labels: Tensor | None = field(repr=False)
    preprocessing: Preprocessing
    augment: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.preprocessing.shape

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = read_image(self.paths[index], self.preprocessing, augment=self.augment)
        return image, UNLABELLED if self.labels is None else int(self.labels[index])

    def subset(self, indices: Tensor) -> Self:
        paths = tuple(self.paths[index] for index in torch.as_tensor(indices).tolist())
        return replace(self, paths=paths, labels=None if self.labels is None else self.labels[indices])

    def fitted(self, preprocessing: Preprocessing, *, augment: bool = False) -> Self:
        """The same files at a model's size; `augment` crops and flips them at random."""
        pixel_range = preprocessing.pixel_range or self.preprocessing.pixel_range
        if len(preprocessing.shape) != 3:  # `prepare` flattens them
            preprocessing = replace(self.preprocessing, colour_bits=preprocessing.colour_bits)
        preprocessing = replace(preprocessing, pixel_range=pixel_range)
        return replace(self, preprocessing=preprocessing, augment=augment)


@dataclass(frozen=True, eq=False)
class DatasetSplit(Dataset[tuple[Tensor, int]]):
    """Some examples of a user's Dataset, which is asked for each when it is needed."""

    dataset: Dataset[Any]
    indices: Tensor = field(repr=False)
    labels: Tensor = field(repr=False)
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.as_tensor(self.dataset[int(self.indices[index])][0]).cpu(), int(self.labels[index])

    def subset(self, indices: Tensor) -> Self:
        return replace(self, indices=self.indices[indices], labels=self.labels[indices])

    def fitted(self, preprocessing: Preprocessing, *, augment: bool = False) -> Self:
        return self


Split = Tensors | ImageFiles | DatasetSplit


def pixel_range_of(split: Split) -> PixelRange:
    """The range of the set's 16-bit and float image files, if it has any."""
    return split.preprocessing.pixel_range if isinstance(split, ImageFiles) else None

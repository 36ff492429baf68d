"""NumPy arrays, and the files that hold them, as data sets."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from skipscope.data.archives import check_size, reading
from skipscope.data.sets import Data
from skipscope.data.splits import Tensors
from skipscope.errors import InputError

Pair = tuple[np.ndarray | Tensor, np.ndarray | None]

INPUT_WORDS = {"x", "input", "inputs", "image", "images", "data", "features", "ids"}
LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
TEST_WORDS = ("test", "val", "valid", "validation")
FEW_CLASSES = 20  # up to this many whole numbers are classes, however they are spread
RARE_SHARE = 0.2  # of a measured quantity's values, at least this share occur only once


def read_numpy(path: Path) -> Data:
    """A .npy file of inputs, or a .npz file of inputs and labels, split or not."""
    try:
        with reading(path):
            check_size(path.stat().st_size, path)
            content = np.load(path, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return from_arrays(path, (content, None))
            with content, zipfile.ZipFile(path) as archive:
                check_size(sum(entry.file_size for entry in archive.infolist()), path)
                return from_arrays(path, *_pairs(content, path))
    except InputError:
        raise
    except (ValueError, MemoryError) as error:
        cause = "it is not plain arrays, and pickles are never loaded" if "pickle" in str(error) else error
        raise InputError(
            f"Cannot read {path}: {cause}. Save arrays of numbers with numpy.save or numpy.savez."
        ) from error


def _pairs(content: np.lib.npyio.NpzFile, path: Path) -> list[Pair]:
    """Tell inputs from labels, and training from test arrays, by the words in their names."""
    keys = content.files
    if len(keys) == 1 or keys == ["arr_0", "arr_1"]:
        return [(content[keys[0]], content[keys[1]] if len(keys) == 2 else None)]
    roles: dict[tuple[str, str], list[str]] = {}
    for key in keys:
        words = set(re.findall("[a-z]+", key.lower()))
        split = next((word for word in TEST_WORDS if word in words), "train")
        if role := words - {"train", split}:
            kind = "y" if role <= LABEL_WORDS else "x" if role <= INPUT_WORDS else "other"
            roles.setdefault((split, kind), []).append(key)
    splits = [split for split in ("train", *TEST_WORDS) if (split, "x") in roles][:2]
    if not splits or any(len(names) > 1 for (_, kind), names in roles.items() if kind != "other"):
        raise InputError(
            f"Cannot tell the inputs from the labels in {path}, which holds {', '.join(keys) or 'nothing'}. "
            "Name the arrays x and y, or x_train, y_train, x_test and y_test."
        )
    return [
        (content[roles[split, "x"][0]], content[roles[split, "y"][0]] if (split, "y") in roles else None)
        for split in splits
    ]


def from_arrays(source: Path, *pairs: Pair, names: Sequence[str] | None = None) -> Data:
    """A training pair of inputs and labels, and perhaps a test pair. `names` are for labels 0, 1, …

    Inputs that are tensors are taken as they are.
    """
    inputs = [x if isinstance(x, Tensor) else _inputs(x, source) for x, _ in pairs]
    if len({(x.shape[1:], x.dtype) for x in inputs}) > 1:
        found = " and ".join(f"{x.dtype} {x.shape[1:]}" for x, _ in pairs)
        raise InputError(f"The splits of {source} differ: {found}. Save both with one type and shape.")
    given = [None if y is None else _labels(y, len(x), source) for x, y in pairs]
    unfit = any(y is not None and labels is None for (_, y), labels in zip(pairs, given, strict=True))
    if given[0] is None or unfit:
        note = (
            f"The targets of {source.name} are left out, as for regression or segmentation: they are not "
            "names, class numbers from 0 or other single whole numbers."
        )
        return Data(
            name=source.name,
            train=Tensors(inputs[0]),
            test=Tensors(inputs[1]) if inputs[1:] else None,
            notes=(note,) if unfit else (),
        )

    values = np.unique(np.concatenate([y for y in given if y is not None]))
    if names is not None and values.dtype.kind == "i" and values[0] >= 0 and values[-1] < len(names):
        values, classes = np.arange(len(names)), tuple(names)
    else:
        classes = tuple(map(str, values.tolist()))
    splits = [
        Tensors(x, None if y is None else torch.from_numpy(np.searchsorted(values, y.astype(values.dtype))))
        for x, y in zip(inputs, given, strict=True)
    ]
    doubt = f"The labels are taken as {len(classes):,} classes, though they may be a target for regression."
    return Data(
        name=source.name,
        train=splits[0],
        test=splits[1] if splits[1:] else None,
        classes=classes,
        notes=(doubt,) if _scattered_numbers(classes) else (),
    )


def _scattered_numbers(classes: Sequence[str]) -> list[int]:
    """The classes, if they are many whole numbers that do not simply count from 0 or 1."""
    if len(classes) <= FEW_CLASSES or not all(name.removeprefix("-").isdecimal() for name in classes):
        return []
    numbers = sorted(map(int, classes))
    return [] if numbers[0] in (0, 1) and numbers[-1] - numbers[0] < len(numbers) else numbers


def looks_like_regression(data: Data) -> bool:
    """Whether whole-number labels are a quantity: many occur once, and they are no sample of 0, 1, 2, …"""
    numbers = _scattered_numbers(data.classes)
    if not numbers or (numbers[0] in (0, 1) and numbers[-1] < 2 * len(numbers)):
        return False
    labels = [split.labels for split in (data.train, data.test) if split and split.labels is not None]
    return int((torch.cat(labels).bincount() == 1).sum()) >= RARE_SHARE * len(numbers)


def _inputs(array: np.ndarray, source: Path) -> Tensor:
    if (
        not isinstance(array, np.ndarray)
        or array.dtype.kind not in "buif"
        or array.ndim < 2
        or not array.size
    ):
        found = f"{array.dtype} of shape {array.shape}" if isinstance(array, np.ndarray) else "no array"
        raise InputError(f"{source} holds {found}. Expected numbers, with one example along the first axis.")
    if array.ndim == 4 and array.shape[3] in (1, 3) and array.shape[1] not in (1, 3):
        array = array.transpose(0, 3, 1, 2)
    pixels = array.dtype.kind in "ui" and array.ndim > 2 and array.min() >= 0 and array.max() <= 255
    if pixels or array.dtype == np.uint8:
        return torch.from_numpy(np.array(array[:, None] if array.ndim == 3 else array, np.uint8, order="C"))
    if array.dtype.kind in "ui" and array.ndim == 2:  # counts, or token ids: the model decides
        return torch.from_numpy(array.astype(np.int64))
    with np.errstate(over="ignore"):
        array = np.array(array, np.float32, order="C")
    if not (finite := np.isfinite(array).reshape(len(array), -1).all(axis=1)).all():
        raise InputError(
            f"Example {finite.argmin()} of {source} holds NaN or infinity. Fill in or remove such values."
        )
    return torch.from_numpy(array)


def _labels(array: np.ndarray, count: int, source: Path) -> np.ndarray | None:
    """A class for each example. None for other targets, as in regression or segmentation."""
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
        array = array.argmax(axis=1)
    if array.shape[:1] != (count,):
        raise InputError(
            f"{source} has {count:,} inputs, but labels of shape {array.shape}. Give one to each."
        )
    if array.ndim > 1:
        return None
    if array.dtype == object:  # as from a column of pandas
        if len({isinstance(label, str) for label in array}) > 1:
            raise InputError(
                f"The labels of {source} mix names with numbers or gaps. Give each input a name."
            )
        array = np.array(array.tolist())
    if array.dtype.kind in "SU":
        return array.astype(str)
    if array.dtype.kind not in "buif" or not (np.isfinite(array) & (array == np.round(array * 1))).all():
        return None
    return array.astype(np.int64)

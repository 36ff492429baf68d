"""NumPy arrays, and the files that hold them, as data sets."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from skipscope.data.archives import check_size, reading
from skipscope.data.sets import Data, with_notes
from skipscope.data.splits import Tensors
from skipscope.errors import InputError

Pair = tuple[np.ndarray | Tensor, np.ndarray | None]

INPUT_WORDS = {"x", "input", "inputs", "image", "images", "data", "features", "ids"}
LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
TEST_WORDS = ("test", "val", "valid", "validation")
GAP_WORDS = {"", "?", "na", "n/a", "n.a.", "<na>", "#n/a", "nan", "null", "none", "missing"}
MAX_EXACT_FLOAT = 2**53  # beyond this, different whole numbers are the same float
FEW_CLASSES = 20  # up to this many whole numbers are classes if they recur, and half as many in any case


def read_numpy(path: Path) -> Data:
    """A .npy file of inputs, or a .npz file of inputs and labels, split or not."""
    with numpy_errors(path):
        check_size(path.stat().st_size, path)
        content = np.load(path, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return from_arrays(path, (content, None))
        with content:
            _check_unpacked_size(path)
            keys = _choose_arrays(content.files, path)
            data = from_arrays(path, *((content[x], content[y] if y else None) for x, y in keys))
    if unused := [key for key in content.files if not any(key in pair for pair in keys)]:
        return with_notes(data, f"Arrays of {path.name} that are left out: {', '.join(unused)}.")
    return data


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """All the arrays of a .npz file."""
    with numpy_errors(path), np.load(path, allow_pickle=False) as content:
        _check_unpacked_size(path)
        return dict(content)


@contextmanager
def numpy_errors(path: Path) -> Iterator[None]:
    """Turn NumPy's failure to read `path` into a message that names it."""
    try:
        with reading(path):
            yield
    except InputError:
        raise
    except (ValueError, MemoryError) as error:
        cause = "it is not plain arrays, and pickles are never loaded" if "pickle" in str(error) else error
        raise InputError(
            f"Cannot read {path}: {cause}. Save arrays of numbers with numpy.save or numpy.savez."
        ) from error


def _check_unpacked_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        check_size(sum(entry.file_size for entry in archive.infolist()), path)


def _choose_arrays(keys: list[str], path: Path) -> list[tuple[str, str | None]]:
    """Tell inputs from labels, and training from test arrays, by the words in their names."""
    if len(keys) == 1 or keys == ["arr_0", "arr_1"]:
        return [(keys[0], keys[1] if len(keys) == 2 else None)]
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
    labelled = [split for split in splits if (split, "y") in roles and (splits[0], "y") in roles]
    return [(roles[split, "x"][0], roles[split, "y"][0] if split in labelled else None) for split in splits]


def from_arrays(source: Path, *pairs: Pair, names: Sequence[str] | None = None) -> Data:
    """A training pair of inputs and labels, and perhaps a test pair. `names` are for labels 0, 1, …

    Inputs that are tensors are taken as they are.
    """
    as_pixels = all(_are_pixels(x) for x, _ in pairs)
    inputs = [x if isinstance(x, Tensor) else _inputs(x, source, as_pixels) for x, _ in pairs]
    if len({(x.shape[1:], x.dtype) for x in inputs}) > 1:
        found = " and ".join(f"{x.dtype} {x.shape[1:]}" for x, _ in pairs)
        raise InputError(f"The splits of {source} differ: {found}. Save both with one type and shape.")
    given = [None if y is None else _labels(y, len(x), source) for x, y in pairs]
    labels: list[Tensor | None] = [None] * len(pairs)
    classes: tuple[str, ...] = ()
    notes, is_quantity = [], False
    if any(y is not None and found is None for (_, y), found in zip(pairs, given, strict=True)):
        notes.append(
            f"The targets of {source.name} are left out, as for regression or segmentation: they have gaps, "
            "or are not names, class numbers from 0 or other single whole numbers."
        )
    elif given[0] is not None:
        values = np.unique(np.concatenate([y for y in given if y is not None]))
        if names is not None and values.dtype.kind == "i" and values[0] >= 0 and values[-1] < len(names):
            values, classes = np.arange(len(names)), tuple(names)
        else:
            classes = tuple(map(str, values.tolist()))
            is_quantity = values.dtype.kind == "i" and looks_like_quantity(values, sum(map(len, inputs)))
        labels = [
            y if y is None else torch.from_numpy(values.searchsorted(y.astype(values.dtype))) for y in given
        ]
    if is_quantity:
        notes.append(
            f"The labels of {source.name} look like a target for regression. They count as classes only for "
            f"a model that was built with an output for each of their {len(classes):,} values."
        )
    if gaps := [repr(name) for name in classes if name.strip().lower() in GAP_WORDS]:
        notes.append(f"Labels that may mark a gap are taken as classes: {', '.join(gaps)}.")
    train, *test = map(Tensors, inputs, labels)
    return Data(
        name=source.name,
        train=train,
        test=test[0] if test else None,
        classes=classes,
        notes=tuple(notes),
        may_be_regression=is_quantity,
    )


def looks_like_quantity(values: np.ndarray, examples: int) -> bool:
    """Whether these different whole numbers are many, and are not most of those from 0 or 1 upwards."""
    many = FEW_CLASSES if examples >= 2 * len(values) else FEW_CLASSES // 2
    return len(values) > many and not (values.min() in (0, 1) and values.max() < 2 * len(values))


def _are_pixels(array: object) -> bool:
    if not (isinstance(array, np.ndarray) and array.dtype.kind in "ui" and array.size):
        return False
    return array.dtype == np.uint8 or bool(array.ndim > 2 and array.min() >= 0 and array.max() <= 255)


def _inputs(array: np.ndarray, source: Path, as_pixels: bool) -> Tensor:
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
    if as_pixels or array.dtype == np.uint8:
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
        return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
    if (
        array.dtype.kind == "f"
        and not ((array.round() == array) & (np.abs(array, dtype=np.longdouble) < MAX_EXACT_FLOAT)).all()
    ):
        return None
    return array.astype(np.int64) if array.dtype.kind in "buif" else None

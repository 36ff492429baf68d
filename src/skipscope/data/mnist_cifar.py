"""MNIST's IDX files, and CIFAR's binary and Python layouts.

torchvision's readers are not used, since they lack CIFAR's binary layout and call `pickle.load`.
"""

import io
import math
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from skipscope._utils.progress import Progress
from skipscope.data.archives import is_archive, plain_name, read_file, read_members, reading
from skipscope.data.arrays import from_arrays
from skipscope.data.sets import Data
from skipscope.data.splits import Tensors
from skipscope.errors import InputError

IDX = r"(.*?)(images|labels)[-_.]idx\d[-_.]ubyte"
CIFAR_BATCH = r"(data_batch_\d|test_batch|train|test)(\.bin)?"
CIFAR_NAMES = r"batches\.meta(\.txt)?|fine_label_names\.txt|meta"
CIFAR_DIRECTORIES = r"cifar-?100?(-batches-bin|-batches-py|-binary|-python)?(\.tar(\.\w+)?|\.tgz|\.zip)?"

IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
CIFAR_PIXELS = 3 * 32 * 32


def find_data_sets(folder: Path) -> list[Path]:
    """The folders or archives, at or under `folder`, that hold a set in an official layout."""
    with reading(folder):
        entries = sorted(folder.iterdir())
    wanted = f"{IDX}|{CIFAR_BATCH}"
    if any(re.fullmatch(wanted, plain_name(entry.name)) and entry.is_file() for entry in entries):
        return [folder]
    candidates = [
        e for e in entries if re.fullmatch(f"raw|(fashion-?)?mnist|{CIFAR_DIRECTORIES}", e.name.lower())
    ]
    unpacked = [found for path in candidates if path.is_dir() for found in find_data_sets(path)]
    return unpacked or [path for path in candidates if is_archive(path)]


def read_official(source: Path, progress: Progress) -> Data:
    """The set in a folder or an archive."""
    files = read_members(source, f"{IDX}|{CIFAR_BATCH}|{CIFAR_NAMES}", progress)
    if idx := {name: content for name, content in files.items() if re.fullmatch(IDX, name)}:
        return _idx_set(idx, source)
    if any(re.fullmatch(CIFAR_BATCH, name) for name in files):
        return _cifar_set(files, source)
    raise InputError(
        f"{source} holds neither MNIST's nor CIFAR's files. If it holds images, unpack it first."
    )


def read_idx_file(path: Path) -> Data:
    """One file of images, with the labels that lie beside it under the matching name."""
    name = plain_name(path.name)
    labels_name = re.sub(r"images([-_.])idx\d", r"labels\1idx1", name)
    if labels_name == name and "labels" in name:
        raise InputError(f"{path} holds labels only. Pass the file of images, or the folder with both.")
    beside = [
        other for other in sorted(path.parent.iterdir()) if plain_name(other.name) == labels_name != name
    ]
    labels = parse_idx(read_file(beside[0]), beside[0]) if beside else None
    return from_arrays(path, (parse_idx(read_file(path), path), labels), names=_idx_names(path))


def parse_idx(content: bytes, name: Path) -> np.ndarray:
    """Two zero bytes, a type code, the number of axes, their big-endian lengths, then the values."""
    if len(content) < 8 or content[:2] != b"\0\0" or content[2] not in IDX_TYPES:
        raise InputError(f"{name} is not an IDX file: its header is wrong. Fetch it again.")
    dtype, start = np.dtype(IDX_TYPES[content[2]]), 4 + 4 * content[3]
    shape = [int.from_bytes(content[at : at + 4]) for at in range(4, start, 4)]
    if len(content) != (size := start + math.prod(shape) * dtype.itemsize):
        raise InputError(f"{name} has {len(content):,} bytes, but its header says {size:,}. Fetch it again.")
    return np.frombuffer(content, dtype, offset=start).reshape(shape)


def _idx_names(source: Path) -> tuple[str, ...] | None:
    return FASHION_CLASSES if "fashion" in "/".join(source.absolute().parts[-2:]).lower() else None


def _idx_set(files: dict[str, bytes], source: Path) -> Data:
    arrays: dict[tuple[str, str], np.ndarray] = {}
    for name, content in files.items():
        split = "test" if re.search("t10k|test", name) else "train"
        key = split, "images" if "images" in name else "labels"
        if key in arrays:
            raise InputError(
                f"{source} holds several sets of IDX files. Pass one file of images, such as {name}."
            )
        arrays[key] = parse_idx(content, source / name)
    splits = [
        (arrays[split, "images"], arrays.get((split, "labels")))
        for split in ("train", "test")
        if (split, "images") in arrays
    ]
    if not splits:
        raise InputError(f"{source} holds IDX labels but no images. Put the files of images beside them.")
    return from_arrays(source, *splits, names=_idx_names(source))


def _cifar_set(files: dict[str, bytes], source: Path) -> Data:
    is_cifar100 = not any("batch" in name for name in files)
    suffix = ".bin" if any(name.endswith(".bin") for name in files) else ""
    train = ["train"] if is_cifar100 else [f"data_batch_{n}" for n in range(1, 6)]
    test = ["test"] if is_cifar100 else ["test_batch"]
    if missing := [name + suffix for name in train + test if name + suffix not in files]:
        raise InputError(f"{source} lacks CIFAR's {', '.join(missing)}. Put the whole set there.")
    classes = _cifar_names(files, source) or tuple(map(str, range(100 if is_cifar100 else 10)))

    def split(names: list[str]) -> Tensors:
        read = _binary_batch if suffix else _pickled_batch
        batches = [read(files[name + suffix], source / (name + suffix), is_cifar100) for name in names]
        pixels, labels = (np.concatenate(part) for part in zip(*batches, strict=True))
        if labels.min() < 0 or labels.max() >= len(classes):
            raise InputError(f"{source} has labels beyond its {len(classes)} classes. Fetch it again.")
        return Tensors(torch.from_numpy(pixels).view(-1, 3, 32, 32), torch.from_numpy(labels).long())

    return Data(name=source.name, train=split(train), test=split(test), classes=classes)


def _cifar_names(files: dict[str, bytes], source: Path) -> tuple[str, ...]:
    for name, content in files.items():
        if name.endswith(".txt"):
            return tuple(content.decode("utf-8-sig", errors="replace").split())
        if name.endswith("meta"):
            meta = _unpickle(content, source / name)
            return tuple(map(_text, meta.get("fine_label_names") or meta.get("label_names") or ()))
    return ()


def _binary_batch(content: bytes, name: Path, is_cifar100: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each record is a label (CIFAR-100: a coarse and a fine one), then three planes of pixels."""
    header = 2 if is_cifar100 else 1
    if not content or len(content) % (header + CIFAR_PIXELS):
        raise InputError(f"{name} is cut short: it ends in the middle of an image. Fetch it again.")
    records = np.frombuffer(content, np.uint8).reshape(-1, header + CIFAR_PIXELS)
    return records[:, header:], records[:, header - 1]


def _pickled_batch(content: bytes, name: Path, is_cifar100: bool) -> tuple[np.ndarray, np.ndarray]:
    batch = _unpickle(content, name)
    try:
        labels = np.array(batch["fine_labels" if is_cifar100 else "labels"], np.int64)
        return np.frombuffer(batch["data"].content, np.uint8).reshape(len(labels), CIFAR_PIXELS), labels
    except (KeyError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{name} is not a CIFAR batch of pixels and labels. Fetch it again.") from error


class _ArrayBytes:
    """Replaces NumPy's objects in a pickle, and keeps only an array's raw bytes."""

    def __init__(self, content: object = b"", *ignored: object) -> None:
        self.content = content

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self.content = state[-1]


class _RestrictedUnpickler(pickle.Unpickler):
    """Builds lists, dictionaries, numbers and text. Nothing that a file names is ever imported."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _ArrayBytes
        if (module, name) == ("_codecs", "encode"):
            return lambda text, encoding: text.encode("latin1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _unpickle(content: bytes, name: Path) -> dict[str, Any]:
    try:
        return {
            _text(k): v for k, v in _RestrictedUnpickler(io.BytesIO(content), encoding="bytes").load().items()
        }
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(
            f"{name} is not one of CIFAR's files: {error}. Nothing in it was run. Fetch the set again."
        ) from error


def _text(value: object) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else str(value)

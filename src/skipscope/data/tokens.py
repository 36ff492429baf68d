"""Text and token ids from files. Only the parts of a file that are used are read."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skipscope.data.archives import OPENERS, plain_name, reading
from skipscope.data.arrays import LABEL_WORDS, numpy_errors, read_arrays
from skipscope.errors import InputError

Ids = NDArray[Any]

_PIECES, _PIECE_SIZE = 32, 2**14
"""A large file is sampled at so many evenly spaced places, with so many bytes or ids at each."""
_LARGEST_VOCABULARY = 2**19
_HEADER_BYTES, _HEADER_TYPES = 1024, {20240520: "<u2", 20240801: "<u4"}
"""The files of llm.c and its descendants start with a header, whose first number gives the type."""
_ID_KEY, MASK_KEY, LABEL_KEY = "input_ids", "attention_mask", "labels"


@dataclass(frozen=True, eq=False)
class Tokens:
    """One long sequence of ids, or a row of them for each example."""

    ids: Ids = field(repr=False)
    arrays: Mapping[str, Ids] = field(default_factory=dict, repr=False)
    """Whatever else was stored for each row, such as an attention mask or labels."""
    notes: tuple[str, ...] = ()


def is_text(path: Path) -> bool:
    return plain_name(path.name).endswith(".txt")


def may_hold_tokens(path: Path) -> bool:
    """Whether this is a file of text or of ids, if it is given to a model that takes tokens."""
    suffix = path.suffix.lower()
    if not (is_text(path) or suffix in (".bin", ".npy", ".npz")):
        return False
    with reading(path):
        if not path.is_file():
            return False
    if suffix not in (".npy", ".npz"):
        return True
    with suppress(InputError), numpy_errors(path):  # the reader of arrays will say what is wrong
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return suffix == ".npy" and content.dtype.kind in "ui" and content.ndim in (1, 2)
        with content:  # ids with classes and no mask are read as any other inputs and labels
            keys = set(content.files)
            return suffix == ".npz" and (keys == {_ID_KEY} or keys >= {_ID_KEY, MASK_KEY})
    return False


def is_mostly_numbers(path: Path) -> bool:
    """Whether a text file starts like a table of numbers, and not like prose."""
    with reading(path), OPENERS.get(path.suffix.lower(), open)(path, "rb") as stream:
        rows = stream.read(_PIECE_SIZE).partition(b"\n")[2]
    return len(re.findall(rb"[0-9]+", rows)) > len(re.findall(rb"[^0-9\s,;.]+", rows))


def read_text(path: Path, encode: Callable[[str], list[int]]) -> Tokens:
    """The ids of a UTF-8 file, or of pieces from all over a large one."""
    try:
        texts = [piece.decode("utf-8-sig") for piece in _text_pieces(path)]
    except UnicodeDecodeError:
        texts = None
    if texts is None or any("\0" in text for text in texts):
        raise InputError(f"{path} is not UTF-8 text. Save it again with that encoding.")
    ids = [each for text in texts for each in encode(re.sub("\r\n?", "\n", text))]
    return Tokens(np.array(ids, np.int64))


def read_ids(path: Path, vocabulary: int) -> Tokens:
    """A .bin, .npy or .npz file. The first two are mapped into memory."""
    if path.suffix.lower() == ".bin":
        return _read_binary(path, vocabulary)
    if path.suffix.lower() == ".npy":
        with numpy_errors(path):
            return Tokens(np.load(path, mmap_mode="r", allow_pickle=False))
    arrays = read_arrays(path)
    ids = arrays.pop(_ID_KEY)
    if ids.dtype.kind not in "ui" or ids.ndim not in (1, 2):
        raise InputError(
            f"The token ids of {path} are {ids.dtype} of shape {ids.shape}. "
            "Save integers, as one long sequence or with the shape (examples, length)."
        )
    if unfit := [key for key, each in arrays.items() if ids.ndim < 2 or each.shape[:1] != ids.shape[:1]]:
        raise InputError(
            f"In {path}, {unfit[0]} has the shape {arrays[unfit[0]].shape}, and the token ids have "
            f"{ids.shape}. Save each array with a row for each example."
        )
    if MASK_KEY in arrays and (
        arrays[MASK_KEY].shape != ids.shape or arrays[MASK_KEY].dtype.kind not in "buif"
    ):
        raise InputError(f"In {path}, {MASK_KEY} must be numbers with the shape of the ids, {ids.shape}.")
    if key := next((key for key in arrays if key.lower() in LABEL_WORDS), None):
        labels = arrays.pop(key)
        arrays[LABEL_KEY] = np.unique(labels, return_inverse=True)[1] if labels.dtype.kind in "SU" else labels
    return Tokens(ids, arrays)


def _text_pieces(path: Path) -> list[bytes]:
    """Each holds whole characters. A compressed file gives only its start."""
    opener, most = OPENERS.get(path.suffix.lower()), _PIECES * _PIECE_SIZE
    with reading(path), (opener or open)(path, "rb") as stream:
        size = path.stat().st_size
        if opener or size <= most:
            start = stream.read(most + 1)
            return [start if len(start) <= most else _whole_characters(start)]
        pieces = []
        for place in _places(size):
            stream.seek(place)
            pieces.append(_whole_characters(stream.read(_PIECE_SIZE)))
        return pieces


def _whole_characters(piece: bytes) -> bytes:
    """Without the parts of UTF-8 characters that a cut may have left at either end."""
    return re.sub(rb"\A[\x80-\xbf]{1,3}|[\xc0-\xff][\x80-\xbf]{0,3}\Z", b"", piece)


def _places(size: int) -> list[int]:
    return np.linspace(0, max(size - _PIECE_SIZE, 0), _PIECES, dtype=np.int64).tolist()


def _read_binary(path: Path, vocabulary: int) -> Tokens:
    """The file does not say what its type is, so the widest under which the ids fit the vocabulary is taken.

    Narrow ids would give huge numbers if they were read as wide ones, and wide ids would give a zero at
    every second place if they were read as narrow ones.
    """
    with reading(path):
        size = path.stat().st_size
        if not size or size % 2:
            raise InputError(
                f"{path} has {size:,} bytes, which are no series of token ids. "
                "Write them as uint16 or uint32, with numpy's tofile."
            )
        header = _HEADER_TYPES.get(int(np.fromfile(path, "<u4", 1).sum())) if size > _HEADER_BYTES else None
        types = [np.dtype(each) for each in ([header] if header else ["<u8", "<u4", "<u2"])]
        start = _HEADER_BYTES if header else 0
        readings = [np.memmap(path, each, "r", start) for each in types if not (size - start) % each.itemsize]
        highest = {
            ids.dtype.name: max(int(ids[place : place + _PIECE_SIZE].max()) for place in _places(len(ids)))
            for ids in readings
        }
    fitting = [ids for ids in readings if highest[ids.dtype.name] < vocabulary]
    # The upper halves of uint32 ids are so small that such a file may also fit as uint16.
    is_too_wide = (
        vocabulary <= highest.get("uint32", 0) < _LARGEST_VOCABULARY and highest.get("uint16", 0) > 255
    )
    if not fitting or (is_too_wide and fitting[0].itemsize == 2):
        found = " and ".join(f"{top:,} as {name}" for name, top in highest.items() if name != "uint64")
        raise InputError(
            f"The model takes token ids from 0 to {vocabulary - 1:,}, but those of {path} go up to "
            f"{found or 'an unknown number'}. Tokenise the text with the model's own tokenizer."
        )
    ids = fitting[0]
    note = f"{path.name} is read as {len(ids):,} token ids of type {ids.dtype.name}."
    way_out = "If that is wrong, save the ids as .npy, which stores their type."
    if len(fitting) > 1:
        note += f" It also fits the vocabulary as {fitting[1].dtype.name}, with many ids of 0. {way_out}"
    elif np.iinfo(ids.dtype).max < vocabulary - 1:
        note += (
            f" That type cannot hold all of the model's {vocabulary:,} ids, but no wider one fits. {way_out}"
        )
    return Tokens(ids, notes=(note,))

"""The columns of a CSV file, read in chunks so that the text is never all in memory."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from skipscope.data.archives import StoredFile, reading
from skipscope.data.tables.cells import DOTTED_THOUSANDS, MISSING
from skipscope.data.tables.preview import PLAIN_NUMBER, Preview, cells_at
from skipscope.errors import InputError

HEAD_LINES = 200  # enough to get past any titles, and to see what each column holds
CHUNK_CELLS = 2**21  # pandas needs about 30 bytes for each while it parses
CHUNK_ROWS = 2**9, 2**14  # each chunk costs time for each column, and long ones gain nothing


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turn a failure to parse `path` into a message that names it."""
    try:
        with reading(path):
            yield
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text. Save it again as "CSV UTF-8".') from error
    except (csv.Error, pd.errors.ParserError) as error:
        if long := re.search(r"fields in line (\d+)", str(error)):
            raise _long_row(int(long[1]), path) from error
        cause = str(error).split(": ")[-1].strip()
        raise InputError(
            f"Cannot read {path} as a table: {cause}. Give each row the same columns."
        ) from error


def _long_row(line: int, path: Path) -> InputError:
    return InputError(
        f"Line {line} of {path} has more cells than the first row. "
        "Name every column, and put quotes around cells that hold the separator."
    )


def read_head(file: StoredFile) -> list[str]:
    with _open(file) as stream:
        return list(islice(stream, HEAD_LINES))


def read_columns(
    file: StoredFile, preview: Preview, text: Collection[int] = (), *, legacy: bool = False
) -> list[pd.Series]:
    """One Series for each of the preview's names. The columns at `text` stay text, whatever they hold.

    So does a column such as 950, 1.200, whose points could mark thousands, unless `legacy` is set.
    """
    if not preview.sample:
        raise InputError(f"{file.path} has no rows of data. Put one example on each line under the header.")
    samples = [set(cells_at(preview.sample, index)) - {""} for index in range(len(preview.names))]
    gaps = [MISSING if any("." in cell for cell in sample) else [""] for sample in samples]
    text = {*text} | {
        index
        for index, sample in enumerate(samples)
        if not all(map(PLAIN_NUMBER.fullmatch, sample.difference(gaps[index])))
    }
    columns = _read(file, preview, text, gaps)

    def needs_text(index: int) -> bool:
        values, sample = columns[index], samples[index].difference(MISSING)
        if values is None:
            return True
        if legacy or not all(map(DOTTED_THOUSANDS.fullmatch, sample)):
            return False
        return "." in "".join(sample) or (values.dtype.kind == "f" and (values % 1 > 0).any())

    if more := set(filter(needs_text, set(range(len(columns))) - text)):
        columns.clear()
        columns = _read(file, preview, text | more, gaps)
    return columns


def _read(file: StoredFile, preview: Preview, text: set[int], gaps: list[list[str]]) -> list[Any]:
    """None stands for a column that turned out not to be all numbers."""
    width = len(preview.names)
    parts: list[list[Any]] = [[] for _ in range(width)]
    lines: list[np.ndarray] = []
    # pandas 2 cuts a long row short if it is the first of a chunk, so an extra column shows such rows.
    padded_width = max(width, *map(len, preview.sample), 0) + 1
    with _open(file) as stream:
        for chunk in pd.read_csv(
            _DataLines(stream, preview),
            sep=r"\s+" if preview.separator == " " else preview.separator,
            names=range(padded_width),
            dtype=dict.fromkeys(text, object),
            keep_default_na=False,
            na_values={i: gaps[i] if i < width and i not in text else [""] for i in range(padded_width)},
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
            chunksize=int(np.clip(CHUNK_CELLS // padded_width, *CHUNK_ROWS)),
        ):
            for index in text:
                chunk[index] = _stripped(chunk[index])
            filled = chunk.notna().to_numpy()
            if (long := filled[:, width:].any(axis=1)).any() or not isinstance(chunk.index, pd.RangeIndex):
                raise _long_row(sum(len(rows) for rows in lines) + int(long.argmax()) + 1, file.path)
            lines.append(rows := filled.any(axis=1))
            for part, (index, values) in zip(parts, chunk.items(), strict=False):
                part.append(values.array[rows] if index in text else _compact(values.to_numpy()[rows]))

    numbers = pd.Index(np.flatnonzero(np.concatenate(lines)) + 1)
    return [_concatenated(part, numbers, name) for part, name in zip(parts, preview.names, strict=True)]


def _stripped(cells: pd.Series) -> pd.Categorical:
    codes, spellings = pd.factorize(cells.to_numpy())
    merged, names = pd.factorize(np.array([name.strip() or None for name in spellings], object))
    return pd.Categorical.from_codes(np.append(merged, -1)[codes], pd.Index(names, dtype=object))


def _compact(values: np.ndarray) -> np.ndarray | None:
    """Numbers in the smallest type that holds them exactly. None for anything else."""
    if values.dtype.kind not in "iuf":
        return None
    with np.errstate(invalid="ignore"):
        smaller = (values.astype(dtype) for dtype in (np.uint8, np.int32))
        return next((each for each in smaller if np.array_equal(each, values)), values)


def _concatenated(parts: list[Any], lines: pd.Index, name: str) -> pd.Series | None:
    if any(part is None for part in parts):
        return None
    values = union_categoricals(parts) if isinstance(parts[0], pd.Categorical) else np.concatenate(parts)
    parts.clear()
    return pd.Series(values, lines, name=name, copy=False)


def _open(file: StoredFile) -> IO[str]:
    return io.TextIOWrapper(file.open(), encoding="utf-8-sig")


class _DataLines(io.TextIOBase):
    """A file whose titles and headers, repeated ones too, are blank, so that rows keep their line numbers."""

    def __init__(self, stream: IO[str], preview: Preview) -> None:
        above = list(islice(stream, preview.lines_above))
        could_be_data = not preview.header or "".join(preview.header[1:2]).isdecimal()
        self.stream, self.blank = stream, "\n" * len(above)
        self.header = None if could_be_data else above[-1].rstrip("\n")

    def read(self, size: int | None = -1) -> str:
        lines = self.stream.readlines(size or -1)
        blank, self.blank = self.blank, ""
        return blank + "".join("\n" if line.rstrip("\n") == self.header else line for line in lines)

"""Infers the schema of a table that is read for the first time. Each guess makes a note."""

import math
import re
from pathlib import Path

import numpy as np
import pandas as pd

from skipscope.data.tables.cells import (
    as_names,
    as_numbers,
    decimal_mark,
    holds_numbers,
    is_boolean,
    is_text,
    normalised,
    quoted,
)
from skipscope.data.tables.preview import LABEL_NAMES, Preview
from skipscope.errors import InputError
from skipscope.table_schema import ColumnSchema, TableSchema

ID_NAMES = ("", "id", "index", "#", "unnamed: 0")
ID_SUFFIX = re.compile(r"[\W_](?i:id)$|[a-z]I[dD]$")  # as in patient_id or PassengerId
MAX_CATEGORIES = 100  # each becomes a feature
MAX_GUESSED_CLASSES = 1000  # as many as ImageNet has; a label that the user names may have more
MIN_IMAGE_SIDE = 16  # fewer columns are a square number by chance too often
MIN_NUMBERED_ROWS = 8  # fewer values count upwards by chance too often
MIN_DISTINCT_FRACTION = 0.95  # a few rows may be repeated, or lack their number
MAX_SPAN_RATIO = 1.5  # row numbers keep their order after a third of the rows is deleted
MIN_EXPECTED_REPEATS = 7  # measured values then all differ less than once in a thousand tables


def infer_schema(
    columns: list[pd.Series], preview: Preview, label: str | None, path: Path, *, legacy: bool
) -> tuple[TableSchema, list[str]]:
    """Also converts numbers in `columns` from text. With `legacy`, row numbers need a usual name."""
    notes = []
    if columns[0].index[-1] == len(columns[0]):  # in a bare grid of values, true and false are 1 and 0
        columns[:] = [each.str.lower() == "true" if is_boolean(each) else each for each in columns]
    present = {index: column for index, column in enumerate(columns) if column.count()}
    empty = [column.name for index, column in enumerate(columns) if column.name and index not in present]
    found = {}
    if (position := _label_position(present, label, preview.header is not None, path)) is None:
        notes.append(f"No column of {path.name} looks like classes. Name one as {path.name}:COLUMN.")
    else:
        found[position] = ColumnSchema(name=(name := present.pop(position).name), kind="label")
        if label is None and name.lower() not in LABEL_NAMES:
            notes.append(f"Column {name!r} is taken as the label. Name another as {path.name}:COLUMN.")

    ids = [i for i, column in present.items() if column.name.lower() in ID_NAMES and column.is_unique]
    numeric = [i for i, column in present.items() if i not in ids and holds_numbers(column)]
    decimal, guesses = decimal_mark([columns[index] for index in numeric], preview.separator, path)
    for index, column in present.items():
        if index in numeric:
            columns[index] = numbers = as_numbers(column, decimal, path)
            found[index] = ColumnSchema(name=column.name, kind="number", fill=float(numbers.median()))
        elif index not in ids and (categories := _categories(column)):
            found[index] = ColumnSchema(name=column.name, kind="category", categories=categories)
            if not (is_text(column) and is_text(column.drop_duplicates())):
                guesses.append(f"Column {column.name!r} is read as categories, not as numbers.")
    features = [index for index, column in found.items() if column.width]
    if not features:
        raise InputError(f"{path} has no columns of numbers or categories to learn from. Add some.")
    row_numbers = [] if legacy else [index for index in numeric if _is_row_number(columns[index])]
    if len(row_numbers) < len(features):
        found = {index: column for index, column in found.items() if index not in row_numbers}
    kept = [
        columns[i].name for i in numeric if i in found and (i in row_numbers or _is_sorted_id(columns[i]))
    ]
    if kept:
        guesses.append(f"Columns that may be row numbers are kept: {quoted(kept)}. If they are, remove them.")

    if unused := [column.name for index, column in present.items() if index not in found]:
        notes.append(f"Columns of row numbers, codes or free text are left out: {quoted(unused)}.")
    if empty and preview.header:
        notes.append(f"Empty columns are left out: {quoted(empty)}.")
    width = max([*present, *found]) + 1
    schema = TableSchema(
        columns=tuple(
            found.get(i) or ColumnSchema(name=columns[i].name, kind="unused") for i in range(width)
        ),
        has_header=preview.header is not None,
        separator=preview.separator,
        decimal=decimal,
        image=_holds_pixels(found, columns),
    )
    return schema, notes + guesses


def _label_position(
    columns: dict[int, pd.Series], label: str | None, has_header: bool, path: Path
) -> int | None:
    wanted = LABEL_NAMES if label is None else [label.strip().lower()]
    named = [index for index, column in columns.items() if column.name.lower() in wanted]
    if label is not None and not named:
        names = quoted([column.name for column in columns.values()], 20)
        raise InputError(f"{path} has no column {label!r}. Choose one of {names}.")
    if not named:
        # The label is usually called y, or is the last column before any free text, or the first.
        first = min(columns)
        last = next(
            (i for i in reversed(columns) if not is_text(columns[i]) or _holds_classes(columns[i])), first
        )
        candidates = [
            *(index for index, column in columns.items() if column.name.lower() == "y"),
            last,
            first,
        ]
        named = [index for index in dict.fromkeys(candidates) if _holds_classes(columns[index])]
        text = [index for index in named if is_text(columns[index])]
        named = named[:1] if has_header else text if len(text) == 1 else named
    if len(named) > 1:
        raise InputError(
            f"Either of the columns {quoted([columns[index].name for index in named])} of {path} could be "
            f"the label. Give them different names, or choose one as {path.name}:COLUMN."
        )
    return named[0] if named else None


def _holds_classes(column: pd.Series) -> bool:
    cells, rows = column.dropna(), len(column)
    if is_text(column):
        cells, rows = cells.map(normalised), len(cells)
    elif (pd.to_numeric(pd.Series(cells.unique().tolist()), errors="coerce") % 1 > 0).any():
        return False
    return 2 <= cells.nunique() <= max(2, min(MAX_GUESSED_CLASSES, rows * 2 // 3))


def _categories(column: pd.Series) -> tuple[str, ...]:
    """Empty for free text, whose values seldom repeat."""
    most, distinct = min(MAX_CATEGORIES, max(2, len(column) // 2)), set()
    for name in column.cat.categories:
        distinct.add(normalised(name))
        if len(distinct) > most:
            return ()
    names = sorted(as_names(column)[0].unique())
    return tuple(names) if len(names) <= most else ()


def _could_be_id(column: pd.Series) -> bool:
    """Whether it holds whole numbers that nearly all differ."""
    needed = MIN_DISTINCT_FRACTION * len(column)
    if len(column) < MIN_NUMBERED_ROWS or _span(column) < needed or (column % 1 > 0).any():
        return False
    return len(np.unique(column.dropna())) >= needed


def _is_sorted_id(column: pd.Series) -> bool:
    if not _could_be_id(column):
        return False
    values = column.dropna()
    return bool(values.is_monotonic_increasing or values.is_monotonic_decreasing)


def _is_row_number(column: pd.Series) -> bool:
    """Whether numbers count the rows, have an id's name, or lie too close together to differ by chance."""
    if not _could_be_id(column):
        return False
    rows, span = len(column), _span(column)
    if ID_SUFFIX.search(column.name) or (span <= MAX_SPAN_RATIO * rows and _is_sorted_id(column)):
        return True
    dense = span == rows or rows**2 / (2 * span) >= MIN_EXPECTED_REPEATS
    return dense and len(np.unique(column)) == rows


def _span(column: pd.Series) -> float:
    return float(column.max()) - float(column.min()) + 1


def are_pixels(values: pd.Series) -> bool:
    return values.dtype == np.uint8 or bool(values.between(0, 255).all() and (values % 1 == 0).all())


def _holds_pixels(found: dict[int, ColumnSchema], columns: list[pd.Series]) -> bool:
    side = math.isqrt(count := sum(column.width for column in found.values()))
    if side < MIN_IMAGE_SIDE or side**2 != count:
        return False
    numeric = {index: column.fill for index, column in found.items() if column.kind == "number"}
    bright = any(columns[index].max() > 1 for index in numeric)
    return bright and all(are_pixels(columns[index].fillna(fill)) for index, fill in numeric.items())

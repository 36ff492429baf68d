"""Infers the schema of a table that is read for the first time. Each choice makes a note."""

import math
import re
from pathlib import Path

import numpy as np
import pandas as pd

from skipscope.data.arrays import looks_like_quantity
from skipscope.data.sets import AmbiguousError
from skipscope.data.table_schema import ColumnSchema, TableSchema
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
    position = _label_position(present, label, preview.header is not None, path, legacy=legacy)
    if position is not None:
        found[position] = ColumnSchema(name=(name := present.pop(position).name), kind="label")
        if label is None and name.lower() not in LABEL_NAMES:
            notes.append(f"Column {name!r} is taken as the label. Name another as {path.name}:COLUMN.")
    elif label is None:
        notes.append(f"No column of {path.name} looks like classes. Name one as {path.name}:COLUMN.")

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
    columns: dict[int, pd.Series], label: str | None, has_header: bool, path: Path, *, legacy: bool
) -> int | None:
    """The column that has a label's name, or else the last, if no other holds classes. "" names no label."""
    names = {index: column.name.lower() for index, column in columns.items()}
    wanted = LABEL_NAMES - {"class"} if label is None else {label.strip().lower()} - {""}
    chosen = possible = [index for index in names if names[index] in wanted]
    if label and not chosen:
        known = quoted([column.name for column in columns.values()], 20)
        raise InputError(f"{path} has no column {label!r}. Choose one of {known}.")
    if label is None and not chosen:
        possible = [index for index, column in columns.items() if _holds_classes(column, legacy=legacy)]
        last = next((i for i in reversed(columns) if i in possible or not is_text(columns[i])), -1)
        ends = [index for index in dict.fromkeys([last, min(columns)]) if index in possible]
        usual = [i for i in names if names[i] == "class"] + [i for i in possible if names[i] == "y"]
        if legacy:
            text = [index for index in ends if is_text(columns[index])]
            chosen = possible = (usual + ends)[:1] if has_header else text or ends
        else:  # amid other classes, "class" may be a passenger's, and beside "x", "y" is a coordinate
            usual = [i for i in usual if names[i] != "y" or "x" not in names.values()]
            chosen = [i for i in usual if i not in possible[1:-1]] or (ends if possible == [last] else [])
    if len(chosen) == 1 or not (rivals := [columns[index].name for index in chosen or possible]):
        return next(iter(chosen), None)
    which = {1: "Column", 2: "Either of the columns"}.get(len(rivals), "Any of the columns")
    raise AmbiguousError(
        f"{which} {quoted(rivals, 20)} of {path} could be the label. Choose it by a name that no other "
        f"column has, as {path.name}:COLUMN, or write {path.name}: if there is no label."
    )


def _holds_classes(column: pd.Series, *, legacy: bool) -> bool:
    spellings, rows = pd.Series(column.dropna().unique().tolist()), len(column)
    if is_text(column):
        spellings, rows = spellings.map(normalised), column.count()
    else:
        values = pd.to_numeric(spellings.replace(",", ".", regex=True), errors="coerce")
        if (values % 1 > 0).any() or (not legacy and looks_like_quantity(values.to_numpy(), rows)):
            return False
    return 2 <= spellings.nunique() <= max(2, min(MAX_GUESSED_CLASSES, rows * 2 // 3))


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
    values = column.dropna()
    return _could_be_id(column) and bool(values.is_monotonic_increasing or values.is_monotonic_decreasing)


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

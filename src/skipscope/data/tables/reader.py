"""A CSV table as a data set: one column of classes, and the others as features."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from skipscope.data.archives import StoredFile, check_size
from skipscope.data.arrays import from_arrays
from skipscope.data.sets import ColumnsError, Data
from skipscope.data.splits import Split, Tensors
from skipscope.data.table_schema import ColumnSchema, TableSchema
from skipscope.data.tables.cells import (
    MISSING,
    DecimalMark,
    as_names,
    as_numbers,
    decimal_mark,
    is_boolean,
    is_text,
    quoted,
)
from skipscope.data.tables.columns import parsing, read_columns, read_head
from skipscope.data.tables.preview import preview_table
from skipscope.data.tables.schema_inference import are_pixels, infer_schema
from skipscope.data.tables.schema_matching import match_columns
from skipscope.errors import InputError

MIN_ROWS_PER_CLASS = 5  # in a smaller table, a class of one row is no surprise


@dataclass(frozen=True, kw_only=True, eq=False)
class TableRows(Tensors):
    """Examples that know where they were read, so that they can be read again by a model's schema."""

    file: StoredFile = field(repr=False)
    label: str | None = field(repr=False)
    schema: TableSchema | None = field(repr=False)
    """The label and the schema that were given, if any."""
    lines: Tensor = field(repr=False)

    def subset(self, indices: Tensor) -> Self:
        rows = super().subset(indices)
        return replace(self, inputs=rows.inputs, labels=rows.labels, lines=self.lines[indices])


def read_table(
    file: StoredFile, label: str | None, schema: TableSchema | None = None, *, legacy: bool = False
) -> Data:
    """Read a table by a schema, or else infer one.

    `legacy` infers it by the rules of the first release, whose runs store none.
    """
    path, given = file.path, schema
    with parsing(path):
        preview = preview_table(read_head(file), path, schema, label, legacy=legacy)
        if schema:
            schema, positions, notes = match_columns(schema, preview, label, path)
            text = [position for index, position in positions.items() if schema.columns[index].categories]
            found = read_columns(file, preview, text)
            columns = {index: found[position] for index, position in positions.items()}
            numeric = [cells for index, cells in columns.items() if schema.columns[index].kind == "number"]
            usual = schema.decimal if preview.separator == schema.separator else None
            decimal, guesses = decimal_mark(numeric, preview.separator, path, usual)
            notes += guesses
        else:
            found = read_columns(file, preview, legacy=legacy)
            schema, notes = infer_schema(found, preview, label, path, legacy=legacy)
            columns, decimal = dict(enumerate(found)), schema.decimal

    labels = None
    if schema.label and (index := schema.columns.index(schema.label)) in columns:
        labels = _labels(columns[index], schema.label.categories, path, notes, legacy=legacy)
    inputs = _features(schema, columns, decimal, path, notes)
    data = from_arrays(path, (inputs, labels))
    lines = torch.tensor(found[0].index.to_numpy())
    if data.train.labels is not None and not (schema.label and schema.label.categories):
        notes += _rare_class_notes(data.train.labels, data.classes, lines)
    if own := schema.label:
        named = replace(own, categories=tuple(dict.fromkeys(own.categories + data.classes)))
        schema = replace(schema, columns=tuple(named if each is own else each for each in schema.columns))
    return replace(
        data,
        train=TableRows(inputs, data.train.labels, file=file, label=label, schema=given, lines=lines),
        notes=(*notes, *preview.notes, *data.notes),
        table=schema,
    )


def _rare_class_notes(labels: Tensor, classes: tuple[str, ...], lines: Tensor) -> list[str]:
    """A class of one row may be a typing error, a row of totals or a header."""
    rare = (labels.bincount()[labels] == 1).nonzero()[:, 0]
    if not len(rare) or len(labels) < MIN_ROWS_PER_CLASS * len(classes):
        return []
    names = quoted([classes[label] for label in labels[rare]])
    return [f"Classes with only one row: {names}. Check that line {lines[rare[0]]} is an example."]


def _labels(
    column: pd.Series, known: tuple[str, ...], path: Path, notes: list[str], *, legacy: bool
) -> np.ndarray:
    classes = {*known, *(MISSING if legacy else ["-"] if column.isin(["+"]).any() else [])}
    if (gaps := column.isna() | column.isin(set(MISSING) - classes)).any():
        cell = column[line := gaps.idxmax()]
        raise InputError(
            f"Line {line} of {path} has nothing in the label column {column.name!r}"
            + (". " if pd.isna(cell) else f": {cell!r} marks a gap, so a class needs another name. ")
            + "Fill it in, or remove the line."
        )
    if not known and is_boolean(column):
        return column.astype(str).str.capitalize().to_numpy(str)
    if not is_text(column) and all(name.removeprefix("-").isdecimal() for name in known):
        return as_numbers(column, decimal_mark([column], ",", path)[0], path).to_numpy()
    return _names(column, known, notes).to_numpy(str)


def _names(column: pd.Series, known: tuple[str, ...], notes: list[str]) -> pd.Series:
    names, merged = as_names(column, known)
    if merged:
        notes.append(
            f"Letter case and spacing do not count in column {column.name!r}, so {quoted(list(merged))} "
            f"{'are' if len(merged) > 1 else 'is'} read as {quoted(list(merged.values()))}."
        )
    return names


def _features(
    schema: TableSchema, columns: dict[int, pd.Series], decimal: DecimalMark, path: Path, notes: list[str]
) -> Tensor:
    rows, width = len(next(iter(columns.values()))), sum(column.width for column in schema.columns)
    dtype = np.dtype(np.uint8 if schema.image else np.float32)
    check_size(rows * width * dtype.itemsize, f"As features, {path}")
    inputs, start, filled = np.zeros((rows, width), dtype), 0, []
    for index, column in enumerate(schema.columns):
        if column.kind == "category":
            codes = _codes(columns[index], column, notes)
            inputs[codes >= 0, start + codes[codes >= 0]] = 1
        elif column.kind == "number":
            numbers = as_numbers(columns[index], decimal, path)
            if schema.image and not are_pixels(numbers.dropna()):
                raise ColumnsError(
                    f"Column {column.name!r} of {path} held pixels in training. Give it whole numbers to 255."
                )
            if numbers.hasnans:
                filled.append(column.name)
            inputs[:, start] = numbers.fillna(column.fill)
        start += column.width
    if filled:
        notes.append(f"Empty cells take their column's median in {quoted(filled)}, as it is in training.")
    if schema.image:
        side = math.isqrt(width)
        notes.append(f"Each row is read as an image of {side}×{side} pixels.")
        return torch.from_numpy(inputs).view(rows, 1, side, side)
    return torch.from_numpy(inputs)


def _codes(cells: pd.Series, column: ColumnSchema, notes: list[str]) -> np.ndarray:
    """The position of each cell among the column's categories, or -1."""
    names = _names(cells, column.categories, notes)
    codes = names.cat.set_categories(column.categories).cat.codes.to_numpy(np.int32)
    if (unknown := codes < 0).any():
        notes.append(
            f"In {unknown.sum():,} of {len(codes):,} rows, column {column.name!r} has values that the model "
            f"was not trained on: {quoted(list(names[unknown].unique()))}. They count as no category."
        )
    return codes


def apply_schema(data: Data, schema: TableSchema | None, *, legacy: bool = False) -> Data:
    """The rows of a table that is loaded already, as `read_table` would give them."""
    if data.table is None or (schema in (None, data.table) and not legacy):
        return data
    train, test = (_read_again(rows, data.classes, schema, legacy) for rows in (data.train, data.test))
    if train and (data.test is None or (test and test.classes == train.classes)):
        return replace(train, name=data.name, test=test.train if test else None)
    if schema is None:
        return data
    ours, theirs = ([replace(each, fill=0) for each in table.features] for table in (data.table, schema))
    if ours != theirs:
        raise ColumnsError(
            f"The columns or categories of {data.name} are not the model's, and it cannot be read again, "
            "since the data or its file has changed. Pass the path of a table."
        )
    return replace(data, table=schema)


def _read_again(
    rows: Split | None, classes: tuple[str, ...], schema: TableSchema | None, legacy: bool
) -> Data | None:
    """These rows as the training split. None if they, or their file, have changed since they were read."""
    if not isinstance(rows, TableRows) or rows.file.has_changed():
        return None
    before = read_table(rows.file, rows.label, rows.schema)
    same = _at_lines(before.train, rows.lines)
    pairs = (same.inputs, rows.inputs), (same.labels, rows.labels)
    if before.classes != classes or not all(np.array_equal(np.asarray(a), np.asarray(b)) for a, b in pairs):
        return None
    table = read_table(rows.file, rows.label, schema, legacy=legacy)
    is_whole = same is before.train  # then it has any rows that only the other reading finds, too
    return table if is_whole else replace(table, train=_at_lines(table.train, rows.lines))


def _at_lines(rows: Split, lines: Tensor) -> TableRows:
    assert isinstance(rows, TableRows)
    if rows.lines.equal(lines):
        return rows
    positions = pd.Index(rows.lines.numpy()).get_indexer(lines.numpy())
    return rows.subset(torch.from_numpy(positions[positions >= 0]))

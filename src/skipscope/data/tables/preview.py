"""What the first lines of a CSV file show: its separator, its header and where its rows start."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from skipscope.data.tables.cells import BOOLEANS, MISSING, NUMBER, normalised
from skipscope.errors import InputError
from skipscope.table_schema import TableSchema

SEPARATORS = {"\t": 1, ";": 1, "|": 1, ",": 0.9, " ": 0.5}
"""Each with its weight. Commas and spaces count for less, since they also occur inside cells."""
LABEL_NAMES = ("label", "labels", "class", "target")
PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")

Row = list[str]


@dataclass(frozen=True)
class Preview:
    separator: str
    header: Row | None
    above: int
    """The number of lines above the data, the header's included."""
    sample: list[Row]
    """The first rows of data."""
    notes: tuple[str, ...]

    @property
    def names(self) -> Row:
        """The header, or else numbers from 1."""
        return self.header or [str(number + 1) for number in range(max(map(len, self.sample)))]


def preview_table(lines: list[str], path: Path, schema: TableSchema | None, *, legacy: bool) -> Preview:
    """What a `schema` knows is not guessed. `legacy` keeps to the rules of the first release."""
    if schema and schema.has_header:
        names = {normalised(column.name) for column in schema.columns if column.name}
        needed = {normalised(column.name) for column in schema.features}
        tables = {separator: _rows(lines, separator) for separator in SEPARATORS}
        found = [
            (len(names & cells), separator, start)
            for separator, rows in tables.items()
            for start, cells in enumerate({normalised(cell) for cell in row} for _, row in rows)
            if needed <= cells | {""}
        ]
        count, separator, start = max(found, key=lambda match: match[0], default=(0, "", 0))
        if count:
            return _preview(separator, tables[separator], start, True, [])

    separator = max(SEPARATORS, key=lambda each: SEPARATORS[each] * _regularity(_rows(lines, each)))
    rows = _rows(lines, separator)
    start = _first_row(rows, path)
    first, *rest = (row for _, row in rows[start:])
    headed, notes = not _is_data(first, schema) if schema else _is_header(first, rest), list[str]()
    if not (headed or schema or legacy):
        headed, notes = _is_numeric_header(first, rest, rows[start][0])
    while start and not (headed or legacy) and _is_row_with_gaps(rows[start - 1][1], first):
        start -= 1
    return _preview(separator, rows, start, headed, notes)


def _preview(
    separator: str, rows: list[tuple[int, Row]], start: int, headed: bool, notes: list[str]
) -> Preview:
    titles = rows[start - 1][0] if start else 0
    if titles:
        notes = [f"The text above line {titles + 1} is skipped as a title.", *notes]
    line, first = rows[start]
    sample = [row for _, row in rows[start + headed :]]
    return Preview(separator, first if headed else None, line if headed else titles, sample, tuple(notes))


def _rows(lines: list[str], separator: str) -> list[tuple[int, Row]]:
    """The rows that are not blank, each with the line that it ends on."""
    reader = csv.reader(
        map(str.strip, lines) if separator == " " else lines, delimiter=separator, skipinitialspace=True
    )
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    return [(line, cells) for line, cells in rows if any(cells)]


def _regularity(rows: list[tuple[int, Row]]) -> float:
    """The share of rows that split into the commonest number of cells, if that is more than one."""
    widths = Counter(len(cells) for _, cells in rows)
    return max((count for width, count in widths.items() if width > 1), default=0) / max(1, len(rows))


def _first_row(rows: list[tuple[int, Row]], path: Path) -> int:
    """Titles and remarks above the table fill fewer cells than its rows do."""
    filled = [sum(map(bool, cells)) for _, cells in rows]
    usual = Counter(filled[::-1]).most_common(1)[0][0] if rows else 0
    for index, (_, cells) in enumerate(rows):
        numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
        remark = (
            cells[0].startswith("#")
            and index + 1 < len(rows)
            and not any(map(NUMBER.fullmatch, rows[index + 1][1]))
        )
        if (
            filled[index] > 1
            and not remark
            and (filled[index] + (not cells[0]) >= usual or 2 * numbers > filled[index])
        ):
            return index
    raise InputError(f"{path} holds no table of two or more columns. Separate them with commas or tabs.")


def cells_at(rows: list[Row], index: int) -> Row:
    return [row[index] for row in rows if index < len(row)]


def _is_number_or_gap(cell: str) -> bool:
    return cell in MISSING or bool(NUMBER.fullmatch(cell))


def _is_row_with_gaps(row: Row, example: Row) -> bool:
    """Whether a row that is as empty as a title has its numbers and names where a row of data does."""
    same = [
        _is_number_or_gap(cell) == _is_number_or_gap(other)
        for cell, other in zip(row, example, strict=False)
        if cell and other
    ]
    return len(row) == len(example) and len(same) > 1 and all(same)


def _is_header(first: Row, rest: list[Row]) -> bool:
    above_numbers = [
        cell
        for index, cell in enumerate(first)
        if 2 * sum(bool(NUMBER.fullmatch(each)) for each in cells_at(rest, index)) > len(rest)
    ]
    filled = [cell for cell in first if cell]
    return (
        not above_numbers
        or not all(map(_is_number_or_gap, above_numbers))
        or any(cell.lower() in LABEL_NAMES for cell in first)
        or (len(first) > 3 and filled == list(map(str, range(len(filled)))))
    )


def _is_numeric_header(first: Row, rest: list[Row], line: int) -> tuple[bool, list[str]]:
    """Whether a row such as `400,410,420,type` is a header, and a note if it might be one.

    It must have a name that never recurs, and numbers that are evenly spaced or far from those below.
    """
    numbers, far, repeating = [], [], []
    for index, cell in enumerate(first):
        below = cells_at(rest, index)
        if (cell := cell.replace(",", ".")) and PLAIN_NUMBER.fullmatch(cell):
            values = [float(v) for each in below if PLAIN_NUMBER.fullmatch(v := each.replace(",", "."))]
            low, high = min(values, default=0), max(values, default=0)
            numbers.append(float(cell))
            far.append(len(values) > 2 and not 2 * low - high <= float(cell) <= 2 * high - low)
        elif not _is_number_or_gap(cell) and normalised(cell) not in map(normalised, below):
            repeating.append(2 * len(set(below)) <= len(below))
    steps = {round(after - before, 6) for before, after in pairwise(numbers)}
    spaced = len(numbers) > 2 and len(steps) == 1 and steps != {0}
    if repeating and (2 * sum(far) > len(far) or (spaced and any(repeating))):
        return True, [f"Line {line} is taken as the header, though it holds numbers."]
    doubt = f"Line {line} is taken as data. If it is the header, give a column of numbers a word as its name."
    return False, [doubt] * any(repeating)


def _is_data(row: Row, schema: TableSchema) -> bool:
    """Whether a row could be one of the schema's table."""
    if any(
        column.name in row for column in schema.features if schema.has_header and column.name[:1].isalpha()
    ):
        return False
    pairs = list(zip(row, schema.columns, strict=False))
    numbers = [cell for cell, column in pairs if column.kind == "number"]
    if numbers:
        return 2 * sum(_is_number_or_gap(cell) or cell.lower() in BOOLEANS for cell in numbers) >= len(
            numbers
        )
    return any(normalised(cell) in map(normalised, column.categories) for cell, column in pairs)

"""What the first lines of a CSV file show: its separator, its header and where its rows start.

`csv.Sniffer` cannot do this, since titles and decimal commas mislead it.
"""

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
MIN_REPEATS = 4  # numbers that occur this often on average are classes, and not measurements

Row = list[str]


@dataclass(frozen=True)
class Preview:
    separator: str
    header: Row | None
    lines_above: int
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
    tables = {separator: _rows(lines, separator) for separator in SEPARATORS}
    notes: list[str] = []
    if schema and schema.has_header and (found := _find_header(tables, schema)):
        (separator, start), has_header = found, True
    else:
        separator = max(SEPARATORS, key=lambda each: SEPARATORS[each] * _regularity(tables[each]))
        start = _first_row(tables[separator], path)
        rows = [row for _, row in tables[separator]]
        first, *rest = rows[start:]
        has_header = not _is_data(first, schema) if schema else _is_header(first, rest)
        if not (schema or legacy):
            has_header, notes = _check_against_rows(has_header, first, rest, tables[separator][start][0])
        while start and not (has_header or legacy) and _is_row_with_gaps(rows[start - 1], first):
            start -= 1

    title_lines = tables[separator][start - 1][0] if start else 0
    if title_lines:
        notes.insert(0, f"The text above line {title_lines + 1} is skipped as a title.")
    line, first = tables[separator][start]
    sample = [row for _, row in tables[separator][start + has_header :]]
    if not has_header:
        return Preview(separator, None, title_lines, sample, tuple(notes))
    header = first if legacy else _without_comment_mark(first, sample, separator)
    return Preview(separator, header, line, sample, tuple(notes))


def _find_header(tables: dict[str, list[tuple[int, Row]]], schema: TableSchema) -> tuple[str, int] | None:
    """The separator and the row that give all the schema's features, and the most of its other names."""
    names = {normalised(column.name) for column in schema.columns if column.name}
    needed = {normalised(column.name) for column in schema.features}
    counts = {
        (separator, start): len(names & cells)
        for separator, rows in tables.items()
        for start, cells in enumerate(set(map(normalised, row)) for _, row in rows)
        if needed <= cells | {""} and names & cells
    }
    return max(counts, key=counts.__getitem__, default=None)


def _without_comment_mark(header: Row, sample: list[Row], separator: str) -> Row:
    """`numpy.savetxt` puts "# " before the header, which would shift the names or hide the label's."""
    if separator == " " and header[0] == "#" and all(len(row) < len(header) for row in sample):
        return header[1:]
    name = header[0].removeprefix("# ")
    return [name, *header[1:]] if name.lower() in LABEL_NAMES else header


def _rows(lines: list[str], separator: str) -> list[tuple[int, Row]]:
    """The rows that are not blank, each with the line that it ends on."""
    reader = csv.reader(
        map(str.strip, lines) if separator == " " else lines, delimiter=separator, skipinitialspace=True
    )
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    return [(line, cells) for line, cells in rows if any(cells)]


def _regularity(rows: list[tuple[int, Row]]) -> float:
    """The fraction of rows that split into the commonest number of cells, if that is more than one."""
    widths = Counter(len(cells) for _, cells in rows)
    return max((count for width, count in widths.items() if width > 1), default=0) / max(1, len(rows))


def _first_row(rows: list[tuple[int, Row]], path: Path) -> int:
    """Titles and comments above the table fill fewer cells than its rows do."""
    filled = [sum(map(bool, cells)) for _, cells in rows]
    usual = Counter(filled[::-1]).most_common(1)[0][0] if rows else 0
    for index, (_, cells) in enumerate(rows):
        numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
        is_comment = (
            cells[0].startswith("#")
            and index + 1 < len(rows)
            and not any(map(NUMBER.fullmatch, rows[index + 1][1]))
        )
        if (
            filled[index] > 1
            and not is_comment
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


def _check_against_rows(has_header: bool, first: Row, rest: list[Row], line: int) -> tuple[bool, list[str]]:
    """Whether the first row is a header after all, with a note where that is a guess.

    A row of names that all recur below is data. A row such as `400,410,420,type` is a header if it shows two
    signs: evenly spaced numbers, numbers far from those below, and a value that never recurs.
    """
    as_data = f"Line {line} is taken as data. If it is the header, give a column a new word as its name."
    if has_header:
        others = [row for row in rest if row != first]  # a header may be repeated
        if all(cell in cells_at(others, index) for index, cell in enumerate(first)):
            return False, [as_data]
        return True, []

    numbers, far = [], []
    new_name = new_class = new_category = False
    for index, cell in enumerate(first):
        below = cells_at(rest, index)
        if number := _plain_numbers([cell]):
            values = _plain_numbers(below)
            low, high = min(values, default=0), max(values, default=0)
            numbers += number
            far.append(len(values) > 2 and not 2 * low - high <= number[0] <= 2 * high - low)
            new_class |= number[0] not in values and 0 < MIN_REPEATS * len(set(values)) <= len(values)
        elif not _is_number_or_gap(cell) and normalised(cell) not in map(normalised, below):
            new_name = True
            new_category |= 2 * len(set(below)) <= len(below)
    steps = {round(after - before, 6) for before, after in pairwise(numbers)}
    spaced, distant = len(numbers) > 2 and len(steps) == 1 and steps != {0}, 2 * sum(far) > len(far)
    if (distant and (new_name or spaced)) or (spaced and (new_category or new_class)):
        return True, [f"Line {line} is taken as the header, though it holds numbers."]
    return False, [as_data] if new_category or distant else []


def _plain_numbers(cells: Row) -> list[float]:
    return [float(text) for cell in cells if PLAIN_NUMBER.fullmatch(text := cell.replace(",", "."))]


def _is_data(row: Row, schema: TableSchema) -> bool:
    """Whether a row could be one of the schema's table."""
    if any(
        column.name in row for column in schema.features if schema.has_header and column.name[:1].isalpha()
    ):
        return False
    pairs = list(zip(row, schema.columns, strict=False))
    numbers = [cell for cell, column in pairs if column.kind == "number"]
    if numbers:
        fitting = sum(_is_number_or_gap(cell) or cell.lower() in BOOLEANS for cell in numbers)
        return 2 * fitting >= len(numbers)
    return any(normalised(cell) in map(normalised, column.categories) for cell, column in pairs)

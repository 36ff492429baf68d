"""What the first lines of a CSV file show: its separator, its header and where its rows start.

`csv.Sniffer` cannot do this, since titles and decimal commas mislead it.
"""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from skipscope.data.sets import AmbiguousError
from skipscope.data.table_schema import TableSchema
from skipscope.data.tables.cells import BOOLEANS, MISSING, NUMBER, normalised, quoted
from skipscope.errors import InputError

SEPARATORS = {"\t": 1, ";": 1, "|": 1, ",": 0.9, " ": 0.5}
"""Each with its weight. Commas and spaces count for less, since they also occur inside cells."""
LABEL_NAMES = {"label", "labels", "class", "target"}
PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")

Row = list[str]


@dataclass(frozen=True)
class Preview:
    separator: str
    header: Row | None
    lines_above: int
    """The number of lines above the data, the header's included."""
    sample: list[Row]
    """The first rows of data."""
    notes: list[str]

    @property
    def names(self) -> Row:
        """The header, or else numbers from 1."""
        return self.header or [str(number + 1) for number in range(max(map(len, self.sample)))]


def preview_table(
    lines: list[str], path: Path, schema: TableSchema | None, label: str | None, *, legacy: bool
) -> Preview:
    """What a `schema` knows is not guessed. `legacy` keeps to the rules of the first release."""
    tables = {separator: _rows(lines, separator) for separator in SEPARATORS}
    if schema and schema.has_header and (found := _find_header(tables, schema)):
        (separator, start), has_header = found, True
    else:
        separator = max(SEPARATORS, key=lambda each: SEPARATORS[each] * _regularity(tables[each]))
        start = _first_row(tables[separator], path)
        rows = [row for _, row in tables[separator]]
        first, *rest = rows[start:]
        if schema or legacy:
            has_header = not _is_data(first, schema) if schema else _was_header(first, rest)
        else:
            place = f"Line {tables[separator][start][0]} of {path}"
            has_header = _is_header(first, rest, (label or "").strip().lower(), place)
        while start and not (has_header or legacy) and _is_row_with_gaps(rows[start - 1], first):
            start -= 1

    title_lines = tables[separator][start - 1][0] if start else 0
    notes = [f"The text above line {title_lines + 1} is skipped as a title."] if title_lines else []
    line, first = tables[separator][start]
    sample = [row for _, row in tables[separator][start + has_header :]]
    if not has_header:
        return Preview(separator, None, title_lines, sample, notes)
    if not schema and _plain_numbers(first):
        notes.append(f"Line {line} is taken as the header, though it holds numbers.")
    header = first if legacy else _without_comment_mark(first, sample, separator)
    return Preview(separator, header, line, sample, notes)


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


def _holds_numbers(rows: list[Row], index: int) -> bool:
    return 2 * sum(bool(NUMBER.fullmatch(each)) for each in cells_at(rows, index)) > len(rows)


def _was_header(first: Row, rest: list[Row]) -> bool:
    """By the rule of the first release."""
    fitting = [_is_number_or_gap(cell) for index, cell in enumerate(first) if _holds_numbers(rest, index)]
    names_label = any(cell.lower() in LABEL_NAMES for cell in first)
    return not (fitting and all(fitting)) or names_label or _counts_columns(first)


def _counts_columns(row: Row) -> bool:
    """As in the header that pandas writes for columns without names."""
    return len(row) > 3 and all(cell == str(number) for number, cell in enumerate(filter(None, row)))


def _is_header(first: Row, rest: list[Row], label: str, place: str) -> bool:
    """Whether the first row is unlike the others. If it is only partly so, `label` must settle that."""
    rest = [row for row in rest if row != first] or rest  # a header may be repeated
    words, recurring, far = set(), 0, 0
    for index, cell in enumerate(first):
        below, name = cells_at(rest, index), normalised(cell)
        if _is_number_or_gap(cell):
            if (number := _plain_numbers([cell])) and len(values := _plain_numbers(below)) > 2:
                far += not 2 * min(values) - max(values) <= number[0] <= 2 * max(values) - min(values)
        elif name in map(normalised, below):
            recurring += 1
        elif name in LABEL_NAMES or _holds_numbers(rest, index) or 2 * len(set(below)) <= len(below):
            words.add(name)
    numbers, alike = _plain_numbers(first), recurring + sum(bool(NUMBER.fullmatch(cell)) for cell in first)
    steps = {round(after - before, 6) for before, after in pairwise(numbers)}
    signs = (len(numbers) > 2 and len(steps) == 1 and steps != {0}) + (2 * far > len(numbers))
    names = {word for word in words if not re.fullmatch(r"#.+[!?]", word)}  # a spreadsheet's errors are none
    is_counted = _counts_columns(first) and not all(cell in cells_at(rest, i) for i, cell in enumerate(first))
    has_two_signs = not recurring and signs + bool(names) > 1
    if not alike or len(names) > 2 * alike or words & LABEL_NAMES or is_counted or has_two_signs:
        return True
    if not (words or signs) or (recurring and alike > 2 * len(words)):
        return False
    if label and label.isdecimal() != (label in map(str.lower, first)):
        return not label.isdecimal()
    raise AmbiguousError(
        f"{place} could be a header or a row of data: {quoted(first)}. Name the label as FILE:COLUMN, by its "
        "name in that line if it is the header, or else by its number from 1. Or add a header of words."
    )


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
    fitting = sum(_is_number_or_gap(cell) or cell.lower() in BOOLEANS for cell in numbers)
    has_category = any(normalised(cell) in map(normalised, each.categories) for cell, each in pairs if cell)
    return has_category or 2 * fitting >= len(numbers) > 0

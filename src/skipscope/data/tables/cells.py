"""What the cells of a table's column mean: numbers, names or gaps.

A column is a Series that is indexed by line number. It holds numbers, or else text as a categorical.
"""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from skipscope.errors import InputError, first_few

DecimalMark = Literal[".", ","] | None

MISSING = ["", "NA", "N/A", "n/a", "na", "NaN", "nan", "NULL", "null", "#N/A", "?", "-"]
BOOLEANS = {"false": "0", "true": "1"}
NUMBER = re.compile(r"[-+−(]?[$€£]?\s*[-+−]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s*[%$€£]?\)?")
"""Anything that was meant as a number, whether or not it can be read."""
DOTTED_THOUSANDS = re.compile(r"[-+−]?(0|[1-9]\d{0,2}(\.\d{3})*)")
"""A whole number, if points mark thousands."""
DOTTED_DATE = r"\d+\.\d+\.\d\d(\d\d)?"
MIN_CODE_FRACTION = 0.01  # fewer codes than this among numbers are more likely typing errors


def normalised(name: str) -> str:
    """A name without its letter case, its spacing or a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().removesuffix(".").split())


def quoted(names: Sequence[str], limit: int = 5) -> str:
    return first_few(list(map(repr, names)), limit)


def is_text(column: pd.Series) -> bool:
    return not is_numeric_dtype(column) and 2 * _matches(column, NUMBER.pattern).sum() < column.count()


def is_boolean(column: pd.Series) -> bool:
    return column.dtype == bool or (
        not is_numeric_dtype(column) and _matches(column, "(?i:true|false)").all()
    )


def holds_numbers(column: pd.Series) -> bool:
    if is_numeric_dtype(column):
        return True
    cells = column[column.notna() & ~column.isin(MISSING)]
    return not (cells.empty or is_text(cells) or _matches(cells, DOTTED_DATE).any() or _holds_codes(cells))


def _holds_codes(cells: pd.Series) -> bool:
    """Whether whole numbers are mixed with codes such as "A/5 21171" or "3+"."""
    numbers = _matches(cells, NUMBER.pattern)
    codes = (_matches(cells, r".*\d.*") & ~numbers).sum()
    return codes >= max(2, MIN_CODE_FRACTION * len(cells)) and _matches(cells[numbers], r"\d+").all()


def as_names(column: pd.Series, known: Sequence[str] = ()) -> tuple[pd.Series, dict[str, str]]:
    """The cells as names, with "" for a gap, and the spellings that were replaced.

    Names that are loosely equal take the `known` spelling, or else the commonest.
    """
    names = column.cat.add_categories("").fillna("").cat.remove_unused_categories()
    counts = names.value_counts(sort=False)[names.unique()]  # in order of appearance, which settles a tie
    spellings = counts.sort_values(ascending=False, kind="stable").index
    standard = {normalised(name): name for name in [*spellings[::-1], *known]}
    for name in filter(str.isdecimal, known):  # pandas saves 3 as 3.0 in a column with gaps
        if f"{name}.0" not in known:
            standard[f"{name}.0"] = name
    spelled = {name: standard[normalised(name)] for name in spellings}
    return names.map(spelled).astype("category"), {old: new for old, new in spelled.items() if old != new}


def as_numbers(column: pd.Series, decimal: DecimalMark, path: Path) -> pd.Series:
    """The cells as numbers, with NaN for a gap."""
    numbers = column
    if not is_numeric_dtype(column):
        cells = column.cat.categories.to_series().astype("string")
        cells = cells.mask(cells.isin(MISSING)).str.lower().replace(BOOLEANS)
        group = r"[.'\s]" if decimal == "," else r"[,'\s]"
        cells = cells.str.replace(rf"(?<=\d){group}(?=\d{{3}}(?!\d))", "", regex=True)
        cells = cells.str.replace(decimal or ".", ".", regex=False).str.replace("−", "-")
        values = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)
        numbers = pd.Series(np.append(values, np.nan)[column.cat.codes], column.index, name=column.name)
        _refuse(
            column, numbers.isna() & column.notna() & ~column.isin(MISSING), "is not a plain number", path
        )
    if numbers.dtype.kind == "f":
        _refuse(column, numbers.abs() > np.finfo(np.float32).max, "is too large", path)
    return numbers


def decimal_mark(
    columns: Sequence[pd.Series], separator: str, path: Path, usual: DecimalMark = None
) -> tuple[DecimalMark, list[str]]:
    """The mark that columns of numbers show, or else the `usual` one, and a note if it is a guess."""
    text = [column for column in columns if not is_numeric_dtype(column)]
    fractional = [column for column in columns if column.dtype.kind == "f" and (column % 1 > 0).any()]
    if any(map(_shows_decimal_comma, text)):
        for column in fractional:
            _refuse(column, column % 1 > 0, "has a point where other columns have decimal commas", path)
        return ",", []
    notes = []
    for column in text:
        commas = _matches(column, r"[-+−]?\d{1,3},\d{3}")
        if commas.any() and not _matches(column, r".*,\d{3}[,.].*").any():
            if not usual:
                _refuse(column, commas, "could mark thousands or decimals", path)
            meaning = "decimals" if usual == "," else "thousands"
            notes.append(f"Commas in {column.name!r} mark {meaning}, to judge by the training table.")
    dotted = [(column, points) for column in text if (points := _matches(column, r".*\..*")).any()]
    if fractional or any(
        (points & ~_matches(column, DOTTED_THOUSANDS.pattern)).any() for column, points in dotted
    ):
        return ".", notes
    if usual or not dotted:
        return usual, notes
    for column, points in dotted:
        # Semicolons go with decimal commas, and a fixed number of decimals would give 950.000 beside 1.200.
        if separator == ";" or (separator != "," and _matches(column, r"[-+−]?[1-9]\d*").any()):
            _refuse(column, points, "could mark thousands or decimals", path)
    names = quoted([column.name for column, _ in dotted])
    return ".", [f"The points in {names} are read as decimal points, though they could mark thousands."]


def _shows_decimal_comma(column: pd.Series) -> bool:
    """Whether a comma cannot be marking thousands, or points must be."""
    comma = _matches(column, r"[-+−]?[\d.'\s]*,\d+([eE][-+]?\d+)?")
    millions = (
        _matches(column, r".*\..*\..*").any() and _matches(column.dropna(), DOTTED_THOUSANDS.pattern).all()
    )
    return millions or (comma & ~_matches(column, r"[-+−]?[1-9]\d{0,2},\d{3}")).any()


def _matches(column: pd.Series, pattern: str) -> pd.Series:
    return column.str.fullmatch(pattern, na=False).astype(bool)


def _refuse(column: pd.Series, invalid: pd.Series, cause: str, path: Path) -> None:
    if invalid.any():
        line = invalid.idxmax()
        raise InputError(
            f"Line {line} of {path} has {str(column[line])!r} in column {column.name!r}, which {cause}. "
            "Write plain numbers, such as 1200 or 1.2, and leave a gap empty."
        )

"""How a table's columns become features. A run stores this, and reads later files by it."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True, kw_only=True)
class ColumnSchema:
    name: str
    """As in the header, or else the column's number from 1."""
    kind: Literal["number", "category", "label", "unused"]
    fill: float = 0.0
    """What a gap among numbers becomes."""
    categories: tuple[str, ...] = ()
    """The value that each indicator stands for, with "" for a gap. For the label, its classes."""

    @property
    def width(self) -> int:
        """The number of features that it gives."""
        return {"number": 1, "category": len(self.categories)}.get(self.kind, 0)


@dataclass(frozen=True, slots=True, kw_only=True)
class TableSchema:
    """Every column of a table, in the file's order, which is also the order of the features."""

    columns: tuple[ColumnSchema, ...]
    has_header: bool = True
    separator: str = ","
    decimal: Literal[".", ","] | None = None
    """The decimal mark, if any cell showed it."""
    image: bool = False
    """Whether each row holds the pixels of a square image."""

    def __post_init__(self) -> None:
        width = sum(column.width for column in self.columns)
        repeats = any(len(set(column.categories)) < len(column.categories) for column in self.columns)
        if not width or repeats or (self.image and math.isqrt(width) ** 2 != width):
            raise ValueError("no table can be read in this way")

    @property
    def features(self) -> tuple[ColumnSchema, ...]:
        return tuple(column for column in self.columns if column.width)

    @property
    def label(self) -> ColumnSchema | None:
        return next((column for column in self.columns if column.kind == "label"), None)

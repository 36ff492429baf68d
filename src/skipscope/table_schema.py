"""How a table's columns become features."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class TableSchema:
    """Stored with a run, so that later files are read in the same way."""

    label: str | None = None

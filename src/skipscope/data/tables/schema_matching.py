"""Finds the columns of a stored schema in a later table."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from skipscope.data.sets import ColumnsError
from skipscope.data.table_schema import ColumnSchema, TableSchema
from skipscope.data.tables.cells import normalised, quoted
from skipscope.data.tables.preview import LABEL_NAMES, Preview, cells_at


def match_columns(
    schema: TableSchema, preview: Preview, label: str | None, path: Path
) -> tuple[TableSchema, dict[int, int], list[str]]:
    """The schema with this file's label, the position in the file of each of its columns, and notes."""
    names, notes = preview.names, []
    if schema.has_header and preview.header:
        positions = _by_name(schema, preview, path)
    else:
        positions = _by_position(schema, preview, path)
        notes.append(
            f"The columns of {path.name} are matched by position, since "
            f"{'the training table' if preview.header else 'it'} has no header."
        )
    matched = set(positions.values())
    extra = [i for i, name in enumerate(names) if name and i not in matched and _is_filled(preview, i)]
    label_position = positions.get(schema.columns.index(schema.label)) if schema.label else None
    if label:
        label_position = _find_label(label, names, label_position, path)
    elif label_position is None:
        usual = [position for position in extra if normalised(names[position]) in LABEL_NAMES]
        if len(usual) == 1:
            notes.append(f"Column {names[label_position := usual[0]]!r} is taken as the label.")
        elif schema.label:
            notes.append(
                f"{path.name} lacks the label column {schema.label.name!r}. Name one as {path.name}:COLUMN."
            )
    if label_position is not None:
        new = len(schema.columns)
        index = next((index for index, each in positions.items() if each == label_position), new)
        schema, positions[index] = _with_label(schema, index, names[label_position], path), label_position
    if unknown := [names[position] for position in extra if position != label_position]:
        notes.append(f"Columns that the model was not trained on are left out: {quoted(unknown)}.")
    return schema, positions, notes


def _with_label(schema: TableSchema, index: int, name: str, path: Path) -> TableSchema:
    """The schema with the column at `index`, which may be a new last one, as its label."""
    columns = [
        ColumnSchema(name=each.name, kind="unused") if each is schema.label else each
        for each in schema.columns
    ]
    if index < len(columns) and columns[index].width:
        raise ColumnsError(f"Column {name!r} of {path} is one of the model's inputs. Choose another label.")
    name = columns[index].name if index < len(columns) else name
    classes = schema.label.categories if schema.label else ()
    columns[index : index + 1] = [ColumnSchema(name=name, kind="label", categories=classes)]
    return replace(schema, columns=tuple(columns))


def _by_name(schema: TableSchema, preview: Preview, path: Path) -> dict[int, int]:
    """Columns of one name keep their order. Letter case counts only where it tells two columns apart."""
    names = preview.names
    stored, given = defaultdict(list), defaultdict(list)
    for index, column in enumerate(schema.columns):
        stored[normalised(column.name)].append(index)
    for position, name in enumerate(names):
        given[normalised(name)].append(position)

    positions = {}
    for key, indices in stored.items():
        if len(indices) == len(given[key]) == 1:
            positions[indices[0]] = given[key].pop()
        for index in (index for index in indices if index not in positions):
            if exact := [
                position for position in given[key] if names[position] == schema.columns[index].name
            ]:
                positions[index] = exact[0]
                given[key].remove(exact[0])
        used = any(schema.columns[index].kind != "unused" for index in indices)
        if key and used and any(_is_filled(preview, position) for position in given[key]):
            raise ColumnsError(
                f"Several columns of {path} could be the model's {schema.columns[indices[0]].name!r}. "
                "Name them as the training table does."
            )
    if missing := [
        each.name for index, each in enumerate(schema.columns) if each.width and index not in positions
    ]:
        raise ColumnsError(
            f"{path} lacks columns that the model was trained on: {quoted(missing)}. "
            f"It has {quoted(names, 20)}. Add them, or name them as the training table does."
        )
    return positions


def _by_position(schema: TableSchema, preview: Preview, path: Path) -> dict[int, int]:
    width, given = len(schema.columns), len(preview.names)
    if given < width or any(_is_filled(preview, position) for position in range(width, given)):
        raise ColumnsError(
            f"{path} has {given} columns and the training table had {width}, and without a header in both "
            "they cannot be matched by name. Give it the same columns in the same order."
        )
    return {index: index for index in range(width)}


def _find_label(label: str, names: list[str], usual: int | None, path: Path) -> int:
    positions = [position for position, name in enumerate(names) if normalised(name) == normalised(label)]
    if not positions:
        raise ColumnsError(f"{path} has no column {label!r}. Choose one of {quoted(names, 20)}.")
    return usual if usual is not None and usual in positions else positions[0]


def _is_filled(preview: Preview, position: int) -> bool:
    return any(cells_at(preview.sample, position))

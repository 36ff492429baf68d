"""Finds the columns of a stored schema in a later table."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from skipscope.data.sets import ColumnsError
from skipscope.data.tables.cells import normalised, quoted
from skipscope.data.tables.preview import LABEL_NAMES, Preview, cells_at
from skipscope.table_schema import ColumnSchema, TableSchema


def match_columns(
    schema: TableSchema, preview: Preview, label: str | None, path: Path
) -> tuple[TableSchema, dict[int, int], list[str]]:
    """The schema with this file's label, the place in the file of each of its columns, and notes."""
    names, notes = preview.names, []
    if schema.has_header and preview.header:
        places = _by_name(schema, preview, path)
    else:
        places = _by_position(schema, preview, path)
        notes.append(
            f"The columns of {path.name} are matched by position, since "
            f"{'the training table' if preview.header else 'it'} has no header."
        )
    matched = set(places.values())
    extra = [place for place, name in enumerate(names) if name and place not in matched]
    extra = [place for place in extra if _is_filled(preview, place)]
    columns = list(schema.columns)
    current = next((index for index, column in enumerate(columns) if column.kind == "label"), None)

    chosen = None
    if label is not None:
        chosen = _label_place(label, names, places.get(current) if current is not None else None, path)
    elif current not in places:
        usual = [place for place in extra if normalised(names[place]) in LABEL_NAMES]
        if len(usual) == 1:
            notes.append(f"Column {names[chosen := usual[0]]!r} is taken as the label.")
        elif schema.label:
            notes.append(
                f"{path.name} lacks the label column {schema.label.name!r}. Name one as {path.name}:COLUMN."
            )
    if chosen is not None:
        index = next((index for index, place in places.items() if place == chosen), len(columns))
        if index < len(columns) and columns[index].width:
            raise ColumnsError(
                f"Column {names[chosen]!r} of {path} is one of the model's inputs. Choose another label."
            )
        if index != current:
            if current is not None:
                columns[current] = ColumnSchema(name=columns[current].name, kind="unused")
            classes = schema.label.categories if schema.label else ()
            name = columns[index].name if index < len(columns) else names[chosen]
            columns[index : index + 1] = [ColumnSchema(name=name, kind="label", categories=classes)]
            places[index] = chosen
    if unknown := [names[place] for place in extra if place != chosen]:
        notes.append(f"Columns that the model was not trained on are left out: {quoted(unknown)}.")
    return replace(schema, columns=tuple(columns)), places, notes


def _by_name(schema: TableSchema, preview: Preview, path: Path) -> dict[int, int]:
    """Columns of one name keep their order. Letter case counts only where it tells two columns apart."""
    names = preview.names
    stored, given = defaultdict(list), defaultdict(list)
    for index, column in enumerate(schema.columns):
        stored[normalised(column.name)].append(index)
    for place, name in enumerate(names):
        given[normalised(name)].append(place)

    places = {}
    for key, indices in stored.items():
        if len(indices) == len(given[key]) == 1:
            places[indices[0]] = given[key].pop()
        for index in (index for index in indices if index not in places):
            if exact := [place for place in given[key] if names[place] == schema.columns[index].name]:
                places[index] = exact[0]
                given[key].remove(exact[0])
        used = any(schema.columns[index].kind != "unused" for index in indices)
        if key and used and any(_is_filled(preview, place) for place in given[key]):
            raise ColumnsError(
                f"Several columns of {path} could be the model's {schema.columns[indices[0]].name!r}. "
                "Name them as the training table does."
            )
    if missing := [
        each.name for index, each in enumerate(schema.columns) if each.width and index not in places
    ]:
        raise ColumnsError(
            f"{path} lacks columns that the model was trained on: {quoted(missing)}. "
            f"It has {quoted(names, 20)}. Add them, or name them as the training table does."
        )
    return places


def _by_position(schema: TableSchema, preview: Preview, path: Path) -> dict[int, int]:
    width, given = len(schema.columns), len(preview.names)
    if given < width or any(_is_filled(preview, place) for place in range(width, given)):
        raise ColumnsError(
            f"{path} has {given} columns and the training table had {width}, and without a header in both "
            "they cannot be matched by name. Give it the same columns in the same order."
        )
    return {index: index for index in range(width)}


def _label_place(label: str, names: list[str], usual: int | None, path: Path) -> int:
    places = [place for place, name in enumerate(names) if normalised(name) == normalised(label)]
    if not places:
        raise ColumnsError(f"{path} has no column {label!r}. Choose one of {quoted(names, 20)}.")
    return usual if usual is not None and usual in places else places[0]


def _is_filled(preview: Preview, place: int) -> bool:
    return any(cells_at(preview.sample, place))

"""Reads a table for a trained model in the way that its training table was read."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from skipscope.data.archives import StoredFile
from skipscope.data.preprocessing import Preprocessing
from skipscope.data.readers import find_table
from skipscope.data.sets import AmbiguousError, ColumnsError, Data, with_notes
from skipscope.errors import InputError


def read_for_model(
    source: object,
    label: str | None,
    preprocessing: Preprocessing,
    *,
    is_training_data: Callable[[Data], bool] | None = None,
    training_label: str | None = None,
    fine_tuning: bool = False,
) -> Data | None:
    """None unless `source` is a table, as a path or as `Data`.

    Args:
        is_training_data: For a run without a schema, tells whether a reading is the one it was trained on.
        training_label: The label column that such a run was given.
        fine_tuning: A table with other columns is read on its own, and not refused.
    """
    schema = preprocessing.table
    read: Callable[..., Data]  # takes a schema or None, and the keyword `legacy`
    if isinstance(source, Data) and source.table:
        from skipscope.data.tables.reader import apply_schema  # pandas is slow to import

        read = partial(apply_schema, source)
    elif isinstance(source, str | os.PathLike) and (table := find_table(source, label)):
        from skipscope.data.tables.reader import read_table

        path, label = table
        read = partial(read_table, StoredFile.of(path), label or (None if schema else training_label))
    else:
        return None

    if schema is None:
        return _without_schema(read, preprocessing, is_training_data)
    return _for_fine_tuning(read, preprocessing) if fine_tuning else read(schema)


def _for_fine_tuning(read: Callable[..., Data], preprocessing: Preprocessing) -> Data:
    try:
        return read(preprocessing.table)
    except ColumnsError as error:
        if not _fits(data := read(None), preprocessing):
            raise ColumnsError(f"{error} For other columns, train a new model.") from error
        note = f"{data.name} has other columns than the model was trained on, and is read as a new table."
        return with_notes(data, note)


def _without_schema(
    read: Callable[..., Data], preprocessing: Preprocessing, is_training_data: Callable[[Data], bool] | None
) -> Data:
    """The model may be of the first release, which kept some columns and rows that are now left out."""
    legacy = None
    with suppress(InputError):  # then it was not trained on this, and today's reading says what is wrong
        legacy = read(None, legacy=True)
    if legacy and is_training_data and is_training_data(legacy):
        return legacy
    legacy = legacy if legacy and _fits(legacy, preprocessing) else None
    data = legacy or read(None)
    if legacy and is_training_data:  # without it, this may be the training table, so the old reading stays
        with suppress(AmbiguousError):
            data = today if _fits(today := read(None), preprocessing) else legacy
    if not _fits(data, preprocessing):
        raise ColumnsError(
            f"{data.name} gives {data.shape[0]:,} features, and the model takes {preprocessing.shape}. "
            "It has no record of its columns, so give it the columns and categories of its training table."
        )
    note = (
        f"The model has no record of its columns, so those of {data.name} cannot be checked. "
        "They must be those of its training table, in the same order and with the same categories."
    )
    return with_notes(data, note)


def _fits(data: Data, preprocessing: Preprocessing) -> bool:
    """Images can be resized, and token ids come in any length."""
    flexible = len(data.shape) > 1 or not preprocessing.mean
    return flexible or data.shape[0] == math.prod(preprocessing.shape)

"""Fits a classifier and a data set together: the split, the preprocessing, the labels and the head."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any

import torch

from skipscope.data import Data, fit_preprocessing
from skipscope.data.identities import identities
from skipscope.data.image_scan import with_pixel_range
from skipscope.data.preprocessing import Preprocessing, unstandardised
from skipscope.data.sets import (
    holding_out,
    match_classes,
    random_part,
    refuse_regression,
    with_numbered_classes,
)
from skipscope.data.splits import pixel_range_of
from skipscope.errors import InputError, ModelError
from skipscope.loading.model import materialised
from skipscope.models.building import Loaded, with_new_head
from skipscope.models.shape_inference import is_detector
from skipscope.runs.recipe import Recipe


def require_classifier(loaded: Loaded) -> None:
    if is_detector(loaded.model):
        raise ModelError(
            "This is a detector, not a classifier. Use `skipscope detect`, or skipscope.detection."
        )


def hold_out(data: Data, recipe: Recipe, earlier: str = "") -> tuple[Data, str]:
    """Split the data into what a run trains on, and what it is validated on, and name the latter.

    If most of an `earlier` run's held-out examples are here, only those are held out. Its weights may have
    seen the others.
    """
    held_out = ""
    if recipe.validation and not data.test and len(data.train) > len(data.classes):
        names, wanted = identities(data.train), set(earlier.split())
        held = torch.tensor([each in wanted for each in names], dtype=torch.bool)
        if not len(wanted) / 2 < held.sum() < len(held):
            held = random_part(data, recipe.validation, recipe.seed)
        data, held_out = holding_out(data, held), " ".join(compress(names, held.tolist()))
    if recipe.labels_per_class:
        data = data.few_labels(recipe.labels_per_class, seed=recipe.seed)
    return data, held_out


def preprocessing_for(loaded: Loaded, data: Data, prepared: bool) -> Preprocessing:
    """What the weights expect, if that is known. Otherwise data is standardised, unless it is `prepared`."""
    require_classifier(loaded)
    if loaded.preprocessing:
        return loaded.preprocessing
    if loaded.vocabulary is None:
        shape = loaded.input_shape or data.shape
        return unstandardised(shape) if prepared else fit_preprocessing(data, shape)
    if len(data.shape) == 3:
        raise InputError(f"The model takes token ids, not the images of {data.name}. Pass rows of ids.")
    return Preprocessing(shape=data.shape, mean=(), std=())


def match_for_training(
    loaded: Loaded, data: Data, options: Mapping[str, Any], *, prepared: bool, seed: int
) -> tuple[Loaded, Data, bool]:
    """The model with this run's preprocessing and classes, and data whose labels index its outputs.

    A trained head is kept only for the classes that it knows. Otherwise the model gets a new one, and
    the last result is True.
    """
    preprocessing = _training_preprocessing(loaded, data, prepared)
    loaded = replace(materialised(loaded, preprocessing.shape), preprocessing=preprocessing)
    if not _was_built_for(loaded, len(data.classes), options):
        refuse_regression(data, f"give them names, or build the model with num_classes={len(data.classes)}")
    if prepared and _labels_index_outputs(loaded, numbered := with_numbered_classes(data)):
        data = numbered
    if (count := len(data.classes)) < 2:
        raise InputError(f"{data.name} has only one class, so there is nothing to learn. Add another.")
    if loaded.classes and len(loaded.classes) == count:
        with suppress(InputError):  # then the head knows other classes
            return loaded, match_classes(data, loaded.classes, loaded.class_ids), False
    elif not loaded.pretrained or _has_head_for(loaded, count):
        return replace(loaded, classes=data.classes, class_ids=None), data, False
    loaded = with_new_head(loaded, count, seed)
    note = f"Replaced the head, {loaded.inferred.head}, with a new one for {count} classes."
    return replace(loaded, classes=data.classes, class_ids=None, notes=(*loaded.notes, note)), data, True


def _training_preprocessing(loaded: Loaded, data: Data, prepared: bool) -> Preprocessing:
    """A run records the table that it trains on. Columns that its weights do not know are scaled afresh."""
    preprocessing = with_pixel_range(preprocessing_for(loaded, data, prepared), pixel_range_of(data.train))
    if data.table is None:
        return preprocessing
    known = preprocessing.table
    if known and known.features != data.table.features and preprocessing.mean and not data.table.image:
        return fit_preprocessing(data, preprocessing.shape)
    return replace(preprocessing, table=data.table)


def _labels_index_outputs(loaded: Loaded, numbered: Data) -> bool:
    """Whether labels such as 3 and 7 mean the model's outputs 3 and 7, rather than its first two."""
    classes, outputs = numbered.classes, loaded.inferred.outputs
    if loaded.classes and any(name.isdecimal() for name in loaded.classes):
        return loaded.classes == classes
    if loaded.classes:
        return len(loaded.classes) == len(classes)
    if loaded.pretrained:  # any other head is replaced
        return _has_head_for(loaded, len(classes))
    return outputs is None or max(outputs, 2) >= len(classes)


def _was_built_for(loaded: Loaded, classes: int, options: Mapping[str, Any]) -> bool:
    """Whether the model has an output for each class, other than by being fitted to the data just now."""
    if loaded.classes:
        return len(loaded.classes) >= classes
    outputs = loaded.inferred.outputs or 0
    return outputs > classes if loaded.name and "num_classes" not in options else outputs >= classes


def _has_head_for(loaded: Loaded, classes: int) -> bool:
    outputs = loaded.inferred.outputs
    return outputs is None or max(outputs, 2) == classes  # one log-odds serves two classes

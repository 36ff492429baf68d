"""Reads DATA in any of its forms, in the way that the model's training data was read."""

import hashlib
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from skipscope._utils.files import expand_user
from skipscope._utils.global_state import fork_rng
from skipscope._utils.progress import Progress
from skipscope.data import Data, ImageFiles, load_data
from skipscope.data.in_memory import from_dataset, from_pair
from skipscope.data.preparing import take
from skipscope.data.readers import find_table
from skipscope.data.sets import require_labels, with_numbered_classes
from skipscope.data.tables.for_model import read_for_model
from skipscope.data.tokens import may_hold_tokens
from skipscope.errors import InputError
from skipscope.models.building import Loaded
from skipscope.runs.manifest import Manifest, find_manifest

DataSource = str | Path | Data | tuple[Any, Any] | Dataset[Any] | DataLoader[Any]


def training_record(model: object, weights: str | Path | None = None) -> Manifest | Loaded | None:
    """What tells how a model's training data was read, without loading the model."""
    return model if isinstance(model, Loaded) else find_manifest(weights) or find_manifest(model)


def as_data(
    source: DataSource,
    label: str | None,
    progress: Progress,
    record: Manifest | Loaded | None = None,
    *,
    fine_tuning: bool = False,
    needs_labels: bool = True,
) -> Data:
    """Any source as `Data`, read as the training data of the model with this `record` was."""
    run, data = record if isinstance(record, Manifest) else None, None
    if record and record.preprocessing:
        data = read_for_model(
            source,
            label,
            record.preprocessing,
            is_training_data=partial(is_training_data, run) if run else None,
            training_label=run.recipe.label if run and not fine_tuning else None,
            fine_tuning=fine_tuning,
        )
    data = data or _read(source, label, progress)
    if needs_labels:
        require_labels(data, data.train)
    if run and is_prepared(source):
        # The first release gave every number up to the largest label a class, and its fingerprints say so.
        numbered = with_numbered_classes(data)
        if numbered.classes != data.classes and is_training_data(run, numbered):
            return numbered
    return data


def shared_data(source: str | None, progress: Progress) -> str | Data | None:
    """Data for several models, read once. Tables and tokens stay paths: each model reads them its way."""
    if not source or find_table(source, None) or may_hold_tokens(expand_user(source)):
        return source
    return load_data(source, progress=progress)


def _read(source: DataSource, label: str | None, progress: Progress) -> Data:
    if isinstance(source, str | os.PathLike):
        return load_data(source, label=label, progress=progress)
    if isinstance(source, Data):
        return source
    if isinstance(source, tuple) and len(source) == 2:
        return from_pair(*source)
    if isinstance(source, Dataset | DataLoader):
        return from_dataset(source, progress)
    raise InputError(
        f"Cannot take a {type(source).__name__} as data. "
        "Pass a name, a path, a pair (inputs, labels) or a Dataset."
    )


def is_training_data(run: Manifest, data: Data) -> bool:
    return run.fingerprint == fingerprint(data)


def is_prepared(source: DataSource) -> bool:
    """Whether the data is passed as tensors, which go into the model without preprocessing."""
    return isinstance(source, tuple | Dataset | DataLoader)


def fingerprint(data: Data) -> str:
    """Tells data sets apart by their classes, labels and a sample of inputs, wherever they are stored."""
    digest = hashlib.sha256(ascii(data.classes).encode())
    if data.train.labels is not None:
        digest.update(data.train.labels.contiguous().numpy().tobytes())
    if isinstance(data.train, ImageFiles):
        digest.update(ascii([path.name for path in data.train.paths]).encode())
    else:
        with fork_rng(0):  # a Dataset may augment at random
            sample = take(data.train, torch.arange(0, len(data.train), max(1, len(data.train) // 64)))
        digest.update(sample.float().contiguous().numpy().tobytes())
    return digest.hexdigest()[:16]

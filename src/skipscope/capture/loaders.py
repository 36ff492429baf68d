"""Reads a user's DataLoader, and leaves its generators as they were."""

from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

from torch.utils.data import DataLoader

from skipscope.capture.snapshot import Snapshot
from skipscope.errors import InputError, wrap_user_errors
from skipscope.global_state import fork_rng

LABEL_KEYS = "labels", "label"


def items(loader: DataLoader[Any]) -> Generator[Any, None, None]:
    """One epoch. Read it under `fork_rng`, and close it."""
    advice = "Check that iterating over it runs."
    generators = [getattr(each, "generator", None) for each in (loader, loader.sampler)]
    with Snapshot(generators), wrap_user_errors("The DataLoader failed", advice, raises=InputError):
        yield from loader


def first_item(loader: DataLoader[Any]) -> Any:
    with fork_rng(), closing(items(loader)) as epoch:
        item = next(epoch, None)
    if item is None:
        raise InputError("The DataLoader yields no batch. Check its data set, batch size and drop_last.")
    return item


def split_item(item: Any) -> tuple[Any, Any]:
    """The inputs and the labels, which come last or under one of `LABEL_KEYS`."""
    if isinstance(item, Mapping):
        labels = next((item[key] for key in LABEL_KEYS if key in item), None)
        return {key: value for key, value in item.items() if key not in LABEL_KEYS}, labels
    if not isinstance(item, (list, tuple)):
        return item, None
    *arguments, last = item
    if not arguments or (type(last) in (list, tuple) and any(isinstance(each, Mapping) for each in last)):
        return tuple(item), None  # a detector takes its targets as an argument
    keywords = len(arguments) == 1 and isinstance(arguments[0], Mapping)
    return arguments[0] if keywords else tuple(arguments), last

"""Reads a user's DataLoader, and leaves its generators as they were."""

from collections.abc import Generator, Mapping
from contextlib import closing
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, Dataset

from skipscope.capture.snapshot import GENERATORS, Snapshot
from skipscope.errors import InputError, wrap_user_errors
from skipscope.global_state import fork_rng, on_callers_device

LABEL_KEYS = "labels", "label"


def unwrapped_loader(inputs: Any) -> Any:
    """The DataLoader inside Fabric's wrapper, which would count our reading as an epoch. Else the inputs."""
    inner = getattr(inputs, "__dict__", {}).get("_dataloader")
    return inner if isinstance(inner, DataLoader) else inputs


def items(loader: DataLoader[Any]) -> Generator[Any, None, None]:
    """One epoch. Read it under `fork_rng`, and close it."""
    advice = "Check that iterating over it runs."
    with (
        Snapshot(_random_parts(loader)),
        wrap_user_errors("The DataLoader failed", advice, raises=InputError),
    ):
        with on_callers_device():
            epoch = iter(loader)
        while True:
            with on_callers_device():  # the default must not reach the code that reads the item
                taken = list(islice(epoch, 1))
            if not taken:
                return
            yield taken.pop()


def _random_parts(loader: DataLoader[Any]) -> list[Any]:
    """The samplers, and the generators and transforms of the data set and of any inside it."""
    parts, pending = (
        [loader.generator, loader.sampler, loader.batch_sampler, loader.collate_fn],
        [loader.dataset],
    )
    while pending:
        for each in getattr(pending.pop(), "__dict__", {}).values():
            inner = each if isinstance(each, list) and each and isinstance(each[0], Dataset) else [each]
            pending += [
                dataset
                for dataset in inner
                if isinstance(dataset, Dataset) and all(dataset is not part for part in parts)
            ]
            parts += [part for part in inner if callable(part) or isinstance(part, (*GENERATORS, Dataset))]
    return parts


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

"""Sets of inputs: checked, cut into tiles and joined."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from skipscope._utils._torch import tree_leaves, tree_map
from skipscope._utils.global_state import fork_rng
from skipscope.capture import Batch
from skipscope.capture.loaders import Loader
from skipscope.errors import InputError


def inputs_of(given: Any, name: str, like: Batch | None = None) -> Batch:
    """All of a tensor, an array, a tuple of arguments, a mapping of keywords or a DataLoader."""
    if isinstance(given, DataLoader):
        with fork_rng(), closing(Loader(given).whole_epoch()) as epoch:
            parts = [Batch.of(_without_labels(each)) for each in epoch]
        if not parts:
            raise InputError(f"The DataLoader given as {name} yields no batch. Check its data set.")
        given = join(parts)
    batch = Batch.of(given)
    if batch.listed or not batch.count or any(len(each) != batch.count for each in batch.tensors):
        raise InputError(
            f"{name} holds tensors of shapes {[tuple(each.shape) for each in leaves(batch)]}. "
            "Each needs one or more inputs along its first axis, and all the same number."
        )
    if any(each.is_complex() for each in batch.tensors):
        raise InputError(f"{name} holds complex numbers. Pass real ones.")
    if like is None:
        return batch
    if batch.kwargs.keys() != like.kwargs.keys() or _shapes(batch) != _shapes(like):
        raise InputError(
            f"An input of {name} has shape {_shapes(batch)}, but one of x1 has {_shapes(like)}. "
            "Pass both in the same form."
        )
    batch = replace(batch, kwargs={key: batch.kwargs[key] for key in like.kwargs})
    return batch.map(lambda each: each.to(like.tensors[0].device))


def float64_device(device: torch.device) -> torch.device:
    """The device itself if it has float64, and otherwise the CPU."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.device("cpu")
    return device


def leaves(batch: Batch) -> list[Tensor]:
    """The tensors that run over inputs, in an order that does not depend on their values."""
    return [each for each in tree_leaves((batch.args, batch.kwargs)) if _has_rows(each)]


def select_inputs(batch: Batch, index: slice | Tensor) -> Batch:
    return batch.map(lambda each: each[index] if each.ndim else each)


def subsample_inputs(batch: Batch, count: int) -> Batch:
    """`count` evenly spaced inputs, with repeats if there are fewer."""
    return select_inputs(batch, torch.arange(count, device="cpu") * batch.count // count)


def join(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    trees = ((batch.args, batch.kwargs) for batch in batches)
    return Batch(*tree_map(lambda *parts: torch.cat(parts) if _has_rows(parts[0]) else parts[0], *trees))


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 0


def _shapes(batch: Batch) -> str:
    return " and ".join(str(tuple(each.shape[1:])) for each in leaves(batch))


def _without_labels(loaded: Any) -> Any:
    if isinstance(loaded, Mapping):
        return {key: each for key, each in loaded.items() if key not in ("label", "labels")}
    return tuple(loaded[:-1] or loaded) if isinstance(loaded, (list, tuple)) else loaded

"""Checks on the host what an accelerator would check inside a kernel, where a failure ends the process.

A probe may feed a model or a loss numbers that lead to an index out of range. So may a bad label, or a trial
that diverges. With these checks that raises an ordinary error, as it does on a CPU.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from skipscope._utils import _torch


def checked_indices(model: nn.Module) -> AbstractContextManager[Any]:
    """Each check waits for the device. A model on the CPU needs none."""
    is_needed = any(not (each.is_cpu or each.is_meta) for each in model.parameters())
    return _CheckedIndices() if is_needed and not _torch.has_dispatch_mode(_CheckedIndices) else nullcontext()


class _CheckedIndices(_torch.DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_inference_mode_enabled() and hasattr(func, "decompose"):  # autograd has not done that
            with self:
                if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
                    return result
        if (check := _check_of(func)) and not (args[0].is_cpu or args[0].is_meta):
            check(*args)
        return func(*args, **kwargs or {})


def _require_range(index: Tensor, size: int, *, from_end: bool = False) -> None:
    if index.numel() and not index.is_floating_point():
        low, high = torch.stack(index.aminmax()).tolist()
        if high >= size or low < (-size if from_end else 0):
            raise IndexError(f"Index {high if high >= size else low} is out of bounds for a size of {size}")


def _require(condition: Tensor, message: str) -> None:
    if not condition.all():
        raise RuntimeError(message)


def _rows(table: Tensor, index: Tensor, *_: Any) -> None:
    _require_range(index, len(table))


def _bags(table: Tensor, index: Tensor, offsets: Tensor, *_: Any) -> None:
    _require_range(index, len(table))
    _require_range(offsets, len(index) + 1)
    _require(offsets[1:] >= offsets[:-1], "The offsets of the bags must not fall")


def _along_axis(source: Tensor, axis: int, index: Tensor, *_: Any) -> None:
    _require_range(index, source.size(axis) if source.ndim else 1)


def _filled(source: Tensor, axis: int, index: Tensor, *_: Any) -> None:
    _require_range(index, source.size(axis) if source.ndim else 1, from_end=True)


def _flat(source: Tensor, index: Tensor, *_: Any) -> None:
    _require_range(index, source.numel(), from_end=True)


def _subscripts(source: Tensor, indices: list[Tensor | None], *_: Any) -> None:
    axis = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            _require_range(index, source.size(axis), from_end=True)
        axis += index.ndim if index is not None and is_mask else 1


def _classes(scores: Tensor, target: Tensor, _: Any, __: Any, ignored: int) -> None:
    _require_range(target.where(target != ignored, 0), scores.size(min(1, scores.ndim - 1)))


def _margin_classes(scores: Tensor, target: Tensor, *_: Any) -> None:
    _require_range(target, scores.size(-1))


def _unpooled(_: Tensor, index: Tensor, size: list[int], *__: Any) -> None:
    _require_range(index, torch.Size(size).numel())


def _enough_values(target: Tensor, mask: Tensor, values: Tensor) -> None:
    wanted = mask.expand(torch.broadcast_shapes(mask.shape, target.shape)).sum()
    _require(wanted <= values.numel(), "The mask selects more entries than there are values")


def _probabilities(*operands: Tensor) -> None:
    for each in operands:
        _require((each >= 0) & (each <= 1), "Probabilities must lie between 0 and 1")


def _weights_of_draws(weights: Tensor, *_: Any) -> None:
    is_valid = ((weights >= 0) & weights.isfinite()).all(-1) & (weights.sum(-1) > 0)
    _require(is_valid, "Probabilities must be finite, not negative, and not all zero")


_CHECKS: dict[str, Callable[..., None]] = {
    "embedding embedding_renorm": _rows,
    "embedding_bag embedding_bag_forward_only": _bags,
    "index_select index_add index_copy index_reduce gather scatter scatter_add scatter_reduce": _along_axis,
    "index_fill": _filled,
    "take put": _flat,
    "index index_put index_put_impl unsafe_index unsafe_index_put": _subscripts,
    "nll_loss_forward nll_loss2d_forward": _classes,
    "multi_margin_loss": _margin_classes,
    "max_unpool2d max_unpool3d": _unpooled,
    "masked_scatter": _enough_values,
    "binary_cross_entropy": lambda given, target, *_: _probabilities(given, target),
    "bernoulli.default": _probabilities,
    "bernoulli.Tensor": lambda _, given: _probabilities(given),
    "multinomial": _weights_of_draws,
    "poisson repeat_interleave": lambda counts, *_: _require(counts >= 0, "Counts must not be negative"),
    "assert_async": lambda holds, message="An assertion failed": _require(holds != 0, message),
}


@cache
def _check_of(func: Any) -> Callable[..., None] | None:
    name, _, overload = func.__name__.partition(".")
    spellings = {name.strip("_"), f"{name.strip('_')}.{overload}"}
    found = (check for names, check in _CHECKS.items() if spellings.intersection(names.split()))
    return next(found, None) if func.namespace == "aten" else None

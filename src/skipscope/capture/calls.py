"""What a call of an operator means, where its name does not say."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from skipscope.graph.ops import COPIES, op_name

_WRITING = {
    f"__{name}__"
    for name in ("setitem", "set", "iadd", "isub", "imul", "idiv", "itruediv", "ipow", "iand", "ior")
}


def overloaded(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """The operator that a call means, where one name stands for two that have nothing in common."""
    if op == "where" and len(args) + len(kwargs) == 1:
        return "nonzero"
    if op in ("max", "min") and isinstance(args[1] if len(args) > 1 else kwargs.get("other"), Tensor):
        return f"{op}imum"
    return op


def only_fetches(op: str, args: tuple[Any, ...], result: Tensor) -> bool:
    """Whether a call takes a batch out of a data set, or moves data to a device. Its result is the data."""
    if op not in ("getitem", "index_select"):
        return op in COPIES
    is_masked = isinstance(args[-1], Tensor) and args[-1].dtype == torch.bool
    return not is_masked and result.shape[:1] != args[0].shape[:1]


def written(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The tensor that a call is about to overwrite, if any."""
    name = getattr(func, "__name__", "")
    if name in _WRITING or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace"):
        target = args[0] if args else next(iter(kwargs.values()), None)
    elif name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        target = args[1]
    else:
        target = kwargs.get("out")
    changes_flag = op_name(func) in ("requires_grad", "set_requires_grad")
    return target if isinstance(target, Tensor) and not changes_flag else None

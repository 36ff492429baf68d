"""What a call of an operator means, where its name does not say."""

import inspect
import sys
from collections.abc import Callable
from functools import lru_cache
from itertools import islice
from traceback import walk_stack
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from skipscope.graph.ops import COPIES, op_name

_WRITING = {
    f"__{name}__"
    for name in ("setitem", "set", "iadd", "isub", "imul", "idiv", "itruediv", "ipow", "iand", "ior")
}


def all_keywords(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """The keywords of a call that a function mode is given, with any that PyTorch has left out.

    `l1_loss` does not pass on its weight, say, so a mode would change its result. Its frame has it.
    """
    kwargs = kwargs or {}
    if type(func) is not FunctionType:
        return kwargs
    omitted = [each for each in _optional_after(func, len(args)) if each.name not in kwargs]
    frames = (frame for frame, _ in islice(walk_stack(sys._getframe()), 6)) if omitted else ()
    if (frame := next((each for each in frames if each.f_code is func.__code__), None)) is None:
        return kwargs
    given = ((each, frame.f_locals.get(each.name, each.default)) for each in omitted)
    return {each.name: argument for each, argument in given if argument is not each.default} | kwargs


@lru_cache(maxsize=1024)
def _optional_after(func: FunctionType, count: int) -> list[inspect.Parameter]:
    later = list(inspect.signature(func, follow_wrapped=False).parameters.values())[count:]
    return [each for each in later if each.default is not each.empty]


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

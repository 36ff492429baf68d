"""Where an operator's results would lie in memory, found without running it."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skipscope._utils._torch import schema
from skipscope.graph.nodes import substitute

_MOST_ON_CPU = 2**22  # entries. Up to this, running an operator is faster than loading its meta kernel


class StridedView(NamedTuple):
    """The entries of a storage that a tensor covers."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> StridedView:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    @property
    def entries(self) -> int:
        return prod(self.shape)

    @property
    def end(self) -> int:
        reach = sum(map(mul, self.shape, self.strides)) - sum(self.strides)
        return self.offset + (reach + 1 if self.entries else 0)

    @property
    def dense(self) -> bool:
        """It covers every entry from its offset to its end."""
        return self.end - self.offset == self.entries

    def view(self, storage: Tensor, start: int = 0) -> Tensor:
        """This view of the entries of a storage from `start` on."""
        return storage.as_strided(self.shape, self.strides, storage.storage_offset() + self.offset - start)

    def stored(self, tensor: Tensor) -> Tensor:
        """A storage that holds `tensor` in this view."""
        storage = torch.empty(self.end, dtype=self.dtype)
        self.view(storage).copy_(tensor)
        return storage


def infer(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The operator's result, with a StridedView for each tensor. Deep models ask the same few questions."""
    return _infer(func, _key(args), tuple([(name, _key(each)) for name, each in kwargs.items()]))


def _key(argument: Any) -> Any:
    if type(argument) is int:
        return argument
    if isinstance(argument, Tensor):
        return StridedView.of(argument)
    if isinstance(argument, (tuple, list)):
        return tuple([_key(each) for each in argument])
    return _Float(argument) if isinstance(argument, float) else argument


class _Float(NamedTuple):
    """Keeps 2.0 apart from 2 in the cache, since they give results of different types."""

    number: float


def _argument(key: Any, device: str) -> Any:
    if isinstance(key, StridedView):
        return key.view(torch.ones(key.end, dtype=key.dtype, device=device))
    if isinstance(key, _Float):
        return key.number
    return [_argument(each, device) for each in key] if isinstance(key, tuple) else key


@lru_cache(maxsize=4096)
def _infer(func: Any, args: Any, keywords: Any) -> Any:
    # The first meta kernel imports the compiler, which takes longer than predicting a dense network.
    common = torch.Tag.pointwise in func.tags or func.overloadpacket.__name__.endswith(("mm", "_norm"))
    geometries = [each for each in args if isinstance(each, StridedView)]
    small = all(len(each.shape) <= 2 and max(each.end, each.entries) <= _MOST_ON_CPU for each in geometries)
    device = "cpu" if common and small else "meta"
    kwargs = dict(_argument(keywords, device))
    if any(argument.name == "device" and argument.kwarg_only for argument in schema(func).arguments):
        kwargs["device"] = torch.device(device)
    return substitute(func(*_argument(args, device), **kwargs), Tensor, StridedView.of)

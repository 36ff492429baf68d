"""A tensor with a shape and a distribution, but no memory."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from skipscope._utils._torch import WrapperTensor
from skipscope.capture.lazy_init.contents import SAMPLE_SIZE, Contents
from skipscope.capture.lazy_init.shapes import StridedView

_CPU = torch.device("cpu")


@dataclass(eq=False, slots=True)
class LazyStorage:
    """What a tensor shares with its views."""

    contents: Contents
    real: Tensor | None = None
    """The real numbers, while no other tensor's thunk reads them, so that they may be written in place."""


class LazyValue(NamedTuple):
    """A lazy tensor as it was when an operator read it."""

    contents: Contents
    geometry: StridedView

    def materialise(self) -> Tensor:
        return self.contents.materialise(self.geometry)


class LazyTensor(WrapperTensor):
    """Stands for a large tensor. Operators give the right shapes, and keep what is known of the numbers."""

    shared: LazyStorage
    geometry: StridedView
    dispatch: ClassVar[Callable[..., Any]]
    """Runs an operator. `dispatch.py`, which is written in terms of this class, sets it."""

    def __new__(cls, geometry: StridedView, shared: LazyStorage) -> LazyTensor:
        tensor = cls.with_geometry(
            geometry.shape, geometry.strides, geometry.offset, dtype=geometry.dtype, device=_CPU
        )
        tensor.geometry, tensor.shared = geometry, shared
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.dispatch(func, args, kwargs or {})

    @property
    def sample(self) -> Tensor:
        """A few thousand numbers with the distribution of the entries."""
        sample = self.shared.contents.sample_at(self.geometry)
        if sample is None:
            entries = self.value().materialise().flatten()
            generator = torch.Generator().manual_seed(0)
            sample = entries[torch.randint(len(entries), (64 * SAMPLE_SIZE,), generator=generator)]
        return sample.clone()

    def materialise(self) -> Tensor:
        """A real tensor that this one could be. It is the same each time."""
        return self.value().materialise().clone()

    def value(self) -> LazyValue:
        self.shared.real = None
        return LazyValue(self.shared.contents, self.geometry)

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, LazyTensor):
            storage = other.detach().flatten()
            geometry = StridedView.of(storage.view(other.shape))._replace(offset=0)
            other = LazyTensor(geometry, LazyStorage(Contents(len(storage), thunk=lambda: storage)))
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.geometry, self.shared = other.geometry, other.shared

    def numpy(self, *, force: bool = False) -> Any:
        return self.materialise().numpy()

    def tolist(self) -> Any:
        return self.materialise().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> LazyTensor:
        copy = LazyTensor(self.geometry, memo.setdefault(id(self.shared), LazyStorage(self.value().contents)))
        vars(copy).update(deepcopy({key: item for key, item in vars(self).items() if key not in vars(copy)}))
        copy.requires_grad = self.requires_grad
        return copy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor(shape={self.geometry.shape}, dtype={self.dtype})"


def entries(tensor: Tensor) -> Tensor:
    """The tensor, or a sample of its entries if it was never allocated."""
    return tensor.sample if isinstance(tensor, LazyTensor) else tensor

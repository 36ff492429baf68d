"""The forms in which users hand over inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from skipscope._utils._torch import tree_leaves, tree_map_only
from skipscope.capture.loaders import first_item, split_item
from skipscope.capture.state.loader_state import unwrapped_loader
from skipscope.errors import InputError
from skipscope.graph import BatchAxis

TOO_FEW = "Angles are taken between inputs, so pass a batch of 8 to 64 different ones."


@dataclass(frozen=True)
class Batch:
    """The arguments of one call of a model, and the inputs' labels."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Tensor | None = None
    axis: int | None = None
    """The axis that runs over inputs, if the user named it."""
    targets: Any = None
    """What a loss is given: the labels, or any other object that came in their place."""

    @classmethod
    def of(cls, inputs: Any, labels: Any = None, batch_axis: int | None = None) -> Batch:
        """From a tensor, a tuple of arguments, a mapping of keywords or a DataLoader's first batch."""
        if isinstance(inputs, Batch):
            return inputs if labels is None else inputs._labelled(labels)
        if isinstance(inputs := unwrapped_loader(inputs), DataLoader):
            inputs, loaded = split_item(first_item(inputs))
            labels = loaded if labels is None else labels
        batch = cls.unchecked(inputs, labels, batch_axis)
        batch.require_finite()
        return batch

    @classmethod
    def unchecked(cls, inputs: Any, labels: Any = None, batch_axis: int | None = None) -> Batch:
        """A batch that may hold NaN or infinite values."""
        if isinstance(inputs, Mapping):
            args, kwargs = (), dict(inputs)
        else:
            args, kwargs = (inputs if isinstance(inputs, tuple) else (inputs,)), {}
        args, kwargs = tree_map_only(np.ndarray, _from_numpy, (args, kwargs))
        batch = cls(args, kwargs)._labelled(labels)
        if not batch.tensors:
            raise InputError(
                f"The inputs ({type(inputs).__name__}) hold no tensor. Pass a tensor, a tuple of "
                "positional arguments, a mapping of keyword arguments or a DataLoader."
            )
        batch._require_ordinary_tensors()
        if batch_axis is None:
            return batch
        shape = tuple(batch.tensors[0].shape)
        if not isinstance(batch_axis, int) or not -len(shape) <= batch_axis < len(shape):
            raise InputError(
                f"batch_axis={batch_axis!r} is no axis of inputs of shape {shape}. Name one that is."
            )
        return replace(batch, axis=batch_axis % len(shape))

    def _labelled(self, given: Any) -> Batch:
        labels = _as_labels(given)
        targets = tree_map_only(np.ndarray, _from_numpy, given) if labels is None else labels
        return replace(self, labels=labels, targets=targets)

    @cached_property
    def tensors(self) -> list[Tensor]:
        """Every tensor among the arguments. The first is the main input; masks come last."""
        leaves = tree_leaves((self.args, self.kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim]
        return tensors if self.args else sorted(tensors, key=_looks_like_mask)

    @property
    def target_tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves(self.targets) if isinstance(leaf, Tensor)]

    @property
    def objects(self) -> list[Any]:
        """The arguments that are not tensors, such as a cache, which a pass may change."""
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if not isinstance(leaf, Tensor)]

    @property
    def listed(self) -> list[Tensor] | None:
        """The inputs, where they come as a list with a tensor for each, as detectors take them."""
        first = next(iter((*self.args, *self.kwargs.values())))
        if not isinstance(first, (list, tuple)) or not all(isinstance(each, Tensor) for each in first):
            return None
        images = all(each.ndim == 3 and len(each) <= 4 for each in first)
        views = len({each.shape[:1] for each in first}) == 1 and all(each.ndim > 1 for each in first)
        return list(first) if images or not views else None  # several views of one batch are not a batch

    @property
    def count(self) -> int:
        return len(self.listed or ()) or next((each.shape[self.axis or 0] for each in self.tensors), 1)

    def axis_in(self, tensor: Tensor) -> BatchAxis | None:
        """Where the batch lies in one of the arguments."""
        axes = [axis for axis in (self.axis or 0, 0, 1) if tensor.shape[axis : axis + 1] == (self.count,)]
        return BatchAxis(axes[0], self.count) if axes and not self.listed else None

    def is_mask(self, tensor: Tensor) -> bool:
        main = self.listed or self.tensors[:1]
        return all(tensor is not each for each in main) and _looks_like_mask(tensor)

    def map(self, function: Callable[[Tensor], Tensor]) -> Batch:
        """The batch with each tensor replaced. One that is passed twice, as to self-attention, stays one."""
        made: dict[int, Tensor] = {}

        def once(tensor: Tensor) -> Tensor:
            if id(tensor) not in made:
                made[id(tensor)] = function(tensor)
            return made[id(tensor)]

        args, kwargs = tree_map_only(Tensor, once, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def select(self, examples: Tensor) -> Batch:
        """A batch of these examples' inputs, in this order."""

        def selected(tensor: Tensor) -> Tensor:
            own = None if tensor.is_sparse else self.axis_in(tensor)
            return tensor.index_select(own.axis, examples.to(tensor.device)) if own else tensor

        return replace(self.map(selected), labels=None, targets=None)

    def cast(self, dtype: torch.dtype) -> Batch:
        """The batch with floating-point tensors of this type: itself, if they already are."""
        if all(each.dtype == dtype for each in self.tensors if each.is_floating_point()):
            return self
        return self.map(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)

    def require_variety(self) -> None:
        """Refuse a batch in which there is no angle to follow."""
        if self.count < 2:
            raise InputError(f"The batch holds fewer than two inputs. {TOO_FEW}")
        if self.listed:
            alike = all(torch.equal(self.listed[0], other) for other in self.listed)
        else:
            batched = [axis.split(each) for each in self.tensors if (axis := self.axis_in(each))]
            alike = all(torch.equal(each[1:], each[:-1]) for each in batched)
        if alike:
            raise InputError(
                "All inputs in the batch are identical, so every angle is zero whatever the model does. "
                "Pass different inputs, ideally real ones."
            )

    def require_labels_fit(self) -> None:
        if self.labels is not None and self.count not in self.labels.shape[:2]:
            raise InputError(
                f"The labels have shape {tuple(self.labels.shape)}, but the batch holds {self.count} inputs. "
                "Pass a label for each input."
            )

    def non_finite(self) -> tuple[str, Tensor] | None:
        """Whether it is the "inputs" or the "labels" that hold NaN or infinite values, and which entries."""
        for kind, tensors in (("inputs", self.tensors), ("labels", self.target_tensors)):
            for tensor in tensors:
                if tensor.layout == torch.strided and not (finite := tensor.isfinite()).all():
                    is_bias = kind == "inputs" and tensor is not self.tensors[0] and not self.listed
                    if not is_bias or not (finite | tensor.isneginf()).all():  # -inf masks an entry out
                        return kind, ~finite
        return None

    def require_finite(self) -> None:
        if found := self.non_finite():
            raise InputError(
                f"The {found[0]} hold NaN or infinite values. Remove or fill them, then try again."
            )

    def _require_ordinary_tensors(self) -> None:
        if self.tensors[0].layout != torch.strided or any(t.is_meta or t.is_nested for t in self.tensors):
            raise InputError("The inputs are sparse, nested or on the meta device. Pass ordinary tensors.")


def _looks_like_mask(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_complex():
        return not tensor.is_complex()
    return bool(((tensor == 0) | (tensor == 1) | (tensor.float() < -9e3)).all())


def _from_numpy(array: Any) -> Tensor:
    try:
        return torch.from_numpy(np.array(array))
    except TypeError as error:
        raise InputError(
            f"The inputs hold an array of {array.dtype}. Convert it to numbers first."
        ) from error


def _as_labels(given: Any) -> Tensor | None:
    """As one tensor, if they make one. Classes that are named, not numbered, are numbered in sorted order."""
    if isinstance(given, Tensor) and given.layout != torch.strided:
        return None
    if isinstance(given, Tensor):  # few operators take the wide unsigned types
        return given.long() if given.dtype in (torch.uint16, torch.uint32, torch.uint64) else given.detach()
    if given is None or any(getattr(each, "ndim", 0) for each in tree_leaves(given) if each is not given):
        return None
    try:
        array = np.array(given)
        named = array.dtype.kind in "OSU" and array.ndim
        return torch.from_numpy(np.unique(array, return_inverse=True)[1] if named else array)
    except (TypeError, ValueError):
        return None

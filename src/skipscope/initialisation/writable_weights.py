"""Sets the tensor that an operator reads, also where the model derives it from its parameters."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from skipscope.graph import Value, ops


@dataclass(frozen=True)
class WritableWeight:
    """A parameter, or a view, cast, multiple or normalisation of one."""

    tensor: Tensor
    """The numbers as the operator sees them. Change them in place, then call `store`."""
    parameters: tuple[Tensor, ...]
    store: Callable[[], object] = lambda: None
    scalable: bool = True
    """False where the model divides the scale out again, as spectral normalisation does."""

    @property
    def identity(self) -> tuple[int, int]:
        """The same for tied weights, whether or not they are transposed."""
        return self.tensor.data_ptr(), self.tensor.numel()


def writable(value: Value | None, locked: Collection[str]) -> WritableWeight | None:
    """The way to set `value`, or None if it is frozen, locked, or derived in a way that has no inverse."""
    if value is None or value.varies or value.tensor is None or not value.parameters:
        return None
    tensor, node = value.tensor.data, value.node
    if node is None:
        free = value.tensor.requires_grad and value.parameter not in locked
        return WritableWeight(tensor, (value.tensor,)) if free else None
    learned = [each for each in node.inputs if each.parameters]
    inner = writable(learned[0], locked)
    if inner is None:
        return None
    if tensor.untyped_storage().data_ptr() == inner.tensor.untyped_storage().data_ptr():
        return replace(inner, tensor=tensor) if tensor.numel() <= inner.tensor.numel() else None
    if node.op == "weight_norm":
        return _with_length(tensor, inner, writable(learned[1], locked))
    if tensor.numel() != inner.tensor.numel():
        return None
    if node.op in ops.COPIES | ops.RESHAPES:
        return _multiple(tensor, inner, 1.0)
    if node.op in ("mul", "div") and len(learned) == 1 and not (node.op == "div" and node.args[1] in learned):
        other = next(each for each in node.args if each is not learned[0])
        factor: Any = other.tensor if isinstance(other, Value) else other
        return _multiple(tensor, inner, factor if node.op == "mul" else 1 / factor)
    if node.op == "div" and len(learned) == 2 and learned[1].parameters == learned[0].parameters:
        return replace(_multiple(tensor, inner, 1.0), scalable=False)
    return None


def _multiple(tensor: Tensor, inner: WritableWeight, factor: Tensor | float) -> WritableWeight:
    """tensor = factor · inner. Where a pruning mask makes the factor zero, so is the weight."""

    def store() -> None:
        inner.tensor.copy_((tensor / factor).nan_to_num(0, 0, 0).reshape(inner.tensor.shape))
        inner.store()

    return replace(inner, tensor=tensor, store=store)


def _with_length(
    tensor: Tensor, direction: WritableWeight, length: WritableWeight | None
) -> WritableWeight | None:
    """tensor = length · direction / ‖direction‖."""
    if length is None:
        return None

    def store() -> None:
        direction.tensor.copy_(tensor)
        length.tensor.copy_(tensor.float().square().sum_to_size(length.tensor.shape).sqrt())
        direction.store()
        length.store()

    return WritableWeight(tensor, direction.parameters + length.parameters, store)

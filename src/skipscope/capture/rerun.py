"""Runs a recorded operation again, on other tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from skipscope.capture import ops
from skipscope.capture.graph import Node, Value, substitute


def arguments(node: Node, replace: Callable[[Value], Any]) -> tuple[Any, Any]:
    """A node's positional and keyword arguments, with each value replaced."""
    return substitute(node.args, Value, replace), substitute(node.kwargs, Value, replace)


def rerun(
    node: Node, operand: Callable[[Value], Tensor | None], func: Callable[..., Any] | None = None
) -> list[Tensor]:
    """The node's outputs for the tensors that `operand` gives, or for the recorded ones where it gives None.

    No tensor is written to, so the model stays as it is. `func` takes the place of the operator.
    """

    def given(value: Value) -> Tensor:
        if (tensor := operand(value)) is None and (tensor := value.tensor) is None:
            return torch.zeros((), dtype=value.dtype).expand(value.shape)  # only its shape and type are read
        # Norms and quantisers update their running statistics without declaring it.
        statistics = not value.varies and (not value.parameters or len(value.shape) < 2)
        return tensor.clone() if statistics or value is node.overwrites else tensor

    args, kwargs = arguments(node, given)
    return ops.outputs(node.op, args, (func or node.func)(*args, **kwargs))

"""Runs a recorded operation again, on other tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from skipscope._utils._torch import DrawsFrom
from skipscope._utils.global_state import own_generator
from skipscope.graph import ops
from skipscope.graph.layers import NORMS, WEIGHT_OPS
from skipscope.graph.nodes import Node, Value, substitute

_NEVER_RANDOM = ops.MOVES | ops.ELEMENTWISE | ops.REDUCTIONS | ops.PRODUCTS | NORMS | WEIGHT_OPS.keys()


def arguments(node: Node, replace: Callable[[Value], Any]) -> tuple[Any, Any]:
    """A node's positional and keyword arguments, with each value replaced."""
    return substitute(node.args, Value, replace), substitute(node.kwargs, Value, replace)


def outputs_of(op: str, args: tuple[Any, ...], result: Any) -> list[Tensor]:
    """The tensors that a call has made."""
    made = args[0] if op == "setitem" else result
    return [each for each in (made if isinstance(made, tuple | list) else [made]) if isinstance(each, Tensor)]


def call(node: Node, args: Any, kwargs: Any, func: Callable[..., Any] | None = None) -> Any:
    """The operator's result for these arguments. In isolation, it leaves the user's generators alone."""
    func, generator = func or node.func, own_generator()
    if generator is None or node.op in _NEVER_RANDOM:
        return func(*args, **kwargs)
    with DrawsFrom(generator):
        return func(*args, **kwargs)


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
        if value is node.overwrites and node.op in ops.VIEWS | ops.RESHAPES:
            return tensor[...]  # `transpose_` and its like change only the shape
        return tensor.clone() if statistics or value is node.overwrites else tensor

    args, kwargs = arguments(node, given)
    return outputs_of(node.op, args, call(node, args, kwargs, func))


def rerun_move(node: Node, tensor: Tensor, output: Value) -> Tensor:
    """One output of a reshape, slice or other rearrangement, with `tensor` in place of its operand."""
    if node.op in ops.RESHAPES | ops.COPIES:
        return tensor.reshape(output.shape)
    return rerun(node, {node.inputs[0]: tensor}.get)[node.outputs.index(output)]

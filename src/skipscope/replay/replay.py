"""Runs recorded operations again, on substituted tensors and perhaps on another number of examples."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from skipscope._utils.global_state import set_to
from skipscope.capture.portable import hidden
from skipscope.capture.tracker import REPLAYED_LINE, REPLAYS_ATTENTION
from skipscope.graph import BatchAxis, Node, Value, ops
from skipscope.graph.layers import NORMS, dropout, norm, training_flag
from skipscope.graph.nodes import substitute
from skipscope.graph.rerun import call, outputs_of
from skipscope.replay.program import Program

Observer = Callable[[Node, Any, Any, list[Tensor]], None]

_ALIGNED = ops.ELEMENTWISE | {
    "cat",
    "stack",
    "scaled_dot_product_attention",
    "baddbmm",
    "eq",
    "ne",
    "and",
    "or",
}
"""The operands of these have their batch where the result has it, counted from the end."""


@dataclass
class Replay:
    """Operations that wrote in place do so again, so it must be given tensors that may be written to."""

    known: dict[Value, Tensor]
    constants: Mapping[Value, Tensor] = field(default_factory=dict)
    """These take the place of the recorded ones."""
    count: int | None = None
    """The number of examples, where it is not the recorded one."""
    with_dropout: bool = True
    with_batch_statistics: bool = True
    device: torch.device | None = None
    observer: Observer | None = None

    def run(self, program: Program) -> list[Tensor]:
        for node in program.nodes:
            self.step(node, program)
        return [self.operand(each) for each in program.results]

    def step(self, node: Node, program: Program | None = None) -> None:
        if total := _running_sum(node):
            self.known[total] = self.operand(total).clone()
        args, kwargs = (
            substitute(node.args, Value, self.operand),
            substitute(node.kwargs, Value, self.operand),
        )
        if self.device:
            args, kwargs = substitute((args, kwargs), torch.device, lambda _: self.device)
        args = list(args)
        if not self.with_dropout:
            _switch_off_dropout(node, args, kwargs)
        if (
            not self.with_batch_statistics
            and node.op in NORMS
            and (layer := norm(node))
            and layer.running_mean
        ):
            _set(args, kwargs, 5, "training" if node.op == "batch_norm" else "use_input_stats", False)
        if node.func is torch.clone and node.op != "clone":  # a placeholder, for the same tensor
            outputs = [args[0]]
        else:
            with (
                set_to(REPLAYED_LINE, node.line),
                set_to(REPLAYS_ATTENTION, any(each.is_query for each in node.inputs[:1])),
                nullcontext() if node.grad_enabled or node.opaque else torch.no_grad(),
            ):
                outputs = self._outputs(node, args, kwargs)
        self.known.update(zip(node.outputs, outputs, strict=False))
        if self.observer:
            self.observer(node, args, kwargs, outputs)
        for value in program.expiring.get(node, ()) if program else ():
            self.known.pop(value, None)

    def operand(self, value: Value) -> Tensor:
        if value not in self.known and value.node:  # one module is being run, and this came from outside it
            self.step(value.node)
        tensor = self.known.get(value, self.constants.get(value, value.tensor))
        return hidden() if tensor is None else tensor

    def _outputs(self, node: Node, args: list[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        result, count = node.outputs[0], self.count
        if count and result.batch and count != result.batch.count:
            shape = result.batch.resized(result.shape, count)
            if node.op in ops.RESHAPES and node.inputs[0].dtype == result.dtype and not node.overwrites:
                return [args[0].reshape(shape)]
            if node.op in ("expand", "broadcast_to"):
                return [args[0].expand(shape)]
            args, kwargs = substitute((args, kwargs), Tensor, lambda each: _fitted(node, each, count))
        made = call(node, args, kwargs)
        return [made] if node.op == "item" else outputs_of(node.op, tuple(args), made)


def _running_sum(node: Node) -> Value | None:
    """A number that it adds to in place, as a metric does. Each replay must start from the recorded one."""
    total = node.overwrites
    return total if node.op == "add" and total and not (total.node or total.shape) else None


def with_count(tensor: Tensor, batch: BatchAxis, count: int) -> Tensor:
    """With its first examples only, or with them over again."""
    examples = tensor.unflatten(batch.axis, (-1, batch.count, batch.step))
    chosen = torch.arange(count, device=tensor.device) % batch.count
    return examples.index_select(batch.axis + 1, chosen).flatten(batch.axis, batch.axis + 2)


def _fitted(node: Node, operand: Tensor, count: int) -> Tensor:
    """An operand that was made for the recorded number of examples, such as noise or a first state."""
    result = node.outputs[0]
    assert result.batch
    axis, batch = result.batch.axis + operand.ndim - len(result.shape), result.batch
    size = result.shape[batch.axis]
    if node.op in ops.RECURRENT and operand.ndim == 3 and operand.shape != node.inputs[0].shape:
        axis = 1 if any(each.shape == operand.shape and not each.batch for each in node.inputs) else -1
    elif node.op.removesuffix("_cell") in ops.RECURRENT:
        axis = 0 if any(each.shape == operand.shape and not each.parameters for each in node.inputs) else -1
    elif node.op == "getitem" and operand.dtype == torch.long and operand.ndim == 1 and count < batch.count:
        axis = 0
    elif node.op not in _ALIGNED:
        return operand
    if axis < 0 or operand.shape[axis] != size:
        return operand
    return with_count(operand, BatchAxis(axis, batch.count, batch.step), count)


def _switch_off_dropout(node: Node, args: list[Any], kwargs: dict[str, Any]) -> None:
    if dropout(node):
        _set(args, kwargs, 2, "train" if "train" in kwargs else "training", False)
    elif node.op == "scaled_dot_product_attention":
        _set(args, kwargs, 4, "dropout_p", 0.0)
    elif node.op in ops.RECURRENT:
        args[training_flag(node)] = False


def _set(args: list[Any], kwargs: dict[str, Any], position: int, keyword: str, given: Any) -> None:
    if position < len(args):
        args[position] = given
    else:
        kwargs[keyword] = given

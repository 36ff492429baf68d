"""Finds the output, and any loss, in whatever a model returns."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skipscope.graph import Value, ops
from skipscope.graph.nodes import ancestors


class Returned(NamedTuple):
    """A signal that the model returned."""

    name: str
    tensor: Tensor
    value: Value

    @property
    def rank(self) -> tuple[bool, ...]:
        """The lowest is taken as the output; among equals, the first."""
        logits = self.name.endswith(("['logits']", ".logits"))
        return not self.value.shape, 0 in self.value.shape, self.value.batch is None, not logits


def tensors_in(result: Any, name: str = "output") -> Iterator[tuple[str, Tensor]]:
    """Each tensor in what a module returned, with the expression that reaches it."""
    if isinstance(result, Tensor):
        yield name, result
    elif isinstance(result, tuple) and hasattr(result, "_fields"):
        for field, item in zip(result._fields, result, strict=True):
            yield from tensors_in(item, f"{name}.{field}")
    elif isinstance(result, (dict, tuple, list)):
        for key, item in result.items() if isinstance(result, dict) else enumerate(result):
            yield from tensors_in(item, f"{name}[{key!r}]")
    elif isinstance(result, Mapping):  # asking it for an item may run the user's code, so only look inside
        for held in getattr(result, "__dict__", {}).values():
            yield from tensors_in(held, name) if isinstance(held, dict) else ()
    elif is_dataclass(result):
        for each in fields(result):
            yield from tensors_in(getattr(result, each.name), f"{name}.{each.name}")
    elif hasattr(result, "__dict__"):  # such as a namespace, or a distribution
        for key, item in vars(result).items():
            is_table = type(item) is dict and all(isinstance(each, Tensor) for each in item.values())
            if is_table or isinstance(item, Tensor):
                yield from tensors_in(item, f"{name}.{key}")


def per_input(result: Any, count: int) -> bool:
    """Whether a result is a dict for each input, as detections are: decoded, and no longer features."""
    return isinstance(result, list) and len(result) == count and all(isinstance(r, Mapping) for r in result)


def scored_by(loss: Value) -> Value:
    """The signal of which a loss was taken."""
    value = loss
    while node := value.node:
        reduces = not value.shape or node.op in ops.REDUCTIONS or node.op.endswith(("loss", "entropy"))
        if not (reduces or ops.only_moves(node.op) or (node.op in ops.ELEMENTWISE and not node.ends_leaf)):
            break
        value = max(node.inputs, key=lambda operand: (operand.signal, operand.weighted))
    return value


def output_activation(value: Value) -> str | None:
    """The operator, "softmax" or "sigmoid", that turned logits into these probabilities, if they are such."""
    while value.node and value.node.op in ops.MOVES and value.node.inputs:
        value = value.node.inputs[0]
    return value.node.op if value.node and value.node.op in ("softmax", "sigmoid") else None


def as_logits(output: Tensor, activation: str | None) -> Tensor:
    """The output with its softmax or sigmoid undone, in at least single precision."""
    output = output.to(torch.promote_types(output.dtype, torch.float32))
    if activation is None:
        return output
    least = torch.finfo(output.dtype).tiny
    logs = output.clamp_min(least).log()
    return logs if activation == "softmax" else logs - (1 - output).clamp_min(least).log()


def own_losses(returned: list[Returned], output: Value, numbers: list[Value]) -> list[Returned]:
    """The returned scalars, unless none depends on the output. One that is a term of another is left out.

    They may depend on it through values that were read as Python `numbers`.
    """
    scalars = {each.value: each for each in reversed(returned) if not each.value.shape}
    while output.shape and output.node and output.node.op in ops.MOVES:  # it may be a transpose of the scores
        output = output.node.inputs[0]
    behind = {value: ancestors([value]) - {value} for value in scalars}
    if output not in scalars and not any(output in each for each in (*behind.values(), ancestors(numbers))):
        return []
    losses = [
        each for each in reversed(scalars.values()) if not any(each.value in b for b in behind.values())
    ]
    return [each for each in losses if each.tensor.requires_grad] or losses  # the others are metrics

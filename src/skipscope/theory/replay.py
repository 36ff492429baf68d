"""Runs a recorded operation again, on real tensors."""

from torch import Tensor

from skipscope.capture import Node, Value
from skipscope.capture.rerun import rerun


def execute(node: Node, operands: dict[Value, Tensor]) -> list[Tensor]:
    """The node's outputs. Its operands and the model's buffers are left as they are."""
    if node.outputs[0].tensor is not None:
        return [value.tensor for value in node.outputs if value.tensor is not None]

    return rerun(node, operands.get)

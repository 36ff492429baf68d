"""Frees a recorded operation of the user's devices, generators and code, so that it can be run anywhere."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from skipscope.graph import Node
from skipscope.graph.nodes import substitute

HALF_TYPES = torch.float16, torch.bfloat16
CASTS = frozenset(
    {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "pin_memory"}
)

_CPU = torch.device("cpu")
_OWN_NAMESPACES = {"aten", "torchvision"}
_OTHER_PROCESSES = "torch.distributed"


def hidden(*args: Any, **kwargs: Any) -> NoReturn:
    """The function of an operation that was not seen, or that is not ours to run."""
    raise NotImplementedError("This operation cannot be run again.")


def make_portable(node: Node) -> None:
    """Call it once the node has its outputs. It will then make its tensors on the CPU."""
    if node.op in CASTS:
        node.func, node.args, node.kwargs = Tensor.to, (node.inputs[0], node.outputs[0].dtype), {}
    elif node.op == "grad" or not is_pytorchs(node.func):
        node.func, node.args, node.kwargs = hidden, tuple(node.inputs), {}
    elif node.kwargs or not all(type(each) in (int, float, bool) for each in node.args[1:]):
        node.args = substitute(node.args, torch.device | torch.Generator, _neutral)
        dropped = {"generator", "pin_memory"}
        node.kwargs = {
            key: _CPU if key == "device" else each for key, each in node.kwargs.items() if key not in dropped
        }


def is_pytorchs(func: Any) -> bool:
    """Whether a function runs only PyTorch's own operators, in this process alone."""
    namespace = getattr(func, "namespace", None) or getattr(func, "_qualified_op_name", "").partition("::")[0]
    if namespace:
        return namespace in _OWN_NAMESPACES
    module = getattr(func, "__module__", None) or "torch"  # the methods of a tensor have none
    return module.partition(".")[0] == "torch" and not module.startswith(_OTHER_PROCESSES)


def widened(item: Any) -> Any:
    """A number type or a tensor in half precision becomes one in float32. Anything else stays."""
    if isinstance(item, Tensor):
        return item.float() if item.dtype in HALF_TYPES else item
    return torch.float32 if isinstance(item, torch.dtype) and item in HALF_TYPES else item


def _neutral(item: torch.device | torch.Generator) -> torch.device | None:
    return _CPU if isinstance(item, torch.device) else None

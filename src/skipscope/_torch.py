"""Every use of PyTorch's private interfaces. Each has a test, which shows what a new release breaks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves

_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


class DispatchMode(TorchDispatchMode):
    """Sees each operator below autograd: in backward passes and TorchScript too."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # spares the import of the compiler, which takes seconds


@contextmanager
def without_dispatch_modes() -> Iterator[None]:
    """For our own arithmetic, which a mode would only slow down."""
    modes = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)


def written_arguments(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The tensors that a dispatched operator's schema says it writes to."""
    schema = getattr(func, "_schema", None)
    if schema is None or not schema.is_mutable:
        return
    for position, argument in enumerate(schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            given = args[position] if position < len(args) else kwargs.get(argument.name)
            yield from (each for each in tree_leaves(given) if isinstance(each, Tensor))


def version(tensor: Tensor) -> int:
    """Autograd's count of the writes to a tensor."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, count: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


def view_base(tensor: Tensor) -> Tensor:
    """The tensor of which this one is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def tensor_hooks(tensor: Tensor) -> list[dict[int, Any] | None]:
    """The tables of a tensor's gradient hooks. Each is None until its first hook is registered."""
    return [getattr(tensor, name) for name in _HOOK_TABLES]

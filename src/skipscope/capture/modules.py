"""Which module is running, and what it is called."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from skipscope._utils._torch import WRAPPED_MODULE_NAMES

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_COMMON_FIELDS = frozenset(vars(nn.Module()))


class Member(NamedTuple):
    """A module, and its place in the model."""

    module: nn.Module
    path: str
    repeated: bool
    """It is one of a container's items, and has modules of its own."""


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside PyTorch's wrappers for compiling, checkpointing and parallel training."""
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return unwrapped(module.module)
    inner = next(
        (child for name, child in nn.Module.named_children(module) if name in WRAPPED_MODULE_NAMES), None
    )
    return module if inner is None else unwrapped(inner)


def members(model: nn.Module) -> list[Member]:
    """Each module once, under the path that it would have without wrappers."""
    found: dict[int, Member] = {}

    def visit(module: nn.Module, path: str, contained: bool) -> None:
        if id(module) not in found:
            found[id(module)] = Member(
                module, path, contained and _has_children(module) and not _is_stage(module)
            )
            for name, child in nn.Module.named_children(module):  # its own may refuse
                visit(unwrapped(child), joined(path, name), isinstance(module, CONTAINERS))

    visit(model, "", False)
    return list(found.values())


def _is_stage(module: nn.Module) -> bool:
    """Whether it is only a list of blocks."""
    return isinstance(module, CONTAINERS) and all(map(_has_children, module.children()))


def _has_children(module: nn.Module) -> bool:
    return next(nn.Module.named_children(module), None) is not None


def attributes(module: nn.Module) -> list[Any]:
    """What a module holds beyond the fields that every module has."""
    held = vars(module)
    return [held[name] for name in held.keys() - _COMMON_FIELDS]


parameters_of = nn.Module.parameters
"""Unlike the method, it runs no override of the user's."""


def device_of(model: nn.Module) -> torch.device | None:
    return next((weight.device for weight in model.parameters()), None)


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


@contextmanager
def hooked(
    modules: list[nn.Module], enter: Callable[..., None], leave: Callable[..., None]
) -> Iterator[None]:
    """Call `enter(module, args)` and `leave(module, args, result)` around each module's own hooks."""
    handles = []
    try:
        for module in modules:  # through the class, since TorchScript modules hide these methods
            handles.append(nn.Module.register_forward_pre_hook(module, enter, prepend=True))
            handles.append(nn.Module.register_forward_hook(module, leave))
        yield
    finally:
        for handle in handles:
            handle.remove()

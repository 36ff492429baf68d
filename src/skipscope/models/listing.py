"""The sizes of the built-in networks, counted without initialising any weights."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from skipscope.errors import MissingPackageError
from skipscope.models.registry import FAMILIES, create_model, find


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    """One network with its default options."""

    name: str
    depth: int
    """The number in its name, or else its layers with weights."""
    parameters: int
    multiply_adds: int | None
    """Of the linear and convolutional layers, for one input. None where the data decides."""
    input_shape: tuple[int, ...] | None
    summary: str


def catalogue() -> list[Entry]:
    """The usual members of each built-in family, but for those that need a package which is missing."""
    entries: list[Entry] = []
    for family in FAMILIES:
        with suppress(MissingPackageError):
            entries += map(describe, family.listed)
    return entries


def describe(name: str) -> Entry:
    """Count any built-in network."""
    family, groups = find(name)
    with _Uninitialised():
        model = create_model(name, seed=0).eval()
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    costs: list[int] = []

    def count(layer: Any, inputs: object, output: Tensor) -> None:
        costs.append(math.prod(output.shape[1:]) * math.prod(layer.weight.shape[1:]))

    if family.shape:
        for layer in layers:
            layer.register_forward_hook(count)
        with torch.no_grad():
            model(torch.empty(0, *family.shape))  # an empty batch has every shape and no arithmetic
    return Entry(
        name=name,
        depth=next((int(group) for group in groups if group and group.isdigit()), len(layers)),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        multiply_adds=sum(costs) if family.shape else None,
        input_shape=family.shape,
        summary=family.summary,
    )


class _Uninitialised(TorchFunctionMode):
    """Skips torch.nn.init, so that the weights' memory is never touched. Quicker than the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        if func in (Tensor.normal_, Tensor.uniform_):
            return args[0]
        return func(*args, **(kwargs or {}))

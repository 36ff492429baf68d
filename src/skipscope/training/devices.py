"""Moves a user's model to a device and sets its mode, and restores both afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from skipscope._utils.devices import move
from skipscope.runs.recipe import Recipe


@contextmanager
def on_device(model: nn.Module, device: torch.device, layout: str = "contiguous") -> Iterator[None]:
    """Move the model to a device for the block. Its device, layout and modes are restored afterwards."""
    original = next(model.parameters(), torch.empty(0)).device
    modes = [(module, module.training) for module in model.modules()]
    move(model, device)
    filters = [p for p in model.parameters() if layout == "channels_last" and p.ndim == 4 and _row_major(p)]
    try:
        for weight in filters:
            weight.data = weight.data.clone(memory_format=torch.channels_last)
        yield
    finally:
        for weight in filters:
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)
        model.to(original)
        for module, training in modes:
            module.training = training


def training_mode(model: nn.Module, recipe: Recipe) -> nn.Module:
    """Switch training on, except in frozen norms: their running statistics are frozen too."""
    for norm in filter(has_running_statistics, model.train().modules()):
        own = list(norm.parameters(recurse=False))
        if recipe.freeze_norms or recipe.head_only or (own and not any(p.requires_grad for p in own)):
            norm.eval()
    return model


def has_running_statistics(module: nn.Module) -> bool:
    return getattr(module, "track_running_stats", False)


def _row_major(weight: Any) -> bool:
    return weight.stride() == torch.empty(weight.shape, device="meta").stride()

"""Which device to run on."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from skipscope.errors import InputError, ModelError, error_text

Device = str | torch.device
CPU = torch.device("cpu")


def resolve_device(choice: Device = "auto", model: object = None) -> torch.device:
    """The device that `choice` names, which must be present.

    "auto" is the accelerator that the model is already on, or else any accelerator, or else the CPU.
    """
    name = str(choice).strip().lower()
    if name == "cpu":
        return CPU
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if name == "auto":
        return accelerator_of(model) or accelerator or CPU
    present = [CPU]
    if accelerator:
        present += [torch.device(accelerator.type, each) for each in range(torch.accelerator.device_count())]
    kind, colon, index = name.partition(":")
    for device in present:
        if kind == device.type and (not colon or index == str(device.index or 0)):
            return device if colon else torch.device(kind)
    raise InputError(
        f"There is no device {str(choice)!r} here. Choose one of auto, {', '.join(map(str, present))}."
    )


def accelerator_of(model: object) -> torch.device | None:
    """The device of the first weight, if this is a module on an accelerator."""
    weight = next(model.parameters(), None) if isinstance(model, nn.Module) else None
    return None if weight is None or weight.is_cpu or weight.is_meta else weight.device


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """For statistics, since a caller's autocast would round their products to 2 or 3 digits."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def move(model: nn.Module, device: torch.device) -> nn.Module:
    """`model.to(device)`. If that fails, the model is put back on the device of its first weight."""
    original = accelerator_of(model) or CPU
    try:
        return model.to(device)
    except (RuntimeError, TypeError) as error:
        if not any(weight.is_meta for weight in model.parameters()):
            model.to(original)
        raise ModelError(
            f"The model cannot be moved to {device}: {error_text(error)}. Choose another device, such as cpu."
        ) from error

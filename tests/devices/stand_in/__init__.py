"""A stand-in accelerator called "sim", whose memory is the host's. Importing this changes PyTorch for good.

It keeps CUDA's rules:

- An operator refuses to mix its tensors with the CPU's, and `.numpy()` and a CPU generator are refused.
- An index out of range ends all later work on the device, until `reset`.
- Autocast follows CUDA's lists.
- A graph's capture refuses whatever waits for the device.
- Random numbers come from a generator of its own, and recurrent layers behave as cuDNN's.

Under `without_float64` it also refuses that type, as Apple's MPS does.
"""

import warnings
from functools import cache

import torch

from tests.devices.stand_in import autocast, operators, recurrence
from tests.devices.stand_in.backend import DEVICE, GENERATOR
from tests.devices.stand_in.memory import (
    live_memory,
    memory_cap,
    peak_memory,
    reset_peak_memory,
    without_float64,
)
from tests.devices.stand_in.stream import calls, capturing, counting, has_failed, reads, reset

__all__ = [
    "DEVICE",
    "GENERATOR",
    "calls",
    "capturing",
    "counting",
    "has_failed",
    "live_memory",
    "memory_cap",
    "offer",
    "peak_memory",
    "reads",
    "reset",
    "reset_peak_memory",
    "without_float64",
]

LIBRARY = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings(action="ignore"):
    for part in (operators, autocast, recurrence):
        part.register(LIBRARY)


@cache
def offer(namespace):
    """Let the operators of an extension that has been imported, such as torchvision, run on the device."""
    operators.register(library := torch.library.Library(namespace, "IMPL"))
    return library  # they last as long as it does

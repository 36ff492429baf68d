"""The conditions under which the watcher runs the user's model."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from typing import Any

import torch
from torch import nn

from skipscope._torch import DispatchMode
from skipscope.capture.modules import device_of
from skipscope.errors import ModelError
from skipscope.global_state import fork_rng, on_cpu, paused_gc


@contextmanager
def unnoticed(model: nn.Module, autocast: torch.dtype | None) -> Iterator[None]:
    """Whatever the model prints is dropped, and it may not talk to other processes."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    device = device_of(model) or torch.device("cpu")
    with (
        fork_rng(),
        on_cpu(),
        paused_gc(),
        warnings.catch_warnings(action="ignore"),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
        torch.autocast(device.type, autocast, enabled=autocast is not None, cache_enabled=False),
        torch.enable_grad(),
        _WithoutCollectives() if is_distributed else nullcontext(),
    ):
        yield


class _WithoutCollectives(DispatchMode):
    """Each process makes its own number of passes, so a collective would hang them all."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in getattr(func, "namespace", ""):
            raise ModelError("The model or its loss exchanges tensors with other processes.")
        return func(*args, **(kwargs or {}))

"""The conditions under which the watcher runs the user's model."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from typing import Any

import torch
from torch import nn

from skipscope._torch import DispatchMode
from skipscope.capture import preserved
from skipscope.capture.modules import device_of
from skipscope.capture.snapshot import Snapshot
from skipscope.errors import ModelError
from skipscope.global_state import fork_rng, on_cpu, paused_gc
from skipscope.watching.replay import Replay
from skipscope.watching.script_state import script_state_kept


@contextmanager
def unnoticed(replay: Replay, *, with_loss: bool = True, in_float16: bool = True) -> Iterator[None]:
    """Whatever the model prints is dropped, and it may not talk to other processes.

    The model's own state is for the caller to preserve. That of networks in the loss is preserved here.
    """
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    device, in_loss = device_of(replay.model) or torch.device("cpu"), replay.loss_modules if with_loss else []
    autocast = None if replay.autocast == torch.float16 and not in_float16 else replay.autocast
    with (
        fork_rng(),
        on_cpu(),
        paused_gc(),
        script_state_kept([replay.model, *in_loss]),
        Snapshot(replay.generators),
        preserved(nn.ModuleList(in_loss)) if in_loss else nullcontext(),
        _without_warnings(),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
        torch.autocast(device.type, autocast, enabled=autocast is not None, cache_enabled=False),
        torch.enable_grad(),
        _WithoutCollectives() if is_distributed else nullcontext(),
    ):
        yield


@contextmanager
def _without_warnings() -> Iterator[None]:
    """After `catch_warnings`, Python would show the script's own warnings once more."""
    filters: Any = warnings.filters
    filters.insert(0, ignore := ("ignore", None, Warning, None, 0))
    try:
        yield
    finally:
        filters.remove(ignore)


class _WithoutCollectives(DispatchMode):
    """Each process makes its own number of passes, so a collective would hang them all."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in getattr(func, "namespace", ""):
            raise ModelError("The model or its loss exchanges tensors with other processes.")
        return func(*args, **(kwargs or {}))

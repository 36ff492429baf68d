"""The state that all threads share: the random generators, and the lock that makes calls take turns."""

import gc
import os
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

import numpy as np
import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_LOCK = threading.RLock()


def _renew_lock() -> None:
    """A forked process has none of the other threads, so it would wait for ever for one of them."""
    global _LOCK
    _LOCK = threading.RLock()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_renew_lock)


def synchronized(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a function wait until no other thread is using a model or the generators through skipscope."""

    @wraps(function)
    def locked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with _LOCK:
            return function(*args, **kwargs)

    return locked


@contextmanager
def fork_rng(seed: int | None = None) -> Iterator[None]:
    """Restore the generators of Python, NumPy and PyTorch afterwards. Other threads' calls wait till then."""
    with _LOCK, torch.random.fork_rng(devices=_started_devices()):
        python, numpy = random.getstate(), np.random.get_state()
        try:
            if seed is not None:
                reseed(seed)
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


@contextmanager
def paused_gc() -> Iterator[None]:
    """A graph is thousands of new objects, and no garbage. Each full collection would cost several passes."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def reseed(seed: int) -> None:
    """Seed the global generators, from which dropout and the user's own code draw."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if _started_devices():
        torch.manual_seed(seed % 2**64)
    else:
        torch.default_generator.manual_seed(seed % 2**64)


def _started_devices() -> range:
    """Reading an accelerator's generator would start it, which takes seconds and some of its memory."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    started = accelerator and getattr(torch.get_device_module(accelerator), "is_initialized", lambda: True)()
    return range(torch.accelerator.device_count() if started else 0)

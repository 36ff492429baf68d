"""The state that all threads share: random generators, the default device, and the lock for taking turns."""

import gc
import os
import random
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_LOCK = threading.RLock()
_CALLERS_DEVICE: ContextVar[torch.device | None] = ContextVar("device", default=None)
_IS_SYNCHRONIZED = ContextVar("synchronized", default=False)
_OWN_GENERATOR: ContextVar[torch.Generator | None] = ContextVar("generator", default=None)


def _renew_lock() -> None:
    """A forked process has none of the other threads, so it would wait for ever for one of them."""
    global _LOCK
    _LOCK = threading.RLock()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_renew_lock)


def synchronized(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a function wait until no other thread is using a model or the generators through skipscope.

    It runs under `on_cpu`.
    """

    @wraps(function)
    def locked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        token = _IS_SYNCHRONIZED.set(True)
        try:
            with _LOCK, on_cpu():
                return function(*args, **kwargs)
        finally:
            _IS_SYNCHRONIZED.reset(token)

    return locked


is_synchronized = _IS_SYNCHRONIZED.get
"""Whether this thread is inside such a function, whose passes are skipscope's own."""


def isolated(work: Callable[[], Result], devices: Iterable[torch.device] = ()) -> Result:
    """Do some work beside the user's running code, without setting anything that it shares.

    The work gets a thread of its own, which this one waits for. So it is outside the user's autocast block,
    default device and modes, and their signal handlers do not run inside it. Its warnings are dropped, and it
    draws from `own_generator`: restoring a global generator would undo the draws of the user's other threads.
    On any of the `devices` that it uses, it follows the caller's stream.
    """
    streams = [torch.cuda.current_stream(each) for each in set(devices) if each.type == "cuda"]
    outcome: Future[Result] = Future()

    def run() -> None:
        _OWN_GENERATOR.set(torch.Generator().manual_seed(0))
        torch.autocast_increment_nesting()  # or leaving an autocast block would empty the user's cache
        try:
            for stream in streams:
                torch.cuda.set_stream(stream)
            with _without_warnings():
                outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="skipscope", daemon=False)  # an exit in its midst would abort
    thread.start()
    thread.join()
    return outcome.result()


@contextmanager
def set_to(variable: ContextVar[Result], value: Result) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def own_generator() -> torch.Generator | None:
    """Inside `isolated`, the generator that takes the place of the global ones."""
    return _OWN_GENERATOR.get()


def is_isolated() -> bool:
    return _OWN_GENERATOR.get() is not None


class _InIsolation:
    """Takes the place of the pattern in a filter of warnings."""

    def match(self, _: str) -> bool:
        return is_isolated()


@contextmanager
def _without_warnings() -> Iterator[None]:
    """`catch_warnings` would silence other threads too, and show their earlier warnings once more."""
    filters: Any = warnings.filters
    filters.insert(0, ignore := ("ignore", _InIsolation(), Warning, None, 0))
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(ignore)


@contextmanager
def on_cpu() -> Iterator[None]:
    """Make our own tensors on the CPU, whatever the default device is. See also `on_callers_device`."""
    default = torch.empty(0).device
    if default.type == "cpu":
        yield
        return
    token = _CALLERS_DEVICE.set(default)
    try:
        with torch.device("cpu"):
            yield
    finally:
        _CALLERS_DEVICE.reset(token)


def on_callers_device(weights: torch.device | None = None) -> AbstractContextManager[Any]:
    """For the user's code, which may rely on the default device that `on_cpu` has put aside.

    Where that code is a model's, the device of its `weights` takes the default's place.
    """
    default = _CALLERS_DEVICE.get()
    return nullcontext() if default is None else weights or default


@contextmanager
def fork_rng(seed: int | None = None) -> Iterator[None]:
    """Restore the generators of Python, NumPy and PyTorch afterwards. Other threads' calls wait till then."""
    with _LOCK:
        rewind = save_torch_rng() if is_isolated() else _save_every_rng()
        try:
            if seed is not None:
                reseed(seed)
            yield
        finally:
            rewind()


def _save_every_rng() -> Callable[[], None]:
    python, numpy, rewind_torch = random.getstate(), np.random.get_state(), save_torch_rng()

    def rewind() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        rewind_torch()

    return rewind


def save_torch_rng() -> Callable[[], object]:
    """A function that puts PyTorch's generators back as they are now, on the CPU and on accelerators."""
    if generator := own_generator():
        return partial(generator.set_state, generator.get_state())
    cpu, devices = torch.get_rng_state(), _started_devices()
    states = [torch.get_device_module(device).get_rng_state(device) for device in devices]

    def rewind() -> None:
        torch.set_rng_state(cpu)
        for device, state in zip(devices, states, strict=True):
            torch.get_device_module(device).set_rng_state(state, device)

    return rewind


@contextmanager
def paused_gc() -> Iterator[None]:
    """A graph is thousands of new objects, and no garbage. Each full collection would cost several passes."""
    enabled = gc.isenabled() and not is_isolated()
    if enabled:
        gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def reseed(seed: int) -> None:
    """Seed the global generators, from which dropout and the user's own code draw."""
    if generator := own_generator():
        generator.manual_seed(seed % 2**64)
        return
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if _started_devices():
        torch.manual_seed(seed % 2**64)
    else:
        torch.default_generator.manual_seed(seed % 2**64)


def _started_devices() -> list[torch.device]:
    """Reading an accelerator's generator would start it, which takes seconds and some of its memory."""
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if not (accelerator and getattr(torch.get_device_module(accelerator), "is_initialized", lambda: True)()):
        return []
    return [torch.device(accelerator.type, index) for index in range(torch.accelerator.device_count())]

"""Sees a loop's forward passes, backward passes and optimiser steps, in the thread that asks for it.

Modules are seen through a wrapper of `nn.Module.__call__`. A hook on a module would be saved and copied with
it, and a global hook would slow down every inner module, and is not given keyword arguments.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from skipscope._torch import is_transformed, skip_compiling
from skipscope.global_state import is_synchronized


class Listener(Protocol):
    """Only the outermost call of a module with parameters is told, and nothing inside a backward pass."""

    def before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...
    def after_call(self, result: Any) -> None: ...
    def scaled(self, scaler: GradScaler, loss: Any, result: Any) -> None: ...
    def before_backward(self, tensors: Any) -> None: ...
    def after_backward(self) -> None: ...
    def before_step(self, optimizer: Optimizer) -> None: ...
    def after_step(self, optimizer: Optimizer) -> None: ...
    def failed(self, error: Exception) -> None: ...


class Interception:
    """An error in the listener is passed to its `failed`, and it is told nothing more."""

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self._owner: tuple[int, int] | None = None
        self._busy = False
        self._tell = torch.compiler.disable(self._tell_now)

    @contextmanager
    def installed(self) -> Iterator[None]:
        def before_step(optimizer: Optimizer, *_: Any) -> None:
            self._tell("before_step", optimizer)

        def after_step(optimizer: Optimizer, *_: Any) -> None:
            self._tell("after_step", optimizer)

        with ExitStack() as stack:
            stack.enter_context(_replaced(nn.Module, "__call__", self._call))
            stack.enter_context(_replaced(Tensor, "backward", self._backward))
            stack.enter_context(_replaced(torch.autograd, "backward", self._backward))
            stack.enter_context(_replaced(GradScaler, "scale", self._scale))
            stack.enter_context(register_optimizer_step_pre_hook(before_step))
            stack.enter_context(register_optimizer_step_post_hook(after_step))
            self._owner = _thread()
            try:
                yield
            finally:
                self._owner = None

    @property
    def listens(self) -> bool:
        """False in a DataLoader's workers, under tracing or `vmap`, and in skipscope's own passes."""
        return not self._busy and self._owner == _thread() and not (is_synchronized() or is_transformed())

    def _tell_now(self, event: str, *arguments: Any) -> bool:
        """Whether the listener was told."""
        if not self.listens or (event == "before_call" and not _has_parameters(arguments[0])):
            return False
        self._busy = True
        try:
            getattr(self.listener, event)(*arguments)
        except Exception as error:
            self._owner = None
            self.listener.failed(error)
        finally:
            self._busy = False
        return True

    def _call(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if (
                torch.compiler.is_compiling()
                or self._busy
                or not self._tell("before_call", module, args, kwargs)
            ):
                return original(module, *args, **kwargs)
            self._busy, result = True, None
            try:
                result = original(module, *args, **kwargs)
            finally:
                self._busy = False
                self._tell("after_call", result)
            return result

        return call

    def _backward(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if self._busy or not self._tell("before_backward", tensors):
                return original(tensors, *args, **kwargs)
            self._busy = True
            try:
                original(tensors, *args, **kwargs)
            finally:
                self._busy = False
            self._tell("after_backward")
            return None

        return backward

    def _scale(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def scale(scaler: GradScaler, outputs: Any) -> Any:
            result = original(scaler, outputs)
            self._tell("scaled", scaler, outputs, result)
            return result

        return scale


@contextmanager
def _replaced(owner: Any, name: str, wrap: Callable[[Any], Callable[..., Any]]) -> Iterator[None]:
    """If someone has since wrapped the wrapper, it stays, and only passes calls on."""
    original = getattr(owner, name)
    wrapper = wraps(original)(wrap(original))
    skip_compiling(wrapper)
    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)


def _thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


def _has_parameters(module: nn.Module) -> bool:
    """Transforms and most losses are modules too."""
    return next(module.parameters(), None) is not None

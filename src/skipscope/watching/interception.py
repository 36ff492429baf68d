"""Sees a loop's forward passes, backward passes and optimiser steps, in the thread that asks for it.

Modules are seen through a wrapper of `nn.Module.__call__`. A hook on a module would be saved and copied with
it, and a global hook would slow down every inner module, and is not given keyword arguments.
"""

import operator
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from threading import get_ident
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from skipscope._utils._torch import compiler_entry_points, is_transformed, skip_compiling, unobserved
from skipscope._utils.global_state import is_synchronized
from skipscope.capture.compiled import CompiledGraph
from skipscope.capture.modules import parameters_of
from skipscope.errors import raise_if_from_signal
from skipscope.replay.pass_collector import PassCollector


class Listener(Protocol):
    """Only the outermost call of a module with parameters is told, and nothing inside a backward pass."""

    collector: PassCollector
    settled_optimizer: Callable[[], Optimizer | None]
    """One of whose steps only the end need be told."""

    @property
    def has_passes(self) -> bool:
        """Whether a backward pass has been told since the last step."""

    def discard_pass(self, *, is_in_call: bool) -> None: ...
    def before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...
    def after_call(self, args: tuple[Any, ...], result: Any) -> None: ...
    def scaled(self, loss: Any, result: Any) -> None: ...
    def scaler_updated(self) -> None: ...
    def before_backward(self, tensors: Any) -> None: ...
    def after_backward(self) -> None: ...
    def optimizer_built(self, optimizer: Optimizer) -> None: ...
    def before_step(self, optimizer: Optimizer) -> None: ...
    def after_step(self, optimizer: Optimizer) -> None: ...
    def unseen_step(self, source: object) -> None:
        """A step that is only counted: one after a fault, or a replay of a CUDA graph that holds one."""

    def step_captured(self) -> None: ...
    def failed(self, error: Exception) -> None: ...


class Interception:
    """An error in the listener is passed to its `failed`. From then on, it is only told to count steps."""

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self._owner: int | None = None
        self._busy = self._in_call = self._has_failed = self._has_captured_step = False
        self._capture_tests: dict[str, Callable[[], bool]] = {}
        self._compiled_frame: FrameType | None = None
        self._latest_model: Callable[[], nn.Module | None] = lambda: None
        self._drivers = weakref.WeakSet[nn.Module]()
        """Modules whose call holds a whole step. The models are those that they call."""
        self._has_inner_backward = False
        self._tell: Callable[..., bool] = self._tell_now
        """Inside compiled code it is `_tell_uncompiled`, which costs far more."""
        self._tell_uncompiled = torch.compiler.disable(self._tell_now)

    @contextmanager
    def installed(self) -> Iterator[None]:
        def before_step(optimizer: Optimizer, *_: Any) -> None:
            if is_dynamo_compiling() or optimizer is not self.listener.settled_optimizer():
                self._tell("before_step", optimizer)

        def after_step(optimizer: Optimizer, *_: Any) -> None:
            self._tell("after_step", optimizer)

        switch, compile_graph = compiler_entry_points()
        with ExitStack() as stack:
            stack.enter_context(_replaced(nn.Module, "__call__", self._call))
            stack.enter_context(_replaced(Tensor, "backward", self._backward))
            stack.enter_context(_replaced(torch.autograd, "backward", self._backward))
            stack.enter_context(_replaced(Optimizer, "__init__", self._build))
            stack.enter_context(_replaced(GradScaler, "scale", self._scale))
            stack.enter_context(_replaced(GradScaler, "update", self._update))
            stack.enter_context(_replaced(torch.cuda.CUDAGraph, "replay", self._replay))
            stack.enter_context(_replaced(*switch, self._switch_compiler))
            stack.enter_context(_replaced(*compile_graph, self._compile_graph))
            stack.enter_context(register_optimizer_step_pre_hook(before_step))
            stack.enter_context(register_optimizer_step_post_hook(after_step))
            _WATCHES.append(self)
            stack.callback(_WATCHES.remove, self)
            self._owner = get_ident()
            try:
                yield
            finally:
                self._owner = None

    def forget_thread(self) -> None:
        self._owner = None

    def listens(self) -> bool:
        """False in other threads and processes, under tracing or `vmap`, and in skipscope's own passes.

        Also while a CUDA graph is captured: nothing may be read then, and whatever we did would join it.
        """
        if (
            self._busy
            or self._has_failed
            or self._owner != get_ident()
            or is_synchronized()
            or is_transformed()
        ):
            return False
        return not (self._capture_tests and self._is_capturing())

    def _is_capturing(self) -> bool:
        return any(map(operator.call, self._capture_tests.values()))

    def _tell_now(self, event: str, *arguments: Any) -> bool:
        """Whether the listener was told."""
        if self._busy or self._owner != get_ident() or is_synchronized():
            return False
        self._busy = True
        try:
            with unobserved():
                if event == "before_call" and (is_transformed() or not self._is_model(arguments[0])):
                    return False
                if self._has_failed or (self._capture_tests and self._is_capturing()):
                    return self._only_count(event, arguments)
                if event == "before_step" and self._has_inner_backward:
                    self._find_driver()
                getattr(self.listener, event)(*arguments)
        except Exception as error:
            raise_if_from_signal(error)
            self._has_failed = True
            self.listener.failed(error)
            self._only_count(event, arguments)
        finally:
            self._busy = False
        return True

    def _only_count(self, event: str, arguments: Sequence[Any]) -> bool:
        if event == "after_step" and not self._has_failed:
            self._has_captured_step = True
            self.listener.step_captured()
        elif event in ("after_step", "unseen_step"):
            self.listener.unseen_step(*arguments)
        return False

    def _is_model(self, module: nn.Module) -> bool:
        """Transforms and most losses are modules too."""
        if self._latest_model() is not module:
            if (weight := next(parameters_of(module), None)) is None or module in self._drivers:
                return False
            self._latest_model = weakref.ref(module)
            self._expect_capture(weight.device.type)
        elif not self._capture_tests and torch.cuda.is_initialized():  # it may have been moved since
            self._expect_capture("cuda")
        return True

    def _expect_capture(self, kind: str) -> None:
        if test := getattr(getattr(torch, kind, None), "is_current_stream_capturing", None):
            self._capture_tests[kind] = test

    def _find_driver(self) -> None:
        """An optimiser is about to step on gradients from a backward pass inside a module's call."""
        self._has_inner_backward = False
        if (module := self._latest_model()) is not None and not self.listener.has_passes:
            self._drivers.add(module)
            self._latest_model, was_in_call, self._in_call = lambda: None, self._in_call, False
            self.listener.discard_pass(is_in_call=was_in_call)

    def _call(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or self._busy:
                return original(module, *args, **kwargs)
            if self._in_call:
                if self.listener.collector.inside is None or not self.listens():
                    return original(module, *args, **kwargs)
                self._inner_call("enter", module)
                result = None
                try:
                    result = original(module, *args, **kwargs)
                finally:
                    self._inner_call("leave", module, args, result)
                return result
            if is_compiling() or not self._tell("before_call", module, args, kwargs):
                return original(module, *args, **kwargs)
            self._in_call, result = True, None
            try:
                result = original(module, *args, **kwargs)
            finally:
                if self._in_call:  # unless it has turned out to be a driver
                    self._in_call = False
                    self._tell("after_call", args, result)
            return result

        return call

    def _inner_call(self, event: str, *arguments: Any) -> None:
        collector = self.listener.collector
        if recorder := collector.inside:
            was_wanted = recorder.is_wanted
            recorder.guarded(getattr(recorder, event), *arguments)
            if recorder.is_wanted != was_wanted:
                collector.update_modes()

    def _backward(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if self._in_call and not self._busy and self._owner == get_ident():
                self._has_inner_backward = True
            if self._busy or self._in_call or not self._tell("before_backward", tensors):
                return original(tensors, *args, **kwargs)
            self._busy = True
            try:
                original(tensors, *args, **kwargs)
            finally:
                self._busy = False
            self._tell("after_backward")
            return None

        return backward

    def _build(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def build(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            if not is_dynamo_compiling():
                self._tell("optimizer_built", optimizer)

        return build

    def _scale(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def scale(scaler: GradScaler, outputs: Any) -> Any:
            result = original(scaler, outputs)
            if result is not outputs:
                self._tell("scaled", outputs, result)
            return result

        return scale

    def _update(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def update(scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
            original(scaler, *args, **kwargs)
            if scaler.is_enabled():
                self._tell("scaler_updated")

        return update

    def _replay(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def replay(graph: Any) -> None:
            original(graph)
            if self._has_captured_step:
                self._tell("unseen_step", graph)

        return replay

    def _switch_compiler(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def switch(callback: Any) -> Any:
            if self._owner == get_ident():
                frame = sys._getframe(1)
                while frame.f_back and frame.f_code is switch.__code__:  # of another watch
                    frame = frame.f_back
                if frame is self._compiled_frame:
                    self._compiled_frame, self._tell = None, self._tell_now
                    self.listener.collector.pause(False)
                elif callback and self._compiled_frame is None and not frame.f_code.co_name.endswith("__"):
                    self._compiled_frame, self._tell = frame, self._tell_uncompiled
                    self.listener.collector.pause(True)
            return original(callback)

        return switch

    def _compile_graph(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def compile_graph(compiler: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
            graph = None
            if self._owner == get_ident() and not (compiler.export or getattr(compiler, "package", None)):
                with suppress(Exception):  # it then runs unseen
                    graph = CompiledGraph(module)
            compiled = original(compiler, module, *args, **kwargs)
            return _seen(graph, compiled) if graph else compiled

        return compile_graph

    def run_graph(self, graph: CompiledGraph, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        """A compiled function that has weights counts as a call of the model that holds them."""
        recorder, results = self.listener.collector.recorder, None
        with unobserved():
            model = None if self._in_call else recorder.names.owner(args)
        is_call = model is not None and self._tell_now("before_call", model, tuple(args), {})
        try:
            if recorder.recorder:
                recorder.begin_graph(graph, args)
            results = compiled(*args)
            if recorder.recorder:
                recorder.end_graph(args, results)
        finally:
            if is_call:
                self._tell_now("after_call", tuple(args), results)
        return results


_WATCHES: list[Interception] = []


def _forget_threads() -> None:
    """A forked process, such as a DataLoader's worker, runs in what was its parent's thread."""
    for each in _WATCHES:
        each.forget_thread()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_forget_threads)


def _seen(graph: CompiledGraph, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler keeps the result after the watch has ended, so that must hold nothing of the watch."""

    def run(*args: Any) -> Any:
        watch = next((each for each in reversed(_WATCHES) if each.listens()), None)
        return watch.run_graph(graph, compiled, args) if watch else compiled(*args)

    return run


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

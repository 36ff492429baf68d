"""Tells a listener of the calls, backward passes and optimiser steps that `Patches` sees in one thread."""

import operator
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from threading import get_ident
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from skipscope._utils._torch import is_transformed, unobserved
from skipscope._utils.global_state import is_synchronized
from skipscope.capture.compiled import CompiledGraph
from skipscope.capture.modules import parameters_of
from skipscope.errors import raise_if_from_signal
from skipscope.replay.pass_collector import PassCollector

_method = cache(operator.attrgetter)


class Listener(Protocol):
    """Only the outermost call of a module with parameters is told, and nothing inside a backward pass."""

    collector: PassCollector
    settled_optimizer: Callable[[], Optimizer | None]
    """One of whose steps only the end need be told."""

    @property
    def is_starting(self) -> bool:
        """Whether a run is in its first steps, or none has begun."""

    @property
    def has_runs(self) -> bool: ...

    @property
    def has_passes(self) -> bool:
        """Whether a backward pass has been told since the last step."""

    def discard_pass(self, *, is_in_call: bool) -> None: ...
    def before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether it counts as a call."""

    def after_call(self, args: tuple[Any, ...], result: Any) -> None: ...
    def scaled(self, loss: Any, result: Any) -> None: ...
    def unscaled(self) -> None: ...
    def scaler_updated(self) -> None: ...
    def clipped(self, weights: Sequence[Any], limit: Any, norm: Any) -> None: ...
    def gradient_taken(self, outputs: Any, inputs: Any) -> None: ...
    def before_direct_use(self, model: nn.Module) -> None: ...
    def before_backward(self, tensors: Any, gradient: Any) -> None: ...
    def before_grad(self, outputs: Any, gradient: Any, inputs: Any) -> bool:
        """Whether this call of `torch.autograd.grad` is a backward pass."""

    def after_backward(self, inputs: Any = (), gradients: Any = ()) -> None: ...
    def optimizer_built(self, optimizer: Optimizer) -> None: ...
    def before_step(self, optimizer: Optimizer) -> None: ...
    def after_step(self, optimizer: Optimizer) -> None: ...
    def unseen_step(self, source: object) -> None:
        """A step that is only counted: one after a fault, or a replay of a CUDA graph that holds one."""

    def catch_up(self) -> None: ...
    def step_captured(self) -> None: ...
    def failed(self, error: Exception) -> None: ...


class Interception:
    """An error in the listener is passed to its `failed`. From then on, it is only told to count steps."""

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self._owner: int | None = None
        self.is_busy = self.is_in_call = self._has_failed = self.has_captured_step = False
        self._capture_tests: dict[str, Callable[[], bool]] = {}
        self.compiled_frame: FrameType | None = None
        self._latest_model: Callable[[], nn.Module | None] = lambda: None
        self._drivers = weakref.WeakSet[nn.Module]()
        """Modules whose call holds a whole step. The models are those that they call."""
        self.has_inner_backward = False
        self.tell: Callable[..., bool] = self.tell_now
        """Inside compiled code it is `tell_uncompiled`, which costs far more."""
        self.tell_uncompiled = torch.compiler.disable(self.tell_now)

    @property
    def is_on(self) -> bool:
        return self._owner is not None

    def start(self) -> None:
        """In the thread that it is to follow."""
        self._owner = get_ident()

    def stop(self) -> None:
        """From any thread. Its own may still be busy with the latest event."""
        self._owner = None

    def listens(self) -> bool:
        """False in other threads and processes, under tracing or `vmap`, and in skipscope's own passes.

        Also while a CUDA graph is captured: nothing may be read then, and whatever we did would join it.
        """
        if (
            self.is_busy
            or self._has_failed
            or self._owner != get_ident()
            or is_synchronized()
            or is_transformed()
        ):
            return False
        return not (self._capture_tests and self._is_capturing())

    def _is_capturing(self) -> bool:
        return any(map(operator.call, self._capture_tests.values()))

    def tell_now(self, event: str, *arguments: Any) -> bool:
        """Whether the listener was told, and has not declined. The event may name a part of it, by a dot."""
        if self.is_busy or self._owner != get_ident() or is_synchronized():
            return False
        self.is_busy = True
        try:
            with unobserved():
                if event == "before_call" and (is_transformed() or not self._is_model(arguments[0])):
                    return False
                if self._has_failed or (self._capture_tests and self._is_capturing()):
                    return self._only_count(event, arguments)
                if event == "before_step" and self.has_inner_backward:
                    self._find_driver()
                return _method(event)(self.listener)(*arguments) is not False
        except Exception as error:
            raise_if_from_signal(error)
            self._has_failed = True
            self.listener.failed(error)
            self._only_count(event, arguments)
            return True
        finally:
            self.is_busy = False

    def _only_count(self, event: str, arguments: Sequence[Any]) -> bool:
        if event == "after_step" and not self._has_failed:
            self.has_captured_step = True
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
        self.has_inner_backward = False
        if (module := self._latest_model()) is not None and not self.listener.has_passes:
            self._drivers.add(module)
            self._latest_model, was_in_call, self.is_in_call = lambda: None, self.is_in_call, False
            self.listener.discard_pass(is_in_call=was_in_call)

    def inner_call(self, event: str, *arguments: Any) -> None:
        collector = self.listener.collector
        if recorder := collector.inside:
            was_wanted = recorder.is_wanted
            recorder.guarded(getattr(recorder, event), *arguments)
            if recorder.is_wanted != was_wanted:
                collector.update_modes()

    def run_graph(self, graph: CompiledGraph, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        """A compiled function that has weights counts as a call of the model that holds them."""
        recorder, results = self.listener.collector.recorder, None
        with unobserved():
            model = None if self.is_in_call else recorder.holders.owner(args)
        is_call = model is not None and self.tell_now("before_call", model, tuple(args), {})
        try:
            if recorder.recorder:
                recorder.begin_graph(graph, args)
            results = compiled(*args)
            if recorder.recorder:
                recorder.end_graph(args, results)
        finally:
            if is_call:
                self.tell_now("after_call", tuple(args), results)
        return results

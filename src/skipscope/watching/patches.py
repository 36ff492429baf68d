"""Wraps the functions of PyTorch that a loop calls, and passes each call to its thread's `Interception`.

Modules are seen through a wrapper of `nn.Module.__call__`. A hook on a module would be saved and copied with
it, and a global hook would slow down every inner module, and is not given keyword arguments.
"""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from skipscope._utils._torch import LoaderIterator, compiler_entry_points, norm_clipping, skip_compiling
from skipscope._utils.global_state import is_isolated, is_synchronized
from skipscope._utils.wrapping import wrapped
from skipscope.capture.compiled import CompiledGraph
from skipscope.watching.interception import Interception
from skipscope.watching.worker_draws import WorkerDraws

Function = Callable[..., Any]


class _Thread(threading.local):
    own: Interception | None = None


class Patches:
    def __init__(self, first: Interception, follow_thread: Callable[[], Interception | None]) -> None:
        """`first` is for the thread that installs them.

        `follow_thread` is called in a thread that it starts, once that builds an optimiser or passes
        backward.
        """
        self._first, self._follow_thread, self._here = first, follow_thread, _Thread()
        self._started = weakref.WeakSet[threading.Thread]()
        self._find_uncompiled = torch.compiler.disable(self._find)

    @contextmanager
    def installed(self) -> Iterator[None]:
        here = self._here

        def before_step(optimizer: Optimizer, *_: Any) -> None:
            is_compiled = is_dynamo_compiling()
            own = self._find_uncompiled() if is_compiled else here.own
            if own and (is_compiled or optimizer is not own.listener.settled_optimizer()):
                own.tell("before_step", optimizer)

        def after_step(optimizer: Optimizer, *_: Any) -> None:
            if own := self._find_uncompiled() if is_dynamo_compiling() else here.own:
                own.tell("after_step", optimizer)

        switch, compile_graph = compiler_entry_points()
        wrappers = [
            (nn.Module, "__call__", self._call),
            (Tensor, "backward", self._backward),
            (torch.autograd, "backward", self._backward),
            (torch.autograd, "grad", self._grad),
            (Optimizer, "__init__", self._build),
            (GradScaler, "scale", self._scale),
            (GradScaler, "unscale_", self._unscale),
            (GradScaler, "update", self._update),
            (*norm_clipping(), self._clip),
            (nn.Module, "load_state_dict", self._load),
            (nn.Module, "state_dict", self._save),
            (DataLoader, "__init__", self._build_loader),
            (DataLoader, "__iter__", self._begin_epoch),
            (LoaderIterator, "__next__", self._next_batch),
            (Optimizer, "load_state_dict", self._load_optimizer),
            (torch.cuda.CUDAGraph, "replay", self._replay),
            (threading.Thread, "start", self._start_thread),
            (*switch, self._switch_compiler),
            (*compile_graph, self._compile_graph),
        ]
        with ExitStack() as stack:
            for owner, name, wrap in wrappers:
                skip_compiling(stack.enter_context(wrapped(owner, name, wrap)))
            # Pickle wants the public name of that function to give the same object as its own.
            stack.enter_context(
                wrapped(nn.utils, "clip_grads_with_norm_", lambda _: getattr(*norm_clipping()))
            )
            stack.enter_context(register_optimizer_step_pre_hook(before_step))
            stack.enter_context(register_optimizer_step_post_hook(after_step))
            _WATCHES.append(self)
            stack.callback(_WATCHES.remove, self)
            here.own = self._first
            self._first.start()
            try:
                yield
            finally:
                self._first.stop()
                self._started.clear()

    @property
    def own(self) -> Interception | None:
        return self._here.own

    def forget_threads(self) -> None:
        own, self._here.own = self._here.own, None
        self._started.clear()
        if own:
            own.stop()
            own.listener.collector.stop()

    def _find(self, *, trains: bool = False) -> Interception | None:
        """That of this thread. One that `trains` gets one now, if it is ours to follow."""
        is_new = trains and self._here.own is None and (thread := threading.current_thread()) in self._started
        if is_new and not (is_isolated() or is_synchronized()):
            self._started.discard(thread)
            self._here.own = self._follow_thread()
        return self._here.own

    def _start_thread(self, original: Function) -> Function:
        def start(thread: threading.Thread) -> None:
            if self._first.is_on and (self._here.own or threading.current_thread() in self._started):
                with suppress(TypeError):  # a subclass may have no hash
                    self._started.add(thread)
            original(thread)

        return start

    def _call(self, original: Function) -> Function:
        here = self._here

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or (own := here.own) is None or own.is_busy:
                return original(module, *args, **kwargs)
            if own.is_in_call:
                if own.listener.collector.inside is None or not own.listens():
                    return original(module, *args, **kwargs)
                own.inner_call("enter", module)
                result = None
                try:
                    result = original(module, *args, **kwargs)
                finally:
                    own.inner_call("leave", module, args, result)
                return result
            if is_compiling() or not own.tell("before_call", module, args, kwargs):
                return original(module, *args, **kwargs)
            own.is_in_call, result = True, None
            try:
                result = original(module, *args, **kwargs)
            finally:
                if own.is_in_call:  # unless it has turned out to be a driver
                    own.is_in_call = False
                    own.tell("after_call", args, result)
            return result

        return call

    def _backward(self, original: Function) -> Function:
        here = self._here

        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            own = (None if is_dynamo_compiling() else here.own) or self._find_uncompiled(trains=True)
            if own is None or own.is_busy:
                return original(tensors, *args, **kwargs)
            gradient = args[0] if args else kwargs.get("gradient", kwargs.get("grad_tensors"))
            own.has_inner_backward |= own.is_in_call
            if own.is_in_call or not own.tell("before_backward", tensors, gradient):
                return original(tensors, *args, **kwargs)
            own.is_busy = True
            try:
                original(tensors, *args, **kwargs)
            finally:
                own.is_busy = False
            own.tell("after_backward")
            return None

        return backward

    def _grad(self, original: Function) -> Function:
        def grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            """A call that keeps the graph is a part of the loss, or only measures."""
            if is_dynamo_compiling():
                return original(outputs, inputs, *args, **kwargs)
            if (own := self._here.own) and not own.listener.has_runs:
                own.tell("gradient_taken", outputs, inputs)
            if any(args[1:3]) or any(map(kwargs.get, ("retain_graph", "create_graph"))):
                return original(outputs, inputs, *args, **kwargs)
            own = self._here.own or self._find_uncompiled(trains=True)
            if own is None or own.is_busy or own.is_in_call:
                return original(outputs, inputs, *args, **kwargs)
            inputs = tuple(inputs) if isinstance(inputs, Iterator) else inputs
            if not own.tell("before_grad", outputs, args[0] if args else kwargs.get("grad_outputs"), inputs):
                return original(outputs, inputs, *args, **kwargs)
            own.is_busy = True
            try:
                gradients = original(outputs, inputs, *args, **kwargs)
            finally:
                own.is_busy = False
            own.tell("after_backward", inputs, gradients)
            return gradients

        return grad

    def _build(self, original: Function) -> Function:
        def build(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            if not is_dynamo_compiling() and (own := self._find_uncompiled(trains=True)):
                own.tell("optimizer_built", optimizer)

        return build

    def _tell(self, event: str, *arguments: Any) -> None:
        if own := self._find_uncompiled() if is_dynamo_compiling() else self._here.own:
            own.tell(event, *arguments)

    def _scale(self, original: Function) -> Function:
        def scale(scaler: GradScaler, outputs: Any) -> Any:
            result = original(scaler, outputs)
            if result is not outputs:
                self._tell("scaled", outputs, result)
            return result

        return scale

    def _unscale(self, original: Function) -> Function:
        def unscale(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if not is_dynamo_compiling():
                self._tell("unscaled")

        return unscale

    def _clip(self, original: Function) -> Function:
        def clip(parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any) -> None:
            original(parameters, max_norm, total_norm, *args, **kwargs)
            if not is_dynamo_compiling() and (own := self._here.own) and own.listener.is_starting:
                own.tell("clipped", parameters if isinstance(parameters, list) else [], max_norm, total_norm)

        return clip

    def _load(self, original: Function) -> Function:
        def load(module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
            keys = original(module, state_dict, *args, **kwargs)
            if not is_dynamo_compiling():
                self._tell("surroundings.loaded", module, state_dict, keys)
            return keys

        return load

    def _load_optimizer(self, original: Function) -> Function:
        def load(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self._tell("surroundings.checkpoints.optimizer_loaded", optimizer)

        return load

    def _save(self, original: Function) -> Function:
        def save(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not (is_dynamo_compiling() or args or "destination" in kwargs):  # as an inner module is given
                self._tell("surroundings.saved", module)
            return original(module, *args, **kwargs)

        return save

    def _build_loader(self, original: Function) -> Function:
        def build(loader: DataLoader[Any], /, *args: Any, **kwargs: Any) -> None:
            original(loader, *args, **kwargs)
            self._tell("surroundings.loaders.built", loader)

        return build

    def _begin_epoch(self, original: Function) -> Function:
        def begin(loader: DataLoader[Any]) -> Any:
            if is_dynamo_compiling() or not ((own := self._here.own) and own.listens()):
                return original(loader)
            draws = WorkerDraws(loader.num_workers) if loader.num_workers > 0 else None
            with draws.installed() if draws else nullcontext():
                iterator = original(loader)
            own.tell("surroundings.began_epoch", loader, iterator, draws)
            return iterator

        return begin

    def _next_batch(self, original: Function) -> Function:
        def next_batch(iterator: LoaderIterator) -> Any:
            if is_dynamo_compiling() or (own := self._here.own) is None:
                return original(iterator)
            if own.listener.collector.comparison:
                own.tell("surroundings.asked_for_batch")
            batch = original(iterator)
            own.tell("surroundings.got_batch", iterator, batch)
            return batch

        return next_batch

    def _update(self, original: Function) -> Function:
        def update(scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
            original(scaler, *args, **kwargs)
            if scaler.is_enabled():
                self._tell("scaler_updated")

        return update

    def _replay(self, original: Function) -> Function:
        def replay(graph: Any) -> None:
            original(graph)
            if (own := self._here.own) and own.has_captured_step:
                own.tell("unseen_step", graph)

        return replay

    def _switch_compiler(self, original: Function) -> Function:
        def switch(callback: Any) -> Any:
            if (own := self._here.own) and own.is_on:
                frame = sys._getframe(1)
                while frame.f_back and frame.f_code is switch.__code__:  # of another watch
                    frame = frame.f_back
                if frame is own.compiled_frame:
                    own.compiled_frame, own.tell = None, own.tell_now
                    own.listener.collector.pause(False)
                elif callback and own.compiled_frame is None and not frame.f_code.co_name.endswith("__"):
                    own.compiled_frame, own.tell = frame, own.tell_uncompiled
                    own.listener.collector.pause(True)
            return original(callback)

        return switch

    def _compile_graph(self, original: Function) -> Function:
        def compile_graph(compiler: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
            graph, own = None, self._here.own
            if own and own.is_on and not (compiler.export or getattr(compiler, "package", None)):
                with suppress(Exception):  # it then runs unseen
                    graph = CompiledGraph(module)
            compiled = original(compiler, module, *args, **kwargs)
            return _seen(graph, compiled) if graph else compiled

        return compile_graph


_WATCHES: list[Patches] = []


def _forget_threads() -> None:
    """A forked process, such as a DataLoader's worker, runs in what was its parent's thread."""
    for each in _WATCHES:
        each.forget_threads()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_forget_threads)


def _seen(graph: CompiledGraph, compiled: Function) -> Function:
    """The compiler keeps the result after the watch has ended, so that must hold nothing of the watch."""

    def run(*args: Any) -> Any:
        own = next((each.own for each in reversed(_WATCHES) if each.own and each.own.listens()), None)
        return own.run_graph(graph, compiled, args) if own else compiled(*args)

    return run

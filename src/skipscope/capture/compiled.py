"""Records a compiled graph from the compiler's own copy of it.

A mode or a hook inside compiled code would change that code. So its operations are recorded by running the
captured graph on tensors of the meta device, which have shapes but no numbers.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.autograd.graph import saved_tensors_hooks

from skipscope._utils import _torch
from skipscope._utils.global_state import set_to
from skipscope._utils.user_code import is_users_file
from skipscope.capture.passive import PassiveRecorder
from skipscope.capture.portable import CASTS, is_pytorchs, widened
from skipscope.capture.source import line_at
from skipscope.capture.tracker import REPLAYED_LINE
from skipscope.graph import ModuleCall, Value
from skipscope.graph.nodes import Line, substitute

_META = torch.device("meta")
_ARITHMETIC = {"_operator", "operator", "builtins", "math"}
_VALUES = Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, tuple, list
_SYNTAX = {"getattr", "_modules", "_orig_mod", "_checkpoint_wrapped_module"}
"""Words in the expression that reaches a module, which are no part of its path."""


class _Frame(NamedTuple):
    """A call of a module, which is reached from one of the compiled function's variables."""

    call: str
    variable: str
    path: tuple[str, ...]


class _Step(NamedTuple):
    node: fx.Node
    target: Any
    args: Any
    kwargs: Any
    frames: tuple[_Frame, ...]
    gives_value: bool
    line: Line | None


class CompiledGraph:
    """Make it before the compiler rewrites the graph."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._steps = [_step_of(node, module) for node in module.graph.nodes]

    def record(self, recorder: PassiveRecorder, args: Sequence[Any]) -> list[Value | None]:
        """Add the operations of a call with these arguments. Returns the values of its results."""
        tracker, outer = recorder.tracker, recorder.tracker.call
        with _torch.unobserved():
            stand_ins = [_stand_in(recorder, each) for each in args]
        try:
            with (
                _torch.without_dispatch_modes(),
                _torch.only_function_modes(recorder),
                _META,
                saved_tensors_hooks(lambda saved: saved, lambda saved: saved),  # a checkpoint counts its own
                torch.set_grad_enabled(torch.is_grad_enabled()),
            ):
                results = self._run(recorder, stand_ins)
        finally:
            tracker.call = outer
        with _torch.unobserved():
            return [tracker.value(each) if isinstance(each, Tensor) else None for each in results]

    def _run(self, recorder: PassiveRecorder, args: Sequence[Any]) -> Any:
        inputs = (step.node for step in self._steps if step.node.op == "placeholder")
        known: dict[fx.Node, Any] = dict(zip(inputs, args, strict=True))
        roots, frames, result = self._roots(recorder, known), list[_Frame](), None
        for step in self._steps:
            if step.node.op == "placeholder":
                continue
            if step.node.op == "get_attr":
                with _torch.unobserved():
                    known[step.node] = _stand_in(recorder, step.target)
                continue
            while frames != list(step.frames[: len(frames)]):
                frames.pop()
                with _torch.unobserved():
                    recorder.end_call(recorder.tracker.call, result)
            for frame in step.frames[len(frames) :] if recorder.tracker.model else ():
                frames.append(frame)
                skipped, root = roots.get(frame.variable, (0, recorder.tracker.running[-1][0]))
                path = ".".join([root, *frame.path[skipped:]])
                recorder.tracker.call = ModuleCall(path, parent=recorder.tracker.call)
            given, keywords = fx.node.map_arg((step.args, step.kwargs), known.__getitem__)
            if step.node.op == "output":
                return given[0]
            with set_to(REPLAYED_LINE, step.line):
                known[step.node] = result = _result_of(step, recorder, _plain(given), _plain(keywords))
        return ()

    def _roots(self, recorder: PassiveRecorder, inputs: dict[fx.Node, Any]) -> dict[str, tuple[int, str]]:
        """For each variable, how many words of a frame's path to replace with what, as told by a weight."""
        roots: dict[str, tuple[int, str]] = {}
        for step in (each for each in self._steps if each.frames):
            _, variable, path = step.frames[-1]
            weights = (inputs.get(each) for each in step.args if isinstance(each, fx.Node))
            for weight in (each for each in weights if isinstance(each, Tensor) and variable not in roots):
                with _torch.unobserved():
                    name = recorder.tracker.value(weight).parameter
                words, owner = list(path), (name or "").split(".")[:-1]
                while words and owner[1:] and words[-1] == owner[-1]:
                    del words[-1], owner[-1]
                if name and (len(words) < len(path) or not path):
                    roots[variable] = len(words), ".".join(owner)
        return roots


def _step_of(node: fx.Node, module: fx.GraphModule) -> _Step:
    target: Any = node.target
    if node.op == "get_attr":
        target = getattr(module, target)
        target = CompiledGraph(target) if isinstance(target, fx.GraphModule) else target
    frames = []
    for call, (expression, _) in node.meta.get("nn_module_stack", {}).items():
        _, variable, *path = (each for each in re.findall(r"\w+", expression) if each not in _SYNTAX)
        frames.append(_Frame(call, variable, tuple(path)))
    gives_value = isinstance(node.meta.get("example_value"), _VALUES)
    stack = re.findall(r'File "(.+)", line (\d+)', node.stack_trace or "")
    line = next((line_at(file, int(number)) for file, number in reversed(stack) if is_users_file(file)), None)
    return _Step(node, target, node.args, node.kwargs, tuple(frames), gives_value, line)


def _result_of(step: _Step, recorder: PassiveRecorder, args: Any, kwargs: Any) -> Any:
    """Calls that only change PyTorch's state are left out, but for those that switch gradients."""
    name = step.target if step.node.op == "call_method" else getattr(step.target, "__name__", "")
    args, kwargs = substitute((args, kwargs), torch.dtype, widened)
    kwargs = {key: _META if key == "device" else each for key, each in kwargs.items()}
    if name == "_enter_autocast" and recorder.tracker.model and args[2]:
        recorder.tracker.model.autocast = step.args[1] or torch.bfloat16
    if step.node.op == "call_method":
        if name in CASTS:
            return args[0].to(widened(step.node.meta["example_value"].dtype))
        return getattr(args[0], name)(*args[1:], **kwargs) if isinstance(args[0], Tensor | tuple) else None
    if name == "tag_activation_checkpoint":
        return args[0]._run(recorder, args[1:])
    is_arithmetic = getattr(step.target, "__module__", None) in _ARITHMETIC
    if is_arithmetic or name == "_set_grad_enabled" or (step.gives_value and is_pytorchs(step.target)):
        return step.target(*args, **kwargs)
    if step.gives_value:
        raise NotImplementedError(f"The compiled graph calls {name}.")
    return None


def _plain(tree: Any) -> Any:
    """With ordinary lists and dicts, in place of the graph's immutable ones."""
    if isinstance(tree, dict):
        return {key: _plain(each) for key, each in tree.items()}
    if isinstance(tree, list) or type(tree) is tuple:
        return (list if isinstance(tree, list) else tuple)(map(_plain, tree))
    return tree


def _stand_in(recorder: PassiveRecorder, given: Any) -> Any:
    """A tensor on the meta device that holds the same value of the graph."""
    if not isinstance(given, Tensor):
        return given
    value = recorder.tracker.value(given)
    recorder.tracker.show_new()
    made = torch.empty_strided(given.shape, given.stride(), dtype=widened(given.dtype), device=_META)
    made = made.requires_grad_().clone() if given.requires_grad else made
    recorder.tracker.bind(made, value)
    return made

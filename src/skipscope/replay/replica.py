"""A model that runs recorded passes on the CPU, with copies of the weights, and none of the user's code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from skipscope._utils._torch import run_own_hooks
from skipscope.errors import CannotRunError
from skipscope.graph import ModuleCall, Node, Value
from skipscope.replay.program import operands
from skipscope.replay.recording import Parts
from skipscope.replay.replay import Replay


class ReplicaModule(nn.Module):
    """Stands for the user's module at the same path."""

    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self._run = lambda *args: run(*args)  # in a closure, where `preserved` looks for no state to save

    def __call__(self, *args: Any) -> Any:
        return run_own_hooks(self, *args)

    def forward(self, *args: Any) -> Any:
        return self._run(self.training, *args)


class _Calls:
    """A recorded model's operations, by the module call that ran them."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.steps: dict[ModuleCall | None, list[Node | ModuleCall]] = {None: []}
        """None stands for the model itself."""
        self.inputs: dict[ModuleCall, list[Value]] = {}
        self.first: dict[str, ModuleCall] = {}
        made_in: dict[Node | None, list[ModuleCall]] = {}
        for node in parts.model.nodes:
            chain = made_in[node] = self._chain(node.call)
            for outer, inner in zip([None, *chain], chain, strict=False):
                if inner not in self.steps:
                    self.steps[outer].append(inner)
                    self.steps[inner], self.inputs[inner] = [], []
                    self.first.setdefault(self.path(inner), inner)
            self.steps[chain[-1] if chain else None].append(node)
            for value in (each for each in operands(node) if each.varies):
                for call in chain:
                    if call not in made_in.get(value.node, ()) and value not in self.inputs[call]:
                        self.inputs[call].append(value)

    def path(self, call: ModuleCall) -> str:
        return self.parts.path(call.path) or ""

    def _chain(self, call: ModuleCall | None) -> list[ModuleCall]:
        """From the outermost module inside the model to this one."""
        return [*self._chain(call.parent), call] if call and self.path(call) else []


class Replica:
    """`model` takes the inputs of a recorded pass, and then that pass's number."""

    def __init__(self, passes: Sequence[Parts], registered: Callable[[Value], bool]) -> None:
        """A weight that belongs to no module becomes a parameter if it is `registered`."""
        self.passes = passes
        self.model = ReplicaModule(self._run_model)
        self.tensors: dict[Value, Tensor] = {}
        """For each constant, the tensor that stands for it."""
        self.named: dict[str, Tensor] = {}
        self.latest = 0
        """The number of the pass that was run last."""
        self._modules = {"": self.model}
        self._calls: dict[int, _Calls] = {}
        self._evaluation: _Calls | None = None
        self._running: list[tuple[_Calls, Replay, ModuleCall | None]] = []
        for parts in passes:
            self._add(parts, registered)

    def add_evaluation(self, parts: Parts) -> None:
        """From now on, eval mode runs this pass. Until then, it only switches off dropouts and statistics."""
        self._add(parts, lambda _: False)
        self._evaluation = _Calls(parts)

    @property
    def has_evaluation(self) -> bool:
        return self._evaluation is not None

    def _add(self, parts: Parts, registered: Callable[[Value], bool]) -> None:
        for call in {node.call for node in parts.model.nodes}:
            while call and (path := parts.path(call.path)):
                self._module(path)
                call = call.parent
        in_model = set(parts.model.constants)
        for value in (*parts.model.constants, *(parts.loss.constants if parts.loss else ())):
            name = parts.recording.names.get(value)
            if name in self.named:
                self.tensors[value] = self.named[name]
            elif value not in self.tensors and value.tensor is not None:
                path = parts.path(name) if name else None
                if not name and value in in_model and registered(value):
                    path = f"other_weights.{len(self.tensors)}"
                self.tensors[value] = self._register(value, value.tensor, path)
                self.named.update({name: self.tensors[value]} if name else {})
        vars(self.model)["constants"] = list(self.tensors.values())  # where `preserved` protects them

    def _register(self, value: Value, numbers: Tensor, path: str | None) -> Tensor:
        is_weight = bool(value.parameter) or value.requires_grad
        tensor = nn.Parameter(numbers, value.requires_grad) if is_weight else numbers.detach()
        if path:
            owner, _, name = path.rpartition(".")
            module = self._module(owner)
            setattr(module, name, tensor) if is_weight else module.register_buffer(name, tensor)
        return tensor

    def _module(self, path: str) -> ReplicaModule:
        if path not in self._modules:
            parent, _, name = path.rpartition(".")
            self._modules[path] = ReplicaModule(partial(self._run_module, path))
            self._module(parent).add_module(name, self._modules[path])
        return self._modules[path]

    def _start(self, training: bool) -> tuple[_Calls, Replay]:
        if self.latest not in self._calls:
            self._calls[self.latest] = _Calls(self.passes[self.latest])
        if self._evaluation and not training:
            return self._evaluation, Replay({}, self.tensors)
        replay = Replay({}, self.tensors, with_dropout=training, with_batch_statistics=training)
        return self._calls[self.latest], replay

    def _run_model(self, training: bool, *args: Any) -> Tensor | tuple[Tensor, ...]:
        *inputs, self.latest = args
        calls, replay = self._start(training)
        bind(replay, calls.parts.sources, inputs)
        self._run_steps(calls, replay, None)
        results = tuple(map(replay.operand, calls.parts.model.results))
        return results if results[1:] else results[0]

    def _run_module(self, path: str, training: bool, *inputs: Tensor) -> Any:
        """As a part of the model's pass, or else alone."""
        if self._running:
            calls, replay, call = self._running[-1]
        else:
            calls, replay = self._start(training)
            if (call := calls.first.get(path)) is None:
                raise CannotRunError(f"No pass of {path} was recorded in this mode.")
            bind(replay, calls.inputs[call], inputs)
        assert call
        self._run_steps(calls, replay, call)
        results = tuple(replay.known[each] for each in call.returned if each in replay.known)
        return results[0] if len(results) == 1 else results

    def _run_steps(self, calls: _Calls, replay: Replay, call: ModuleCall | None) -> None:
        for step in calls.steps[call]:
            if isinstance(step, Node):
                replay.step(step, calls.parts.model)
                continue
            self._running.append((calls, replay, step))
            try:
                self._modules[calls.path(step)](*map(replay.operand, calls.inputs[step]))
            finally:
                self._running.pop()


def bind(replay: Replay, values: Sequence[Value], tensors: Sequence[Tensor]) -> None:
    """Give a replay its inputs, which tell it the number of examples."""
    for value, tensor in zip(values, tensors, strict=True):
        replay.known[value] = tensor
        if replay.count is None and value.batch:
            replay.count = tensor.shape[value.batch.axis] * value.batch.count // value.shape[value.batch.axis]

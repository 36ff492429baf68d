"""One pass of the user's loop, cut into a model and a loss that can be run again."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from skipscope._torch import tree_map_only
from skipscope.capture.modules import unwrapped
from skipscope.capture.outputs import tensors_in
from skipscope.graph import Node, Value
from skipscope.graph.nodes import ancestors
from skipscope.graph.rerun import rerun
from skipscope.watching.tape import CALL, context_of, with_outputs


@dataclass
class Program:
    """Operations in the order in which they ran."""

    nodes: list[Node]
    results: list[Value]

    @classmethod
    def leading_to(cls, results: Iterable[Value], given: Container[Value] = ()) -> Program:
        results = list(results)
        values = ancestors(results, lambda value: value in given)
        nodes = {value.node for value in values if value.node and value not in given}
        return cls(sorted(map(with_outputs, nodes), key=lambda node: context_of(node).order), results)

    @property
    def calls(self) -> list[Node]:
        return [node for node in self.nodes if node.op == CALL]

    @property
    def inputs(self) -> list[Value]:
        """What it reads but does not make, by first use."""
        made = {value for node in self.nodes for value in node.outputs}
        read = [value for node in self.nodes for value in node.inputs] + self.results
        return [value for value in dict.fromkeys(read) if value not in made]

    @property
    def data(self) -> list[Value]:
        return [
            each for each in self.inputs if each.node is None and not isinstance(each.tensor, nn.Parameter)
        ]

    @property
    def generators(self) -> list[torch.Generator]:
        given = (each for node in self.nodes for each in (*node.args, *node.kwargs.values()))
        return [each for each in given if isinstance(each, torch.Generator)]

    @property
    def structure(self) -> tuple[object, ...]:
        """The same for passes that differ only in their numbers and shapes."""
        return len(self.data), *(node.func if node.op == CALL else node.op for node in self.nodes)

    def run(self, given: dict[Value, Tensor], device: torch.device) -> list[Tensor]:
        known = {value: value.tensor.to(device) for value in self.data if value.tensor is not None} | given
        for node in self.nodes:
            is_cast = context_of(node).autocast or not torch.is_autocast_enabled(device.type)
            with (
                nullcontext() if is_cast else torch.autocast(device.type, enabled=False),
                nullcontext() if node.grad_enabled else torch.no_grad(),
            ):
                if node.op == CALL:
                    args, kwargs = arguments_of(node, known)
                    result = unwrapped(module_of(node))(*args, **kwargs)
                    outputs = [tensor for _, tensor in tensors_in(result)]
                else:
                    outputs = rerun(node, known.get)
            known.update(zip(node.outputs, outputs, strict=False))
        return [known[value] for value in self.results]


@dataclass
class Recording:
    """The calls of models behind one backward pass and, if it could be followed, the way to the loss."""

    whole: Program
    has_loss: bool

    @classmethod
    def of(cls, loss: Value | None, calls: list[Node]) -> Recording | None:
        whole = Program.leading_to([loss] if loss else [])
        if whole.calls and not any(node.opaque or node.op == "grad" for node in whole.nodes):
            return cls(whole, has_loss=True)
        last = whole.calls[:1] or [with_outputs(each) for each in calls[-1:]]
        return cls(Program.leading_to(last[0].outputs), has_loss=False) if last and last[0].outputs else None

    @property
    def bytes(self) -> int:
        return sum(math.prod(value.shape) * value.dtype.itemsize for value in self.whole.data)

    def copy_data(self) -> None:
        """To the CPU, since the loop may reuse its tensors."""
        for value in self.whole.data:
            assert value.tensor is not None
            value.tensor = value.tensor.detach().to("cpu", copy=True)

    def cut(self, others: Container[int]) -> tuple[Program, Program | None]:
        """The model and the loss. Modules that are frozen, or trained by `others`, may lie in the loss."""
        own = [
            node
            for node in self.whole.calls
            if any(each.requires_grad and id(each) not in others for each in module_of(node).parameters())
        ]
        model = Program.leading_to(value for node in own or self.whole.calls for value in node.outputs)
        if not self.has_loss:
            return model, None
        made = {value for node in model.nodes for value in node.outputs if value.weighted}
        loss = Program.leading_to(self.whole.results, made)
        if len(model.nodes) > 1:
            model.results = [value for value in loss.inputs if value in made]
        return model, loss


def module_of(node: Node) -> nn.Module:
    assert isinstance(node.func, nn.Module)
    return node.func


def arguments_of(call: Node, known: dict[Value, Tensor]) -> Any:
    return tree_map_only(Value, lambda value: known.get(value, value.tensor), (call.args, call.kwargs))


def shapes_of(tensors: Sequence[Value] | Sequence[Tensor]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(each.shape) for each in tensors)

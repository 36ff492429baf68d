"""One recorded pass of the user's loop, and its parts: the model and the loss."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from skipscope.capture.modules import joined
from skipscope.capture.outputs import scored_by
from skipscope.capture.passive_tracker import ModelCall
from skipscope.capture.portable import hidden, widened
from skipscope.capture.rows import leading_to, name_rows
from skipscope.graph import Graph, Node, Value
from skipscope.graph.nodes import LOSS, ancestors, substitute
from skipscope.replay.program import Program, model_call, operands


@dataclass(eq=False)
class Recording:
    """Make it once its copies have been fetched."""

    whole: Program
    """Up to the loss if that could be followed, or else up to the model's results."""
    has_loss: bool
    names: Mapping[Value, str]
    """Those of the weights and the buffers, which start with the paths of their models' calls."""
    weights: Mapping[int, Value]
    """By the ids of the user's tensors."""
    titles: dict[str, str] = field(default_factory=dict)
    """What to call the model at each such path."""
    renamed: dict[str, str] = field(default_factory=dict)
    """The names of the weights that were first seen in a model which this pass does not call."""
    has_earlier_weights: bool = False
    """Its copies of the weights are those of the run's first pass, which was not recorded."""

    @classmethod
    def of(
        cls,
        loss: Value | None,
        calls: list[ModelCall],
        names: Mapping[Value, str],
        weights: Mapping[int, Value],
    ) -> Recording | None:
        whole = Program.leading_to([loss] if loss else [])
        unseen = (
            each for each in whole.nodes if each.func is hidden and each.module == LOSS and each.op != "grad"
        )
        if whole.calls and all(each.op == "unknown" and not each.outputs[0].requires_grad for each in unseen):
            return cls(whole, True, names, weights)
        signals = (
            call for call in (*whole.calls, *calls[::-1]) if any(each.signal for each in call.returned)
        )
        whole = Program.leading_to(next((call.returned for call in signals), []))
        return cls(whole, False, names, weights) if whole.calls else None

    @property
    def autocast(self) -> torch.dtype | None:
        return next((call.autocast for call in self.whole.calls if call.autocast), None)

    @property
    def bytes(self) -> int:
        kept = (each.tensor for each in self.whole.inputs if each not in self.names)
        return sum(each.nbytes for each in kept if each is not None and not each.is_sparse)

    @cached_property
    def structure(self) -> tuple[object, ...]:
        """The same for passes that call the same models, and make the same loss of their results."""
        outside = (node.op for node in self.whole.nodes if node.module == LOSS)
        return len(self.whole.data), *(call.path for call in self.whole.calls), *outside

    def cut(self, others: Container[int]) -> Parts:
        """Models that are frozen, or whose weights `others` train, may lie in the loss.

        A derivative that the loss takes is one of the model's results.
        """
        calls = self.whole.calls
        own = [call for call in calls if any(each not in others for each in call.weights)] or calls
        in_own = {call: model_call(call) in own for call in {node.call for node in self.whole.nodes}}
        is_own = {node: in_own[node.call] or node.op == "grad" for node in self.whole.nodes}
        read = (each for node in self.whole.nodes if not is_own[node] for each in operands(node))
        passed = [each for each in (*read, *self.whole.results) if each.node and is_own.get(each.node)]
        returned = [each for call in own for each in call.returned if each.node]
        model = Program.leading_to([*returned, *passed, *(each for call in own for each in call.writes)])
        made = {each for node in model.nodes for each in node.outputs if each.weighted} | {*returned, *passed}
        loss = Program.leading_to(self.whole.results, made) if self.has_loss else None
        read_by_loss = [each for each in loss.inputs if each in made] if loss else []
        is_whole = len(model.calls) == 1 or not read_by_loss
        results = list(dict.fromkeys([*returned * is_whole, *read_by_loss]))
        if is_whole:  # the output comes first, and is no cost of the actions that it has drawn
            results.sort(key=lambda each: not each.requires_grad)
        else:  # nor is it that of a target network
            trained = ancestors(self.whole.results, lambda each: not each.requires_grad)
            results.sort(key=lambda each: not (each.requires_grad and each in trained))
        model = Program(model.nodes, results)
        parts = Parts(self, model, loss)
        if self.autocast:
            parts.widen()
        return parts


@dataclass(eq=False)
class Parts:
    recording: Recording
    model: Program
    loss: Program | None

    @property
    def nodes(self) -> list[Node]:
        return list(dict.fromkeys([*self.model.nodes, *(self.loss.nodes if self.loss else ())]))

    @property
    def count(self) -> int:
        return self.model.calls[0].count

    @cached_property
    def prefixes(self) -> dict[str, str]:
        """For the path of each call, the start of its modules' paths in a report."""
        paths = list(dict.fromkeys(call.path for call in self.model.calls))
        return {path: self.recording.titles[path] if paths[1:] else "" for path in paths}

    @property
    def weight_names(self) -> dict[int, str]:
        """By the ids of the user's weights."""
        names = self.recording.names
        paths = ((key, self.path(names.get(value, ""))) for key, value in self.recording.weights.items())
        return {key: path for key, path in paths if path}

    def path(self, recorded: str) -> str | None:
        """Of a module or a weight. None for one in the loss."""
        root, _, rest = self.recording.renamed.get(recorded, recorded).partition(".")
        return joined(self.prefixes[root], rest).rstrip(".") if root in self.prefixes else None

    @cached_property
    def sources(self) -> list[Value]:
        """The model's inputs. The main one comes first: the first layer on the way to the output reads it."""
        nodes = Program.leading_to(self.model.results[:1]).nodes
        first = next((node for node in nodes if node.outputs[0].weighted), None)
        main = sorted(
            Program.leading_to(first.inputs if first else []).data, key=lambda each: not each.signal
        )
        return sorted(self.model.data, key=lambda each: (not each.shape, each not in main[:1]))

    def widen(self) -> None:
        """A pass under autocast is run again in float32, which any CPU is fast at."""
        for node in self.nodes:
            node.args, node.kwargs = substitute((node.args, node.kwargs), torch.dtype, widened)
            if node.op in ("half", "bfloat16"):
                node.op = "float"
            for value in (*operands(node), *node.outputs):
                value.dtype, value.tensor = widened(value.dtype), widened(value.tensor)

    def graph(self, tensors: Mapping[Value, Tensor] | None = None) -> tuple[Graph, dict[Value, Value]]:
        """A copy of the pass with a report's names, and each value's copy. Some may get other tensors."""
        copies: dict[Value, Value] = {}

        def copy(value: Value, node: Node | None = None) -> Value:
            if value not in copies:
                name = value.parameter and self.path(value.parameter)
                tensor = (tensors or {}).get(value, value.tensor)
                parameters = frozenset(filter(None, map(self.path, value.parameters)))
                copies[value] = replace(
                    value, node=node, users=[], tensor=tensor, parameter=name, parameters=parameters
                )
            return copies[value]

        nodes, in_model = [], set(self.model.nodes)
        for node in self.nodes:
            args, kwargs = substitute((node.args, node.kwargs), Value, copy)
            module = (self.path(node.module) or "") if node in in_model else LOSS
            made = replace(node, args=args, kwargs=kwargs, inputs=list(map(copy, node.inputs)), module=module)
            made.overwrites, made.block = node.overwrites and copy(node.overwrites), ""
            made.outputs = [copy(each, made) for each in node.outputs]
            nodes.append(made)
        returned = [copy(each) for each in self.model.results if each.signal] or [copy(self.model.results[0])]
        output = scored_by(returned[0]) if not returned[0].shape else returned[0]
        if not (output.signal and output.node):  # no input goes through a layer, as in a matrix factorisation
            output = returned[0]
            output.signal = True
        rows = leading_to(output, nodes)
        name_rows(rows)
        sources = list(map(copy, self.sources or self.model.constants[:1]))
        graph = Graph(rows, output, "output", self.count, sources, recorded=nodes)
        graph.returned = tuple(returned)
        if self.loss:
            graph.loss_values = tuple(map(copy, self.loss.results))
            graph.targets = tuple(map(copy, self.loss.data))
            graph.has_gradient = graph.loss_values[0].requires_grad
        return graph, copies

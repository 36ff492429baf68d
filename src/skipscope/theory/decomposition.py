"""Runs a user's rule, in which any operator that has a rule may be called on a `Signal`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from skipscope.capture.axes import follow
from skipscope.errors import UnsupportedError
from skipscope.graph import Node, Value, ops
from skipscope.graph.nodes import substitute
from skipscope.graph.rerun import arguments, outputs_of, rerun
from skipscope.theory.attention_scores import AttentionScores
from skipscope.theory.registry import RuleCall
from skipscope.theory.signal import Signal


class Decomposition(TorchFunctionMode):
    """Makes a node of each operator that a rule calls, and has `apply` give its result."""

    def __init__(self, call: RuleCall, apply: Callable[[RuleCall], list[Any]]) -> None:
        super().__init__()
        self.call, self.apply = call, apply
        self.operands = dict(call.operands)
        self.values = {id(operand): value for value, operand in call.operands.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, op = kwargs or {}, ops.op_name(func)
        if not any(issubclass(cls, Signal | AttentionScores) for cls in types):
            return self._on_constants(func, args, kwargs)
        inputs: list[Value] = []

        def note(operand: Signal | AttentionScores | Tensor) -> Value:
            inputs.append(self._value(operand))
            return inputs[-1]

        noted_args, noted_kwargs = substitute((args, kwargs), Signal | AttentionScores | Tensor, note)
        node = Node(op, func, noted_args, noted_kwargs, inputs)
        if op in ops.QUERIES:
            meta_args, meta_kwargs = arguments(node, _on_meta_device)
            return func(*meta_args, **meta_kwargs)
        if op == self.call.node.op:
            raise UnsupportedError("its rule calls the operator itself. For an elementwise one, use apply")
        for tensor in rerun(node, _on_meta_device):
            shape = tuple(tensor.shape)
            value = Value(shape, tensor.dtype, node, varies=True, weighted=True, signal=True)
            value.batch = follow(node, shape, self.call.batch.count)
            node.outputs.append(value)
        inner = RuleCall(node, self.call.context, {value: self.operands[value] for value in inputs})
        results = self.apply(inner)
        self.call.exact &= inner.exact
        self.call.warning = self.call.warning or inner.warning
        for value, result in zip(node.outputs, results, strict=True):
            self._bind(result, value)
        return tuple(results) if len(results) > 1 else results[0]

    def _on_constants(self, func: Any, args: Any, kwargs: Any) -> Any:
        """What is made from a parameter, such as its transpose, counts in the NTK as the parameter does."""
        result, context = func(*args, **kwargs), self.call.context
        if args and isinstance(args[0], Tensor) and ops.op_name(func) in ops.MOVES:
            for tensor in outputs_of("", args, result):
                context.view_of(args[0], tensor)
        return result

    def _value(self, operand: Signal | AttentionScores | Tensor) -> Value:
        if id(operand) not in self.values:
            value = Value(tuple(operand.shape), self.call.node.outputs[0].dtype)
            if isinstance(operand, Tensor):
                value.dtype, value.tensor = operand.dtype, operand
            else:
                value.varies = value.weighted = value.signal = True
                value.batch = (operand if isinstance(operand, Signal) else operand.query).layout.batch
            self._bind(operand, value)
        return self.values[id(operand)]

    def _bind(self, operand: Any, value: Value) -> None:
        self.values[id(operand)], self.operands[value] = value, operand


def _on_meta_device(value: Value) -> Tensor:
    return torch.empty(value.shape, dtype=value.dtype, device="meta")

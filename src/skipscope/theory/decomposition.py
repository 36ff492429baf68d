"""Runs a user's rule, in which any operator that has a rule may be called on a `Signal`."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from skipscope._utils._torch import tree_leaves
from skipscope.capture.axes import follow
from skipscope.capture.calls import overloaded, written
from skipscope.errors import UnsupportedError
from skipscope.graph import Node, Value, ops
from skipscope.graph.layers import weight_layer
from skipscope.graph.nodes import substitute
from skipscope.graph.rerun import arguments, outputs_of
from skipscope.theory.attention_scores import AttentionScores
from skipscope.theory.registry import RuleCall
from skipscope.theory.signal import Signal

_Symbolic = Signal | AttentionScores


class Decomposition(TorchFunctionMode):
    """Makes a node of each operator that a rule calls, and has `apply` give its result."""

    def __init__(self, call: RuleCall, apply: Callable[[RuleCall], list[Any]]) -> None:
        super().__init__()
        self.call, self.apply = call, apply
        self.operands = dict(call.operands)
        self.values = {id(operand): value for value, operand in call.operands.items()}
        self.entries_used: Counter[Value] = Counter()
        """For each weight matrix of the operation, how many entries the rule's layers have read."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, op = kwargs or {}, ops.op_name(func)
        read = tree_leaves(args[:1] if op in ops.READS_FIRST else (args, kwargs))
        read = [] if op in ops.QUERIES or op in ops.READS_NOTHING else read
        if not any(isinstance(each, _Symbolic) for each in read):
            args, kwargs = substitute((args, kwargs), _Symbolic, lambda each: _empty(self._value(each)))
            result = func(*args, **kwargs)
            for tensor in outputs_of(op, args, result):
                self.call.context.derived(tensor, *read)
            return result
        inputs = [self._value(each) for each in read if isinstance(each, _Symbolic | Tensor)]
        noted_args, noted_kwargs = substitute((args, kwargs), _Symbolic | Tensor, self._value)
        return self._run(Node(op, func, noted_args, noted_kwargs, inputs))

    def _run(self, node: Node) -> Any:
        # The operator gives its results' shapes on empty tensors. A copy may be to the CPU, so needs memory.
        args, kwargs = arguments(node, partial(_empty, device="cpu" if node.op in ops.COPIES else "meta"))
        node.op = overloaded(node.op, args, kwargs)
        if (target := written(node.func, args, kwargs)) is not None:
            # At a TypeError, Python runs `tensor += signal` as `tensor = tensor + signal`.
            error = (
                TypeError if args and target is args[0] and not node.inputs[0].varies else UnsupportedError
            )
            raise error(f"its rule calls {node.op} in place. Use the form that returns a new signal")
        if node.op == self.call.node.op:
            raise UnsupportedError("its rule calls the operator itself. For an elementwise one, use apply")
        returned = node.func(*args, **kwargs)
        for tensor in outputs_of(node.op, args, returned):
            shape = tuple(tensor.shape)
            value = Value(shape, tensor.dtype, node, varies=True, weighted=True, signal=True)
            value.batch = follow(node, shape, self.call.batch.count)
            node.outputs.append(value)
        inner = RuleCall(node, self.call.context, {value: self.operands[value] for value in node.inputs})
        results = self.apply(inner)
        if node.op in ops.COPIES and node.inputs[0].dtype == torch.bool:
            results = [results[0].apply(torch.clone)]  # the operand is still a mask, and the result is not
        self.call.exact &= inner.exact
        self.call.warning = self.call.warning or inner.warning
        self._check_reuse(node)
        for value, result in zip(node.outputs, results, strict=False):
            self._bind(result, value)
        if isinstance(returned, Tensor):
            return results[0]
        return type(returned)([*results, None][: len(returned)])  # a maximum's rule gives no indices

    def _check_reuse(self, node: Node) -> None:
        """Layers may each take a part of a matrix. If they read more entries than it has, they share some."""
        if (layer := weight_layer(node)) is None:
            return
        context = self.call.context
        for source in context.parameters.get(self.operands[layer.weight], ()):
            self.entries_used[source] += min(prod(source.shape), prod(layer.weight.shape))
            if len(source.shape) > 1 and self.entries_used[source] > prod(source.shape):
                self.call.warning = "its rule uses the same weights in more than one layer"
                if context.tangents != "backward":  # a kernel has no notes to hold the warning
                    raise UnsupportedError(self.call.warning)

    def _value(self, operand: _Symbolic | Tensor) -> Value:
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


def _empty(value: Value, device: str = "cpu") -> Tensor:
    return torch.empty(value.shape, dtype=value.dtype, device=device)

"""At an operator with no rule, `predict` carries on from the moments of its real outputs."""

from dataclasses import replace
from math import inf

import torch
from torch import Tensor

from skipscope.capture import LazyTensor
from skipscope.errors import UnsupportedError
from skipscope.graph import BatchAxis, Graph, Node, Value
from skipscope.theory import constants
from skipscope.theory.field import Field
from skipscope.theory.layout import Layout, Shape, usual_unit_axes
from skipscope.theory.propagate import State, real_outputs
from skipscope.theory.registry import Call
from skipscope.theory.rows import log_rms
from skipscope.theory.signal import Signal
from skipscope.theory.tangent import Link, derive


class Fallback:
    """Runs the recorded graph again, only as far as it is asked to."""

    def __init__(self, graph: Graph):
        self._pending = (node for node in graph.nodes if node.outputs[0].weighted)
        self._held: dict[Value, Tensor] = {}

    def __call__(self, call: Call) -> list[State]:
        outputs = zip(call.node.outputs, self._real_outputs(call.node), strict=False)
        return [_state(value, tensor, call) for value, tensor in outputs]

    def _real_outputs(self, wanted: Node) -> list[Tensor]:
        for node in self._pending:
            if any(isinstance(value.tensor, LazyTensor) for value in node.inputs):
                raise UnsupportedError(
                    f"Theory has no rule for {wanted.op} in {wanted.module or 'the model'}, and without "
                    "weights it cannot be measured either. Pass the built model, or register a rule with "
                    "skipscope.rule."
                )
            try:
                tensors = real_outputs(node, self._held)
            except RuntimeError as error:  # such as a derivative that the forward pass takes
                raise UnsupportedError(
                    f"Theory has no rule for {wanted.op} in {wanted.module or 'the model'}, and cannot run "
                    f"{node.op} again to measure it ({error}). Use measure or diagnose."
                ) from error
            self._held.update(zip(node.outputs, tensors, strict=False))
            for value in node.inputs:
                if value.users[-1] is node:
                    self._held.pop(value, None)
            if node is wanted:
                return tensors
        raise AssertionError("nodes are asked for in order")


def _state(value: Value, tensor: Tensor, call: Call) -> State:
    if not (value.signal and value.batch and len(value.shape) > 1 and tensor.isfinite().all()):
        return tensor
    signals = [operand for operand in call.operands.values() if isinstance(operand, Signal)]
    units = _unit_axes(value.shape, value.batch, signals)
    layout = Layout.regular(value.shape, value.batch, units, call.plan.places)
    field = constants.per_site(tensor, layout, call.plan)
    links = [_link(_known_field(signal), field) for signal in signals]
    return Signal(layout, call.plan, replace(field, tangent=derive(field.shape, *links)))


def _known_field(signal: Signal) -> Field:
    """For a function that cannot be integrated, the field of its argument."""
    try:
        return signal.field
    except UnsupportedError:
        return signal.chain[0].field


def _unit_axes(shape: Shape, batch: BatchAxis, operands: list[Signal]) -> Shape:
    for operand in operands:
        axes = operand.layout.unit_axes
        if axes and len(operand.shape) == len(shape) and batch.axis not in axes:
            return axes
    return usual_unit_axes(shape, batch)


def _link(operand: Field, result: Field) -> Link:
    """Sends the gradient back scaled as the signal was, and shared equally between sites."""
    before, after = (log_rms(field.power, field.log_scale) for field in (operand, result))
    kinds, sites, _ = operand.shape

    def spread(matrix: Tensor, transpose: bool) -> Tensor:
        share = matrix.diagonal(dim1=1, dim2=2).sum() / (kinds * sites)
        return share * torch.eye(sites, dtype=torch.float64).expand(kinds, -1, -1)

    return operand.tangent, spread, 2 * (after - before) if before > -inf else 0

"""At an operator with no rule, `predict` continues from the moments of its real outputs."""

from dataclasses import replace
from math import inf

import torch
from torch import Tensor

from skipscope.capture import LazyTensor
from skipscope.capture.rows import MOST_SCORE_STEPS
from skipscope.errors import UnsupportedError
from skipscope.graph import BatchAxis, Graph, Node, Value, ops
from skipscope.theory import constants
from skipscope.theory.attention_scores import AttentionScores
from skipscope.theory.lineage import Lineage
from skipscope.theory.propagate import (
    AbstractValue,
    makes_features,
    op_in_module,
    real_outputs,
    release_inputs,
)
from skipscope.theory.registry import ACTIVATIONS, ARITHMETIC, RuleCall
from skipscope.theory.row_statistics import log_rms
from skipscope.theory.signal import Signal
from skipscope.theory.signal_layout import Shape, usual_unit_axes
from skipscope.theory.state import GaussianState
from skipscope.theory.tangent import Link, derive

_FEWEST_UNITS = 16
_MOST_SKEWNESS, _MOST_EXCESS_KURTOSIS = 0.5, 1.0
_MOST_CLIPPED = 0.02  # of the units. That hardly changes the skewness, but an exponential reads the tail
_MOST_CORRELATION = 0.25  # between neighbouring units
_SAMPLED_POINTS = 256


class Fallback:
    """Runs the recorded graph again, only as far as it is asked to."""

    def __init__(self, graph: Graph):
        self._pending = (node for node in graph.nodes if node.outputs[0].weighted)
        self._held: dict[Value, Tensor] = {}
        self._scores: set[Value] = set()
        """Measured attention scores. They are no wide layer, so theory resumes only once they are applied."""
        self._narrow: set[Value] = set()
        """Measured signals with too few units to stand for a distribution."""
        self._non_gaussian: set[Value] = set()
        """Measured signals whose mean and covariance do not determine those of an activation."""
        self._smooth: set[Value] = set()
        """Measured signals whose neighbouring units are alike, so that pooling does not average them out."""

    def __call__(self, call: RuleCall) -> list[AbstractValue]:
        node = call.node
        outputs = zip(node.outputs, self._real_outputs(node), strict=False)
        scores = [
            value
            for value, held in call.operands.items()
            if isinstance(held, AttentionScores) or value in self._scores
        ]
        applied = node.op in ops.PRODUCTS and any(
            value.signal and value not in scores for value in node.inputs
        )
        if scores and not applied and _before_product(node):
            self._scores.update(node.outputs)
        return [self._measure(value, tensor, call) for value, tensor in outputs]

    def _measure(self, value: Value, tensor: Tensor, call: RuleCall) -> AbstractValue:
        result = _measured_value(value, tensor, call)
        if not isinstance(result, Signal):
            return result
        if result.layout.unit.numel() < _FEWEST_UNITS:
            self._narrow.add(value)
            return result
        units = _standardised_units(tensor, result.layout.unit_axes)
        if not _is_gaussian(units):
            self._non_gaussian.add(value)
        if (units[:, 1:] * units[:, :-1]).nanmean() > _MOST_CORRELATION:
            self._smooth.add(value)
        return result

    def require_resumed(self, node: Node) -> None:
        if not self._scores.isdisjoint(node.inputs):
            raise UnsupportedError("it continues from attention scores that were measured")
        signals = {value for value in node.inputs if value.varies}
        if not signals or makes_features(node):
            return
        if signals <= self._narrow:
            raise UnsupportedError("it continues from a measured signal that has very few units")
        if node.op in ops.MOVES or (node.op in ARITHMETIC and len(signals) == 1):
            for values in (self._non_gaussian, self._smooth):
                if signals <= values:
                    values.update(node.outputs)
        elif signals <= self._non_gaussian and node.op in ACTIVATIONS:
            raise UnsupportedError("it is a function of a measured signal that is far from Gaussian")
        elif signals <= self._smooth and "pool" in node.op:
            raise UnsupportedError("it pools a measured signal whose units are not independent")

    def _real_outputs(self, wanted: Node) -> list[Tensor]:
        no_rule = f"Theory has no rule for {op_in_module(wanted)}"
        for node in self._pending:
            if any(isinstance(value.tensor, LazyTensor) for value in node.inputs):
                raise UnsupportedError(
                    f"{no_rule}, and without weights it cannot be measured either. Pass the built model, "
                    "or register a rule with skipscope.rule."
                )
            try:
                tensors = real_outputs(node, self._held)
            except RuntimeError as error:  # such as a derivative that the forward pass takes
                raise UnsupportedError(
                    f"{no_rule}, and cannot run {node.op} again to measure it ({error}). "
                    "Use measure or diagnose."
                ) from error
            self._held.update(zip(node.outputs, tensors, strict=False))
            release_inputs(node, self._held)
            if node is wanted:
                return tensors
        raise AssertionError("nodes are asked for in order")


def _standardised_units(tensor: Tensor, unit_axes: Shape) -> Tensor:
    """(points, units) at a sample of points, each with mean 0 and variance 1. A constant point holds NaN."""
    last = tuple(range(-len(unit_axes), 0))
    units = tensor.detach().movedim(unit_axes, last).flatten(last[0]).flatten(0, -2)
    units = constants.numbers(units[:: 1 + len(units) // _SAMPLED_POINTS])
    var, mean = torch.var_mean(units, 1, correction=0, keepdim=True)
    return (units - mean) / var.sqrt()


def _is_gaussian(units: Tensor) -> bool:
    """Whether standardised units have about a Gaussian's skewness and kurtosis, and are not clipped."""
    at_bounds = sum(int(units.eq(bound).sum()) for bound in units.aminmax(dim=1, keepdim=True))
    if at_bounds - 2 * len(units) > _MOST_CLIPPED * units.numel():
        return False
    skewness, kurtosis = (float(units.pow(order).nanmean()) for order in (3, 4))
    return not (abs(skewness) > _MOST_SKEWNESS or abs(kurtosis - 3) > _MOST_EXCESS_KURTOSIS)


def _before_product(node: Node) -> bool:
    """Whether a product with another signal follows, as it does within attention."""
    reached = {node}
    for _ in range(MOST_SCORE_STEPS):
        reached = {user for each in reached for value in each.outputs for user in value.users}
        if any(
            user.op in ops.PRODUCTS and sum(value.signal for value in user.inputs) > 1 for user in reached
        ):
            return True
        reached = {user for user in reached if not user.trunk}
    return False


def _measured_value(value: Value, tensor: Tensor, call: RuleCall) -> AbstractValue:
    if tensor.is_complex() or not (
        value.signal and value.batch and tensor.ndim > 1 and tensor.isfinite().all()
    ):
        return tensor
    signals = [operand for operand in call.operands.values() if isinstance(operand, Signal)]
    unit_axes = _unit_axes(value.shape, value.batch, signals)
    if value.batch.axis in unit_axes:
        return tensor
    result = Signal.of_inputs(tensor, value.batch, unit_axes, call.context)
    is_sum = call.node.op in ("add", "sub")
    links = [_gradient_link(_integrable_state(signal), result.state, is_sum) for signal in signals]
    has_weights = any(each.parameters and len(each.shape) > 1 for each in call.node.inputs)
    parts = [call.context.new_source(), *(() if has_weights else (each.lineage for each in signals))]
    state = replace(result.state, tangent=derive(result.state.shape, *links))
    return Signal.of(state, replace(Lineage.joint(parts), uneven=False), result.layout, call.context)


def _integrable_state(signal: Signal) -> GaussianState:
    """For a function that cannot be integrated, the state of its argument."""
    try:
        return signal.state
    except UnsupportedError:
        return signal.chain[0].state


def _unit_axes(shape: Shape, batch: BatchAxis, operands: list[Signal]) -> Shape:
    for operand in operands:
        axes = operand.layout.unit_axes
        if axes and len(operand.shape) == len(shape) and batch.axis not in axes:
            return axes
        if axes == (len(operand.shape) - 1,) and operand.shape[-1] == shape[-1]:
            return (len(shape) - 1,)
    return usual_unit_axes(shape, batch)


def _gradient_link(operand: GaussianState, result: GaussianState, is_sum: bool) -> Link:
    """Sends the gradient back divided equally between points, and scaled as the signal was unless summed."""
    before, after = (log_rms(state.power.numpy(), state.log_scale) for state in (operand, result))
    groups, points, _ = operand.shape

    def distribute(matrix: Tensor, transpose: bool) -> Tensor:
        fraction = matrix.diagonal(dim1=1, dim2=2).sum() / (groups * points)
        return fraction * torch.eye(points, dtype=torch.float64).expand(groups, -1, -1)

    return operand.tangent, distribute, 2 * (after - before) if before > -inf and not is_sum else 0

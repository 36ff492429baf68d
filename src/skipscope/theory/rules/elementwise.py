"""Activations, arithmetic and dropout."""

from math import log
from typing import Any

import torch
from torch import Tensor

from skipscope.errors import UnsupportedError
from skipscope.graph import ops
from skipscope.graph.elementwise import as_function
from skipscope.graph.layers import DROPOUTS, dropout_rate
from skipscope.theory import constants
from skipscope.theory.gaussian.quadrature import EVEN_NODES, EVEN_WEIGHTS, fixed_normal, with_slopes
from skipscope.theory.lineage import Lineage
from skipscope.theory.registry import RuleCall, builtin
from skipscope.theory.signal import Signal
from skipscope.theory.state import GaussianState

Operand = Signal | Tensor | float
_DRAWS, _MOST_ENTRIES = 64, 256  # the sample for a softmax's sum. A longer sum is scaled up from it


@builtin(*ops.ELEMENTWISE, exact=True)
def activation(*_: Any, call: RuleCall, **__: Any) -> Signal:
    """Any elementwise function of one source: the operator itself is integrated over the Gaussian."""
    signals = [operand for operand in call.operands.values() if isinstance(operand, Signal)]
    root = signals[0].chain[0]
    known = {
        value: None if call.context.trains(operand) else constants.single_number(operand)
        for value, operand in call.operands.items()
        if isinstance(operand, Tensor)
    }
    if any(signal.chain[0] is not root for signal in signals) or None in known.values():
        raise UnsupportedError("it is not one function of one signal")
    chains = {value: operand.chain[1] for value, operand in call.operands.items() if value not in known}
    result = Signal(root.layout, root.context)
    result.source = root, as_function(call.node, known | chains)
    if (
        len(chains) == 1
        and signals[0].source
        and call.context.tangents == "backward"
        and not signals[0].pending
    ):
        mean, std = (each.mean() * root.state.scale for each in (root.state.mean, root.state.var.sqrt()))
        own = as_function(call.node, known | dict.fromkeys(chains, torch.clone))
        slopes = with_slopes(own, signals[0].source[1](mean + std * EVEN_NODES))[1]
        call.bypass_gain = float(slopes.square().nan_to_num(0, 0) @ EVEN_WEIGHTS)
    return result


@builtin("add", "sub", "rsub", exact=True)
def add(input: Operand, other: Operand, alpha: float = 1, *, call: RuleCall) -> Any:
    if call.node.op == "rsub":
        input, other = other, input
    if isinstance(input, Signal) and isinstance(other, Tensor):
        other = _added_constant(input, other)
    elif isinstance(other, Signal) and isinstance(input, Tensor):
        input = _added_constant(other, input)
    return _sum(input, other, alpha if call.node.op == "add" else -alpha)


def _added_constant(signal: Signal, tensor: Tensor) -> Signal | float:
    """A table that is no parameter is known by its numbers, so (x + c) − c is seen to hold it twice."""
    constant = signal.operand(tensor)
    if not isinstance(constant, Signal) or constant.state.fixed or constant.lineage.sources:
        return constant
    source = signal.context.new_source(constants.fingerprint(tensor))
    return Signal.of(
        constant.state, Lineage.joint([constant.lineage, source]), constant.layout, signal.context
    )


@builtin("neg", exact=True)
def neg(input: Signal) -> Signal:
    return -input


@builtin("mul", exact=True)
def mul(input: Any, other: Any) -> Signal:
    return input * other if isinstance(input, Signal) else other * input


@builtin("div", exact=True)
def div(input: Any, other: Any, rounding_mode: str | None = None, *, call: RuleCall) -> Signal:
    if rounding_mode is None and not isinstance(other, Signal):
        return input * (call.context.derived(1 / other, other) if isinstance(other, Tensor) else 1 / other)
    if rounding_mode or not isinstance(input, Signal) or input.chain[0] is other.chain[0]:
        return activation(call=call)
    if not (other.source or other.state.fixed):
        raise UnsupportedError("it divides by a signal that can be zero")
    return input * other.apply(torch.reciprocal)


@builtin("lerp", exact=True)
def lerp(input: Operand, end: Operand, weight: Operand) -> Signal:
    return _sum(input, mul(_sum(end, input, -1), weight), 1)


@builtin("addcmul", exact=True)
def addcmul(input: Operand, tensor1: Operand, tensor2: Operand, value: float = 1) -> Signal:
    return _sum(input, mul(tensor1, tensor2), value)


@builtin("masked_fill", exact=True)
def masked_fill(input: Operand, mask: Signal | Tensor, value: Operand, *, call: RuleCall) -> Signal:
    return where(mask, value, input, call=call)


@builtin("where", exact=True)
def where(condition: Any, input: Any, other: Any, *, call: RuleCall) -> Signal:
    if isinstance(condition, Signal):
        return activation(call=call)
    if call.value_of(condition).dtype != torch.bool:  # x.where(condition, y)
        condition, input = input, condition
    chosen = constants.numbers(condition)
    return _sum(mul(input, chosen), mul(other, 1 - chosen), 1)


@builtin("maximum", "minimum", exact=True)
def extreme(input: Operand, other: Operand, *, call: RuleCall) -> Signal:
    """max(x, y) = (x + y)/2 + |x − y|/2. For two signals the parts are taken to be uncorrelated."""
    if not (isinstance(input, Signal) and isinstance(other, Signal)) or input.chain[0] is other.chain[0]:
        return activation(call=call)
    call.exact = False
    middle, excess = (
        (input + other) * 0.5,
        (input - other).apply(torch.abs) * (0.5 if "max" in call.node.op else -0.5),
    )
    result = middle + Signal.of(excess.state, Lineage(gaussian=False), excess.layout, call.context)
    return result.with_state(result.state)


def _sum(first: Any, second: Any, factor: float) -> Any:
    return first + first.operand(second) * factor if isinstance(first, Signal) else second * factor + first


@builtin("glu", exact=True)
def glu(input: Signal, dim: int = -1, *, call: RuleCall) -> Signal:
    value = input.moved(lambda each: each.chunk(2, dim)[0], call.shape, call.batch)
    gate = input.moved(lambda each: each.chunk(2, dim)[1], call.shape, call.batch)
    return value * gate.apply(torch.sigmoid)


@builtin(*DROPOUTS, exact=True)
def dropout(input: Signal, *_: Any, call: RuleCall, **__: Any) -> Signal:
    """Masks are independent, so variances grow by 1/(1 − p) and covariances stay.

    In channel dropout, all positions of an input share one mask.
    """
    p = dropout_rate(call.node)
    if p in (0, 1):
        return input * (1 - p)
    if call.node.op == "dropout":
        return input.scale_variance(1 / (1 - p))
    if 1 not in input.layout.unit_axes or (call.node.op, len(input.shape)) in (
        ("dropout1d", 2),
        ("dropout3d", 4),
    ):
        raise UnsupportedError("it drops whole inputs or positions, and not channels")
    owners = torch.arange(call.context.inputs).repeat_interleave(input.layout.positions)
    return input.noisy(p / (1 - p), owners)


@builtin("softmax", "log_softmax", exact=False)
def softmax(input: Signal, dim: int | None = None, *_: Any, call: RuleCall, **__: Any) -> Signal:
    """x − log Σ exp(x), with the sum replaced by its expectation over independent entries."""
    implicit = 0 if len(input.shape) in (1, 3) else 1  # PyTorch's choice
    (axis,) = input.axes(implicit if dim is None else dim)
    size = input.shape[axis]
    state = input.pooled()
    noise = fixed_normal(_DRAWS, min(size, _MOST_ENTRIES))
    stds = (state.var[0].sqrt() * state.scale).split(64)
    totals = torch.cat([(each[:, None, None] * noise).logsumexp(-1).mean(-1) for each in stds])
    totals += log(size / noise.shape[1])
    log_total = totals + state.mean * state.scale
    logs = input.with_state(input.state + GaussianState.uniform(-log_total).normalised())
    return logs if call.node.op == "log_softmax" else logs.apply(lambda z: z.clamp_max(0).exp())

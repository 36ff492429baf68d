"""Means, sums, variances and norms along axes."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

import torch

from skipscope.errors import UnsupportedError
from skipscope.graph import Node, ops
from skipscope.theory import subgrid
from skipscope.theory.activation import expected
from skipscope.theory.lineage import linear_fit
from skipscope.theory.registry import RuleCall, builtin
from skipscope.theory.signal import Signal
from skipscope.theory.signal_layout import Dims, SignalLayout, constant_map
from skipscope.theory.state import GaussianState

_FEWEST_UNITS = 16  # for their average to be near its expectation


def average(signal: Signal, axes: tuple[int, ...], noisy: bool = False) -> Signal:
    """The mean along `axes`, which stay as axes of size 1.

    An average over many units is their expectation. With `noisy` it keeps its variance of 1/units.
    """
    own = signal.layout
    position, fractions = own.reduction_weights(axes)
    units = prod(own.unit.shape[axis] for axis in axes if own.position.shape[axis] == 1)
    first = tuple(slice(1 if axis in axes else None) for axis in range(len(own.shape)))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(own.shape))
    layout = SignalLayout(shape, own.batch, position, own.unit[first], own.group[first])
    if any(own.unit.shape[axis] > 1 for axis in axes):
        root, function = signal.chain
        state = expected(root.state, function) if signal.pending and not noisy else signal.state
        state = replace(state, mean=own.group_fractions[None] @ state.mean).expectation().normalised()
        if noisy and signal.lineage.repeats:
            raise UnsupportedError("it adds up units that are functions of each other")
        if noisy:
            state += signal.pooled().centred().times(units**-0.5)
        state = state if position is own.position else state.mixed(fractions)
        return signal.with_state(state, replace(layout, group=constant_map(shape)))
    result, lag1 = signal.mixed(fractions, layout), signal.state.lag1_variogram
    if lag1 is None:
        return result
    cells = fractions.count_nonzero(1).double().mean().item()
    members = prod(own.position.shape[axis] for axis in axes) / cells
    window = subgrid.window((members ** (1 / len(axes)),) * len(axes), 1, subgrid.DEFAULT_EXPONENT, False)
    smooth = signal.state.smoothed(lag1 * window.smoothing, own.positions, 1 / members).mixed(fractions)
    result.collapse_to(replace(smooth, lag1_variogram=None) if len(fractions) == 1 else smooth)
    return result


def drop_reduced_axes(signal: Signal, call: RuleCall) -> Signal:
    """Drops the reduced axes, unless the call keeps them."""
    return signal if signal.shape == call.shape else signal.reshaped(call.shape, call.batch)


@builtin("mean", "sum", exact=True)
def mean(input: Signal, dim: Dims = None, keepdim: bool = False, *, call: RuleCall, **_: object) -> Signal:
    axes = input.axes(dim)
    # A norm that is written by hand subtracts a mean, and divides by a mean of squares.
    centres = call.node.op == "mean" and all(user.op == "sub" for user in call.node.outputs[0].users)
    is_statistic = centres or bool(input.source and not linear_fit(torch.clone, input.source[1]))
    noisy = call.node.trunk or not is_statistic
    units = prod(input.layout.unit.shape[axis] for axis in axes)
    # One random number that many units then share does not average out, however wide they are.
    is_shared = noisy and any(
        prod(each.outputs[0].shape) > prod(call.shape) for each in _spread_by(call.node)
    )
    call.exact = units == 1 or (not is_shared if noisy else units >= _FEWEST_UNITS)
    result = drop_reduced_axes(average(input, axes, noisy), call)
    return result * (prod(input.shape[each] for each in axes) if call.node.op == "sum" else 1)


def _spread_by(node: Node) -> Iterator[Node]:
    """The operations without weights that read its result, and so on past any that keep its size."""
    for user in node.outputs[0].users:
        if user.op in ops.MOVES | ops.ELEMENTWISE:
            yield user
            if prod(user.outputs[0].shape) <= prod(node.outputs[0].shape):
                yield from _spread_by(user)


def _mean_square(signal: Signal, axes: tuple[int, ...], call: RuleCall) -> Signal:
    """Its expectation. Over positions alone that is approximate, since each unit then has its own."""
    call.exact &= any(signal.layout.unit.shape[axis] > 1 for axis in axes)
    power = GaussianState.uniform(signal.state.power).scale_log(2 * signal.state.log_scale)
    return average(signal.with_state(power), axes)


@builtin("var", "std", exact=True)
def variance(input: Signal, dim: Dims = None, *_: object, call: RuleCall, **options: Any) -> Signal:
    axes, correction = input.axes(dim), options.get("correction")
    correction = call.node.arg(2, "unbiased", True) if correction is None else correction
    count = prod(input.shape[each] for each in axes)
    var = _mean_square(input - average(input, axes), axes, call)
    var *= count / max(1, count - correction)
    return drop_reduced_axes(var if call.node.op == "var" else var.apply(torch.sqrt), call)


@builtin("norm", "vector_norm", exact=True)
def vector_norm(
    input: Signal, p: object = 2, dim: Dims = None, *_: object, call: RuleCall, **options: Any
) -> Signal:
    if p not in (2, "fro", None) or options.get("ord", 2) not in (2, None):
        raise UnsupportedError("only the Euclidean norm has a rule")
    axes, order = input.axes(dim), call.node.arg(1, "ord")
    if call.node.func is torch.linalg.norm and len(axes) == 2 and order == 2:
        raise UnsupportedError("it is the largest singular value, and only the Euclidean norm has a rule")
    return drop_reduced_axes(_length(input, axes, call), call)


@builtin("normalize", exact=True)
def normalize(
    input: Signal, p: float = 2, dim: Dims = 1, eps: float = 1e-12, out: None = None, *, call: RuleCall
) -> Signal:
    if p != 2:
        raise UnsupportedError("only the Euclidean norm has a rule")
    return input * _length(input, input.axes(dim), call).apply(lambda length: 1 / length.clamp_min(eps))


def _length(signal: Signal, axes: tuple[int, ...], call: RuleCall) -> Signal:
    return (_mean_square(signal, axes, call) * prod(signal.shape[axis] for axis in axes)).apply(torch.sqrt)

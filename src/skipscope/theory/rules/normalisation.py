"""Batch, layer, group, instance and RMS normalisation."""

from collections.abc import Sequence
from dataclasses import replace
from math import exp, prod
from typing import Any

import torch
from torch import Tensor

from skipscope.errors import UnsupportedError
from skipscope.graph import Node
from skipscope.graph.layers import Norm, norm, uses_batch_statistics
from skipscope.theory.batch_statistics import BatchPoints, plus_eps, standardise
from skipscope.theory.registry import RuleCall, builtin
from skipscope.theory.signal import Signal
from skipscope.theory.signal_layout import Shape
from skipscope.theory.state import GaussianState


@builtin("batch_norm", exact=False)
def batch_norm(input: Signal, *_: Any, call: RuleCall, **__: Any) -> Signal:
    """Each unit is centred over the batch and divided by its own standard deviation.

    The one approximation is that the result is taken to be Gaussian, which holds for a batch of high rank.
    """
    layer, eps = norm_and_eps(call.node)
    if not layer.batch_statistics:
        return _by_running_statistics(input, call)
    layout, context = input.layout, call.context
    if layout.batch.axis == 1 or (layout.position.shape[1] > 1 and layout.unit.shape[1] == 1):
        raise UnsupportedError("its channels are not the units of a layer")
    if input.lineage.uneven:
        raise UnsupportedError("its channels have very unequal variances")
    member, fractions = layout.reduction_weights(axis for axis in range(len(layout.shape)) if axis != 1)
    counted = (torch.arange(context.inputs) < (context.reference or context.inputs)).double()
    counted /= counted.sum()
    if len(fractions) == 1:
        method = input.filters.standardise if input.filters else standardise
        state = method(input.state, BatchPoints(torch.kron(counted, fractions[0]), layout, context), eps)
    else:  # after flattening, each position is a channel of its own
        averaging = torch.kron(counted.repeat(context.inputs, 1), fractions[layout.read(member)])
        state = _centred(input.state, torch.eye(len(averaging)) - averaging)
        state = _divided(state, state.power @ averaging.T, eps)
    return _affine(input.with_state(state), call)


@builtin("layer_norm", "rms_norm", exact=True)
def layer_norm(input: Signal, normalized_shape: Sequence[int], *_: Any, call: RuleCall, **__: Any) -> Signal:
    axes = input.axes(range(-len(normalized_shape), 0))
    return _affine(_within_inputs(input, axes, call, centre=call.node.op == "layer_norm"), call)


@builtin("group_norm", exact=False)
def group_norm(input: Signal, num_groups: int, *_: Any, call: RuleCall, **__: Any) -> Signal:
    """A group's variance is replaced by its expectation, which is exact for groups of many channels."""
    axes = input.axes(range(1, len(input.shape)))
    return _affine(_within_inputs(input, axes, call, group_size=input.shape[1] // num_groups), call)


@builtin("instance_norm", exact=False)
def instance_norm(input: Signal, *_: Any, call: RuleCall, **__: Any) -> Signal:
    if call.node.arg(5, "use_input_stats", True):
        return group_norm(input, input.shape[1], call=call)
    return _by_running_statistics(input, call)


def centres_each_channel(node: Node) -> bool:
    """Whether it takes each channel's own mean away, as a BatchNorm and an InstanceNorm do."""
    if node.op == "group_norm":
        return bool(node.arg(1, "num_groups") == node.outputs[0].shape[1])
    if node.op == "instance_norm":
        return bool(node.arg(5, "use_input_stats", True))
    return uses_batch_statistics(node)


def norm_and_eps(node: Node) -> tuple[Norm, float]:
    # `torch.batch_norm` and its like take one more argument than these, and some take them in another order.
    if len(node.args) + len(node.kwargs) > (8 if node.op in ("batch_norm", "instance_norm") else 5):
        raise UnsupportedError("only its form in torch.nn.functional has a rule")
    layer = norm(node)
    assert layer
    computed_in = torch.promote_types(node.outputs[0].dtype, torch.float32)
    return layer, torch.finfo(computed_in).eps if layer.eps is None else layer.eps


def _within_inputs(
    signal: Signal, axes: Shape, call: RuleCall, centre: bool = True, group_size: int | None = None
) -> Signal:
    """Normalise over `axes`: all the units on them, or `group_size` at a time.

    Centring n units takes away 1/n of what the positions have in common: K′ = K − (K − CKC)/n.
    """
    layout, state, (_, eps) = signal.layout, signal.state, norm_and_eps(call.node)
    if centre and prod(layout.shape[axis] for axis in axes) == 1:
        return signal * 0
    member, fractions = layout.reduction_weights(axes)
    over_positions = member is not layout.position
    averaging = fractions[layout.read(member)] if over_positions else fractions
    groups = (
        layout.group_fractions[None]
        if group_size in (None, layout.shape[1])
        else torch.eye(len(state.mean), dtype=torch.float64)
    )

    def pooled(values: Tensor) -> Tensor:
        values = groups @ values
        if not over_positions:
            return values
        return (values.unflatten(1, (-1, layout.positions)) @ averaging.T).flatten(1)

    if centre:
        mean = state.mean - pooled(state.mean)
        units = group_size or prod(layout.unit.shape[axis] for axis in axes)
        if over_positions and (group_size or units == 1):
            centred = state.mixed(torch.eye(layout.positions) - averaging)
            centred = replace(centred, lag1_variogram=state.lag1_variogram)
            state = centred.times(units**-0.5) + state.times((1 - 1 / units) ** 0.5)
        state = replace(state, mean=mean * exp(signal.state.log_scale - state.log_scale))
    return signal.with_state(_divided(state, pooled(state.power), eps))


def _centred(state: GaussianState, centring: Tensor) -> GaussianState:
    def apply(matrix: Tensor, transpose: bool) -> Tensor:
        return centring.T @ matrix @ centring if transpose else centring @ matrix @ centring.T

    return state.mapped(apply, state.mean @ centring.T)


def _divided(state: GaussianState, var: Tensor, eps: float) -> GaussianState:
    """The state over √(var + eps), where `var` is at the state's own scale."""
    total, top = plus_eps(var, state.log_scale, eps)
    return state.weighted(total.clamp_min(1e-100).rsqrt()).scale_log(-top / 2).normalised()


def _by_running_statistics(signal: Signal, call: RuleCall) -> Signal:
    layer, eps = norm_and_eps(call.node)
    assert layer.running_mean and layer.running_var
    mean, var = call.operands[layer.running_mean], call.operands[layer.running_var]
    if mean.any():
        call.warning = "its running statistics were gathered from these very weights"
    return _affine((signal + _per_channel(-mean, call)) * _per_channel((var + eps).rsqrt(), call), call)


def _affine(signal: Signal, call: RuleCall) -> Signal:
    """Apply the norm's learned gain and bias."""
    layer, _ = norm_and_eps(call.node)
    if layer.weight:
        signal *= _per_channel(call.operands[layer.weight], call)
    return signal + _per_channel(call.operands[layer.bias], call) if layer.bias else signal


def _per_channel(tensor: Tensor, call: RuleCall) -> Tensor:
    """A norm's parameter, shaped to broadcast with its input."""
    axis = norm_and_eps(call.node)[0].axis
    return tensor if axis == -1 else call.context.derived(tensor.view(-1, *[1] * (-1 - axis)), tensor)

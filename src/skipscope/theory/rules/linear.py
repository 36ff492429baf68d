"""Layers of independent weights: K′ = fan_in·σw²·E[x·x] + σb², and the result is Gaussian."""

from dataclasses import replace
from functools import cache, reduce
from math import inf, log

import numpy as np
import torch
from torch import Tensor

from skipscope.capture import LazyTensor
from skipscope.errors import UnsupportedError
from skipscope.graph.trained import structure
from skipscope.theory import constants, covariance_maps
from skipscope.theory.gaussian.marginal import Array
from skipscope.theory.registry import RuleCall, builtin
from skipscope.theory.signal import Signal
from skipscope.theory.signal_layout import SignalLayout
from skipscope.theory.state import GaussianState, stack_groups
from skipscope.theory.tangent import derive

_UNEQUAL_PARTS = 30  # an F statistic of the parts' means, which is near 1 if they are initialised alike
_MOST_ROWS, _MOST_VECTORS = 1024, 256  # bound the cost of the test for a trained first layer
_ROWS_SUMMED = 4
_FIRST_TESTED, _TEST_EVERY = 4, 16  # which weights a quick run tests for structure
_STANDARD_ERRORS, _SKEW = 8, 20  # its margin, which grows where a large error makes the gain skewed


@builtin("linear", exact=True, accepts_tensors=True)
def linear(input: Signal | Tensor, weight: Tensor, bias: Tensor | None = None, *, call: RuleCall) -> Signal:
    return contract(input, weight, bias, call)


def contract(
    input: Signal | Tensor, weight: Tensor, bias: Tensor | None, call: RuleCall, transposed: bool = False
) -> Signal:
    """Weights on the last axis. They are (out, in), or (in, out) if `transposed`."""
    if not isinstance(weight, Tensor) or weight.ndim != 2 or call.value_of(weight).varies:
        raise UnsupportedError("its weights are not one constant matrix")
    rows = weight.T if transposed else weight
    centred = is_centred(rows)
    if isinstance(input, Tensor):
        layout = call.regular(-1)
        unit = torch.arange(max(2, input.shape[-1])).view([1] * (input.ndim - 1) + [-1])
        features = replace(layout, unit=unit)
        moments = seen_by_weights(constants.per_point(input, features, call.context), centred)
        if call.context.tangents == "backward" and _fits_inputs(rows, input):
            call.warning = "its weights look trained"
    else:
        moments, layout = _input_moments(input, call, centred)
    out_axis = int(transposed)
    return project(moments, layout, weight, bias, call, weight.shape[1 - out_axis], out_axis, unit_axis=-1)


def is_centred(weight: Tensor) -> bool:
    """Whether each unit's weights sum to zero, as after weight standardisation (Qiao et al. 2019)."""
    if isinstance(weight, LazyTensor) or len(weight) < _ROWS_SUMMED:
        return False
    rows = weight.detach()[:_ROWS_SUMMED].flatten(1).float()
    rounding = max(1e-4, 4 * torch.finfo(weight.dtype).eps)
    return float(rows.sum(1).norm()) < rounding * float(rows.norm())


def seen_by_weights(state: GaussianState, centred: bool) -> GaussianState:
    """Weights that sum to zero cancel the mean over units."""
    return (state.centred() if centred else state).uncentred()


def _fits_inputs(weight: Tensor, inputs: Tensor) -> bool:
    """Whether a first layer responds to these inputs more strongly than random weights could.

    This shows after far less training than anything in the weights alone does.
    """
    if isinstance(weight, LazyTensor):
        return False
    rows = constants.numbers(weight[:_MOST_ROWS])
    vectors = constants.numbers(inputs.flatten(0, -2)[:_MOST_VECTORS])
    gram = vectors @ vectors.T
    gain = (vectors @ rows.T).square().sum() / (gram.trace() * rows.square().mean() * len(rows))
    error = (2 * gram.square().sum() / len(rows)).sqrt() / gram.trace()
    return bool(gain > 1 + _STANDARD_ERRORS * error + _SKEW * error**2)


def _input_moments(signal: Signal, call: RuleCall, centred: bool) -> tuple[GaussianState, SignalLayout]:
    """The second moments, averaged along the last axis, and the result's layout."""
    moments, own = seen_by_weights(signal.pooled(), centred), signal.layout
    if own.unit_axes == signal.axes(-1) and own.grid and own.group.numel() == 1:
        layout = call.regular(-1)
        if layout.grid == own.grid:
            return moments, layout
    position = own.position
    if position.shape[-1] > 1:  # after flattening, each position has its own weights, as in a convolution
        patterns, index = position.flatten(0, -2).unique(dim=0, return_inverse=True)
        average = covariance_maps.ConvAverage(patterns.T, own.positions)
        moments = replace(moments, lag1_variogram=None).conv_average([average])
        position = index.view(*position.shape[:-1], 1)
    return moments, replace(own, batch=call.batch).with_new_units(call.shape, position)


def project(
    moments: GaussianState,
    layout: SignalLayout,
    weight: Tensor,
    bias: Tensor | None,
    call: RuleCall,
    fan_in: int,
    out_axis: int,
    unit_axis: int,
) -> Signal:
    """Apply weights and a bias to `moments`, the input's second moments averaged over the fan-in."""
    context = call.context
    powers = _row_powers(weight, out_axis, call)
    parts = _parts(powers, bias, call)
    states = []
    for part in range(parts):
        var = powers.chunk(parts)[part].mean().item()
        state = moments.scale_log(log(fan_in * var) / 2 if var else -inf)
        if context.trains(weight):
            own = context.learned(moments.covariance(), 2 * moments.log_scale + log(fan_in), var)
            state = replace(state, tangent=derive(state.shape, (state.tangent, None, 0), (own, None, 0)))
        if bias is not None and (context.trains(bias) or constants.single_number(bias) != 0):
            state += constants.per_unit(bias, layout.positions, context, part, parts)
        states.append(state.normalised())
    if parts == 1:
        return Signal.of(states[0], context.new_source(), layout, context)
    shape = [1] * len(layout.shape)
    shape[unit_axis] = -1
    group = torch.arange(parts).repeat_interleave(layout.shape[unit_axis] // parts).view(shape)
    return Signal.of(stack_groups(states), context.new_source(), replace(layout, group=group), context)


def _row_powers(weight: Tensor, out_axis: int, call: RuleCall) -> Tensor:
    """The mean square of each output unit's weights."""
    if isinstance(weight, LazyTensor):
        return weight.sample.double().square().mean().expand(weight.shape[out_axis])
    rows = weight.detach().movedim(out_axis, 0).flatten(1)
    context = call.context
    context.weights_seen += 1
    tested = (
        not context.quick or context.weights_seen <= _FIRST_TESTED or not context.weights_seen % _TEST_EVERY
    )
    if context.tangents == "backward" and tested and (found := structure(rows)):
        call.warning = f"its weights look {found}"
    powers = constants.squared_row_norms(rows) / rows.shape[1]
    if not float(powers.sum()) < inf:
        raise UnsupportedError("its weights are not finite")
    return powers


def _parts(powers: Tensor, bias: Tensor | None, call: RuleCall) -> int:
    """How many differently initialised parts a fused projection has, such as a gate with its own bias."""
    splits = ("chunk", "split", "getitem", "narrow", "tensor_split", "view", "reshape", "unflatten")
    if not any(user.op in splits for user in call.node.outputs[0].users):
        return 1

    def f_statistic(table: Array) -> float:
        within = max(table.var(1, ddof=1).mean(), 1e-9 * np.square(table).mean())
        return table.mean(1).var(ddof=1) * table.shape[1] / within if within else 0

    @cache
    def contrast(parts: int) -> float:
        if len(powers) % parts or len(powers) < 4 * parts:
            return 0
        return max((f_statistic(each.reshape(parts, -1)) for each in unequal), default=0)

    per_unit = [powers.numpy()] if bias is None else [powers.numpy(), constants.numbers(bias).numpy()]
    unequal = [each for each in per_unit if each.size == len(powers) and each.min() < each.max()]
    best = max((2, 3, 4), key=contrast)
    return best if contrast(best) > _UNEQUAL_PARTS else 1


@builtin("embedding", exact=True, accepts_tensors=True)
def embedding(input: Tensor, weight: Tensor, *_: object, call: RuleCall, **__: object) -> Signal:
    """Equal tokens get equal vectors, and others independent ones: K = σ²·[same token]."""
    padding_idx, max_norm = call.node.arg(2, "padding_idx"), call.node.arg(3, "max_norm")
    if not isinstance(input, Tensor) or not isinstance(weight, Tensor) or max_norm is not None:
        raise UnsupportedError("its ids or its table depend on the weights")
    layout, context = call.regular(-1), call.context
    ids = context.followed(layout.per_input(input.cpu()[..., None]))[..., 0]
    samples = layout.samples(1)[:-1]
    tokens = ids[:, *samples].reshape(-1, samples.shape[-1]).T  # (samples, points)
    powers = _row_powers(weight, 0, call)
    not_padding = torch.ones_like(tokens) if padding_idx is None else tokens != padding_idx
    if isinstance(weight, LazyTensor):
        var, present = powers.mean().item(), not_padding.double()
    else:
        var, present = powers.sum().item() / max(1, int(powers.count_nonzero())), powers[tokens].sign()
    equal = tokens[:, :, None] == tokens[:, None]
    covariance = reduce(torch.add, map(torch.mul, equal, present)) / len(tokens)
    state = GaussianState.of_covariance(0 * present[:1], covariance[None])
    if layout.coarse:
        following = ids.roll(-1, -1)[:, *samples].reshape(-1, len(tokens)).T
        state = replace(state, lag1_variogram=(present * (following != tokens)).mean(0, keepdim=True))
    state = state.times(var**0.5)
    if context.trains(weight):
        state = replace(state, tangent=context.learned(equal.double() * not_padding, 0, var))
    names = [name for value in context.parameters.get(weight, ()) for name in value.parameters]
    return Signal.of(state, context.new_source(*names), layout, context)

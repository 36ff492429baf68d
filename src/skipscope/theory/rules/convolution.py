"""Convolutions. Each kernel position k has its own weights, so K′[p, q] is the mean of K[p + k, q + k]."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from math import prod
from typing import Any

import torch
from torch import Tensor

from skipscope.errors import UnsupportedError
from skipscope.graph import Node
from skipscope.graph.layers import WEIGHT_OPS, uses_batch_statistics
from skipscope.theory import constants, subgrid
from skipscope.theory.covariance_maps import ConvAverage
from skipscope.theory.fine_grid import FineGrid, fine_layout
from skipscope.theory.patches import FEW_FEATURES, Geometry, Patches
from skipscope.theory.registry import RuleCall, builtin
from skipscope.theory.rules.linear import is_centred, project, seen_by_weights
from skipscope.theory.signal import Signal
from skipscope.theory.signal_layout import SignalLayout
from skipscope.theory.small_filters import FirstFilters, GroupedFilters, relative_power_covariance
from skipscope.theory.state import GaussianState

Sizes = int | Sequence[int]
_FEWEST_CHANNELS = 16  # in a group, for a sum over them to be Gaussian
_MOST_WHITENED = 512  # entries of a patch, whose covariance is diagonalised


def with_dimensions(*names: str) -> list[str]:
    return [name.format(axes) for name in names for axes in (1, 2, 3)]


def each_axis(sizes: Sizes, axes: int) -> tuple[int, ...]:
    sizes = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    return sizes * (axes // len(sizes))


def conv_geometry(node: Node) -> list[Geometry]:
    sizes = node.arg(1, "weight").shape[2:]
    strides = each_axis(node.arg(3, "stride", 1), len(sizes))
    dilations = each_axis(node.arg(7 if "transpose" in node.op else 5, "dilation", 1), len(sizes))
    padding = node.arg(4, "padding", 0)
    if padding == "same":
        padding = [step * (size - 1) // 2 for size, step in zip(sizes, dilations, strict=True)]
    paddings = each_axis(0 if padding == "valid" else padding, len(sizes))
    return list(zip(sizes, strides, paddings, dilations, strict=True))


@builtin(*with_dimensions("conv{}d", "conv_transpose{}d"), exact=True, accepts_tensors=True)
def convolution(
    input: Signal | Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any, call: RuleCall, **__: Any
) -> Signal:
    """If it is transposed, kernel position k reads (p + padding − k)/stride, where that is a whole number."""
    layer = WEIGHT_OPS[call.node.op](call.node)
    if not (layer and isinstance(weight, Tensor)) or call.batch.axis != 0 or len(call.shape) != weight.ndim:
        raise UnsupportedError("it is not a convolution of a batch with constant weights")
    geometry, layout = conv_geometry(call.node), call.regular(1)
    if isinstance(input, Tensor) and layer.transposed:
        input = Signal.of_inputs(input, call.batch, (1,), call.context)
    normalised = not layer.transposed and any(map(uses_batch_statistics, call.node.outputs[0].users))
    centred, kernel = not layer.transposed and is_centred(weight), prod(weight.shape[2:])
    filters: FirstFilters | GroupedFilters | None = None
    power_covariance = None
    if isinstance(input, Tensor):
        patches = Patches(input, geometry, layout, call.context, _less_mean if centred else torch.as_tensor)
        small = layout.coarse and layer.groups == 1 and layer.fan_in <= _MOST_WHITENED
        whitened = small and normalised
        if whitened and (var := constants.mean_square(weight)):
            filters = FirstFilters(patches, var)
        moments = patches.moments(FEW_FEATURES) if whitened else patches.moments()  # then only for this row
        moments = replace(moments, fine=None if normalised else patches.fine_grid())
        if small and not normalised:
            power_covariance = patches.power_covariance(moments)
        moments = call.context.probe_input(input, moments)
    else:
        moments = _filtered(input, geometry, layout, layer.transposed, centred)
        if normalised and layer.groups > 1 and kernel > 1 and not centred:
            gain = (layer.fan_in * constants.mean_square(weight)) ** 0.5
            smooth = _smooth_part(input, moments, geometry, layout).times(gain)
            filters = GroupedFilters(smooth, layer.fan_in // kernel, kernel, _power_covariance(input))
    result = project(moments, layout, weight, bias, call, layer.fan_in, int(layer.transposed), unit_axis=1)
    if power_covariance is not None:
        filtered = moments.times((layer.fan_in * constants.mean_square(weight)) ** 0.5)
        share = _variance_share(filtered, result.pooled(), call.context.inputs)  # the rest is the bias
        result.collapse_to(replace(result.state, power_covariance=power_covariance * share.outer(share)))
    result.filters = filters
    if layer.groups > 1 and input.shape[1] // layer.groups < _FEWEST_CHANNELS:
        result.lineages = {result.state: replace(result.lineage, gaussian=False)}
    return result


def _variance_share(part: GaussianState, whole: GaussianState, inputs: int) -> Tensor:
    """For each input."""
    own, total = (each.var.view(inputs, -1).mean(1) for each in (part.rebased(whole.log_scale), whole))
    return (own / total).nan_to_num(0, 0, 0).clamp_max(1)


def _power_covariance(signal: Signal) -> Tensor | None:
    root, function = signal.chain
    fractions = root.layout.position_fractions
    return relative_power_covariance(root.pooled(), function, fractions) if signal.source else None


def _less_mean(patches: Tensor) -> Tensor:
    return patches - patches.mean(-1, keepdim=True)


def _filtered(
    signal: Signal, geometry: list[Geometry], layout: SignalLayout, transposed: bool, centred: bool
) -> GaussianState:
    signal = signal.on_regular_grid((1,))
    own, pooled = signal.layout, signal.pooled()
    if own.shape[2:] == layout.shape[2:] and all(axis[:3] == (1, 1, 0) for axis in geometry):
        return seen_by_weights(pooled, centred)
    moments = pooled.uncentred()
    assert own.grid and layout.grid
    stride, lag1 = geometry[-1][1], None
    if layout.coarse and transposed and stride > 1:
        lag1 = moments.var  # neighbours are made by different kernel positions
    elif layout.coarse:
        lag1 = moments.lag1_variogram if own.coarse else subgrid.variogram_to_next_cell(moments, own)
        if lag1 is not None and stride > 1:
            lag1 = (lag1 * stride ** subgrid.exponent(moments, own)).minimum(lag1.maximum(moments.var))
    axes = _axes(own, layout, geometry, transposed)
    result = replace(moments, lag1_variogram=lag1).conv_average(axes, pooled.mean if centred else None)
    if result.lag1_variogram is not None and not transposed:
        # Neighbours at the border read different amounts of padding.
        inside = reduce(torch.kron, [axis.single.sum(1) for axis in axes]).repeat(signal.context.inputs)
        steps = sum(axis[2] + 1 for axis in geometry)
        lag1 = result.lag1_variogram + result.var * (1 / inside.clamp_min(0.5) - 1) / steps
        result = replace(result, lag1_variogram=lag1)
    if pooled.fine and (fine := fine_grid_after(signal, geometry, layout, transposed)):
        # Real positions at the border have less variance than their cell, and so lose less to the padding.
        estimate = reduce(torch.kron, [axis.single for axis in axes]) @ pooled.fine.cell_variances()
        gains = (fine.cell_variances() / estimate).nan_to_num(1, 1).sqrt()
        result = replace(result.weighted(gains.repeat(1, signal.context.inputs)), fine=fine)
    return result


def fine_grid_after(
    signal: Signal, geometry: list[Geometry], layout: SignalLayout, transposed: bool = False
) -> FineGrid | None:
    """The signal's fine grid, averaged under a kernel. `layout` is that of the result."""
    fine, finer = signal.state.fine, fine_layout(layout, signal.context.inputs) if signal.state.fine else None
    if not (fine and finer):
        return None
    return fine.averaged(
        [axis.single for axis in _axes(fine.layout, finer, geometry, transposed)], finer, layout
    )


def _smooth_part(
    signal: Signal, moments: GaussianState, geometry: list[Geometry], layout: SignalLayout
) -> GaussianState:
    """The second moments of the signal's mean under the kernel. `moments` are those that all weights see."""
    signal = signal.on_regular_grid((1,))
    own, state = signal.layout, replace(signal.pooled(), tangent=None).uncentred()
    average = reduce(torch.kron, [axis.single for axis in _axes(own, layout, geometry, False)])
    smooth = state.mixed(average)
    if not (own.coarse or layout.coarse):
        return smooth
    lag1 = state.lag1_or_zero if own.coarse else subgrid.variogram_to_next_cell(state, own)
    lag1 = (lag1.view(-1, own.positions) @ average.T).view(1, -1)
    sizes = tuple(axis[0] for axis in geometry)
    window = subgrid.window(sizes, geometry[-1][1], subgrid.exponent(state, own), False)
    if own.coarse:
        smooth = smooth.smoothed(
            (lag1 * window.smoothing - (moments.var - smooth.var)).clamp_min(0), layout.positions, 1
        )
    return replace(smooth, lag1_variogram=(lag1 * window.lag1_variogram).minimum(moments.lag1_or_zero))


def _axes(
    own: SignalLayout, layout: SignalLayout, geometry: list[Geometry], transposed: bool
) -> list[ConvAverage]:
    assert own.grid and layout.grid
    rest = own.shape[0] // own.batch.count
    sizes = zip((rest, *own.shape[2:]), own.grid, (rest, *layout.shape[2:]), layout.grid, strict=True)
    return [
        _conv_average(*size, axis, transposed)
        for size, axis in zip(sizes, [(1, 1, 0, 1), *geometry], strict=True)
    ]


@lru_cache(maxsize=64)
def _conv_average(
    old: int, old_cells: int, new: int, new_cells: int, geometry: Geometry, transposed: bool
) -> ConvAverage:
    """On a coarse grid, the average also runs over the real positions of each cell."""
    kernel, stride, padding, dilation = geometry
    starts = -(-torch.arange(new_cells + 1) * new // new_cells)
    repeats = 1 if new == new_cells else 2 * -(-new // new_cells)
    outputs = starts[:-1] + ((torch.arange(repeats)[:, None] + 0.5) / repeats * starts.diff()).long()
    offsets = (torch.arange(kernel) * dilation - padding)[:, None, None]
    if transposed:
        source = torch.where((outputs - offsets) % stride == 0, (outputs - offsets) // stride, -1)
    else:
        source = outputs * stride + offsets
    return ConvAverage(
        torch.where((source >= 0) & (source < old), source * old_cells // old, -1).flatten(0, 1), old_cells
    )

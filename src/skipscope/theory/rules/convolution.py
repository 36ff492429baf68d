"""Convolutions. Each kernel position k has its own weights, so K′[p, q] is the mean of K[p + k, q + k]."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from skipscope.errors import UnsupportedError
from skipscope.graph import Node
from skipscope.graph.layers import WEIGHT_OPS
from skipscope.theory import subgrid
from skipscope.theory.covariance_maps import ConvAverage
from skipscope.theory.registry import RuleCall, builtin
from skipscope.theory.rules.linear import is_centred, project, seen_by_weights
from skipscope.theory.signal import Signal
from skipscope.theory.signal_layout import SignalLayout, neighbours
from skipscope.theory.state import GaussianState

Sizes = int | Sequence[int]
Geometry = tuple[int, int, int, int]
"""Along one axis: the kernel's size, the stride, the padding before, and the dilation."""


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
    centred = not layer.transposed and is_centred(weight)
    if isinstance(input, Tensor):
        moments = call.context.probe_input(input, _patches(input, geometry, layout, call, centred))
    else:
        moments = _filtered(input, geometry, layout, layer.transposed, centred)
    return project(moments, layout, weight, bias, call, layer.fan_in, int(layer.transposed), unit_axis=1)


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
    rest = own.shape[0] // own.batch.count
    sizes = zip((rest, *own.shape[2:]), own.grid, (rest, *layout.shape[2:]), layout.grid, strict=True)
    axes = [
        _conv_average(*size, axis, transposed)
        for size, axis in zip(sizes, [(1, 1, 0, 1), *geometry], strict=True)
    ]
    return replace(moments, lag1_variogram=lag1).conv_average(axes, pooled.mean if centred else None)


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


def _patches(
    images: Tensor, geometry: list[Geometry], layout: SignalLayout, call: RuleCall, centred: bool
) -> GaussianState:
    """The second moments of the real patches under each position."""
    images = call.context.followed(layout.per_input(images.detach())).cpu().movedim(2, -1)
    images = F.pad(images, [0, 0] + [0, 1] * len(geometry))  # index -1 reads this zero

    def under(samples: Tensor) -> Tensor:
        centres = samples.flatten(1)
        index = [centres[0].view(-1, *[1] * len(geometry))]
        for axis, (kernel, stride, padding, dilation) in enumerate(geometry):
            source = centres[2 + axis, :, None] * stride - padding + torch.arange(kernel) * dilation
            shape = [len(source)] + [kernel if each == axis else 1 for each in range(len(geometry))]
            index.append(source.clamp(-1, images.shape[2 + axis] - 1).view(shape))
        patches = images[:, *index].flatten(2).double()  # type: ignore[index]
        patches = patches - patches.mean(2, keepdim=True) if centred else patches
        return patches.reshape(len(patches) * layout.positions, -1)

    samples = layout.samples(images.shape[-1] * prod(axis[0] for axis in geometry))
    patches = under(samples)
    # With their negatives, the patches have a mean of zero and the same second moments.
    state = GaussianState.of_units(torch.cat([patches, -patches], 1))
    if layout.coarse:  # neighbours differ more along some axes than along others
        adjacent = (under(neighbours(samples, axis)) for axis in range(2, len(layout.centres)))
        variograms = [GaussianState.lag1_of_units(patches, each) for each in adjacent]
        state = replace(state, lag1_variogram=torch.stack(variograms).mean(0))
    return state.normalised()

"""Pooling and interpolation."""

from collections.abc import Sequence
from dataclasses import replace
from math import pi, prod
from typing import Any

import torch
from torch import Tensor

from skipscope.errors import UnsupportedError
from skipscope.theory import subgrid
from skipscope.theory.activation import activate
from skipscope.theory.fine_grid import FineGrid
from skipscope.theory.registry import RuleCall, builtin
from skipscope.theory.rules.convolution import Sizes, each_axis, fine_grid_after, with_dimensions
from skipscope.theory.rules.reduction import drop_reduced_axes
from skipscope.theory.signal import Signal
from skipscope.theory.signal_layout import Dims, Shape, SignalLayout
from skipscope.theory.state import GaussianState

LINEAR_POOLS = (*with_dimensions("avg_pool{}d", "adaptive_avg_pool{}d"), "interpolate")
_RAMP = torch.linspace(-12, 12, 241, dtype=torch.float64, device="cpu")
_MOST_DECREASE = 0.05  # of a function's total rise: it lets GELU and SiLU count as increasing
_ZERO_MEAN = 0.005  # mean² / variance under which |x| takes the closed form for a mean of zero


@builtin(*LINEAR_POOLS, exact=True)
def resample(input: Signal, *_: Any, call: RuleCall, **__: Any) -> Signal:
    """K′ = A·K·Aᵀ. The matrix A is read off by running the operator on the indicator of each position."""
    signal = _on_grid(input, call)
    own, layout = signal.layout, _result_layout(signal, call.shape)
    position = own.per_input(own.position.expand(own.shape[0], 1, *own.shape[2:]))[0]
    centres = layout.centres[[0, *range(2, len(own.shape))]]
    indicators = (
        (position[None, :, 0] == chunk.view(-1, *[1] * (position.ndim - 1))).double()
        for chunk in torch.arange(own.positions).split(32)
    )
    matrix = torch.cat([call.rerun(each)[:, *centres] for each in indicators]).T
    result = signal.mixed(matrix, layout)
    if own.coarse or layout.coarse:
        ratios = [old / new for old, new in zip(own.shape[2:], layout.shape[2:], strict=True)]
        pools = call.node.op.startswith("avg")
        windows = each_axis(call.node.arg(1, "kernel_size"), len(ratios)) if pools else ratios
        if call.node.op == "interpolate":
            windows = [1] * len(ratios)
        state = _within_cells(signal, windows, ratios[-1], maximum=False).mixed(matrix)
        state = replace(state, fine=_fine_grid(signal, windows, layout))
        result.collapse_to(state if layout.coarse else replace(state, lag1_variogram=None))
    return result


@builtin(*with_dimensions("max_pool{}d", "max_pool{}d_with_indices"), exact=False)
def max_pool(
    input: Signal,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    *_: Any,
    call: RuleCall,
    **__: Any,
) -> Signal:
    axes = len(input.shape) - 2
    if set(each_axis(dilation, axes)) != {1}:
        raise UnsupportedError("its windows are dilated")
    sizes = (each_axis(each, axes) for each in (kernel_size, stride or kernel_size, padding))
    windows = []
    for new, size, step, before in zip(call.shape[2:], *sizes, strict=True):
        starts = torch.arange(new) * step - before
        windows.append((starts, starts + size))
    return _maximum(input, windows, call)


@builtin(*with_dimensions("adaptive_max_pool{}d", "adaptive_max_pool{}d_with_indices"), exact=False)
def adaptive_max_pool(input: Signal, *_: Any, call: RuleCall, **__: Any) -> Signal:
    return _maximum(input, _adaptive_windows(input.shape, call.shape), call)


def _adaptive_windows(before: Shape, after: Shape) -> list[tuple[Tensor, Tensor]]:
    sizes = zip(before[2:], after[2:], strict=True)
    return [(torch.arange(new) * old // new, -(-torch.arange(1, new + 1) * old // new)) for old, new in sizes]


@builtin("amax", "max", exact=False)
def maximum_along(input: Signal, dim: Dims = None, keepdim: bool = False, *, call: RuleCall) -> Signal:
    """A maximum over positions is a pooling with one window."""
    axes = input.axes(dim) if isinstance(dim, (int, Sequence)) else ()
    units = input.layout.unit_axes
    if not axes or len(units) != 1 or units[0] in axes or input.layout.batch.axis != 0:
        raise UnsupportedError("it is not a maximum over positions")
    order = [0, units[0], *(axis for axis in range(1, len(input.shape)) if axis not in units)]
    pooled = tuple(1 if axis in axes else input.shape[axis] for axis in order)
    root, function = _increasing_source(input, call)
    root = root.permuted(order).on_regular_grid((1,))
    result = _pooled(root, _adaptive_windows(root.shape, pooled), pooled)
    result = result.permuted([order.index(axis) for axis in range(len(order))])
    return drop_reduced_axes(result if function is None else result.apply(function), call)


def _maximum(signal: Signal, windows: list[tuple[Tensor, Tensor]], call: RuleCall) -> Signal:
    root, function = _increasing_source(signal, call)
    result = _pooled(_on_grid(root, call), windows, call.shape)
    return result if function is None else result.apply(function)


def _increasing_source(signal: Signal, call: RuleCall) -> tuple[Signal, Any]:
    """A maximum commutes with an increasing function, and is more accurate on the Gaussian before it.

    The shallow dip of a GELU or a SiLU matters only where a whole window is negative.
    """
    if signal.source:
        steps = signal.source[1](_RAMP).diff()
        if steps.clamp_max(0).sum() > -_MOST_DECREASE * steps.sum():
            call.bypass_gain = 1
            return signal.source
    return signal, None


def _pooled(signal: Signal, windows: list[tuple[Tensor, Tensor]], shape: tuple[int, ...]) -> Signal:
    """One axis after another, by pairwise maxima whose span doubles each time."""
    own, state, layout = signal.layout, signal.state, _result_layout(signal, shape)
    assert own.grid and layout.grid
    lengths = [(end - start).double().mean().item() for start, end in windows]
    if own.coarse:
        stride = own.shape[-1] / layout.shape[-1]
        state = _within_cells(signal, lengths, stride, maximum=True)
    lag1, state = state.lag1_variogram, replace(state, lag1_variogram=None)
    grid = list(own.grid)
    centres = layout.centres.view(-1, *layout.grid)
    rest = centres[0].flatten(1)[:, 0] * grid[0] // (own.shape[0] // own.batch.count)
    chosen = [rest]
    if len(rest) != grid[0]:
        state, grid[0] = state.mixed(_along(grid, 0, rest)), len(rest)
    for axis, (starts, ends) in enumerate(windows, 1):
        size, cells = own.shape[axis + 1], grid[axis]
        centre = centres[axis + 1].movedim(axis, 0).flatten(1)[:, 0]
        count = max(1, round(lengths[axis - 1] * cells / size))
        if cells == size:
            first, last = starts[centre].clamp_min(0), ends[centre].clamp_max(size) - 1
        else:
            middle = (starts[centre] + ends[centre]) / 2 * cells / size
            first = (middle - count / 2).round().long().clamp(0, cells - 1)
            last = (first + count - 1).clamp_max(cells - 1)
        span, every = 1, torch.arange(cells)
        while 2 * span <= (last - first).max():
            later = (every + span).clamp_max(cells - 1)
            state = _larger(signal, state, _along(grid, axis, every), _along(grid, axis, later))
            span *= 2
        length = int((last - first).max()) + 1
        halves = _along(grid, axis, first), _along(grid, axis, first.maximum(last + 1 - span))
        state = _larger(signal, state, *halves, ties=(2 * span - length) / length if span > 1 else 0)
        grid[axis] = len(first)
        chosen.append((first + last) // 2)
    if lag1 is not None and layout.coarse:
        lag1 = lag1.view(len(lag1), -1, *own.grid)
        for axis, index in enumerate(chosen):
            lag1 = lag1.index_select(2 + axis, index)
        state = replace(state, lag1_variogram=lag1.flatten(1).minimum(state.var))
    state = replace(state, fine=_fine_grid(signal, lengths, layout))
    return signal.with_state(state, layout)


def _larger(
    signal: Signal, state: GaussianState, first: Tensor, second: Tensor, ties: float = 0
) -> GaussianState:
    """max(x, y) = (x + y)/2 + |x − y|/2, taken to be Gaussian again (Clark 1961).

    Maxima of overlapping windows are equal with probability `ties`, which lowers the mean of |x − y|.
    """
    middle = state.mixed((first + second) / 2)
    if torch.equal(first, second):
        return middle
    difference = state.mixed((first - second) / 2)
    zero_mean = bool((difference.mean.square() <= _ZERO_MEAN * difference.var).all())
    excess = activate(difference.centred() if zero_mean else difference, torch.abs, signal.context)
    inflation = 1 + ties * 2 / (pi - 2)
    mean, var = excess.mean * (1 - ties) ** 0.5, excess.var * inflation
    variogram = excess.variogram * inflation
    return middle + replace(excess, mean=mean, var=var, variogram=variogram, marginal=None)


def _along(grid: list[int], axis: int, index: Tensor) -> Tensor:
    """The matrix that picks `index` along one axis of a grid of positions."""
    positions = torch.arange(prod(grid)).view(grid).index_select(axis, index).flatten()
    return torch.eye(prod(grid), dtype=torch.float64)[positions]


def _within_cells(signal: Signal, windows: Sequence[float], stride: float, maximum: bool) -> GaussianState:
    """The part of a pooling that happens within the cells of a coarse grid."""
    own, state = signal.layout, signal.state
    assert own.grid
    lag1 = state.lag1_or_zero if own.coarse else subgrid.variogram_to_next_cell(state, own)
    sizes = tuple(
        max(1, size / max(1, round(size / spacing))) if spacing > 1 else 1
        for size, spacing in zip(windows, subgrid.spacings(own), strict=True)
    )
    window = subgrid.window(sizes, stride, subgrid.exponent(state, own), maximum)
    state = state.smoothed(lag1 * window.smoothing, own.positions, 1 if maximum else 1 / prod(sizes))
    mean = state.mean + window.mean * lag1.sqrt()
    return replace(state, mean=mean, lag1_variogram=(lag1 * window.lag1_variogram).minimum(state.var))


def _fine_grid(signal: Signal, windows: Sequence[float], layout: SignalLayout) -> FineGrid | None:
    """That of a pooling's result, as if the windows were evenly spaced."""
    geometry = []
    for window, old, new in zip(windows, signal.shape[2:], layout.shape[2:], strict=True):
        if new > old:
            return None
        size, stride = round(window), round(old / new)
        geometry.append((size, stride, max(0, (new - 1) * stride + size - old) // 2, 1))
    return fine_grid_after(signal, geometry, layout)


def _on_grid(signal: Signal, call: RuleCall) -> Signal:
    if call.batch.axis != 0 or signal.shape[1] != call.shape[1] or len(signal.shape) < 3:
        raise UnsupportedError("it does not pool the positions of a batch of channels")
    return signal.on_regular_grid((1,))


def _result_layout(signal: Signal, shape: tuple[int, ...]) -> SignalLayout:
    layout = SignalLayout.regular(shape, signal.layout.batch, (1,), signal.context.positions)
    signal.context.coarsened |= layout.coarse
    return layout if signal.layout.group.numel() == 1 else replace(layout, group=signal.layout.group)

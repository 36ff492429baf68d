"""Concatenation and padding."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from math import isfinite, prod
from operator import add
from typing import Any

import torch
from torch import Tensor

from skipscope.errors import UnsupportedError
from skipscope.graph import ops
from skipscope.graph.elementwise import Function
from skipscope.theory.arithmetic import joint_layout
from skipscope.theory.context import MOST_CHANNEL_GROUPS
from skipscope.theory.gaussian.quadrature import EVEN_NODES
from skipscope.theory.lineage import Lineage
from skipscope.theory.registry import RuleCall, builtin
from skipscope.theory.signal import Signal
from skipscope.theory.signal_layout import Shape, SignalLayout, compressed, constant_map
from skipscope.theory.state import GaussianState, stack_groups

_OVERRUN, _EXTRA_TOKENS = 1.3, 4  # padding or a class token may pass the limit on positions by this much


@builtin("cat", exact=True)
def cat(tensors: Sequence[Signal | Tensor], dim: int = 0, *, call: RuleCall) -> Signal:
    return _join(tensors, dim % len(call.shape), call)


@builtin("stack", exact=True)
def stack(tensors: Sequence[Signal | Tensor], dim: int = 0, *, call: RuleCall) -> Signal:
    dim %= len(call.shape)
    shape = _resized(call.shape, dim, 1)
    parts = [x.reshape(shape) if isinstance(x, Tensor) else x.reshaped(shape, call.batch) for x in tensors]
    return _join(parts, dim, call)


@builtin("pad", exact=True)
def pad(
    input: Signal, pad: Sequence[int], mode: str = "constant", value: float | None = None, *, call: RuleCall
) -> Signal:
    if mode != "constant":
        return input.moved(call.rerun, call.shape, call.batch)
    if not isfinite(value or 0):
        raise UnsupportedError("it pads with a value that is not finite")
    for index, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = len(input.shape) - 1 - index
        start, size = max(0, -before), input.shape[axis] + min(0, before) + min(0, after)
        if size < input.shape[axis]:
            shape = _resized(input.shape, axis, size)
            input = input.moved(lambda each: each.narrow(axis, start, size), shape, call.batch)  # noqa: B023
        if before > 0 or after > 0:
            left, right = (
                torch.tensor(float(value or 0)).expand(_resized(input.shape, axis, max(0, each)))
                for each in (before, after)
            )
            input = _join([left, input, right], axis, call)
    return input


def _join(tensors: Sequence[Signal | Tensor], axis: int, call: RuleCall) -> Signal:
    tensors = [part for part in tensors if 0 not in part.shape]
    if len(tensors) == 1 and isinstance(tensors[0], Signal):
        return tensors[0]
    template = next(part for part in tensors if isinstance(part, Signal))
    if axis == call.batch.axis:
        raise UnsupportedError("it joins tensors along the batch")
    parts = [part if isinstance(part, Signal) else template.from_tensor(part) for part in tensors]
    shape = _resized(template.shape, axis, sum(part.shape[axis] for part in parts))
    along_units = any(part.layout.unit.shape[axis] > 1 for part in parts) or (
        _interleaves(axis, call) and template.layout.unit.shape[axis - 1] > 1
    )
    if along_units and all(part.layout.position.shape[axis] == 1 for part in parts):
        result = _join_channels(parts, axis, shape, call)
        if any("max" in user.op for user in call.node.outputs[0].users) and (
            function := _shared_function(parts)
        ):
            result.source = _join_channels([part.chain[0] for part in parts], axis, shape, call), function
        return result
    return _join_positions(parts, axis, shape, call)


def _shared_function(parts: list[Signal]) -> Function | None:
    """The function of earlier signals that all parts are, if any. A maximum is best taken before it."""
    functions = [part.source[1] for part in parts if part.source]
    values = [function(2 * EVEN_NODES) for function in functions]
    return functions[0] if len(functions) == len(parts) and all(map(values[0].equal, values)) else None


def _interleaves(axis: int, call: RuleCall) -> bool:
    """Whether a stack on a new last axis is at once merged with the axis before it, as in a rotation."""
    merged = (*call.shape[:-2], prod(call.shape[-2:]))
    users = call.node.outputs[0].users
    last = call.node.op == "stack" and axis == len(call.shape) - 1
    return (
        last
        and bool(users)
        and all(user.op in ops.RESHAPES and user.outputs[0].shape == merged for user in users)
    )


def _join_channels(parts: list[Signal], axis: int, shape: Shape, call: RuleCall) -> Signal:
    """Each part keeps its own channel groups. Past a few, those of the most similar scale are pooled."""
    slim = [part.with_layout(_slice_of(part.layout, axis)) for part in parts]
    position = joint_layout(slim).position
    states = [part.reindex(replace(part.layout, position=position, grid=None)).state for part in parts]
    group = _concatenated_apart(
        [part.layout.group for part in parts], [len(x.mean) for x in states], parts, axis
    )
    units = [part.layout.unit for part in parts]
    counts = [int(each.max()) + 1 for each in units]
    unit = _concatenated_apart(units, counts, parts, axis)
    channels = group.flatten().bincount().double()
    if len(channels) > MOST_CHANNEL_GROUPS:
        states, merged = _merge_groups(states, channels)
        group, call.exact = merged[group], False
    lineage = Lineage.joint(
        part.lineage.moved((count - end, -count), part.layout.per_input(part.layout.unit)[0])
        for part, count, end in zip(parts, counts, accumulate(counts), strict=True)
    )
    layout = SignalLayout(shape, call.batch, position, unit, group)
    return Signal.of(stack_groups(states), lineage, layout, call.context)


def _merge_groups(states: list[GaussianState], channels: Tensor) -> tuple[list[GaussianState], Tensor]:
    """Sorts the groups by scale, and cuts at the largest steps. Also gives each old group's new index."""
    sizes = torch.cat([state.power.mean(1).clamp_min(1e-300).log() + 2 * state.log_scale for state in states])
    order = sizes.argsort()
    cuts = torch.zeros(len(order), dtype=torch.long)
    cuts[1 + sizes[order].diff().topk(MOST_CHANNEL_GROUPS - 1).indices] = 1
    merged = torch.empty_like(cuts).scatter_(0, order, cuts.cumsum(0))
    singles = [each.regrouped(row[None]) for each in states for row in torch.eye(len(each.mean)).double()]
    pooled = []
    for group in range(MOST_CHANNEL_GROUPS):
        first, *others = (merged == group).nonzero().flatten().tolist()
        state, count = singles[first], channels[first]
        for index in others:
            weights = torch.stack([count, channels[index]])
            count = weights.sum()
            state = stack_groups([state, singles[index]]).regrouped(weights[None] / count)
        pooled.append(state)
    return pooled, merged


def _join_positions(parts: list[Signal], axis: int, shape: Shape, call: RuleCall) -> Signal:
    """Past the limit, neighbouring positions are merged."""
    counts = [part.layout.positions for part in parts]
    total = sum(counts)
    most = call.context.positions
    positions = total if total <= _OVERRUN * most + _EXTRA_TOKENS else most
    call.context.coarsened |= positions < total
    merged = torch.arange(total) * positions // total
    kept = torch.eye(total, dtype=torch.float64)[torch.searchsorted(merged, torch.arange(positions))]
    state = _placed(parts, kept.split(counts, 1), call)
    maps = [ids[part.layout.position] for part, ids in zip(parts, merged.split(counts), strict=True)]
    position = _concatenated(maps, parts, axis)
    unit = max((part.layout.unit for part in parts), key=Tensor.numel)
    if any(part.layout.unit.shape[axis] > 1 for part in parts):
        unit = _concatenated([part.layout.unit for part in parts], parts, axis)
    layout = SignalLayout(shape, call.batch, position, unit, constant_map(shape))
    return Signal.of(state, Lineage.joint(part.lineage for part in parts), layout, call.context)


def _placed(parts: list[Signal], blocks: Sequence[Tensor], call: RuleCall) -> GaussianState:
    """Each part at the positions that its (new, old) block gives.

    Parts that are linear maps of one state are one such map together. The others are taken as independent.
    """
    matrices: dict[GaussianState, Tensor] = {}
    earlier: list[Signal] = []
    for part, block in zip(parts, blocks, strict=True):
        base, matrix = (part if len(part.state.mean) == 1 else part.with_state(part.pooled())).as_image()
        if base not in matrices:
            related = [each for each in earlier if each.lineage.overlaps(part.lineage)]
            if any(each.shape == part.shape for each in related):
                raise UnsupportedError("its parts are different functions of one signal")
            call.exact &= not related
            earlier.append(part)
        matrices[base] = block @ matrix + matrices.get(base, 0)
    return reduce(add, (base.mixed(matrix) for base, matrix in matrices.items()))


def _concatenated(maps: list[Tensor], parts: list[Signal], axis: int) -> Tensor:
    common = tuple(torch.broadcast_shapes(*(_resized(each.shape, axis, 1) for each in maps)))
    pieces = [
        each.expand(_resized(common, axis, part.shape[axis])) for each, part in zip(maps, parts, strict=True)
    ]
    return compressed(torch.cat(pieces, axis))


def _concatenated_apart(maps: list[Tensor], counts: list[int], parts: list[Signal], axis: int) -> Tensor:
    """Each map's indices continue after the `counts` of those before it."""
    return _concatenated([each + sum(counts[:index]) for index, each in enumerate(maps)], parts, axis)


def _slice_of(layout: SignalLayout, axis: int) -> SignalLayout:
    zero = constant_map(layout.shape)
    return SignalLayout(_resized(layout.shape, axis, 1), layout.batch, layout.position, zero, zero)


def _resized(shape: Any, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])

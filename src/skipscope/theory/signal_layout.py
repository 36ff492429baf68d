"""Which point and which unit of a state each element of a tensor is.

Transposing, reshaping or slicing a tensor moves only these maps, and leaves the covariance alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod

import numpy as np
import torch
from torch import Tensor

from skipscope.errors import UnsupportedError
from skipscope.graph import BatchAxis

Shape = tuple[int, ...]
_MOST_SAMPLES, _SAMPLED_FEATURES, _USUAL_POSITIONS = 32, 4096, 64
Dims = int | Sequence[int] | None


@dataclass(frozen=True, eq=False)
class SignalLayout:
    """Each map broadcasts to `shape`, and has size 1 along the axes on which it does not vary."""

    shape: Shape
    batch: BatchAxis
    position: Tensor
    unit: Tensor
    group: Tensor
    grid: Shape | None = None
    """If the positions are a regular grid: its size along each axis that is not a unit axis."""

    @staticmethod
    @lru_cache(maxsize=128)
    def regular(shape: Shape, batch: BatchAxis, unit_axes: Shape, most: int) -> SignalLayout:
        """A grid of all real positions or, if there are more than `most`, a coarser grid of cells."""
        if batch.axis in unit_axes:
            raise UnsupportedError("its units share an axis with the inputs")
        sizes = {axis: size for axis, size in enumerate(shape) if axis not in unit_axes}
        sizes[batch.axis] //= batch.count
        cells = {}
        for done, axis in enumerate(sorted(sizes, key=sizes.__getitem__)):
            cells[axis] = max(1, min(sizes[axis], int(most ** (1 / (len(sizes) - done)) + 1e-9)))
            most //= cells[axis]
        zero = position = unit = constant_map(shape)
        for axis, size in enumerate(shape):
            index = torch.arange(size).view([-1 if each == axis else 1 for each in range(len(shape))])
            if axis in unit_axes:
                unit = unit * size + index
            elif cells[axis] > 1:
                if axis == batch.axis:
                    index = index // (batch.step * batch.count) * batch.step + index % batch.step
                position = position * cells[axis] + index * cells[axis] // sizes[axis]
        return SignalLayout(shape, batch, position, unit, zero, tuple(cells[axis] for axis in sizes))

    @cached_property
    def position_fractions(self) -> Tensor:
        return _fractions(self.position)

    @cached_property
    def group_fractions(self) -> Tensor:
        return _fractions(self.group)

    @cached_property
    def positions(self) -> int:
        return self.position_fractions.shape[0]

    @property
    def unit_axes(self) -> Shape:
        """The axes along which only the unit changes."""
        sizes = zip(self.unit.shape, self.position.shape, strict=True)
        return tuple(axis for axis, (units, positions) in enumerate(sizes) if units > 1 and positions == 1)

    @property
    def coarse(self) -> bool:
        """Whether each cell of this regular grid stands for several real positions."""
        return self.positions * self.batch.count * self.unit.numel() < prod(self.shape)

    def per_input(self, tensor: Tensor) -> Tensor:
        """A tensor that broadcasts to `shape`, as (inputs or 1, the rest of the batch axis, other axes)."""
        tensor = tensor.view([1] * (len(self.shape) - tensor.ndim) + list(tensor.shape))
        if tensor.shape[self.batch.axis] in (1, self.batch.count):
            return tensor.movedim(self.batch.axis, 0).unsqueeze(1)
        return self.batch.split(tensor)

    @cached_property
    def centres(self) -> Tensor:
        """(axes, positions): the central element of each cell, on the axes of `per_input` after the first."""
        position = self.per_input(self.position)[0]
        unit = self.per_input(self.unit)[0]
        unit = unit[tuple(slice(None if size > 1 else 1) for size in position.shape)].expand_as(position)
        coordinates = torch.ones_like(position).nonzero().T
        position = position.flatten()
        totals = torch.zeros(len(coordinates), self.positions).index_add_(1, position, coordinates.float())
        means = totals / position.bincount(minlength=self.positions)
        distances = (coordinates - means[:, position]).square().sum(0).double()
        order = (distances + 1e9 * unit.flatten()).argsort(stable=True)  # by unit, and then by distance
        first = torch.zeros(self.positions, dtype=torch.long)
        first.scatter_reduce_(0, position[order], torch.arange(len(order)), "amin", include_self=False)
        return coordinates[:, order[first]]

    def samples(self, features: int, most: int = _SAMPLED_FEATURES) -> Tensor:
        """(axes, positions, samples): real positions of each cell, which all lie alike within their cells.

        Moments that are averaged over them stand for the whole cell. There are fewer where each has many
        `features`, and only the centre unless this is a coarse, regular grid.
        """
        scale = max(1, _USUAL_POSITIONS / self.positions)  # so that each input's moments are as precise
        count = int(scale * min(_MOST_SAMPLES, most / max(1, features)))
        count = min(count, 4 * (self.position.numel() - 1) // self.positions)  # more would repeat themselves
        if not (self.grid and self.coarse and count > 1):
            return self.centres[..., None]
        position = self.per_input(self.position)[0]
        last = torch.tensor(position.shape)[:, None, None] - 1
        cells = torch.tensor([len(each.unique()) for each in self.centres])[:, None, None]
        offsets = torch.quasirandom.SobolEngine(len(last)).draw(count).T[:, None] + 0.5 / count
        within = (self.centres[..., None] * cells // (last + 1) + offsets) * (last + 1) / cells
        return within.long().minimum(last)

    def read(self, tensor: Tensor) -> Tensor:
        """A map's entries at `centres`."""
        tensor = self.per_input(tensor)[0]
        indices = zip(self.centres, tensor.shape, strict=True)
        return tensor[tuple(index.clamp_max(size - 1) for index, size in indices)]

    def reduction_weights(self, axes: Iterable[int]) -> tuple[Tensor, Tensor]:
        """For a mean over `axes`: each element's new position, and the (new, old) matrix of weights."""
        axes = sorted(axes)
        if all(self.position.shape[axis] == 1 for axis in axes):
            return self.position, torch.eye(self.positions, dtype=torch.float64)
        last = tuple(range(-len(axes), 0))
        moved = self.position.movedim(axes, last)
        members = moved.reshape(-1, prod(self.position.shape[axis] for axis in axes))
        counts = torch.zeros(len(members), self.positions, dtype=torch.float64)
        counts.scatter_add_(1, members, counts.new_ones(()).expand(members.shape))
        distinct, member = counts.neg().unique(dim=0, return_inverse=True)
        shape = [1 if axis in axes else size for axis, size in enumerate(self.position.shape)]
        return compressed(member.view(shape)), distinct / -members.shape[1]

    def moved(self, move: Callable[[Tensor], Tensor], shape: Shape, batch: BatchAxis) -> SignalLayout:
        """The layout after an operation that only moves elements."""
        position, unit, group = (
            compressed(move(each.expand(self.shape))) if each.numel() > 1 else each.view([1] * len(shape))
            for each in (self.position, self.unit, self.group)
        )
        if shape[batch.axis] == batch.count:  # if inputs select different positions, use the first input's
            position = position.narrow(batch.axis, 0, 1)
        return SignalLayout(shape, batch, position, unit, group)

    def reshaped(self, shape: Shape, batch: BatchAxis) -> SignalLayout:
        maps = (_reshaped(each, self.shape, shape) for each in (self.position, self.unit, self.group))
        return SignalLayout(shape, batch, next(maps), next(maps), next(maps))

    def with_new_units(self, shape: Shape, position: Tensor) -> SignalLayout:
        """The layout after a matrix product that replaces the units on the last axis."""
        heads = self.unit[..., :1].unique(return_inverse=True)[1]
        unit = heads * shape[-1] + torch.arange(shape[-1])
        return SignalLayout(shape, self.batch, position, unit, constant_map(shape))

    def broadcast(self, shape: Shape) -> SignalLayout:
        if shape == self.shape:
            return self
        extra = len(shape) - len(self.shape)
        lead = (None,) * extra
        batch = replace(self.batch, axis=self.batch.axis + extra)
        return SignalLayout(shape, batch, self.position[lead], self.unit[lead], self.group[lead])


def neighbours(coordinates: Tensor, axis: int) -> Tensor:
    """Coordinates, moved to the adjacent real position along one of their axes."""
    moved = coordinates.clone()
    moved[axis] += torch.where(moved[axis] > 0, -1, 1)
    return moved


def axes_within_inputs(shape: Shape, batch: BatchAxis, dim: Dims) -> Shape:
    """The axes that an operator's `dim` names, in order. The batch axis is refused."""
    dims = range(len(shape)) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = tuple(sorted(each % len(shape) for each in dims))
    if batch.axis in axes:
        raise UnsupportedError("it mixes different inputs of the batch")
    return axes


def constant_map(shape: Shape) -> Tensor:
    return torch.zeros([1] * len(shape), dtype=torch.long)


def same(first: Tensor, second: Tensor) -> bool:
    return first is second or torch.equal(first, second)


def compressed(tensor: Tensor) -> Tensor:
    """A map, cut to size 1 along each axis on which it does not vary."""
    for axis in sorted(range(tensor.ndim), key=tensor.stride):
        if tensor.shape[axis] > 1:
            first = tensor.narrow(axis, 0, 1)
            if not tensor.stride(axis) or (
                torch.equal(first, tensor.narrow(axis, -1, 1)) and (tensor == first).all()
            ):
                tensor = first
    return tensor.contiguous()


def refined(first: Tensor, second: Tensor) -> Tensor:
    """The map that separates any two elements that one of the given maps separates."""
    if second.numel() == 1 or same(first, second):
        return first
    if first.numel() == 1:
        return second
    return (first * (second.max() + 1) + second).unique(return_inverse=True)[1]


def _fractions(indices: Tensor) -> Tensor:
    return torch.from_numpy(np.bincount(indices.numpy().ravel()) / indices.numel())


def _reshaped(indices: Tensor, before: Shape, after: Shape) -> Tensor:
    """Reshapes a map, expanding it only within the runs of axes that are merged or split."""
    if indices.numel() == 1:
        return indices.view([1] * len(after))
    expanded, target = list(indices.shape), [1] * len(after)
    start = new_start = 0
    for end in range(1, len(before) + 1):
        size = prod(before[:end])
        new_end = next(
            (each for each in range(new_start, len(after) + 1) if prod(after[:each]) == size), None
        )
        if new_end is not None:
            if prod(indices.shape[start:end]) > 1:
                expanded[start:end], target[new_start:new_end] = before[start:end], after[new_start:new_end]
            start, new_start = end, new_end
    return compressed(indices.expand(expanded).reshape(target))


def usual_unit_axes(shape: Shape, batch: BatchAxis) -> Shape:
    """The second axis of images, and the last of anything else."""
    axis = 1 if len(shape) > 3 and batch.axis == 0 else len(shape) - 1
    return (axis if axis != batch.axis else 0,)

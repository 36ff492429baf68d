"""Which site and which unit of a field each element of a tensor is.

Transposing, reshaping or slicing a tensor moves only these maps, and leaves the covariance alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod

import torch
from torch import Tensor

from skipscope.graph import BatchAxis

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Layout:
    """Each map broadcasts to `shape`, and has size 1 along the axes on which it does not vary."""

    shape: Shape
    batch: BatchAxis
    place: Tensor
    unit: Tensor
    kind: Tensor
    grid: Shape | None = None
    """If the places are a regular grid: its size along each axis that is not a unit axis."""

    @staticmethod
    @lru_cache(maxsize=128)
    def regular(shape: Shape, batch: BatchAxis, unit_axes: Shape, most: int) -> Layout:
        """A place for each position, or for each cell of a coarser grid if there are more than `most`."""
        sizes = {axis: size for axis, size in enumerate(shape) if axis not in unit_axes}
        sizes[batch.axis] //= batch.count
        cells = {}
        for done, axis in enumerate(sorted(sizes, key=sizes.__getitem__)):
            cells[axis] = max(1, min(sizes[axis], int(most ** (1 / (len(sizes) - done)) + 1e-9)))
            most //= cells[axis]
        zero = place = unit = torch.zeros([1] * len(shape), dtype=torch.long)
        for axis, size in enumerate(shape):
            index = torch.arange(size).view([-1 if each == axis else 1 for each in range(len(shape))])
            if axis in unit_axes:
                unit = unit * size + index
            elif cells[axis] > 1:
                if axis == batch.axis:
                    index = index // (batch.step * batch.count) * batch.step + index % batch.step
                place = place * cells[axis] + index * cells[axis] // sizes[axis]
        return Layout(shape, batch, place, unit, zero, tuple(cells[axis] for axis in sizes))

    @cached_property
    def place_shares(self) -> Tensor:
        return _shares(self.place)

    @cached_property
    def kind_shares(self) -> Tensor:
        return _shares(self.kind)

    @property
    def places(self) -> int:
        return len(self.place_shares)

    @property
    def unit_axes(self) -> Shape:
        """The axes along which only the unit changes."""
        sizes = zip(self.unit.shape, self.place.shape, strict=True)
        return tuple(axis for axis, (units, places) in enumerate(sizes) if units > 1 and places == 1)

    @property
    def coarse(self) -> bool:
        """Whether the places of this regular layout stand for several positions each."""
        return self.places * self.batch.count * self.unit.numel() < prod(self.shape)

    def per_input(self, tensor: Tensor) -> Tensor:
        """A tensor that broadcasts to `shape`, as (inputs or 1, the rest of the batch axis, other axes)."""
        tensor = tensor.view([1] * (len(self.shape) - tensor.ndim) + list(tensor.shape))
        if tensor.shape[self.batch.axis] in (1, self.batch.count):
            return tensor.movedim(self.batch.axis, 0).unsqueeze(1)
        return self.batch.split(tensor)

    @cached_property
    def spots(self) -> Tensor:
        """(axes, places): the middle of each place, on the axes of `per_input` after the first."""
        place = self.per_input(self.place)[0]
        unit = self.per_input(self.unit)[0]
        unit = unit[tuple(slice(None if size > 1 else 1) for size in place.shape)].expand_as(place).flatten()
        coordinates = torch.ones_like(place).nonzero().T
        place = place.flatten()
        totals = torch.zeros(len(coordinates), self.places).index_add_(1, place, coordinates.float())
        centres = totals / place.bincount(minlength=self.places)
        order = ((coordinates - centres[:, place]).square().sum(0).double() + 1e9 * unit).argsort(stable=True)
        first = torch.zeros(self.places, dtype=torch.long)
        first.scatter_reduce_(0, place[order], torch.arange(len(order)), "amin", include_self=False)
        return coordinates[:, order[first]]

    def read(self, tensor: Tensor, spots: Tensor | None = None) -> Tensor:
        """A map's entries at `spots`."""
        tensor = self.per_input(tensor)[0]
        spots = self.spots if spots is None else spots
        return tensor[
            tuple(index.clamp_max(size - 1) for index, size in zip(spots, tensor.shape, strict=True))
        ]

    def groups(self, axes: Iterable[int]) -> tuple[Tensor, Tensor]:
        """The groups that reducing over `axes` makes: each element's group, and (groups, places) shares."""
        axes = sorted(axes)
        if all(self.place.shape[axis] == 1 for axis in axes):
            return self.place, torch.eye(self.places, dtype=torch.float64)
        last = tuple(range(-len(axes), 0))
        moved = self.place.movedim(axes, last)
        members = moved.reshape(-1, prod(self.place.shape[axis] for axis in axes))
        counts = torch.zeros(len(members), self.places, dtype=torch.float64)
        counts.scatter_add_(1, members, counts.new_ones(()).expand(members.shape))
        distinct, group = counts.neg().unique(dim=0, return_inverse=True)
        shape = [1 if axis in axes else size for axis, size in enumerate(self.place.shape)]
        return compressed(group.view(shape)), distinct / -members.shape[1]

    def moved(self, move: Callable[[Tensor], Tensor], shape: Shape, batch: BatchAxis) -> Layout:
        """The layout after an operation that only moves elements."""
        place, unit, kind = (
            compressed(move(each.expand(self.shape))) if each.numel() > 1 else each.view([1] * len(shape))
            for each in (self.place, self.unit, self.kind)
        )
        if shape[batch.axis] == batch.count:  # where inputs pick different places, the first speaks for all
            place = place.narrow(batch.axis, 0, 1)
        return Layout(shape, batch, place, unit, kind)

    def reshaped(self, shape: Shape, batch: BatchAxis) -> Layout:
        maps = (_reshaped(each, self.shape, shape) for each in (self.place, self.unit, self.kind))
        return Layout(shape, batch, next(maps), next(maps), next(maps))

    def broadcast(self, shape: Shape) -> Layout:
        if shape == self.shape:
            return self
        extra = len(shape) - len(self.shape)
        lead = (None,) * extra
        batch = replace(self.batch, axis=self.batch.axis + extra)
        return Layout(shape, batch, self.place[lead], self.unit[lead], self.kind[lead])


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
    """The map that tells apart what either of two maps tells apart."""
    if second.numel() == 1 or same(first, second):
        return first
    if first.numel() == 1:
        return second
    return (first * (second.max() + 1) + second).unique(return_inverse=True)[1]


def _shares(indices: Tensor) -> Tensor:
    return indices.flatten().bincount().double() / indices.numel()


def _reshaped(indices: Tensor, before: Shape, after: Shape) -> Tensor:
    """Reshapes a map, expanding it only within the runs of axes that are merged or split."""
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

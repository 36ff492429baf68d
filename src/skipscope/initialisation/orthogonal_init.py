"""Initialises the directions of new weights. Their scale is set afterwards, on real inputs."""

from __future__ import annotations

import math
from collections import Counter
from itertools import pairwise

import torch
from torch import Tensor

from skipscope.graph import Node
from skipscope.initialisation.plan import RepairPlan, Target
from skipscope.initialisation.writable_layers import WritableLayer

PIXEL_MIXING = 1.0
"""The variance off the centres of all a stack's kernels together, relative to one kernel's."""
_FULL_WIDENINGS = 4  # convolutions that fill new channels from their whole kernel
_MIN_RANK = 8  # dropout calls for redundancy, but a classifier needs at least this many features


class OrthogonalInit:
    """Initialises the layers of a plan, in order, so that those on the main path compose to an isometry."""

    def __init__(self, plan: RepairPlan, generator: torch.Generator) -> None:
        self.plan, self.generator = plan, generator
        main = [layer for layer, each in plan.layers.items() if each.main and layer.kind == "linear"]
        self.off_centre = 0.0 if plan.rerouted else min(1.0, PIXEL_MIXING / max(len(main), 1))
        widenings = [after for before, after in pairwise(main) if after.width > before.width]
        self.full = {*main[:1], *widenings[:_FULL_WIDENINGS], *(layer for layer in main if layer.strided)}
        uses = Counter(layer.weight.identity for layer in main if layer.weight)
        self.repeated = {identity for identity, count in uses.items() if count > 1}
        # Where widths go up and down, or dropout calls for redundancy, the signal fills only a subspace.
        # Each layer then has a basis, whose first columns span it, and reads the basis of the one before.
        narrows = any(after.width < before.width for before, after in pairwise(main))
        self.aligned = (narrows and bool(widenings)) or plan.noise > 1
        self.bases: dict[WritableLayer | None, Tensor] = {}
        self.shared: dict[tuple[Node, torch.Size], Tensor] = {}

    def filters(self, layer: WritableLayer, target: Target, width: int) -> Tensor:
        """[width, inputs of one group, *kernel], for the channels of one target."""
        layer_plan = self.plan.layers[layer]
        inputs, *kernel = layer.filters.shape[1:]
        if target.shared_with or target is not layer_plan.target or not layer_plan.main:
            rows = self.orthogonal(width, inputs * math.prod(kernel))
            if target.shared_with:
                rows = self.shared.setdefault((target.shared_with, rows.shape), rows)
            return rows.view(width, inputs, *kernel)
        groups = layer.groups if width == layer.width else 1
        rows_each = width // groups
        features = rows_each // 2 if target.point.mirrored else rows_each
        sources = inputs // 2 if layer_plan.reads_pairs else inputs
        filters = torch.cat([self._isometry(layer, features, sources, kernel) for _ in range(groups)])
        if layer_plan.reads_pairs:
            filters = _paired(filters, 1, filters.new_zeros(len(filters), inputs % 2, *kernel))
        if target.point.mirrored:
            filters = _paired(filters, 0, filters[: width % 2])
        return filters

    def orthogonal(self, rows: int, columns: int) -> Tensor:
        """A random matrix with orthonormal rows or columns, in time proportional to its size.

        It is a Hartley matrix, cos + sin of 2πij/n, with rows and columns shuffled and their signs drawn.
        """
        size = max(rows, columns)
        angles = torch.arange(size) * (2 * math.pi / size)
        table = (angles.cos() + angles.sin()) / math.sqrt(size)
        left, right = (torch.randperm(size, generator=self.generator)[:count] for count in (rows, columns))
        signs = torch.randint(2, (rows + columns,), generator=self.generator) * 2.0 - 1
        return table[torch.outer(left, right).remainder_(size)].mul_(signs[:rows, None]).mul_(signs[rows:])

    def _isometry(self, layer: WritableLayer, features: int, sources: int, kernel: list[int]) -> Tensor:
        """One group's map from the features that it reads to those that it writes."""
        area = math.prod(kernel)
        if area > 1 and layer in self.full:
            return self.orthogonal(features, sources * area).view(features, sources, *kernel)
        filters = torch.zeros(features, sources, *kernel)
        middle = filters
        for size in kernel:
            middle = middle.select(2, size // 2)
        middle.copy_(self._mixing(layer, features, sources))
        if area == 1 or (layer.weight and layer.weight.identity in self.repeated):
            return filters
        around = torch.randn(filters.shape, generator=self.generator)
        around *= math.sqrt(self.off_centre) * filters.norm() / around.norm()
        return filters * math.sqrt(1 - self.off_centre) + around

    def _mixing(self, layer: WritableLayer, features: int, sources: int) -> Tensor:
        if self.plan.rerouted and self.plan.layers[layer].previous:
            return torch.eye(features, sources)
        if not self.aligned or layer.groups > 1:
            return self.orthogonal(features, sources)
        rank = min(features, sources, max(_MIN_RANK, round(features / max(self.plan.noise, 1))))
        before = self.bases.get(self.plan.layers[layer].previous)
        if before is None or len(before) != sources:
            before = self.orthogonal(sources, rank)
        self.bases[layer] = self.orthogonal(features, features)
        with torch.autocast("cpu", enabled=False):
            return self.bases[layer][:, :rank] @ before[:, :rank].T


def _paired(filters: Tensor, axis: int, spare: Tensor) -> Tensor:
    """Each slice along `axis` followed by its negative, then `spare` to fill an odd width."""
    pairs = torch.stack([filters, -filters], axis + 1).flatten(axis, axis + 1)
    return torch.cat([pairs, spare], axis)

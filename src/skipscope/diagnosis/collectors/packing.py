"""Finds out whether examples that are packed into one row read each other.

Positions that start again show where each example ends. The tokens of one are changed, and the next one's
features should then stay as they are.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor

from skipscope.diagnosis.collectors.passes import Passes, has_changed
from skipscope.diagnosis.facts import collector
from skipscope.graph import Node, Value
from skipscope.graph.layers import norm, uses_batch_statistics, weight_layer
from skipscope.graph.nodes import ancestors

_LATEST_START = 2
"""Positions are counted from 0, 1 or 2."""
_SHORTEST = 3
"""The length of an example that can be probed."""


@dataclass(frozen=True)
class PackedMixing:
    position: int
    """In its row, that of an example which reads the one before it."""


class Packing(NamedTuple):
    """Two neighbours in a row of tokens: one from `start`, and the next from `boundary`."""

    tokens: Value
    features: Value
    row: int
    start: int
    boundary: int

    @classmethod
    def find(cls, data: Mapping[Value, Tensor], nodes: Iterable[Node]) -> "Packing | None":
        """Among a model's inputs. `nodes` are those of its operations that may be run."""
        tables = {value: each.cpu().long() for value, each in data.items() if _is_table(each)}
        for (source, tokens), (_, positions) in permutations(tables.items(), 2):
            fits = positions.shape in (tokens.shape, (1, tokens.shape[1]))
            if fits and _counts_up(positions) and not _counts_up(tokens):
                place = _neighbours(tokens, positions.expand_as(tokens))
                features = _last_features(nodes, source.shape) if place else None
                if place and features and source in ancestors([features]):
                    return cls(source, features, *place)
        return None

    def mixing(self, tokens: Tensor, run: Callable[[Tensor], Tensor | None]) -> PackedMixing | None:
        """`run` gives the features for some tokens. The first and the last of an example may be markers.

        Those stay, since the model may make its mask from them.
        """
        inner, altered = slice(self.start + 1, self.boundary - 1), tokens.clone()
        kinds, counts = tokens[self.row].cpu().long().unique(return_counts=True)
        ends = tokens[self.row, [self.start, self.start + 1, self.boundary - 1, self.boundary]].cpu().long()
        is_plain = ~torch.isin(kinds, ends)
        if not is_plain.any():
            return None
        altered[self.row, inner] = int(kinds[is_plain][counts[is_plain].argmin()])

        def next_example(given: Tensor) -> Tensor | None:
            features, later = run(given), slice(self.boundary + 1, self.boundary + _SHORTEST)
            batch = self.features.batch
            axis = batch.axis if batch else int(self.features.shape[:2] != self.tokens.shape)
            return None if features is None else features.movedim(axis, 0)[self.row, later].cpu()

        before, after = next_example(tokens), next_example(altered)
        if before is None or after is None or not has_changed(before, after):
            return None
        again = next_example(tokens)
        return None if again is None or has_changed(before, again) else PackedMixing(self.boundary)


@collector
def packed_mixing(passes: Passes) -> PackedMixing | None:
    data = dict(zip(passes.graph.sources, passes.batch.tensors, strict=True))
    if (found := Packing.find(data, passes.graph.nodes)) is None:
        return None
    tokens = data[found.tokens]

    def run(given: Tensor) -> Tensor | None:
        batch = passes.batch.map(lambda each: given if each is tokens else each)
        return passes.numbers([found.features], batch, eval_mode=False).get(found.features)

    return found.mixing(tokens, run)


def _is_table(tensor: Tensor) -> bool:
    is_integer = tensor.dtype in (torch.long, torch.int, torch.short, torch.uint8)
    return is_integer and tensor.layout == torch.strided and tensor.ndim == 2 and tensor.numel() > 0


def _counts_up(table: Tensor) -> bool:
    """Whether each number follows the last, starts again, or stays as padding does."""
    steps = table.diff()
    is_regular = (steps == 1) | (steps == 0) | (table[:, 1:] <= _LATEST_START)
    return bool(is_regular.all() and table.max() > _LATEST_START and (steps == 1).sum() > (steps < 0).sum())


def _neighbours(tokens: Tensor, positions: Tensor) -> tuple[int, int, int] | None:
    """The row, the start and the boundary of the first two examples that are long enough, and no padding."""
    found = []
    for row, numbers in enumerate(positions):
        cuts = [0, *((numbers.diff() != 1).nonzero()[:, 0] + 1).tolist(), len(numbers)]
        for start, boundary, end in zip(cuts, cuts[1:], cuts[2:], strict=False):
            is_long = min(boundary - start, end - boundary) >= _SHORTEST
            if is_long and all(
                len(tokens[row, a:b].unique()) > 1 for a, b in ((start, boundary), (boundary, end))
            ):
                found.append((row, start, boundary))
    if not found:
        return None
    rows, _, boundaries = torch.tensor(found).T
    # A count with a fixed period may be an hour or an image's column, unless a token marks its turns too.
    is_periodic = len(positions[rows, boundaries - 1].unique()) == 1
    is_marked = any(len(tokens[rows, boundaries - back].unique()) == 1 for back in (0, 1))
    return found[0] if is_marked or not is_periodic else None


def _last_features(nodes: Iterable[Node], shape: tuple[int, ...]) -> Value | None:
    """The last with a vector for each token, before batch statistics or a router let the tokens compete."""
    found = None
    for node in (each for each in nodes if each.outputs[0].weighted):
        if uses_batch_statistics(node) or not all(each.dtype.is_floating_point for each in node.outputs):
            break
        layer = weight_layer(node) or norm(node)
        if layer and layer.axis == -1 and layer.input.shape[:-1] in (shape, shape[::-1]):
            found = layer.input
    return found

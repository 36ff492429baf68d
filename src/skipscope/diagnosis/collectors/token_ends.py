"""Notes, for a language model, where each stretch of targets ends and which token the inputs have there."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import permutations

import torch
from torch import Tensor

from skipscope.capture import Batch
from skipscope.graph import Graph, ops
from skipscope.measurement.loss import IGNORED, ignored_label

_MOST_BATCHES, _FEWEST_TARGETS = 32, 2


@dataclass
class TokenEnds:
    """A stretch is a run of targets in a row. One that the end of its row cuts off does not count."""

    ignored: int
    """The label that the loss passes over."""
    batches: int = 0
    targets: Counter[int] = field(default_factory=Counter)
    last: Counter[int] = field(default_factory=Counter)
    """The last target of each stretch."""
    following: Counter[int] = field(default_factory=Counter)
    """The masked token after it."""
    rows: int = 0
    prompted_rows: int = 0
    """Those whose first positions have no target."""
    unpadded_batches: int = 0
    """Those whose longest row has just one masked token at its end."""
    _seen: int = 0

    @classmethod
    def of(cls, graph: Graph) -> "TokenEnds":
        losses = (each for each in graph.recorded if each.op in ops.CLASS_LOSSES)
        return cls(next(map(ignored_label, losses), IGNORED))

    def add(self, batch: Batch) -> None:
        self._seen += 1
        if self._seen > _MOST_BATCHES or (found := self._aligned(batch)) is None:
            return
        tokens, active = found
        ends = active[:, :-1] & ~active[:, 1:]
        self.batches, self.rows = self.batches + 1, self.rows + len(tokens)
        self.targets.update(tokens[active].tolist())
        self.last.update(tokens[:, :-1][ends].tolist())
        self.following.update(tokens[:, 1:][ends].tolist())
        self.prompted_rows += int((~active[:, :2].any(1)).sum())
        self.unpadded_batches += bool(ends[:, -1].any() and not active[:, -1].any())

    def _aligned(self, batch: Batch) -> tuple[Tensor, Tensor] | None:
        """The input tokens, and which of them are targets. The labels may already have been shifted."""
        given = (each for each in (*batch.tensors, *batch.target_tensors) if each.layout == torch.strided)
        tables = (each for each in given if each.dtype == torch.long and each.ndim == 2)
        pairs = (pair for pair in permutations(tables, 2) if pair[0].shape == pair[1].shape)
        for tokens, labels in (map(Tensor.cpu, pair) for pair in pairs):
            for shift in 0, 1:
                later, wanted = tokens[:, shift:], labels[:, : labels.shape[1] - shift]
                active = wanted != self.ignored
                is_text = later.shape[1] > 2 and later.numel() and later.min() >= 0 and later.max() > 1
                if is_text and active.sum() >= _FEWEST_TARGETS and (later == wanted)[active].all():
                    return later, active
        return None

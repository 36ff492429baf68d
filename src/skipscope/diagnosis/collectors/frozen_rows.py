"""Looks for untrained rows in a frozen output layer or embedding, among those of the frequent targets."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from skipscope.capture import LazyTensor
from skipscope.diagnosis.collectors.batches import BatchSearch
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.facts import collector
from skipscope.graph import Graph, Value, ops
from skipscope.graph.layers import weight_layer
from skipscope.graph.nodes import ancestors
from skipscope.measurement.loss import ignored_label
from skipscope.trials.loss_graph import predictions_behind

Sign = Literal["alike", "mean", "zero", "fresh"]

_FEWEST_USES, _LEAST_SHARE = 4, 1e-3
"""Those of a frequent target."""
_ROWS, _FEWEST_ROWS, _FEWEST_COLUMNS = 256, 8, 16
"""So many rows stand for a table. In a narrow one, rows may be alike by chance."""
_SAME, _NEAR_MEAN = 0.02, 0.15
"""Distances, relative to that of a typical row from the mean. The mean is known only from a sample."""
_CHANCE, _OTHER_SIZE = 4, 1.5
"""In standard errors, and as a factor."""


@dataclass(frozen=True)
class FrozenRows:
    weight: Value
    is_output: bool
    sign: Sign
    """What shows that they are untrained."""
    rows: tuple[int, ...]
    share: float
    """Of all targets."""


@collector
def frozen_rows(network: Network, search: BatchSearch) -> FrozenRows | None:
    return untrained_rows(network.graph, search, lambda weight: weight.tensor)


@torch.no_grad()
def untrained_rows(
    graph: Graph, search: BatchSearch, numbers: Callable[[Value], Tensor | None]
) -> FrozenRows | None:
    """`numbers` gives a weight, on any device. Only a few hundred of its rows are read."""
    loss = next((each for each in graph.recorded if each.op in ops.CLASS_LOSSES), None)
    logits = loss.inputs[0] if loss else graph.output
    labels = loss.inputs[1].tensor if loss else None
    targets = torch.zeros(0, dtype=torch.long, device="cpu")
    if loss and labels is not None and not (labels.is_floating_point() or isinstance(labels, LazyTensor)):
        targets = labels[labels != ignored_label(loss)].cpu().long()
    counts = search.token_ends.targets or Counter(targets.tolist())
    least = max(_FEWEST_USES, _LEAST_SHARE * counts.total())
    for weight, is_output in _frozen_tables(graph, logits):
        table = numbers(weight)
        rows = sorted(row for row, count in counts.items() if count >= least and 0 <= row < weight.shape[0])
        if not rows or table is None or table.shape != weight.shape or isinstance(table, LazyTensor):
            continue
        for sign, marked in _signs(table, torch.tensor(rows, device="cpu")):
            if len(marked) and (is_output or (sign == "alike" and _must_differ(marked, targets))):
                share = sum(counts[row] for row in marked.tolist()) / counts.total()
                return FrozenRows(weight, is_output, sign, tuple(marked.tolist()), share)
    return None


def _frozen_tables(graph: Graph, logits: Value) -> Iterator[tuple[Value, bool]]:
    """Those with a row for each class, to which no adapter is added, and whether each makes the logits."""
    heads = predictions_behind([logits])
    layers = [layer for each in heads if each.node and (layer := weight_layer(each.node))]
    if not layers or layers[0].axis != -1:
        return
    classes = layers[0].weight.shape[layers[0].transposed]
    lookups = (each.inputs[-1] for each in graph.nodes if each.op == "embedding")
    embeddings = [each for each in lookups if each.shape[0] == classes]
    for weights, is_output in ([each.weight for each in layers], True), (embeddings, False):
        behind = ancestors(weights)
        tables = [each for each in behind if each.parameter]
        is_plain = all(each.node is None or each.node.op in ops.MOVES for each in behind)
        if is_plain and len(tables) == 1 and len(shape := tables[0].shape) == 2 and shape[0] == classes:
            is_wide = classes >= _FEWEST_ROWS and shape[1] >= _FEWEST_COLUMNS
            if is_wide and not tables[0].requires_grad:
                yield tables[0], is_output


def _signs(table: Tensor, rows: Tensor) -> Iterator[tuple[Sign, Tensor]]:
    """Each with the rows that show it."""

    def read(indices: Tensor) -> Tensor:
        return table.detach().index_select(0, indices.to(table.device)).cpu().double()

    def spread_over(start: int, end: int) -> Tensor:
        return read(torch.linspace(start, end - 1, min(end - start, _ROWS), device="cpu").round().long())

    own, sample = read(rows), spread_over(0, len(table))
    mean = sample.mean(0)
    typical = (sample - mean).norm(dim=1).square().mean().sqrt()
    others = torch.cat([rows - 1, rows, rows + 1]).clamp(0, len(table) - 1).unique()
    yield "alike", rows[(torch.cdist(own, read(others)) < _SAME * typical).sum(1) > 1]
    yield "zero", rows[own.norm(dim=1) < _SAME * typical]
    yield "mean", rows[(own - mean).norm(dim=1) < _NEAR_MEAN * typical]
    old = spread_over(0, len(table) // 2)
    unlike = rows[_unlike(own, old) & (rows >= len(table) // 2)]
    if len(unlike) and _is_fresh(block := spread_over(int(unlike[0]), len(table)), old):
        yield "fresh", unlike if _unlike(block, old).all() else unlike[:0]


def _unlike(rows: Tensor, old: Tensor) -> Tensor:
    """Which are of another size than all the old ones, or lack the direction that all those share."""
    sizes, usual = rows.norm(dim=1), old.norm(dim=1)
    along, shared = (torch.cosine_similarity(each, old.mean(0), dim=1) for each in (rows, old))
    has_other_size = (sizes * _OTHER_SIZE < usual.quantile(0.02)) | (sizes > _OTHER_SIZE * usual.max())
    return has_other_size | (along < shared.quantile(0.02) - _CHANCE / math.sqrt(rows.shape[1]))


def _is_fresh(block: Tensor, old: Tensor) -> bool:
    """Whether the rows are as independent draws are: unrelated to each other, and to the old ones' mean."""
    directions = torch.nn.functional.normalize(torch.cat([block, old.mean(0, keepdim=True)]))
    cosines = (directions @ directions.T).fill_diagonal_(0)
    return bool(cosines.abs().max() < (_CHANCE + 1) / math.sqrt(block.shape[1]))


def _must_differ(tokens: Tensor, targets: Tensor) -> bool:
    """As inputs, tokens need not be told apart if the same one always follows, as an end does an answer."""
    return len(tokens) > 1 and len(targets[1:][torch.isin(targets[:-1], tokens)].unique()) > 1

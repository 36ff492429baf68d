"""Searches the batches for values that spoil the loss, and notes the classes in each."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from skipscope._utils.global_state import fork_rng
from skipscope.capture import Batch
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.passes import Objective, Passes
from skipscope.diagnosis.collectors.token_ends import TokenEnds
from skipscope.diagnosis.facts import Facts, collector
from skipscope.errors import SkipscopeError
from skipscope.measurement.loss import IGNORED
from skipscope.trials.loss_graph import REPLAY_ERRORS, LossGraph
from skipscope.trials.training_setup import BatchId, TrainingSetup
from skipscope.trials.training_steps import loss_on

FEWEST_ALIKE = 8
"""Fewer examples may be of one class by chance."""
_MOST_BATCHES, _MOST_NUMBERS = 500, 2**25
"""The search ends after this many batches, or numbers in them."""
_SPREAD_BATCHES = 12
"""So many more, from all over the epoch, show whether it is sorted by class."""
_MOST_SUSPECTS = 3
"""If the loss copes with this many batches that look bad in one way, it was written for them."""
_OUTLIER = 1000
"""A value, or a loss, so many times the first batch's largest is an outlier."""

Class = tuple[float, ...]
FlawKind = Literal["inputs", "targets", "no_target", "no_such_class", "outlier", "loss"]
"""The first two and the last name what is NaN or infinite."""


@dataclass(frozen=True)
class Flaw:
    """What is wrong with one batch."""

    kind: FlawKind
    example: int | None = None
    value: float | None = None
    classes: int = 0
    batch: BatchId = BatchId()  # noqa: RUF009


@dataclass(frozen=True)
class BatchSearch:
    classes: tuple[Class | None, ...]
    """For each batch that was read, the class of all its examples."""
    flaw: Flaw | None
    """The first that spoils the loss."""
    is_partial: bool
    """It ended before the epoch did."""
    has_one_class: bool
    token_ends: TokenEnds

    @property
    def batches(self) -> int:
        return len(self.classes)


@collector
def batch_search(setup: TrainingSetup, facts: Facts) -> BatchSearch:
    search = _Search(facts)
    with fork_rng():
        with closing(setup.batches()) as batches:
            is_partial = search.read_epoch(batches) or setup.is_cut
        classes = search.classes
        if is_partial and not search.flaw and classes.count(None) <= len(classes) / 2:  # they look sorted
            with closing(setup.spread_batches(_SPREAD_BATCHES, len(classes))) as batches:
                any(search.finds_flaw(batch, None) for batch in batches)
    is_one_class = search.examples >= FEWEST_ALIKE and len(set(classes)) == 1 and None not in classes
    is_one_class = is_one_class and bool(facts.get(Objective))
    return BatchSearch(tuple(classes), search.flaw, is_partial, is_one_class, search.token_ends)


@collector
def first_flaw(search: BatchSearch) -> Flaw | None:
    return search.flaw


class _Search:
    def __init__(self, facts: Facts) -> None:
        self.classes: list[Class | None] = []
        self.flaw: Flaw | None = None
        self.token_ends = TokenEnds.of(facts[Network].graph)
        self.examples, self._facts, self._harmless = 0, facts, Counter[FlawKind]()

    def read_epoch(self, batches: Iterator[Batch]) -> bool:
        """Whether a limit has ended it."""
        numbers = 0
        for position, batch in enumerate(batches):
            if position == _MOST_BATCHES or numbers > _MOST_NUMBERS:
                return True
            numbers += sum(each.numel() for each in (*batch.tensors, *batch.target_tensors))
            if self.finds_flaw(batch, position):
                break
        return False

    def finds_flaw(self, batch: Batch, position: int | None) -> bool:
        self.examples += batch.count
        self.classes.append(_only_class(batch))
        self.token_ends.add(batch)
        flaw = next(_flaws(self._facts, batch), None) if self._facts.get(Passes) else None
        if flaw and self._harmless[flaw.kind] < _MOST_SUSPECTS:
            self._harmless[flaw.kind] += 1
            if _spoils_loss(self._facts, batch):
                self.flaw = replace(flaw, batch=BatchId(position=position))
        return self.flaw is not None


def harmful_flaw(facts: Facts, batch: Batch) -> Flaw | None:
    flaw = next(_flaws(facts, batch), None)
    return flaw if flaw and _spoils_loss(facts, batch) else None


def _only_class(batch: Batch) -> Class | None:
    """That of all its examples, as a number or as a row of zeros and ones."""
    labels = batch.labels
    if labels is None or labels.shape[:1] != (batch.count,) or labels.ndim > 2 or (labels != labels[0]).any():
        return None
    is_number = not labels.is_floating_point() and labels[0].numel() == 1
    return tuple(labels[0].flatten().tolist()) if is_number or ((labels == 0) | (labels == 1)).all() else None


def _flaws(facts: Facts, batch: Batch) -> Iterator[Flaw]:
    """What may be wrong with a batch."""
    if found := batch.non_finite():
        yield Flaw("targets" if found[0] == "labels" else "inputs", _example(batch, found[1]))
    if not facts.get(Objective):
        return
    losses, labels = facts.get(LossGraph), batch.labels
    for targets in _dense(batch.target_tensors or batch.tensors[1:]):
        first = targets.flatten()[:1]
        is_constant = targets.numel() > 1 and bool((targets == first).all())
        keeps_all = is_constant and targets.dtype != torch.long and first == 1  # a full mask
        if not targets.numel() or (is_constant and not keeps_all):
            yield Flaw("no_target", value=first.item() if targets.numel() else None)
    if labels is not None and not labels.is_floating_point() and losses and losses.classes > 1:
        invalid = (labels.long() >= losses.classes) | ((labels < 0) & (labels != IGNORED))
        if invalid.any():
            yield Flaw("no_such_class", _example(batch, invalid), int(labels[invalid][0]), losses.classes)
    tensors = (_dense([*each.tensors, *each.target_tensors]) for each in (batch, facts[Batch]))
    for tensor, usual in zip(*tensors, strict=False):
        if tensor.is_floating_point() and usual.numel():
            outliers = tensor.abs() > _OUTLIER * max(float(usual.abs().max()), 1)
            if outliers.any():
                yield Flaw("outlier", _example(batch, outliers), float(tensor[outliers][0]))
    is_sound = math.isfinite(facts[Network].profile.loss or 0.0)
    if losses and is_sound and (marked := _not_finite_in_loss(losses, batch)) is not None:
        yield Flaw("loss", _example(batch, marked))


@torch.no_grad()
def _not_finite_in_loss(losses: LossGraph, batch: Batch) -> Tensor | None:
    """Where the loss first gives NaN, on this batch's targets and the first batch's predictions."""
    if not (losses.data and losses.is_small):
        return None
    try:
        known = losses.run(losses.data_of(batch))
    except REPLAY_ERRORS:  # such as a mask that selects another number of entries
        return None
    if losses.total(known).isfinite():
        return None
    return next((each.isnan() for each in known.values() if each.isnan().any()), torch.tensor(True))


def _dense(tensors: list[Tensor]) -> list[Tensor]:
    return [each for each in tensors if each.layout == torch.strided]


def _example(batch: Batch, marked: Tensor) -> int | None:
    axis = batch.axis_in(marked)
    return int(axis.split(marked).nonzero()[0, 0]) if axis else None


def _spoils_loss(facts: Facts, batch: Batch) -> bool:
    """Whether the loss is huge, or it or its gradient is not finite. Without a loss, any flaw does."""
    passes, objective = facts[Passes], facts.get(Objective)
    if objective is None:
        return True
    weights = [each for each in passes.setup.model.parameters() if each.requires_grad]
    with passes.preserved(), torch.enable_grad():
        try:
            loss = loss_on(passes.setup, passes.graph, objective.loss, batch)
        except SkipscopeError:
            return True
        if not (loss.isfinite() and loss.requires_grad and weights and batch.non_finite()):
            usual = abs(facts[Network].profile.loss or 0.0)
            return not loss.isfinite() or abs(float(loss.detach())) > _OUTLIER * usual > 0
        gradients = torch.autograd.grad(loss, weights, allow_unused=True)
        return not all(each.to_dense().isfinite().all() for each in gradients if each is not None)

"""Compares the gradients of the loss's terms, at the weights that they share."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from skipscope.diagnosis.collectors.passes import Objective, Passes
from skipscope.diagnosis.collectors.risk import Risk
from skipscope.diagnosis.facts import collector
from skipscope.graph import Value
from skipscope.graph.nodes import ancestors
from skipscope.measurement.loss import total_of
from skipscope.trials.loss_graph import LossGraph, predictions_behind
from skipscope.trials.objective_kind import ObjectiveKind

DROWNING, CLEARLY_DROWNING = 4, 100
"""Ratios of two terms' gradients. The first explains a failure, and the second foretells one."""
_SMALL_FACTOR = 0.5
"""A side task that was given a smaller weight is meant to count for little."""


@dataclass(frozen=True)
class _Terms:
    """Those that read the same predictions and data, such as all the penalties on the weights."""

    values: tuple[Value, ...]
    predictions: frozenset[Value]
    fits_data: bool
    norms: dict[int, float]
    """That of their gradient, by the position of each weight at which it is not zero."""


@dataclass(frozen=True)
class DrownedTerm:
    """The gradient of `strong` is so many times that of `weak`, which fits the data."""

    ratio: float
    strong: Value
    weak: Value


@collector
def drowned_term(
    passes: Passes, objective: Objective, losses: LossGraph, risk: Risk, kind: ObjectiveKind
) -> DrownedTerm | None:
    """An adversarial term, or a policy's, is often meant to be small."""
    groups = _gradients(passes, objective, losses) if kind.must_beat_constant else []
    worst = max(_pairs(groups, losses), key=lambda each: each.ratio, default=None)
    least = DROWNING if risk.verdict == "healthy" else CLEARLY_DROWNING
    return worst if worst and worst.ratio > least else None


def _gradients(passes: Passes, objective: Objective, losses: LossGraph) -> list[_Terms]:
    by_sources = defaultdict(list)
    for term in losses.terms:
        data = losses.data_behind([term]) if term.weighted else []
        by_sources[frozenset(predictions_behind([term])), tuple(data)].append(term)
    if len(by_sources) < 2:
        return []
    weights = [each for each in passes.setup.model.parameters() if each.requires_grad]
    factors, groups = losses.factors, []
    with passes.preserved(), torch.enable_grad():
        graph = passes.record(losses.terms, grad=True, loss=objective.loss)
        kept = {node.key: node.outputs[0].tensor for node in graph.recorded}
        for (predictions, fitted), terms in by_sources.items():
            again = (
                (kept.get(term.node.key), factors[term]) for term in terms if term.node and term in factors
            )
            parts = [each * factor for each, factor in again if each is not None and each.requires_grad]
            found = (
                torch.autograd.grad(total_of(parts), weights, retain_graph=True, allow_unused=True)
                if parts and weights
                else ()
            )
            sizes = (0.0 if each is None else float(each.to_dense().float().norm()) for each in found)
            norms = {index: size for index, size in enumerate(sizes) if size}
            groups.append(_Terms(tuple(terms), predictions, bool(fitted), norms))
    return groups


def _pairs(groups: list[_Terms], losses: LossGraph) -> Iterator[DrownedTerm]:
    hidden = ancestors([losses.graph.output]) - {losses.graph.output}
    fitting = [each for each in groups if each.fits_data]
    main = [each for each in fitting if losses.main in each.predictions]
    for weak in fitting:
        factor = sum(
            float(losses.factors[term].abs().sum()) for term in weak.values if term in losses.factors
        )
        is_regulariser = weak not in main and weak.predictions <= hidden
        if is_regulariser or (factor < _SMALL_FACTOR and main != [weak]):
            continue
        for strong in (each for each in groups if not (each.fits_data and _is_second_call(weak, each))):
            if shared := strong.norms.keys() & weak.norms.keys():
                sizes = [math.hypot(*(each.norms[index] for index in shared)) for each in (strong, weak)]
                yield DrownedTerm(sizes[0] / sizes[1], strong.values[0], weak.values[0])


def _is_second_call(weak: _Terms, strong: _Terms) -> bool:
    """Whether the same head gives both for other inputs, as for a term of consistency, which starts small."""
    return _heads(weak) == _heads(strong) and weak.predictions.isdisjoint(strong.predictions)


def _heads(terms: _Terms) -> set[frozenset[str]]:
    """The names of their weights."""
    layers = (each.node for each in terms.predictions if each.node)
    return {value.parameters for node in layers for value in node.inputs if value.parameters}

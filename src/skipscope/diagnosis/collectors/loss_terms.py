"""How large the gradient of each term of the loss is, at each weight."""

from collections import defaultdict
from dataclasses import dataclass

import torch

from skipscope.diagnosis.collectors.passes import Objective, Passes
from skipscope.diagnosis.facts import collector
from skipscope.graph import Value
from skipscope.measurement.loss import total_of
from skipscope.trials.loss_graph import LossGraph, predictions_behind


@dataclass(frozen=True)
class Terms:
    """Those that read the same predictions and data, such as all the penalties on the weights."""

    values: tuple[Value, ...]
    predictions: frozenset[Value]
    fits_data: bool
    norms: dict[int, float]
    """That of their gradient, by the position of each weight at which it is not zero."""


@dataclass(frozen=True)
class TermGradients:
    groups: tuple[Terms, ...]


@collector
def term_gradients(passes: Passes, objective: Objective, losses: LossGraph) -> TermGradients | None:
    by_sources = defaultdict(list)
    for term in losses.terms:
        data = losses.data_behind([term]) if term.weighted else []
        by_sources[frozenset(predictions_behind([term])), tuple(data)].append(term)
    if len(by_sources) < 2:
        return None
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
            groups.append(Terms(tuple(terms), predictions, bool(fitted), norms))
    return TermGradients(tuple(groups))

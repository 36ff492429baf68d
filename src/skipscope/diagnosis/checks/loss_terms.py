"""Checks that each term of the loss pairs predictions with their own targets, and has its say."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch

from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.fault import Fault
from skipscope.diagnosis.loss_graph import (
    REPLAY_ERRORS,
    LossGraph,
    Numbers,
    compares_examples,
    crossed_operands,
    is_prediction,
    predictions_behind,
    rolled,
)
from skipscope.graph import Value
from skipscope.graph.nodes import ancestors
from skipscope.measurement.loss import total_of
from skipscope.report.format import number
from skipscope.report.phrases import listed

Terms = tuple[Value, ...]
"""Those that read the same predictions and data, such as all the penalties on the weights."""

_ROUNDING = 100
"""A sum in another order may differ by so many units of the last place."""
_DROWNED, _CLEARLY_DROWNED = 4, 100
"""Ratios of two terms' gradients. The first explains a failure, and the second foretells one."""
_SMALL_FACTOR = 0.5
"""A side task that was given a smaller weight is meant to count for little."""
_USUAL_DECAY, _LARGEST_USUAL_DECAY = 0.01, 0.1
_SHRINKING = 0.8
"""The cosine, between the weights' change and the direction to zero, at which decay is all that happens."""


def loss_broadcast(evidence: Evidence) -> Fault | None:
    """Shapes broadcast inside the loss, so that it no longer matters which target is whose."""
    if (losses := evidence.losses) is None:
        return None
    count = losses.graph.inputs
    for term in losses.terms:
        behind = ancestors([term], is_prediction)
        nodes = [node for node in losses.nodes if node.outputs[0] in behind]
        node = next((node for node in nodes if crossed_operands(node, count)), None)
        # A loss between two distributions, such as the maximum mean discrepancy, rightly ignores the pairing.
        between_sets = any(
            compares_examples(each, count) and not losses.data_behind(each.inputs) for each in nodes
        )
        if (
            node
            and losses.data_behind([term])
            and not between_sets
            and _ignores_pairing(losses, term, crossed_operands(node, count))
        ):
            first, second = (value.shape for value in crossed_operands(node, count))
            return Fault(
                "failing" if len(losses.terms) == 1 else evidence.severity_of_cause,
                evidence.last_row,
                f"In {evidence.operation(node)}, shapes {first} and {second} broadcast to "
                f"{tuple(torch.broadcast_shapes(first, second))}. Each example meets every other's target, "
                "so the best prediction is their average.",
                "Give both the same shape, with squeeze or unsqueeze.",
            )
    return None


@torch.no_grad()
def _ignores_pairing(losses: LossGraph, term: Value, operands: list[Value]) -> bool:
    """Whether the term stays the same when the predictions, or an operand made of targets, change places."""
    given = losses.random_predictions()
    try:
        known = losses.run(given)
        changes = [rolled(given)]
        fixed = [value for value in operands if not value.requires_grad]
        if len(fixed) > 1:  # a target network's values may meet the rewards
            fixed = [value for value in fixed if not value.weighted]
        if len(fixed) == 1 and (targets := known.get(fixed[0], fixed[0].tensor)) is not None:
            moved = rolled({fixed[0]: targets})
            changes += [] if torch.equal(moved[fixed[0]], targets) else [given | moved]
        paired, *unpaired = (float(losses.run(each)[term].sum()) for each in (given, *changes))
    except REPLAY_ERRORS:  # the loss refuses the made-up predictions
        return False
    tolerance = min(_ROUNDING * torch.finfo(term.dtype).eps, 0.01)
    return any(math.isclose(paired, each, rel_tol=tolerance) for each in unpaired)


def unbalanced_loss(evidence: Evidence) -> Fault | None:
    """One term's gradient, or the weight decay, drowns that of a term which fits the data."""
    if (losses := evidence.losses) is None:
        return None
    limit = _DROWNED if evidence.fails and evidence.risk.verdict == "healthy" else _CLEARLY_DROWNED
    worst = max(_ratios(evidence, losses), key=lambda each: each[0], default=None)
    if worst is None or not worst[0] > limit:
        return _stiff_penalty(evidence, losses) or _weight_decay(evidence)
    ratio, strong, weak = worst
    return Fault(
        evidence.severity_of_cause,
        evidence.last_row,
        f"One term of the loss, {_name(strong[0])}, has a gradient {number(ratio)} times that of "
        f"{_name(weak[0])} on the weights that they share, and drowns it.",
        f"Give it a weight about {number(ratio)} times smaller, and check that both terms are means or both "
        "are sums.",
    )


def _ratios(evidence: Evidence, losses: LossGraph) -> Iterator[tuple[float, Terms, Terms]]:
    """How much larger the first terms' gradient is than that of the second, which fit the data."""
    by_sources = defaultdict(list)
    for term in losses.terms:
        data = losses.data_behind([term]) if term.weighted else []
        by_sources[frozenset(predictions_behind([term])), tuple(data)].append(term)
    if len(by_sources) < 2:
        return
    factors, hidden = losses.real_gradients, ancestors([losses.graph.output]) - {losses.graph.output}
    norms = _gradient_norms(evidence, [tuple(terms) for terms in by_sources.values()], factors)
    for (predictions, fitted), weak in zip(by_sources, norms, strict=True):
        factor = sum(float(factors[term].abs().sum()) for term in weak if term in factors)
        is_main = (
            losses.main in predictions
            and sum(losses.main in each and bool(data) for each, data in by_sources) == 1
        )
        is_regulariser = losses.main not in predictions and predictions <= hidden
        if not fitted or is_regulariser or (factor < _SMALL_FACTOR and not is_main):
            continue
        for strong in norms:
            if shared := norms[strong].keys() & norms[weak].keys():
                sizes = [math.hypot(*(norms[terms][index] for index in shared)) for terms in (strong, weak)]
                yield sizes[0] / sizes[1], strong, weak


@torch.enable_grad()
def _gradient_norms(
    evidence: Evidence, groups: list[Terms], factors: Numbers
) -> dict[Terms, dict[int, float]]:
    """The norm of each group's gradient, at each weight where it is not zero."""
    weights = [each for each in evidence.setup.model.parameters() if each.requires_grad]
    norms = {}
    with evidence.passes.preserved():
        graph = evidence.passes.record(sum(groups, ()), grad=True, loss=evidence.loss)
        kept = {node.key: node.outputs[0].tensor for node in graph.recorded}
        for terms in groups:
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
            norms[terms] = {index: size for index, size in enumerate(sizes) if size}
    return norms


def _name(term: Value) -> str:
    if not term.weighted or term.node is None:
        return "the penalty on the weights"
    layers = {value.node.name or value.node.module for value in predictions_behind([term]) if value.node}
    first, *others = sorted(layers)
    return (
        f"the {term.node.op} after {listed([first, *others] if len(others) < 3 else [first, 'other layers'])}"
    )


def _stiff_penalty(evidence: Evidence, losses: LossGraph) -> Fault | None:
    """A divergence or an entropy has no gradient at the start, but drowns the rest once the output moves."""
    main = losses.main
    terms = [term for term in losses.terms if main in predictions_behind([term])]
    fitting = [term for term in terms if losses.data_behind([term])]
    if (
        evidence.trace is None
        or evidence.fails is False
        or not 0 < len(fitting) < len(terms)
        or not main.requires_grad
    ):
        return None
    with torch.enable_grad():
        moved = (losses.predictions[main] + losses.random_predictions()[main]).requires_grad_()
        known = losses.run({main: moved})
        if not all(known[term].requires_grad for term in terms):
            return None
        factors = torch.autograd.grad(losses.total(known), [known[term] for term in terms], retain_graph=True)
        sizes = {
            term: float(
                torch.autograd.grad(known[term], moved, factor, retain_graph=True, materialize_grads=True)[
                    0
                ].norm()
            )
            for term, factor in zip(terms, factors, strict=True)
        }
    strong = max(sizes, key=sizes.__getitem__)
    ratio = sizes[strong] / (sum(sizes.get(term, 0.0) for term in fitting) or math.inf)
    if not ratio > _DROWNED:
        return None
    return Fault(
        evidence.severity_of_cause,
        evidence.last_row,
        f"One term of the loss, {_name(strong)}, holds the output where it is: once that moves, the term's "
        f"gradient is {number(ratio)} times that of the fit to the data.",
        "Give it a far smaller weight, and check that both terms are means or both are sums.",
    )


def _weight_decay(evidence: Evidence) -> Fault | None:
    decay = max((group.get("weight_decay") or 0.0 for group in evidence.setup.groups), default=0.0)
    # Where the gradient has vanished, any decay is all that happens, and is not to blame.
    is_large = decay >= _USUAL_DECAY if evidence.risk.verdict == "healthy" else decay > _LARGEST_USUAL_DECAY
    if not (evidence.trace and evidence.fails and is_large and evidence.trace.shrinkage > _SHRINKING):
        return None
    return Fault(
        evidence.severity_of_cause,
        evidence.last_row,
        f"The optimiser's weight decay of {decay:g} drowns the loss's gradient: in the trial, the weights "
        "did little but shrink.",
        "Lower it to about 1e-4 for SGD and Adam, or 0.01 for AdamW.",
    )

"""Checks that the loss suits the output, pairs it with its own targets, and gives each term its say."""

import math
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor

from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.fault import Fault
from skipscope.diagnosis.loss_graph import REPLAY_ERRORS, LossGraph, is_prediction, predictions_behind, rolled
from skipscope.graph import Node, Value, ops
from skipscope.graph.nodes import ancestors
from skipscope.measurement.angles import root_mean_square as rms
from skipscope.measurement.loss import total_of
from skipscope.report.format import number

_TAKE_LOGITS = {
    *("cross_entropy", "softmax", "log_softmax", "logsumexp", "exp", "sigmoid", "log_sigmoid", "softplus"),
    *("binary_cross_entropy_with_logits", "multilabel_soft_margin_loss", "soft_margin_loss"),
}
_TAKE_LOG_PROBABILITIES = {"nll_loss", "kl_div", "ctc_loss"}
_NORMALISING = {"softmax", "log_softmax", "logsumexp", "exp"}
_LARGE_LOGITS = 20.0
_HIGH_FLOOR = 0.25
"""With perfect logits, a sound loss falls well below this fraction of its first value."""
_CANCELLED = 1e-3
"""The gradient of a softmax sums to zero over its axis, but for this fraction of rounding error."""
_OPPOSED = -0.3
"""The cosine, between the loss's pull and the targets, below which it pushes away from them."""
_DROWNED, _CLEARLY_DROWNED = 4, 100
"""Ratios of two terms' gradients. The first explains a failure, and the second foretells one."""


def loss_mismatch(evidence: Evidence) -> Fault | None:
    """The output's form does not suit the loss."""
    losses = evidence.losses
    if losses is None or not evidence.graph.loss_values:
        return None
    for test in (_not_log_probabilities, _squashed_twice, _wrong_axis, _maximised, _logits_as_probabilities):
        if found := test(evidence, losses):
            return Fault(evidence.severity_of_cause, evidence.last_row, *found)
    return None


@torch.no_grad()
def _not_log_probabilities(evidence: Evidence, losses: LossGraph) -> tuple[str, str] | None:
    for node in losses.nodes:
        if node.op in _TAKE_LOG_PROBABILITIES and node.inputs[0].weighted:
            given = losses.run(losses.random_predictions())[node.inputs[0]]
            if (given > 0.01).any():
                kind = "logits" if (given < 0).any() else "probabilities"
                return (
                    f"{evidence.operation(node)} takes log-probabilities, but is given {kind}.",
                    "Apply log_softmax to the logits, or pass the logits themselves to cross_entropy.",
                )
    return None


def _squashed_twice(evidence: Evidence, losses: LossGraph) -> tuple[str, str] | None:
    """Numbers that can never be far apart are taken for logits, so the loss can never be small."""
    takers = [node for node in losses.nodes if node.op in _TAKE_LOGITS and node.inputs[0].requires_grad]
    takers = [node for node in takers if node.inputs[0].weighted and not _is_unbounded(node.inputs[0])]
    if not takers or not losses.data:
        return None
    with torch.no_grad():
        known = losses.run(losses.random_predictions(_LARGE_LOGITS))
    for node in takers:
        given = known[node.inputs[0]]
        low, high = map(float, given.aminmax())
        probabilities = high - low < 1.01 and min(abs(low), abs(high)) < 0.01 and max(-low, high) > 0.9
        squashed = probabilities or (max(-low, high) < 1.01 and given.abs().median() > 0.99)
        if (
            squashed
            and (floor := losses.floor())
            > _HIGH_FLOOR * min(float(losses().detach()), math.log(losses.classes + 1))
            > 0
        ):
            return (
                f"{evidence.operation(node)} takes logits, but is given "
                f"{'probabilities' if probabilities else 'numbers between -1 and 1'}, "
                f"so no prediction can be confident and the loss cannot fall below {number(floor)}.",
                "Remove the softmax, sigmoid or tanh before the loss, and apply it only when you predict.",
            )
    return None


def _is_unbounded(value: Value) -> bool:
    """Whether it is plainly a prediction itself. This spares a pass through a language model's loss."""
    while value.node and value.node.op in ops.MOVES:
        value = value.node.inputs[0]
    return is_prediction(value)


def _wrong_axis(evidence: Evidence, losses: LossGraph) -> tuple[str, str] | None:
    """A softmax ignores a shift along its axis, so that is the one over which the gradient sums to zero."""
    main, classes = losses.main, losses.classes
    node = next(
        (
            node
            for node in losses.nodes
            if node.op in (*_NORMALISING, "cross_entropy") and node.inputs[0].weighted
        ),
        None,
    )
    if node is None or classes < 2 or not losses.data or any(map(_compares_examples, losses.nodes)):
        return None
    gradient = losses.gradients(losses.random_predictions()).get(main)
    if gradient is None or not gradient.any():
        return None
    axes = [
        axis
        for axis, size in enumerate(main.shape)
        if size > 1 and rms(gradient.float().sum(axis)) < _CANCELLED * rms(gradient)
    ]
    right = len(main.shape) + losses.class_axis
    if not axes or axes == [right]:
        return None
    wrong = next(axis for axis in axes if axis != right)
    over_batch = main.batch is not None and wrong == main.batch.axis
    # Positions are the classes of a heat map or a pointer, and then the loss can reach zero.
    if not over_batch and (
        evidence.setup.batch.labels is None
        or not losses.is_small
        or losses.floor() < _HIGH_FLOOR * math.log(classes)
        or _pull(evidence, losses, classes=True) is None
    ):
        return None
    return (
        f"{evidence.operation(node)} normalises over {'the batch' if over_batch else f'axis {wrong}'}, but "
        f"the {classes:,} classes lie along axis {right} of {main.shape}.",
        f"Take the softmax over the classes, with dim={right}.",
    )


def _maximised(evidence: Evidence, losses: LossGraph) -> tuple[str, str] | None:
    pull = _pull(evidence, losses, classes=True)
    if pull is None:
        pull = _pull(evidence, losses, classes=False)
        # One number for each example may be a distance, which rightly falls where the target says "same".
        if (
            pull is not None
            and math.prod(losses.main.shape) <= losses.graph.inputs
            and losses().detach() >= 0
        ):
            return None
    if pull is None or pull > _OPPOSED:
        return None
    return (
        "The loss is smallest for wrong predictions: its gradient pushes the outputs away from their "
        "targets.",
        "Change its sign. An optimiser minimises, so a likelihood, a similarity or a reward needs a minus.",
    )


def _pull(evidence: Evidence, losses: LossGraph, *, classes: bool) -> float | None:
    """The cosine between the direction in which the loss pulls the main prediction, and the targets."""
    main, labels = losses.main, evidence.setup.batch.labels
    if labels is None or any(group.get("maximize") for group in evidence.setup.groups):
        return None
    entries = math.prod(main.shape)
    if classes:
        if (
            labels.is_floating_point()
            or losses.classes < 2
            or labels.numel() * losses.classes != entries
            or labels.max() >= losses.classes
        ):
            return None
    elif labels.numel() != entries or losses.graph.output not in losses.values:
        return None
    at = main if classes else losses.graph.output
    gradient = losses.gradients(losses.random_predictions(0.1)).get(at)
    if gradient is None or gradient.numel() != entries or not gradient.isfinite().all():
        return None
    pull, labels = -gradient.float(), labels.to(gradient.device).nan_to_num()
    if classes:
        pull = pull.movedim(losses.class_axis, -1).reshape(labels.numel(), -1)
        pull = pull - pull.mean(1, keepdim=True)
        return float(
            pull.gather(1, labels.long().clamp(min=0).view(-1, 1)).sum() / (pull.norm(dim=1).sum() + 1e-30)
        )
    pull, wanted = pull.flatten(), labels.float().flatten()
    return float(F.cosine_similarity(pull - pull.mean(), wanted - wanted.mean(), dim=0, eps=1e-30))


def _logits_as_probabilities(evidence: Evidence, losses: LossGraph) -> tuple[str, str] | None:
    """Raw scores are clamped into a logarithm, or merely averaged, as if they had been normalised."""
    for node in losses.nodes:
        source = node.inputs[0].node if node.op in ("log", "binary_cross_entropy") else None
        while source and (source.op in ops.MOVES or (source.op == "add" and len(source.inputs) == 1)):
            source = source.inputs[0].node
        if (
            source
            and source.op in ("clamp", "clamp_min")
            and _is_unbounded(source.inputs[0])
            and (losses.run()[source.inputs[0]] < 0).any()
        ):
            return (
                f"{evidence.operation(node)} takes probabilities, but is given logits that were only "
                "clamped, which leaves many of them no gradient.",
                "Apply a softmax or a sigmoid in place of the clamp, or use a loss that takes logits.",
            )
    linear = ops.MOVES | {"mul", "neg", "mean", "sum", "div", "take_along_dim"}
    if (
        all(node.op in linear for node in losses.nodes if node.outputs[0].weighted)
        and (_pull(evidence, losses, classes=True) or 0) > 0.9
    ):
        return (
            "The loss is the logit of each right class, with nothing to normalise it, so it falls for ever "
            "without telling the classes apart.",
            "Apply log_softmax to the logits first, or use cross_entropy.",
        )
    return None


def _broadcasts_batch(node: Node, count: int) -> list[Value]:
    """The operands of an operation in which each example of one meets every example of the other."""
    operands = [value for value in node.inputs if value.varies and value.shape]
    pairwise = (
        node.op in ops.ELEMENTWISE
        or node.op.endswith("_loss")
        or node.op in ("broadcast_tensors", "xlogy", "kl_div", "cosine_similarity", "pairwise_distance", "eq")
    )
    if len(operands) < 2 or not pairwise:
        return []
    first, second = (value.shape[::-1] for value in operands[:2])
    length = max(len(first), len(second))
    sizes = list(
        zip(first + (1,) * (length - len(first)), second + (1,) * (length - len(second)), strict=True)
    )
    grows = [
        any(pair[side] == 1 < pair[1 - side] and pair[1 - side] % count == 0 for pair in sizes)
        for side in (0, 1)
    ]
    return operands[:2] if all(grows) else []


def _compares_examples(node: Node) -> bool:
    """Whether predictions meet each other, as in a contrastive or a ranking loss."""
    operands = [value for value in node.inputs if value.weighted and value.requires_grad]
    if node.op in ops.PRODUCTS | {"cdist", "pdist"}:
        return len(operands) > 1 or node.op == "pdist"
    batch = next((value.batch for value in operands if value.batch), None)
    return len(operands) > 1 and batch is not None and bool(_broadcasts_batch(node, batch.count))


@torch.no_grad()
def loss_broadcast(evidence: Evidence) -> Fault | None:
    """Shapes broadcast inside the loss, so that it no longer matters which target is whose."""
    losses = evidence.losses
    if losses is None:
        return None
    for term in losses.terms:
        behind = ancestors([term], is_prediction)
        nodes = [node for node in losses.nodes if node.outputs[0] in behind]
        found = [
            (node, operands) for node in nodes if (operands := _broadcasts_batch(node, losses.graph.inputs))
        ]
        if not found or not losses.data_behind([term]) or _compares_predictions_alone(losses, nodes):
            continue
        given = losses.random_predictions()
        try:
            paired, unpaired = (losses.run(each)[term].float().sum() for each in (given, rolled(given)))
        except REPLAY_ERRORS:
            continue
        if torch.isclose(paired, unpaired, rtol=30 * torch.finfo(term.dtype).eps ** 0.9, atol=0):
            node, (first, second) = found[0]
            return Fault(
                "failing" if len(losses.terms) == 1 else evidence.severity_of_cause,
                evidence.last_row,
                f"In {evidence.operation(node)}, shapes {first.shape} and {second.shape} broadcast to "
                f"{tuple(torch.broadcast_shapes(first.shape, second.shape))}. "
                "Each example meets every other's target, so the best prediction is their average.",
                "Give both the same shape, with squeeze or unsqueeze.",
            )
    return None


def _compares_predictions_alone(losses: LossGraph, nodes: list[Node]) -> bool:
    """True of a loss that matches two distributions, such as the maximum mean discrepancy."""
    return any(_compares_examples(node) and not losses.data_behind(node.inputs) for node in nodes)


def unbalanced_loss(evidence: Evidence) -> Fault | None:
    """One term's gradient drowns that of a term which fits the data."""
    losses = evidence.losses
    if losses is None:
        return None
    groups: dict[object, list[Value]] = defaultdict(list)
    for term in losses.terms:
        behind = frozenset(predictions_behind([term]))
        groups[behind, tuple(losses.data_behind([term])) if behind else ()].append(term)
    fitting = [terms for terms in groups.values() if terms[0].weighted and losses.data_behind(terms)]
    if len(groups) < 2 or not fitting:
        return _weight_decay(evidence)
    factors = losses.gradients()
    norms = _gradient_norms(evidence, list(groups.values()), factors)
    worst: tuple[float, Value, Value] | None = None
    for weak in fitting:
        # A side task that was given a small weight is meant to count for little.
        factor = float(factors[weak[0]].abs().sum()) if weak[0] in factors else 0.0
        if factor < 0.5 and losses.main not in predictions_behind(weak):
            continue
        for strong, theirs in norms.items():
            shared = [(each, norms[weak[0]][key]) for key, each in theirs.items() if norms[weak[0]].get(key)]
            ratio = (
                math.hypot(*(each for each, _ in shared)) / math.hypot(*(own for _, own in shared))
                if shared
                else 0
            )
            if ratio > (worst[0] if worst else _DROWNED):
                worst = ratio, strong, weak[0]
    only_suspect = evidence.fails and evidence.risk.verdict == "healthy"
    if worst is None or not (worst[0] > _CLEARLY_DROWNED or only_suspect):
        return _weight_decay(evidence)
    ratio, strong, weak_term = worst
    return Fault(
        evidence.severity_of_cause,
        evidence.last_row,
        f"One term of the loss, {_term_name(losses, strong)}, has a gradient {number(ratio)} times that of "
        f"{_term_name(losses, weak_term)} on the weights that they share, and drowns it.",
        f"Give it a weight about {number(ratio)} times smaller, and check that both terms are means or both "
        "are sums.",
    )


def _gradient_norms(
    evidence: Evidence, groups: list[list[Value]], factors: dict[Value, Tensor]
) -> dict[Value, dict[int, float]]:
    """For the first term of each group, the norm of the group's gradient at each weight."""
    weights = [each for each in evidence.setup.model.parameters() if each.requires_grad]
    norms = {}
    with evidence.setup.preserved(), torch.enable_grad():
        graph = evidence.record_again([term for terms in groups for term in terms], with_loss=True)
        live = {node.key: node.outputs[0].tensor for node in graph.recorded}
        for terms in groups:
            found = ((live.get(term.node.key if term.node else None), factors.get(term)) for term in terms)
            parts = [
                each * factor
                for each, factor in found
                if each is not None and factor is not None and each.requires_grad
            ]
            gradients = (
                torch.autograd.grad(total_of(parts), weights, retain_graph=True, allow_unused=True)
                if parts and weights
                else ()
            )
            norms[terms[0]] = {
                index: float(each.to_dense().float().norm())
                for index, each in enumerate(gradients)
                if each is not None
            }
    return norms


def _term_name(losses: LossGraph, term: Value) -> str:
    if not term.weighted:
        return "the penalty on the weights"
    sources = ", ".join(
        sorted({value.node.name or value.node.module for value in predictions_behind([term]) if value.node})
    )
    return f"the {term.node.op if term.node else 'term'} of what {sources} gives"


def _weight_decay(evidence: Evidence) -> Fault | None:
    decay = max((group.get("weight_decay") or 0.0 for group in evidence.setup.groups), default=0.0)
    trace = evidence.trace
    if (
        trace is None
        or not evidence.fails
        or decay < 0.01
        or trace.shrinkage < 0.8
        or (evidence.risk.verdict != "healthy" and decay <= 0.1)
    ):
        return None
    return Fault(
        evidence.severity_of_cause,
        evidence.last_row,
        f"The optimiser's weight decay of {decay:g} drowns the loss's gradient: in the trial, the weights "
        "did little but shrink.",
        "Lower it to about 1e-4 for SGD and Adam, or 0.01 for AdamW.",
    )

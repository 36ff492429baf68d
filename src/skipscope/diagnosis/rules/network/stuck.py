"""No gradient reaches some of the weights.

- `detach`, `item`, `no_grad`, NumPy, or an operation without a gradient cuts its path.
- The loss, or one of its terms, is a new tensor that autograd cannot trace to the output.
- Zero weights block each other's gradient, or are followed by a ReLU. A head, or the last layer of a branch,
  may be zero.
- A re-entrant checkpoint has no input that asks for a gradient.
- A custom function gives back a gradient of zeros.
- The loss does not depend on the predictions at all, as when it is multiplied by zero.
"""

from itertools import pairwise

from skipscope.capture.lazy_init.tensor import entries
from skipscope.diagnosis.check import EDIT, NEW_WEIGHTS, Built, Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.loop import OFTEN, NoGradient
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.optimization import Optimization
from skipscope.diagnosis.collectors.parameters import (
    GradientPath,
    MissingGradients,
    Parameters,
    by_first_use,
    names_of,
    passes_gradient,
    reached_from,
    weights_among,
)
from skipscope.graph import Graph, Node, Value, ops
from skipscope.graph.layers import NORMS, dropout, learned_weight
from skipscope.graph.nodes import ancestors
from skipscope.trials.loss_graph import REPLAY_ERRORS, LossGraph
from skipscope.trials.objective_kind import ObjectiveKind
from skipscope.trials.result import TrialResult

CHECK = Check(__name__, Stage.MISTAKE, after="overflow", explains_all=True, is_repairable=True)
ZERO = Message(
    Harm.DEFINITE,
    "The weights of {{ row|layer }} are zero and will stay so: "
    "{% if is_zero_too %}{{ blocker.name or blocker.module }} after it is zero too, so each blocks the "
    "other's gradient{% else %}the ReLU after it has no slope at 0, so no gradient comes "
    "back{% endif %}.{{ ' Its branch will never learn.' if not row.trunk }}{% if others %} The same holds "
    "for {{ others|plural('more layer') }}.{% endif %}",
    "give this layer random weights. Only a branch's last layer may start at zero.",
    (NEW_WEIGHTS, EDIT),
)
NEW_LOSS = Message(
    Harm.FATAL,
    "The loss has no gradient: it is a new tensor, which autograd cannot trace to the model's output.",
    "Compute the loss from the output with PyTorch's operators, without item(), NumPy or torch.tensor().",
)
_THROUGH = (
    "No gradient goes back through "
    "{% if not stop %}the Python number that the loss takes with item() or float()"
    "{% elif stop.opaque %}the re-entrant checkpoint {{ stop|place }}, none of whose inputs asks for one"
    "{% elif not stop.grad_enabled %}the {{ stop|operation }}, which runs under no_grad"
    "{% elif stop.op == 'unknown' %}a tensor that is rebuilt from a list or an array, {{ stop|place }}"
    "{% else %}the {{ stop|operation }}{% endif %}"
)
_NOT_REENTRANT = "Pass use_reentrant=False to checkpoint()."
CUT_OFF = Message(
    Harm.DEFINITE,
    _THROUGH + ", so {{ names|length|plural('parameter') }} cannot learn: {{ names|few }}.",
    "{% if stop and stop.opaque %}" + _NOT_REENTRANT + "{% else %}Remove it, or use a smooth function or a "
    "straight-through estimator, x + (f(x) - x).detach(). If these weights are to stay, freeze them with "
    "requires_grad_(False).{% endif %}",
)
ZERO_GRADIENT = Message(
    Harm.DEFINITE,
    "No gradient goes back from {{ row|layer }} to {{ earlier|name }}, so the layers up to there cannot "
    "learn, although their parameters ask for gradients.",
    "Give the operation between the two a gradient, or freeze those layers.",
)
CUT_TERM = Message(
    Harm.DEFINITE,
    _THROUGH + ", so a term of the loss teaches the model nothing.",
    "Remove the cut. To keep a network in the loss as it is, freeze it with requires_grad_(False).",
)
CHECKPOINTED = Message(
    Harm.DEFINITE,
    "{{ names|length|plural('parameter') }} got no gradient in training: {{ names|few }}. A re-entrant "
    "checkpoint passes none back unless one of its inputs asks for a gradient.",
    _NOT_REENTRANT,
)
NO_GRADIENT = Message(
    Harm.FATAL,
    "backward() gives none of the model's weights a gradient: autograd cannot trace the loss to the model's "
    "output.",
    "Compute the loss from the output with PyTorch's operators, without detach(), no_grad, item(), NumPy or "
    "torch.tensor().",
)
NIL = Message(
    Harm.FATAL,
    "The loss stays at {{ loss|number }} whatever the model predicts{{ ', since it is multiplied by zero' if "
    "is_multiplied }}, so every gradient is zero and no learning rate can help.",
    "Look for a weight or a mask in the loss that is always zero.",
)

_KEEP_ZERO = ops.MOVES | {*NORMS, "tanh", "gelu", "silu", "elu", "selu", "leaky_relu", "mish", "mean"}
_ORDINARY_GRADIENT = 1e-12
"""A zero gradient just before one of this size was cut off, and did not underflow."""
_BLIND_ANGLE = 1e-5
"""In radians. Outputs this close differ by rounding alone."""


@CHECK.rule
def zero_for_ever(network: Network) -> Fault | None:
    zeros = (node for node, row in network.rows.items() if row.rms == 0 and _has_zero_weight(node))
    found = {node: blocker for node in zeros if (blocker := _blocker(node))}
    if not found:
        return None
    node = max(found, key=lambda each: each.trunk)
    values = {"blocker": found[node], "is_zero_too": _has_zero_weight(found[node]), "others": len(found) - 1}
    return ZERO.at(network.rows[node], Part.ZEROS, Built.of(node), **values).with_harm(Harm.FATAL, node.trunk)


@CHECK.rule
def new_loss(network: Network, parameters: Parameters) -> Fault | None:
    graph = network.graph
    is_new = not graph.has_gradient or not any(value.weighted for value in graph.objectives)
    may_learn = graph.output.weighted and parameters.frozen < len(parameters.names)
    return (
        NEW_LOSS.at(network.last_row, Part.LOSS)
        if is_new and may_learn and not _used_weights(graph)
        else None
    )


@CHECK.rule
def cut_off(network: Network, path: GradientPath, optimization: Optimization | None) -> Fault | None:
    """The loss depends on weights that want a gradient, by operations that pass none back."""
    graph, used = network.graph, _used_weights(network.graph)
    # While the loss is unknown, it may be taken of anything that the model returns.
    reached = path.reached if graph.loss_values else path.reached | reached_from(graph.returned)
    wanting = (
        each for each in used if each.parameter and (not optimization or id(each.tensor) in optimization.held)
    )
    cut = by_first_use(graph, (each for each in wanting if each not in reached))
    if not cut:
        return None
    outputs = (value for node in reversed(graph.recorded) for value in node.outputs if value in path.reached)
    stops = (value for value in outputs if value.weighted and not passes_gradient(value))
    stop = next((value for value in stops if not ancestors([value]).isdisjoint(cut)), None)
    learning, first = (
        [each for each in used if each in path.reached],
        _first_without_gradient(stop) if stop else None,
    )
    return CUT_OFF.at(
        network.row_near(stop) if stop else network.last_row,
        first.line if first else None,
        Part.LOSS,
        stop=first,
        names=names_of(cut),
        weights=cut,
        learning=learning,
        may_be_meant=bool(learning) and not optimization,
    ).with_harm(Harm.FATAL, not learning)


@CHECK.rule
def zero_gradient(network: Network, path: GradientPath) -> Fault | None:
    """A gradient of ordinary size meets an operation, such as a custom function, that turns it to zeros."""
    nodes, rows = network.graph.rows, network.rows
    pairs = reversed(list(pairwise(node for node in nodes if node.trunk)))
    found = (
        pair for pair in pairs if rows[pair[0]].grad_rms == 0 and rows[pair[1]].grad_rms > _ORDINARY_GRADIENT
    )
    if (pair := next(found, None)) is None:
        return None
    earlier, later = rows[pair[0]], rows[pair[1]]
    between = nodes[nodes.index(pair[0]) + 1 : nodes.index(pair[1]) + 1]
    is_flat = later.dead or later.saturated or any(map(_has_zero_weight, between))
    is_blind = not (earlier.rms and later.angle) or network.body[-1].angle < _BLIND_ANGLE
    if is_flat or is_blind or path.reached.isdisjoint(weights_among(ancestors(pair[0].outputs))):
        return None
    return ZERO_GRADIENT.at(later, earlier=earlier)


@CHECK.rule
def nil_gradient(
    network: Network, result: TrialResult, losses: LossGraph | None, kind: ObjectiveKind
) -> Fault | None:
    """A hinge that is met has no gradient either, nor has an agent that has not yet found a reward."""
    values = result.trial.losses
    if len(values) < OFTEN or len(set(values)) > 1 or any(row.grad_rms != 0 for row in network.profile):
        return None
    if losses and _has_slope(losses):
        return None
    factors = (node for node in network.graph.recorded if node.op == "mul" and node.outputs[0].weighted)
    zero = next(
        (node for node in factors if any(isinstance(each, int | float) and not each for each in node.args)),
        None,
    )
    if zero is None and (kind.is_reinforcement or not values[0]):
        return None
    return NIL.at(network.last_row, zero, Part.LOSS, loss=values[0], is_multiplied=zero is not None)


def _has_slope(losses: LossGraph) -> bool:
    """At random predictions. A loss that refuses them is taken to have one."""
    try:
        gradients = losses.gradients(losses.random_predictions())
    except REPLAY_ERRORS:
        return True
    return any(gradients[each].any() for each in losses.predictions if each in gradients)


@CHECK.rule
def cut_term(losses: LossGraph, network: Network) -> Fault | None:
    """A term without a gradient is added to the loss, and no other term fits its targets."""
    fitted = set(losses.data_behind(losses.terms))
    sums = [node for node in losses.nodes if node.op in ("add", "sub") and not node.outputs[0].shape]
    cut = [term for node in sums for term in node.inputs if not term.requires_grad]
    for term in (*cut, *(() if fitted else losses.graph.read_as_numbers)):
        if term.weighted and set(losses.data_behind([term])) - fitted and weights_among(ancestors([term])):
            stop = _first_without_gradient(term) if term in cut else None
            return CUT_TERM.at(network.last_row, stop.line if stop else None, term.node, stop=stop)
    return None


@CHECK.rule
def cut_in_training(missing: MissingGradients, network: Network) -> Fault:
    """The recorded pass gives the inputs a gradient, which hides that a re-entrant checkpoint needs one."""
    return CHECKPOINTED.at(
        network.row_near(missing.weights[0]), Part.CHECKPOINT, names=names_of(missing.weights)
    )


@CHECK.rule
def no_gradient(_: NoGradient) -> Fault:
    return NO_GRADIENT.at(None, Part.BACKWARD)


def _used_weights(graph: Graph) -> list[Value]:
    return weights_among(ancestors([*graph.objectives, *graph.read_as_numbers]))


def _has_zero_weight(node: Node) -> bool:
    """Whether an operation multiplies its signal by a parameter that is all zeros."""
    scales = node.op == "mul" or node.op in NORMS
    factor = next((each for each in node.inputs if each.parameters), None) if scales else learned_weight(node)
    return factor is not None and factor.tensor is not None and not entries(factor.tensor).any()


def _blocker(node: Node) -> Node | None:
    """What passes no gradient back to a signal of zeros, before that joins another signal."""
    while len(users := node.outputs[0].users) == 1:
        node = users[0]
        is_relu = node.op in ("relu", "relu6") or (node.op == "hardtanh" and node.arg(1, "min_val") == 0)
        if is_relu or _has_zero_weight(node):
            return node
        keeps_zero = node.op in _KEEP_ZERO or dropout(node) or "pool" in node.op
        offsets = [each.tensor for each in node.inputs if each.parameters][1:]
        if not keeps_zero or any(offset is not None and offset.any() for offset in offsets):
            break
    return None


def _first_without_gradient(value: Value) -> Node | None:
    """Operations on a tensor without a gradient have none either, so go back to the first."""
    inputs = value.node.inputs if value.node else ()
    while earlier := next((each for each in inputs if each.weighted and not each.requires_grad), None):
        value, inputs = earlier, earlier.node.inputs if earlier.node else ()
    return value.node

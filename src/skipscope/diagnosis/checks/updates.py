"""Checks that the gradient and the optimiser reach every weight that wants to learn."""

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor

from skipscope._torch import eagerly
from skipscope.capture import LazyTensor
from skipscope.diagnosis.checks.layers import has_zero_weight, stuck_at_zero
from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.fault import Fault, Severity
from skipscope.diagnosis.training_steps import loss_on
from skipscope.errors import first_few
from skipscope.graph import Node, Value
from skipscope.graph.nodes import LOSS, ancestors
from skipscope.graph.trained import trained_parameters
from skipscope.report.format import in_sentence, percent, plural

_FLAT = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "heaviside", "floor_divide", "floordiv"}
"""Autograd follows these, but their slope is zero."""
_FEW_WEIGHTS = 2
_ORDINARY_GRADIENT = 1e-12
"""A zero gradient just before one of this size was cut off, and did not underflow."""
_BLIND_ANGLE = 1e-5
"""In radians. Outputs this close differ by rounding alone."""
_MOSTLY_UNCHANGED = 0.5
"""A fraction of the weights. Below it, bfloat16 trains about as well as float32."""


def not_updated(evidence: Evidence) -> Fault | None:
    """Weights that are used and want a gradient will never change."""
    setup, used = evidence.setup, _weights(ancestors(evidence.objectives))
    if not used:
        if not any(value.parameter for value in ancestors(evidence.objectives)):
            return _no_weights_seen(evidence)
        return Fault(
            "failing",
            evidence.last_row,
            "Nothing can be trained: every parameter that the model uses has requires_grad=False.",
            "Call requires_grad_() on the layers that are to learn, before you build the optimiser.",
        )
    held = set(map(id, setup.optimised if setup.optimizers else setup.model.parameters()))
    wanting = [
        value for value in _weights(_reached(evidence)) if value.parameter or _has_no_source(value, held)
    ]
    missing = _in_order(evidence, [value for value in wanting if id(value.tensor) not in held])
    in_model = {value for node in evidence.graph.recorded if node.module != LOSS for value in node.inputs}
    own = [value for value in missing if value.parameter or value in in_model]
    if not own:
        return _left_out_of_loss(evidence, missing) or _at_rate_zero(evidence, wanting)
    row, share = evidence.row_near(own[0]), f"{len(own):,} of the {plural(len(wanting), 'weight tensor')}"
    severity: Severity = "failing" if len(missing) == len(wanting) else evidence.severity_of_cause
    if any(value.parameter is None for value in own):
        return Fault(
            severity,
            row,
            f"{share} that the model uses never change, since they are not among its parameters. The first, "
            f"of shape {own[0].shape}, is used at {evidence.location(row)}.",
            "Keep layers in an nn.ModuleList or nn.ModuleDict, not a list or dict; build them in __init__, "
            "not in forward; and make nn.Parameter(...) the last step in making a weight.",
        )
    foreign = held - set(map(id, setup.model.parameters()))
    cause = " It holds parameters of another model, or of layers that were since replaced." if foreign else ""
    # Someone who has frozen other weights would have frozen these too, if they were to stay.
    by_omission = not (foreign or evidence.fails) and all(
        each.requires_grad for each in setup.model.parameters()
    )
    is_backbone = len(own) < len(wanting) and by_omission and _look_trained(evidence, own)
    return Fault(
        "note" if is_backbone else severity,
        row,
        f"The optimiser lacks {share} that get a gradient: {_names(own)}.{cause}",
        "Build the optimiser last, from list(model.parameters()). Freeze the weights that are to stay, or "
        "that another optimiser trains.",
    )


def _no_weights_seen(evidence: Evidence) -> Fault | None:
    """No check of the weights can run then, so the verdict must not be healthy."""
    if evidence.graph.output.weighted or next(evidence.setup.model.parameters(), None) is None:
        return None
    return Fault(
        "at_risk",
        evidence.last_row,
        "None of the model's parameters was seen to act on the inputs, so its layers could not be checked.",
        "Check that forward() uses the layers that the model holds. If a wrapper replaces their weights "
        "during a pass, diagnose the model before you wrap it.",
    )


def _left_out_of_loss(evidence: Evidence, missing: list[Value]) -> Fault | None:
    """A few weights in the loss are a head or a scale. More are a network of their own, such as a critic."""
    if not evidence.setup.optimizers or not 0 < len(missing) <= _FEW_WEIGHTS:
        return None
    return Fault(
        evidence.severity_of_suspect(strong=True) or "note",
        evidence.last_row,
        f"The loss has a weight of its own, of shape {missing[0].shape}, that the optimiser does not hold.",
        "Give the optimiser the loss's parameters too, or freeze them.",
    )


def _at_rate_zero(evidence: Evidence, wanting: list[Value]) -> Fault | None:
    """If all rates are zero, or a scheduler has set them, that is a matter for `lr_too_low`."""
    groups = evidence.setup.groups
    idle = {
        id(each)
        for group in groups
        if group.get("lr") == 0 and not group.get("initial_lr")
        for each in group["params"]
    }
    still = _in_order(evidence, [value for value in wanting if value.parameter and id(value.tensor) in idle])
    if not 0 < len(still) < len(wanting):
        return None
    return Fault(
        "note" if _look_trained(evidence, still) else evidence.severity_of_cause,
        evidence.row_near(still[0]),
        f"A parameter group has a learning rate of 0, so {_names(still)} never change.",
        "Give it a rate, or freeze these weights, which also saves time.",
    )


def _look_trained(evidence: Evidence, weights: list[Value]) -> bool:
    """Whether they are a trained backbone, which is probably left alone on purpose."""
    return {value.parameter for value in weights} <= trained_parameters(evidence.graph)


def _names(weights: list[Value]) -> str:
    return first_few([str(value.parameter) for value in weights], 3)


def _weights(values: Iterable[Value]) -> list[Value]:
    """Those that were there before the pass, and want a gradient."""
    return [
        value
        for value in values
        if value.node is None and not value.varies and value.tensor is not None and value.tensor.requires_grad
    ]


def _has_no_source(value: Value, held: set[int]) -> bool:
    """False for a tensor that was computed from trained weights, such as a state from the last pass."""
    pending, seen = [value.tensor.grad_fn if value.tensor is not None else None], set()
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            if id(getattr(step, "variable", None)) in held:
                return False
            seen.add(step)
            pending += [each for each, _ in step.next_functions]
    return True


def _in_order(evidence: Evidence, values: list[Value]) -> list[Value]:
    """By first use."""
    wanted = set(values)
    return list(
        dict.fromkeys(each for node in evidence.graph.recorded for each in node.inputs if each in wanted)
    )


def _passes_gradient(value: Value) -> bool:
    node = value.node
    return node is None or node.opaque or (value.requires_grad and node.op not in _FLAT)


def _reached(evidence: Evidence) -> set[Value]:
    """The values at which the gradient arrives, with those at which it stops."""
    return ancestors(evidence.objectives, lambda value: not _passes_gradient(value))


def stuck(evidence: Evidence) -> Fault | None:
    """Weights want a gradient, and will never get one."""
    return stuck_at_zero(evidence) or _cut_off(evidence) or _cut_term(evidence) or _cut_in_training(evidence)


def _cut_off(evidence: Evidence) -> Fault | None:
    """The loss depends on weights that want a gradient, by operations that pass none back."""
    setup, graph, reached = evidence.setup, evidence.graph, _reached(evidence)
    used = _weights(ancestors([*evidence.objectives, *graph.read_as_numbers]))
    learning = [value for value in used if value in reached]
    held = set(map(id, setup.optimised))
    # While the loss is unknown, it may be taken of anything that the model returns.
    elsewhere = (
        set() if graph.loss_values else ancestors(graph.returned, lambda each: not _passes_gradient(each))
    )
    cut = [
        value
        for value in used
        if value.parameter
        and value not in reached
        and value not in elsewhere
        and (not held or id(value.tensor) in held)
    ]
    is_new = not graph.has_gradient or not any(value.weighted for value in evidence.objectives)
    if (
        is_new
        and graph.output.weighted
        and not used
        and any(each.requires_grad for each in setup.model.parameters())
    ):
        return Fault(
            "failing",
            evidence.last_row,
            "The loss has no gradient: it is a new tensor, which autograd cannot trace to the model's "
            "output.",
            "Compute the loss from the output with PyTorch's operators, without item(), NumPy or "
            "torch.tensor().",
        )
    if not cut or _is_copy(cut, learning):
        return _cut_inside_function(evidence)
    cut = _in_order(evidence, cut)
    stops = (
        value
        for node in reversed(graph.recorded)
        for value in node.outputs
        if value in reached and value.weighted and not _passes_gradient(value)
    )
    stop = next((value for value in stops if not ancestors([value]).isdisjoint(cut)), None)
    severity = evidence.severity_of_cause if learning else "failing"
    if learning and not held and _look_trained(evidence, cut):
        severity = "note"
    return Fault(
        severity,
        evidence.row_near(stop) if stop else evidence.last_row,
        f"No gradient goes back through {_describe_stop(evidence, stop)}, so {plural(len(cut), 'parameter')} "
        f"cannot learn: {_names(cut)}.",
        "Pass use_reentrant=False to checkpoint()."
        if stop and (first := _first_without_gradient(stop).node) and first.opaque
        else "Remove it, or use a smooth function or a straight-through estimator, x + (f(x) - x).detach(). "
        "If these weights are to stay, freeze them with requires_grad_(False).",
    )


def _cut_term(evidence: Evidence) -> Fault | None:
    """A term without a gradient is added to the loss, and no other term fits its targets."""
    if (losses := evidence.losses) is None:
        return None
    fitted = set(losses.data_behind(losses.terms))
    sums = [node for node in losses.nodes if node.op in ("add", "sub") and not node.outputs[0].shape]
    cut = [term for node in sums for term in node.inputs if not term.requires_grad]
    for term in (*cut, *(() if fitted else losses.graph.read_as_numbers)):
        if term.weighted and set(losses.data_behind([term])) - fitted and _weights(ancestors([term])):
            return Fault(
                evidence.severity_of_cause,
                evidence.last_row,
                f"No gradient goes back through {_describe_stop(evidence, term if term in cut else None)}, "
                "so a term of the loss teaches the model nothing.",
                "Remove the cut. To keep a network in the loss as it is, freeze it with "
                "requires_grad_(False).",
            )
    return None


def _cut_in_training(evidence: Evidence) -> Fault | None:
    """The recorded pass gives the inputs a gradient, which hides that a re-entrant checkpoint needs one."""
    held, trace = set(map(id, evidence.setup.optimised)), evidence.trace
    weights = [
        value for value in _weights(_reached(evidence)) if value.parameter and id(value.tensor) in held
    ]
    names = {id(each): name for name, each in evidence.setup.model.named_parameters()}
    idle = [each for each in weights if trace and names.get(id(each.tensor)) not in trace.trial.updates]
    if not idle:
        return None
    with evidence.passes.preserved(), eagerly():
        loss = loss_on(evidence.setup, evidence.graph, evidence.loss, evidence.passes.batch)
        tensors = [each.tensor for each in idle if each.tensor is not None]
        found = (
            torch.autograd.grad(loss, tensors, allow_unused=True)
            if loss.requires_grad
            else [None] * len(idle)
        )
    if not (
        cut := _in_order(evidence, [value for value, each in zip(idle, found, strict=True) if each is None])
    ):
        return None
    return Fault(
        evidence.severity_of_cause,
        evidence.row_near(cut[0]),
        f"{plural(len(cut), 'parameter')} got no gradient in training: {_names(cut)}. A re-entrant "
        "checkpoint passes none back unless one of its inputs asks for a gradient.",
        "Pass use_reentrant=False to checkpoint().",
    )


def _is_copy(cut: list[Value], learning: list[Value]) -> bool:
    """Whether the weights are much like some that learn, as a target network's or a teacher's are."""
    shapes = Counter(value.shape for value in cut)
    if len(cut) < 2 or not shapes <= Counter(value.shape for value in learning):
        return False
    if any(isinstance(value.tensor, LazyTensor) for value in cut):
        return True
    largest = max(cut, key=lambda value: _numbers(value).numel())
    twins = (_numbers(value) for value in learning if value.shape == largest.shape)
    return any(
        torch.cosine_similarity(each.flatten(), _numbers(largest).flatten(), 0) > 0.5 for each in twins
    )


def _numbers(weight: Value) -> Tensor:
    assert weight.tensor is not None
    return weight.tensor.detach().float()


def _first_without_gradient(value: Value) -> Value:
    """Operations on a tensor without a gradient have none either, so go back to the first."""
    while value.node and (
        earlier := next(
            (each for each in value.node.inputs if each.weighted and not each.requires_grad), None
        )
    ):
        value = earlier
    return value


def _describe_stop(evidence: Evidence, stop: Value | None) -> str:
    if stop is None:
        return "the Python number that the loss takes with item() or float()"
    stop = _first_without_gradient(stop)
    assert stop.node
    if stop.node.opaque:
        return f"the re-entrant checkpoint {evidence.place(stop.node)}, none of whose inputs asks for one"
    if not stop.node.grad_enabled:
        return f"{evidence.operation(stop.node)}, which runs under no_grad"
    if stop.node.op == "unknown":
        return f"a tensor that is rebuilt from a list or an array, {evidence.place(stop.node)}"
    return evidence.operation(stop.node)


def _cut_inside_function(evidence: Evidence) -> Fault | None:
    """A gradient of ordinary size meets an operation, such as a custom function, that turns it to zeros."""
    trunk = [(node, row) for node, row in evidence.rows.items() if node.trunk]
    for (node, row), (after, later) in reversed(list(pairwise(trunk))):
        if row.grad_rms == 0 and later.grad_rms > _ORDINARY_GRADIENT:
            if not row.rms or has_zero_weight(after) or later.dead or later.saturated or not later.angle:
                return None
            if evidence.body[-1].angle < _BLIND_ANGLE:  # the output ignores what these layers compute
                return None
            between = evidence.graph.rows[evidence.graph.rows.index(node) + 1 :]
            if any(map(has_zero_weight, between[: between.index(after)])) or not _learns(evidence, node):
                return None
            return Fault(
                evidence.severity_of_cause,
                later,
                f"No gradient goes back from {evidence.location(later)} to {in_sentence(row.name)}, so the "
                "layers up to there cannot learn, although their parameters ask for gradients.",
                "Give the operation between the two a gradient, or freeze those layers.",
            )
    return None


def _learns(evidence: Evidence, last: Node) -> bool:
    return not _reached(evidence).isdisjoint(_weights(ancestors(last.outputs)))


def low_precision(evidence: Evidence) -> Fault | None:
    """Weights in half precision lose the optimiser's eps, or its updates."""
    remedy = "Keep the weights in float32, and compute in half precision under torch.autocast."
    for group in evidence.setup.groups:
        eps = group.get("eps")
        half = any(each.dtype == torch.float16 and each.requires_grad for each in group["params"])
        if (
            half
            and isinstance(eps, float)
            and eps
            and not torch.tensor(eps).half()
            and evidence.fails is not False
        ):
            return Fault(
                "failing",
                evidence.first_row,
                f"The weights are float16, in which the optimiser's eps of {eps:g} is zero. Small gradients "
                "square to zero too, so the first step divides by zero.",
                f"{remedy} Or raise eps to 1e-4.",
            )
    unchanged = evidence.trace.unchanged if evidence.trace else 0.0
    if unchanged < _MOSTLY_UNCHANGED:
        return None
    return Fault(
        evidence.severity_of_cause,
        evidence.first_row,
        f"{percent(unchanged)} of the weights that had a gradient never changed in the trial: they are in "
        "half precision, where updates this small round to nothing.",
        remedy,
    )

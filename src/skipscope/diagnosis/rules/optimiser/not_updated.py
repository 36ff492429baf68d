"""Weights that are used and want a gradient never change.

- The optimiser lacks some of the model's weights, or a weight of the loss.
- Layers are not registered, as in a plain list, or are built in `forward`.
- All weights are frozen, or a parameter group has a rate of 0.
- None of the model's parameters acts on the inputs.
- The output layer is frozen, as under LoRA, but its rows for some frequent targets are untrained: alike, at
  the mean, near zero, or a fresh block at its end. Rows of a frozen embedding count if they are alike.

Only `watch` sees these:

- `backward()` or `step()` is never called, or not for one of several models.
- The gradients are cleared before the step, or between batches that were to be accumulated.
- The model's weights were replaced during the run.
- A script builds an optimiser and uses its model, but ends without ever training it.
"""

from collections.abc import Container

from skipscope.diagnosis.check import Built, Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.frozen_rows import FrozenRows
from skipscope.diagnosis.collectors.loop import OFTEN, EmptySteps, GradientLog, Standstill, UnusedGradients
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.optimization import Optimization
from skipscope.diagnosis.collectors.parameters import (
    GradientPath,
    Parameters,
    by_first_use,
    names_of,
    weights_among,
)
from skipscope.diagnosis.collectors.whole_run import NeverTrained
from skipscope.graph import Value
from skipscope.graph.nodes import LOSS, ancestors

CHECK = Check(__name__, Stage.MISTAKE, after="stuck")
ALL_FROZEN = Message(
    Harm.FATAL,
    "Nothing can be trained: every parameter that the model uses has requires_grad=False.",
    "Call requires_grad_() on the layers that are to learn, before you build the optimiser.",
)
UNSEEN = Message(
    Harm.MILD,
    "None of the model's parameters was seen to act on the inputs, so its layers could not be checked.",
    "Check that forward() uses the layers that the model holds. If a wrapper replaces their weights during a "
    "pass, diagnose the model before you wrap it.",
)
_SHARE = "{{ names|length|spec(',') }} of the {{ wanting|plural('weight tensor') }}"
UNREGISTERED = Message(
    Harm.DEFINITE,
    _SHARE
    + " that the model uses never change, since they are not among its parameters. The first, of shape "
    "{{ shape }}, is used at {{ row|layer }}.",
    "Keep layers in an nn.ModuleList or nn.ModuleDict, not a list or dict; build them in __init__, not in "
    "forward; and make nn.Parameter(...) the last step in making a weight.",
)
LEFT_OUT = Message(
    Harm.DEFINITE,
    "The optimiser lacks " + _SHARE + " that get a gradient: {{ names|few }}.{% if holds_others %} It holds "
    "parameters of another model, or of layers that were since replaced.{% endif %}",
    "Build the optimiser last, from list(model.parameters()). Freeze the weights that are to stay, or that "
    "another optimiser trains.",
)
IN_LOSS = Message(
    Harm.SUSPECT,
    "The loss has a weight of its own, of shape {{ shape }}, that the optimiser does not hold.",
    "Give the optimiser the loss's parameters too, or freeze them.",
)
NEVER_TRAINED = Message(
    Harm.FATAL,
    "The script has ended after {{ calls|plural('call') }} of its model, but with no backward pass, and no "
    "step of this optimiser.",
    "Look at the condition under which the training runs, such as a warm-up whose counter never advances.",
)
RATE_ZERO = Message(
    Harm.DEFINITE,
    "A parameter group has a learning rate of 0, so {{ names|few }} never change.",
    "Give it a rate, or freeze these weights, which also saves time.",
)
FROZEN_ROWS = Message(
    Harm.DEFINITE,
    "{{ name }} is frozen, but its rows for {{ share|percent }} of the targets ({{ rows|few }}) are "
    "untrained: {% if sign == 'alike' %}each is nearly the same as another row"
    "{% elif sign == 'mean' %}they lie at the mean of all rows{% elif sign == 'zero' %}they are nearly zero"
    "{% else %}they are fresh draws, unlike the rows before them{% endif %}. So the model can hardly learn "
    "to {{ 'predict these tokens' if is_output else 'tell these tokens apart' }}.",
    "Train the rows of new tokens, in both the embedding and the output layer. With peft, name those layers "
    "in modules_to_save.",
)
CLEARED = Message(
    Harm.FATAL,
    "The gradients are cleared between backward() and optimizer.step(), so the step has nothing to apply.",
    "Call optimizer.zero_grad() after optimizer.step(), or before backward().",
)
LOST_BATCHES = Message(
    Harm.MILD,
    "Only 1 of {{ (lost + 1)|spec(',') }} batches reaches each step: the others' gradients are cleared "
    "before optimizer.step().",
    "Step after each batch or, to accumulate gradients, call optimizer.zero_grad() only after a step.",
)
NEVER_BACKWARD = Message(
    Harm.FATAL,
    "The optimiser has taken {{ steps|plural('step') }} without a gradient: backward() is never called.",
    "Call loss.backward() before optimizer.step().",
)
NEVER_STEPS = Message(
    Harm.FATAL,
    "After {{ passes|spec(',') }} backward passes, no optimiser has stepped{{ ' for ' ~ model if model }}, "
    "and {{ 'none of its weights' if model else 'no weight' }} has changed.",
    "{% if is_scaled %}Call scaler.step(optimizer) and scaler.update(). A scaler skips steps whose gradient "
    "is NaN.{% else %}Call optimizer.step() after backward().{% endif %}{% if model %} Check that it is the "
    "optimiser that was built from this model's parameters.{% endif %}",
)
REPLACED = Message(
    Harm.FATAL,
    "The optimiser's weights no longer get a gradient, and have stopped changing. The model has probably "
    "been given other weights since the optimiser was built.",
    "Build the optimiser again after replacing the model or its weights, or load them in place.",
)

_FEW_WEIGHTS = 2
"""So few in the loss are a head or a scale. More are a network of their own, such as a critic."""


@CHECK.rule
def nothing_to_train(network: Network, parameters: Parameters) -> Fault | None:
    graph = network.graph
    if weights_among(used := ancestors(graph.objectives)):
        return None
    if any(value.parameter for value in used):
        return ALL_FROZEN.at(network.last_row, Part.FREEZE, Part.OPTIMIZER)
    return UNSEEN.at(network.last_row, Built("")) if parameters.names and not graph.output.weighted else None


@CHECK.rule
def not_held(
    network: Network, path: GradientPath, parameters: Parameters, optimization: Optimization | None
) -> Fault | None:
    held = optimization.held if optimization else parameters.names.keys()
    adapted = {value for node in network.graph.recorded if node.op == "grad" for value in node.inputs}
    wanting = [value for value in _wanting(path, held) if value.parameter or value not in adapted]
    missing = by_first_use(network.graph, (value for value in wanting if id(value.tensor) not in held))
    in_model = {value for node in network.graph.recorded if node.module != LOSS for value in node.inputs}
    if not (own := [value for value in missing if value.parameter or value in in_model]):
        is_head = optimization and 0 < len(missing) <= _FEW_WEIGHTS
        return IN_LOSS.at(network.last_row, Part.OPTIMIZER, shape=missing[0].shape) if is_head else None
    row, values = network.row_near(own[0]), {"names": names_of(own), "wanting": len(wanting)}
    if stray := next((value for value in own if value.parameter is None), None):
        user = next(node for node in network.graph.recorded if stray in node.inputs)
        fault = UNREGISTERED.at(row, user, shape=own[0].shape, **values)
    else:
        holds_others = not held <= parameters.names.keys()
        # Someone who has frozen other weights would have frozen these too, if they were to stay.
        may_be_meant = len(own) < len(wanting) and not (holds_others or parameters.frozen)
        fault = LEFT_OUT.at(
            row, Part.OPTIMIZER, holds_others=holds_others, may_be_meant=may_be_meant, **values
        )
    return fault.with_harm(Harm.FATAL, len(missing) == len(wanting))


@CHECK.rule
def at_rate_zero(optimization: Optimization, network: Network, path: GradientPath) -> Fault | None:
    """If all rates are zero, or a scheduler has set them, that is a matter for `lr_too_low`."""
    groups = (each for each in optimization.groups if each.settings.get("lr") == 0)
    idle = frozenset[int]().union(*(each.weights for each in groups if not each.settings.get("initial_lr")))
    wanting = _wanting(path, optimization.held) if idle else []
    still = by_first_use(
        network.graph, (value for value in wanting if value.parameter and id(value.tensor) in idle)
    )
    if not 0 < len(still) < len(wanting):
        return None
    return RATE_ZERO.at(network.row_near(still[0]), Part.OPTIMIZER, names=names_of(still), may_be_meant=True)


@CHECK.rule
def rows_frozen(found: FrozenRows, network: Network) -> Fault:
    values = {"sign": found.sign, "share": found.share, "is_output": found.is_output}
    row, rows = network.row_near(found.weight), list(map(str, found.rows))
    return FROZEN_ROWS.at(row, Part.FREEZE, Part.OPTIMIZER, name=found.weight.parameter, rows=rows, **values)


@CHECK.rule
def cleared_too_soon(log: GradientLog) -> Fault | None:
    if log.cleared >= OFTEN:
        return CLEARED.at(None, Part.ZERO_GRAD)
    return (
        LOST_BATCHES.at(None, Part.ZERO_GRAD, lost=log.lost_batches)
        if log.wasteful == log.steps > 1
        else None
    )


@CHECK.rule
def never_backward(empty: EmptySteps) -> Fault:
    return NEVER_BACKWARD.at(None, Part.NOW, steps=empty.steps)


@CHECK.rule
def never_steps(unused: UnusedGradients) -> Fault:
    return NEVER_STEPS.at(None, Part.STEP, **unused._asdict())


@CHECK.rule
def weights_replaced(standstill: Standstill) -> Fault | None:
    return REPLACED.at(None, Part.OPTIMIZER) if standstill.samples >= OFTEN else None


def _wanting(path: GradientPath, held: Container[int]) -> list[Value]:
    return [value for value in weights_among(path.reached) if value.parameter or _has_no_source(value, held)]


def _has_no_source(value: Value, held: Container[int]) -> bool:
    """False for a tensor that was computed from trained weights, such as a state from the last pass."""
    pending, seen = [value.tensor.grad_fn if value.tensor is not None else None], set()
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            if id(getattr(step, "variable", None)) in held:
                return False
            seen.add(step)
            pending += [each for each, _ in step.next_functions]
    return True


@CHECK.rule
def never_trained(found: NeverTrained) -> Fault:
    return NEVER_TRAINED.at(None, found.line, calls=found.calls)

"""Takes the rules through a graph, one operation after another."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from skipscope.errors import UnsupportedError
from skipscope.graph import Graph, Node, Value, ops
from skipscope.graph.rerun import arguments, rerun
from skipscope.theory import constants, polynomial, rules
from skipscope.theory.decomposition import Decomposition
from skipscope.theory.layout import Layout, usual_unit_axes
from skipscope.theory.plan import Plan
from skipscope.theory.registry import RULES, Call
from skipscope.theory.scores import Scores
from skipscope.theory.signal import Signal
from skipscope.theory.tangent import Tangent

State = Signal | Scores | Tensor
"""A tensor is what is known of the inputs before they meet a layer of weights."""

_MOST_TERMS = 12


@dataclass(frozen=True, slots=True)
class Step:
    """What became of one operation's first output."""

    node: Node
    state: State
    call: Call
    probe: Tangent | None = None
    refusal: str | None = None
    """Why no rule applied, if the state came from the fallback."""


def propagate(
    graph: Graph, plan: Plan, fallback: Callable[[Call], list[State]] | None = None
) -> Iterator[Step]:
    """The steps of all operations that depend on the inputs. The last is the output's.

    Where no rule applies, `fallback` gives the outputs. Without one, that raises an UnsupportedError.
    """
    live: dict[Value, State] = {}
    for node in graph.nodes:
        if not node.outputs[0].varies:
            continue
        call = Call(node, plan, {value: _operand(value, live, plan) for value in node.inputs})
        refusal = None
        try:
            states = _apply(call)
        except UnsupportedError as error:
            states, refusal = _measured(call, error, fallback), str(error)
        for value in node.inputs:
            if value.users[-1] is node:
                live.pop(value, None)
        try:
            states[0], probe = _settled(states[0], node, live, plan)
        except UnsupportedError as error:  # a function of a signal is only integrated once it is needed
            states, refusal = _measured(call, error, fallback), str(error)
            states[0], probe = _settled(states[0], node, live, plan)
        live.update((value, state) for value, state in zip(node.outputs, states, strict=False) if value.users)
        yield Step(node, states[0], call, probe, refusal)


def _measured(
    call: Call, error: UnsupportedError, fallback: Callable[[Call], list[State]] | None
) -> list[State]:
    if fallback is None:
        raise UnsupportedError(
            f"Theory has no rule for {call.node.op} in {call.node.module or 'the model'}: {error}. "
            "Replace the operator, or register a rule with skipscope.rule."
        ) from error
    return fallback(call)


def _operand(value: Value, live: dict[Value, State], plan: Plan) -> State | None:
    state = live.get(value, value.tensor)
    if isinstance(state, Tensor) and value.parameters and state.is_floating_point():
        plan.parameters[id(state)] = state
    elif isinstance(state, Tensor) and value.signal and value.node and plan.tangents == "backward":
        plan.entries.setdefault(id(state), [])
    return state


def _apply(call: Call) -> list[State]:
    node, operands = call.node, list(call.operands.values())
    rule = RULES.get(node.op)
    if any(operand is None for operand in operands):
        raise UnsupportedError("it reads positions that the signal chose")
    if any(
        isinstance(operand, Tensor) and value.weighted and value.batch is None
        for value, operand in call.operands.items()
    ):
        raise UnsupportedError("its result does not keep the inputs apart along an axis")
    known = all(isinstance(operand, Tensor) for operand in operands)
    if known and not makes_features(node):
        if node.outputs[0].weighted and call.plan.forward and any(value.parameters for value in node.inputs):
            raise UnsupportedError("its parameters act on the inputs before any layer of weights")
        return list(real_outputs(node, call.operands))
    if rule is None or (known and rule.built_in and not rule.enters):
        raise UnsupportedError("its origin is unknown" if node.op == "unknown" else "none is registered")

    function: Callable[..., Any] = rule.function
    if not rule.built_in:
        call.operands = {value: _as_signal(value, each, call) for value, each in call.operands.items()}
    args, kwargs = arguments(node, call.operands.get)
    if node.op not in ops.PRODUCTS and any(isinstance(operand, Scores) for operand in operands):
        result = rules.attention.on_scores(*args, call=call, **kwargs)
    else:
        if "call" in rule.signature.parameters:
            kwargs["call"] = call
        try:
            with nullcontext() if rule.built_in else Decomposition(call, _apply):
                result = function(*args, **kwargs)
        except TypeError:
            _refuse_strange_arguments(rule.signature, args, kwargs)
            raise
    call.exact &= rule.exact
    return list(result) if isinstance(result, (list, tuple)) else [result]


def _as_signal(value: Value, operand: State, call: Call) -> State:
    """Known inputs as a signal, so that a user's rule also serves a first layer."""
    if not (isinstance(operand, Tensor) and value.signal and value.batch and len(value.shape) > 1):
        return operand
    layout = Layout.regular(
        value.shape, value.batch, usual_unit_axes(value.shape, value.batch), call.plan.places
    )
    return Signal(layout, call.plan, constants.per_site(operand, layout, call.plan))


def real_outputs(node: Node, operands: dict[Value, Any]) -> list[Tensor]:
    """The recorded numbers where the graph holds them, and otherwise those of running the node again."""
    return [value.tensor for value in node.outputs if value.tensor is not None] or rerun(node, operands.get)


def makes_features(node: Node) -> bool:
    """Whether an operation on known inputs has weights that make features, and not just gains or offsets."""
    rule = RULES.get(node.op)
    mixes = node.op not in ops.ELEMENTWISE | {"cat"} and any(
        value.parameters and len(value.shape) > 1 and "norm" not in node.op for value in node.inputs
    )
    return node.outputs[0].weighted and (node.op == "unknown" or bool(rule and rule.enters) or mixes)


def _refuse_strange_arguments(signature: Any, args: Any, kwargs: Any) -> None:
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise UnsupportedError(f"its rule does not cover these arguments ({error})") from error


def _settled(signal: State, node: Node, live: dict[Value, State], plan: Plan) -> tuple[State, Tangent | None]:
    """Reduce a signal to one field unless it shares a part with a signal still to come, and probe its row."""
    probing = node.name is not None and plan.tangents == "backward"
    if not isinstance(signal, Signal) or (signal.pending and not probing):
        return signal, None
    own = list(polynomial.atoms(signal.terms))
    others = (
        state
        for state in live.values()
        if isinstance(state, Signal) and not state.pending and state is not signal
    )
    entangled = any(not set(own).isdisjoint(polynomial.atoms(other.terms)) for other in others)
    if not probing and (entangled or len(signal.terms) == 1 == len(own)):
        return signal, None
    result = signal.laid_out(signal.layout)
    result.source = signal.source
    if entangled and len(signal.terms) < _MOST_TERMS:
        marker = replace(plan.constant(0, None, signal.layout.places).normalised()).probed()
        result.terms = polynomial.plus(signal.terms, {(marker,): 1.0})
        result.field = signal.field + marker
        return result, marker.tangent
    result.settle(signal.field.probed() if probing else signal.field)
    return result, result.field.tangent if probing else None

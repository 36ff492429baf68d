"""Takes the rules through a graph, one operation after another."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Protocol

import torch
from torch import Tensor

from skipscope.errors import UnsupportedError
from skipscope.graph import Graph, Node, Value, ops
from skipscope.graph.rerun import arguments, rerun
from skipscope.theory import polynomial, rules
from skipscope.theory.attention_scores import AttentionScores
from skipscope.theory.channel_attention import compares_channels
from skipscope.theory.context import Context
from skipscope.theory.decomposition import Decomposition
from skipscope.theory.lineage import Lineage, linear_fit
from skipscope.theory.registry import RULES, RuleCall, batch_of
from skipscope.theory.rules.movement import DETACHES
from skipscope.theory.signal import Signal
from skipscope.theory.signal_layout import usual_unit_axes
from skipscope.theory.tangent import Tangent

AbstractValue = Signal | AttentionScores | Tensor
"""What stands for a tensor during propagation. Before the first weight layer, that is the real tensor."""

_MOST_TERMS = 12  # each probe adds a term, so a longer polynomial is collapsed to one state
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}  # PyTorch takes both spellings


class FallbackRule(Protocol):
    def __call__(self, call: RuleCall) -> list[AbstractValue]:
        """The outputs of an operation to which no rule applies."""

    def require_resumed(self, node: Node) -> None:
        """Raise an UnsupportedError if no rule may be applied yet to what `node` reads."""


@dataclass(frozen=True, slots=True)
class NodeResult:
    """The result of one operation's first output."""

    node: Node
    output: AbstractValue
    call: RuleCall
    probe: Tangent | None = None
    unsupported: str | None = None
    """Why no rule applied, if the output came from the fallback."""


def propagate(graph: Graph, context: Context, fallback: FallbackRule | None = None) -> Iterator[NodeResult]:
    """The results of all operations that depend on the inputs. The last is the model's output.

    Where no rule applies, `fallback` gives the outputs. Without one, that raises an UnsupportedError.
    """
    live: dict[Value, AbstractValue] = {}
    for node in graph.nodes:
        if not node.outputs[0].varies:
            continue
        call = RuleCall(node, context, {value: _operand(value, live, context) for value in node.inputs})
        release_inputs(node, live)
        unsupported = None
        try:
            if fallback:
                fallback.require_resumed(node)
            outputs = _detached(_apply(call), stops_gradient(node, graph))
            outputs[0], probe = _collapse(outputs[0], node, live, context)  # which integrates an activation
        except UnsupportedError as error:
            if fallback is None:
                raise UnsupportedError(
                    f"Theory has no rule for {op_in_module(node)}: {error}. "
                    "Replace the operator, or register a rule with skipscope.rule."
                ) from error
            outputs, unsupported = _detached(fallback(call), stops_gradient(node, graph)), str(error)
            outputs[0], probe = _collapse(outputs[0], node, live, context)
        live.update((value, each) for value, each in zip(node.outputs, outputs, strict=False) if value.users)
        yield NodeResult(node, outputs[0], call, probe, unsupported)


def stops_gradient(node: Node, graph: Graph) -> bool:
    """Whether it detaches a signal, by name or under `torch.no_grad`."""
    had_gradient = any(value.varies and value.requires_grad for value in node.inputs)
    return node.op in DETACHES or (had_gradient and node.outputs[0].signal and lacks_gradient(node, graph))


def lacks_gradient(node: Node, graph: Graph) -> bool:
    """Whether autograd follows none of its results. A pass without gradients does not show that."""
    followed = node.opaque or any(value.requires_grad for value in node.outputs)
    return graph.output.requires_grad and not followed


def _detached(outputs: list[AbstractValue], detaches: bool) -> list[AbstractValue]:
    def cut(output: Any) -> Any:
        if isinstance(output, AttentionScores):
            return replace(output, query=cut(output.query), key=cut(output.key))
        if isinstance(output, Signal):
            return output.with_state(replace(output.state, tangent=None))
        return output

    return [cut(output) for output in outputs] if detaches else outputs


def release_inputs(node: Node, held: dict[Value, Any]) -> None:
    """Drop the entries for the values that no later node reads."""
    for value in node.inputs:
        if value.users[-1] is node:
            held.pop(value, None)


def op_in_module(node: Node) -> str:
    return f"{node.op} in {node.module or 'the model'}"


def _operand(value: Value, live: dict[Value, AbstractValue], context: Context) -> AbstractValue | None:
    output = live.get(value, value.tensor)
    if isinstance(output, Tensor) and value.signal:
        context.signals[output] = True
    if isinstance(output, Tensor) and value.parameters and output.is_floating_point():
        context.parameters[output] = {value}
    elif isinstance(output, Tensor) and value.signal and value.node and context.tangents == "backward":
        context.input_probes.setdefault(id(output), [])
    return output


def _apply(call: RuleCall) -> list[AbstractValue]:
    node, operands = call.node, list(call.operands.values())
    rule = RULES.get(node.op)
    if any(operand is None for operand in operands):
        raise UnsupportedError("it reads positions that the signal chose")
    for value, operand in call.operands.items():
        if value.weighted and isinstance(operand, Tensor):
            batch_of(value)  # a measured tensor may have lost it
    known = all(isinstance(operand, Tensor) for operand in operands)
    if known and not makes_features(node):
        has_parameters = any(value.parameters for value in node.inputs)
        if has_parameters and node.outputs[0].weighted and call.context.computes_ntk:
            raise UnsupportedError("its parameters act on the inputs before any layer of weights")
        return list(real_outputs(node, call.operands))
    if any(value.dtype.is_complex for value in (*node.inputs, *node.outputs)):
        raise UnsupportedError("it works on complex numbers")
    if rule is None or (known and rule.built_in and not rule.accepts_tensors):
        raise UnsupportedError("its origin is unknown" if node.op == "unknown" else "none is registered")

    if not rule.built_in:
        call.operands = {value: _as_signal(value, each, call) for value, each in call.operands.items()}
    args, kwargs = arguments(node, call.operands.get)
    call.context.approximated = False
    if rule.built_in:
        kwargs = {_NUMPY_KEYWORDS.get(key, key): each for key, each in kwargs.items()}
    if node.op not in ops.PRODUCTS and any(isinstance(operand, AttentionScores) for operand in operands):
        result = rules.attention.on_scores(*args, call=call, **kwargs)
    else:
        if "call" in rule.signature.parameters:
            kwargs["call"] = call
        _require_arguments(rule.function, len(args), tuple(kwargs))
        with nullcontext() if rule.built_in else Decomposition(call, _apply_within_rule):
            result = rule.function(*args, **kwargs)
    results = list(result) if isinstance(result, (list, tuple)) else [result]
    call.exact &= rule.exact and not call.context.approximated and not _assumes_gaussian(results[0])
    return results


def _apply_within_rule(call: RuleCall) -> list[AbstractValue]:
    return _detached(_apply(call), call.node.op in DETACHES)


def _assumes_gaussian(signal: AbstractValue) -> bool:
    """Whether a signal is a nonlinear function of one that is only taken to be Gaussian."""
    if not (isinstance(signal, Signal) and signal.source and signal.pending):
        return False
    root, function = signal.source
    return not (root.lineage.gaussian or linear_fit(torch.clone, function))


@lru_cache(maxsize=512)
def _require_arguments(function: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> None:
    try:
        inspect.signature(function).bind(*[None] * count, **dict.fromkeys(keywords))
    except TypeError as error:
        raise UnsupportedError(f"its rule does not cover these arguments ({error})") from error


def _as_signal(value: Value, operand: AbstractValue, call: RuleCall) -> AbstractValue:
    """Known inputs as a signal, so that a user's rule also serves a first layer."""
    if not (isinstance(operand, Tensor) and value.signal and value.batch and len(value.shape) > 1):
        return operand
    return Signal.of_inputs(operand, value.batch, usual_unit_axes(value.shape, value.batch), call.context)


def real_outputs(node: Node, operands: dict[Value, Any]) -> list[Tensor]:
    """The recorded numbers where the graph holds them, and otherwise those of running the node again."""

    def operand(value: Value) -> Tensor | None:
        if value in node.inputs or value.tensor is not None:
            return operands.get(value)
        like: Any = operands.get(node.inputs[0], node.inputs[0].tensor)
        return like.new_zeros((), dtype=value.dtype).expand(value.shape)  # for `type_as`, on the same device

    return [value.tensor for value in node.outputs if value.tensor is not None] or rerun(node, operand)


def makes_features(node: Node) -> bool:
    """Whether an operation on known inputs has weights that make features, and not just gains or offsets."""
    rule = RULES.get(node.op)
    mixes = node.op not in ops.ELEMENTWISE | {"cat"} and any(
        value.parameters and len(value.shape) > 1 and "norm" not in node.op for value in node.inputs
    )
    return node.outputs[0].weighted and (node.op == "unknown" or bool(rule and rule.accepts_tensors) or mixes)


def _collapse(
    signal: AbstractValue, node: Node, live: dict[Value, AbstractValue], context: Context
) -> tuple[AbstractValue, Tangent | None]:
    """Reduce a signal to one state unless it shares a part with a signal still to come, and probe its row."""
    probing = node.name is not None and context.tangents == "backward"
    if isinstance(signal, AttentionScores) and node.name and not compares_channels(signal.query, signal.key):
        _ = signal.draws  # which its row needs, and which may be refused
    if not isinstance(signal, Signal) or (signal.pending and not probing):
        return signal, None
    others = [other for other in live.values() if isinstance(other, Signal) and other is not signal]
    is_one_variable = len(signal.terms) == 1 == len(list(polynomial.variables(signal.terms)))
    own = signal.lineage if others and (signal.source or not is_one_variable) else Lineage()
    shares_variables = any(
        own.overlaps(other.lineage)
        or (not other.pending and polynomial.share_variables(signal.terms, other.terms))
        for other in others
    )
    if not probing and (shares_variables or is_one_variable):
        return signal, None
    result = signal.with_layout(signal.layout)
    result.source, result.filters = signal.source, signal.filters
    if shares_variables and len(signal.terms) < _MOST_TERMS:
        marker = context.constant(0, None, signal.layout.positions).normalised().probed()
        result.terms = polynomial.plus(signal.terms, {(marker,): 1.0})
        result.lineages = signal.lineages | {marker: Lineage()}
        result.state = signal.state + marker
        return result, marker.tangent
    result.collapse_to(signal.state.probed() if probing else signal.state)
    return result, result.state.tangent if probing else None

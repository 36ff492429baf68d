"""The table of rules, one for each operator."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import get_overridable_functions

from skipscope._utils._torch import custom_op_name, dispatched_operators
from skipscope.errors import InputError, UnsupportedError
from skipscope.graph import BatchAxis, Node, Value, ops
from skipscope.graph.rerun import rerun
from skipscope.theory.context import Context
from skipscope.theory.signal_layout import Shape, SignalLayout, axes_within_inputs

RuleFunction = TypeVar("RuleFunction", bound=Callable[..., Any])
ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "neg"})
ACTIVATIONS = ops.ELEMENTWISE - ARITHMETIC


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    exact: bool
    signature: inspect.Signature
    accepts_tensors: bool
    """It also applies to real tensors, as a first layer's rule must."""
    built_in: bool


RULES: dict[str, Rule] = {}


def rule(*operators: Callable[..., Any] | str, exact: bool = False) -> Callable[[RuleFunction], RuleFunction]:
    """Teach `predict` and `kernel` an operator, in all its spellings.

    The decorated function takes the operator's own arguments, with a `Signal` for each tensor that depends
    on the inputs, and returns a `Signal`. It may call any operator that has a rule, such as `F.linear`.
    Say whether it is `exact` at infinite width.
    """
    if not operators:
        raise InputError("Name the operator that the rule is for, as in @skipscope.rule(torch.nan_to_num).")
    return builtin(*map(_recorded_name, operators), exact=exact, built_in=False)


def _recorded_name(operator: Callable[..., Any] | str) -> str:
    """The name under which a forward pass records an operator. One that it never records is refused."""
    given = custom_op_name(operator) if isinstance(operator, torch.library.CustomOpDef) else operator
    name = ops.canonical_name(given) if isinstance(given, str) else ops.op_name(given)
    overridable = [each for group in get_overridable_functions().values() for each in group]
    known = {*RULES, *map(ops.op_name, overridable), *map(ops.canonical_name, dispatched_operators())}
    package = (getattr(getattr(given, "__objclass__", given), "__module__", None) or "").partition(".")[0]
    from_torch = isinstance(given, str) or package in ("torch", "torchvision") or given in overridable
    dispatches = inspect.isfunction(given) and "handle_torch_function" in given.__code__.co_names
    if name in ops.NEVER_RECORDED or not (dispatches or (from_torch and name in known)):
        raise InputError(
            f"A rule for {operator!r} would never be used, because a forward pass records only PyTorch's "
            "operators on signals. Write rules for the operators that it calls, or make it an operator "
            "with torch.library.custom_op."
        )
    return name


def builtin(
    *names: str, exact: bool, accepts_tensors: bool = False, built_in: bool = True
) -> Callable[[RuleFunction], RuleFunction]:
    """As `rule`. A rule with a parameter `call` is also told about the operation."""

    def register(function: RuleFunction) -> RuleFunction:
        for name in names:
            RULES[name] = Rule(function, exact, inspect.signature(function), accepts_tensors, built_in)
        return function

    return register


def batch_of(value: Value) -> BatchAxis:
    if value.batch is None:
        raise UnsupportedError("its result does not keep the inputs apart along an axis")
    return value.batch


@dataclass(eq=False)
class RuleCall:
    """One operation, as its rule sees it."""

    node: Node
    context: Context
    operands: dict[Value, Any]
    exact: bool = True
    """A rule that is exact only in some cases clears this in the others."""
    warning: str | None = None
    """Why the operation's weights break the theory's assumptions, if they do."""
    bypass_gain: float | None = None
    """Set by a rule that goes around its operand, to the signal of which that is a function. It is the factor
    by which the operation scales the gradient's square."""

    @property
    def shape(self) -> Shape:
        return self.node.outputs[0].shape

    @property
    def batch(self) -> BatchAxis:
        return batch_of(self.node.outputs[0])

    def value_of(self, operand: Any) -> Value:
        return next(value for value, held in self.operands.items() if held is operand)

    def regular(self, unit_axis: int) -> SignalLayout:
        """The result's layout, on a regular grid."""
        axes = axes_within_inputs(self.shape, self.batch, unit_axis)
        layout = SignalLayout.regular(self.shape, self.batch, axes, self.context.positions)
        self.context.coarsened |= layout.coarse
        return layout

    def rerun(self, tensor: Tensor, output: int = 0) -> Tensor:
        """The operation itself, on `tensor` in place of its first operand."""
        first = self.node.inputs[0]

        def operand(value: Value) -> Any:
            if value is first:
                return tensor
            held = self.operands.get(value)
            return held.cpu() if isinstance(held, Tensor) else tensor.new_zeros(()).expand(value.shape)

        return rerun(self.node, operand)[output]

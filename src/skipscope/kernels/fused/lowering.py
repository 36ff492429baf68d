"""Walks a graph, and gives the expression of its kernel for one tile of inputs.

It covers layers of shape (inputs, units, *grid), and gives up at anything else.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, reduce
from itertools import combinations, product
from math import prod
from operator import or_
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from skipscope.graph import Node, Value, ops
from skipscope.graph.elementwise import Function, as_function
from skipscope.graph.layers import DROPOUTS, WeightLayer, dropout_rate, weight_layer
from skipscope.kernels.fused import stencils
from skipscope.kernels.fused.expressions import Expr, NotFusedError, Op
from skipscope.kernels.fused.moments import Moments
from skipscope.theory import constants, polynomial
from skipscope.theory.gaussian.piecewise import PiecewiseLinear
from skipscope.theory.polynomial import Terms
from skipscope.theory.propagate import op_in_module, release_inputs
from skipscope.theory.registry import RULES
from skipscope.theory.rules.movement import DETACHES
from skipscope.theory.rules.normalisation import norm_and_eps
from skipscope.theory.rules.pooling import LINEAR_POOLS

T = TypeVar("T")

ElementwiseSource = tuple["SymbolicSignal", Function]
_ONE = Moments.constant(1.0)


class SymbolicSignal:
    """The counterpart of `Signal`: a polynomial in independent units, or a function of an earlier signal."""

    def __init__(self, positions: int, terms: Callable[[], Terms], source: ElementwiseSource | None = None):
        self.positions, self._terms, self.source = positions, terms, source
        self.parent: SymbolicSignal | None = None
        """The signal of which this is a multiple or a shift."""

    @classmethod
    def of(cls, positions: int, moments: Moments) -> SymbolicSignal:
        return cls(positions, lambda: {(moments,): 1.0})

    @property
    def root(self) -> SymbolicSignal:
        return self.source[0] if self.source else self

    @property
    def pending(self) -> bool:
        return bool(self.source) and "terms" not in vars(self) and (not self.parent or self.parent.pending)

    def function(self, z: Tensor) -> Tensor:
        return self.source[1](z) if self.source else z

    @cached_property
    def terms(self) -> Terms:
        return self._terms()

    @cached_property
    def moments(self) -> Moments:
        return polynomial.evaluate(self.terms, _ONE)


class Lowering:
    """Caches the weights' statistics and the stencils from one tile to the next."""

    def __init__(self, nodes: list[Node], tangents: str):
        self.nodes, self.tangents = nodes, tangents
        self._cache: dict[Any, Any] = {}

    def expr(self, features: dict[Value, Tensor]) -> Expr:
        self.inputs = len(next(iter(features.values())))
        self.features = features
        self.live: dict[Value, SymbolicSignal] = {}
        self._parameters: set[str] = set()
        self._sources: dict[Moments, int] = {}
        """For each variable, a bit for each layer of weights, or the inputs, that it is a function of."""
        with np.errstate(all="ignore"):
            for node in self.nodes:
                signal = self._apply(node)
                release_inputs(node, self.live)
                self.live[node.outputs[0]] = self._collapse(signal)
            output = self._averaged(signal)
        self.features, self.live, self._sources = {}, {}, {}
        return output.second if self.tangents == "none" else output.tangent

    def _apply(self, node: Node) -> SymbolicSignal:
        op, value = node.op, node.outputs[0]
        _require(op in RULES and RULES[op].built_in, node)
        _require(len(node.outputs) == 1 and value.signal, node)
        _require(all(_in_rows(each) for each in (value, *node.inputs) if each.varies), node)
        if op in ops.ELEMENTWISE:
            return self._elementwise(node)
        if layer := weight_layer(node):
            return self._weights(node, layer)
        first = node.inputs[0]
        _require(first.varies and not any(each.varies for each in node.inputs[1:]), node)
        signal, channels = self._signal(first), first.shape[:2] == value.shape[:2]
        reshapes = op in ops.RESHAPES and (channels or len(value.shape) <= 2)
        if reshapes or op in ops.COPIES - DETACHES or (op in DROPOUTS and not dropout_rate(node)):
            return signal
        _require(channels and signal.positions == prod(first.shape[2:]), node)
        if op in ("layer_norm", "rms_norm", "batch_norm"):
            return self._norm(node, signal)
        _require(len(node.inputs) == 1 and len(first.shape) > 2, node)
        if op == "getitem" or (op == "pad" and not node.arg(3, "value")):
            stencil_op, stencil = self._cached(node, lambda: stencils.moving_stencil(node))
        else:
            _require(op in (*LINEAR_POOLS, "mean", "sum"), node)
            stencil_op, stencil = self._cached(node, lambda: stencils.pooling_stencil(node))
        moments = signal.moments.through(stencil_op, stencil, self.inputs)
        return SymbolicSignal.of(stencil.index.shape[1], self._made_from(signal, moments))

    def _weights(self, node: Node, layer: WeightLayer) -> SymbolicSignal:
        read, weight, bias = layer.input, layer.weight, layer.bias
        _require(layer.axis == 1 - len(read.shape) and not (layer.is_convolution and layer.transposed), node)
        _require(not node.kwargs.keys() & {"alpha", "beta"}, node)
        _require(read.varies and len(weight.shape) == len(read.shape), node)
        signal = self._signal(read)
        if layer.is_convolution:
            _require(signal.positions == prod(read.shape[2:]), node)
            moments = signal.moments
            for stencil in self._cached(node, lambda: stencils.convolution_stencils(node)):
                moments = moments.through(Op.CONV, stencil, self.inputs)
        else:
            moments = self._averaged(signal)
        var = self._cached(weight, lambda: constants.mean_square(_tensor(weight)))
        _require(np.isfinite(var), node)
        result = moments.projected(layer.fan_in * var, layer.fan_in * self._ntk_weight(weight, var))
        if bias is not None:
            _require(len(bias.shape) == 1 and not bias.varies, node)
            result += self._constant(bias)
        self._sources[result] = 2 << len(self._sources)
        return SymbolicSignal.of(prod(node.outputs[0].shape[2:]), result)

    def _norm(self, node: Node, signal: SymbolicSignal) -> SymbolicSignal:
        layer, eps = norm_and_eps(node)
        output, weight, bias = node.outputs[0], layer.weight, layer.bias
        if node.op == "batch_norm":
            _require(not layer.batch_statistics, node)
            mean, var = (_tensor(each) for each in (layer.running_mean, layer.running_var))
            offset, gain = self._cached(node, lambda: [*map(_constant_moments, (-mean, (var + eps).rsqrt()))])
            moments = (signal.moments + offset) * gain
        else:
            _require(len(output.shape) == 2 and output.shape[1] > 1, node)
            moments = signal.moments.normalised(eps, node.op == "layer_norm")
        moments = moments if weight is None else moments * self._constant(weight)
        moments = moments if bias is None else moments + self._constant(bias)
        return SymbolicSignal.of(signal.positions, self._made_from(signal, moments))

    def _elementwise(self, node: Node) -> SymbolicSignal:
        shape = node.outputs[0].shape
        signals = {value: self._signal(value) for value in node.inputs if value.varies}
        first = next(iter(signals.values()))
        _require(all(value.shape == shape for value in signals), node)
        _require(all(each.positions == first.positions for each in signals.values()), node)
        numbers = {value: self._number(value) for value in node.inputs if not value.varies}
        if None in numbers.values() or any(each.root is not first.root for each in signals.values()):
            for value in numbers:
                sizes = (1,) * (len(shape) - len(value.shape)) + value.shape
                _require(prod(sizes) == prod(sizes[1:2]) and first.positions == prod(shape[2:]), node)
                _require(numbers[value] is not None or self._parameters.isdisjoint(value.parameters), node)
                self._parameters |= value.parameters
            variables = [set(polynomial.variables(each.terms)) for each in signals.values()]
            pairs = (pair for both in combinations(variables, 2) for pair in product(*both))
            _require(
                not any(x is not y and self._sources.get(x, 0) & self._sources.get(y, 0) for x, y in pairs),
                node,
            )
            terms = self._arithmetic(node, signals, numbers)
            return SymbolicSignal(first.positions, lambda: terms)

        function = as_function(node, numbers | {value: each.function for value, each in signals.items()})

        def activated() -> Terms:
            piecewise = self._cached(node, lambda: PiecewiseLinear.of(function))
            return {(self._made_from(first.root, first.root.moments.activated(function, piecewise)),): 1.0}

        _require(all(value.dtype != torch.bool for value in numbers), node)
        scales = node.op == "div" and node.args[0] in signals and not node.kwargs
        affine = scales or node.op in ("add", "sub", "rsub", "mul", "neg")
        source = first.root, function
        if not affine or sum(value.varies for value in node.inputs) > 1:
            return SymbolicSignal(first.positions, activated, source)
        result = SymbolicSignal(first.positions, lambda: self._arithmetic(node, signals, numbers), source)
        result.parent = first
        return result

    def _arithmetic(
        self, node: Node, signals: dict[Value, SymbolicSignal], numbers: dict[Value, float | None]
    ) -> Terms:
        def terms(operand: Any) -> Terms:
            if operand in signals:
                return signals[operand].terms
            number = numbers[operand] if isinstance(operand, Value) else operand
            return {(self._constant(operand),): 1.0} if number is None else {(): float(number)}

        def times(first: Terms, second: Terms | float) -> Terms:
            second = second if isinstance(second, dict) else {(): second}
            _require(not polynomial.share_variables(first, second), node)
            return polynomial.times(first, second)

        _require(bool(node.args) and node.kwargs.keys() <= {"alpha"}, node)
        operands, alpha = [terms(each) for each in node.args], node.kwargs.get("alpha", 1.0)
        match node.op, operands:
            case "neg", [x]:
                return times(x, -1.0)
            case "add" | "sub", [x, y]:
                return polynomial.plus(x, times(y, alpha if node.op == "add" else -alpha))
            case "rsub", [x, y]:
                return polynomial.plus(y, times(x, -alpha))
            case "mul", [x, y]:
                return times(x, y)
            case "div", [x, y] if list(y) == [()] and y[()]:
                return times(x, 1 / y[()])
            case "lerp", [x, y, fraction]:
                return polynomial.plus(x, times(polynomial.plus(y, times(x, -1.0)), fraction))
        raise NotFusedError(node.op)

    def _signal(self, value: Value) -> SymbolicSignal:
        if value not in self.live:
            tensor = self.features[value]
            if not tensor.is_floating_point() or tensor.ndim < 2:
                raise NotFusedError("the inputs are not features")
            positions = prod(tensor.shape[2:])
            moments = Moments.of_inputs(tensor.flatten(1 if positions == 1 else 2))
            self.live[value], self._sources[moments] = SymbolicSignal.of(positions, moments), 1
        return self.live[value]

    def _collapse(self, signal: SymbolicSignal) -> SymbolicSignal:
        """Reduce a polynomial to one unit, unless it shares a part with a signal still to come."""
        if signal.source or len(signal.terms) == 1 == len(next(iter(signal.terms))):
            return signal
        others = (each for each in self.live.values() if each is not signal and not each.pending)
        if any(polynomial.share_variables(signal.terms, each.terms) for each in others):
            return signal
        return SymbolicSignal.of(signal.positions, self._made_from(signal, signal.moments))

    def _made_from(self, signal: SymbolicSignal, moments: Moments) -> Moments:
        sources = (self._sources.get(each, 0) for each in polynomial.variables(signal.terms))
        self._sources[moments] = reduce(or_, sources, 0)
        return moments

    def _averaged(self, signal: SymbolicSignal) -> Moments:
        if signal.positions == 1:
            return signal.moments
        return signal.moments.through(Op.CONV, stencils.average_stencil(signal.positions), self.inputs)

    def _number(self, value: Value) -> float | None:
        return None if self._ntk_weight(value, 1.0) else constants.single_number(_tensor(value))

    def _constant(self, value: Value) -> Moments:
        def statistics() -> tuple[float, float, float]:
            numbers = constants.numbers(_tensor(value)).flatten()
            mean, var = constants.mean_and_variance(numbers)
            return mean, var, self._ntk_weight(value, constants.parameter_variance(numbers))

        return Moments.constant(*self._cached((value, "constant"), statistics))

    def _ntk_weight(self, value: Value, var: float) -> float:
        """The weight of a tensor's gradient in the NTK."""
        if self.tangents == "none" or not value.parameters:
            return 0.0
        return var if self.tangents == "ntk" else 1.0

    def _cached(self, key: Any, make: Callable[[], T]) -> T:
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]


def _tensor(constant: Value | None) -> Tensor:
    assert constant and constant.tensor is not None
    return constant.tensor


def _constant_moments(tensor: Tensor) -> Moments:
    return Moments.constant(*constants.mean_and_variance(constants.numbers(tensor)))


def _in_rows(value: Value) -> bool:
    return value.batch is not None and value.batch.axis == 0 and value.shape[0] == value.batch.count


def _require(condition: bool, node: Node) -> None:
    if not condition:
        raise NotFusedError(op_in_module(node))

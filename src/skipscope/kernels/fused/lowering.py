"""Walks a graph, and gives the form of its kernel for one tile of inputs.

It covers layers of shape (inputs, units, *grid), and gives up at anything else.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from math import prod
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from skipscope.gaussian import Function, Kink
from skipscope.graph import Node, Value, ops
from skipscope.graph.elementwise import as_function
from skipscope.graph.layers import DROPOUTS, Norm, WeightLayer, dropout_rate, norm, weight_layer
from skipscope.kernels.fused import geometry
from skipscope.kernels.fused.forms import Form, NotFusedError, Op
from skipscope.kernels.fused.moments import Moments
from skipscope.theory import constants, polynomial
from skipscope.theory.registry import RULES

T = TypeVar("T")
Terms = dict[tuple[Any, ...], float]

_POOLS = {f"{name}avg_pool{axes}d" for name in ("", "adaptive_") for axes in (1, 2, 3)} | {"interpolate"}
_UNIT = Moments.constant(1.0)


class Signal:
    """As in the theory: a polynomial in independent units, or else a function of an earlier signal."""

    def __init__(
        self, places: int, terms: Callable[[], Terms], source: tuple[Signal, Function] | None = None
    ):
        self.places, self._terms, self.source = places, terms, source
        self.base: Signal | None = source[0].base if source else None
        """The signal whose places were moved or mixed to make this one."""
        self.parent: Signal | None = None
        """The signal of which this is a multiple or a shift."""

    @classmethod
    def of(cls, places: int, moments: Moments) -> Signal:
        return cls(places, lambda: {(moments,): 1.0})

    @property
    def root(self) -> Signal:
        return self.source[0] if self.source else self

    @property
    def pending(self) -> bool:
        return (
            self.source is not None and "terms" not in vars(self) and (not self.parent or self.parent.pending)
        )

    def function(self, points: Tensor) -> Tensor:
        return self.source[1](points) if self.source else points

    @cached_property
    def terms(self) -> Terms:
        return self._terms()

    @cached_property
    def moments(self) -> Moments:
        return polynomial.evaluate(self.terms, _UNIT, Moments.expectation)  # type: ignore[arg-type, return-value]


class Lowering:
    """Keeps what it reads of the weights and the grids from one tile to the next."""

    def __init__(self, nodes: list[Node], tangents: str):
        self.nodes, self.tangents = nodes, tangents
        self._kept: dict[Any, Any] = {}

    def form(self, features: dict[Value, Tensor]) -> Form:
        self.inputs = len(next(iter(features.values())))
        self.features = features
        self.live: dict[Value, Signal] = {}
        with np.errstate(all="ignore"):
            for node in self.nodes:
                signal = self._apply(node)
                for value in node.inputs:
                    if value.users[-1] is node:
                        self.live.pop(value, None)
                self.live[node.outputs[0]] = self._settled(signal)
            output = self._averaged(signal)
        self.features, self.live = {}, {}
        return output.second if self.tangents == "none" else output.tangent

    def _apply(self, node: Node) -> Signal:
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
        if op in ops.COPIES - {"detach", "data"} or (
            op in ops.RESHAPES and (channels or len(value.shape) <= 2)
        ):
            return signal
        if op in DROPOUTS and not dropout_rate(node):
            return signal
        _require(channels and signal.places == prod(first.shape[2:]), node)
        if op in ("layer_norm", "rms_norm", "batch_norm") and (normalisation := norm(node)):
            return self._norm(node, normalisation, signal)
        _require(len(node.inputs) == 1 and len(first.shape) > 2, node)
        if op == "getitem" or (op == "pad" and not node.arg(3, "value")):
            kind, stencil = self._once(node, lambda: geometry.moving_stencil(node))
        else:
            _require(op in _POOLS or op in ("mean", "sum"), node)
            kind, stencil = self._once(node, lambda: geometry.pooling_stencil(node))
        result = Signal.of(stencil.index.shape[1], signal.moments.through(kind, stencil, self.inputs))
        result.base = signal.base or signal.root
        return result

    def _weights(self, node: Node, layer: WeightLayer) -> Signal:
        read, weight, bias = layer.input, layer.weight, layer.bias
        _require(layer.axis == 1 - len(read.shape) and not (layer.is_convolution and layer.transposed), node)
        _require(not node.kwargs.keys() & {"alpha", "beta"}, node)
        _require(read.varies and len(weight.shape) == len(read.shape), node)
        signal = self._signal(read)
        if layer.is_convolution:
            _require(signal.places == prod(read.shape[2:]), node)
            seen = signal.moments
            for stencil in self._once(node, lambda: geometry.filter_stencils(node)):
                seen = seen.through(Op.TAPS, stencil, self.inputs)
        else:
            seen = self._averaged(signal)
        var = self._once(weight, lambda: mean_square(_tensor(weight)))
        _require(np.isfinite(var), node)
        result = seen.projected(layer.fan_in * var, layer.fan_in * self._rate(weight, var))
        if bias is not None:
            _require(len(bias.shape) == 1 and not bias.varies, node)
            result += self._constant(bias)
        return Signal.of(prod(node.outputs[0].shape[2:]), result)

    def _norm(self, node: Node, layer: Norm, signal: Signal) -> Signal:
        output, weight, bias = node.outputs[0], layer.weight, layer.bias
        eps = torch.finfo(output.dtype).eps if layer.eps is None else layer.eps
        if node.op == "batch_norm":
            _require(not layer.batch_statistics, node)
            mean, var = (_tensor(each) for each in (layer.running_mean, layer.running_var))
            offset, gain = self._once(node, lambda: (_drawn(-mean), _drawn((var + eps).rsqrt())))
            moments = (signal.moments + offset) * gain
        else:
            _require(len(output.shape) == 2 and output.shape[1] > 1, node)
            moments = signal.moments.normalised(eps, node.op == "layer_norm")
        moments = moments if weight is None else moments * self._constant(weight)
        return Signal.of(signal.places, moments if bias is None else moments + self._constant(bias))

    def _elementwise(self, node: Node) -> Signal:
        shape = node.outputs[0].shape
        signals = {value: self._signal(value) for value in node.inputs if value.varies}
        first = next(iter(signals.values()))
        _require(
            all(key.shape == shape and each.places == first.places for key, each in signals.items()), node
        )
        numbers = {value: self._number(value) for value in node.inputs if not value.varies}
        if None in numbers.values() or any(each.root is not first.root for each in signals.values()):
            for value in numbers:
                sizes = (1,) * (len(shape) - len(value.shape)) + value.shape
                _require(prod(sizes) == prod(sizes[1:2]) and first.places == prod(shape[2:]), node)
            related = [each.base or each.root for each in signals.values()]
            _require(len(set(related)) == len(related), node)
            terms = self._arithmetic(node, signals, numbers)
            return Signal(first.places, lambda: terms)

        function = as_function(node, numbers | {value: each.function for value, each in signals.items()})

        def activated() -> Terms:
            kink = self._once(node, lambda: Kink.of(function))
            return {(first.root.moments.activated(function, kink),): 1.0}

        _require(all(value.dtype != torch.bool for value in numbers), node)
        scales = node.op == "div" and node.args[0] in signals and not node.kwargs
        if sum(value.varies for value in node.inputs) > 1 or not (
            scales or node.op in ("add", "sub", "rsub", "mul", "neg")
        ):
            return Signal(first.places, activated, (first.root, function))
        result = Signal(
            first.places, lambda: self._arithmetic(node, signals, numbers), (first.root, function)
        )
        result.parent = first
        return result

    def _arithmetic(
        self, node: Node, signals: dict[Value, Signal], numbers: dict[Value, float | None]
    ) -> Terms:
        def terms(operand: Any) -> Terms:
            if operand in signals:
                return signals[operand].terms
            number = numbers[operand] if isinstance(operand, Value) else operand
            return {(self._constant(operand),): 1.0} if number is None else {(): float(number)}

        def times(first: Terms, second: Terms | float) -> Terms:
            second = second if isinstance(second, dict) else {(): second}
            _require(set(polynomial.atoms(first)).isdisjoint(polynomial.atoms(second)), node)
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
            case "lerp", [x, y, share]:
                return polynomial.plus(x, times(polynomial.plus(y, times(x, -1.0)), share))
        raise NotFusedError(node.op)

    def _signal(self, value: Value) -> Signal:
        if value not in self.live:
            tensor = self.features[value]
            if not tensor.is_floating_point() or tensor.ndim < 2:
                raise NotFusedError("the inputs are not features")
            places = prod(tensor.shape[2:])
            moments = Moments.of_inputs(tensor.flatten(1 if places == 1 else 2))
            self.live[value] = Signal.of(places, moments)
        return self.live[value]

    def _settled(self, signal: Signal) -> Signal:
        """Reduce a polynomial to one unit, unless it shares a part with a signal still to come."""
        if signal.source or len(signal.terms) == 1 == len(next(iter(signal.terms))):
            return signal
        own = set(polynomial.atoms(signal.terms))
        others = (each for each in self.live.values() if each is not signal and not each.pending)
        if any(not own.isdisjoint(polynomial.atoms(each.terms)) for each in others):
            return signal
        return Signal.of(signal.places, signal.moments)

    def _averaged(self, signal: Signal) -> Moments:
        if signal.places == 1:
            return signal.moments
        return signal.moments.through(Op.TAPS, geometry.average_stencil(signal.places), self.inputs)

    def _number(self, value: Value) -> float | None:
        return None if self._rate(value, 1.0) else constants.single_number(_tensor(value))

    def _constant(self, value: Value) -> Moments:
        def statistics() -> tuple[float, float, float]:
            numbers = constants.numbers(_tensor(value)).flatten()
            mean, var = constants.mean_and_variance(numbers)
            return mean, var, self._rate(value, constants.spread(numbers))

        return Moments.constant(*self._once((value, "constant"), statistics))

    def _rate(self, value: Value, var: float) -> float:
        """The weight of a tensor's gradient in the NTK."""
        return (
            0.0 if self.tangents == "none" or not value.parameters else var if self.tangents == "ntk" else 1.0
        )

    def _once(self, key: Any, make: Callable[[], T]) -> T:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]


def mean_square(weight: Tensor) -> float:
    precision = torch.promote_types(weight.dtype, torch.float32)
    lengths = torch.linalg.vector_norm(weight.detach().flatten(1), dim=1, dtype=precision)
    return lengths.cpu().double().square().sum().item() / weight.numel()


def _tensor(constant: Value | None) -> Tensor:
    assert constant and constant.tensor is not None
    return constant.tensor


def _drawn(tensor: Tensor) -> Moments:
    return Moments.constant(*constants.mean_and_variance(constants.numbers(tensor)))


def _in_rows(value: Value) -> bool:
    return value.batch is not None and value.batch.axis == 0 and value.shape[0] == value.batch.count


def _require(condition: bool, node: Node) -> None:
    if not condition:
        raise NotFusedError(f"{node.op} in {node.module or 'the model'}")

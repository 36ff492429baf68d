"""A tensor as the theory sees it, and the arithmetic that rules are written in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from skipscope.graph import BatchAxis
from skipscope.graph.elementwise import Function
from skipscope.theory import constants, lineage, polynomial
from skipscope.theory.activation import activate
from skipscope.theory.arithmetic import combined
from skipscope.theory.context import Context
from skipscope.theory.gaussian.pairs import all_pairs
from skipscope.theory.lineage import Lineage, Lineages
from skipscope.theory.polynomial import Terms
from skipscope.theory.signal_layout import (
    Dims,
    Shape,
    SignalLayout,
    axes_within_inputs,
    constant_map,
    same,
)
from skipscope.theory.small_filters import FirstFilters, GroupedFilters
from skipscope.theory.state import GaussianState
from skipscope.theory.tensor_like import TensorLike


class Signal(TensorLike):
    """The distribution of a tensor's elements over draws of the weights.

    Rules combine signals with `+`, `-` and `*` (also with numbers and tensors), `apply` and
    `scale_variance`. Operands that depend on each other are handled as such. In a function passed to `rule`,
    a signal also takes the place of a tensor in any operator that has a rule.
    """

    def __init__(self, layout: SignalLayout, context: Context):
        self.layout, self.context = layout, context
        self.source: tuple[Signal, Function] | None = None
        """An earlier signal of which this is an elementwise function, and that function."""
        self.origin: tuple[GaussianState, Tensor] | None = None
        """The earlier state from which this one is a linear map of positions, and the matrix of that map."""
        self.affine: tuple[Signal, Callable[[Terms], Terms]] | None = None
        """The signal of which this is a multiple or a shift, as 1 − T is of T, and the map of its terms."""
        self.filters: FirstFilters | GroupedFilters | None = None
        """Set on the result of a convolution with small filters, for the BatchNorm that follows."""

    @classmethod
    def of(cls, state: GaussianState, lineage: Lineage, layout: SignalLayout, context: Context) -> Signal:
        signal = cls(layout, context)
        signal.terms, signal.lineages = {(state,): 1.0}, {state: lineage}
        return signal

    @classmethod
    def of_inputs(cls, tensor: Tensor, batch: BatchAxis, unit_axes: Shape, context: Context) -> Signal:
        """The moments of a real tensor that depends on the inputs."""
        layout = SignalLayout.regular(tuple(tensor.shape), batch, unit_axes, context.positions)
        lineage = constants.lineage_of(tensor, layout, context)
        return cls.of(constants.per_point(tensor, layout, context), lineage, layout, context)

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    def apply(self, function: Function) -> Signal:
        """An elementwise function of the signal. A chain of them counts as one."""
        root, inner = self.chain
        result = Signal(self.layout, self.context)
        result.source = root, (function if root is self else lambda z: function(inner(z)))
        return result

    def scale_variance(self, factor: float) -> Signal:
        """The signal times independent noise of mean 1 and mean square `factor`."""
        return self.noisy(factor - 1, torch.arange(self.state.shape[-1]))

    def __add__(self, other: Signal | Tensor | float) -> Signal:
        return self._arithmetic(other, torch.add)

    def __mul__(self, other: Signal | Tensor | float) -> Signal:
        return self._arithmetic(other, torch.mul)

    def __neg__(self) -> Signal:
        return self * -1

    def __sub__(self, other: Signal | Tensor | float) -> Signal:
        return self + -self.operand(other)

    def __rsub__(self, other: Tensor | float) -> Signal:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    @cached_property
    def terms(self) -> Terms:
        if self.affine:
            return self.affine[1](self.affine[0].terms)
        root, function = self.chain
        return {(activate(root.state, function, self.context),): 1.0}

    @cached_property
    def lineages(self) -> Lineages:
        """Of the variables in `terms`."""
        if self.affine:
            return self.affine[0].lineages
        root, function = self.chain
        own = replace(root.lineage, gaussian=False, function=(root.state, function))
        return dict.fromkeys(polynomial.variables(self.terms), own)

    @property
    def lineage(self) -> Lineage:
        if self.pending:
            return replace(self.chain[0].lineage, gaussian=False)
        return lineage.of_polynomial(self.terms, self.lineages)

    @cached_property
    def state(self) -> GaussianState:
        (product, factor), *others = self.terms.items()
        if len(product) == 1 and not others:
            return product[0].times(factor)
        one = self.context.constant(1, None, self.layout.positions)
        return polynomial.evaluate(self.terms, one).normalised()

    @property
    def pending(self) -> bool:
        """Whether it is a function whose moments nothing has asked for yet."""
        return "terms" not in vars(self) and (not self.affine or self.affine[0].pending)

    @property
    def chain(self) -> tuple[Signal, Function]:
        return self.source or (self, lambda z: z)

    def axes(self, dim: Dims) -> Shape:
        return axes_within_inputs(self.shape, self.layout.batch, dim)

    def with_state(self, state: GaussianState, layout: SignalLayout | None = None) -> Signal:
        """A signal that is made from this one."""
        return Signal.of(state, self.lineage, layout or self.layout, self.context)

    def with_terms(self, terms: Terms, lineages: Lineages, layout: SignalLayout | None = None) -> Signal:
        """`lineages` are those of the variables that this signal does not have."""
        result, lineages = Signal(layout or self.layout, self.context), self.lineages | lineages
        result.terms, result.lineages = terms, {each: lineages[each] for each in polynomial.variables(terms)}
        return result

    def collapse_to(self, state: GaussianState) -> None:
        """Replace the polynomial by this one state."""
        self.lineages = {state: self.lineage}
        self.terms, self.state = {(state,): 1.0}, state

    def pooled(self) -> GaussianState:
        """The state with all channel groups merged into one."""
        return self.state.regrouped(self.layout.group_fractions[None])

    def noisy(self, var: float, draw: Tensor) -> Signal:
        """The signal times noise of mean 1. Points with the same `draw` share their noise."""
        ones = torch.ones(1, len(draw), dtype=torch.float64)
        variogram = torch.ne(*all_pairs(draw[None])) * ones * var
        coarse = self.state.lag1_variogram is not None and len(draw.unique()) == len(draw)
        noise = GaussianState(ones, ones * var, variogram, ones * var if coarse else None)
        return self.with_terms(polynomial.times(self.terms, {(noise,): 1.0}), {noise: Lineage()})

    def mixed(self, matrix: Tensor, layout: SignalLayout) -> Signal:
        """Linear combinations of the signal's positions. `matrix` is (new, old)."""
        return self._descendant(self.state.mixed(matrix), matrix, layout)

    def select_positions(self, positions: Tensor, layout: SignalLayout) -> Signal:
        old = self.layout.positions
        matrix = torch.eye(old, dtype=torch.float64)[positions]
        return self._descendant(self.state.select_positions(positions, old), matrix, layout)

    def _descendant(self, state: GaussianState, matrix: Tensor, layout: SignalLayout) -> Signal:
        result = self.with_state(state, layout)
        result.origin = (self.origin[0], matrix @ self.origin[1]) if self.origin else (self.state, matrix)
        return result

    def with_layout(self, layout: SignalLayout) -> Signal:
        """The same state, for a tensor whose elements have moved."""
        result = self.with_terms(self.terms, {}, layout)
        result.state, result.origin = self.state, self.origin
        return result

    def reshaped(self, shape: Shape, batch: BatchAxis) -> Signal:
        return self.with_layout(self.layout.reshaped(shape, batch))

    def permuted(self, order: list[int]) -> Signal:
        batch = replace(self.layout.batch, axis=order.index(self.layout.batch.axis))
        shape = tuple(self.shape[axis] for axis in order)
        return self.with_layout(self.layout.moved(lambda each: each.permute(order), shape, batch))

    def moved(self, move: Callable[[Tensor], Tensor], shape: Shape, batch: BatchAxis) -> Signal:
        """The signal after an operation that moves its elements, and may leave some out."""
        layout = self.layout.moved(move, shape, batch)
        (positions, position), (groups, group), (units, unit) = (
            each.unique(return_inverse=True) for each in (layout.position, layout.group, layout.unit)
        )
        layout = replace(layout, position=position, unit=unit, group=group)
        keeps_all = len(positions) == self.layout.positions
        signal = self.with_layout(layout) if keeps_all else self.select_positions(positions, layout)
        if len(units) in (0, len(self.layout.unit.unique())):
            return signal
        state = signal.state  # a subset of the units, which is independent of the others
        if len(state.mean) > 1:
            state = state.regrouped(torch.eye(len(state.mean), dtype=torch.float64)[groups])
        moved = signal.lineage.moved((int(units[0]), len(units)), self.layout.per_input(self.layout.unit)[0])
        return Signal.of(replace(state), moved, signal.layout, self.context)

    def reindex(self, layout: SignalLayout) -> Signal:
        """The signal, read at the positions and groups of another layout of its shape."""
        own = self.layout.broadcast(layout.shape)
        signal = self
        if not same(own.position, layout.position):
            signal = self.select_positions(layout.read(own.position), layout)
            units = layout.read(own.unit).repeat(self.context.inputs)
            if units.ne(units[0]).any():  # the positions hold different units, which are independent
                mask = torch.eq(*all_pairs(units))
                masked = signal.state.mapped(lambda matrix, _: matrix * mask, signal.state.mean)
                signal = signal.with_state(masked)
        if own.group.numel() > 1 and not same(own.group, layout.group):
            new, old = (each.flatten() for each in torch.broadcast_tensors(layout.group, own.group))
            counts = torch.zeros(len(layout.group_fractions), len(own.group_fractions), dtype=torch.float64)
            counts.index_put_((new, old), counts.new_ones(()), accumulate=True)
            signal = signal.with_state(signal.state.regrouped(counts / counts.sum(1, keepdim=True)))
        return signal

    def on_regular_grid(self, unit_axes: Shape) -> Signal:
        """The signal on a regular grid of positions."""
        layout = SignalLayout.regular(self.shape, self.layout.batch, unit_axes, self.context.positions)
        if any(size > 1 and axis not in unit_axes for axis, size in enumerate(self.layout.group.shape)):
            return self.reindex(layout).with_layout(layout)
        if self.layout.group.numel() > 1:
            layout = replace(layout, group=self.layout.group)
        return self if layout is self.layout else self.reindex(layout).with_layout(layout)

    def from_tensor(self, tensor: Tensor) -> Signal:
        """A known tensor of its own shape as a signal, with this signal's batch and unit axes."""
        shape, batch = tuple(tensor.shape), self.layout.batch
        if id(tensor) not in self.context.input_probes:
            unexpanded = tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
            tensor = self.context.derived(unexpanded, tensor)
        units = tuple(
            axis for axis, size in enumerate(self.layout.unit.shape) if size > 1 and axis != batch.axis
        )
        varies = any(size > 1 and axis not in units for axis, size in enumerate(tensor.shape))
        layout = SignalLayout.regular(shape, batch, units, self.context.positions if varies else 1)
        return Signal(layout, self.context).broadcast_constant(tensor)

    def broadcast_constant(self, tensor: Tensor) -> Signal:
        """A known tensor as a signal that broadcasts with this one."""
        own = self.layout.broadcast(tuple(torch.broadcast_shapes(self.shape, tensor.shape)))
        sizes = [1] * (len(own.shape) - tensor.ndim) + list(tensor.shape)
        varying = {axis for axis, size in enumerate(sizes) if size > 1}
        if own.batch.axis not in varying and all(own.unit.shape[axis] > 1 for axis in varying):
            state = constants.per_unit(tensor, own.positions, self.context)
        else:
            if any(own.position.shape[axis] == 1 for axis in varying - {own.batch.axis, *own.unit_axes}):
                own = SignalLayout.regular(own.shape, own.batch, own.unit_axes, self.context.positions)
            state = constants.per_point(tensor, own, self.context)
        layout = own if own.group.numel() == 1 else replace(own, group=constant_map(own.shape))
        return Signal.of(state, constants.lineage_of(tensor, own, self.context), layout, self.context)

    def operand(self, tensor: Signal | Tensor | float) -> Signal | float:
        """The other operand of arithmetic with this signal, as a signal or a number."""
        if not isinstance(tensor, Tensor):
            return tensor
        number = constants.single_number(tensor)
        fits = tensor.ndim <= len(self.shape) and all(
            size <= own for size, own in zip(reversed(tensor.shape), reversed(self.shape), strict=False)
        )
        if fits and number is not None and not self.context.trains(tensor):
            return number
        return self.broadcast_constant(tensor)

    def _arithmetic(self, other: Signal | Tensor | float, op: Callable[..., Tensor]) -> Signal:
        """`op` is `torch.add` or `torch.mul`."""
        combine, identity = (polynomial.times, 1) if op is torch.mul else (polynomial.plus, 0)
        if isinstance(other := self.operand(other), Signal):
            return combined(self, other, op)
        if (number := float(other)) == identity:
            return self
        result = self.apply(lambda z: op(z, number))
        if self.pending:
            result.affine = self, lambda terms: combine(terms, {(): number})
            return result
        result.terms, result.lineages = combine(self.terms, {(): number}), self.lineages
        if op is torch.mul and len(self.terms) == 1:
            base, matrix = self.as_image()
            result.origin = base, matrix * number
        return result

    def as_image(self) -> tuple[GaussianState, Tensor]:
        """`origin`, or the signal's own state and the identity."""
        return self.origin or (self.state, torch.eye(self.layout.positions, dtype=torch.float64))

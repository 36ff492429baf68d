"""A tensor as the theory sees it, and the arithmetic that rules are written in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from skipscope.errors import UnsupportedError
from skipscope.gaussian import Function, across
from skipscope.graph import BatchAxis
from skipscope.theory import constants, polynomial
from skipscope.theory.activation import activate
from skipscope.theory.field import Field
from skipscope.theory.layout import Layout, Shape, refined, same
from skipscope.theory.plan import Plan
from skipscope.theory.polynomial import Terms
from skipscope.theory.tensor_like import TensorLike

MOST_KINDS = 4


class Signal(TensorLike):
    """The distribution of a tensor's elements over draws of the weights.

    Rules combine signals with `+`, `-` and `*` (also with numbers and tensors), `apply` and
    `scale_variance`. Operands that depend on each other are handled as such. In a function passed to `rule`,
    a signal also takes the place of a tensor in any operator that has a rule.
    """

    def __init__(self, layout: Layout, plan: Plan, terms: Terms | Field | None):
        self.layout, self.plan = layout, plan
        self.source: tuple[Signal, Function] | None = None
        """An earlier signal of which this is an elementwise function, and that function."""
        self.origin: tuple[Field, Tensor] | None = None
        """An earlier field of whose places this one's are linear combinations, and their matrix."""
        self.affine: tuple[Signal, Callable[[Terms], Terms]] | None = None
        """The signal of which this is a multiple or a shift, as 1 − T is of T, and the map of its terms."""
        if terms is not None:
            self.terms = {(terms,): 1.0} if isinstance(terms, Field) else terms

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    def apply(self, function: Function) -> Signal:
        """An elementwise function of the signal. A chain of them counts as one."""
        root, inner = self.chain
        result = Signal(self.layout, self.plan, None)
        result.source = root, (function if root is self else lambda points: function(inner(points)))
        return result

    def scale_variance(self, factor: float) -> Signal:
        """The signal times independent noise of mean 1 and mean square `factor`."""
        return self.noisy(factor - 1, torch.arange(self.field.shape[-1]))

    def __add__(self, other: Signal | Tensor | float) -> Signal:
        return self._arithmetic(other, polynomial.plus, torch.add)

    def __mul__(self, other: Signal | Tensor | float) -> Signal:
        return self._arithmetic(other, polynomial.times, torch.mul)

    def __neg__(self) -> Signal:
        return self * -1

    def __sub__(self, other: Signal | Tensor | float) -> Signal:
        return self + -(self._operand(other) if isinstance(other, Tensor) else other)

    def __rsub__(self, other: Tensor | float) -> Signal:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    @cached_property
    def terms(self) -> Terms:
        if self.affine:
            return self.affine[1](self.affine[0].terms)
        root, function = self.chain
        return {(activate(root.field, function, self.plan),): 1.0}

    @cached_property
    def field(self) -> Field:
        (product, factor), *others = self.terms.items()
        if len(product) == 1 and not others:
            return product[0].times(factor)
        return polynomial.evaluate(self.terms, self.plan.constant(1, None, self.layout.places)).normalised()

    @property
    def pending(self) -> bool:
        """Whether it is a function whose moments nothing has asked for yet."""
        return "terms" not in vars(self) and (not self.affine or self.affine[0].pending)

    @property
    def chain(self) -> tuple[Signal, Function]:
        return self.source or (self, lambda points: points)

    def holding(self, field: Field, layout: Layout | None = None) -> Signal:
        return Signal(layout or self.layout, self.plan, field)

    def settle(self, field: Field) -> None:
        """From now on, stand for this one field."""
        self.terms, self.field = {(field,): 1.0}, field

    def pooled(self) -> Field:
        """The field of a unit of any kind."""
        return self.field.regrouped(self.layout.kind_shares[None])

    def noisy(self, var: float, draw: Tensor) -> Signal:
        """The signal times noise of mean 1. Sites with the same `draw` share their noise."""
        ones = torch.ones(1, len(draw), dtype=torch.float64)
        gap = torch.ne(*across(draw[None])) * ones * var
        rough = self.field.near is not None and len(draw.unique()) == len(draw)
        return self.holding(self.field * Field(ones, ones * var, gap, ones * var if rough else None))

    def mixed(self, matrix: Tensor, layout: Layout) -> Signal:
        """Linear combinations of the signal's places. `matrix` is (new, old)."""
        return self._descendant(self.field.mixed(matrix), matrix, layout)

    def taken(self, places: Tensor, layout: Layout) -> Signal:
        old = self.layout.places
        matrix = torch.eye(old, dtype=torch.float64)[places]
        return self._descendant(self.field.taken(places, old), matrix, layout)

    def _descendant(self, field: Field, matrix: Tensor, layout: Layout) -> Signal:
        result = self.holding(field, layout)
        result.origin = (self.origin[0], matrix @ self.origin[1]) if self.origin else (self.field, matrix)
        return result

    def laid_out(self, layout: Layout) -> Signal:
        """The same field, for a tensor whose elements have moved."""
        result = Signal(layout, self.plan, self.terms)
        result.field, result.origin = self.field, self.origin
        return result

    def moved(self, move: Callable[[Tensor], Tensor], shape: Shape, batch: BatchAxis) -> Signal:
        """The signal after an operation that moves its elements, and may leave some out."""
        layout = self.layout.moved(move, shape, batch)
        (places, place), (kinds, kind), (units, unit) = (
            each.unique(return_inverse=True) for each in (layout.place, layout.kind, layout.unit)
        )
        layout = replace(layout, place=place, unit=unit, kind=kind)
        signal = self.laid_out(layout) if len(places) == self.layout.places else self.taken(places, layout)
        if len(units) == len(self.layout.unit.unique()):
            return signal
        field = signal.field  # other units than the rest, and so independent of them
        if len(field.mean) > 1:
            field = field.regrouped(torch.eye(len(field.mean), dtype=torch.float64)[kinds])
        return signal.holding(replace(field))

    def on(self, layout: Layout) -> Signal:
        """The signal, read at the places and kinds of another layout of its shape."""
        own = self.layout.broadcast(layout.shape)
        signal = self
        if not same(own.place, layout.place):
            signal = self.taken(layout.read(own.place), layout)
            units = layout.read(own.unit).repeat(self.plan.inputs)
            if units.ne(units[0]).any():  # the places hold different units, which are independent
                mask = torch.eq(*across(units))
                signal = signal.holding(
                    signal.field.mapped(lambda matrix, _: matrix * mask, signal.field.mean)
                )
        if own.kind.numel() > 1 and not same(own.kind, layout.kind):
            new, old = (each.flatten() for each in torch.broadcast_tensors(layout.kind, own.kind))
            counts = torch.zeros(len(layout.kind_shares), len(own.kind_shares), dtype=torch.float64)
            counts.index_put_((new, old), counts.new_ones(()), accumulate=True)
            signal = signal.holding(signal.field.regrouped(counts / counts.sum(1, keepdim=True)))
        return signal

    def gridded(self, unit_axes: Shape) -> Signal:
        """The signal on a regular grid of places."""
        layout = Layout.regular(self.shape, self.layout.batch, unit_axes, self.plan.places)
        if any(size > 1 and axis not in unit_axes for axis, size in enumerate(self.layout.kind.shape)):
            return self.on(layout).laid_out(layout)
        if self.layout.kind.numel() > 1:
            layout = replace(layout, kind=self.layout.kind)
        return self if layout is self.layout else self.on(layout).laid_out(layout)

    def known(self, tensor: Tensor) -> Signal:
        """A known tensor of its own shape as a signal, with this signal's batch and unit axes."""
        shape, batch = tuple(tensor.shape), self.layout.batch
        if id(tensor) not in self.plan.entries:
            tensor = self.plan.view_of(
                tensor, tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
            )
        units = tuple(
            axis for axis, size in enumerate(self.layout.unit.shape) if size > 1 and axis != batch.axis
        )
        varies = any(size > 1 and axis not in units for axis, size in enumerate(tensor.shape))
        layout = Layout.regular(shape, batch, units, self.plan.places if varies else 1)
        return Signal(layout, self.plan, None).beside(tensor)

    def beside(self, tensor: Tensor) -> Signal:
        """A known tensor as a signal that broadcasts with this one."""
        own = self.layout.broadcast(tuple(torch.broadcast_shapes(self.shape, tensor.shape)))
        sizes = [1] * (len(own.shape) - tensor.ndim) + list(tensor.shape)
        varying = {axis for axis, size in enumerate(sizes) if size > 1}
        zero = torch.zeros([1] * len(own.shape), dtype=torch.long)
        if own.batch.axis not in varying and all(own.unit.shape[axis] > 1 for axis in varying):
            layout = own if own.kind.numel() == 1 else replace(own, kind=zero)
            return Signal(layout, self.plan, constants.per_unit(tensor, own.places, self.plan))
        if any(own.place.shape[axis] == 1 for axis in varying - {own.batch.axis, *own.unit_axes}):
            own = Layout.regular(own.shape, own.batch, own.unit_axes, self.plan.places)
        layout = own if own.kind.numel() == 1 else replace(own, kind=zero)
        return Signal(layout, self.plan, constants.per_site(tensor, own, self.plan))

    def _operand(self, tensor: Tensor) -> Signal | float:
        number = constants.single_number(tensor)
        fits = tensor.ndim <= len(self.shape) and all(
            size <= own for size, own in zip(reversed(tensor.shape), reversed(self.shape), strict=False)
        )
        return number if fits and number is not None and not self.plan.trains(tensor) else self.beside(tensor)

    def _arithmetic(
        self,
        other: Signal | Tensor | float,
        combine: Callable[[Terms, Terms], Terms],
        op: Callable[..., Tensor],
    ) -> Signal:
        if isinstance(other, Tensor):
            other = self._operand(other)
        if not isinstance(other, Signal):
            number = float(other)
            if number == (1 if op is torch.mul else 0):
                return self
            result = self.apply(lambda points: op(points, number))
            if self.pending:
                result.affine = self, lambda terms: combine(terms, {(): number})
            else:
                result.terms = combine(self.terms, {(): number})
            if not self.pending and op is torch.mul and len(self.terms) == 1:
                base, matrix = self._as_image()
                result.origin = base, matrix * number
            return result
        return self._with(other, combine, op)

    def _with(
        self, other: Signal, combine: Callable[[Terms, Terms], Terms], op: Callable[..., Tensor]
    ) -> Signal:
        (root, first), (other_root, second) = self.chain, other.chain
        if root is other_root:
            return root.apply(lambda points: op(first(points), second(points)))
        layout = joint_layout([self, other])
        x, y = self.on(layout), other.on(layout)
        aligned = same(self.layout.broadcast(layout.shape).unit, other.layout.broadcast(layout.shape).unit)
        if aligned and (x.origin or y.origin) and (related := x._related(y, layout, op)):
            return related
        terms = y.terms
        if not set(polynomial.atoms(x.terms)).isdisjoint(polynomial.atoms(terms)):
            if aligned and op is torch.mul and x.field is y.field:
                return x.apply(torch.square)
            if op is torch.mul or not aligned:
                terms = {(replace(y.field),): 1.0}
        return Signal(layout, self.plan, combine(x.terms, terms))

    def _as_image(self) -> tuple[Field, Tensor]:
        return self.origin or (self.field, torch.eye(self.layout.places, dtype=torch.float64))

    def _related(self, other: Signal, layout: Layout, op: Callable[..., Tensor]) -> Signal | None:
        """The sum of two linear images of one field, such as a signal and its local average."""
        if not set(polynomial.atoms(self.terms)).isdisjoint(polynomial.atoms(other.terms)):
            return None
        (base, first), (other_base, second) = self._as_image(), other._as_image()
        if base is not other_base or base.fixed:
            return None
        local = not (first.all() or second.all())
        if op is torch.mul or (local and base.near is not None):  # a coarse grid has lost the neighbours
            raise UnsupportedError("its operands are different positions of one signal")
        result = Signal(layout, self.plan, base.mixed(first + second))
        result.origin = base, first + second
        return result


def joint_layout(signals: list[Signal]) -> Layout:
    """A layout that tells apart the places and the kinds of all these signals, within the plan's limits."""
    shapes = {signal.shape for signal in signals}
    shape = shapes.pop() if len(shapes) == 1 else tuple(torch.broadcast_shapes(*shapes))
    first, *others = (signal.layout.broadcast(shape) for signal in signals)
    place, unit, kind = first.place, first.unit, first.kind
    for layout in others:
        if layout.batch != first.batch:
            raise UnsupportedError("it combines different inputs of the batch")
        place = _within(place, layout.place, signals[0].plan.places)
        kind = _within(kind, layout.kind, MOST_KINDS)
        unit = max(unit, layout.unit, key=Tensor.numel)
    if place is first.place and unit is first.unit and kind is first.kind:
        return first
    # An axis on which only one operand has units, and another has places, is an axis of places.
    for axis in range(len(shape)):
        if place.shape[axis] > 1 and all(
            min(each.unit.shape[axis], each.place.shape[axis]) == 1 for each in (first, *others)
        ):
            unit = unit.narrow(axis, 0, 1)
    return Layout(shape, first.batch, place, unit, kind)


def _within(first: Tensor, second: Tensor, most: int) -> Tensor:
    """Both maps' refinement, or the finer map where that has too many entries."""
    both = refined(first, second)
    if both is first or both is second:
        return both
    finer = max(first, second, key=lambda each: int(each.max()))
    return finer if both.max() >= most or both.max() == finer.max() else both

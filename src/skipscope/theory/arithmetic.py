"""The sum or the product of two signals, which may depend on each other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import log
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from skipscope.errors import UnsupportedError
from skipscope.theory import lineage, polynomial
from skipscope.theory.polynomial import Terms
from skipscope.theory.signal_layout import SignalLayout, refined, same

if TYPE_CHECKING:
    from skipscope.theory.signal import Signal

_MOST_GROUPS = 4  # in the result of arithmetic; each costs a covariance matrix
_FEW_UNITS = 0.05  # the fraction of units that a flip or a shuffle may leave in place
_NEGLIGIBLE = log(1e4)  # between the powers of two terms, whose correlation then adds under 1% to the scale


def combined(left: Signal, right: Signal, op: Callable[..., Tensor]) -> Signal:
    """`op` is `torch.add` or `torch.mul`. A dependence that has no closed form is refused."""
    (root, first), (other_root, second) = left.chain, right.chain
    if root is other_root:
        return root.apply(lambda z: op(first(z), second(z)))
    layout = joint_layout([left, right])
    x, y = left.reindex(layout), right.reindex(layout)
    ours, theirs = (each.layout.broadcast(layout.shape).unit for each in (left, right))
    shares_variables = polynomial.share_variables(x.terms, y.terms)
    if not same(ours, theirs):
        y = _at_other_units(x, y, ours, theirs, shares_variables)
        terms = y.terms
    elif shares_variables and op is torch.mul and x.state is y.state:
        return x.apply(torch.square)
    elif not shares_variables and (x.origin or y.origin) and (related := _related(x, y, layout, op)):
        return related
    else:
        terms = _independent_terms(x, y, op)
    combine = polynomial.times if op is torch.mul else polynomial.plus
    return x.with_terms(combine(x.terms, terms), y.lineages, layout)


def _at_other_units(x: Signal, y: Signal, ours: Tensor, theirs: Tensor, shares_variables: bool) -> Signal:
    """`y` in variables of its own, where the two maps of units differ. Different units are independent."""
    own, other = x.lineage, y.lineage
    if min(ours.numel(), theirs.numel()) == 1:
        if not (shares_variables or own.overlaps(other)):
            return y
        meet = False
    elif lineage.has_copies(ours) or lineage.has_copies(theirs):
        meet = own.moved(None, ours).overlaps(other.moved(None, theirs))
    else:
        apart = own.in_order and other.in_order and (ours == theirs).float().mean() < _FEW_UNITS
        meet = not apart and own.overlaps(other)
    if meet:
        raise UnsupportedError("its operands share some of their units")
    return y.of(replace(y.state), other.moved(None, theirs), y.layout, y.context)


def _independent_terms(x: Signal, y: Signal, op: Callable[..., Tensor]) -> Terms:
    """The terms of `y`, in variables that are the same as those of `x` or independent of them."""
    lineages = x.lineages | y.lineages
    terms = lineage.unified(x.terms, y.terms, lineages)
    if op is torch.mul:
        dependent = any(lineage.dependent_pairs(x.terms, terms, lineages))
        if dependent or polynomial.share_variables(x.terms, terms):
            raise UnsupportedError("its factors are different functions of one signal")
    elif lineage.are_correlated(x.terms, terms, lineages):
        if not abs(x.state.log_power - y.state.log_power) > _NEGLIGIBLE:
            raise UnsupportedError("its terms are different functions of one signal")
        x.context.approximated = True
    return terms


def _related(x: Signal, y: Signal, layout: SignalLayout, op: Callable[..., Tensor]) -> Signal | None:
    """The sum of two linear images of one state, such as a signal and its local average."""
    (base, first), (other_base, second) = x.as_image(), y.as_image()
    if base is not other_base or base.fixed:
        return None
    # A coarse grid does not hold the covariance between real neighbours, which a local sum needs.
    local = not (first.all() or second.all())
    if op is torch.mul or (local and base.lag1_variogram is not None):
        raise UnsupportedError("its operands are different positions of one signal")
    result = x.with_state(base.mixed(first + second), layout)
    result.origin = base, first + second
    return result


def joint_layout(signals: list[Signal]) -> SignalLayout:
    """A layout that separates the positions and channel groups of all these signals, within the limits."""
    shapes = {signal.shape for signal in signals}
    shape = shapes.pop() if len(shapes) == 1 else tuple(torch.broadcast_shapes(*shapes))
    first, *others = (signal.layout.broadcast(shape) for signal in signals)
    position, unit, group = first.position, first.unit, first.group
    for layout in others:
        if layout.batch != first.batch:
            raise UnsupportedError("it combines different inputs of the batch")
        position = _within(position, layout.position, signals[0].context.positions)
        group = _within(group, layout.group, _MOST_GROUPS)
        unit = max(unit, layout.unit, key=Tensor.numel)
    if position is first.position and unit is first.unit and group is first.group:
        return first
    # An axis on which only one operand has units, and another has positions, is an axis of positions.
    for axis in range(len(shape)):
        if position.shape[axis] > 1 and all(
            min(each.unit.shape[axis], each.position.shape[axis]) == 1 for each in (first, *others)
        ):
            unit = unit.narrow(axis, 0, 1)
    return SignalLayout(shape, first.batch, position, unit, group)


def _within(first: Tensor, second: Tensor, most: int) -> Tensor:
    """The common refinement of two maps, or the finer map where that has too many entries."""
    both = refined(first, second)
    if both is first or both is second:
        return both
    finer = max(first, second, key=lambda each: int(each.max()))
    return finer if both.max() >= most or both.max() == finer.max() else both

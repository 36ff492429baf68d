"""Expressions for a number that belongs to a pair of points (a, b). A point is one input at one position."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from itertools import count

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from skipscope.theory.gaussian.marginal import Array


class NotFusedError(Exception):
    """The fused path does not cover this graph, or these inputs."""


class Op(IntEnum):
    """What a step makes of its operands x and y, and of its rows r, which hold a number for each point."""

    GRAM = 0
    """The mean product of two inputs' features."""
    SUM = 1
    PRODUCT = 2
    SCALED = 3
    """x·r₀(a)·r₋₁(b)"""
    ARC_COSINE = 4
    """E[f(u)·f(v)] for a piecewise linear f, and a second result E[f′(u)·f′(v)]. The rows are 1/σ and σ."""
    SERIES = 5
    """Σₙ rₙ(a)·rₙ(b)·xⁿ"""
    LOOKUP = 6
    """σ(a)·σ(b) times a tabulated function of the angle. The rows are 1/σ and σ."""
    CONV = 7
    """Σₖ w[k, p]·w[k, q]·x[i[k, p], i[k, q]]: independent weights at each kernel position."""
    POOL = 8
    """Σₖₗ w[k, p]·w[l, q]·x[i[k, p], i[l, q]]: one linear map of the positions."""


@dataclass(frozen=True, eq=False)
class Stencil:
    """Which of `old` positions each new position reads, and with what weight. Both are (offsets, new)."""

    old: int
    index: NDArray[np.int64]
    weights: Array

    @classmethod
    def of(cls, old: int, index: NDArray[np.int64], weight: float = 1.0) -> Stencil:
        """An index of -1 reads a zero."""
        return cls(old, index.clip(0), np.where(index >= 0, weight, 0.0))

    def apply(self, values: Array, power: int) -> Array:
        """To values of shape (old positions, inputs), with the weights to this power."""
        return np.einsum("kp,kpn->pn", self.weights**power, values[self.index])


@dataclass(frozen=True, slots=True)
class Expr:
    """scale·(a result of `step`) + shift"""

    step: Step | None = None
    scale: float = 1.0
    shift: float = 0.0
    result: int = 0

    def __bool__(self) -> bool:
        return bool(self.step or self.shift)

    def __add__(self, other: Expr) -> Expr:
        if self.step and other.step:
            return Expr(Step(Op.SUM, self.step.positions, self, other))
        expr = self if self.step else other
        return Expr(expr.step, expr.scale, self.shift + other.shift, expr.result)

    def __mul__(self, other: Expr | float) -> Expr:
        if not isinstance(other, Expr):
            return Expr(self.step, self.scale * other, self.shift * other, self.result) if other else ZERO
        if self.step and other.step:
            return Expr(Step(Op.PRODUCT, self.step.positions, self, other))
        return self * other.shift if self.step else other * self.shift

    def scaled(self, left: Array | float, right: Array | float | None = None) -> Expr:
        """Times left(a)·right(b). Each is a number, or (positions, inputs). By default they are the same."""
        rows = [left] if right is None else [left, right]
        if not any(isinstance(row, np.ndarray) for row in rows):
            return self * float(rows[0] * rows[-1])
        if not (self and np.any(rows[0]) and np.any(rows[-1])):
            return ZERO
        table = np.stack(np.broadcast_arrays(*rows))
        return Expr(Step(Op.SCALED, table.shape[1], self, rows=table))

    def through(self, op: Op, stencil: Stencil) -> Expr:
        return Expr(Step(op, stencil.index.shape[1], self, stencil=stencil)) if self else ZERO


ZERO, ONE = Expr(), Expr(shift=1.0)


@dataclass(eq=False, slots=True)
class Step:
    """One operation on all pairs of points."""

    op: Op
    positions: int
    x: Expr = ZERO
    y: Expr = ZERO
    rows: Array | None = None
    """(rows, positions, inputs)"""
    numbers: Array | None = None
    """A piecewise linear function's odd² and even², or a table's cubic pieces."""
    stencil: Stencil | None = None
    features: Tensor | None = None
    """(inputs, features)"""
    order: int = field(default_factory=count().__next__)
    """Steps are run in the order in which they were made."""

    @property
    def operands(self) -> set[Step]:
        return {expr.step for expr in (self.x, self.y) if expr.step}

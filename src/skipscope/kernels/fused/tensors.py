"""Runs a program with tensor operations, on whatever device holds the inputs."""

from itertools import product
from math import isqrt, pi
from typing import Protocol

import torch
from torch import Tensor

from skipscope.kernels.fused.expressions import Expr, Op, Step
from skipscope.kernels.fused.native import EQUAL


class Program(Protocol):
    """What this module reads of `program.Program`."""

    steps: list[Step]
    last_use: dict[Step, Step]
    pooled: bool
    lanes: int

    @property
    def scratch(self) -> int: ...


def run(program: Program, rows: slice, columns: slice, grams: Tensor, memory: int) -> Tensor:
    """The tile, in parts that take about `memory` bytes."""
    side = max(1, isqrt(memory * program.lanes // (2 * program.scratch)))
    out = grams.new_empty(grams.shape[1:])
    tables = {step: grams.new_tensor(step.rows) for step in program.steps if step.rows is not None}
    for top, start in product(*(range(0, size, side) for size in out.shape)):
        a, b = slice(top, top + side), slice(start, start + side)
        sides = {
            step: (table[..., rows][..., a], table[..., columns][..., b]) for step, table in tables.items()
        }
        out[a, b] = _part(program, sides, list(grams[:, a, b]), out[a, b])
    return out.triu() + out.triu(1).T if rows == columns else out


def _part(
    program: Program, sides: dict[Step, tuple[Tensor, Tensor]], grams: list[Tensor], like: Tensor
) -> Tensor:
    """Values are (positions, positions or 1, rows, columns)."""
    held: dict[Step, tuple[Tensor, ...]] = {}

    def value(expr: Expr, positions: int) -> Tensor:
        if expr.step:
            return held[expr.step][expr.result] * expr.scale + expr.shift
        return like.new_full((), expr.shift).expand(
            positions, positions if program.pooled else 1, *like.shape
        )

    for step in program.steps:
        x = value(step.x, step.stencil.old if step.stencil else step.positions)
        if step.features is not None:
            held[step] = (grams.pop(0)[None, None] / step.features.shape[1],)
        elif step.stencil:
            index = torch.tensor(step.stencil.index, device=x.device)
            held[step] = (_spatial(step.op, x, index, x.new_tensor(step.stencil.weights), program.pooled),)
        elif step in sides:
            left, right = sides[step]
            right = right[:, None, :, None] if program.pooled else right[:, :, None, None]
            held[step] = _pointwise(step, x, left[:, :, None, :, None], right)
        else:
            y = value(step.y, step.positions)
            held[step] = (x + y if step.op is Op.SUM else x * y,)
        for operand in step.operands:
            if program.last_use[operand] is step:
                del held[operand]
    return held[program.steps[-1]][0][0, 0]


def _pointwise(step: Step, x: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, ...]:
    if step.op is Op.SCALED:
        return (x * left[0] * right[-1],)
    if step.op is Op.SERIES:
        c, total = _snapped(x), torch.zeros_like(x)
        for n in reversed(range(len(left))):
            total.mul_(c).addcmul_(left[n], right[n])
        return (total,)
    c, size, numbers = _snapped(x * left[0] * right[0]), left[1] * right[1], x.new_tensor(step.numbers)
    if step.op is Op.ARC_COSINE:
        odd, even = numbers[0], numbers[1] * (2 / pi)
        slope = odd + even * c.asin()
        return (slope * c + even * ((1 - c) * (1 + c)).sqrt()) * size, slope
    position = c.acos() * (len(numbers) / pi)
    piece = position.long().clamp_max(len(numbers) - 1)
    t, total = position - piece, torch.zeros_like(c)
    for coefficients in numbers.T:
        total = total * t + coefficients[piece]
    return (total * size,)


def _spatial(op: Op, x: Tensor, index: Tensor, weights: Tensor, pooled: bool) -> Tensor:
    if op is Op.POOL:
        matrix = x.new_zeros(index.shape[1], len(x)).scatter_add_(1, index.T, weights.T)
        return torch.einsum("pi,qj,ijab->pqab", matrix, matrix, x)
    total = x.new_zeros(())
    for source, weight in zip(index, weights[..., None, None, None], strict=True):
        if pooled:
            total = total + x[source[:, None], source] * (weight * weight.transpose(0, 1))
        else:
            total = total + x[source] * weight**2
    return total


def _snapped(correlation: Tensor) -> Tensor:
    return torch.where(correlation.abs() > EQUAL, correlation.sign(), correlation)

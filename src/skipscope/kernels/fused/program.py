"""Puts the steps of an expression in order, and runs them on a tile."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skipscope.kernels.fused import native, tensors
from skipscope.kernels.fused.expressions import Expr, NotFusedError, Op, Stencil, Step
from skipscope.theory.gaussian.marginal import Array

_STRIP = 256  # rows of a symmetric Gram matrix in each product
_WORK_PER_THREAD = 10**6  # less work does not pay for starting a thread


class Program:
    """Without pooling, only pairs of equal positions matter, and vectors run across inputs. With it, all
    pairs of positions do, and vectors run across the positions of one pair of inputs."""

    def __init__(self, expr: Expr, pooled: bool = False):
        if expr.step is None:
            raise NotFusedError("the result does not depend on the inputs")
        result = Step(Op.SUM, expr.step.positions, expr)
        found, pending = {result}, [result]
        while pending:
            fresh = pending.pop().operands - found
            found |= fresh
            pending += fresh
        self.steps = sorted(found, key=lambda step: step.order)
        self.last_use = {operand: step for step in self.steps for operand in step.operands}
        self.pooled = pooled or any(step.op is Op.POOL for step in self.steps)
        self.features = [step.features for step in self.steps if step.features is not None]
        self.positions = max(step.stencil.old if step.stencil else step.positions for step in self.steps)
        self.lanes = 1 if self.pooled else min(512, max(32, 32768 // self.positions // 8 * 8))

    @cached_property
    def table(self) -> Array:
        """(rows, inputs): the rows of all steps."""
        rows = [step.rows.reshape(-1, step.rows.shape[2]) for step in self.steps if step.rows is not None]
        return np.concatenate(rows) if rows else np.zeros((1, len(self.features[0])))

    @property
    def work(self) -> int:
        """Roughly, the passes over a vector that one pair of inputs takes."""

        def passes(step: Step) -> float:
            if step.stencil:
                shrinkage = step.stencil.old / step.positions if step.op is Op.POOL else 1
                return 2 * len(step.stencil.index) * shrinkage
            return 6 if step.op is Op.ARC_COSINE else 1 if step.rows is None else len(step.rows)

        return round(sum(passes(step) * step.positions ** (1 + self.pooled) for step in self.steps))

    @property
    def scratch(self) -> int:
        """The bytes that one thread works in."""
        return 8 * self._code.registers * self._span

    def tile(self, rows: slice, columns: slice, device: torch.device, threads: int) -> Tensor:
        """The values for these inputs, which have one position by now. Equal slices give a symmetric tile."""
        grams = self.grams(rows, columns, device)
        if device.type != "cpu":
            return tensors.run(self, rows, columns, grams, threads * self.scratch)
        pairs = native.UPPER if rows == columns else native.ALL
        out = self.run(self.table[:, rows], self.table[:, columns], grams.numpy(), pairs, threads)
        if rows == columns:
            native.mirror(out)
        return torch.from_numpy(out)

    def diagonal(self) -> Array:
        """(positions, inputs): the expression for each point with itself. The program must be `pooled`."""
        grams = self.grams(slice(None), slice(None), torch.device("cpu"))
        return self.run(self.table, self.table, grams.numpy(), native.DIAGONAL, 1).T

    def grams(self, rows: slice, columns: slice, device: torch.device) -> Tensor:
        shape = self.table[0, rows].size, self.table[0, columns].size
        grams = torch.empty(len(self.features), *shape, dtype=torch.float64, device=device)
        for gram, features in zip(grams, self.features, strict=True):
            left, right = features[rows].to(device), features[columns].to(device)
            if rows != columns or device.type != "cpu":
                torch.mm(left, right.T, out=gram)
                continue
            for start in range(0, len(left), _STRIP):  # the lower triangle is never read
                strip = slice(start, start + _STRIP)
                torch.mm(left[strip], right[start:].T, out=gram[strip, start:])
        return grams

    def run(self, left: Array, right: Array, grams: Array, pairs: int, threads: int) -> Array:
        """`left` and `right` are the table's columns for the tile's two sets of inputs."""
        columns = self.steps[-1].positions if pairs == native.DIAGONAL else right.shape[1]
        out = np.empty((left.shape[1], columns))
        by_input = np.ascontiguousarray(left.T)
        right = np.ascontiguousarray(right.T if self.pooled else right)
        threads = max(1, min(threads, out.size * self.work // _WORK_PER_THREAD))

        def run_thread(thread: int) -> None:
            registers = torch.empty(self._code.registers, self._span, dtype=torch.float64).numpy()  # aligned
            registers[0] = 0
            tile = by_input, right, grams, out, self.pooled, self.lanes, pairs
            native.run(*self._code.arrays, registers, *tile, thread, threads)

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(run_thread, range(threads)) if threads > 1 else map(run_thread, [0]))
        return out

    @property
    def _span(self) -> int:
        """The margin keeps registers from falling on the same cache sets."""
        return self.positions * (self.positions if self.pooled else self.lanes) // 8 * 8 + 40

    @cached_property
    def _code(self) -> "_Code":
        return _Code(self)


class _Code:
    """A program as the arrays that `native.run` reads. Each step writes to a pair of registers."""

    def __init__(self, program: Program):
        self.registers = 1  # the first holds zeros
        indices: list[int] = []
        weights: list[float] = []
        held: dict[Step | None, int] = {None: 0}
        free: list[int] = []
        code, affine, row, gram = [], [], 0, 0
        for step in program.steps:
            if not free:
                free.append(self.registers)
                self.registers += 2
            held[step] = free.pop()
            x, y = step.x, step.y
            start = gram if step.op is Op.GRAM else len(indices) if step.stencil else row
            count, old, first_weight = 0 if step.rows is None else len(step.rows), 0, len(weights)
            if stencil := step.stencil:
                count, old = len(stencil.index), stencil.old
                indices += stencil.index.ravel().tolist() + _shifts(stencil).tolist()
                weights += stencil.weights.ravel().tolist()
            elif step.numbers is not None:
                old = len(step.numbers)  # the pieces of a look-up table
                weights += step.numbers.ravel().tolist()
            operands = held[x.step] + x.result, held[y.step] + y.result
            code.append((step.op, held[step], *operands, step.positions, old, start, count, first_weight))
            scale = 1.0 if step.features is None else 1 / step.features.shape[1]
            affine.append((x.scale * scale, x.shift, y.scale, y.shift))
            row += 0 if step.rows is None else count * step.positions
            gram += step.op is Op.GRAM
            free += [held[operand] for operand in step.operands if program.last_use[operand] is step]
        constants = np.array(indices, np.int64), np.array(weights, np.float64)
        self.arrays = np.array(code, np.int64), np.array(affine, np.float64), *constants


def _shifts(stencil: Stencil) -> NDArray[np.int64]:
    """For each offset, the distance from a new position to the one it reads, if that is the same for all."""
    distances = np.ma.masked_array(stencil.index - np.arange(stencil.index.shape[1]), stencil.weights == 0)
    low, high = distances.min(1).filled(0), distances.max(1).filled(0)
    return np.where(low == high, low, native.SCATTERED)

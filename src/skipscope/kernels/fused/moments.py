"""The fused path's counterpart of the theory's `GaussianState`, with expressions in place of matrices."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import ceil, pi, sqrt

import numpy as np
import torch
from torch import Tensor

from skipscope.graph.elementwise import Function
from skipscope.kernels.fused.expressions import ONE, ZERO, Expr, NotFusedError, Op, Stencil, Step
from skipscope.kernels.fused.program import Program
from skipscope.theory.gaussian.marginal import Array
from skipscope.theory.gaussian.piecewise import PiecewiseLinear
from skipscope.theory.gaussian.quadrature import with_slopes

PerPoint = Array | float
"""(positions, inputs), or one number for all points."""

SMALLEST, _LARGEST = 1e-280, 1e280  # near float64's limits, only the rules' logarithmic scale is safe
_TERMS = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_SERIES_TOLERANCE = 1e-11  # the fraction of E[f²] that the series may leave out


@dataclass(frozen=True, eq=False)
class Moments:
    """One unit of a wide layer."""

    second: Expr
    """E[x(a)·x(b)]"""
    tangent: Expr
    mean: PerPoint
    square: PerPoint | None
    """E[x²]. After pooling it needs all pairs of positions, so it is None until `power` computes it."""
    fixed: bool = False

    @classmethod
    def constant(cls, mean: PerPoint, var: float = 0.0, tangent: float = 0.0) -> Moments:
        second = ONE.scaled(mean) + ONE * var
        return cls(second, ONE * tangent, mean, mean**2 + var, fixed=not (var or tangent))

    @classmethod
    def of_inputs(cls, inputs: Tensor) -> Moments:
        """Of (inputs, features), or of (inputs, channels, positions)."""
        mean, square = inputs.mean(1), torch.linalg.vecdot(inputs, inputs, dim=1) / inputs.shape[1]
        if inputs.ndim == 2:
            step = Step(Op.GRAM, 1, features=inputs)
        else:
            rows = inputs.permute(1, 2, 0).cpu().numpy() / sqrt(inputs.shape[1])
            step = Step(Op.SERIES, inputs.shape[2], ONE, rows=rows)
        means, squares = (each.view(len(inputs), -1).T.cpu().numpy() for each in (mean, square))
        return cls(Expr(step), ZERO, means, squares)

    @cached_property
    def power(self) -> PerPoint:
        return Program(self.second, pooled=True).diagonal() if self.square is None else self.square

    def expectation(self) -> Moments:
        return Moments.constant(self.mean)

    def centred(self) -> Moments:
        square = None if self.square is None else self.square - self.mean**2
        return Moments(self.second + ONE.scaled(self.mean) * -1, self.tangent, 0.0, square)

    def times(self, factor: PerPoint) -> Moments:
        if isinstance(factor, float) and factor == 1:
            return self
        square = None if self.square is None else self.square * factor**2
        second, tangent = self.second.scaled(factor), self.tangent.scaled(factor)
        return Moments(second, tangent, self.mean * factor, square, self.fixed)

    def __add__(self, other: Moments) -> Moments:
        """Of independent units."""
        cross = ONE.scaled(self.mean, other.mean) + ONE.scaled(other.mean, self.mean)
        square = None
        if self.square is not None and other.square is not None:
            square = self.square + other.square + 2 * self.mean * other.mean
        second, tangent = self.second + other.second + cross, self.tangent + other.tangent
        return Moments(second, tangent, self.mean + other.mean, square, self.fixed and other.fixed)

    def __mul__(self, other: Moments) -> Moments:
        """Of independent units."""
        if self.fixed or other.fixed:
            return self.times(other.mean) if other.fixed else other.times(self.mean)
        tangent = self.tangent * other.second + other.tangent * self.second
        square = None if self.square is None or other.square is None else self.square * other.square
        return Moments(self.second * other.second, tangent, self.mean * other.mean, square)

    def projected(self, gain: float, ntk_weight: float) -> Moments:
        """After weights that multiply second moments by `gain`, and add them to the NTK with this weight."""
        square = None if self.square is None else self.square * gain
        return Moments(self.second * gain, self.tangent * gain + self.second * ntk_weight, 0.0, square)

    def through(self, op: Op, stencil: Stencil, inputs: int) -> Moments:
        def mapped(values: PerPoint, power: int) -> Array:
            return stencil.apply(np.broadcast_to(values, (stencil.old, inputs)), power)

        square = None if op is Op.POOL or self.square is None else mapped(self.square, 2)
        mean = mapped(self.mean, 1) if np.any(self.mean) else 0.0
        return Moments(self.second.through(op, stencil), self.tangent.through(op, stencil), mean, square)

    def activated(self, function: Function, piecewise: PiecewiseLinear | None) -> Moments:
        power = self.power
        if self.fixed or not (isinstance(power, np.ndarray) and self.second.step):
            raise NotFusedError("the signal does not depend on the inputs")
        if not (power.max() < _LARGEST and power.min(initial=1, where=power > 0) > SMALLEST):
            raise NotFusedError("the signal's scale needs a logarithm")
        std = np.sqrt(np.maximum(power - self.mean**2, 0))
        inverse = np.divide(1, std, out=np.zeros_like(std), where=std > 0)
        if piecewise and not np.any(self.mean):
            return self._arc_cosine(piecewise, std, inverse)
        correlation = self.centred().second.scaled(inverse)
        values, slopes = _hermite(function, np.broadcast_to(self.mean, power.shape), std)
        second, slope = (
            Expr(Step(Op.SERIES, len(power), correlation, rows=each)) for each in (values, slopes)
        )
        return Moments(second, slope * self.tangent, values[0], np.square(values).sum(0))

    def _arc_cosine(self, piecewise: PiecewiseLinear, std: Array, inverse: Array) -> Moments:
        squares = np.array([piecewise.odd**2, piecewise.even**2])
        step = Step(Op.ARC_COSINE, len(std), self.second, rows=np.stack([inverse, std]), numbers=squares)
        slope = Expr(step, result=1)
        if not std.all():  # a unit that is exactly zero has the slope on the left
            left = ONE * (piecewise.odd - piecewise.even) ** 2
            slope = (slope + left * -1).scaled(np.sign(std)) + left
        mean = std * (piecewise.even * sqrt(2 / pi))
        return Moments(Expr(step), slope * self.tangent, mean, self.power * piecewise.gain)

    def normalised(self, eps: float, centre: bool) -> Moments:
        """Divided by the root mean square of the layer's units, after centring them if asked."""
        known = replace(self, square=self.power)
        known = known.centred() if centre else known
        return known.times(np.maximum(known.power + eps, 1e-300) ** -0.5)


def _hermite(function: Function, mean: Array, std: Array) -> tuple[Array, Array]:
    """The Hermite coefficients of f and of f′ at each point, (terms, positions, inputs)."""
    means, stds = (torch.tensor(each).reshape(-1, 1) for each in (mean, std))

    def expand(chosen: slice, terms: int) -> Tensor | None:
        z, weights, basis = _basis(terms)
        values = torch.stack(with_slopes(function, torch.addcmul(means[chosen], stds[chosen], z)))
        coefficients, energy = basis @ values.mT, values.square() @ weights
        rest = energy - coefficients.square().sum(1)
        return coefficients if (rest.abs() <= _SERIES_TOLERANCE * energy).all() else None

    widest = int(std.argmax())
    for terms in _TERMS:
        if expand(slice(widest, widest + 1), terms) is not None:
            parts = [expand(slice(start, start + 512), terms) for start in range(0, len(means), 512)]
            if len(found := [part for part in parts if part is not None]) == len(parts):
                values, slopes = torch.cat(found, 2).view(2, terms, *mean.shape).numpy()
                return values, slopes
    raise NotFusedError("the activation's series converges slowly")


@lru_cache
def _basis(terms: int) -> tuple[Tensor, Tensor, Tensor]:
    """Nodes, Gaussian weights, and the normalised polynomials times those weights.

    For a smooth function the trapezoid rule converges geometrically, once it resolves the last polynomial.
    """
    half = ceil(10.5 * (3 * sqrt(terms) + 8) / (2 * pi))
    z = torch.linspace(-10.5, 10.5, 2 * half + 1, dtype=torch.float64)
    weights = (-z.square() / 2).softmax(0)
    basis = [torch.zeros_like(weights), weights]
    for n in range(1, terms):
        basis.append((z * basis[-1] - sqrt(n - 1) * basis[-2]) / sqrt(n))
    return z, weights, torch.stack(basis[1:])

"""The closed form for ReLU, leaky ReLU and |x| (Cho and Saul 2009)."""

from __future__ import annotations

from dataclasses import dataclass
from math import pi, sqrt

import torch
from torch import Tensor

from skipscope.graph.elementwise import Function
from skipscope.theory.gaussian.pairs import Pairing, correlation_distance

_TEST_INPUTS = torch.tensor([1.0, 1e-9, 1e-3, 0.37, 2.9, 41.0, 1e6], dtype=torch.float64, device="cpu")
_ROUNDING = 1e-12  # slopes that differ by less than this fraction are equal


@dataclass(frozen=True)
class PiecewiseLinear:
    """The function odd·x + even·|x|. For ReLU both are ½."""

    odd: float
    even: float

    @classmethod
    def of(cls, function: Function) -> PiecewiseLinear | None:
        """`function` in this form, judged by its values, or None if it has another."""
        z = torch.stack([_TEST_INPUTS, -_TEST_INPUTS])
        right, left = (function(z) / z).tolist()
        if all(abs(slope - side[0]) <= _ROUNDING * abs(side[0]) for side in (right, left) for slope in side):
            return cls((right[0] + left[0]) / 2, (right[0] - left[0]) / 2)
        return None

    @property
    def gain(self) -> float:
        """E[f(z)²], which is also E[f′(z)²], for a standard normal z."""
        return self.odd**2 + self.even**2


class PiecewiseLinearMoments:
    """The moments of a piecewise linear function of zero-mean variables."""

    def __init__(self, piecewise: PiecewiseLinear, var: Tensor):
        self.piecewise, self.std = piecewise, var.sqrt()
        self.angle_weight = 2 / pi * piecewise.even**2
        self.mean = self.std * (piecewise.even * sqrt(2 / pi))
        self.var = var * (piecewise.gain - self.angle_weight)

    def variogram(self, variogram: Tensor, pairing: Pairing) -> tuple[Tensor, Tensor]:
        """The variogram of f(u) and f(v), and E[f′(u)·f′(v)]."""
        u = correlation_distance(variogram, self.std, pairing)
        half = (u / 2).sqrt_()
        angle = half.asin().mul_(2)
        curve = (u * (2 - u)).sqrt_().addcmul_(angle, u - 1)  # sin θ − θ cos θ
        left, right = pairing(self.std)
        result = u.mul_(self.piecewise.gain).sub_(curve, alpha=self.angle_weight).mul_(left * right)
        difference = left - right
        result.addcmul_(difference, difference, value=(self.piecewise.gain - self.angle_weight) / 2)
        slopes = angle.mul_(-self.angle_weight).add_(self.piecewise.gain)
        if not self.std.all():  # autograd gives a variable that is exactly zero the slope on the left
            dead = (left == 0) | (right == 0)
            slopes = slopes.masked_fill(dead, (self.piecewise.odd - self.piecewise.even) ** 2)
        return result, slopes

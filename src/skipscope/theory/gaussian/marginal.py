"""The shape of a distribution that is not Gaussian.

After relu(h + f), with h the output of an earlier ReLU, far less is set to zero than in a Gaussian with the
same moments. Such a variable is modelled as mean + std·T(z), with z standard normal and T increasing.
"""

from __future__ import annotations

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skipscope.graph.elementwise import Function

Array = NDArray[np.float64]

_Z = np.linspace(-5, 5, 101)
_CDF = np.vectorize(NormalDist().cdf)
_LEVELS: np.ndarray = _CDF(_Z)
_EDGES = np.concatenate([[0], _CDF((_Z[1:] + _Z[:-1]) / 2), [1]])
_WEIGHTS = np.diff(_EDGES)


@dataclass(frozen=True, eq=False)
class Marginal:
    quantiles: Array
    """T on a fixed grid of z, with mean 0 and variance 1."""
    gradient_weights: Array
    """The relative variance of a perturbation at each quantile, with mean 1. A unit that an earlier ReLU
    switched off has none, so the units that the next ReLU lets through have more than average."""

    @classmethod
    def gaussian(cls) -> Marginal:
        return cls(_Z, np.ones_like(_Z))

    @classmethod
    def of(cls, values: Array, weights: Array, gradient_weights: Array) -> Marginal | None:
        """The shape of weighted values, or None if they do not vary."""
        if len(values) != len(_Z) or (np.diff(values) < 0).any():
            order = values.argsort()
            cdf, gradient_cdf = weights[order].cumsum(), (weights * gradient_weights)[order].cumsum()
            values = np.interp(_LEVELS, cdf - weights[order] / 2, values[order])
            gradient_weights = np.diff(np.interp(_EDGES, cdf, gradient_cdf, left=0)) / _WEIGHTS
        values = values - values @ _WEIGHTS
        std, total = np.sqrt(values**2 @ _WEIGHTS), gradient_weights @ _WEIGHTS
        return cls(values / std, gradient_weights / total) if 0 < std < np.inf and total > 0 else None

    def through(self, function: Function, mean: float, std: float) -> tuple[Marginal | None, float]:
        """The shape of f of such a variable, and E[f′²·gradient_weights] / E[f′²]."""
        z = mean + std * self.quantiles
        values = function(torch.tensor(z)).numpy()
        with np.errstate(all="ignore"):
            slope_power = np.nan_to_num(np.gradient(values) / np.gradient(z), posinf=0, neginf=0) ** 2
            plain = slope_power @ _WEIGHTS
            gain = (slope_power * self.gradient_weights) @ _WEIGHTS / plain if plain > 0 else 1.0
            return self.of(values, _WEIGHTS, slope_power * self.gradient_weights), float(gain)

    def plus(self, other: Marginal, fraction: float, gradient_fraction: float) -> Marginal | None:
        """The shape of a sum of independent variables.

        `other` holds `fraction` of the sum's variance, and `gradient_fraction` of its perturbation.
        """
        sums = np.add.outer(self.quantiles * (1 - fraction) ** 0.5, other.quantiles * fraction**0.5)
        gradient_weights = np.add.outer(
            self.gradient_weights * (1 - gradient_fraction), other.gradient_weights * gradient_fraction
        )
        weights = np.outer(_WEIGHTS, _WEIGHTS)
        return self.of(sums[:, ::2].ravel(), 2 * weights[:, ::2].ravel(), gradient_weights[:, ::2].ravel())

    def __neg__(self) -> Marginal:
        return Marginal(-self.quantiles[::-1], self.gradient_weights[::-1])

    def __call__(self, z: Tensor) -> Tensor:
        return torch.from_numpy(np.interp(z.numpy(), _Z, self.quantiles))

    def inverse(self, values: Tensor) -> Tensor:
        return torch.from_numpy(np.interp(values.numpy(), self.quantiles, _Z))

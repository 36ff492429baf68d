"""Kernel ridge regression, with the ridge chosen by leave-one-out in closed form."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

from skipscope.theory.gaussian.marginal import Array

RIDGES = np.logspace(-9, 1, 31)
"""The candidates, as fractions of the kernel's mean diagonal."""
MOST_LEFT_OUT = 3000
"""Leave-one-out needs an eigendecomposition, so on larger sets it looks at this many examples."""


@dataclass(frozen=True)
class LeftOut:
    """The leave-one-out predictions at the best ridge."""

    ridge: float
    targets: Array
    predictions: Array
    variances: Array
    """Of the predictions' errors, by the Gaussian process whose covariance is K + ridge·I."""


@dataclass(frozen=True)
class Solution:
    factor: Array
    """The lower Cholesky factor of K + (ridge + jitter)·I. Its upper triangle holds other numbers."""
    weights: Array
    jitter: float


def leave_one_out(matrix: Array, targets: Array, ridges: Array, counted: NDArray[np.bool_]) -> LeftOut:
    """With G = (K + ridge·I)⁻¹, leaving out example i gives the residual (G·y)ᵢ / Gᵢᵢ.

    The best ridge is the first with the least squared error on the `counted` examples.
    """
    if len(matrix) > MOST_LEFT_OUT:
        chosen = np.random.default_rng(0).choice(len(matrix), MOST_LEFT_OUT, replace=False)
        matrix, targets, counted = matrix[np.ix_(chosen, chosen)], targets[chosen], counted[chosen]
    values, vectors = scipy.linalg.eigh(matrix, driver="evd", check_finite=False)
    inverses = 1 / (values.clip(0)[:, None] + ridges.clip(_floor(len(matrix))))
    rotated, diagonals = vectors.T @ targets, np.square(vectors) @ inverses
    residuals = [
        vectors @ (inverse[:, None] * rotated) / diagonal[:, None]
        for inverse, diagonal in zip(inverses.T, diagonals.T, strict=True)
    ]
    best = int(np.argmin([np.square(each[counted]).sum() for each in residuals]))
    return LeftOut(float(ridges[best]), targets, targets - residuals[best], 1 / diagonals[:, best])


def solve(matrix: Array, targets: Array, ridge: float) -> Solution:
    """Overwrites `matrix`, whose diagonal is near 1. Jitter is added for as long as it is singular."""
    diagonal, floor = matrix.diagonal().copy(), _floor(len(matrix))
    jitter = 0.0
    while True:
        np.fill_diagonal(matrix, diagonal + ridge + jitter)
        factor, failed = scipy.linalg.lapack.dpotrf(matrix.T, lower=True, overwrite_a=True, clean=False)
        if not failed and factor.diagonal().min() ** 2 > floor / 2:
            weights = scipy.linalg.cho_solve((factor, True), targets, check_finite=False)
            return Solution(factor, weights, jitter)
        for row in range(len(matrix)):  # the factor took one triangle, and left the other
            matrix[row, row:] = matrix[row:, row]
        jitter = 10 * jitter or floor


def _floor(size: int) -> float:
    """A pivot under this is mostly rounding error."""
    return max(size, 1000) * 1e-13

"""Ways to pair variables up."""

from collections.abc import Callable

from torch import Tensor

Pairing = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Takes a number for each variable, and gives it for the left and the right side of each pair."""


def all_pairs(values: Tensor) -> tuple[Tensor, Tensor]:
    """Every variable with every other: (..., n) broadcasts to (..., n, n)."""
    return values.unsqueeze(-1), values.unsqueeze(-2)


def neighbour_pairs(values: Tensor) -> tuple[Tensor, Tensor]:
    """Every variable with a neighbour of the same mean and variance."""
    return values, values


def correlation_distance(variogram: Tensor, std: Tensor, pairing: Pairing) -> Tensor:
    """1 − correlation, computed so that it keeps its precision near 0."""
    left, right = pairing(std)
    difference = left - right
    excess = variogram.addcmul(difference, difference, value=-0.5)
    return excess.div_((left * right).clamp_min_(1e-300)).clamp_(0, 2)

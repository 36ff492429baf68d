"""Any function, by Mehler's formula: Cov(f(u), f(v)) = Σₙ aₙ(u)·aₙ(v)·cⁿ, with Hermite coefficients aₙ.

Terms are added until the remainder is within the tolerance. The remainder is not dropped: it is summed in
closed form as the n^(−5/2) tail of a piecewise linear function, with its true variance and slope at c = 1.
"""

from collections.abc import Iterator
from math import pi, sqrt

import numpy as np
import torch
from torch import Tensor

from skipscope.graph.elementwise import Function
from skipscope.theory.gaussian.marginal import Marginal
from skipscope.theory.gaussian.pairs import Pairing, all_pairs, correlation_distance, neighbour_pairs
from skipscope.theory.gaussian.quadrature import (
    EVEN_NODES,
    EVEN_WEIGHTS,
    MOST_EVEN_STD,
    at_even_nodes,
    at_nodes,
)

_FIRST_TERMS, _MOST_TERMS = 12, 4096
_ROUGH = 1e-3  # a tolerance above this lets all variables share their nodes
_TABLE_SIZE = 8192


def _hermite(z: Tensor, weights: Tensor, degree: int) -> Iterator[Tensor]:
    """The normalised Hermite polynomials up to `degree`, each times the weights."""
    previous, hermite = torch.zeros_like(weights), weights
    yield hermite
    for n in range(1, degree + 1):
        previous, hermite = hermite, (z * hermite).sub_(previous, alpha=sqrt(n - 1)).div_(sqrt(n))
        yield hermite


_EVEN_HERMITE = torch.stack(list(_hermite(EVEN_NODES, EVEN_WEIGHTS, _FIRST_TERMS)), -1)


class SeriesMoments:
    """The moments of f of Gaussian variables.

    `tolerance` bounds the fraction of the result that is left to the tail, at the correlations in
    `variogram`. `effort` bounds the number of terms times the size of each. With a `marginal`, the variables
    have that distribution, and the series runs over the latent Gaussians.
    """

    def __init__(
        self,
        function: Function,
        mean: Tensor,
        var: Tensor,
        variogram: Tensor,
        tolerance: float,
        effort: float,
        marginal: Marginal | None = None,
    ):
        self.std, self.marginal = var.sqrt(), marginal
        self.latent = _latent_distances(marginal) if marginal else None
        correlation = (1 - correlation_distance(variogram, self.std, all_pairs)).abs_()
        correlation.diagonal(dim1=-2, dim2=-1).zero_()
        self.largest_correlation = correlation.max().item()
        terms = _FIRST_TERMS
        while not self._expand(function, mean, terms, tolerance) and terms < _MOST_TERMS:
            terms *= 3
            if terms * (variogram.numel() + 8 * sqrt(terms) * var.numel()) > effort:
                break

    def _expand(self, function: Function, mean: Tensor, terms: int, tolerance: float) -> bool:
        """Find up to `terms` coefficients of f and of f′, and say whether those are enough."""
        shared = terms == _FIRST_TERMS and tolerance > _ROUGH and float(self.std.max()) < MOST_EVEN_STD
        if shared:
            weights, (values, slopes) = EVEN_WEIGHTS, at_even_nodes(function, mean, self.std, self.marginal)
        else:
            z, weights, values, slopes = at_nodes(function, mean, self.std, terms, self.marginal)
        self.mean = (weights * values).sum(-1)
        values = values - self.mean[..., None]
        both = torch.stack([values, slopes])
        powers = (weights * both.square()).sum(-1)
        self.var = powers[0]
        if shared:
            found = both @ _EVEN_HERMITE
        else:
            found = torch.stack([torch.linalg.vecdot(each, both) for each in _hermite(z, weights, terms)], -1)
        found = torch.stack([found[0, ..., 1:], found[1, ..., :-1]])  # of f from n = 1, and of f′ from n = 0

        rests = powers[..., None] * (1 - 1e-12) - found.square().cumsum(-1)
        fractions = (rests / powers[..., None]).nan_to_num(0).flatten(0, -2).amax(0).tolist()
        within = (
            n for n in range(2, terms + 1, 2) if fractions[n - 1] * self.largest_correlation**n < tolerance
        )
        needed = next(within, None)
        self.values, self.slopes = (each.unbind() for each in found[..., :needed].movedim(-1, 1).contiguous())
        rest, slope_rest = rests[..., len(self.values) - 1]
        rest, slope_rest = rest.clamp_min(0), slope_rest.clamp_min(0)
        self.tail, self.slope_tail = rest.sqrt(), slope_rest.sqrt()
        order = (slope_rest * self.std.square() / rest).nan_to_num(0, posinf=0)
        self.rate = (order.clamp_min(len(self.values) + 1) / 3).sqrt()
        return needed is not None

    def variogram(self, variogram: Tensor, pairing: Pairing) -> tuple[Tensor, Tensor]:
        """The variogram of f(u) and f(v), and E[f′(u)·f′(v)].

        The variogram is Σₙ ½(aₙ(u) − aₙ(v))² + aₙ(u)·aₙ(v)·(1 − cⁿ), where 1 − cⁿ = (1 − c)·Σ_{k<n} cᵏ.
        """
        u = correlation_distance(variogram, self.std, pairing)
        if self.latent is not None:
            u = u.mul_(self.latent[(u / 2).sqrt_().mul_(_TABLE_SIZE).long()]).clamp_max_(2)
        c = 1 - u
        later, result, slopes = torch.zeros_like(u), torch.zeros_like(u), torch.zeros_like(u)
        for value, slope in zip(reversed(self.values), reversed(self.slopes), strict=True):
            torch.addcmul(later.addcmul_(*pairing(value)), result, c, out=result)
            slopes.mul_(c).addcmul_(*pairing(slope))
        result.mul_(u)
        if pairing is all_pairs:
            features = torch.stack([*self.values, self.tail], -1)
            features = features - features[..., :1, :]  # so that nearly equal rows keep their difference
            left, right = pairing(features.square().sum(-1) / 2)
            result.add_((left + right).baddbmm_(features, features.mT, alpha=-1).clamp_min_(0))
            result.diagonal(dim1=-2, dim2=-1).zero_()

        z = u.mul_(torch.mul(*pairing(self.rate)))
        root = z.sqrt()
        fall = (-z).expm1_()
        kept = root.erfc().mul_(root).mul_(-sqrt(pi)).add_(fall).add_(1).masked_fill_(z > 30, 0)
        result.addcmul_(z.mul_(kept).mul_(2).sub_(fall), torch.mul(*pairing(self.tail)))
        return result, slopes.addcmul_(kept, torch.mul(*pairing(self.slope_tail)))


def _latent_distances(marginal: Marginal) -> Tensor:
    """1 − c of the Gaussians over 1 − c of the transformed variables, tabulated by the latter's root."""
    one = torch.ones(1, 1, dtype=torch.float64)
    shaping = SeriesMoments(lambda z: marginal(z.detach()), 0 * one, one, 0 * one[None], 0, 0)
    shaping.rate = torch.full_like(one, sqrt(len(shaping.values)))
    latent = 2 * torch.linspace(1e-4, 1, 200, dtype=torch.float64)[None] ** 2
    shaped = shaping.variogram(latent, neighbour_pairs)[0] / shaping.var
    wanted = 2 * ((np.arange(_TABLE_SIZE + 1) + 0.5) / _TABLE_SIZE) ** 2
    return torch.from_numpy(np.interp(wanted, shaped[0].numpy(), (latent / shaped)[0].numpy()))

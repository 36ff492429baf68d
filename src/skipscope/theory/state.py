"""The state that rules pass on: the distribution of one unit of a wide layer, at every point.

A *point* is one input at one position (a pixel, a token). Units are independent draws from the same
distribution, except that a layer may hold a few *channel groups*, as after a concatenation. To save
memory, the positions may be the cells of a coarse grid, each of which stands for several real positions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import exp, inf, log
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from skipscope.theory import covariance_maps
from skipscope.theory.gaussian.marginal import Marginal
from skipscope.theory.gaussian.pairs import Pairing, all_pairs, neighbour_pairs
from skipscope.theory.tangent import CovarianceMap, Tangent, derive

if TYPE_CHECKING:
    from skipscope.theory.fine_grid import FineGrid

_LOG_ZERO = -1e9  # the log scale of a state that is zero
ZERO_BELOW = -1e8  # later gains move that log scale, but it stays under this
SATURATED_LOG_SCALE = 60.0  # beyond exp(±60), every activation has long reached its limit
_RESCALE_BELOW, _RESCALE_ABOVE = 1e-12, 1e12  # inside these, products of a few states cannot overflow
_ONE_SIGN = 0.5  # at this mean² / variance, nine tenths of a Gaussian's power lie on one side of zero
MOST_SMOOTHED = 0.95  # the fraction of a variance that smoothing may remove, so that it stays positive


@dataclass(frozen=True, eq=False, slots=True)
class GaussianState:
    """The true values are these times exp(`log_scale`), so that no depth overflows them."""

    mean: Tensor
    """(groups, points)"""
    var: Tensor
    """(groups, points)"""
    variogram: Tensor
    """(groups, points, points): Var(x[s] − x[t]) / 2. It holds the covariance, and keeps small angles."""
    lag1_variogram: Tensor | None = None
    """(groups, points): on a coarse grid, the variogram to the adjacent real position."""
    log_scale: float = 0.0
    tangent: Tangent | None = None
    fixed: bool = False
    """Every unit equals the mean."""
    marginal: Marginal | None = None
    """The shape of a unit's distribution at a typical point. None where it is taken to be Gaussian."""
    fine: FineGrid | None = None
    """On a coarse grid, how the moments vary within its cells."""
    power_covariance: Tensor | None = None
    """(inputs, inputs): where units differ in each input's variance, the covariance of its logarithms."""

    @classmethod
    def uniform(cls, mean: Tensor, var: Tensor | None = None) -> GaussianState:
        """Units that differ from their mean by the same amount at every point, as a bias does."""
        variogram = mean.new_zeros(()).expand(*mean.shape, mean.shape[-1])
        return cls(mean, torch.zeros_like(mean) if var is None else var, variogram, fixed=var is None)

    @classmethod
    def of_covariance(cls, mean: Tensor, covariance: Tensor) -> GaussianState:
        var = covariance.diagonal(dim1=-2, dim2=-1).clamp_min(0)
        left, right = all_pairs(var / 2)
        return cls(mean, var, (left + right).sub_(covariance).clamp_min_(0))

    @classmethod
    def of_units(cls, units: Tensor, neighbours: Tensor | None = None) -> GaussianState:
        """The moments of known values, (points, units). `neighbours` holds those of the next positions."""
        mean = units.mean(1)
        units = units - mean[:, None]
        lag1 = None if neighbours is None else cls.lag1_of_units(units, neighbours - neighbours.mean(1, True))
        return replace(cls.of_deviations(units[None]), mean=mean[None], lag1_variogram=lag1)

    @classmethod
    def of_deviations(cls, units: Tensor) -> GaussianState:
        """A state of mean zero with the second moments of known values, (groups, points, units)."""
        var = units.square().mean(2)
        difference = units - units[:, :1]  # keeps the precision of nearly equal points
        covariance = difference @ difference.mT / units.shape[2]
        return replace(cls.of_covariance(torch.zeros_like(var), covariance), var=var)

    @staticmethod
    def lag1_of_units(units: Tensor, neighbours: Tensor) -> Tensor:
        """`lag1_variogram` of known values, rescaled as if the neighbour had the same variance."""
        var, other = units.square().mean(1), neighbours.square().mean(1)
        return ((units - neighbours).square().mean(1) * var / (var + other).clamp_min(1e-300))[None]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.variogram.shape)

    @property
    def power(self) -> Tensor:
        """E[x²]"""
        return self.var.addcmul(self.mean, self.mean)

    @property
    def log_power(self) -> float:
        """The logarithm of the true mean square."""
        return self.power.mean().log().item() + 2 * self.log_scale

    @property
    def scale(self) -> float:
        """exp(`log_scale`), clipped so that it cannot overflow."""
        return exp(max(-SATURATED_LOG_SCALE, min(SATURATED_LOG_SCALE, self.log_scale)))

    @property
    def has_zero_variogram(self) -> bool:
        """True only for the expanded zero that `uniform` makes, which saves the work on it."""
        return self.variogram.stride(-1) == 0

    @property
    def lag1_or_zero(self) -> Tensor:
        return torch.zeros_like(self.var) if self.lag1_variogram is None else self.lag1_variogram

    def map_lag1(self, function: Callable[[Tensor], Tensor]) -> Tensor | None:
        return None if self.lag1_variogram is None else function(self.lag1_variogram)

    def covariance(self) -> Tensor:
        left, right = all_pairs(self.var / 2)
        return (left + right).sub_(self.variogram)

    def second_moments(self) -> Tensor:
        return self.covariance().addcmul_(*all_pairs(self.mean))

    def uncentred(self) -> GaussianState:
        """A state of mean zero with the same second moments: what zero-mean weights see."""
        if not self.mean.any():
            return replace(self, fixed=False, marginal=None, power_covariance=None)
        difference = torch.sub(*all_pairs(self.mean))
        variogram = self.variogram.addcmul(difference, difference, value=0.5)
        return replace(self.centred(), var=self.power, variogram=variogram).uncentred()

    def expectation(self) -> GaussianState:
        return GaussianState.uniform(self.mean).scale_log(self.log_scale)

    def centred(self) -> GaussianState:
        return replace(self, mean=torch.zeros_like(self.mean))

    def rebased(self, log_scale: float) -> GaussianState:
        """The same state, stored at another scale."""
        if log_scale == self.log_scale:
            return self
        factor = exp(min(self.log_scale - log_scale, 300))
        variogram = self.variogram if self.has_zero_variogram else self.variogram * factor**2
        mean, var = self.mean * factor, self.var * factor**2
        lag1 = self.map_lag1(lambda values: values * factor**2)
        return replace(
            self, mean=mean, var=var, variogram=variogram, lag1_variogram=lag1, log_scale=log_scale
        )

    def normalised(self) -> GaussianState:
        """The same state, stored at a scale that is far from overflow."""
        size = self.power.max().item()
        if size == 0:
            return replace(self, log_scale=_LOG_ZERO)
        in_range = _RESCALE_BELOW < size < _RESCALE_ABOVE
        return self if in_range else self.rebased(self.log_scale + log(size) / 2)

    def times(self, factor: float) -> GaussianState:
        if factor == 1:
            return self
        gain = log(abs(factor)) if factor else -inf
        if factor < 0:
            return replace(self, mean=-self.mean, marginal=self.marginal and -self.marginal).scale_log(gain)
        return self.scale_log(gain)

    def scale_log(self, gain: float) -> GaussianState:
        """The state times exp(gain)."""
        tangent = derive(self.shape, (self.tangent, None, 2 * gain))
        return replace(self, log_scale=max(self.log_scale + gain, _LOG_ZERO), tangent=tangent)

    def weighted(self, weights: Tensor) -> GaussianState:
        """The state times a known number at each point."""
        left, right = all_pairs(weights)
        variogram = (left * right * self.variogram).addcmul_(
            left - right, torch.sub(*all_pairs(weights * self.var)), value=0.5
        )
        mean, var = self.mean * weights, self.var * weights**2
        lag1 = self.map_lag1(lambda values: values * weights**2)
        size = weights.square().mean().item() or 1
        linear_map = covariance_maps.scaled_both(weights / size**0.5)
        tangent = derive(variogram.shape, (self.tangent, linear_map, log(size)))
        return GaussianState(mean, var, variogram, lag1, self.log_scale, tangent, self.fixed, self.marginal)

    def __add__(self, other: GaussianState) -> GaussianState:
        """The sum of independent states."""
        scale = max(self.log_scale, other.log_scale)
        x, y = self.rebased(scale), other.rebased(scale)
        mean, var = x.mean + y.mean, x.var + y.var
        nonzero = [each.variogram for each in (x, y) if not each.has_zero_variogram]
        variogram = reduce(torch.add, nonzero or [x.variogram]).expand(*mean.shape, -1)
        parts = [each.lag1_variogram.expand_as(mean) for each in (x, y) if each.lag1_variogram is not None]
        lag1 = reduce(torch.add, parts) if parts else None
        tangent = derive(variogram.shape, (x.tangent, None, 0), (y.tangent, None, 0))
        marginal = _marginal_of_sum(x, y, var) if x.marginal or y.marginal else None
        fixed = x.fixed and y.fixed
        return GaussianState(mean, var, variogram, lag1, scale, tangent, fixed, marginal, _fine_grid([x, y]))

    def __mul__(self, other: GaussianState) -> GaussianState:
        """The product of independent states: second moments multiply."""
        if other.fixed or self.fixed:
            state, known = (self, other) if other.fixed else (other, self)
            return state.weighted(known.mean).scale_log(known.log_scale)
        x, y = self.uncentred(), other.uncentred()
        mean = self.mean * other.mean

        def variogram(first: Tensor, second: Tensor, pairing: Pairing) -> Tensor:
            (a, b), (c, d), difference = pairing(x.var / 2), pairing(y.var / 2), torch.sub(*pairing(mean))
            total = (second * (a + b)).addcmul_(first, c + d - second).addcmul_(a - b, c - d)
            return total.addcmul_(difference, difference, value=-0.5).clamp_min_(0)

        lag1 = None
        if x.lag1_variogram is not None or y.lag1_variogram is not None:
            lag1 = variogram(x.lag1_or_zero, y.lag1_or_zero, neighbour_pairs)
        product = variogram(x.variogram, y.variogram, all_pairs)
        links = [(a.tangent, b.covariance(), 2 * b.log_scale) for a, b in ((x, y), (y, x)) if a.tangent]
        var = self.var * y.var + other.var * self.mean**2
        tangent = derive(product.shape, *links)
        marginal = _marginal_after_gain(self, other) or _marginal_after_gain(other, self)
        return GaussianState(mean, var, product, lag1, x.log_scale + y.log_scale, tangent, marginal=marginal)

    def mapped(self, linear_map: CovarianceMap, mean: Tensor, lag1: Tensor | None = None) -> GaussianState:
        """The state after a linear map of its covariance and its tangent."""
        state = GaussianState.of_covariance(mean, linear_map(self.covariance(), False))
        tangent = derive(state.shape, (self.tangent, linear_map, 0))
        return GaussianState(mean, state.var, state.variogram, lag1, self.log_scale, tangent, self.fixed)

    def mixed(self, matrix: Tensor) -> GaussianState:
        """New positions that are linear combinations of the old ones. `matrix` is (new, old)."""
        lag1 = self.map_lag1(lambda values: _each_input(values, matrix.abs()))
        return self.mapped(covariance_maps.sandwich(matrix), _each_input(self.mean, matrix), lag1)

    def conv_average(
        self, axes: list[covariance_maps.ConvAverage], unseen: Tensor | None = None
    ) -> GaussianState:
        """The average of this zero-mean state's covariance over the kernel positions of a convolution.

        `unseen` is a mean within it, whose average under the kernel the weights cancel.
        """
        linear_map = covariance_maps.conv_average(axes)
        single = reduce(torch.kron, [axis.single for axis in axes])
        var, lag1 = _each_input(self.var, single), self.map_lag1(lambda values: _each_input(values, single))
        if unseen is not None:
            state, lost = self.conv_average(axes), _each_input(unseen, single)
            variogram = (state.variogram - torch.sub(*all_pairs(lost)).square() / 2).clamp_min_(0)
            return replace(state, var=(state.var - lost.square()).clamp_min(0), variogram=variogram)
        if any(axis.padded for axis in axes):
            return self.mapped(linear_map, torch.zeros_like(var), lag1)
        variogram = linear_map(self.variogram, False)
        tangent = derive(variogram.shape, (self.tangent, linear_map, 0))
        return GaussianState(torch.zeros_like(var), var, variogram, lag1, self.log_scale, tangent)

    def select_positions(self, positions: Tensor, old: int) -> GaussianState:
        """The state at some of each input's `old` positions."""
        points = self.shape[-1]
        index = (torch.arange(0, points, old)[:, None] + positions).flatten()
        linear_map = covariance_maps.gather(index, points)
        variogram = linear_map(self.variogram, False)
        mean, var = self.mean[:, index], self.var[:, index]
        lag1 = self.map_lag1(lambda values: values[:, index])
        tangent = derive(variogram.shape, (self.tangent, linear_map, 0))
        return GaussianState(mean, var, variogram, lag1, self.log_scale, tangent, self.fixed, self.marginal)

    def regrouped(self, fractions: Tensor) -> GaussianState:
        """New channel groups, each a mixture of the old ones in the `fractions` of one row."""
        if fractions.shape == (1, 1):
            return self
        mean = fractions @ self.mean
        offsets = (self.mean - mean[:, None]) * fractions.sqrt()[..., None]  # (new, old, points)
        linear_map = covariance_maps.mix_groups(fractions)
        variogram = linear_map(self.variogram, False)
        if offsets.any():
            variogram = variogram + GaussianState.of_covariance(mean, offsets.mT @ offsets).variogram
        var, lag1 = fractions @ self.var + offsets.square().sum(1), self.map_lag1(fractions.matmul)
        tangent = derive(variogram.shape, (self.tangent, linear_map, 0))
        return GaussianState(mean, var, variogram, lag1, self.log_scale, tangent, fine=self.fine)

    def smoothed(self, amount: Tensor, positions: int, kept: Tensor | float) -> GaussianState:
        """Remove a variance `amount` that is independent between cells, as averaging within each cell does.

        Between two inputs, that part is as correlated as their increments from one cell to the next. The
        fraction `kept` of a perturbation stays.
        """
        amount = amount.minimum(MOST_SMOOTHED * self.var)
        removed = torch.add(*all_pairs(amount / 2))
        blocks = by_input(self.variogram, positions)
        here, following = blocks.diagonal(dim1=2, dim2=4), blocks.roll(-1, 4).diagonal(dim1=2, dim2=4)
        increments = following + following.transpose(1, 2) - here - here.roll(-1, 3)
        ratio = amount.view(len(amount), -1, positions) / increments.diagonal(dim1=1, dim2=2).mT
        root = ratio.nan_to_num(0, 0).clamp_min(0).sqrt()  # rounding can make a variance negative
        shared = increments * root[:, None] * root[:, :, None]  # (groups, inputs, inputs, positions)
        by_input(removed, positions).diagonal(dim1=2, dim2=4).sub_(shared)
        variogram = self.variogram - removed.clamp_(-self.variogram, self.variogram)
        tangent = derive(self.shape, (self.tangent, covariance_maps.scaled_diagonal(kept), 0))
        return replace(self, var=self.var - amount, variogram=variogram, tangent=tangent)

    def probed(self) -> GaussianState:
        """The same state, with a probe that will report the gradient here."""
        links = ((self.tangent, None, 0.0),) if self.tangent else ()
        size = self.tangent.log_size if self.tangent else 2 * self.log_scale
        return replace(self, tangent=Tangent(self.shape, links=links, probe=True, log_size=size), fixed=False)


def stack_groups(states: Sequence[GaussianState]) -> GaussianState:
    """One state with the channel groups of all."""
    scale = max(state.log_scale for state in states)
    states = [state.rebased(scale) for state in states]
    mean, var = torch.cat([state.mean for state in states]), torch.cat([state.var for state in states])
    variogram = torch.cat([state.variogram for state in states])
    coarse = any(state.lag1_variogram is not None for state in states)
    lag1 = torch.cat([state.lag1_or_zero for state in states]) if coarse else None
    slots = torch.eye(len(variogram), dtype=torch.float64).split([len(each.variogram) for each in states], 1)
    maps = map(covariance_maps.mix_groups, slots)
    links = [(state.tangent, linear_map, 0) for state, linear_map in zip(states, maps, strict=True)]
    tangent = derive(variogram.shape, *links)
    return GaussianState(mean, var, variogram, lag1, scale, tangent, fine=_fine_grid(states))


def _fine_grid(parts: Sequence[GaussianState]) -> FineGrid | None:
    return next((part.fine.summed(parts) for part in parts if part.fine), None)


def by_input(matrix: Tensor, positions: int) -> Tensor:
    """A view of (groups, points, points) as (groups, inputs, positions, inputs, positions)."""
    return matrix.unflatten(2, (-1, positions)).unflatten(1, (-1, positions))


def _marginal_of_sum(x: GaussianState, y: GaussianState, var: Tensor) -> Marginal | None:
    fraction = (y.var.mean() / var.mean()).nan_to_num(0).clamp_max(1).item()
    if fraction in (0, 1):
        return y.marginal if fraction else x.marginal
    sizes = [each.tangent.log_size if each.tangent else -inf for each in (y, x)]
    gradient_fraction = torch.tensor(sizes, dtype=torch.float64).softmax(0)[0].nan_to_num(fraction).item()
    first, second = (each.marginal or Marginal.gaussian() for each in (x, y))
    return first.plus(second, fraction, gradient_fraction)


def _marginal_after_gain(state: GaussianState, gain: GaussianState) -> Marginal | None:
    """Each unit keeps its shape under its own gain, and so does the layer if most gains have one sign."""
    if not (state.marginal and gain.has_zero_variogram):
        return None
    mean, var = gain.mean.mean().item(), gain.var.mean().item()
    if mean**2 <= _ONE_SIGN * var:
        return None
    offsets = GaussianState.uniform(state.mean, state.mean**2 * var / (mean**2 + var))
    marginal = _marginal_of_sum(state, offsets, state.var + offsets.var)
    return marginal if mean > 0 else marginal and -marginal


def _each_input(values: Tensor, matrix: Tensor) -> Tensor:
    return (values.reshape(-1, matrix.shape[1]) @ matrix.T).view(len(values), -1)

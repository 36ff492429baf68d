"""How the second moments between inputs vary within the cells of a coarse grid.

A ReLU keeps the length of each position's vector, so a photo's differences of contrast last through any depth
and hold the angle up. A cell's average hides them. Covariances between equal positions cost only inputs² for
each, so they are followed on a finer grid, as far as the network is piecewise linear. They only correct the
coarse state, and are fitted to it before each use, so a rule that rescales a state need not know of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import torch
from torch import Tensor

from skipscope.theory.gaussian.pairs import all_pairs
from skipscope.theory.gaussian.piecewise import PiecewiseLinear, PiecewiseLinearMoments
from skipscope.theory.signal_layout import SignalLayout
from skipscope.theory.state import GaussianState, by_input

_MOST_POSITIONS, _MOST_ENTRIES = 56**2, 2**18
_LEAST_GAIN = 1.5  # in positions over the coarse grid, for a fine grid to be worth its cost


def fine_layout(layout: SignalLayout, inputs: int) -> SignalLayout | None:
    """The fine grid for a regular grid of positions, unless that is about as fine itself."""
    most = min(_MOST_POSITIONS, _MOST_ENTRIES // inputs**2)
    fine = SignalLayout.regular(layout.shape, layout.batch, (1,), max(1, most))
    return fine if fine.positions > _LEAST_GAIN * layout.positions else None


@dataclass(frozen=True, eq=False)
class FineGrid:
    moments: GaussianState
    """Of mean zero. Its points are the inputs, and it has a group for each fine position."""
    layout: SignalLayout
    cells: Tensor
    """The coarse position that each fine one lies in."""

    @classmethod
    def of(cls, moments: GaussianState, layout: SignalLayout, coarse: SignalLayout) -> FineGrid:
        return cls(moments, layout, layout.read(coarse.position))

    def averaged(self, axes: Sequence[Tensor], layout: SignalLayout, coarse: SignalLayout) -> FineGrid:
        """After an average over positions, which is given as a (new, old) matrix for each axis."""

        def average(values: Tensor) -> Tensor:
            result, done = values, 1
            for matrix in axes:
                result, done = matrix @ result.reshape(done, matrix.shape[1], -1), done * len(matrix)
            return result.view(done, *values.shape[1:])

        return self.of(_each(self.moments, average), layout, coarse)

    def summed(self, states: Sequence[GaussianState]) -> FineGrid:
        """That of a sum or a concatenation of independent states, one of which has this one."""
        parts = [
            state.fine._fitted(state)
            if state.fine and state.fine.layout.grid == self.layout.grid
            else _each(_equal_positions(state, self.moments.shape[-1]), lambda each: each[self.cells])
            for state in states
        ]
        return replace(self, moments=reduce(add, parts))

    def activate(
        self,
        state: GaussianState,
        piecewise: PiecewiseLinear,
        homogeneous: Callable[[GaussianState], GaussianState],
    ) -> GaussianState:
        """The function of `state`, whose fine grid this is. `homogeneous` applies it to uniform cells.

        Each input's length varies within a cell. Between different cells those variations are independent,
        so they pass around the function. Between equal cells, the fine grid gives the remaining correction.
        """

        def closed_form(moments: GaussianState) -> GaussianState:
            found = PiecewiseLinearMoments(piecewise, moments.var)
            variogram = found.variogram(moments.variogram, all_pairs)[0]
            return GaussianState(found.mean, found.var, variogram, None, moments.log_scale)

        fine = self._fitted(state)
        cells, after = _each(fine, self._cell_means), closed_form(fine).uncentred()
        varying = (1 - self._cell_means(fine.var.sqrt()).square() / cells.var).nan_to_num(0, 0, 0).clamp(0, 1)
        coarse = _equal_positions(state, fine.shape[-1])
        estimate = (
            _around(coarse, varying, piecewise.gain, closed_form).uncentred().variogram / coarse.variogram
        )
        correction = (self._cell_means(after.variogram) / cells.variogram / estimate).nan_to_num(1, 1)

        result = _around(state, varying.T.flatten(), piecewise.gain, homogeneous)
        blocks = _blocks(result.variogram, len(varying))
        of_means = torch.sub(*all_pairs(result.mean.unflatten(1, (-1, len(varying))).mT)).square() / 2
        blocks.copy_(((blocks + of_means) * correction - of_means).clamp_min(0))
        return replace(result, fine=replace(self, moments=after))

    def cell_variances(self) -> Tensor:
        """For each coarse position, up to a common factor."""
        return self._cell_means(self.moments.var.mean(1))

    def _cell_means(self, values: Tensor) -> Tensor:
        counts = self.cells.bincount()
        totals = values.new_zeros(len(counts), *values.shape[1:]).index_add_(0, self.cells, values)
        return totals / counts.view(-1, *[1] * (values.ndim - 1))

    def _fitted(self, state: GaussianState) -> GaussianState:
        """The moments, scaled so that their averages over all positions are those of the state."""
        fractions = self.cells.bincount().double() / len(self.cells)
        wanted = _each(
            _equal_positions(state, self.moments.shape[-1]), lambda each: torch.tensordot(fractions, each, 1)
        )
        scaled = self.moments.weighted((wanted.var / self.moments.var.mean(0)).nan_to_num(0, 0).sqrt())
        gains = (wanted.variogram / scaled.variogram.mean(0)).nan_to_num(0, 0)
        return replace(scaled, variogram=scaled.variogram.mul_(gains), log_scale=state.log_scale)


def _each(moments: GaussianState, function: Callable[[Tensor], Tensor]) -> GaussianState:
    """A linear map of the groups of a state of mean zero."""
    var = function(moments.var)
    return GaussianState(torch.zeros_like(var), var, function(moments.variogram), None, moments.log_scale)


def _blocks(matrix: Tensor, positions: int) -> Tensor:
    """A view of the entries between equal positions: (groups, positions, inputs, inputs)."""
    return by_input(matrix, positions).diagonal(dim1=2, dim2=4).movedim(-1, 1)


def _equal_positions(state: GaussianState, inputs: int) -> GaussianState:
    """The second moments between inputs, averaged over channel groups, with a group for each position."""
    mean, var = (each.unflatten(1, (inputs, -1)).mT for each in (state.mean, state.var))
    moments = GaussianState(mean, var, _blocks(state.variogram, mean.shape[1]), None, state.log_scale)
    return _each(moments.uncentred(), lambda each: each.mean(0))


def _around(
    state: GaussianState, fraction: Tensor, gain: float, function: Callable[[GaussianState], GaussianState]
) -> GaussianState:
    """`function` of the state less an independent `fraction` of each variance, which only grows by `gain`."""
    part = state.var * fraction
    passed = torch.add(*all_pairs(part / 2))
    differences = torch.sub(*all_pairs((state.var - part).sqrt())).square_().div_(2)
    passed = passed.minimum((state.variogram - differences).clamp_min_(0))
    inner = replace(state, var=state.var - part, variogram=state.variogram - passed, fine=None)
    result = function(inner).rebased(state.log_scale)
    return replace(result, var=result.var + gain * part, variogram=result.variogram.add(passed, alpha=gain))

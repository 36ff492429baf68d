"""Linear maps of covariances between points. A point's index is input · positions + position."""

from math import prod

import torch
from scipy.sparse import csr_array
from torch import Tensor

from skipscope.theory.tangent import CovarianceMap

_MOST_ENTRIES = 2**17  # of a temporary tensor, so that it stays in the cache


def sandwich(matrix: Tensor) -> CovarianceMap:
    """K → A·K·Aᵀ, where A mixes the positions of each input. A is (new, old), or (inputs, new, old)."""

    def apply(covariance: Tensor, transpose: bool) -> Tensor:
        mixing = matrix.mT if transpose else matrix
        for _ in range(2):
            covariance = (mixing @ covariance.unflatten(1, (-1, mixing.shape[-1]))).flatten(1, 2).mT
        return covariance

    return apply


def mean_sandwich(matrices: Tensor) -> CovarianceMap:
    """The mean of `sandwich` over draws of A, which are (draws, inputs, new, old)."""

    def apply(covariance: Tensor, transpose: bool) -> Tensor:
        mixing = matrices.mT if transpose else matrices
        draws, inputs, new, old = mixing.shape
        groups, points = len(covariance), inputs * new
        blocks = covariance.reshape(groups, inputs, old, inputs * old)
        total = covariance.new_zeros(groups, inputs, new, points)
        for chunk in mixing.split(max(1, _MOST_ENTRIES // covariance.numel())):
            left = chunk.transpose(0, 1).flatten(1, 2) @ blocks  # (groups, inputs, draws · new, inputs · old)
            left = left.view(groups, inputs, len(chunk), new, inputs, old).permute(0, 4, 2, 5, 1, 3)
            total += chunk.permute(1, 2, 0, 3).flatten(2) @ left.reshape(groups, inputs, -1, points)
        return total.view(groups, points, points).div_(draws).mT

    return apply


def gather(index: Tensor, points: int) -> CovarianceMap:
    """K → K[index, index]."""

    def apply(covariance: Tensor, transpose: bool) -> Tensor:
        if not transpose:
            return covariance.index_select(1, index).index_select(2, index)
        for _ in range(2):
            total = covariance.new_zeros(len(covariance), points, covariance.shape[2])
            covariance = total.index_add_(1, index, covariance).mT
        return covariance

    return apply


class ConvAverage:
    """A convolution with independent weights, along one axis: K′[p, q] = meanₖ K[index[k, p], index[k, q]].

    `index` is (kernel positions, new positions), and -1 stands for zero padding.
    """

    def __init__(self, index: Tensor, old: int):
        self.old, self.new, self.padded = old, index.shape[1], bool((index < 0).any())
        kernel_size = len(index)
        index, counts = index.unique(dim=0, return_counts=True)
        inside = (index >= 0) * (counts / kernel_size).double()[:, None]
        index = index.clamp_min(0)
        self.single = torch.zeros(self.new, old, dtype=torch.float64).scatter_add_(1, index.T, inside.T)
        fractions = inside[:, :, None] * (inside[:, None, :] > 0)
        columns = index[:, :, None] * old + index[:, None, :]
        rows = torch.arange(self.new**2).view(1, self.new, self.new).expand_as(columns)
        entries = rows.flatten().numpy(), columns.flatten().numpy()
        # Some versions of torch warn whenever a sparse tensor is made, unless a global flag is set.
        pairs = csr_array((fractions.flatten().numpy(), entries), (self.new**2, old**2))
        self.pairs = pairs, pairs.T.tocsr()


def conv_average(axes: list[ConvAverage]) -> CovarianceMap:
    """A convolution, one axis of the grid after another."""

    def apply(covariance: Tensor, transpose: bool) -> Tensor:
        grid = [axis_map.new if transpose else axis_map.old for axis_map in axes]
        groups, inputs = len(covariance), covariance.shape[1] // prod(grid)
        covariance = covariance.reshape(groups, inputs, *grid, inputs, *grid)
        for axis, axis_map in enumerate(axes):
            size = axis_map.old if transpose else axis_map.new
            if size == axis_map.new == axis_map.old == 1 and not axis_map.padded:
                continue
            pair = (2 + axis, 3 + len(grid) + axis)
            front = covariance.movedim(pair, (0, 1))
            product = torch.from_numpy(axis_map.pairs[transpose] @ front.reshape(len(front) ** 2, -1).numpy())
            covariance = product.view(size, size, *front.shape[2:]).movedim((0, 1), pair)
        points = prod(covariance.shape[1 : 2 + len(grid)])
        return covariance.reshape(groups, points, points)

    return apply


def scaled_both(weights: Tensor) -> CovarianceMap:
    """K[s, t] → w[s]·K[s, t]·w[t], without keeping a matrix."""
    return lambda covariance, _: (covariance * weights.unsqueeze(-1)).mul_(weights.unsqueeze(-2))


def scaled_diagonal(factor: Tensor | float) -> CovarianceMap:
    """Multiplies the variances, and leaves the covariances."""

    def apply(covariance: Tensor, _: bool) -> Tensor:
        covariance = covariance.clone()
        covariance.diagonal(dim1=-2, dim2=-1).mul_(factor)
        return covariance

    return apply


def mix_groups(matrix: Tensor) -> CovarianceMap:
    """Each new channel group is a mixture of the old ones. `matrix` is (new, old)."""
    return lambda covariance, transpose: torch.tensordot(matrix.T if transpose else matrix, covariance, 1)

"""What convolutions, padding and pooling do to the positions of a grid, as stencils."""

from math import prod

import numpy as np
import torch
from torch import Tensor

from skipscope.graph import Node
from skipscope.graph.rerun import rerun
from skipscope.kernels.fused.expressions import NotFusedError, Op, Stencil
from skipscope.theory.rules.convolution import conv_geometry

_MOST_POOLED_POSITIONS = 4096  # pooling takes a matrix over all pairs of positions


def convolution_stencils(node: Node) -> list[Stencil]:
    """A convolution, one axis at a time."""
    grid, stencils = node.inputs[0].shape[2:], []
    for axis, (size, stride, padding, dilation) in enumerate(conv_geometry(node)):
        old, new = grid[axis], node.outputs[0].shape[2 + axis]
        if (size, stride, padding) == (1, 1, 0):
            continue
        sources = np.arange(new) * stride - padding + dilation * np.arange(size)[:, None]
        padded = np.pad(np.arange(prod(grid)).reshape(grid), (0, 1), constant_values=-1)
        padded = padded[tuple(slice(None if each == axis else -1) for each in range(len(grid)))]
        index = np.stack([padded.take(offset.clip(-1, old), axis).ravel() for offset in sources])
        stencils.append(Stencil.of(prod(grid), index, len(index) ** -0.5))
        grid = (*grid[:axis], new, *grid[axis + 1 :])
    return stencils


def average_stencil(positions: int) -> Stencil:
    """For a dense layer after a flattened grid: the mean over pairs of equal positions."""
    return Stencil.of(positions, np.arange(positions)[:, None], positions**-0.5)


def moving_stencil(node: Node) -> tuple[Op, Stencil]:
    """Padding or slicing, read off by running it on the positions' numbers."""
    grid = node.inputs[0].shape[2:]
    numbers = torch.arange(1.0, prod(grid) + 1, dtype=torch.float64).view(1, 1, *grid)
    return Op.CONV, Stencil.of(prod(grid), _on_one_channel(node, numbers).long().numpy() - 1)


def pooling_stencil(node: Node) -> tuple[Op, Stencil]:
    """A linear map of positions, read off by running it on the indicator of each."""
    grid = node.inputs[0].shape[2:]
    if prod(grid) > _MOST_POOLED_POSITIONS:
        raise NotFusedError("there are too many pairs of positions")
    matrix = _on_one_channel(node, torch.eye(prod(grid), dtype=torch.float64).view(-1, 1, *grid))
    offsets = int(matrix.count_nonzero(0).max())
    index = matrix.abs().topk(offsets, 0).indices
    stencil = Stencil(prod(grid), index.numpy(), matrix.gather(0, index).numpy())
    return Op.POOL if offsets > 1 else Op.CONV, stencil


def _on_one_channel(node: Node, images: Tensor) -> Tensor:
    result = rerun(node, lambda _: images)[0]
    if result.shape != (len(images), 1, *node.outputs[0].shape[2:]):
        raise NotFusedError("it does more than move positions")
    return result.reshape(len(images), -1)

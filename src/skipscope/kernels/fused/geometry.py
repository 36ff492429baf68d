"""What convolutions, padding and pooling do to the places of a grid, as stencils."""

from math import prod

import numpy as np
import torch
from torch import Tensor

from skipscope.graph import Node
from skipscope.graph.rerun import rerun
from skipscope.kernels.fused.forms import NotFusedError, Op, Stencil
from skipscope.theory.rules.convolution import each_axis

_MOST_POOLED_PLACES = 4096


def filter_stencils(node: Node) -> list[Stencil]:
    """A convolution, one axis at a time."""
    grid, sizes = node.inputs[0].shape[2:], node.arg(1, "weight").shape[2:]
    strides, dilations = (
        each_axis(node.arg(*each, 1), len(grid)) for each in ((3, "stride"), (5, "dilation"))
    )
    padding = node.arg(4, "padding", 0)
    if isinstance(padding, str):
        padding = [
            (padding == "same") * step * (size - 1) // 2 for size, step in zip(sizes, dilations, strict=True)
        ]
    stencils = []
    for axis, before in enumerate(each_axis(padding, len(grid))):
        old, new = grid[axis], node.outputs[0].shape[2 + axis]
        if (sizes[axis], strides[axis], before) == (1, 1, 0):
            continue
        sources = np.arange(new) * strides[axis] - before + dilations[axis] * np.arange(sizes[axis])[:, None]
        padded = np.pad(np.arange(prod(grid)).reshape(grid), (0, 1), constant_values=-1)
        padded = padded[tuple(slice(None if each == axis else -1) for each in range(len(grid)))]
        index = np.stack([padded.take(tap.clip(-1, old), axis).ravel() for tap in sources])
        stencils.append(Stencil.of(prod(grid), index, len(index) ** -0.5))
        grid = (*grid[:axis], new, *grid[axis + 1 :])
    return stencils


def average_stencil(places: int) -> Stencil:
    """What weights see of a flattened grid: the mean over pairs of equal places."""
    return Stencil.of(places, np.arange(places)[:, None], places**-0.5)


def moving_stencil(node: Node) -> tuple[Op, Stencil]:
    """Padding or slicing, read off by running it on the places' numbers."""
    grid = node.inputs[0].shape[2:]
    numbers = torch.arange(1.0, prod(grid) + 1, dtype=torch.float64).view(1, 1, *grid)
    return Op.TAPS, Stencil.of(prod(grid), _on_one_channel(node, numbers).long().numpy() - 1)


def pooling_stencil(node: Node) -> tuple[Op, Stencil]:
    """A linear map of places, read off by running it on the indicator of each."""
    grid = node.inputs[0].shape[2:]
    if prod(grid) > _MOST_POOLED_PLACES:
        raise NotFusedError("there are too many pairs of places")
    matrix = _on_one_channel(node, torch.eye(prod(grid), dtype=torch.float64).view(-1, 1, *grid))
    taps = int(matrix.count_nonzero(0).max())
    index = matrix.abs().topk(taps, 0).indices
    return Op.POOL if taps > 1 else Op.TAPS, Stencil(
        prod(grid), index.numpy(), matrix.gather(0, index).numpy()
    )


def _on_one_channel(node: Node, images: Tensor) -> Tensor:
    result = rerun(node, lambda _: images)[0]
    if result.shape != (len(images), 1, *node.outputs[0].shape[2:]):
        raise NotFusedError("it does more than move places")
    return result.reshape(len(images), -1)

"""Closes gates and shrinks residual branches, so that a stack of blocks starts close to the identity."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from skipscope.graph import Value
from skipscope.graph.elementwise import Function
from skipscope.graph.merges import Merge
from skipscope.initialisation.operating_point import NORMAL, OperatingPoint

BRANCH_VARIANCE = 0.25
"""The variance that all branches together add to a signal of variance 1."""
_GATE_LEAK = 0.5  # the fraction of the signal that all gates together replace
_GATE_STD = 0.5  # small beside a closed gate's bias, so that it is closed for every input
# The candidates that are searched, and a grid of skips and branch outputs on which each is tried.
_BIASES = torch.tensor(
    sorted((each / 4 for each in range(-64, 65)), key=abs), dtype=torch.float64, device="cpu"
)
_STDS = 2 ** -(torch.arange(64, dtype=torch.float64, device="cpu") / 4)
_SKIP, _NOISE = torch.cartesian_prod(NORMAL[4::8] / 2 - NORMAL[4::8].flip(0) / 2, NORMAL[4::8]).T
_NOISE = _NOISE - _NOISE.mean()


def branch_targets(merge: Merge, paths: Mapping[Value, Function], count: int) -> dict[Value, OperatingPoint]:
    """The target of the last layer of each branch, in a network with `count` such merges.

    `paths` holds what lies between each of those layers and the merge. A branch is a gate if a constant
    other than 0 brings the merge much closer to the identity; either convention shows itself in the sign.
    """
    means = dict.fromkeys(paths, 0.0)

    def result(branch: Value, values: Tensor) -> Tensor:
        held = {each: _SKIP.new_tensor([mean]) for each, mean in means.items()} | {branch: values}
        return merge(_SKIP, {each: paths[each](value) for each, value in held.items()})

    for branch in paths:
        errors = (result(branch, _BIASES[:, None]) - _SKIP).square().mean(1).sqrt().nan_to_num(torch.inf)
        if errors.min() < errors[0] / 2:
            enough = max(_GATE_LEAK / (count + 1), errors.min().item())
            means[branch] = _BIASES[errors <= enough][0].item()

    points = {}
    for branch, mean in means.items():
        change = result(branch, mean + _STDS[:, None] * _NOISE)
        change -= result(branch, _SKIP.new_tensor([mean]))
        # Over the stack, the variances of the changes add up, and so do their means.
        added = count * change.var(1) + (count * change.mean(1)).square()
        std = max(_STDS[added <= BRANCH_VARIANCE].tolist(), default=_STDS[-1].item())
        points[branch] = OperatingPoint(mean, min(std, _GATE_STD) if mean else std)
    return points

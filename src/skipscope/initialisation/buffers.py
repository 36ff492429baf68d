"""Brings the buffers that describe weights or signals up to date, so that eval mode works at once."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from torch import Tensor, nn

from skipscope._utils.global_state import reseed
from skipscope.capture import Batch, preserved, record
from skipscope.graph import Node, Value
from skipscope.graph.layers import norm

_FEW_SAMPLES = 16
"""The variance of so many numbers says as much of a channel as the mean over all channels does."""


def refresh_running_statistics(
    model: nn.Module, batch: Batch, nodes: Iterable[Node], changed: Collection[int], seed: int
) -> list[Tensor]:
    """Set those of each norm that is in train mode, and comes after a parameter with an id in `changed`.

    A pass adds a known share of the batch's statistics to zeros. Returns the buffers that were set.
    """
    shares: dict[Tensor, float] = {}
    counts: dict[Tensor, int] = {}
    for node in _nodes_after(nodes, changed):
        if (layer := norm(node)) and layer.running_mean and layer.running_var and momentum(node):
            mean, var = layer.running_mean.tensor, layer.running_var.tensor
            assert mean is not None and var is not None
            for buffer in (mean, var):
                shares[buffer] = 1 - (1 - shares.get(buffer, 0)) * (1 - momentum(node))
            inputs, _, *positions = layer.input.shape
            counts[var] = math.prod(positions) * (inputs if layer.batch_statistics else 1)
    if shares:
        for buffer in shares:
            buffer.data.zero_()
        with preserved(model, batch.objects, changing=shares):
            reseed(seed)
            record(model, batch)
        for buffer, share in shares.items():
            buffer.data.div_(share)
        for var, count in counts.items():
            # Over many layers, the noise of a small batch's variances would compound. So would the difference
            # between the unbiased variance that is stored and the biased one by which train mode divides.
            noise = 1 / (1 + (count / _FEW_SAMPLES) ** 2)
            var.data.lerp_(var.data.mean(), noise).mul_(1 - 1 / count)
    return list(shares)


def momentum(norm_node: Node) -> float:
    """The share of the running statistics that this call replaces. It is 0 in eval mode."""
    is_updating = norm_node.arg(5, "training" if norm_node.op == "batch_norm" else "use_input_stats")
    return norm_node.arg(6, "momentum", 0.1) if is_updating else 0.0


def refresh_singular_vectors(model: nn.Module, batch: Batch, changed: Collection[int]) -> list[Tensor]:
    """Let each spectral normalisation of a parameter with an id in `changed` take a step of its iteration.

    One is enough for an orthogonal weight. Returns the buffers that were set.
    """
    owners = [each for each in model.modules() if any(id(own) in changed for own in each.parameters(False))]
    buffers = [each for owner in owners for each in owner.buffers() if each.ndim == 1]
    if buffers:
        with preserved(model, batch.objects, changing=buffers):
            for owner in owners:
                owner.train()
            record(model, batch)
    return buffers


def _nodes_after(nodes: Iterable[Node], changed: Collection[int]) -> list[Node]:
    """Those whose first input depends on a changed parameter."""
    affected: set[Value] = set()
    found = []
    for node in nodes:
        if node.inputs and node.inputs[0] in affected:
            found.append(node)
        if any(value in affected or id(value.tensor) in changed for value in node.inputs):
            affected.update(node.outputs)
    return found

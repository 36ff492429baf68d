"""The general path: the rules of `predict`, on all pairs of one small batch."""

from math import inf, log, sqrt
from typing import Literal

import torch
from torch import Tensor

from skipscope._utils.global_state import on_cpu
from skipscope.capture import Batch
from skipscope.errors import UnsupportedError
from skipscope.graph import Graph, Node
from skipscope.kernels.recording import Recording
from skipscope.theory import Signal
from skipscope.theory.attention_scores import AttentionScores
from skipscope.theory.context import MOST_CHANNEL_GROUPS, Context
from skipscope.theory.propagate import propagate
from skipscope.theory.state import ZERO_BELOW

Tangents = Literal["none", "standard", "ntk"]
"""No NTK, or the NTK in one of its parameterizations."""

_ALL_POSITIONS = 1 << 40  # so that no grid is coarsened
_TOLERANCE, _MOST_TERMS = 1e-10, 1000  # of an activation's Hermite series
_WORKING_MATRICES = 20  # the budget for the rules' temporary matrices
_LEAST_DECADES, _MOST_DECADES = -300, 308  # what float64 holds, with room for the smaller entries


def by_rules(recording: Recording, batch: Batch, tangents: Tangents) -> Tensor:
    """The kernel of all pairs of `batch`, which holds no more inputs than were recorded."""
    recording.load(batch)
    with on_cpu():
        return _loaded_kernel(recording, batch, tangents)


def _loaded_kernel(recording: Recording, batch: Batch, tangents: Tangents) -> Tensor:
    points = batch.count * recording.positions
    context = Context(
        inputs=batch.count,
        positions=_ALL_POSITIONS,
        tangents=tangents,
        reference=recording.reference or None,
        tolerance=_TOLERANCE,
        effort=_MOST_TERMS * points * (points + 30 * sqrt(_MOST_TERMS)),
    )
    with torch.no_grad():
        for result in propagate(recording.graph, context):
            if isinstance(result.output, AttentionScores) or result.node.op == "scaled_dot_product_attention":
                raise UnsupportedError(
                    f"The rule for attention, in {result.node.module or 'the model'}, is an estimate from "
                    "samples, and too rough for a kernel. Use skipscope.empirical_ntk."
                )
    output = result.output
    assert isinstance(output, Signal) and not context.coarsened
    state = output.pooled()
    if tangents == "none":
        matrix, log_factor = state.second_moments(), 2 * state.log_scale
    else:
        nothing = torch.zeros(state.shape, dtype=torch.float64), -inf
        matrix, log_factor = (state.tangent and state.tangent.value) or nothing
    positions = output.layout.positions
    same_position = matrix[0].reshape(batch.count, positions, batch.count, positions).diagonal(dim1=1, dim2=3)
    return _unscaled(same_position @ output.layout.position_fractions, log_factor)


def bytes_per_pair(graph: Graph, tangents: Tangents) -> int:
    weighted = [node for node in graph.nodes if node.outputs[0].weighted]
    splits = any(node.op in ("cat", "chunk", "split", "glu") for node in weighted)
    groups = MOST_CHANNEL_GROUPS if splits else 1
    return 8 * groups * (_WORKING_MATRICES + _most_live(weighted)) * (2 if tangents == "none" else 3) // 2


def _most_live(nodes: list[Node]) -> int:
    live = most = 0
    for node in nodes:
        live += sum(bool(value.users) for value in node.outputs)
        most = max(most, live)
        live -= sum(value.weighted and value.users[-1] is node for value in set(node.inputs))
    return most


def _unscaled(matrix: Tensor, log_factor: float) -> Tensor:
    size = matrix.abs().max().item()
    if size == 0:
        return matrix
    decades = (log(size) + log_factor) / log(10)
    if not _LEAST_DECADES < decades < _MOST_DECADES and decades > ZERO_BELOW:
        raise UnsupportedError(
            f"The kernel's entries are near 1e{decades:.0f}, outside the range of float64. "
            "Rescale the weights, as skipscope.repair does, or end the network with a LayerNorm."
        )
    return matrix / size * 10**decades

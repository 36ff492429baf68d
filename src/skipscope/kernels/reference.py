"""The plain path: the rules of `predict`, on all pairs of one small batch."""

from math import inf, isqrt, log, sqrt
from typing import Literal

import torch
from torch import Tensor

from skipscope.capture import Batch
from skipscope.errors import UnsupportedError
from skipscope.graph import Graph, Node
from skipscope.kernels.recording import Recording
from skipscope.theory import Signal
from skipscope.theory.plan import Plan
from skipscope.theory.propagate import propagate
from skipscope.theory.scores import Scores

Tangents = Literal["none", "standard", "ntk"]
"""No NTK, or the NTK in one of its parameterizations."""

_ALL_PLACES = 1 << 40
_TOLERANCE = 1e-10
_MOST_TERMS = 1000
_WORKING_MATRICES = 20


def by_rules(recording: Recording, batch: Batch, tangents: Tangents) -> Tensor:
    """The kernel of all pairs of `batch`, which holds no more inputs than were recorded."""
    recording.load(batch)
    sites = batch.count * recording.places
    plan = Plan(
        inputs=batch.count,
        places=_ALL_PLACES,
        tangents=tangents,
        reference=recording.reference or None,
        tolerance=_TOLERANCE,
        effort=_MOST_TERMS * sites * (sites + 30 * sqrt(_MOST_TERMS)),
    )
    with torch.no_grad():
        for step in propagate(recording.graph, plan):
            if isinstance(step.state, Scores) or step.node.op == "scaled_dot_product_attention":
                raise UnsupportedError(
                    f"The rule for attention, in {step.node.module or 'the model'}, is an estimate from "
                    "samples, and too rough for a kernel. Use skipscope.empirical_ntk."
                )
    output = step.state
    assert isinstance(output, Signal) and not plan.coarsened
    field = output.pooled()
    if tangents == "none":
        matrix, log_factor = field.second_moments(), 2 * field.log_scale
    else:
        nothing = torch.zeros(field.shape, dtype=torch.float64), -inf
        matrix, log_factor = (field.tangent and field.tangent.value) or nothing
    places = output.layout.places
    same_place = matrix[0].reshape(batch.count, places, batch.count, places).diagonal(dim1=1, dim2=3)
    return _unscaled(same_place @ output.layout.place_shares, log_factor)


def most_sites(graph: Graph, tangents: Tangents, memory: int) -> int:
    """How many inputs times places the rules can follow in `memory` bytes."""
    return isqrt(memory // bytes_per_pair(graph, tangents))


def bytes_per_pair(graph: Graph, tangents: Tangents) -> int:
    weighted = [node for node in graph.nodes if node.outputs[0].weighted]
    kinds = 3 if any(node.op in ("cat", "chunk", "split", "glu") for node in weighted) else 1
    return 8 * kinds * (_WORKING_MATRICES + _most_live(weighted)) * (2 if tangents == "none" else 3) // 2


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
    if not -300 < decades < 308 and decades > -1e6:  # lower still stands for a true zero
        raise UnsupportedError(
            f"The kernel's entries are near 1e{decades:.0f}, outside the range of float64. "
            "Rescale the weights, as skipscope.repair does, or end the network with a LayerNorm."
        )
    return matrix / size * 10**decades

"""What the theory says of dead and saturated units, gates and tokens, which `measure` reads from numbers."""

import math
from typing import Any

import torch
from torch import Tensor

from skipscope.graph import Node
from skipscope.graph.layers import channel_axis
from skipscope.graph.topology import is_gate
from skipscope.measurement.units import describe_units, has_units
from skipscope.theory import row_statistics
from skipscope.theory.gaussian.quadrature import fixed_normal
from skipscope.theory.propagate import NodeResult
from skipscope.theory.signal import Signal
from skipscope.theory.state import GaussianState, by_input

_UNITS, _POINTS = 256, 64
"""The size of the sample that stands for a layer."""


class PredictedUnits:
    """An observer of a prediction."""

    def __init__(self) -> None:
        self.fields: dict[Node, dict[str, Any]] = {}

    def __call__(self, result: NodeResult) -> None:
        node, signal = result.node, result.output
        if not isinstance(signal, Signal):
            return
        fields = self.fields[node] = {}
        if has_units(node) and isinstance(argument := result.call.operands.get(node.inputs[0]), Signal):
            root, function = signal.chain
            if root is argument.chain[0]:
                fields |= describe_units(node, function(_sample(root.pooled())), 1)
            if "gate" in fields and not is_gate(node):
                del fields["gate"]
        is_sequence = len(signal.shape) == 3 and signal.layout.unit_axes == (2,)
        if is_sequence and node.trunk and signal.layout.positions > 1 and channel_axis(node) != 1:
            fields["token_angle"] = _token_angle(signal.pooled().uncentred(), signal.layout.positions)


def _sample(state: GaussianState) -> Tensor:
    """(points, units). Each unit has a part that all points share, and a part for each point."""
    var, own = float(state.var.mean()), float(state.variogram.mean())
    noise = fixed_normal(_POINTS + 1, _UNITS)
    shared = float(state.mean.mean()) + math.sqrt(max(var - own, 0)) * noise[0]
    return (shared + math.sqrt(max(own, 0)) * noise[1:]) * state.scale


def _token_angle(state: GaussianState, positions: int) -> float:
    """The mean over the inputs."""
    variograms = by_input(state.variogram, positions)[0].diagonal(dim1=0, dim2=2).movedim(-1, 0)
    angles = (
        row_statistics.angles_from_variogram(power.numpy(), variogram.numpy())
        for power, variogram in zip(state.var.view(-1, positions), variograms, strict=True)
    )
    return float(torch.tensor([row_statistics.mean_and_std(each)[0] for each in angles], device="cpu").mean())

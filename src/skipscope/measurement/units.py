"""Dead units, saturated units and gates."""

import torch
from torch import Tensor

from skipscope.graph import Node
from skipscope.measurement.statistics import other_axes

UNIT_FIELDS = {"dead", "saturated", "gate"}

_RELUS = {
    "relu",
    "relu6",
    "leaky_relu",
    "prelu",
    "elu",
    "selu",
    "celu",
    "gelu",
    "silu",
    "mish",
    "hardswish",
}
"""Positive exactly where their input is."""

_GATES = {"sigmoid", "hardsigmoid"}

_FLAT_ENDS = {
    "tanh": (-0.99, 0.99),
    "sigmoid": (0.005, 0.995),
    "erf": (-0.995, 0.995),
    "softsign": (-0.86, 0.86),
    "hardsigmoid": (0.0, 1.0),
    "relu6": (-1.0, 6.0),
}
"""The outputs beyond which the slope is under 2% of its greatest. A ReLU's zero counts as dead."""


def has_units(node: Node) -> bool:
    """Whether `describe_units` may have something to say."""
    return node.op in {*_RELUS, *_FLAT_ENDS, "hardtanh", "clamp", "clamp_min"}


def describe_units(node: Node, signal: Tensor, channel_axis: int | None) -> dict[str, float]:
    """How an activation's units are doing, from its output, shaped (inputs, ...)."""
    op, ends = node.op, _FLAT_ENDS.get(node.op)
    if op == "hardtanh":
        low, high = node.arg(1, "min_val", -1.0), node.arg(2, "max_val", 1.0)
        op, ends = ("relu", (-1.0, high)) if low == 0 else (op, (low, high))
    elif op in ("clamp", "clamp_min") and node.arg(1, "min") == 0:
        op = "relu"
    fields = {}
    if op in _RELUS:
        fields["dead"] = _fraction(signal.amax(other_axes(signal, channel_axis)) <= 0)
    if ends:
        fields["saturated"] = _fraction(signal <= ends[0]) + _fraction(signal >= ends[1])
    if op in _GATES:
        fields["gate"] = float(signal.mean(dtype=torch.promote_types(signal.dtype, torch.float32)))
    return fields


def _fraction(flags: Tensor) -> float:
    return int(flags.count_nonzero()) / flags.numel()

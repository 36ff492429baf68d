"""Keeps the one thing that a network can learn while its signal dies on the way: its mean output."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from skipscope.capture import Batch
from skipscope.measurement.angles import root_mean_square as rms
from skipscope.repairing.fresh_layers import Freshness
from skipscope.repairing.initialise import Actions, log_action, run_with_callback, tied_head
from skipscope.repairing.plan import RepairPlan
from skipscope.repairing.writable_layers import WritableLayer

_FAINT_OUTPUT = 1e-3
_FEW_BITS = 10


def outputs_to_keep(
    model: nn.Module, batch: Batch, plan: RepairPlan, fresh: Freshness, seed: int
) -> dict[WritableLayer, Tensor]:
    """The mean output of each head that may have learned it, and whose outputs vary little about it."""
    means: dict[WritableLayer, Tensor] = {}

    def measure(head: WritableLayer, output: Tensor) -> None:
        samples = output.movedim(head.axis, -1).reshape(-1, head.width).cpu().double()
        bias = head.bias.tensor.flatten().cpu() if head.bias else samples.new_zeros(())
        # A head that reads zeros trains its bias alone, which may be a single number, or missing.
        bits = sum(fresh.bits.get(id(each), 0) for each in head.bias.parameters) if head.bias else 0
        may_hide_training = rms(samples - bias) < _FAINT_OUTPUT and bits < _FEW_BITS
        if (may_hide_training or not fresh.is_certain) and rms(samples - samples.mean(0)) < 1:
            means[head] = samples.mean(0)

    heads = [
        layer
        for layer, each in plan.layers.items()
        if each.head and not each.target.point.mean and layer is not tied_head(plan)
        if layer.weight and layer.weight.scalable and len(layer.weight.parameters) == 1
    ]
    run_with_callback(model, batch, heads, measure, seed)
    return means


def keep_outputs(means: dict[WritableLayer, Tensor]) -> Actions:
    """Have each head return its old mean for all inputs, so that the loss starts where it was."""
    actions: Actions = {}
    reason = "the head: its mean output may have been learned, so the loss starts where it was"
    for head, mean in means.items():
        for weight, value, action in ((head.weight, 0, "zero"), (head.bias, mean, "the old mean output")):
            if weight:
                weight.tensor.copy_(torch.as_tensor(value))
                weight.store()
                log_action(actions, weight, action, reason)
    return actions

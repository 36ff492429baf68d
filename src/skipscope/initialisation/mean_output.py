"""Keeps the one thing that a network can learn while its signal dies on the way: its mean output."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from skipscope.capture import Batch
from skipscope.initialisation.fresh_layers import Freshness
from skipscope.initialisation.initialise import Actions, log_action, run_with_callback, tied_head
from skipscope.initialisation.plan import RepairPlan
from skipscope.initialisation.writable_layers import WritableLayer
from skipscope.measurement.angles import root_mean_square as rms

_FAINT_OUTPUT = 1e-3
_FEW_BITS = 10
_SAMPLE = 2**22

Outputs = dict[WritableLayer, Tensor]


def head_outputs(model: nn.Module, batch: Batch, plan: RepairPlan, seed: int) -> Outputs:
    """A sample of what each head returns, as [samples, width]."""
    outputs: Outputs = {}

    def measure(head: WritableLayer, output: Tensor) -> None:
        samples = output.movedim(head.axis, -1).reshape(-1, head.width)
        outputs[head] = samples[:: 1 + samples.numel() // _SAMPLE].to("cpu", torch.float64, copy=True)

    run_with_callback(
        model, batch, [layer for layer, each in plan.layers.items() if each.head], measure, seed
    )
    return outputs


def are_unchanged(old: Outputs, new: Outputs) -> bool:
    """Outputs that have overflowed are not worth keeping."""
    finite = [head for head, samples in old.items() if samples.isfinite().all()]
    return bool(old) and all(rms(new[head] - old[head]) < _FAINT_OUTPUT for head in finite)


def means_to_keep(outputs: Outputs, plan: RepairPlan, fresh: Freshness) -> Outputs:
    """The mean output of each head that may have learned it, and whose outputs vary little about it."""
    means: Outputs = {}
    for head, samples in outputs.items():
        can_be_zero = head.weight and head.weight.scalable and len(head.weight.parameters) == 1
        if not can_be_zero or plan.layers[head].target.point.mean or head is tied_head(plan):
            continue
        bias = head.bias.tensor.flatten().cpu() if head.bias else samples.new_zeros(())
        # A head that reads zeros trains its bias alone, which may be a single number, or missing.
        bits = sum(fresh.bits.get(id(each), 0) for each in head.bias.parameters) if head.bias else 0
        may_hide_training = rms(samples - bias) < _FAINT_OUTPUT and bits < _FEW_BITS
        if (may_hide_training or not fresh.is_certain) and rms(samples - samples.mean(0)) < 1:
            means[head] = samples.mean(0)
    return means


def keep_means(means: Outputs) -> Actions:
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

"""Carries out a plan: initialises the weights, then sets their scales and biases on real inputs."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from skipscope._utils.global_state import reseed
from skipscope.capture import Batch, preserved, record
from skipscope.graph import Value
from skipscope.initialisation.buffers import refresh_running_statistics, refresh_singular_vectors
from skipscope.initialisation.operating_point import HEAD_STD, STEM_STD
from skipscope.initialisation.orthogonal_init import OrthogonalInit
from skipscope.initialisation.plan import LayerPlan, RepairPlan, Target
from skipscope.initialisation.writable_layers import WritableLayer
from skipscope.initialisation.writable_weights import WritableWeight
from skipscope.measurement.angles import root_mean_square as rms

Actions = dict[int, tuple[str, str]]
"""By the id of each parameter or buffer that was set: what was done to it, and why."""
_FOR_EVAL_MODE = "eval mode then gives what train mode does"


def initialise(model: nn.Module, batch: Batch, plan: RepairPlan, seed: int) -> Actions:
    """Give new values to every weight in the plan."""
    init = OrthogonalInit(plan, torch.Generator().manual_seed(seed))
    actions: Actions = {}
    uses = _uses(plan)
    for *_, layer in uses:
        layer_plan = plan.layers[layer]
        reason = "; ".join(dict.fromkeys(target.reason for target in (layer_plan.target, *layer_plan.parts)))
        if layer.weight:
            log_action(actions, layer.weight, _initialise_weight(layer, plan, init), reason)
        if layer.bias:
            layer.bias.tensor.zero_()
            layer.bias.store()
            means = dict.fromkeys(
                f"{target.point.mean:g}" for target in (layer_plan.target, *layer_plan.parts)
            )
            log_action(actions, layer.bias, f"set for an output mean of {' and '.join(means)}", reason)
    for recurrence in plan.recurrences:
        for weight, action in recurrence.initialise(init.orthogonal):
            log_action(
                actions, weight, action, "each recurrent layer passes on about as much signal as it gets"
            )
    limit = _embedding_std(plan)
    for offset in {offset.weight.identity: offset for offset in plan.offsets}.values():
        if rms(offset.added) > 2 * limit:
            offset.weight.tensor.mul_(limit / rms(offset.weight.tensor))
            offset.weight.store()
            reason = "it is added to every input alike, and would drown the signal"
            log_action(actions, offset.weight, f"scaled to a size of {limit:.2g}", reason)
    unscalable = [layer.weight for layer in plan.layers if layer.weight and not layer.weight.scalable]
    normalised = {id(each) for weight in unscalable for each in weight.parameters}
    for buffer in refresh_singular_vectors(model, batch, normalised):
        actions[id(buffer)] = "set to a singular vector of the new weight", _FOR_EVAL_MODE

    def calibrate(layer: WritableLayer, output: Tensor) -> None:
        if layer.kind != "embedding":
            _calibrate(layer, plan.layers[layer], output)

    run_with_callback(model, batch, [layer for layers in uses for layer in layers], calibrate, seed)
    if any(len(layers) > 1 for layers in uses):  # setting a second use has changed the first
        run_with_callback(model, batch, [layers[0] for layers in uses if len(layers) == 1], calibrate, seed)
    for buffer in refresh_running_statistics(model, batch, plan.nodes, set(actions), seed):
        actions[id(buffer)] = "set to the batch's statistics", _FOR_EVAL_MODE
    return actions


def rescale_head(model: nn.Module, batch: Batch, plan: RepairPlan, seed: int) -> Actions:
    """Shrink the head, and keep its directions and all other weights.

    A head that is also an embedding is left, since shrinking it would let the positions drown the tokens.
    """
    actions: Actions = {}
    if tied_head(plan):
        return actions

    def shrink(layer: WritableLayer, output: Tensor) -> None:
        factor = HEAD_STD / max(rms(output), HEAD_STD)
        for weight in filter(None, (layer.weight, layer.bias)):
            weight.tensor.mul_(factor)
            weight.store()
            log_action(actions, weight, f"multiplied by {factor:.2g}", plan.layers[layer].target.reason)

    heads = [layer for layer, each in plan.layers.items() if each.head]
    run_with_callback(model, batch, heads, shrink, seed)
    return actions


def log_action(actions: Actions, weight: WritableWeight, action: str, reason: str) -> None:
    actions.update(dict.fromkeys(map(id, weight.parameters), (action, reason)))


def _uses(plan: RepairPlan) -> list[list[WritableLayer]]:
    """For each weight, the calls that decide it.

    That is its first call. Where a layer is applied again and again it is also the second, which reads the
    layer's own output as all later ones do.
    """
    calls: dict[object, list[WritableLayer]] = {}
    for layer in plan.layers:
        if owned := layer.weight or layer.bias:
            calls.setdefault(owned.identity, []).append(layer)
    return [
        layers[: 2 if len(layers) > 2 and layers[0].kind == layers[-1].kind else 1]
        for layers in calls.values()
    ]


def _slices(layer: WritableLayer, layer_plan: LayerPlan) -> list[tuple[Target, Tensor | slice]]:
    """Each of a layer's targets, with the channels that it governs."""
    if not layer_plan.parts or layer.kind != "linear":
        return [(layer_plan.target, slice(None))]
    rest = torch.ones(layer.width, dtype=torch.bool)
    slices: list[tuple[Target, Tensor | slice]] = []
    for target in layer_plan.parts:
        assert target.channels is not None
        rest[target.channels] = False
        slices.append((target, target.channels))
    return [*slices, (layer_plan.target, rest.nonzero().flatten())] if rest.any() else slices


def _initialise_weight(layer: WritableLayer, plan: RepairPlan, init: OrthogonalInit) -> str:
    """Set a weight's direction, and say how."""
    assert layer.weight
    layer_plan, tensor = plan.layers[layer], layer.weight.tensor
    if layer.kind == "norm":
        tensor.fill_(1)
        action = "constant"
    elif layer.kind == "embedding":
        std = _embedding_std(plan)
        tensor.copy_(std * torch.randn(tensor.shape, generator=init.generator))
        if (padding := layer.node.arg(2, "padding_idx")) is not None:
            tensor[padding] = 0
        layer.weight.store()
        return f"normal, standard deviation {std:.2g}"
    else:
        for target, channels in _slices(layer, layer_plan):
            width = layer.width if isinstance(channels, slice) else len(channels)
            layer.filters[channels] = layer_plan.enlargement * init.filters(layer, target, width).to(tensor)
        mirrored = layer_plan.target.point.mirrored or layer_plan.reads_pairs
        action = "mirrored orthogonal" if mirrored else "orthogonal"
    layer.weight.store()
    stds = dict.fromkeys(f"{target.point.std:.2g}" for target in (layer_plan.target, *layer_plan.parts))
    return f"{action}, for an output standard deviation of {' and '.join(stds)}"


def tied_head(plan: RepairPlan) -> WritableLayer | None:
    tables = {layer.weight.identity for layer in plan.layers if layer.kind == "embedding" and layer.weight}
    heads = (layer for layer, layer_plan in plan.layers.items() if layer_plan.head)
    return next((layer for layer in heads if layer.weight and layer.weight.identity in tables), None)


def _embedding_std(plan: RepairPlan) -> float:
    """The size of all embeddings. A table that is also the head has to be small, and none may drown it."""
    head = tied_head(plan)
    return HEAD_STD / math.sqrt(head.in_width) if head else STEM_STD


def _calibrate(layer: WritableLayer, layer_plan: LayerPlan, output: Tensor) -> None:
    """Scale and shift a layer to meet its targets, and make `output` what the layer now returns."""
    features = output.movedim(layer.axis, -1)
    for target, channels in _slices(layer, layer_plan):
        part = features[..., channels]
        if layer.bias:
            bias = layer.bias.tensor
            part = part - (bias.mean() if layer.kind == "norm" else bias.view(-1)[channels]).to(part)
        samples = part.reshape(-1, part.shape[-1]).float()
        centred = layer.bias and layer.kind == "linear"
        offset = _significant_mean(samples) if centred else samples.new_zeros(())
        size = rms(samples - offset)
        gain = 1.0
        if layer.weight and layer.weight.scalable and 0 < size < math.inf:
            gain = target.point.std / size
            if layer.kind == "norm":
                gain = float(f"{gain:.2g}")  # so that a gain of 1 stays 1, whatever the eps
            layer.filters[channels] *= gain
            layer.weight.store()
        shift = (target.point.mean - gain * offset if layer.bias else offset).to(output)
        if layer.bias:
            layer.bias.tensor.view(-1)[channels] = shift.to(layer.bias.tensor)
            layer.bias.store()
        features[..., channels] = part * gain + shift


def _significant_mean(samples: Tensor) -> Tensor:
    """The mean of each channel, or zeros if sampling noise in so small a batch explains it."""
    mean = samples.mean(0)
    return mean if rms(mean) ** 2 * len(samples) > 2 * rms(samples - mean) ** 2 else torch.zeros_like(mean)


def run_with_callback(
    model: nn.Module,
    batch: Batch,
    layers: list[WritableLayer],
    visit: Callable[[WritableLayer, Tensor], None],
    seed: int,
) -> None:
    """Run the model, and call `visit` on each layer's output before anything else reads it."""
    waiting = {layer.node.key: layer for layer in layers}

    def observe(value: Value, tensor: Tensor) -> None:
        if value.node and (layer := waiting.get(value.node.key)):
            visit(layer, tensor.data)

    weights = [each for layer in layers if layer.kind != "embedding" for each in (layer.weight, layer.bias)]
    changing = [tensor for each in weights if each for tensor in (each.tensor, *each.parameters)]
    with preserved(model, batch.objects, changing=changing):
        reseed(seed)
        record(model, batch, observer=observe)

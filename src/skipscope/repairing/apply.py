"""Carries out a plan: draws new weights, then sets their scales and biases in one pass over real inputs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, nn

from skipscope.capture import Batch, Graph, Node, Value, preserved, record
from skipscope.global_state import reseed
from skipscope.repairing.draw import Drawer
from skipscope.repairing.layers import Layer
from skipscope.repairing.operating import HEAD, STEM
from skipscope.repairing.plan import Aim, Plan, Setting
from skipscope.repairing.weights import Weight

Notes = dict[int, tuple[str, str]]
"""By the id of each parameter that was set: what was done to it, and why."""


def initialise(model: nn.Module, batch: Batch, graph: Graph, plan: Plan, seed: int) -> Notes:
    """Give new values to every weight in the plan."""
    drawer = Drawer(plan, torch.Generator().manual_seed(seed))
    notes: Notes = {}
    uses = _uses(plan)
    for *_, layer in uses:
        setting = plan.settings[layer]
        reason = "; ".join(dict.fromkeys(aim.reason for aim in (setting.aim, *setting.parts)))
        if layer.weight:
            _note(notes, layer.weight, _draw(layer, plan, drawer), reason)
        if layer.bias:
            layer.bias.tensor.zero_()
            layer.bias.store()
            centres = dict.fromkeys(f"{aim.point.centre:g}" for aim in (setting.aim, *setting.parts))
            _note(notes, layer.bias, f"set for an output mean of {' and '.join(centres)}", reason)
    for recurrence in plan.recurrences:
        for weight, action in recurrence.redraw(drawer.orthogonal):
            _note(notes, weight, action, "each recurrent layer passes on about as much signal as it gets")
    limit = _table_deviation(plan)
    for offset in {offset.weight.place: offset for offset in plan.offsets}.values():
        if _rms(offset.added) > 2 * limit:
            offset.weight.tensor.mul_(limit / _rms(offset.weight.tensor))
            offset.weight.store()
            reason = "it is added to every input alike, and would drown the signal"
            _note(notes, offset.weight, f"scaled to a size of {limit:.2g}", reason)

    def calibrate(layer: Layer, output: Tensor) -> None:
        if layer.kind != "embedding":
            _calibrate(layer, plan.settings[layer], output)

    _visit(model, batch, graph, [layer for layers in uses for layer in layers], calibrate, seed)
    if any(len(layers) > 1 for layers in uses):  # setting a second use has changed the first
        _visit(model, batch, graph, [layers[0] for layers in uses if len(layers) == 1], calibrate, seed)
    return notes


def rescale_head(model: nn.Module, batch: Batch, graph: Graph, plan: Plan, seed: int) -> Notes:
    """Shrink the head, and keep its directions and all other weights.

    A head that is also an embedding is left, since shrinking it would let the positions drown the tokens.
    """
    notes: Notes = {}
    if _tied_head(plan):
        return notes

    def shrink(layer: Layer, output: Tensor) -> None:
        factor = HEAD / max(_rms(output), HEAD)
        for weight in filter(None, (layer.weight, layer.bias)):
            weight.tensor.mul_(factor)
            weight.store()
            _note(notes, weight, f"multiplied by {factor:.2g}", plan.settings[layer].aim.reason)

    _visit(model, batch, graph, [layer for layer, each in plan.settings.items() if each.head], shrink, seed)
    return notes


def _note(notes: Notes, weight: Weight, action: str, reason: str) -> None:
    notes.update(dict.fromkeys(map(id, weight.parameters), (action, reason)))


def _uses(plan: Plan) -> list[list[Layer]]:
    """For each weight, the calls that decide it.

    That is its first call. Where a layer is applied again and again it is also the second, which reads the
    layer's own output as all later ones do.
    """
    calls: dict[object, list[Layer]] = {}
    for layer in plan.settings:
        if owned := layer.weight or layer.bias:
            calls.setdefault(owned.place, []).append(layer)
    return [
        layers[: 2 if len(layers) > 2 and layers[0].kind == layers[-1].kind else 1]
        for layers in calls.values()
    ]


def _slices(layer: Layer, setting: Setting) -> list[tuple[Aim, Tensor | slice]]:
    """Each of a layer's aims, with the channels that it governs."""
    if not setting.parts or layer.kind != "linear":
        return [(setting.aim, slice(None))]
    rest = torch.ones(layer.width, dtype=torch.bool)
    slices: list[tuple[Aim, Tensor | slice]] = []
    for aim in setting.parts:
        assert aim.channels is not None
        rest[aim.channels] = False
        slices.append((aim, aim.channels))
    return [*slices, (setting.aim, rest.nonzero().flatten())] if rest.any() else slices


def _draw(layer: Layer, plan: Plan, drawer: Drawer) -> str:
    """Set a weight's direction, and say how."""
    assert layer.weight
    setting, tensor = plan.settings[layer], layer.weight.tensor
    if layer.kind == "norm":
        tensor.fill_(1)
        action = "constant"
    elif layer.kind == "embedding":
        deviation = _table_deviation(plan)
        tensor.copy_(deviation * torch.randn(tensor.shape, generator=drawer.generator))
        if (padding := layer.node.arg(2, "padding_idx")) is not None:
            tensor[padding] = 0
        layer.weight.store()
        return f"normal, deviation {deviation:.2g}"
    else:
        for aim, channels in _slices(layer, setting):
            width = layer.width if isinstance(channels, slice) else len(channels)
            layer.filters[channels] = drawer.filters(layer, aim, width).to(tensor)
        action = "mirrored orthogonal" if setting.aim.point.mirrored or setting.reads_pairs else "orthogonal"
    layer.weight.store()
    amplitudes = dict.fromkeys(f"{aim.point.amplitude:.2g}" for aim in (setting.aim, *setting.parts))
    return f"{action}, for an output deviation of {' and '.join(amplitudes)}"


def _tied_head(plan: Plan) -> Layer | None:
    tables = {layer.weight.place for layer in plan.settings if layer.kind == "embedding" and layer.weight}
    heads = (layer for layer, setting in plan.settings.items() if setting.head)
    return next((layer for layer in heads if layer.weight and layer.weight.place in tables), None)


def _table_deviation(plan: Plan) -> float:
    """The size of all embeddings. A table that is also the head has to be small, and none may drown it."""
    head = _tied_head(plan)
    return HEAD / math.sqrt(head.in_width) if head else STEM


def _calibrate(layer: Layer, setting: Setting, output: Tensor) -> None:
    """Scale and shift a layer to meet its aims, and make `output` what the layer now returns."""
    features = output.movedim(layer.axis, -1)
    for aim, channels in _slices(layer, setting):
        part = features[..., channels]
        if layer.bias:
            bias = layer.bias.tensor
            part = part - (bias.mean() if layer.kind == "norm" else bias.view(-1)[channels]).to(part)
        samples = part.reshape(-1, part.shape[-1]).float()
        mean = _offset(samples) if layer.bias and layer.kind == "linear" else samples.new_zeros(())
        size = _rms(samples - mean)
        gain = 1.0
        if layer.weight and layer.weight.scalable and 0 < size < math.inf:
            gain = aim.point.amplitude / size
            if layer.kind == "norm":
                gain = float(f"{gain:.2g}")  # so that a gain of 1 stays 1, whatever the eps
            layer.filters[channels] *= gain
            layer.weight.store()
        shift = (aim.point.centre - gain * mean if layer.bias else mean).to(output)
        if layer.bias:
            layer.bias.tensor.view(-1)[channels] = shift.to(layer.bias.tensor)
            layer.bias.store()
        features[..., channels] = part * gain + shift


def _offset(samples: Tensor) -> Tensor:
    """The mean of each channel, unless it is no more than the chance of so small a batch."""
    mean = samples.mean(0)
    return mean if _rms(mean) ** 2 * len(samples) > 2 * _rms(samples - mean) ** 2 else torch.zeros_like(mean)


def _rms(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor.float()).item() / math.sqrt(max(tensor.numel(), 1))


def _visit(
    model: nn.Module,
    batch: Batch,
    graph: Graph,
    layers: list[Layer],
    visit: Callable[[Layer, Tensor], None],
    seed: int,
) -> None:
    """Run the model, and call `visit` on each layer's output before anything else reads it."""

    def identify(node: Node, seen: Counter[object]) -> object:
        kind = node.op, frozenset[str]().union(*(value.parameters for value in node.inputs))
        seen[kind] += 1
        return kind, seen[kind]

    recorded: Counter[object] = Counter()
    identities = {node: identify(node, recorded) for node in graph.nodes if node.outputs[0].signal}
    waiting = {identities[layer.node]: layer for layer in layers}
    running: Counter[object] = Counter()

    def observe(value: Value, tensor: Tensor) -> None:
        if value.node and (layer := waiting.get(identify(value.node, running))):
            visit(layer, tensor.data)

    weights = [each for layer in layers if layer.kind != "embedding" for each in (layer.weight, layer.bias)]
    changing = [tensor for each in weights if each for tensor in (each.tensor, *each.parameters)]
    with preserved(model, batch.objects, changing=changing):
        reseed(seed)
        record(model, batch, observer=observe)

"""Finds out whether a language model that has no replica can see its targets, or other examples.

It reads the targets from the recorded cross-entropy, and compares what the head reads, so it needs no logits.
"""

from collections.abc import Mapping
from itertools import takewhile

import torch
from torch import Tensor

from skipscope.diagnosis.collectors.leak import Dependence, SeenTargets, Targets, busiest_position, matches
from skipscope.diagnosis.collectors.packing import PackedMixing, Packing
from skipscope.diagnosis.collectors.passes import has_changed
from skipscope.graph import Value, ops
from skipscope.graph.layers import uses_batch_statistics, weight_layer
from skipscope.measurement.loss import ignored_label
from skipscope.replay import budget
from skipscope.replay.device_pass import DevicePass
from skipscope.replay.program import size_of
from skipscope.replay.recording import Parts
from skipscope.trials.loss_graph import predictions_behind


def token_leak(parts: Parts, weights: Mapping[Value, Tensor]) -> SeenTargets | None:
    """None if that cannot be found out. Call it in isolation."""
    source, found = next(iter(parts.sources), None), _targets_and_features(parts)
    if not (source and found) or source.tensor is None or source.tensor.is_floating_point():
        return None
    (targets, features), tokens = found, source.tensor.long()
    if tokens.shape != features.shape[:2] or any(map(uses_batch_statistics, parts.model.nodes)):
        return None
    if (run := DevicePass.of(parts, weights, 2, features)) is None:
        return None
    data, seen, matching = run.data(), [], list(matches(tokens, targets))
    for match in matching:
        position = busiest_position(targets.active[: run.count, : targets.active.shape[1] - match.shift])
        place, altered = min(position + match.shift, tokens.shape[1] - 1), data[source].clone()
        altered[:, place] = _other_tokens(tokens[: run.count, place], targets.values[targets.active], tokens)
        before, again, after = (
            run.run(run.prepared(data | {source: each}), weights)[0].cpu()
            for each in (data[source], data[source], altered)
        )
        moves, is_noisy = (has_changed(before[:, position], each[:, position]) for each in (after, again))
        if moves and not is_noisy:
            seen.append(Dependence.of(match, position, after.float() - before.float(), is_real=False))
    has_one_head = sum(each.op in ops.CLASS_LOSSES for each in parts.nodes) == 1
    return SeenTargets(tuple(seen), tuple(each.shift for each in matching if has_one_head))


def packed_mixing(parts: Parts, weights: Mapping[Value, Tensor]) -> PackedMixing | None:
    """The pass goes as far as one row's signals fit the budget. Call it in isolation."""
    room = budget.DEVICE_SIGNAL * parts.count
    nodes = takewhile(
        lambda each: not each.outputs[0].weighted or size_of(each.outputs[0]) <= room, parts.model.nodes
    )
    found = Packing.find(
        {each: each.tensor for each in parts.sources if each.tensor is not None}, list(nodes)
    )
    run = found and DevicePass.of(parts, weights, found.row + 1, found.features)
    if not (found and run) or run.count <= found.row:
        return None
    data = run.data()
    return found.mixing(
        data[found.tokens], lambda given: run.run(run.prepared(data | {found.tokens: given}), weights)[0]
    )


def _targets_and_features(parts: Parts) -> tuple[Targets, Value] | None:
    """The targets by example and position, if the loss takes one for each position but perhaps the last."""
    node = next((each for each in parts.nodes if each.op in ops.CLASS_LOSSES), None)
    heads = (
        [weight_layer(each.node) for each in predictions_behind(node.inputs[:1]) if each.node] if node else []
    )
    if node is None or len(heads) != 1 or (head := heads[0]) is None or len(head.input.shape) != 3:
        return None
    labels, (count, length, _) = node.inputs[1].tensor, head.input.shape
    if labels is None or labels.numel() not in (count * length, count * (length - 1)) or count != parts.count:
        return None
    labels = labels.reshape(count, -1)
    return Targets(labels, labels != ignored_label(node)), head.input


def _other_tokens(present: Tensor, wanted: Tensor, tokens: Tensor) -> Tensor:
    """Two that are both inputs and targets, and so valid and no padding, take each other's place."""
    common = wanted[torch.isin(wanted, tokens)].unique()
    return torch.where(present == common[0], common[-1], common[0])

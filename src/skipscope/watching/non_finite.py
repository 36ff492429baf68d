"""Traces a loss or a gradient that is not finite to its batch and, where it can, to the first operation."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from skipscope.capture import Batch, preserved
from skipscope.capture.portable import widened
from skipscope.diagnosis.collectors.batches import Flaw, FlawKind, harmful_flaw
from skipscope.diagnosis.collectors.measured_pass import measure
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.non_finite import (
    BrokenGradient,
    Overflow,
    first_not_finite,
    not_finite_in,
)
from skipscope.graph import Node, Value
from skipscope.measurement.loss import IGNORED
from skipscope.replay import LOG
from skipscope.replay.backward_pass import BackwardPass, Glimpse
from skipscope.replay.replay import Replay
from skipscope.replay.replica_setup import ReplicaSetup
from skipscope.trials.training_setup import BatchId

Cause = Flaw | Overflow | BrokenGradient
Traced = TypeVar("Traced")


def explain(
    broken: BackwardPass, which: BatchId, copy: ReplicaSetup | None, weights: Mapping[int, Tensor]
) -> tuple[Cause, Network | None]:
    """The cause, and the pass that has shown it if one was run. Call it in isolation.

    Args:
        copy: Made of recorded passes of the same model.
        weights: The latest that are known to be sound.
    """
    if copy and (found := _attempted(lambda: _in_replica(broken, which, copy, weights))):
        return found
    cause = _in_data(broken) or (copy and _attempted(lambda: _in_loss(broken, copy))) or _by_stage(broken)
    return replace(cause, batch=which), None


def _attempted(trace: Callable[[], Traced]) -> Traced | None:
    try:
        return trace()
    except Exception as error:
        LOG.debug("A NaN could not be traced to its operation.", exc_info=error)
        return None


def _in_replica(
    broken: BackwardPass, which: BatchId, copy: ReplicaSetup, weights: Mapping[int, Tensor]
) -> tuple[Cause, Network] | None:
    if copy.obstacle or (batch := _batch_of(broken, copy)) is None:
        return None
    setup, later, autocast = copy.setup(), copy.with_numbers(weights), copy.first.recording.autocast
    with (
        preserved(setup.model, list(later), changing=later),
        torch.autocast("cpu", autocast) if autocast == torch.float16 else nullcontext(),
    ):
        for tensor, numbers in later.items():
            tensor.data = numbers
        clean = batch.map(lambda tensor: tensor.nan_to_num(0, 0, 0))
        facts = measure(replace(setup, batch=clean), is_trained=False)
        flaw = harmful_flaw(facts, batch)
        cause = replace(flaw, batch=which) if flaw else not_finite_in(facts, which)
    return (cause, facts[Network]) if cause else None


def _batch_of(broken: BackwardPass, copy: ReplicaSetup) -> Batch | None:
    """Its own record, or else its data in the place of those of a recorded pass with the same shapes."""
    for index, parts in enumerate(copy.passes):
        if parts.recording is broken.recording:
            return copy.batches[index]
    for index, parts in enumerate(copy.passes if not copy.is_reduced else ()):
        inputs = _matched(sorted(parts.sources, key=lambda each: each.position), broken.inputs)
        targets = [each for each in copy.targets_of(parts) if each not in parts.sources]
        if inputs is not None and (found := _matched(targets, broken.targets)) is not None:
            return copy.batch(index, inputs | found)
    return None


def _in_loss(broken: BackwardPass, copy: ReplicaSetup) -> Overflow | None:
    """From the model's own results, which the replica's older weights may not give."""
    parts = copy.first
    if not parts.loss or math.isfinite(broken.loss) or _first_marked(broken.outputs) is not None:
        return None
    results = _matched([each for each in parts.loss.inputs if each in parts.model.results], broken.outputs)
    if results is None or (targets := _matched(copy.targets_of(parts), broken.targets)) is None:
        return None
    numbers: dict[Value, Tensor | None] = {**results, **targets}

    def observe(node: Node, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
        numbers[node.outputs[0]] = outputs[0].clone()

    with torch.no_grad():
        Replay(results | targets, copy.replica.tensors, observer=observe).run(parts.loss)
    culprit = first_not_finite(parts.loss.nodes, numbers)
    return Overflow(node=culprit, loss=broken.loss) if culprit else None


def _matched(values: Sequence[Value], glimpses: Sequence[Glimpse]) -> dict[Value, Tensor] | None:
    """For each value, the first tensor of its shape and kind that no earlier one has taken."""
    left, found = list(glimpses), {}
    for value in values:
        fitting = (
            each for each in left if (each.shape, widened(each.dtype)) == (value.shape, widened(value.dtype))
        )
        if (glimpse := next(fitting, None)) is None or not glimpse.is_whole:
            return None
        left = [each for each in left if each is not glimpse]
        found[value] = glimpse.reading.tensor.to(value.dtype, copy=True)
    return found


def _in_data(broken: BackwardPass) -> Flaw | None:
    given: dict[FlawKind, list[Glimpse]] = {"inputs": broken.inputs, "targets": broken.targets}
    for kind, glimpses in given.items():
        if (marked := _first_marked(glimpses)) is not None:
            return Flaw(kind, int(marked.nonzero()[0, 0]) if marked.ndim else None)
    labels = (each.reading.tensor for each in (*broken.inputs, *broken.targets) if each.dtype == torch.long)
    are_ignored = any(each.numel() and (each == IGNORED).all() for each in labels)
    return Flaw("no_target", value=IGNORED) if are_ignored and math.isnan(broken.loss) else None


def _by_stage(broken: BackwardPass) -> Overflow | BrokenGradient:
    """The first of the forward pass, the loss and the gradient that was not finite."""
    if _first_marked(broken.outputs) is not None:
        return Overflow()
    return BrokenGradient() if math.isfinite(broken.loss) else Overflow(loss=broken.loss)


def _first_marked(glimpses: Sequence[Glimpse]) -> Tensor | None:
    """The first entries that are not finite. In a later tensor, minus infinity may mask an entry out."""
    for index, glimpse in enumerate(glimpses):
        numbers = glimpse.reading.tensor
        marked = (
            ~numbers.isfinite() & ~(numbers.isneginf() & (index > 0)) if numbers.is_floating_point() else None
        )
        if marked is not None and glimpse.shape and marked.any():
            return marked
    return None

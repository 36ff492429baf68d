"""Traces a loss or a gradient that is not finite to its batch and, where it can, to the first operation."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from skipscope.capture import Batch, preserved
from skipscope.capture.portable import widened
from skipscope.diagnosis.checks.data import Flaw, harmful_flaw, no_valid_target, not_finite
from skipscope.diagnosis.checks.numerics import explained, exploding_gradients, first_not_finite, overflow
from skipscope.diagnosis.evidence import Evidence
from skipscope.graph import Node, Value
from skipscope.measurement.loss import IGNORED
from skipscope.records import Finding
from skipscope.report.format import number
from skipscope.watching.backward_pass import BackwardPass, Glimpse
from skipscope.watching.finding_log import LOG
from skipscope.watching.loop_checks import finding
from skipscope.watching.replay import Replay
from skipscope.watching.replica_setup import ReplicaSetup

_FIND_IT = "find the operation with torch.autograd.detect_anomaly()."


def explain(
    broken: BackwardPass, place: str, copy: ReplicaSetup | None, weights: Mapping[int, Tensor]
) -> Finding:
    """Call it in isolation.

    Args:
        place: Such as "the batch of step 55".
        copy: Made of recorded passes of the same model.
        weights: The latest that are known to be sound.
    """
    return (
        (copy and _attempted(lambda: _in_replica(broken, place, copy, weights)))
        or _in_data(broken, place)
        or (copy and _attempted(lambda: _in_loss(broken, place, copy)))
        or _by_stage(broken, place)
    )


def _attempted(trace: Callable[[], Finding | None]) -> Finding | None:
    try:
        return trace()
    except Exception as error:
        LOG.debug("A NaN could not be traced to its operation.", exc_info=error)
        return None


def _in_replica(
    broken: BackwardPass, place: str, copy: ReplicaSetup, weights: Mapping[int, Tensor]
) -> Finding | None:
    if copy.obstacle or (batch := _batch_of(broken, copy)) is None:
        return None
    setup, later, autocast = copy.setup(), copy.with_numbers(weights), copy.first.recording.autocast
    with (
        preserved(setup.model, list(later), changing=later),
        torch.autocast("cpu", autocast) if autocast == torch.float16 else nullcontext(),
    ):
        for tensor, numbers in later.items():
            tensor.data = numbers
        evidence = Evidence.of(replace(setup, batch=batch.map(lambda tensor: tensor.nan_to_num(0, 0, 0))))
        if flaw := harmful_flaw(evidence, batch):
            return _bad_data(flaw, place, evidence.first_row.name)
        for check in (overflow, exploding_gradients):
            if fault := check(evidence):
                message = f"{fault.message} This came with {place}."
                return finding(check.__name__, "failing", message, fault.remedy, fault.row.name)
    return None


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


def _in_loss(broken: BackwardPass, place: str, copy: ReplicaSetup) -> Finding | None:
    """From the model's own results, which the replica's older weights may not give."""
    parts = copy.first
    if not parts.loss or math.isfinite(broken.loss) or _first_marked(broken.outputs):
        return None
    results = _matched([each for each in parts.loss.inputs if each in parts.model.results], broken.outputs)
    if results is None or (targets := _matched(copy.targets_of(parts), broken.targets)) is None:
        return None
    numbers: dict[Value, Tensor | None] = {**results, **targets}

    def observe(node: Node, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
        numbers[node.outputs[0]] = outputs[0].clone()

    with torch.no_grad():
        Replay(results | targets, copy.replica.tensors, observer=observe).run(parts.loss)
    if (culprit := first_not_finite(parts.loss.nodes, numbers)) is None:
        return None
    cause, remedy = explained(culprit)
    return finding(
        "overflow", "failing", f"The loss is {number(broken.loss)}: {cause} This came with {place}.", remedy
    )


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


def _in_data(broken: BackwardPass, place: str) -> Finding | None:
    for kind, glimpses in (("inputs", broken.inputs), ("targets", broken.targets)):
        if example := _first_marked(glimpses):
            return _bad_data(not_finite(example, kind), place)
    for labels in (
        each.reading.tensor for each in (*broken.inputs, *broken.targets) if each.dtype == torch.long
    ):
        if math.isnan(broken.loss) and labels.numel() and (labels == IGNORED).all():
            return _bad_data(no_valid_target(f"every target is {IGNORED}"), place)
    return None


def _by_stage(broken: BackwardPass, place: str) -> Finding:
    """The first of the forward pass, the loss and the gradient that was not finite."""
    if _first_marked(broken.outputs):
        message = f"The model's output is NaN or infinite for {place}, although its inputs are finite."
        return finding("overflow", "failing", message, f"Lower the learning rate, or {_FIND_IT}")
    if not math.isfinite(broken.loss):
        although = (
            ", although the model's output is finite" if any(each.shape for each in broken.outputs) else ""
        )
        message = f"The loss is {number(broken.loss)} for {place}{although}."
        return finding("overflow", "failing", message, f"Check that batch's targets, and {_FIND_IT}")
    message = f"The gradient is NaN or infinite for {place}, although the loss is finite."
    return finding(
        "exploding_gradients",
        "failing",
        message,
        f"Look for a root, a norm or a logarithm at 0, and {_FIND_IT}",
    )


def _first_marked(glimpses: Sequence[Glimpse]) -> str | None:
    """The first example that is not finite. After the first tensor, minus infinity may mask an entry out."""
    for index, glimpse in enumerate(glimpses):
        numbers = glimpse.reading.tensor
        marked = (
            ~numbers.isfinite() & ~(numbers.isneginf() & (index > 0)) if numbers.is_floating_point() else None
        )
        if marked is not None and glimpse.shape and marked.any():
            return f"example {int(marked.nonzero()[0, 0])}" if marked.ndim else "an example"
    return None


def _bad_data(flaw: Flaw, place: str, layer: str = "") -> Finding:
    return finding("bad_data", "failing", f"In {place}, {flaw.description}.", flaw.remedy, layer)

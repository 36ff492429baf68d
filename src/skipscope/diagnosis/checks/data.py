"""Checks of the batches: values that spoil the loss, and inputs or targets of the wrong scale."""

import math
from contextlib import closing

import torch
from torch import Tensor

from skipscope.capture import Batch
from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.fault import Fault
from skipscope.diagnosis.loss_graph import REPLAY_ERRORS, LossGraph
from skipscope.diagnosis.training_steps import loss_on
from skipscope.errors import SkipscopeError
from skipscope.global_state import fork_rng
from skipscope.graph import Node, Value
from skipscope.graph.layers import learned_weight, recurrent_cells
from skipscope.measurement.angles import root_mean_square as rms
from skipscope.report.format import number, percent

MOST_BATCHES, MOST_NUMBERS = 500, 2**25
"""The search for bad batches ends after this many batches, or numbers in them."""
_MOST_SUSPECTS = 3
"""If the loss copes with this many batches that look bad in one way, it was written for them."""
_LARGE_INPUTS, _HUGE_INPUTS = 5, 50
_SMALL_INPUTS, _TINY_INPUTS = 0.02, 1e-3
"""Past the first of each pair, the inputs' scale explains a failure. Past the second, it foretells one."""
_FAR_TARGETS, _VERY_FAR_TARGETS = 10, 100
"""The same for the targets, relative to the outputs."""
_OUT_OF_RANGE = 0.1
"""The fraction of the targets' variance that may lie outside the output's range."""
_DIFFERENCES = {"sub", "rsub", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "gaussian_nll_loss"}
_PROBABILITY_TARGETS = {
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "multilabel_soft_margin_loss",
}
_SIGN_TARGETS = {"soft_margin_loss", "hinge_embedding_loss", "margin_ranking_loss", "cosine_embedding_loss"}


def bad_data(evidence: Evidence) -> Fault | None:
    """A batch holds NaN, or no valid target."""
    numbers, harmless = 0, dict[str, int]()
    with fork_rng(), closing(evidence.setup.batches()) as batches:
        for index, batch in enumerate(batches):
            if index == MOST_BATCHES or numbers > MOST_NUMBERS:
                break
            evidence.batches_read = index + 1
            numbers += sum(each.numel() for each in (*batch.tensors, *batch.target_tensors))
            if (flaw := _flaw(evidence, batch)) is None or harmless.get(flaw[1]) == _MOST_SUSPECTS:
                continue
            if _spoils_loss(evidence, batch):
                return Fault(
                    "failing", evidence.first_row, f"In batch {index} (counted from 0), {flaw[0]}.", flaw[1]
                )
            harmless[flaw[1]] = harmless.get(flaw[1], 0) + 1
    return None


def _flaw(evidence: Evidence, batch: Batch) -> tuple[str, str] | None:
    """What may be wrong with a batch, and the remedy."""
    if found := batch.non_finite():
        kind, entries = found
        axis = batch.axis_in(entries)
        place = (
            f"example {int((axis.split(entries) if axis else entries).nonzero()[0, 0])} has"
            if entries.ndim
            else "there are"
        )
        kind = "targets" if kind == "labels" else kind
        return (
            f"{place} NaN or infinite {kind}, which would spoil every weight",
            f"Drop or fill the missing {kind}. If they were standardised, look for a column that never "
            "varies.",
        )
    for targets in batch.target_tensors or ([] if evidence.losses is None else batch.tensors[1:]):
        if not targets.numel() or (targets.numel() > 1 and (targets == targets.flatten()[0]).all()):
            alike = (
                f"every target is {targets.flatten()[0].item():g}"
                if targets.numel()
                else "there is no target"
            )
            return (
                f"{alike}, which leaves the loss nothing to average, and makes it NaN",
                "Skip such batches, or divide by a count that is clamped to at least 1.",
            )
    labels, losses = batch.labels, evidence.losses
    if (
        labels is not None
        and losses
        and not labels.is_floating_point()
        and labels.ndim
        and 1 < losses.classes <= labels.max()
    ):
        return (
            f"example {int((labels >= losses.classes).nonzero()[0, 0])} has a label of {losses.classes} or "
            f"more, and the output has only {losses.classes} classes",
            "Number the classes from 0, or widen the last layer.",
        )
    return None


def _spoils_loss(evidence: Evidence, batch: Batch) -> bool:
    """Whether the loss or its gradient is not finite on this batch. Without a loss, whether the batch is."""
    if not evidence.has_loss:
        return bool(batch.non_finite())
    weights = [each for each in evidence.setup.model.parameters() if each.requires_grad]
    with evidence.setup.preserved(), torch.enable_grad():
        try:
            loss = loss_on(evidence.setup, evidence.graph, evidence.loss, batch)
        except SkipscopeError:
            return True
        if not (loss.isfinite() and loss.requires_grad and weights and batch.non_finite()):
            return not loss.isfinite()
        gradients = torch.autograd.grad(loss, weights, allow_unused=True)
        return not all(each.to_dense().isfinite().all() for each in gradients if each is not None)


def input_scale(evidence: Evidence) -> Fault | None:
    """The numbers that reach the first weights are far from unit scale."""
    for node in evidence.graph.rows:
        if not (learned_weight(node) or recurrent_cells(node)):
            continue
        for value in node.inputs:
            if (
                value.signal
                and not value.weighted
                and value.batch
                and value.tensor is not None
                and (fault := _input_scale(evidence, node, value.batch.split(value.tensor).float()))
            ):
                return fault
    return None


def _input_scale(evidence: Evidence, node: Node, inputs: Tensor) -> Fault | None:
    size, std = rms(inputs), rms(inputs - inputs.mean(0))
    features, row = evidence.body[-1].rms, evidence.rows[node]
    saturated = any((each.saturated or 0) > 0.5 for each in evidence.body)
    if size > _LARGE_INPUTS:
        strong = size > _HUGE_INPUTS and (features > _LARGE_INPUTS or saturated or std < size / _LARGE_INPUTS)
        if evidence.risk.verdict != "healthy" and (
            saturated or _LARGE_INPUTS < features < _LARGE_INPUTS * size
        ):
            strong = True
        message = (
            f"The inputs reach {evidence.location(row)} at a scale of {number(size)}, where its weights "
            "expect about 1."
        )
        columns = (
            inputs.flatten(0, -2).square().mean(0).sqrt() if inputs.ndim in (2, 3) else inputs.new_ones(1)
        )
        if columns.max() > _HUGE_INPUTS * columns.median():
            message += (
                f" Feature {int(columns.argmax())} is at {number(float(columns.max()))}, and hides the "
                "others."
            )
            strong = True
    elif 0 < std < _SMALL_INPUTS:
        strong = std < _TINY_INPUTS and evidence.risk.verdict != "healthy"
        message = (
            f"The inputs vary by only ±{number(std)} at {evidence.location(row)}, where its weights expect "
            "about 1."
        )
    else:
        return None
    severity = None if evidence.trained and not evidence.fails else evidence.severity_of_suspect(strong)
    return severity and Fault(
        severity,
        row,
        message,
        "Standardise the inputs, each feature to a mean of 0 and a standard deviation of 1.",
    )


def target_scale(evidence: Evidence) -> Fault | None:
    """The output, or the loss, cannot reach the targets."""
    losses = evidence.losses
    for node in losses.nodes if losses else ():
        predictions = [value for value in node.inputs if value.weighted]
        targets = [
            value for value in node.inputs if value.varies and not value.weighted and value.tensor is not None
        ]
        if losses and predictions and targets:
            if fault := _invalid_for_loss(evidence, node, targets[0]):
                return fault
            if node.op in _DIFFERENCES and (
                fault := _out_of_reach(evidence, losses, predictions[0], targets[0])
            ):
                return fault
    return None


def _invalid_for_loss(evidence: Evidence, node: Node, value: Value) -> Fault | None:
    assert value.tensor is not None
    if not value.tensor.numel():
        return None
    low, high = map(float, value.tensor.float().aminmax())
    if node.op in _PROBABILITY_TARGETS and (low < -0.01 or high > 1.01):
        message = (
            f"The targets run from {low:g} to {high:g}, but {evidence.operation(node)} takes them for "
            "probabilities."
        )
        return Fault("failing", evidence.last_row, message, "Bring the targets into the range from 0 to 1.")
    if node.op in _SIGN_TARGETS and low == 0:
        message = (
            f"The targets hold zeros, but {evidence.operation(node)} takes -1 and 1, and learns nothing from "
            "a zero."
        )
        return Fault(evidence.severity_of_cause, evidence.last_row, message, "Pass 2 * targets - 1.")
    return None


@torch.no_grad()
def _out_of_reach(evidence: Evidence, losses: LossGraph, prediction: Value, target: Value) -> Fault | None:
    assert target.tensor is not None
    targets = target.tensor[target.tensor.isfinite()].double()
    if len(targets) < 2 or not (std := float(targets.std())) or not target.dtype.is_floating_point:
        return None
    row, span = (
        evidence.last_row,
        f"The targets run from {number(float(targets.min()))} to {number(float(targets.max()))}",
    )
    low, high = _range(losses, prediction)
    outside = targets - targets.clamp(low, high)
    if rms(outside) ** 2 > _OUT_OF_RANGE * std**2:
        return Fault(
            evidence.severity_of_cause,
            row,
            f"{span}, but the output cannot go "
            f"{f'below {low:.2g}' if outside.sum() < 0 else f'above {high:.2g}'}, so "
            f"{percent(float((outside != 0).double().mean()))} of them are out of its reach.",
            "Remove the last activation, or bring the targets into its range.",
        )
    size = rms(losses.run()[prediction])
    ratio = max(rms(targets) / max(size, 1), min(size, 1) / rms(targets))
    if ratio < _FAR_TARGETS or not (severity := evidence.severity_of_suspect(ratio > _VERY_FAR_TARGETS)):
        return None
    return Fault(
        severity,
        row,
        f"{span}, while the outputs start at a scale of {number(size)}. Steps that suit the weights are far "
        f"too {'small' if rms(targets) > 1 else 'coarse'} for these targets.",
        "Standardise the targets for training, and undo that on the predictions.",
    )


def _range(losses: LossGraph, value: Value) -> tuple[float, float]:
    """The bounds that a value keeps to, however large the predictions before it."""
    try:
        (low, high), (lower, higher) = (
            map(float, losses.run(losses.random_predictions(std))[value].aminmax()) for std in (1e2, 1e4)
        )
    except REPLAY_ERRORS:
        return -math.inf, math.inf
    return (
        min(low, lower) if abs(lower) <= 2 * abs(low) and math.isfinite(lower) else -math.inf,
        max(high, higher) if abs(higher) <= 2 * abs(high) and math.isfinite(higher) else math.inf,
    )

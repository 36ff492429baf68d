"""Checks of the batches: values that spoil the loss, and inputs or targets of the wrong scale."""

import math
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import NamedTuple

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
from skipscope.measurement.loss import IGNORED
from skipscope.report.format import number, percent

_MOST_BATCHES, _MOST_NUMBERS = 500, 2**25
"""The search for bad batches ends after this many batches, or numbers in them."""
_SPREAD_BATCHES = 12
"""So many more, from all over the epoch, show whether it is sorted by class."""
_MOST_SUSPECTS = 3
"""If the loss copes with this many batches that look bad in one way, it was written for them."""
_FEWEST_ALIKE = 8
"""Fewer examples may be of one class by chance."""
_OUTLIER = 1000
"""A value, or a loss, so many times the first batch's largest is an outlier."""
_LARGE_INPUTS, _HUGE_INPUTS = 5, 50
_SMALL_INPUTS, _TINY_INPUTS = 0.02, 1e-3
"""Past the first of each pair, the inputs' scale explains a failure. Past the second, it foretells one."""
_EXTREME_INPUTS = 500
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


Class = tuple[float, ...]


class Flaw(NamedTuple):
    description: str
    remedy: str


_ROUNDING = 1e-6


def bad_data(evidence: Evidence) -> Fault | None:
    """A batch holds NaN, an outlier, or no valid target; or the batches are sorted by class."""
    harmless, classes, examples = Counter[str](), list[Class | None](), 0
    with fork_rng(), closing(_searched_batches(evidence, classes)) as batches:
        for place, batch in batches:
            evidence.data.batches, examples = evidence.data.batches + 1, examples + batch.count
            classes.append(_only_class(batch))
            flaw = next(_flaws(evidence, batch), None) if evidence.setup.can_run else None
            if flaw is None or harmless[flaw.remedy] == _MOST_SUSPECTS:
                continue
            if _spoils_loss(evidence, batch):
                return Fault("failing", evidence.first_row, f"In {place}, {flaw.description}.", flaw.remedy)
            harmless[flaw.remedy] += 1
    is_one_class = examples >= _FEWEST_ALIKE and len(set(classes)) == 1 and None not in classes
    evidence.data.has_one_class = is_one_class and evidence.has_loss
    return _sorted_by_class(evidence, classes)


def _searched_batches(
    evidence: Evidence, classes: list[Class | None]
) -> Generator[tuple[str, Batch], None, None]:
    """Each with its place. If the `classes` of the first ones look sorted, a few later ones follow."""
    setup, read, numbers = evidence.setup, evidence.data, 0
    with closing(setup.batches()) as batches:
        for index, batch in enumerate(batches):
            if index == _MOST_BATCHES or numbers > _MOST_NUMBERS:
                read.is_partial = True
                break
            numbers += sum(each.numel() for each in (*batch.tensors, *batch.target_tensors))
            yield f"batch {index} (counted from 0)", batch
    read.is_partial |= setup.is_cut
    if read.is_partial and classes.count(None) <= len(classes) / 2:
        with closing(setup.spread_batches(_SPREAD_BATCHES, len(classes))) as batches:
            yield from (("a later batch", batch) for batch in batches)


def harmful_flaw(evidence: Evidence, batch: Batch) -> Flaw | None:
    """What is wrong with one batch, if that spoils the loss."""
    flaw = next(_flaws(evidence, batch), None)
    return flaw if flaw and _spoils_loss(evidence, batch) else None


def not_finite(example: str, kind: str) -> Flaw:
    """`kind` is "inputs" or "targets"."""
    return Flaw(
        f"{example} has NaN or infinite {kind}, which would spoil every weight",
        f"Drop or fill the missing {kind}. If they were standardised, look for a column that never varies.",
    )


def no_valid_target(cause: str) -> Flaw:
    return Flaw(
        f"{cause}, which leaves the loss nothing to average, and makes it NaN",
        "Skip such batches, or divide by a count that is clamped to at least 1.",
    )


def _only_class(batch: Batch) -> Class | None:
    """That of all its examples, as a number or as a row of zeros and ones."""
    labels = batch.labels
    if labels is None or labels.shape[:1] != (batch.count,) or labels.ndim > 2 or (labels != labels[0]).any():
        return None
    is_number = not labels.is_floating_point() and labels[0].numel() == 1
    return tuple(labels[0].flatten().tolist()) if is_number or ((labels == 0) | (labels == 1)).all() else None


def _sorted_by_class(evidence: Evidence, classes: list[Class | None]) -> Fault | None:
    """Small batches may be of one class by chance, so a few in a row are taken together."""
    run = math.ceil(_FEWEST_ALIKE / evidence.setup.batch.count)
    runs = (classes[start : start + run] for start in range(0, len(classes) - run + 1, run))
    pure = [each for alike in runs if len(set(alike)) == 1 for each in alike if each is not None]
    if len(set(pure)) < 2 or len(pure) < max(len(classes) / 2, 4 * run):
        return None
    return Fault(
        "at_risk",
        evidence.first_row,
        f"In {len(pure):,} of {len(classes):,} batches, all examples are of one class, so each stretch of "
        "training undoes the one before.",
        "Shuffle the data, as DataLoader(..., shuffle=True) does.",
    )


def _flaws(evidence: Evidence, batch: Batch) -> Iterator[Flaw]:
    """What may be wrong with a batch."""
    if found := batch.non_finite():
        yield not_finite(_example(batch, found[1]), "targets" if found[0] == "labels" else "inputs")
    if not evidence.has_loss:
        return
    first, labels, classes = (
        evidence.setup.batch,
        batch.labels,
        evidence.losses.classes if evidence.losses else 0,
    )
    for targets in _dense(batch.target_tensors or batch.tensors[1:]):
        is_constant = targets.numel() > 1 and bool((targets == targets.flatten()[0]).all())
        keeps_all = is_constant and targets.dtype != torch.long and targets.flatten()[0] == 1  # a full mask
        if not targets.numel() or (is_constant and not keeps_all):
            alike = (
                f"every target is {targets.flatten()[0].item():g}"
                if targets.numel()
                else "there is no target"
            )
            yield no_valid_target(alike)
    if labels is not None and not labels.is_floating_point() and classes > 1:
        invalid = (labels.long() >= classes) | ((labels < 0) & (labels != IGNORED))
        if invalid.any():
            yield Flaw(
                f"{_example(batch, invalid)} has the label {int(labels[invalid][0])}, but the output's "
                f"classes run from 0 to {classes - 1}",
                "Number the classes from 0, widen the last layer, or name this label as ignore_index.",
            )
    tensors = (_dense([*each.tensors, *each.target_tensors]) for each in (batch, first))
    for tensor, usual in zip(*tensors, strict=False):
        if tensor.is_floating_point() and usual.numel():
            outliers = tensor.abs() > _OUTLIER * max(float(usual.abs().max()), 1)
            if outliers.any():
                yield Flaw(
                    f"{_example(batch, outliers)} holds {number(float(tensor[outliers][0]))}, which is far "
                    "outside the other values, and swamps the loss",
                    "If it stands for a missing value, drop or fill it. Otherwise clip it.",
                )
    if (marked := _not_finite_in_loss(evidence, batch)) is not None:
        yield Flaw(
            f"the targets of {_example(batch, marked)} make the loss NaN or infinite, as when none of them "
            "is valid",
            "Leave such examples out, or divide by a count that is clamped to at least 1.",
        )


@torch.no_grad()
def _not_finite_in_loss(evidence: Evidence, batch: Batch) -> Tensor | None:
    """Where the loss first gives NaN, on this batch's targets and the first batch's predictions."""
    losses = evidence.losses
    if not (losses and losses.data and losses.is_small and math.isfinite(evidence.profile.loss or 0.0)):
        return None
    try:
        known = losses.run(losses.data_of(batch))
    except REPLAY_ERRORS:  # such as a mask that selects another number of entries
        return None
    if losses.total(known).isfinite():
        return None
    return next((each.isnan() for each in known.values() if each.isnan().any()), torch.tensor(True))


def _dense(tensors: list[Tensor]) -> list[Tensor]:
    return [each for each in tensors if each.layout == torch.strided]


def _example(batch: Batch, marked: Tensor) -> str:
    axis = batch.axis_in(marked)
    return f"example {int(axis.split(marked).nonzero()[0, 0])}" if axis else "an example"


def _spoils_loss(evidence: Evidence, batch: Batch) -> bool:
    """Whether the loss is huge, or it or its gradient is not finite. Without a loss, any flaw does."""
    if not evidence.has_loss:
        return True
    weights = [each for each in evidence.setup.model.parameters() if each.requires_grad]
    with evidence.passes.preserved(), torch.enable_grad():
        try:
            loss = loss_on(evidence.setup, evidence.graph, evidence.loss, batch)
        except SkipscopeError:
            return True
        if not (loss.isfinite() and loss.requires_grad and weights and batch.non_finite()):
            usual = abs(evidence.profile.loss or 0.0)
            return not loss.isfinite() or abs(float(loss.detach())) > _OUTLIER * usual > 0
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
    saturated = any((each.saturated or 0) > 0.5 for each in evidence.body) or bool(recurrent_cells(node))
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
    elif _ROUNDING * size < std < _SMALL_INPUTS:  # otherwise all examples share this input, such as the time
        strong = std < _TINY_INPUTS and evidence.risk.verdict != "healthy"
        message = (
            f"The inputs vary by only ±{number(std)} at {evidence.location(row)}, where its weights expect "
            "about 1."
        )
    else:
        return None
    severity = None if evidence.trained and not evidence.fails else evidence.severity_of_suspect(strong)
    if severity == "note" and size > _EXTREME_INPUTS:  # it learns, but far less than it could
        severity = "at_risk"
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
    outside = low < -0.01 or high > 1.01
    if outside and (
        node.op in _PROBABILITY_TARGETS or (node.op == "mul" and _is_logistic(evidence, value.tensor))
    ):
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


def _is_logistic(evidence: Evidence, targets: Tensor) -> bool:
    """Whether two-valued targets make a logistic loss, written by hand, fall without bound."""
    losses = evidence.losses
    if losses is None or not losses.is_small or len(targets.unique()) != 2:
        return False
    squashes = any(node.op in ("sigmoid", "log_sigmoid", "softplus") for node in losses.nodes)
    return (
        squashes
        and targets.numel() == math.prod(losses.main.shape)
        and len(losses.data) == 1
        and losses.floor() < -1
    )


@torch.no_grad()
def _out_of_reach(evidence: Evidence, losses: LossGraph, prediction: Value, target: Value) -> Fault | None:
    assert target.tensor is not None
    targets = target.tensor[target.tensor.isfinite()].cpu().double()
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

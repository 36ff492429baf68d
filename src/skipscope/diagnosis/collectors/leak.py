"""Finds out whether an output can see its own target.

It first looks for the targets among the inputs. A language model's always are, so it then changes one of
them, and sees whether the output that is to predict it moves.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from skipscope.capture import Batch
from skipscope.diagnosis.collectors.passes import Passes, has_changed
from skipscope.diagnosis.facts import collector
from skipscope.graph import BatchAxis
from skipscope.graph.layers import uses_batch_statistics
from skipscope.graph.nodes import ancestors
from skipscope.measurement.angles import root_mean_square as rms
from skipscope.trials.loss_graph import LossGraph, predictions_behind

_MATCHING = 0.98
"""The fraction of targets that must equal inputs. A masked-token model hides more of its inputs than that."""
_FEWEST_MATCHES = 8
_LONGEST_SHIFT = 8


class Targets(NamedTuple):
    """What the loss asks for, and where it asks anything. Both are (examples, positions)."""

    values: Tensor
    active: Tensor


class Match(NamedTuple):
    """The target of each position is this feature of the inputs, `shift` positions later along `axis`."""

    axis: int | None
    feature: int
    shift: int


class Dependence(NamedTuple):
    """The output at `position` moves when the input that matches its target is changed."""

    match: Match
    position: int
    is_real: bool
    """The input is of real numbers, and not of tokens."""
    earlier: float
    """With `own` and `later`, how far the outputs before, at and after the position move."""
    own: float
    later: float

    @classmethod
    def of(cls, match: Match, position: int, change: Tensor, *, is_real: bool) -> "Dependence":
        parts = change[:, :position], change[:, position], change[:, position + 1 :]
        return cls(match, position, is_real, *map(rms, parts))


@dataclass(frozen=True)
class SeenTargets:
    dependences: tuple[Dependence, ...]
    token_shifts: tuple[int, ...]
    """How many positions later the input tokens hold the targets, if the loss has only one prediction."""


@collector
def seen_targets(passes: Passes, losses: LossGraph) -> SeenTargets | None:
    if (targets := _targets(losses)) is None:
        return None
    found = list(_matching_inputs(passes, losses, targets))
    dependences = (_dependence(passes, losses, targets, *each) for each in found)
    length = targets.values.shape[1]  # where a model drops positions, it is not known which
    tokens = (each for each in found if not each[0].is_floating_point())
    shifts = (match.shift for tensor, batch, match in tokens if batch.split(tensor).shape[1:] == (length,))
    has_one_head = len(predictions_behind(each for each in losses.terms if losses.data_behind([each]))) == 1
    return SeenTargets(tuple(filter(None, dependences)), tuple(shifts) if has_one_head else ())


def _matching_inputs(
    passes: Passes, losses: LossGraph, targets: Targets
) -> Iterator[tuple[Tensor, BatchAxis, Match]]:
    behind = ancestors([losses.main])
    for source, tensor in zip(losses.graph.sources, passes.batch.tensors, strict=True):
        if (
            source not in behind
            or source.batch is None
            or tensor.layout != torch.strided
            or tensor.is_complex()
        ):
            continue
        is_autoencoder = tensor.numel() == math.prod(losses.main.shape)
        for match in matches(source.batch.split(_widened(tensor)).to(targets.values.device), targets):
            if match.axis is not None or (tensor.is_floating_point() and not is_autoencoder):
                yield tensor, source.batch, match


def _dependence(
    passes: Passes, losses: LossGraph, targets: Targets, tensor: Tensor, batch: BatchAxis, match: Match
) -> Dependence | None:
    position = busiest_position(targets.active[:, : targets.active.shape[1] - match.shift])
    altered = _altered(_widened(tensor), batch, match, position).to(tensor.dtype)
    change = _change(passes, losses, tensor, altered, targets.active[:, position], position)
    return (
        None if change is None else Dependence.of(match, position, change, is_real=tensor.is_floating_point())
    )


def _widened(tensor: Tensor) -> Tensor:
    """Few operators take the unsigned types in which tokens are often stored."""
    return tensor if tensor.is_floating_point() else tensor.long()


def _by_position(losses: LossGraph, prediction: Tensor) -> Tensor:
    """A tensor of the main prediction's shape, as (examples, positions, classes)."""
    batch, classes = losses.main.batch, prediction.ndim + losses.class_axis
    assert batch
    if classes == batch.axis:  # there is one number for each example
        return batch.split(prediction).reshape(batch.count, -1, 1)
    prediction = replace(batch, axis=batch.axis - (batch.axis > classes)).split(
        prediction.movedim(classes, -1)
    )
    return prediction.reshape(len(prediction), -1, prediction.shape[-1])


def _targets(losses: LossGraph) -> Targets | None:
    """Classes are read from the gradient, so that any shifting or masking inside the loss is allowed for."""
    main = losses.main
    zeros = {value: torch.zeros_like(tensor) for value, tensor in losses.predictions.items()}
    gradient = losses.gradients(zeros).get(main) if main.batch and losses.data else None
    if gradient is None or not gradient.isfinite().all():
        return None
    gradient = _by_position(losses, gradient)
    active = gradient.any(-1)
    if losses.classes > 1 and ((gradient < 0).sum(-1) == 1)[active].all():
        return Targets(gradient.argmin(-1), active)
    for value in losses.data:
        if value.batch and value.tensor is not None and value.tensor.numel() == gradient.numel():
            values = (
                _by_position(losses, value.tensor)
                if value.shape == main.shape
                else value.batch.split(value.tensor)
            )
            return Targets(values.reshape(gradient.shape)[..., 0], torch.ones_like(active))
    return None


def _in_raster_order(inputs: Tensor) -> Tensor:
    """The pixels of an image as one sequence."""
    return inputs.flatten(2) if inputs.ndim > 3 else inputs


def _as_sequences(inputs: Tensor, axis: int | None) -> Tensor:
    """As (examples, positions, features). With no axis, there is one position."""
    inputs = inputs[:, None] if axis is None else inputs.movedim(axis, 1)
    return inputs.reshape(*inputs.shape[:2], -1)


def matches(inputs: Tensor, targets: Targets) -> Iterator[Match]:
    length = targets.values.shape[1]
    if inputs.ndim < 2 or (inputs.ndim > 3 and length == 1):
        return
    inputs = _in_raster_order(inputs)
    axes = [axis for axis in range(1, inputs.ndim) if abs(inputs.shape[axis] - length) <= _LONGEST_SHIFT]
    for axis in axes if length > 1 else [None]:
        sequences = _as_sequences(inputs, axis)
        latest = min(_LONGEST_SHIFT + 1, length, sequences.shape[1] - length // 2)
        for shift in (*range(latest), *([] if axis is None or inputs.is_floating_point() else [-1])):
            first, last = max(-shift, 0), min(length, sequences.shape[1] - shift)
            active = targets.active[:, first:last]
            wanted = targets.values[:, first:last][active]
            given = sequences[:, first + shift : last + shift][active]
            if (
                len(wanted) >= _FEWEST_MATCHES
                and (feature := _matching_feature(given, wanted, axis is None)) is not None
            ):
                yield Match(axis, feature, shift)


def _matching_feature(given: Tensor, wanted: Tensor, is_table: bool) -> int | None:
    if is_table:  # a column may have been standardised
        given, wanted = given.cpu().double(), wanted.cpu().double()
        columns, target = (each - each.mean(0) for each in (given, wanted[:, None]))
        matching = torch.cosine_similarity(columns, target, dim=0).abs() > 1 - 1e-6
    else:
        telling = wanted != wanted.cpu().mode().values  # the commonest may be padding
        equal = given[telling] == wanted[telling, None]
        matching = (equal.float().mean(0) >= _MATCHING) & (len(equal) >= _FEWEST_MATCHES)
    return int(matching.nonzero()[0]) if matching.any() else None


def busiest_position(active: Tensor) -> int:
    """Of those with the most targets, the one nearest to the middle."""
    counts = active.sum(0).tolist()
    return max(range(len(counts)), key=lambda position: (counts[position], -abs(position - len(counts) / 2)))


def _altered(tensor: Tensor, batch_axis: BatchAxis, match: Match, position: int) -> Tensor:
    """Each example gets its neighbour's number, in the one place that matches this position's target."""
    indices = batch_axis.split(torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape))
    sequences = _as_sequences(_in_raster_order(indices), match.axis)
    places = sequences[:, min(position + match.shift, sequences.shape[1] - 1), match.feature]
    return tensor.flatten().index_copy(0, places, tensor.flatten()[places].roll(1)).view(tensor.shape)


def _change(
    passes: Passes, losses: LossGraph, tensor: Tensor, altered: Tensor, examples: Tensor, position: int
) -> Tensor | None:
    """How these examples' predictions change with the altered input. None if those at `position` do not."""
    batch, main = passes.batch, losses.main
    changed = batch.map(lambda each: altered if each is tensor else each)

    def predictions(given: Batch, eval_mode: bool) -> Tensor | None:
        found = passes.numbers([main], given, eval_mode=eval_mode)
        return _by_position(losses, found[main])[examples] if found else None

    measured = _by_position(losses, losses.predictions[main])[examples]
    for eval_mode in [True] if any(map(uses_batch_statistics, passes.graph.nodes)) else [False, True]:
        is_measured = not (eval_mode or passes.zero_weights)
        before, after = (
            measured if is_measured else predictions(batch, eval_mode),
            predictions(changed, eval_mode),
        )
        if before is None or after is None or not has_changed(before[:, position], after[:, position]):
            return None
        again = predictions(batch, eval_mode)  # a model that seeds its own noise changes in any case
        if again is not None and not has_changed(before[:, position], again[:, position]):
            return after - before
    return None

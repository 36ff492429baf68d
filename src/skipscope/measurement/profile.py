"""One real forward and backward pass, reduced to a row for each layer."""

from contextlib import closing
from math import prod
from typing import Any

import torch
from torch import nn

from skipscope._utils.devices import without_autocast
from skipscope._utils.global_state import paused_gc, synchronized
from skipscope.capture import Batch, LazyTensor, Loss, Observer, preserved, record
from skipscope.capture.batch_reader import BatchReader
from skipscope.capture.loss import ADVICE
from skipscope.capture.state.whole_weights import whole_weights
from skipscope.errors import InputError, ModelError, is_out_of_memory
from skipscope.graph import Graph
from skipscope.measurement.angles import MOST_INPUTS, mean_angle
from skipscope.measurement.gradients import Gradients
from skipscope.measurement.loss import BackwardTarget, backward_target
from skipscope.measurement.row_statistics import RowStatistics
from skipscope.results import Profile


@synchronized
def measure(
    model: nn.Module,
    inputs: Any,
    *,
    labels: Any = None,
    loss: Loss | None = None,
    batch_axis: int | None = None,
    seed: int = 0,
) -> Profile:
    """Run the model forward and backward once, and describe the signal and its gradient at each layer.

    The model, the inputs and the random state are left exactly as they were.

    Args:
        model: Any module. BatchNorm and dropout follow its own train or eval mode.
        inputs: A tensor, a tuple of positional arguments, a mapping of keyword arguments or a DataLoader.
        labels: A class for each input, or for each token or pixel.
        loss: A function `loss(output, labels)` of what the model returns. Without it, gradients come from
            a loss that the model returns, else cross-entropy with the labels, else a random direction.
        batch_axis: The axis of the first input that runs over the batch, where it is not found unaided.
        seed: Seeds the random direction, whose entries are independent and standard normal.
    """
    with whole_weights(model):
        batch = BatchReader(model, loss, batch_axis).only(inputs, labels)
        with preserved(model, batch.objects, loss):
            profile, graph = measure_graph(model, batch, loss, seed)
            graph.release()
    if loss and not graph.has_gradient:
        raise InputError(f"The loss has no gradient: it is detached from the model's output. {ADVICE}")
    return profile


@paused_gc()
@torch.inference_mode(False)
@torch.enable_grad()
def measure_graph(
    model: nn.Module,
    batch: Batch,
    loss: Loss | None = None,
    seed: int = 0,
    *,
    observer: Observer | None = None,
    most_inputs: int = MOST_INPUTS,
) -> tuple[Profile, Graph]:
    """`measure`, and the graph of its pass, whose rows are the profile's. Call it inside `preserved(model)`.

    An `observer` sees each signal too, and may take further gradients until the graph is released.
    """
    _require_weights(model)
    with closing(Gradients(retain_graph=observer is not None)) as gradients:
        statistics = RowStatistics(batch.labels, gradients, most_inputs, observer)
        graph = record(model, batch, observer=statistics, grad=True, every_output=True, loss=loss)
        target = backward_target(graph, batch, seed)
        graph.has_gradient = target.tensor.requires_grad
        _backward(gradients, target)
    for node in graph.rows:
        if (angles := statistics.fields[node.outputs[0]].pop("pair_angles", None)) is not None:
            graph.pair_angles[node] = angles
    profile = Profile(
        layers=tuple(statistics.row(node) for node in graph.rows),
        model=type(model).__name__,
        inputs=graph.inputs,
        input_angle=_input_angle(graph, most_inputs),
        output=graph.output_name,
        loss=target.loss,
        notes=(*graph.notes, *filter(None, [target.note]), *_notes(graph, most_inputs)),
    )
    return profile, graph


def _require_weights(model: nn.Module) -> None:
    if any(isinstance(weight, LazyTensor) for weight in model.parameters()):
        raise ModelError(
            "This model was built without weights, so it can only be predicted. Build it in full."
        )


def _backward(gradients: Gradients, target: BackwardTarget) -> None:
    try:
        with without_autocast(target.tensor.device):  # as in training, it keeps the forward pass's types
            gradients.backward(target.tensor, target.direction)
    except Exception as error:
        if is_out_of_memory(error):
            raise ModelError("Memory ran out in the backward pass. Use fewer or smaller inputs.") from error
        raise ModelError(
            f"The model's backward pass failed: {type(error).__name__}: {error} "
            "It would fail in training too. Check that model(inputs).sum().backward() runs."
        ) from error


def _input_angle(graph: Graph, most_inputs: int) -> float | None:
    source = graph.sources[0]
    if not (source.signal and source.batch) or source.tensor is None:
        return None
    return mean_angle(source.batch.split(source.tensor), most_inputs)


def _notes(graph: Graph, most_inputs: int) -> list[str]:
    notes = []
    if graph.inputs > most_inputs:
        notes.append(f"Angles come from {most_inputs:,} of the {graph.inputs:,} inputs, chosen at random.")
    if 0 in graph.output.shape:
        notes.append(
            "The output is empty, so no gradient flows. A detector that finds nothing gives gradients in "
            "train mode, with its targets among the inputs."
        )
    if graph.output.batch and prod(graph.output.shape) == graph.inputs:
        notes.append(
            "The output is one number for each input, so its angles are 0° or 180° and tell only whether "
            "the signs agree. Read the row before it."
        )
    if lost := [node.name for node in graph.rows if node.outputs[0].batch is None]:
        notes.append(
            f"No axis runs over the inputs in {len(lost)} of the rows, from {lost[0]} on. Their angles are "
            "between the slices of their first axis, such as routed tokens or regions."
        )
    return notes

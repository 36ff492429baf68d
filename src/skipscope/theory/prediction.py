"""`predict`: each layer's signal, from the graph and the statistics of the weights."""

from collections.abc import Callable
from dataclasses import replace
from math import exp, inf, log, nan
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from skipscope._utils.global_state import fork_rng, on_cpu, synchronized
from skipscope._utils.progress import Progress, silent
from skipscope.capture import Batch, preserved, record, without_weights
from skipscope.errors import ModelError
from skipscope.graph import Graph, Node, Value
from skipscope.results import Profile
from skipscope.results.records import Layer, Source
from skipscope.theory import row_statistics
from skipscope.theory.agreement import Agreement
from skipscope.theory.backward import Backward
from skipscope.theory.budget import most_steps, within_memory, within_time
from skipscope.theory.caveats import Caveats
from skipscope.theory.fallback import Fallback
from skipscope.theory.finite_width import FiniteWidth
from skipscope.theory.own_draw import OwnDraw
from skipscope.theory.propagate import NodeResult, propagate

MEMORY = 1 << 29
_WORTH_SKIPPING = 24  # rows. Fewer are worked through, which gives the gradients


@synchronized
def predict(
    model: nn.Module | Callable[[], nn.Module],
    inputs: Any,
    *,
    labels: Any = None,
    memory: int = MEMORY,
    batch_axis: int | None = None,
    progress: Progress = silent,
) -> Profile:
    """Predict the angle, the scale and the gradient at every layer, as averages over draws of the weights.

    `model` is a module, or a function that builds one, which is then built without allocating its weights.
    `memory` is the budget in bytes for covariances between positions. Past it the theory follows a coarser
    grid of positions, and then fewer inputs, and the profile's notes say so.
    """
    batch = Batch.of(inputs, labels, batch_axis)
    if callable(model) and not isinstance(model, nn.Module):
        model = without_weights(model)
    graph = _record(model, batch, own := OwnDraw())
    profile = predict_graph(graph, labels=batch.labels, memory=memory, progress=progress)
    return replace(own.marked(profile, graph), model=type(model).__name__)


def _record(model: nn.Module, batch: Batch, observer: OwnDraw) -> Graph:
    """A pass that shows where gradients stop, yet keeps no activation for a backward pass."""
    discarding = saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing)
    try:
        with preserved(model, batch.objects), discarding:
            graph = record(model, batch, observer=observer, grad=True)
    except ModelError:  # the model may take a derivative itself, or run only without gradients
        with preserved(model, batch.objects):
            graph = record(model, batch, observer=observer)
    graph.release()
    return graph


def predict_graph(
    graph: Graph,
    *,
    labels: Tensor | None = None,
    memory: int = MEMORY,
    progress: Progress = silent,
    measured: Profile | None = None,
    observer: Callable[[NodeResult], None] | None = None,
) -> Profile:
    """`predict`, on a forward pass that is already recorded.

    Given that pass's `measured` profile, it takes a few passes' time, marks the rows on which the two
    disagree, and stops where it no longer holds. `observer` is shown the result at each row.
    """
    context = (within_time if measured else within_memory)(graph, memory)
    agreement = Agreement(graph, context, measured) if measured else None
    caveats, backward, finite_width = (
        Caveats(graph, context),
        Backward(graph, context),
        FiniteWidth(context.quick),
    )
    layers: dict[Node, Layer] = {}
    total, limit = len(graph.rows), most_steps(graph)
    with torch.inference_mode(False), torch.no_grad(), fork_rng(), on_cpu():
        for step, result in enumerate(propagate(graph, context, Fallback(graph))):
            node, source = result.node, caveats.source(result)
            backward.watch(result)
            if not node.name:
                finite_width.pass_through(result)
                continue
            layers[node] = _layer(result, source, caveats, finite_width, agreement)
            progress("Predicting", len(layers), total)
            if observer:
                observer(result)
            if agreement:
                agreement.watch(node, layers[node])
                given_up = agreement.parted or caveats.unreliable_from or step > limit
                if given_up and total - len(layers) > _WORTH_SKIPPING:
                    progress("Predicting", total, total)
                    break
        else:
            gradients = backward.log_rms(result.output, labels)
            for node, layer in layers.items():
                if layer.source == "exact" and node in backward.estimated and gradients[node] > -inf:
                    layer = replace(layer, source="approximate")
                layers[node] = replace(
                    layer, grad_rms=_exp(gradients[node]), log10_grad_rms=gradients[node] / log(10)
                )
    profile = Profile(
        layers=tuple(layers.values()),
        predicted=True,
        inputs=graph.inputs,
        input_angle=measured.input_angle if measured else _input_angle(graph.sources[0]),
        output=graph.output_name,
        notes=(*graph.notes, *caveats.notes(layers.values())),
        unreliable_from=caveats.unreliable_from,
    )
    return agreement.marked(profile) if agreement else profile


def _layer(
    result: NodeResult,
    source: Source,
    caveats: Caveats,
    finite_width: FiniteWidth,
    agreement: Agreement | None,
) -> Layer:
    """A row, still without its gradient."""
    node = result.node
    if (
        agreement and node.name and isinstance(result.output, Tensor)
    ):  # real numbers, which are measured already
        finite_width.pass_through(result)
        return replace(agreement.measured_row(node.name), source=source, grad_rms=nan)
    power, variogram, log_scale = row_statistics.between_inputs(result.output, node.outputs[0])
    log_rms = row_statistics.log_rms(power, log_scale)
    angles = row_statistics.angles_from_variogram(power * (log_rms > -inf), variogram)
    angle, angle_std = row_statistics.mean_and_std(angles)
    low, median, high = finite_width.band(result, angles, log_rms)
    reach = max(angle - low, high - angle)
    if source in ("approximate", "resumed") and caveats.is_fragile(result, power, reach):
        source = "unreliable"
    return Layer(
        name=node.name or "",
        angle=angle,
        rms=_exp(log_rms),
        grad_rms=nan,
        op=node.op,
        block=node.block,
        shape=node.outputs[0].shape,
        trunk=node.trunk,
        source=source,
        angle_std=angle_std,
        log10_rms=log_rms / log(10),
        finite_angle=median,
        angle_low=low,
        angle_high=high,
    )


def _input_angle(first: Value) -> float | None:
    if not (first.signal and first.batch) or first.tensor is None:
        return None
    return row_statistics.mean_angle(first.tensor, first)


def _exp(logarithm: float) -> float:
    return exp(logarithm) if logarithm < 709 else inf  # past that, `exp` raises an OverflowError

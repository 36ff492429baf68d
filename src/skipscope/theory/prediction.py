"""`predict`: each layer's signal, from the graph and the statistics of the weights."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from math import exp, inf, log, nan
from typing import Any

import torch
from torch import Tensor, nn

from skipscope.capture import Batch, preserved, record, without_weights
from skipscope.global_state import fork_rng, synchronized
from skipscope.graph import Graph, Node, Value
from skipscope.progress import Progress, silent
from skipscope.records import Layer, Source
from skipscope.report import Profile
from skipscope.theory import row_statistics
from skipscope.theory.backward import Backward
from skipscope.theory.caveats import Caveats
from skipscope.theory.context import Context
from skipscope.theory.fallback import Fallback
from skipscope.theory.finite_width import FiniteWidth
from skipscope.theory.propagate import NodeResult, propagate

MEMORY = 1 << 29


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
    with preserved(model, batch.objects):
        graph = record(model, batch)
    profile = predict_graph(graph, labels=batch.labels, memory=memory, progress=progress)
    return replace(profile, model=type(model).__name__)


def predict_graph(
    graph: Graph, *, labels: Tensor | None = None, memory: int = MEMORY, progress: Progress = silent
) -> Profile:
    """`predict`, on a forward pass that is already recorded."""
    context = Context.within(graph, memory)
    caveats, backward, finite_width = Caveats(graph, context), Backward(graph, context), FiniteWidth()
    layers: dict[Node, Layer] = {}
    total = len(graph.rows)
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with torch.inference_mode(False), torch.no_grad(), fork_rng(), on_cpu:
        for result in propagate(graph, context, Fallback(graph)):
            source = caveats.source(result)
            backward.watch(result)
            if result.node.name:
                layers[result.node] = _layer(result, source, finite_width)
                progress("Predicting", len(layers), total)
            else:
                finite_width.pass_through(result)
        gradients = backward.log_rms(result.output, labels)
    return Profile(
        layers=tuple(
            replace(layer, grad_rms=_exp(gradients[node]), log10_grad_rms=gradients[node] / log(10))
            for node, layer in layers.items()
        ),
        predicted=True,
        inputs=graph.inputs,
        input_angle=_input_angle(graph.sources[0]),
        output=graph.output_name,
        notes=(*graph.notes, *caveats.notes()),
        unreliable_from=caveats.unreliable_from,
    )


def _layer(result: NodeResult, source: Source, finite_width: FiniteWidth) -> Layer:
    """A row, still without its gradient."""
    node = result.node
    power, variogram, log_scale = row_statistics.between_inputs(result.output, node.outputs[0])
    log_rms = row_statistics.log_rms(power, log_scale)
    angles = row_statistics.angles_from_variogram(power * (log_rms > -inf), variogram)
    angle, angle_std = row_statistics.mean_and_std(angles)
    low, median, high = finite_width.band(result, angles, log_rms)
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
    power, variogram, _ = row_statistics.between_inputs(first.tensor, first)
    return row_statistics.mean_and_std(row_statistics.angles_from_variogram(power, variogram))[0]


def _exp(logarithm: float) -> float:
    return exp(logarithm) if logarithm < 709 else inf  # past that, `exp` raises an OverflowError

"""From a model and a batch to a verdict."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torch import nn

from skipscope.capture import Batch, preserved
from skipscope.capture.modules import members, unwrapped
from skipscope.diagnosis.checks import findings, verdict_of
from skipscope.diagnosis.evidence import Evidence
from skipscope.errors import InputError, UnsupportedError
from skipscope.global_state import synchronized
from skipscope.graph import Graph
from skipscope.graph.layers import uses_batch_statistics
from skipscope.graph.trained import is_unused_batch_norm
from skipscope.measurement import measure_graph
from skipscope.measurement.loss import Loss
from skipscope.progress import Progress, silent
from skipscope.report import Diagnosis
from skipscope.theory.prediction import MEMORY, predict_graph

_FEW_INPUTS = 8
"""With fewer inputs, the mean angle and the probe's variances are noisy."""


@synchronized
def diagnose(
    model: nn.Module,
    inputs: Any,
    *,
    labels: Any = None,
    loss: Loss | None = None,
    batch_axis: int | None = None,
    predict: bool = True,
    memory: int = MEMORY,
    progress: Progress = silent,
) -> Diagnosis:
    """Tell whether a network will train, and where and why not.

    The model, the inputs and the random state are left exactly as they were.

    Args:
        model: Any module, in the mode in which it will be trained.
        inputs: A tensor, a tuple of positional arguments, a mapping of keyword arguments or a DataLoader.
            Best are 32 to 64 real inputs, preprocessed as for training.
        labels: The inputs' classes. They add to the profiles, but the verdict does not need them.
        loss: A function `loss(output, labels)` whose gradients the measured profile shows.
        batch_axis: The axis of the first input that runs over the batch, where it is not found unaided.
        predict: Whether to add the theory's profile. The verdict rests on measurement alone.
        memory: The theory's budget in bytes.
        progress: Called as the theory works through the layers.
    """
    batch = Batch.of(inputs, labels, batch_axis)
    diagnosis, graph = examine(model, batch, loss=loss)
    if not predict:
        return diagnosis
    try:
        predicted = predict_graph(graph, labels=batch.labels, memory=memory, progress=progress)
    except InputError:
        raise
    except Exception as error:
        note = f"There is no prediction. {error}"
        if not isinstance(error, UnsupportedError):  # the verdict stands, but our fault must not go unseen
            note = f"There is no prediction, because of a bug in the theory: {type(error).__name__}: {error}"
            warnings.warn(f"{note}. skipscope.predict gives its traceback.", RuntimeWarning, stacklevel=3)
        return replace(diagnosis, notes=(*diagnosis.notes, note))
    notes = predicted.notes
    if loss is not None:
        notes += ("The predicted gradient is not that of your loss, so compare only the slopes.",)
    return replace(diagnosis, predicted=replace(predicted, model=diagnosis.measured.model, notes=notes))


@synchronized
def examine(
    model: nn.Module, inputs: Any, *, labels: Any = None, loss: Loss | None = None
) -> tuple[Diagnosis, Graph]:
    """A diagnosis without the prediction, and the graph of the measured pass."""
    batch = Batch.of(inputs, labels)
    measured, graph = measure_graph(model, batch, loss=loss)
    notes = []
    with _as_in_training(model, graph) as switched:
        judged = measure_graph(model, batch, loss=loss) if switched else (measured, graph)
        if switched and any(map(uses_batch_statistics, judged[1].nodes)):
            notes.append(
                "The rows show eval mode, in which a BatchNorm that has seen no data does not normalise. "
                "The findings are for the batch statistics that training will use."
            )
        evidence = Evidence(model, batch, *judged)
        found = findings(evidence)
    if evidence.trained:
        notes.append("The weights look trained, so only faults that would stop any further learning count.")
    if graph.inputs < _FEW_INPUTS:
        notes.append(f"The verdict rests on only {graph.inputs} inputs. With 32 or more it is more certain.")
    return Diagnosis(verdict=verdict_of(found), findings=found, measured=measured, notes=tuple(notes)), graph


@contextmanager
def _as_in_training(model: nn.Module, graph: Graph) -> Iterator[bool]:
    """Let each BatchNorm that is in eval mode, and has never run, use the batch's statistics."""
    paths = {node.module for node in graph.nodes if is_unused_batch_norm(node)}
    idle = [
        each.module for each in members(unwrapped(model)) if each.path in paths and not each.module.training
    ]
    with preserved(model) if idle else nullcontext():
        for module in idle:
            module.training = True
        yield bool(idle)

"""A verdict from theory alone, for a model that is too large to allocate."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from skipscope.capture import Batch, LazyTensor, preserved, record, without_weights
from skipscope.capture.batch_reader import BatchReader
from skipscope.diagnosis.coverage import can_tell
from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.findings import MATTERS_OF_DEGREE, WITHOUT_NUMBERS, Findings, verdict_of
from skipscope.diagnosis.passes import Passes
from skipscope.diagnosis.predicted_response import predicted_response
from skipscope.diagnosis.predicted_units import PredictedUnits
from skipscope.diagnosis.training_setup import TrainingSetup
from skipscope.errors import InputError
from skipscope.graph import Graph, Node
from skipscope.graph.layers import learned_weight
from skipscope.graph.topology import Head
from skipscope.progress import Progress, silent
from skipscope.records import Layer
from skipscope.report import Diagnosis, Profile
from skipscope.theory.prediction import MEMORY, predict_graph

_NOTE = "The verdict and all numbers are predicted by theory, for a typical seed. No weights were allocated."
_UNCHECKED = (
    "The data, the loss, the optimiser and eval mode were not checked. They need the built model, or a "
    "narrower one of the same design."
)


def predicted_diagnosis(
    factory: Callable[[], nn.Module],
    inputs: Any,
    labels: Any,
    batch_axis: int | None,
    memory: int,
    progress: Progress,
) -> Diagnosis:
    evidence, profile = predicted_evidence(factory, Batch.of(inputs, labels, batch_axis), memory, progress)
    findings = Findings(evidence)
    findings.run(WITHOUT_NUMBERS)
    findings.run(MATTERS_OF_DEGREE)
    found, unchecked = findings.in_order(), [_UNCHECKED]
    if profile.unreliable_from:
        unchecked.append(
            f"The verdict is uncertain, since theory does not hold from {profile.unreliable_from} on."
        )
    if row := next((row for row in profile if row.source == "measured"), None):
        unchecked.append(f"The gradient through {row.name} was not checked, since theory has no rule for it.")
    return Diagnosis(
        verdict=verdict_of(found, can_tell=can_tell(evidence) and not profile.unreliable_from),
        findings=found,
        measured=profile,
        predicted=profile,
        notes=(_NOTE,),
        checked=("each layer's predicted signal", "the gradient's path"),
        unchecked=tuple(unchecked),
    )


@torch.inference_mode(False)
def predicted_evidence(
    factory: Callable[[], nn.Module], batch: Batch, memory: int = MEMORY, progress: Progress = silent
) -> tuple[Evidence, Profile]:
    """The evidence holds the angles at the real widths, and the profile those at infinite width too."""
    model, units = without_weights(factory), PredictedUnits()
    with preserved(model, batch.objects), torch.enable_grad():
        graph = record(model, batch, grad=True)
        graph.release()
    setup = TrainingSetup(model, batch, BatchReader(model, None, batch.axis))
    profile = predict_graph(graph, memory=memory, progress=progress, observer=units)
    rows = [replace(row, **units.fields.get(node, {})) for node, row in zip(graph.rows, profile, strict=True)]
    profile = replace(profile, layers=tuple(rows), model=type(model).__name__)
    rows = _with_gradients(graph, rows, memory, progress)
    typical = replace(profile, layers=tuple(map(_at_real_width, graph.rows, rows)))
    evidence = Evidence(typical, graph, setup, Passes(setup, graph, setup.saved_state()))
    evidence.losses = None
    if any(isinstance(each.tensor, LazyTensor) for each in filter(None, map(learned_weight, graph.rows))):
        evidence.trained = False
    if evidence.trained:
        raise InputError(
            "The factory gives trained weights, for which theory does not hold. Pass the built model."
        )
    evidence.response = predicted_response(evidence) if all(row.finite for row in typical) else None
    return evidence, profile


def _with_gradients(graph: Graph, rows: list[Layer], memory: int, progress: Progress) -> list[Layer]:
    """A head of zeros passes no gradient back, so it then starts at the head's input, as in the probe."""
    head = Head.of(graph)
    if head is None or rows[0].grad_rms or not (head.features.weighted and head.features.node):
        return rows
    nodes = graph.nodes[: graph.nodes.index(head.features.node) + 1]
    body = replace(graph, nodes=nodes, output=head.features, loss_values=())
    found = predict_graph(body, memory=memory, progress=progress)
    return [replace(row, grad_rms=found[row.name].grad_rms) if row.name in found else row for row in rows]


def _at_real_width(node: Node, row: Layer) -> Layer:
    dtype = node.outputs[0].dtype
    largest = torch.finfo(dtype).max if dtype.is_floating_point else math.inf
    angle = row.angle if row.finite_angle is None else row.finite_angle
    return replace(row, angle=angle, finite=row.rms <= largest)

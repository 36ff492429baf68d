"""The facts of a pass from theory alone, for a model that is too large to allocate."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from skipscope._utils.progress import Progress, silent
from skipscope.capture import Batch, LazyTensor, preserved, record, without_weights
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.parameters import Parameters
from skipscope.diagnosis.collectors.predicted_response import predicted_response
from skipscope.diagnosis.collectors.predicted_units import PredictedUnits
from skipscope.diagnosis.facts import Facts
from skipscope.errors import InputError
from skipscope.graph import Graph, Node
from skipscope.graph.layers import learned_weight
from skipscope.graph.topology import Head
from skipscope.graph.trained import is_trained
from skipscope.results import Profile
from skipscope.results.records import Layer
from skipscope.theory.prediction import MEMORY, predict_graph


@torch.inference_mode(False)
def predict_facts(
    factory: Callable[[], nn.Module], batch: Batch, memory: int = MEMORY, progress: Progress = silent
) -> tuple[Facts, Profile, nn.Module]:
    """The facts hold the angles at the real widths, and the profile those at infinite width too."""
    model, units = without_weights(factory), PredictedUnits()
    with preserved(model, batch.objects), torch.enable_grad():
        graph = record(model, batch, grad=True)
        graph.release()
    weights = filter(None, map(learned_weight, graph.rows))
    if not any(isinstance(each.tensor, LazyTensor) for each in weights) and is_trained(graph):
        raise InputError(
            "The factory gives trained weights, for which theory does not hold. Pass the built model."
        )
    profile = predict_graph(graph, memory=memory, progress=progress, observer=units)
    rows = [replace(row, **units.fields.get(node, {})) for node, row in zip(graph.rows, profile, strict=True)]
    profile = replace(profile, layers=tuple(rows), model=type(model).__name__)
    rows = _with_gradients(graph, rows, memory, progress)
    network = Network(replace(profile, layers=tuple(map(_at_real_width, graph.rows, rows))), graph)
    response = predicted_response(network) if network.is_finite else None
    return Facts(network, response, Parameters.of(model)), profile, model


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

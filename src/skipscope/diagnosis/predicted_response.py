"""What the probe would find, estimated from predicted rows."""

import math

from skipscope.diagnosis.probe import (
    ADAM_EPS,
    LEARNING_RATE,
    MIN_SIGNAL_FRACTION,
    Response,
    entry_to,
    head_size,
    head_update_size,
)
from skipscope.diagnosis.profiled_graph import ProfiledGraph, std_between_inputs
from skipscope.graph import Value
from skipscope.graph.layers import dropout_rate, weight_layer
from skipscope.graph.topology import numbers_per_input
from skipscope.records import Layer


def predicted_response(network: ProfiledGraph) -> Response | None:
    """None if no weights come before the features."""
    entry = entry_to(network.features, network.graph)
    first, last = entry and network.before(entry), network.before(network.features)
    if not (first and last):
        return None
    width, weight = head_size(network.head, network.features, network.head_gain)
    std, nlc = std_between_inputs(last), None
    if std and first.grad_rms and last.grad_rms:
        sizes = math.prod(first.shape) / math.prod(last.shape)
        nlc = math.sqrt(sizes) * first.grad_rms / last.grad_rms * std_between_inputs(first) / std
    update = head_update_size(std, last.rms, width, network.head_gain) + _body_update(network, last, weight)
    return Response(
        output_std=std * weight * math.sqrt(width),
        update_size=LEARNING_RATE * update,
        nlc=nlc,
        log_grad_norm_std=_dispersion(network, last, nlc),
        signal_fraction=max(_signal_fraction(network), MIN_SIGNAL_FRACTION),
        width=width,
    )


def _body_update(network: ProfiledGraph, features: Layer, head_weight: float) -> float:
    """A weight's gradient is the product of its input and the gradient of its result."""
    total = 0.0
    for node, row in network.rows.items():
        layer = weight_layer(node)
        if layer is None or (network.head and node is network.head.node) or not features.grad_rms:
            continue
        source = network.before(layer.input)
        std, size = (std_between_inputs(source), source.rms) if source else (network.input_std or 1.0,) * 2
        weights = math.prod(layer.weight.shape)
        uses = (numbers_per_input(node.outputs[0]) or 0) * layer.fan_in / weights
        gradient = head_weight * row.grad_rms / features.grad_rms * math.sqrt(uses)
        if gradient < math.inf and size < math.inf:
            total += weights * (gradient * std) ** 2 / (gradient * size + ADAM_EPS)
    return total


def _dispersion(network: ProfiledGraph, features: Layer, nlc: float | None) -> float:
    return 0.0


def _signal_fraction(network: ProfiledGraph) -> float:
    """All that a dropout adds to the variance between inputs is noise. Other operations pass both on."""
    fractions: dict[Value, float] = {}
    for node in network.graph.nodes:
        sources = [(value, network.before(value)) for value in node.inputs if value.signal]
        variances = [std_between_inputs(row) ** 2 if row else 1.0 for _, row in sources]
        signal = sum(
            fractions.get(value, 1.0) * var for (value, _), var in zip(sources, variances, strict=True)
        )
        total = sum(variances)
        if dropout_rate(node) and node in network.rows and all(row for _, row in sources):
            total = max(std_between_inputs(network.rows[node]) ** 2, total)
        fractions.update(dict.fromkeys(node.outputs, signal / total if 0 < total < math.inf else 1.0))
    return fractions.get(network.features, 1.0)

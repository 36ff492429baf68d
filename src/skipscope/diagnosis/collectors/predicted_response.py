"""What the probe would find, estimated from predicted rows."""

import math
from collections.abc import Iterator

from skipscope.diagnosis.collectors.network import Network, sensitivity, std_between_inputs
from skipscope.diagnosis.collectors.response import (
    ADAM_EPS,
    LEARNING_RATE,
    MIN_SIGNAL_FRACTION,
    Response,
    entry_to,
    head_size,
    head_update_size,
)
from skipscope.diagnosis.collectors.scores import WEIGHTS
from skipscope.graph import Node, Value
from skipscope.graph.layers import WeightLayer, dropout_rate, weight_layer
from skipscope.graph.topology import numbers_per_input
from skipscope.results.records import Layer


def predicted_response(network: Network) -> Response | None:
    """None if no weights come before the features."""
    entry = entry_to(network.features, network.graph)
    first, last = entry and network.before(entry), network.before(network.features)
    if not (first and last):
        return None
    width, weight = head_size(network.head, network.features, network.head_gain)
    std, nlc = std_between_inputs(last), None
    output_std = std * weight * math.sqrt(width)
    update = LEARNING_RATE * head_update_size(std, last.rms, width, network.head_gain)
    if any(row.source == "measured" for row in network.body):
        update = max(update, output_std)  # the gradient through an operator with no rule is taken to be sound
    elif last.grad_rms and std:
        update += LEARNING_RATE * _body_update(network, weight / last.grad_rms)
        if first.grad_rms:
            nlc = sensitivity(first) / sensitivity(last)
    from_attention = WEIGHTS["attention"]["log_nlc"] * math.log(max(nlc or 1, 1)) if network.attentions else 0
    return Response(
        output_std=output_std,
        update_size=update,
        nlc=nlc,
        log_grad_norm_std=math.sqrt(variance_from_width(network) + from_attention),
        signal_fraction=max(_signal_fraction(network), MIN_SIGNAL_FRACTION),
        width=width,
    )


def _body_update(network: Network, scale: float) -> float:
    """A weight's gradient is the product of its input and of its result's gradient, times `scale`.

    A bias has an input of 1, but its gradient differs between inputs about as much as their signals do.
    """
    total = 0.0
    for node, row, layer in _body_layers(network):
        source = network.before(layer.input)
        std, size = (std_between_inputs(source), source.rms) if source else (network.input_std or 1.0,) * 2
        units = math.prod(layer.weight.shape) // layer.fan_in
        gradient = scale * row.grad_rms * math.sqrt((numbers_per_input(node.outputs[0]) or 0) / units)
        total += units * layer.fan_in * _adam_step(gradient * std, gradient * size)
        if layer.bias:
            total += units * _adam_step(gradient * math.sin(row.angle / 2), gradient)
    return total


def _adam_step(distinct: float, whole: float) -> float:
    return distinct * (distinct / (whole + ADAM_EPS))


def variance_from_width(network: Network) -> float:
    """Of the logarithm of the gradient's norm: each layer adds 1/width, times the part that it carries.

    The positions of a convolution all add to its width. Tokens mix, and add only the root of their number.
    """
    on_trunk, following = {}, 0.0
    for row in reversed(network.profile.layers):
        following = on_trunk[row] = sensitivity(row) if row.trunk else following
    variance = 0.0
    for node, row, layer in _body_layers(network):
        units = math.prod(layer.weight.shape) / layer.fan_in
        share = min(sensitivity(row) / on_trunk[row], 1) ** 2 if 0 < on_trunk[row] < math.inf else 0
        numbers = numbers_per_input(node.outputs[0]) or units
        variance += share / (numbers if layer.is_convolution else math.sqrt(units * numbers))
    return variance


def _body_layers(network: Network) -> Iterator[tuple[Node, Layer, WeightLayer]]:
    for node, row in network.rows.items():
        if (layer := weight_layer(node)) and not (network.head and node is network.head.node):
            yield node, row, layer


def _signal_fraction(network: Network) -> float:
    """All that a dropout adds to the variance between inputs is noise. Other operations pass both on."""
    fractions: dict[Value, float] = {}
    for node in network.graph.nodes:
        sources = [(value, network.before(value)) for value in node.inputs if value.signal]
        variances = [_variance(row) if row else 1.0 for _, row in sources]
        signal = sum(
            fractions.get(value, 1.0) * var for (value, _), var in zip(sources, variances, strict=True)
        )
        total = sum(variances)
        if dropout_rate(node) and node in network.rows and all(row for _, row in sources):
            total = max(_variance(network.rows[node]), total)
        fractions.update(dict.fromkeys(node.outputs, signal / total if 0 < total < math.inf else 1.0))
    return fractions.get(network.features, 1.0)


def _variance(row: Layer) -> float:
    return min(std_between_inputs(row), 1e150) ** 2

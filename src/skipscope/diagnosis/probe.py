"""How a network's features respond to its inputs and to its weights, whatever the labels and the loss.

The probe backpropagates random directions from the input of the classifier head, so that a head of zeros, a
single output or a saturated softmax hides nothing.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from skipscope._torch import view_base
from skipscope.capture import Batch, preserved, record
from skipscope.errors import ModelError
from skipscope.global_state import reseed
from skipscope.graph import Graph, Node, Value
from skipscope.graph.layers import dropout_rate
from skipscope.graph.rerun import rerun_move
from skipscope.graph.topology import Head, source_row
from skipscope.measurement.angles import root_mean_square as rms

LEARNING_RATE = 3e-4
SMALLEST_HEAD = 0.02
"""Adam brings a head's weights to about this size within a hundred steps, even from zero."""
_ADAM_EPS = 1e-7
"""Adam's 1e-8, in units of one input's gradient rather than a batch's mean."""
_MIN_SIGNAL_FRACTION = 0.003
"""Two passes cannot tell a smaller fraction of signal from none."""
_MIN_RELATIVE_NORM = 0.01
"""An input with no gradient at all counts as one with this fraction of the mean."""


@dataclass(frozen=True, kw_only=True)
class Response:
    """What the probe found. Sizes are in units of the output."""

    output_std: float
    """The standard deviation of the output over inputs."""
    update_size: float
    """How much one step of Adam can change those differences."""
    nlc: float | None
    """How much more the features magnify a small difference between inputs than a large one. It is 1 for
    a linear network (the nonlinearity coefficient of Philipp and Carbonell, arXiv 1806.00179)."""
    log_grad_norm_std: float
    """The standard deviation, over inputs, of the logarithm of the gradient's norm at the first layer."""
    signal_fraction: float
    """The fraction of the features' variance that is due to the inputs rather than to dropout."""
    width: int
    """How many features the head reads."""


@dataclass(frozen=True)
class _Captured:
    """The tensors of one pass that the probe needs."""

    entry: Tensor
    """A copy of the first weighted signal."""
    edge: GradientEdge | None
    """Where its gradient arrives, even if it was overwritten since."""
    features: Tensor


def probe(
    model: nn.Module, batch: Batch, graph: Graph, target: Value, head: Head | None, gain: float
) -> Response | None:
    """One forward and two backward passes; with dropout, one more forward pass.

    `target` holds the features, and `gain` is the factor between the head's result and the output.
    None if no weights come before the features.
    """
    entry = next((node for node in graph.rows if node.outputs[0].weighted and node.outputs[0].batch), None)
    if entry is None or not target.weighted or target.batch is None or source_row(target)[0] is None:
        return None
    with preserved(model, batch.objects), torch.inference_mode(False), torch.enable_grad():
        reseed(0)
        # Frozen parameters get gradients too: the verdict is about the network.
        parameters = [
            each.requires_grad_()
            for each in model.parameters()
            if each.is_floating_point() and not each.is_inference()
        ]
        captured = _capture(model, batch, entry, target)
        if not captured.features.requires_grad or captured.edge is None:
            return None
        wanted = [captured.edge, *map(get_gradient_edge, parameters)]
        signs = torch.randint(2, captured.features.shape, device="cpu").mul(2).sub(1).to(captured.features)
        centred_grads, shared_grads = (
            torch.autograd.grad(captured.features, wanted, direction, retain_graph=True, allow_unused=True)
            for direction in (_centred(signs), signs[:1].expand_as(signs))
        )
        first, features = captured.entry, _at_least_float32(captured.features)
        del captured
        noisy = any(map(dropout_rate, graph.nodes))
        again = _at_least_float32(_capture(model, batch, entry, target).features) if noisy else features

    count, width = len(features), head.fan_in if head else target.shape[-1]
    weight = gain * math.hypot(rms(head.weight), SMALLEST_HEAD) if head else width**-0.5
    std = _std(features)
    body_update = sum(
        _adam_update_size(
            _at_least_float32(centred) * (weight / count**0.5), _at_least_float32(shared) * (weight / count)
        )
        for centred, shared in zip(centred_grads[1:], shared_grads[1:], strict=True)
        if centred is not None
    )
    head_update = gain * width * std * std / (rms(features) + _ADAM_EPS)
    noise = (_std(features - again) / std) ** 2 / 2 if std else 0.0
    nlc, log_grad_norm_std = None, 0.0
    if centred_grads[0] is not None and centred_grads[0].any() and std and (axis := entry.outputs[0].batch):
        gradient = axis.split(_at_least_float32(centred_grads[0]).reshape(first.shape))
        entry_std = _std(axis.split(_at_least_float32(first)))
        nlc = math.sqrt(gradient.numel() / features.numel()) * rms(gradient) * entry_std / std
        norms = (gradient / gradient.abs().max()).reshape(count, -1).norm(dim=1)
        log_grad_norm_std = float(norms.clamp_min(norms.mean() * _MIN_RELATIVE_NORM).log().std())
    return Response(
        output_std=std * weight * math.sqrt(width),
        update_size=LEARNING_RATE * (body_update + head_update),
        nlc=nlc,
        log_grad_norm_std=log_grad_norm_std,
        signal_fraction=max(1 - noise, _MIN_SIGNAL_FRACTION),
        width=width,
    )


def _adam_update_size(centred: Tensor, shared: Tensor) -> float:
    """How far one step of unit length moves the differences between inputs.

    Adam divides each weight's gradient by its typical size. Only the `centred` part of it tells inputs apart,
    and the part that is `shared` by all of them slows it down.
    """
    return float((centred * (centred / (torch.hypot(centred, shared) + _ADAM_EPS))).sum())


def _capture(model: nn.Module, batch: Batch, entry: Node, target: Value) -> _Captured:
    """Run the model again, and keep what the first pass showed to be its entry and its features."""
    row, moves = source_row(target)
    assert row and target.batch
    entries, exits = [], []

    def observe(value: Value, tensor: Tensor) -> None:
        if value.node and value.node.key == entry.key:
            entries.append((tensor.detach().clone(), _edge(tensor)))
        if value.node and value.node.key == row.key:
            exits.append(tensor)

    record(model, batch, observer=observe, grad=True)
    if not (entries and exits):
        raise ModelError(
            f"The model ran {row.name if entries else entry.name} in one forward pass and not in the next. "
            "Switch off the random skipping of layers, as with model.eval(), and try again."
        )
    features = exits[-1]
    for move in moves:
        features = rerun_move(move.node, features, move) if move.node else features
    return _Captured(*entries[-1], target.batch.split(features))


def _edge(tensor: Tensor) -> GradientEdge | None:
    """A write in place drops a view's own history, so a view of a whole tensor is watched at its base."""
    base = view_base(tensor)
    if base.numel() == tensor.numel() and tensor.is_contiguous():
        tensor = base
    return get_gradient_edge(tensor) if tensor.requires_grad else None


def _centred(signs: Tensor) -> Tensor:
    """Without their mean over inputs, and with unit variance."""
    return (signs - signs.mean(0)) * math.sqrt(len(signs) / (len(signs) - 1))


def _std(tensor: Tensor) -> float:
    """The standard deviation over inputs, as a root mean square over features."""
    return rms(_centred(tensor - tensor[:1]))


def _at_least_float32(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to_dense()
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))

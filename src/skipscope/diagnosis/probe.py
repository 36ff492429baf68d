"""How a network's features respond to its inputs and to its weights, whatever the labels and the loss.

The probe pushes the features that the head reads in random directions. It starts behind the head, so a
head of zeros, a single output or a saturated softmax hides nothing.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from skipscope.capture import Batch, Graph, Node, Value, ops, preserved, record
from skipscope.capture.graph import substitute
from skipscope.diagnosis.landmarks import Head, drops, row_behind
from skipscope.global_state import reseed
from skipscope.measurement.angles import root_mean_square as rms

LEARNING_RATE = 3e-4
SMALLEST_HEAD = 0.02
"""Adam brings a head's weights to about this size within a hundred steps, even from zero."""
_ADAM_EPS = 1e-7
"""Adam's 1e-8, in units of one input's gradient rather than a batch's mean."""
_LEAST_SIGNAL = 0.003
"""Two passes cannot tell a smaller share of signal from none."""


@dataclass(frozen=True, kw_only=True)
class Response:
    """What the probe found. Sizes are in units of the output."""

    spread: float
    """How much the output differs from input to input."""
    speed: float
    """How much one step of Adam can change those differences."""
    sensitivity: float | None
    """How much more the features magnify a small difference between inputs than a large one. It is 1 for
    a linear network (the nonlinearity coefficient of Philipp and Carbonell, arXiv 1806.00179)."""
    unevenness: float
    """The standard deviation, over inputs, of the logarithm of the gradient's norm at the first layer."""
    signal: float
    """The share of the features' variance that is due to the inputs rather than to dropout."""
    width: int
    """How many features the head reads."""


@dataclass(frozen=True)
class _Taps:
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
    None if no weights lie behind the features.
    """
    entry = next((node for node in graph.rows if node.outputs[0].weighted and node.outputs[0].batch), None)
    if entry is None or not target.weighted or target.batch is None or row_behind(target)[0] is None:
        return None
    with preserved(model, batch.objects), torch.inference_mode(False), torch.enable_grad():
        reseed(0)
        # Frozen parameters get gradients too: the verdict is about the network.
        parameters = [
            each.requires_grad_()
            for each in model.parameters()
            if each.is_floating_point() and not each.is_inference()
        ]
        taps = _tap(model, batch, entry, target)
        if not taps.features.requires_grad or taps.edge is None:
            return None
        wanted = [taps.edge, *map(get_gradient_edge, parameters)]
        signs = torch.randint(2, taps.features.shape, device="cpu").mul(2).sub(1).to(taps.features)
        apart, together = (
            torch.autograd.grad(taps.features, wanted, push, retain_graph=True, allow_unused=True)
            for push in (_balanced(signs), signs[:1].expand_as(signs))
        )
        first, features = taps.entry, _wide(taps.features)
        del taps
        noisy = any(map(drops, graph.nodes))
        again = _wide(_tap(model, batch, entry, target).features) if noisy else features

    count, width = len(features), head.fan_in if head else target.shape[-1]
    weight = gain * math.hypot(rms(head.weight), SMALLEST_HEAD) if head else width**-0.5
    deviation = _deviation(features)
    body_pull = sum(
        _pull(_wide(own) * (weight / count**0.5), _wide(common) * (weight / count))
        for own, common in zip(apart[1:], together[1:], strict=True)
        if own is not None
    )
    head_pull = gain * width * deviation * deviation / (rms(features) + _ADAM_EPS)
    noise = (_deviation(features - again) / deviation) ** 2 / 2 if deviation else 0.0
    sensitivity, unevenness = None, 0.0
    if apart[0] is not None and apart[0].any() and deviation and (axis := entry.outputs[0].batch):
        gradient = axis.split(_wide(apart[0]).reshape(first.shape))
        spread_in = _deviation(axis.split(_wide(first)))
        sensitivity = math.sqrt(gradient.numel() / features.numel()) * rms(gradient) * spread_in / deviation
        norms = (gradient / gradient.abs().max()).reshape(count, -1).norm(dim=1)
        unevenness = float(norms.clamp_min(norms.mean() / 100).log().std())
    return Response(
        spread=deviation * weight * math.sqrt(width),
        speed=LEARNING_RATE * (body_pull + head_pull),
        sensitivity=sensitivity,
        unevenness=unevenness,
        signal=max(1 - noise, _LEAST_SIGNAL),
        width=width,
    )


def _pull(own: Tensor, common: Tensor) -> float:
    """How far one step of unit length moves the differences between inputs.

    Adam divides each weight's gradient by its typical size. Of that, only the part that is an input's `own`
    tells inputs apart, and the part that is `common` to all of them slows it down.
    """
    return float((own * (own / (torch.hypot(own, common) + _ADAM_EPS))).sum())


def _tap(model: nn.Module, batch: Batch, entry: Node, target: Value) -> _Taps:
    """Run the model again, and keep what the first pass showed to be its entry and its features."""
    row, moves = row_behind(target)
    assert row and target.batch
    entries: dict[Node | None, tuple[Tensor, GradientEdge | None]] = {}
    exits: dict[Node | None, Tensor] = {}

    def observe(value: Value, tensor: Tensor) -> None:
        if _alike(value, entry) and value.weighted and len(entries) < 4:
            entries[value.node] = tensor.detach().clone(), _edge(tensor)
        if _alike(value, row):
            exits[value.node] = tensor

    rows = {node.name: node for node in record(model, batch, observer=observe, grad=True).rows}
    features = exits[rows[row.name]]
    for move in moves:
        features = _replay(move, features)
    return _Taps(*entries[rows[entry.name]], target.batch.split(features))


def _alike(value: Value, node: Node) -> bool:
    """Rows get their names only after a pass, so candidates are kept by operator and module."""
    return value.node is not None and (value.node.op, value.node.module) == (node.op, node.module)


def _edge(tensor: Tensor) -> GradientEdge | None:
    """A write in place drops a view's own history, so a view of a whole tensor is watched at its base."""
    base = tensor._base
    if base is not None and base.numel() == tensor.numel() and tensor.is_contiguous():
        tensor = base
    return get_gradient_edge(tensor) if tensor.requires_grad else None


def _replay(move: Value, tensor: Tensor) -> Tensor:
    node = move.node
    assert node
    if node.op in ops.RESHAPES | ops.COPIES:
        return tensor.reshape(move.shape)
    args, kwargs = substitute(
        (node.args, node.kwargs), Value, lambda value: tensor if value is node.inputs[0] else value.tensor
    )
    result = node.func(*args, **kwargs)
    return result if isinstance(result, Tensor) else result[node.outputs.index(move)]


def _balanced(signs: Tensor) -> Tensor:
    """Without their mean over inputs, and with unit variance."""
    return (signs - signs.mean(0)) * math.sqrt(len(signs) / (len(signs) - 1))


def _deviation(tensor: Tensor) -> float:
    """The standard deviation over inputs, as a root mean square over features."""
    return rms(_balanced(tensor - tensor[:1]))


def _wide(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to_dense()
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))

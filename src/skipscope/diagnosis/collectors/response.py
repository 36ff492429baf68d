"""How a network's features respond to its inputs and to its weights, whatever the labels and the loss.

The probe backpropagates random directions from the input of the classifier head, so that a head of zeros, a
single output or a saturated softmax hides nothing.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from skipscope._utils.devices import without_autocast
from skipscope.capture.lazy_init.tensor import entries
from skipscope.diagnosis.collectors.held_signals import HeldSignals
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.padding import real_positions
from skipscope.diagnosis.collectors.passes import Passes
from skipscope.errors import ModelError
from skipscope.graph import Graph, Value
from skipscope.graph.layers import dropout_rate
from skipscope.graph.nodes import ancestors
from skipscope.graph.rerun import rerun_move
from skipscope.graph.topology import Head, reads_inputs, source_row
from skipscope.measurement.angles import as_real, at_least_float32
from skipscope.measurement.angles import root_mean_square as rms

LEARNING_RATE = 3e-4
_SMALLEST_HEAD = 0.02
"""Adam brings a head's weights to about this size within a hundred steps, even from zero."""
ADAM_EPS = 1e-7
"""Adam's 1e-8, in units of one input's gradient rather than a batch's mean."""
MIN_SIGNAL_FRACTION = 0.003
"""Two passes cannot tell a smaller fraction of signal from none."""
_MIN_RELATIVE_NORM = 0.01
"""An input with no gradient at all counts as one with this fraction of the mean."""
_SAMPLED = 2**15
"""About so many entries of a larger parameter stand for all."""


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
class Probe:
    """From the first signals that come after weights to the features."""

    passes: Passes
    entries: list[Value]
    """There are several where layers read the input side by side, or one reads it step by step."""
    features: Value
    head: Head | None
    gain: float
    """The factor between the head's result and the output."""

    @classmethod
    def of(cls, passes: Passes, network: Network) -> "Probe | None":
        """None if no weights come before the features."""
        entry = entry_to(network.features, passes.graph)
        if entry is None:
            return None
        entries = [entry, *_other_entries(entry, passes.graph)]
        return cls(passes, entries, network.features, network.head, network.head_gain)

    @property
    def has_frozen_weights(self) -> bool:
        """Their updates count too, since the verdict is about the network."""
        return any(not each.requires_grad for each in self._parameters)

    def in_new_pass(self) -> tuple[Response, Tensor] | None:
        """As `response`, where the measured pass has not kept what it needs."""
        row = source_row(self.features)[0]
        assert row
        held = HeldSignals({row.key, *(each.node.key for each in self.entries if each.node)})
        with self.passes.preserved(), torch.inference_mode(False), torch.enable_grad():
            for parameter in self._parameters:
                parameter.requires_grad_()
            self.passes.record(grad=True, observer=held).release()
            if held.tensors([self.entries[0], row.outputs[0]]) is None:
                raise ModelError(
                    f"The model ran {row.name} in one forward pass and not in the next. Switch off the "
                    "random skipping of layers, as with model.eval(), and try again."
                )
            return self.response(held)

    @torch.enable_grad()
    def response(self, held: HeldSignals, share: float = 1.0) -> tuple[Response, Tensor] | None:
        """As if dropout added no noise, and the features. The pass must still have its gradients.

        Only the last `share` of the weights counts towards the size of an update.
        """
        edges = {each: edge for each in self.entries if (edge := held.edge(each))}
        outputs, first = held_features(held, self.features), held.tensors(edges)
        if outputs is None or first is None or self.entries[0] not in edges or not outputs.requires_grad:
            return None
        if outputs.isinf().any():  # a policy has masked the actions that it may not take
            return None
        assert self.features.batch
        outputs = self.features.batch.split(outputs)
        features = _detached(outputs)
        real, count = real_positions(self.passes.batch, features), len(features)
        signs = torch.randint(2, features.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        signs = signs.to(features).mul_(2).sub_(1)
        direction = _centred(signs) * real / rms(real)
        weights = [get_gradient_edge(each) for each in self._last_parameters(share)]
        gradients, centred = _gradients(outputs, list(edges.values()), weights, direction)
        _, shared = _gradients(outputs, [], weights, signs[:1] * real / rms(real))

        width, weight = head_size(self.head, self.features, self.gain)
        std = _std(features, real)
        body_update = sum(
            _adam_update_size(ours, theirs, weight / count**0.5, weight / count)
            for ours, theirs in zip(centred, shared, strict=True)
        )
        head_update = head_update_size(std, rms(features * real) / rms(real), width, self.gain)
        pairs = zip(edges, gradients, strict=True)
        found = [self._gain(each, first[each], gradient) for each, gradient in pairs if gradient is not None]
        nlc, log_grad_norm_std = None, 0.0
        if std and (gains := [each for each in found if each]):
            gain, log_grad_norm_std = _joint_gain(gains)
            nlc = gain / math.sqrt(features.numel()) / std
        response = Response(
            output_std=std * weight * math.sqrt(width),
            update_size=LEARNING_RATE * (body_update + head_update),
            nlc=nlc,
            log_grad_norm_std=log_grad_norm_std,
            signal_fraction=1.0,
            width=width,
        )
        return response, features

    def _gain(self, entry: Value, signal: Tensor, gradient: Tensor) -> "_Gain | None":
        assert entry.batch and entry.node
        signal = entry.batch.split(_detached(signal))
        real = real_positions(self.passes.batch, signal)
        gradient = entry.batch.split(_detached(gradient).reshape(entry.shape)) * real
        if not (size := rms(gradient)):
            return None
        unit = gradient / gradient.abs().amax()  # `size` may be too small for the gradient's type
        norms, sizes = (_squares(each, real) for each in (unit, signal))
        if _spread(norms * sizes) < _spread(norms) / 2:  # a norm only brings uneven inputs to one size
            share = float((norms * sizes).mean() / sizes.mean() / norms.mean())
            size, norms = size * math.sqrt(share), norms * sizes / sizes.mean() / share
        has_state = any(each.weighted for each in entry.node.inputs)
        return _Gain(math.sqrt(gradient.numel()) * size * _std(signal, real), norms, has_state)

    def with_noise(self, response: Response, features: Tensor) -> Response:
        """With dropout, one more forward pass shows how much of the features it decides."""
        passes, real = self.passes, real_positions(self.passes.batch, features)
        if not any(map(dropout_rate, passes.graph.nodes)) or not (std := _std(features, real)):
            return response
        with passes.preserved():
            again = passes.run([self.features], passes.batch, other_noise=True).get(self.features)
        if again is None or self.features.batch is None:
            return response
        again = _detached(self.features.batch.split(again))
        noise = (_std(features - again, real) / math.hypot(std, _std(again, real))) ** 2
        return replace(response, signal_fraction=max(1 - noise, MIN_SIGNAL_FRACTION))

    @property
    def _parameters(self) -> list[Tensor]:
        parameters = self.passes.setup.model.parameters()
        return [each for each in parameters if each.is_floating_point() and not each.is_inference()]

    def _last_parameters(self, share: float) -> list[Tensor]:
        """In the order of their first use."""
        used = (value for node in self.passes.graph.nodes for value in node.inputs if value.parameter)
        tensors = [value.tensor for value in dict.fromkeys(used) if value.tensor is not None]
        tensors = [each for each in tensors if each.requires_grad]
        return tensors[len(tensors) - round(share * len(tensors)) :]


def entry_to(features: Value, graph: Graph) -> Value | None:
    """The first signal after weights that differs between inputs. None if the features are out of reach."""
    if not (features.weighted and features.batch and source_row(features)[0]):
        return None
    shared = [each for each in graph.sources[1:] if _is_shared(each)]
    values = (node.outputs[0] for node in graph.rows if node.outputs[0].weighted and node.outputs[0].batch)
    own = set(graph.sources) - set(shared)
    return next((each for each in values if not (shared and own.isdisjoint(ancestors([each])))), None)


def _other_entries(entry: Value, graph: Graph) -> list[Value]:
    """The results of the other layers that read the same input."""
    data = ancestors([entry]).intersection(graph.sources)
    layers = (node for node in graph.rows if reads_inputs(node) and node is not entry.node)
    return [
        node.outputs[0]
        for node in layers
        if node.outputs[0].batch and not data.isdisjoint(ancestors(node.inputs, lambda each: each.weighted))
    ]


class _Gain(NamedTuple):
    size: float
    """How much the features change when an entry is disturbed by as much as it differs between inputs."""
    squares: Tensor
    """For each input, the square of its gradient's norm, relative to the mean."""
    has_state: bool


def _joint_gain(gains: list[_Gain]) -> tuple[float, float]:
    """And the standard deviation of the logarithm of the inputs' gradients.

    Independent entries add up. One with a state already holds those before it, so only the largest counts.
    """
    sizes = [each.size for each in gains]
    gain = max(math.hypot(*(each.size for each in gains if not each.has_state)), *sizes)
    shares = [(each / gain) ** 2 if 0 < gain < math.inf else 1.0 for each in sizes]
    return gain, _spread(
        torch.stack([share * each.squares for share, each in zip(shares, gains, strict=True)]).sum(0)
    )


def _squares(tensor: Tensor, real: Tensor) -> Tensor:
    """Each input's mean square over its real positions, relative to that of all."""
    tensor = tensor * real
    return (
        (tensor / rms(tensor)).reshape(len(tensor), -1).square().mean(1)
        / real.reshape(len(tensor), -1).mean(1)
    ).cpu()


def _spread(squares: Tensor) -> float:
    """The standard deviation of the logarithms of their roots."""
    norms = squares.sqrt()
    return float(norms.clamp_min(norms.mean() * _MIN_RELATIVE_NORM).log().std())


def _is_shared(source: Value) -> bool:
    """Whether all inputs have the same numbers there, as a forecaster's features of the time may."""
    if source.batch is None or source.tensor is None or source.tensor.layout != torch.strided:
        return False
    examples = source.batch.split(source.tensor)
    return bool((examples == examples[:1]).all())


def head_size(head: Head | None, features: Value, gain: float) -> tuple[int, float]:
    """How many features the head reads, and the size that its weights will soon have."""
    if head is None:
        return features.shape[-1], features.shape[-1] ** -0.5
    return head.fan_in, gain * math.hypot(rms(entries(head.weight)), _SMALLEST_HEAD)


def head_update_size(std: float, size: float, width: int, gain: float) -> float:
    """As `_adam_update_size`, for the head's weights. `size` is the features' root mean square."""
    return gain * width * std * std / (size + ADAM_EPS)


def held_features(held: HeldSignals, features: Value) -> Tensor | None:
    """From the row whose numbers they are."""
    row, moves = source_row(features)
    if row is None or (found := held.tensors(row.outputs[:1])) is None:
        return None
    tensor = found[row.outputs[0]]
    for move in moves:
        tensor = rerun_move(move.node, tensor, move) if move.node else tensor
    return tensor


class _Sample(NamedTuple):
    entries: Tensor
    total: int
    """The number of entries that they stand for."""


def _gradients(
    outputs: Tensor, signals: list[GradientEdge], weights: list[GradientEdge], direction: Tensor
) -> tuple[list[Tensor | None], list[_Sample]]:
    """The gradient of each signal, and a sample of that of each weight that has one."""
    if not (edges := [*weights, *signals]):
        return [], []
    direction = direction.to(outputs).expand_as(outputs)
    with without_autocast(outputs.device):
        found = torch.autograd.grad(outputs, edges, direction, retain_graph=True, allow_unused=True)
    return list(found[len(weights) :]), [_sample(each) for each in found[: len(weights)] if each is not None]


def _adam_update_size(centred: _Sample, shared: _Sample, centred_scale: float, shared_scale: float) -> float:
    """How far one step of unit length moves the differences between inputs.

    Adam divides each weight's gradient by its typical size. Only the `centred` part of it tells inputs apart,
    and the part that is `shared` by all of them slows it down.
    """
    ours, theirs = centred.entries * centred_scale, shared.entries * shared_scale
    with without_autocast(ours.device):
        change = float(ours @ (ours / (torch.hypot(ours, theirs) + ADAM_EPS)))
    return change * centred.total / (len(ours) or 1)


def _sample(gradient: Tensor) -> _Sample:
    """The stride is prime to the size, so that it meets every row and column."""
    entries = as_real(gradient.to_dense()).reshape(-1)
    stride = max(len(entries) // _SAMPLED, 1)
    while math.gcd(stride, len(entries) or 1) > 1:
        stride += 1
    return _Sample(_detached(entries[::stride]).contiguous(), len(entries))


def _centred(signs: Tensor) -> Tensor:
    """Without their mean over inputs, and with unit variance."""
    return (signs - signs.mean(0)) * math.sqrt(len(signs) / (len(signs) - 1))


def _std(tensor: Tensor, real: Tensor) -> float:
    """The standard deviation over inputs, as a root mean square over features, without padding."""
    offsets, counts = (tensor - tensor[:1]) * real, real.sum(0)
    deviations = (offsets - offsets.sum(0) / counts.clamp_min(1)) * real
    return rms(deviations) * math.sqrt(len(real) / (float((counts - 1).clamp_min(0).mean()) or math.inf))


def _detached(tensor: Tensor) -> Tensor:
    return at_least_float32(tensor.detach().to_dense())

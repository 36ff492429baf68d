"""Measures layers in the user's own pass. A part of each signal is copied, and described on the host."""

import math
from collections.abc import Callable, Container, Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from skipscope._utils._torch import unobserved
from skipscope.graph import BatchAxis, Node, Value
from skipscope.graph.nodes import LOSS
from skipscope.measurement.angles import MOST_INPUTS
from skipscope.measurement.channels import ChannelTracker
from skipscope.measurement.gradients import Gradients
from skipscope.measurement.sampler import largest_logit
from skipscope.measurement.statistics import describe
from skipscope.measurement.units import describe_units
from skipscope.replay.device_buffer import DeviceBuffer, Reading, is_readable
from skipscope.replay.loss_terms import LossTerms

_EXAMPLES, _CHANNELS, _FACTORS = 32, 512, 64
_NUMBERS, _FEWEST_NUMBERS = 2**14, 2**11
_PLENTY = 2**22
"""Once so many numbers have been copied, the rest of a pass gets fewer."""
_ATTENTION = "softmax", "scaled_dot_product_attention"


class LayerProbe:
    """Rows are known by their keys. Without a choice of them, it measures all, and their gradients."""

    def __init__(
        self,
        buffer: DeviceBuffer,
        described: Container[Hashable] | None = None,
        attention: Container[Hashable] | None = None,
    ) -> None:
        self._buffer, self._described, self._attention = buffer, described, attention
        self._channels, self._copied = ChannelTracker(), 0
        self._parts: dict[Hashable, tuple[Value, Reading, int | None]] = {}
        self._logits: dict[Hashable, Reading] = {}
        self._factors: dict[Hashable, Reading | float] = {}
        self.terms = LossTerms(buffer)
        self.gradients = _PassingGradients(buffer) if described is None else None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._parts or key in self._logits

    def signal(self, value: Value, tensor: Tensor, count: int | None = None) -> None:
        """`count` is the number of examples, where it is not the recorded one."""
        node = value.node
        if node is None or node.module == LOSS:
            return
        if node.key in self._parts and not _count(self._parts[node.key][0]) == 1 < _count(value):
            return  # an agent may first act on a single observation
        if not (self._described is None or node.key in self._described):
            return
        if not (is_readable(tensor) and tensor.ndim and tensor.numel()):
            return
        batch = replace(value.batch, count=count) if value.batch and count else value.batch
        numbers = _NUMBERS if self._copied < _PLENTY else _FEWEST_NUMBERS
        if batch is None and tensor.ndim == 1:  # the features of one example
            part, channels = _part(None, tensor.detach()[None], 1, numbers)
        else:
            part, channels = _part(batch, tensor.detach(), self._channels.channel_axis(value), numbers)
        self._parts[node.key] = value, self._buffer.put(part), channels
        self._copied += part.numel()
        if self.gradients:
            self.gradients.watch(value, tensor)

    def operation(self, node: Node, args: Any, kwargs: Any, result: Tensor) -> None:
        if node.op in ("mul", "add") and result.ndim < 2 and result.requires_grad:
            self._note_factor(node, args)
        if node.op in ("add", "sub") and not result.ndim and result.requires_grad:
            self.terms.operation(node, args)
        if node.op not in _ATTENTION or node.key in self._logits or not is_readable(result):
            return
        is_wanted = result.ndim > 2 if self._attention is None else node.key in self._attention
        if is_wanted and result.numel() and (logit := largest_logit(node.op, args, kwargs)) is not None:
            self._logits[node.key] = self._buffer.put(logit)

    def _note_factor(self, node: Node, args: Any) -> None:
        """An addition has the factor 1, so that a term shows which joins the loss late."""
        given = (
            [each for each in args if not getattr(each, "requires_grad", False)] if node.op == "mul" else [1]
        )
        for each in given if len(self._factors) < _FACTORS else ():
            if isinstance(each, int | float):
                self._factors[node.key] = float(each)
            elif isinstance(each, Tensor) and each.numel() == 1 and is_readable(each):
                self._factors[node.key] = self._buffer.put(each.reshape(()))

    @property
    def loss_weights(self) -> dict[Hashable, float]:
        """The numbers by which the loss's terms were multiplied, once the buffer has been fetched."""
        return {key: float(each) for key, each in self._factors.items()}

    def close(self) -> None:
        """Take off the hooks that wait for gradients."""
        if self.gradients:
            self.gradients.close()

    def fields(self, key: Hashable) -> dict[str, Any]:
        """Those of a `Layer`, once the buffer has been fetched. Empty for a row that was not seen."""
        if key not in self._parts:
            return {}
        value, reading, channels = self._parts[key]
        assert value.node
        signal = self._channels.unmasked(value, reading.tensor.float())
        fields = describe(signal, channels, None, MOST_INPUTS)
        fields.pop("pair_angles", None)
        return fields | describe_units(value.node, signal, channels) if fields.get("finite", True) else fields

    def logit(self, key: Hashable) -> float | None:
        return float(self._logits[key]) if key in self._logits else None


class _PassingGradients(Gradients):
    """Of the user's own backward pass."""

    def __init__(self, buffer: DeviceBuffer) -> None:
        super().__init__(retain_graph=False)
        self._buffer = buffer
        self._norms: dict[Hashable, tuple[Reading, int]] = {}

    def rms_at(self, key: Hashable) -> float | None:
        """None where none was seen to pass."""
        if key not in self._norms:
            return None
        norm, count = self._norms[key]
        return float(norm) / math.sqrt(count)

    def _hook(self, tensor: Tensor, hook: Callable[[Tensor | None], None]) -> None:
        def unfailing(gradient: Tensor | None) -> None:
            with suppress(RuntimeError), unobserved():  # the gradient then counts as unknown
                hook(gradient)

        if not tensor.is_leaf:
            self._hooks.append(tensor.register_hook(unfailing))

    def _read(self, value: Value, gradient: Tensor | None) -> None:
        if gradient is not None and value.node and is_readable(gradient):
            wide = torch.float32 if gradient.dtype == torch.float16 else None
            norm = torch.linalg.vector_norm(gradient.detach(), dtype=wide)
            self._norms.setdefault(value.node.key, (self._buffer.put(norm), gradient.numel()))


def _count(value: Value) -> int:
    return value.batch.count if value.batch else 1


def _part(
    batch: BatchAxis | None, tensor: Tensor, channels: int | None, numbers: int
) -> tuple[Tensor, int | None]:
    """A few examples, first, with evenly spaced channels and positions; and the axis of those channels."""
    if batch:
        channels = None if channels is None else channels + (channels < batch.axis)
        tensor = tensor.movedim(batch.axis, 0)
        if len(tensor) > batch.count:  # positions or heads were merged into that axis
            merged = tensor.unflatten(0, (-1, batch.count, batch.step)).movedim(1, 0)
            tensor = merged[:, 0] if batch.step > 1 else merged[:, :, 0]
            channels = None if channels is None else channels + 1
    sizes = [min(len(tensor), _EXAMPLES), *tensor.shape[1:]]
    if channels is not None:
        sizes[channels] = min(sizes[channels], _CHANNELS, max(numbers // sizes[0], 1))
    positions = [axis for axis in range(1, tensor.ndim) if axis != channels]
    while math.prod(sizes) > numbers:
        axis = max(positions, key=sizes.__getitem__)
        if sizes[axis] <= 4 and channels is not None and sizes[channels] > 64:
            axis = channels
        sizes[axis] = (sizes[axis] + 1) // 2
    steps = (whole // size for whole, size in zip(tensor.shape, sizes, strict=True))
    slices = (
        slice(step // 2, step // 2 + step * size, step) for size, step in zip(sizes, steps, strict=True)
    )
    return tensor[tuple(slices)], channels

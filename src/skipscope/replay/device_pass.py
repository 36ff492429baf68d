"""Runs a recorded pass forward on a few examples, with the user's present weights, where those are.

It serves a model that cannot be copied to the host, or whose own pass is compiled. The weights are only read.
Whatever depends on the data alone is computed on the host, so no index that was made from them is new to the
device. A batch is made smaller only if no index can then point outside it.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from skipscope._utils._torch import OnlyReads
from skipscope.errors import ModelError
from skipscope.graph import BatchAxis, Node, Value, ops
from skipscope.replay import budget
from skipscope.replay.device_buffer import is_readable
from skipscope.replay.program import Program, operands, size_of
from skipscope.replay.recording import Parts
from skipscope.replay.replay import Observer, Replay, with_count

_TAKE_NO_INDEX = ops.ELEMENTWISE | ops.COPIES | {"embedding", "scaled_dot_product_attention", "cat"}
"""These read integers or flags that stay valid in a smaller batch."""


@dataclass
class DevicePass:
    """Use it in isolation. It runs without dropout."""

    parts: Parts
    program: Program
    """The operations that follow from the weights."""
    count: int
    device: torch.device

    @classmethod
    def of(
        cls, parts: Parts, weights: Mapping[Value, Tensor], most_examples: int, result: Value | None = None
    ) -> DevicePass | None:
        """Up to `result`, or else as far as the signals fit the budget. None if that is not safe."""
        whole = Program.leading_to([result]) if result else parts.model
        nodes = [each for each in whole.nodes if each.outputs[0].is_learned]
        last = max((index + 1 for index, each in enumerate(nodes) if each.outputs[0].batch), default=0)
        nodes = nodes if result and parts.count == 1 else nodes[:last]  # one example's axis is easily lost
        used = [weights.get(each) for each in whole.constants if each.parameter]
        devices = {each.device if each is not None and is_readable(each) else None for each in used}
        is_missing = any(each.tensor is None for each in whole.inputs if not each.parameter)
        if whole.hidden_node or is_missing or len(devices) != 1 or not (device := devices.pop()):
            return None
        kept = min(
            each.tensor.shape[each.batch.axis]
            for each in whole.data
            if each.batch and each.tensor is not None
        )
        fewest = parts.count if any(map(_takes_index, nodes)) else 1 if result else min(parts.count, 2)
        sizes = [size_of(each.outputs[0]) / parts.count if each.outputs[0].varies else 0 for each in nodes]
        end = next((index for index, size in enumerate(sizes) if size * fewest > budget.DEVICE_SIGNAL), None)
        if kept < fewest or not any(sizes[:end]) or (result and end is not None):
            return None
        count = max(min(int(budget.DEVICE_SIGNAL / max(sizes[:end])), most_examples, kept), fewest)
        return cls(parts, Program(nodes[:end], [result] if result else []), count, device)

    def data(self) -> dict[Value, Tensor]:
        """The first examples of the recorded batch, on the host."""
        found = {each: each.tensor for each in self.parts.model.data if each.tensor is not None}
        return {
            value: with_count(tensor, BatchAxis(value.batch.axis, tensor.shape[value.batch.axis]), self.count)
            if value.batch
            else tensor
            for value, tensor in found.items()
        }

    def prepared(self, data: Mapping[Value, Tensor]) -> dict[Value, Tensor]:
        """All that the program reads beside the weights, on the device."""
        learned = {each for node in self.parts.model.nodes for each in operands(node) if each.is_learned}
        wanted = Program.leading_to((each for each in self.program.inputs if not each.parameter), learned)
        given = {each: self._shape_of(each) for each in wanted.inputs if each in learned}
        given |= {value: tensor.clone() for value, tensor in data.items()}
        made = Replay(given, count=self.count, with_dropout=False).run(wanted)
        return {
            value: tensor.detach().to(self.device) for value, tensor in zip(wanted.results, made, strict=True)
        }

    def _shape_of(self, value: Value) -> Tensor:
        """For an operand of which only the shape and the type are read."""
        shape = value.shape if value.batch is None else value.batch.resized(value.shape, self.count)
        return torch.zeros((), dtype=value.dtype).expand(shape)

    def run(
        self,
        prepared: Mapping[Value, Tensor],
        weights: Mapping[Value, Tensor],
        observer: Observer | None = None,
    ) -> list[Tensor]:
        for value in (each for each in self.program.inputs if each.parameter):
            if value not in weights or weights[value].shape != value.shape:
                raise ModelError("The model's weights were replaced.")
        given = {value: tensor.clone() for value, tensor in prepared.items()}
        replay = Replay(given, weights, self.count, with_dropout=False, device=self.device, observer=observer)
        dtype = self.parts.recording.autocast
        autocast = torch.autocast(self.device.type, dtype, cache_enabled=False) if dtype else nullcontext()
        with torch.no_grad(), autocast, OnlyReads(weights.values()):
            return replay.run(self.program)


def _takes_index(node: Node) -> bool:
    has_integers = any(not each.dtype.is_floating_point for each in operands(node))
    return has_integers and node.outputs[0].varies and node.op not in _TAKE_NO_INDEX

"""The observer that turns a pass's signals into rows."""

import weakref
from typing import Any

from torch import Tensor

from skipscope._utils._torch import version
from skipscope._utils.devices import without_autocast
from skipscope.capture import Observer
from skipscope.graph import Node, Value
from skipscope.graph.nodes import LOSS
from skipscope.graph.topology import is_gate
from skipscope.measurement.angles import same_class
from skipscope.measurement.channels import ChannelTracker
from skipscope.measurement.gradients import Gradients
from skipscope.measurement.statistics import describe
from skipscope.measurement.units import UNIT_FIELDS, describe_units
from skipscope.results.records import Layer


class RowStatistics:
    """Reduces each signal to a few numbers as soon as it is made."""

    def __init__(
        self,
        labels: Tensor | None,
        gradients: Gradients | None,
        most_inputs: int,
        observer: Observer | None = None,
    ) -> None:
        self.gradients, self.most_inputs, self.observer = gradients, most_inputs, observer
        self.channels_and_masks = ChannelTracker()
        self.fields: dict[Value, dict[str, Any]] = {}
        self._latest: tuple[Value, weakref.ref[Tensor], int] | None = None
        self.labelled, self.same_class = 0, None
        if (
            labels is not None
            and labels.ndim
            and labels.numel() == len(labels)
            and not (labels != labels.long()).any()
        ):
            self.labelled, self.same_class = len(labels), same_class(labels.flatten(), most_inputs)

    def __call__(self, value: Value, tensor: Tensor) -> None:
        if self.observer:
            self.observer(value, tensor)
        if value.node and value.node.module == LOSS:
            return
        if not tensor.numel():
            self.fields[value] = {"angle": 0.0, "rms": 0.0}
            return
        if self.gradients:
            self.gradients.watch(value, tensor)
        if value.node and value is not value.node.outputs[0]:
            return
        if (same := self._same_numbers(value, tensor)) is not None:
            self.fields[value] = {name: each for name, each in same.items() if name not in UNIT_FIELDS}
            return
        self._latest = value, weakref.ref(tensor), version(tensor)
        with without_autocast(tensor.device):
            self.fields[value] = self._describe(value, tensor.detach())

    def _same_numbers(self, value: Value, tensor: Tensor) -> dict[str, Any] | None:
        """The last signal's fields, if an operation has passed it on as it is, as an idle dropout does."""
        if self._latest is None:
            return None
        last, reference, count = self._latest
        is_same = reference() is tensor and count == version(tensor) and last.batch == value.batch
        return self.fields[last] if is_same and not self.channels_and_masks.is_masked(last) else None

    def _describe(self, value: Value, tensor: Tensor) -> dict[str, Any]:
        assert value.node
        signal = self.channels_and_masks.unmasked(value, tensor if tensor.ndim else tensor[None])
        channels = self.channels_and_masks.channel_axis(value)
        if value.batch:
            signal = value.batch.split(signal)
            if channels is not None:  # splitting moves the batch to the front, and may add an axis after it
                channels += (channels < value.batch.axis) + signal.ndim - tensor.ndim
        labelled = value.batch is not None and len(signal) == self.labelled
        fields = describe(signal, channels, self.same_class if labelled else None, self.most_inputs)
        if fields.get("finite", True):
            fields |= describe_units(value.node, signal, channels)
        return fields

    def row(self, node: Node) -> Layer:
        value = node.outputs[0]
        fields = self.fields[value]
        if "gate" in fields and not is_gate(node):
            del fields["gate"]
        used = next((each for each in node.outputs if each.users), value)  # an LSTM's last state, say
        return Layer(
            name=node.name or "",
            op=node.op,
            block=node.block,
            shape=value.shape,
            trunk=node.trunk,
            grad_rms=self.gradients.rms(used) if self.gradients else 0.0,
            **fields,
        )

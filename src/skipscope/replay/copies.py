"""Copies to the host, within the budget, the tensors that the checks need of a recorded pass."""

from collections import deque
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

from skipscope.capture.modules import parameters_of
from skipscope.graph import Node, Value, ops
from skipscope.replay import budget
from skipscope.replay.device_buffer import DeviceBuffer, Reading, is_readable
from skipscope.trials.loss_graph import is_prediction

_LAST_LAYERS = 6
_CORNER = 64, 128
"""The rows and columns that stand for a weight of a large model."""
_SMALL = 4 * budget.MIB


class Copies:
    """Each copy becomes its value's `tensor` once the buffer has been fetched."""

    def __init__(self, buffer: DeviceBuffer, first_weights: dict[int, Reading] | None = None) -> None:
        """`first_weights`, by their ids, were read in a pass that was not recorded. They are used up."""
        self._first_weights, self.has_earlier_weights = {} if first_weights is None else first_weights, False
        self.is_thorough = False
        """Whether to copy what was made of the data and the weights too, and the last layers' results."""
        self._buffer, self._weights_left, self._copies_weights = buffer, budget.WEIGHTS, True
        self._data_left = self._made_left = self._predictions_left = budget.DATA_OF_A_PASS
        self._admitted: dict[str, bool] = {}
        self._predictions: deque[tuple[Value, Tensor]] = deque(maxlen=_LAST_LAYERS)

    def begin_model(self, path: str, model: nn.Module) -> None:
        if path not in self._admitted:
            size = sum(each.numel() * each.element_size() for each in parameters_of(model))
            self._admitted[path] = size <= self._weights_left
            self._weights_left -= size * self._admitted[path]
        self._copies_weights = self._admitted[path]

    def end_model(self) -> None:
        while self._predictions:
            value, tensor = self._predictions.pop()
            if tensor.nbytes <= self._predictions_left:
                self._predictions_left -= tensor.nbytes
                self._copy(value, tensor)

    def end_pass(self) -> int:
        """The bytes that were copied of it, beside the weights."""
        self.end_model()  # a derivative of its output is a prediction too
        left = self._data_left + self._made_left + self._predictions_left
        self._data_left = self._made_left = self._predictions_left = budget.DATA_OF_A_PASS
        return 3 * budget.DATA_OF_A_PASS - left

    def keep(self, value: Value, tensor: Tensor) -> None:
        if value.node is None and tensor.is_sparse and tensor.detach().coalesce().values().nbytes <= _SMALL:
            value.tensor = tensor.detach().to("cpu", copy=True)
        elif not is_readable(tensor) or (value.node and not self.is_thorough):
            return
        elif value.parameter and (first := self._first_weights.pop(id(tensor), None)):
            self.has_earlier_weights = True
            self._deliver(value, first)
        elif value.parameter:
            self._copy(value, tensor if self._copies_weights else _corner(tensor))
        elif value.node is None:
            self._data_left -= self._copy_some(value, tensor, self._data_left)
        elif value.parameters:
            self._made_left -= self._copy_some(value, _corner(tensor), self._made_left)
        elif not value.weighted:
            self._made_left -= self._copy_some(value, tensor, min(self._made_left, _SMALL))
        elif is_prediction(value) and tensor.nbytes <= budget.PREDICTIONS:
            self._predictions.append((value, tensor.detach().clone()))

    def operation(self, node: Node, args: Any, kwargs: Any, result: Tensor) -> None:
        """The classes and the value of a cross-entropy give a constant guess's loss, at any size."""
        if node.op in ops.CLASS_LOSSES and len(args) > 1 and is_readable(args[1]) and not result.ndim:
            self._made_left -= self._copy_some(node.inputs[1], args[1], min(self._made_left, _SMALL))
            self._copy(node.outputs[0], result)

    def _copy_some(self, value: Value, tensor: Tensor, room: int) -> int:
        """All of it, or else its first examples. Returns the bytes that they take."""
        if tensor.nbytes > room:
            batch = value.batch
            if not batch or tensor.shape[batch.axis] != batch.count:
                return 0
            if (examples := room // 2 * batch.count // tensor.nbytes) < 2:
                return 0
            tensor = tensor.detach().narrow(batch.axis, 0, examples)
        self._copy(value, tensor)
        return tensor.nbytes

    def _copy(self, value: Value, tensor: Tensor) -> None:
        self._deliver(value, self._buffer.put(tensor))

    def _deliver(self, value: Value, reading: Reading) -> None:
        self._buffer.then(lambda: setattr(value, "tensor", reading.tensor.clone()))


class EvalCopies(Copies):
    """Of a pass in eval mode, only the constants that the training's record lacks."""

    def __init__(self, buffer: DeviceBuffer, known: Container[str]) -> None:
        super().__init__(buffer)
        self.names: dict[Value, str] = {}
        self._known = known

    def keep(self, value: Value, tensor: Tensor) -> None:
        if not value.varies and self.names.get(value) not in self._known:
            super().keep(value, tensor)

    def operation(self, node: Node, args: Any, kwargs: Any, result: Tensor) -> None:
        pass


def _corner(weight: Tensor) -> Tensor:
    if weight.ndim < 2:
        return weight
    rows, columns = _CORNER
    kernel = torch.Size(weight.shape[2:]).numel()
    return weight.detach()[:rows, : max(columns // kernel, 1)]

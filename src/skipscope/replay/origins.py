"""Knows which models have made a tensor, though their calls were not recorded: a teacher's targets, say."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, UntypedStorage, nn

from skipscope.capture.modules import parameters_of
from skipscope.capture.outputs import tensors_in
from skipscope.graph import ops
from skipscope.graph.nodes import Origin
from skipscope.graph.rerun import outputs_of
from skipscope.replay import budget
from skipscope.replay.device_buffer import is_plain
from skipscope.replay.following_mode import FollowingMode


class Origins(FollowingMode):
    """It is active from a model's return to the backward pass, in a run's first steps.

    Tensors are known by their memory, which views and detached copies share.
    """

    def __init__(self, listens: Callable[[], bool]) -> None:
        super().__init__(listens, budget.LONGEST_PASS)
        self._known = weakref.WeakKeyDictionary[UntypedStorage, frozenset[Origin]]()
        self._models = weakref.WeakKeyDictionary[nn.Module, Origin]()
        self._has_returned = False

    @property
    def is_wanted(self) -> bool:
        return self._has_returned and not self.is_exhausted

    def of(self, tensor: Tensor) -> frozenset[Origin]:
        return self._known.get(tensor.untyped_storage(), frozenset()) if _can_carry(tensor) else frozenset()

    def returned(self, model: nn.Module, result: Any) -> None:
        if model not in self._models:
            weights = list(parameters_of(model))
            shapes = tuple(tuple(each.shape) for each in weights if each.ndim > 1)
            self._models[model] = Origin(frozenset(map(id, weights)), shapes)
        self._mark((each for _, each in tensors_in(result)), frozenset([self._models[model]]))
        self._has_returned = True

    def end_pass(self) -> None:
        super().end_pass()
        self._has_returned = False

    def _is_of_interest(self, func: Any, result: Any) -> bool:
        return isinstance(result, Tensor | tuple) or ops.op_name(func) == "setitem"

    def _follow(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        op = ops.op_name(func)
        read = () if op in ops.READS_NOTHING else args[:1] if op in ops.READS_FIRST else args
        if origins := frozenset[Origin]().union(*(self.of(each) for _, each in tensors_in(read))):
            self._mark(outputs_of(op, args, result), origins)

    def _mark(self, tensors: Iterable[Tensor], origins: frozenset[Origin]) -> None:
        for each in filter(_can_carry, tensors):
            self._known[each.untyped_storage()] = origins


def _can_carry(tensor: Tensor) -> bool:
    """Labels that a prediction has only selected are still labels."""
    return is_plain(tensor) and tensor.is_floating_point() and not isinstance(tensor, nn.Parameter)

"""Notes what an evaluation compares a model's outputs with, and the loss that it finds."""

import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import Tensor

from skipscope.graph import ops
from skipscope.replay.device_buffer import DeviceBuffer, Reading, is_plain
from skipscope.replay.examples import Examples, put_examples
from skipscope.replay.following_mode import FollowingMode

_MOST_OPERATIONS = 60


class Comparison(FollowingMode):
    """It is active from a model's return until the loop goes on to another batch."""

    def __init__(self, losses: Collection[str], buffer: DeviceBuffer, listens: Callable[[], bool]) -> None:
        """`losses` are the operators that the training uses. A difference stands for its mean square."""
        super().__init__(listens, _MOST_OPERATIONS)
        self.loss: tuple[Reading, float] | None = None
        """With the number by which it is divided to give a mean."""
        self.targets: Examples | None = None
        self._losses, self._buffer = losses, buffer
        self._predictions: dict[int, weakref.ref[Tensor]] = {}

    def predicted(self, tensors: Iterable[Tensor]) -> None:
        self._predictions.update({id(each): weakref.ref(each) for each in tensors})

    def _is_predicted(self, given: Any) -> bool:
        if isinstance(given, list | tuple):
            return any(map(self._is_predicted, given[:4]))
        return id(given) in self._predictions and self._predictions[id(given)]() is given

    def _is_of_interest(self, func: Any, result: Any) -> bool:
        return isinstance(result, Tensor | tuple)

    def _follow(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        op = ops.op_name(func)
        operands = args[:1] if op in ops.MOVES | ops.COPIES else (*args, *kwargs.values())
        if not any(map(self._is_predicted, operands)):
            return
        results = result if isinstance(result, tuple) else (result,)
        self.predicted(each for each in results if isinstance(each, Tensor))
        others = (each for each in operands if isinstance(each, Tensor) and not self._is_predicted(each))
        if (targets := next(others, None)) is None or not (targets.ndim and is_plain(results[0])):
            return
        if (
            op == "sub"
            and op in self._losses
            and targets.shape == result.shape
            and result.is_floating_point()
        ):
            self._note(targets, result.detach().float().square(), result.numel())
        elif op != "sub" and op in self._losses and not self.loss:
            is_mean = not result.ndim and kwargs.get("reduction") != "sum"
            self._note(targets, result, 1 if is_mean else targets.numel())
        elif op in ("eq", "ne") and not self.targets:
            self.targets = put_examples(targets, self._buffer)

    def _note(self, targets: Tensor, losses: Tensor, count: int) -> None:
        self.loss, self.targets = (self._buffer.put_sum(losses), count), put_examples(targets, self._buffer)

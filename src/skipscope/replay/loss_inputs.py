"""Notes which data a loss reads, at every step. It records nothing else, so that it costs little."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from skipscope.capture.calls import only_fetches
from skipscope.graph.ops import op_name
from skipscope.replay.following_mode import FollowingMode

_MOST_OPERATIONS = 60
"""A loss of more operations is not followed from then on."""


class LossInputs(FollowingMode):
    """It is active from a model's return to the backward pass."""

    def __init__(self, note: Callable[[Tensor], None], listens: Callable[[], bool]) -> None:
        super().__init__(listens, _MOST_OPERATIONS)
        self.is_wanted = True
        self.scalar: Tensor | None = None
        """The latest that has a gradient. A loop may stop at a loss of NaN, before its backward pass."""
        self._note = note
        self._seen: set[int] = set()

    def end_pass(self) -> None:
        self.is_wanted &= not self.is_exhausted
        super().end_pass()
        self._seen, self.scalar = set(), None

    def _follow(self, func: Any, args: Any, kwargs: Any, result: Tensor) -> None:
        if result.requires_grad:
            if not result.ndim:
                self.scalar = result.detach()
        elif args and isinstance(args[0], Tensor) and only_fetches(op_name(func), args, result):
            if args[0].requires_grad or id(args[0]) in self._seen:
                self._seen.add(id(result))
            return
        for each in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(each, Tensor) and not each.requires_grad and id(each) not in self._seen:
                self._seen.add(id(each))
                self._note(each)
        if not result.requires_grad:
            self._seen.add(id(result))
